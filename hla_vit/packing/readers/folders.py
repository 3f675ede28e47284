"""A folder for each class, with or without folders for splits, people and clips."""

import os
from collections import defaultdict
from collections.abc import Collection

from hla_vit.errors import UserError, some
from hla_vit.packing.groups import CLIP, PERSON
from hla_vit.packing.labels import EXPRESSIONS, canonical, number
from hla_vit.packing.readers.base import PackOptions, Reader, Sample, Source
from hla_vit.packing.readers.tree import ARCHIVE_SUFFIXES, Tree
from hla_vit.packing.splits import Place, places
from hla_vit.registry import register


def _class_level(paths: list[tuple[str, ...]], known: Collection[str], source: str) -> int:
    """The depth at which folders are classes: where they name `known` ones, or the only one that varies."""
    levels = [{path[depth] for path in paths if depth < len(path)} for depth in range(max(map(len, paths)))]
    named = [depth for depth, names in enumerate(levels) if any(canonical(name) in known for name in names)]
    varied = [depth for depth, names in enumerate(levels) if len(names) > 1]
    impersonal = [
        depth
        for depth in varied
        if not all(PERSON.fullmatch(name) or CLIP.fullmatch(name) for name in levels[depth])
    ]
    candidates = (
        [depth for depth in named if depth in varied]
        or named[-1:]
        or impersonal
        or varied
        or [len(levels) - 1]
    )
    if len(candidates) > 1:
        # Clips are often numbered as classes are, but then they lie below them.
        if candidates[0] in named and all(
            number(name) is not None for depth in candidates[1:] for name in levels[depth]
        ):
            return candidates[0]
        first, second = (some(sorted(levels[depth])) for depth in candidates[:2])
        raise UserError(
            f"In {source}, the classes could be the folders {first} or the folders {second}. "
            "Say which with --label-pattern, such as '^([^/]+)/' for the outermost folder."
        )
    return max(0, candidates[0])


def _labels(found: dict[str, Place], source: str) -> dict[str, str]:
    """Each folder's class, or nothing. Splits may differ in depth, so train's classes guide the others."""
    by_split = defaultdict(list)
    for folder, place in found.items():
        by_split[place.split].append(folder)
    labels: dict[str, str] = {}
    for split in sorted(by_split, key=lambda split: (split != "train", split or "~")):
        known = {*EXPRESSIONS, *map(canonical, labels.values())} - {""}
        level = _class_level([found[folder].levels for folder in by_split[split]], known, source)
        labels |= {folder: "".join(found[folder].levels[level : level + 1]) for folder in by_split[split]}
    return labels


def _refuse_empty_classes(class_folders: set[str], labels: set[str]) -> None:
    for parent in sorted({os.path.dirname(folder) for folder in class_folders}):
        for entry in sorted(os.scandir(parent), key=lambda entry: entry.name):
            if not entry.is_dir() or entry.name.startswith((".", "__")) or canonical(entry.name) in labels:
                continue
            is_class = canonical(entry.name) in EXPRESSIONS or number(entry.name) is not None
            if is_class or all(name.startswith(".") for name in os.listdir(entry)):
                raise UserError(f"The class folder {entry.path} is empty of images. Add some, or remove it.")


@register("reader", "folders")
class ClassFolders(Reader):
    rank = 50

    def recognises(self, tree: Tree, options: PackOptions) -> bool:
        return any("/" in name for name in tree.images)

    def read(self, tree: Tree, options: PackOptions) -> Source:
        found = places(name.rpartition("/")[0] for name in tree.images)
        labels = _labels(found, tree.source)
        if not any(labels.values()):
            raise UserError(
                f"{tree.source} has no class folders. Sort the images into a folder for each class, pack a "
                "table of paths and labels with --images, or read the file names with --label-pattern."
            )
        # Whatever else lies in a class folder is tried as an image, so that it counts if it is unusable.
        images = set(tree.images)
        tried = images | {name for name in tree.others if not name.lower().endswith(ARCHIVE_SUFFIXES)}
        samples = []
        for name in filter(tried.__contains__, tree.names):
            folder = name.rpartition("/")[0]
            if label := labels.get(folder):
                samples.append(Sample(name, found[folder].split, label, tree.path(name)))
            elif name in images:
                samples.append(
                    Sample(name, found[folder].split, "", tree.path(name), problem="not in a class folder")
                )
        homes = {sample.source.rpartition("/")[0]: sample.source for sample in samples if sample.label}
        class_folders = {
            os.path.dirname(tree.path(name))
            for folder, name in homes.items()
            if f"/{folder}".endswith(f"/{labels[folder]}")
        }
        _refuse_empty_classes(class_folders, set(map(canonical, set(labels.values()))))
        return Source("folders", samples)
