"""A folder for each class, with or without a folder for each split."""

import os
import posixpath

from hla_vit.data.images import IMAGE_SUFFIXES
from hla_vit.errors import UserError, some
from hla_vit.packing.labels import EXPRESSIONS, canonical, number, split_name
from hla_vit.packing.readers.base import PackOptions, Sample, Source
from hla_vit.packing.readers.tree import TAR_SUFFIXES, Tree

# Anything else in a class folder is tried as an image, so that no face is dropped without a word.
_DOCUMENTS = ".txt .csv .tsv .json .md .db .ini .xml .yaml .yml .npy .xlsx .pdf .py .ipynb .pts .log .zip"
_NOT_IMAGES = (*_DOCUMENTS.split(), *TAR_SUFFIXES)


def split_and_rest(folder: str) -> tuple[str | None, list[str]]:
    parts = folder.split("/") if folder else []
    splits = [split for split in map(split_name, parts) if split]
    return splits[-1] if splits else None, [part for part in parts if not split_name(part)]


def _class_level(paths: list[list[str]], source: str) -> int:
    """The depth at which folders are classes: where they name expressions, or the only one that varies."""
    levels = [{path[depth] for path in paths if depth < len(path)} for depth in range(max(map(len, paths)))]
    named = [depth for depth, names in enumerate(levels) if set(map(canonical, names)) & set(EXPRESSIONS)]
    varied = [depth for depth, names in enumerate(levels) if len(names) > 1]
    candidates = [depth for depth in named if depth in varied] or varied or named or [len(levels) - 1]
    if len(candidates) > 1:
        first, second = (some(sorted(levels[depth])) for depth in candidates[:2])
        raise UserError(
            f"In {source}, the classes could be the folders {first} or the folders {second}. "
            "Pack a folder further down, or list the images in a CSV of path and label."
        )
    return candidates[0]


def _refuse_empty_classes(class_folders: set[str], labels: set[str]) -> None:
    for parent in sorted({os.path.dirname(folder) for folder in class_folders}):
        for entry in sorted(os.scandir(parent), key=lambda entry: entry.name):
            if not entry.is_dir() or entry.name.startswith((".", "__")) or canonical(entry.name) in labels:
                continue
            is_class = canonical(entry.name) in EXPRESSIONS or number(entry.name) is not None
            if is_class or not any(not name.startswith(".") for name in os.listdir(entry)):
                raise UserError(f"The class folder {entry.path} is empty. Add its images, or remove it.")


def read(tree: Tree, options: PackOptions) -> Source:
    places = {folder: split_and_rest(folder) for folder in {posixpath.dirname(name) for name in tree.images}}
    if not any(rest for _, rest in places.values()):
        raise UserError(
            f"{tree.source} has no class folders. Sort the images into a folder for each class, "
            "or pack a CSV of path and label with --images."
        )
    level = _class_level([rest for _, rest in places.values()], tree.source)
    samples, class_folders = [], set()
    for name in tree.names:
        folder = name.rpartition("/")[0]
        if folder not in places or name.lower().endswith(_NOT_IMAGES):
            continue
        split, rest = places[folder]
        if level < len(rest):
            samples.append(Sample(name, split, rest[level], tree.path(name)))
            if level == len(rest) - 1 and folder.endswith(rest[level]):
                class_folders.add(os.path.dirname(tree.path(name)))
        elif name.lower().endswith(IMAGE_SUFFIXES):
            samples.append(Sample(name, split, "", tree.path(name), problem="not in a class folder"))
    _refuse_empty_classes(class_folders, set(map(canonical, {sample.label for sample in samples})))
    return Source("folders", samples)
