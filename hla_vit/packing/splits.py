"""The splits that a source names, in whatever spelling and place."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from functools import lru_cache
from itertools import groupby
from typing import NamedTuple

from hla_vit.packing.labels import words
from hla_vit.text import folded

HELD_OUT = "eval"
"""A split that may be val or test. The source's other splits decide which."""

_SPELLINGS = {
    spelling: split
    for split, spellings in {
        "train": "train training fer2013train",
        "val": "val valid validation validate dev devel publictest fer2013valid",
        "test": "test testing privatetest fer2013test",
        HELD_OUT: "eval evaluation holdout heldout",
    }.items()
    for spelling in spellings.split()
}
_ANY_SPELLING = re.compile("|".join(sorted(_SPELLINGS, key=len, reverse=True)), re.IGNORECASE)


@lru_cache(4096)
def split_name(text: str) -> str | None:
    """train, val, test or `HELD_OUT` for `Training`, `val_set`, `PublicTest` and the like."""
    letters = re.sub(r"[\s_-]", "", folded(text))
    return _SPELLINGS.get(re.sub(r"(set|data|dataset|images|imgs|list|labels?|split)$", "", letters))


def _split_mentioned(name: str) -> str | None:
    """The only split among a name's words: `train_afew` has one, and `train_test` has none."""
    found = {split_name(word) for word in re.findall("[A-Za-z]+", name)} - {None}
    found = found or {split_name(word) for word in words(name)} - {None}
    found = found - {HELD_OUT} or found
    return found.pop() if len(found) == 1 else None


def _splits_mentioned(names: Collection[str]) -> dict[str, str]:
    """By a word or, where names differ in nothing else, inside one, as in `cktrain` and `cktest`."""
    mentioned = {name: split for name in names if (split := _split_mentioned(name))}
    alike: dict[tuple[str, str], dict[str, str]] = defaultdict(dict)
    for name in names:
        for match in _ANY_SPELLING.finditer(text := folded(name)):
            if split := split_name(match[0]):
                alike[text[: match.start()], text[match.end() :]][name] = split
    for splits in alike.values():
        if "train" in splits.values() and len(set(splits.values())) > 1:
            mentioned = splits | mentioned
    return mentioned


def _has_unknown_counterpart(name: str, siblings: Collection[str]) -> bool:
    """Whether a sibling has another word in place of the split, as `afew_unseen` has beside `afew_train`."""
    own = words(name)
    return any(
        len(other) == len(own) > 1
        and other != own
        and all(word == theirs or split_name(word) for word, theirs in zip(own, other, strict=True))
        for other in map(words, siblings)
    )


@lru_cache(4096)
def split_in(path: str) -> str | None:
    """The split that a file's name or its nearest folder mentions, as in `train-00001.parquet`."""
    return next(filter(None, map(_split_mentioned, reversed(path.split("/")))), None)


def split_prefix(path: str) -> str | None:
    """The split that a file's name starts with, as in `test_0001.jpg`."""
    match = re.match(r"[A-Za-z]+(?=[_-])", path.rpartition("/")[2])
    return split_name(match[0]) if match else None


def splits_of_files(paths: Sequence[str]) -> list[str | None]:
    """What the files' own names say, as `train_01.png` and `12_test.png` do.

    A stray name says nothing, so train and another split must be named by a tenth of the files.
    """
    if not any(_ANY_SPELLING.search(path.rpartition("/")[2]) for path in paths[:: 1 + len(paths) // 5000]):
        return [None] * len(paths)
    stems = [
        re.sub(r"\d+", "0", name) if _ANY_SPELLING.search(name := path.rpartition("/")[2]) else ""
        for path in paths
    ]
    mentioned = _splits_mentioned(set(stems))
    splits = [mentioned.get(stem) for stem in stems]
    kinds = set(mentioned.values())
    if "train" in kinds and len(kinds) > 1 and 10 * sum(map(bool, splits)) >= len(paths):
        return splits
    return [None] * len(paths)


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
        mentioned = _splits_mentioned(names)
        kinds = set(mentioned.values())
        if kinds == {"test"}:  # Beside test, `trainval` is everything else.
            mentioned |= {name: "train" for name in names if "".join(words(name)).startswith("trainval")}
            kinds = set(mentioned.values())
        holds_all = len(names) == 1 and all(
            len(children[parent[:depth]]) == 1 for depth in range(len(parent))
        )
        loose = (len(kinds) > 1 and 2 * len(mentioned) >= len(names)) or (holds_all and kinds == {"test"})
        if len(mentioned) == 1 and len(names) <= 3 and kinds <= {"train", "test"}:
            loose = loose or _has_unknown_counterpart(next(iter(mentioned)), names)
        for name, split in mentioned.items():
            splits[*parent, name] = split_name(name) or (split if loose else None)
    found = {}
    for folder, path in paths.items():
        named = [splits.get(path[: depth + 1]) for depth in range(len(path))]
        levels = tuple(name for name, split in zip(path, named, strict=True) if not split)
        found[folder] = Place(next(filter(None, reversed(named)), None), levels)
    return found
