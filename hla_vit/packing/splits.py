"""The splits that a source names, in whatever spelling and place."""

import re
from collections import defaultdict
from collections.abc import Iterable
from functools import lru_cache
from itertools import groupby
from typing import NamedTuple

from hla_vit.packing.labels import words
from hla_vit.text import folded

_SPELLINGS = {
    spelling: split
    for split, spellings in {
        "train": "train training fer2013train",
        "val": "val valid validation validate dev devel publictest fer2013valid",
        "test": "test testing privatetest fer2013test",
    }.items()
    for spelling in spellings.split()
}


@lru_cache(4096)
def split_name(text: str) -> str | None:
    """train, val or test for `Training`, `val_set`, `PublicTest` and the like."""
    letters = re.sub(r"[\s_-]", "", folded(text))
    return _SPELLINGS.get(re.sub(r"(set|data|dataset|images|imgs|list|labels?|split)$", "", letters))


def _split_mentioned(name: str) -> str | None:
    """The only split among a name's words: `train_afew` has one, and `train_test` has none."""
    found = {split_name(word) for word in re.findall("[A-Za-z]+", name)} - {None}
    found = found or {split_name(word) for word in words(name)} - {None}
    return found.pop() if len(found) == 1 else None


@lru_cache(4096)
def split_in(path: str) -> str | None:
    """The split that a file's name or its nearest folder mentions, as in `train-00001.parquet`."""
    return next(filter(None, map(_split_mentioned, reversed(path.split("/")))), None)


def split_prefix(path: str) -> str | None:
    """The split that a file's name starts with, as in `test_0001.jpg`."""
    match = re.match(r"[A-Za-z]+(?=[_-])", path.rpartition("/")[2])
    return split_name(match[0]) if match else None


class Place(NamedTuple):
    split: str | None
    levels: tuple[str, ...]
    """The folders of the path that are not splits."""


def places(folders: Iterable[str]) -> dict[str, Place]:
    """What the path of each folder of images says.

    A longer name, such as `train_afew`, counts only beside another split, since `Val_Kilmer` is a person.
    The exception is a folder that holds everything and mentions test.
    """
    # Unpacking often doubles a folder.
    paths = {folder: tuple(name for name, _ in groupby(folder.split("/")) if name) for folder in set(folders)}
    children = defaultdict(set)
    for path in paths.values():
        for depth, name in enumerate(path):
            children[path[:depth]].add(name)
    splits: dict[tuple[str, ...], str | None] = {}
    for parent, names in children.items():
        mentioned = {name: split for name in names if (split := _split_mentioned(name))}
        kinds = set(mentioned.values())
        if kinds == {"test"}:  # Beside test, `trainval` is everything else.
            mentioned |= {name: "train" for name in names if "".join(words(name)).startswith("trainval")}
            kinds = set(mentioned.values())
        holds_all = len(names) == 1 and all(
            len(children[parent[:depth]]) == 1 for depth in range(len(parent))
        )
        loose = (len(kinds) > 1 and 2 * len(mentioned) >= len(names)) or (holds_all and kinds == {"test"})
        for name, split in mentioned.items():
            splits[*parent, name] = split_name(name) or (split if loose else None)
    found = {}
    for folder, path in paths.items():
        named = [splits.get(path[: depth + 1]) for depth in range(len(path))]
        levels = tuple(name for name, split in zip(path, named, strict=True) if not split)
        found[folder] = Place(next(filter(None, reversed(named)), None), levels)
    return found
