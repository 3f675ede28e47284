"""The files that a path stands for. Each one is given to the model or accounted for."""

import os
from collections.abc import Iterable
from dataclasses import dataclass, field

from hla_vit.data.images import IMAGE_SUFFIXES

_TEXT_SUFFIXES = tuple(
    ".txt .csv .tsv .json .jsonl .xml .xmp .yaml .yml .md .html .log .ini .py .ipynb".split()
)
_SYSTEM_FILES = ("thumbs.db",)


@dataclass
class Photos:
    paths: list[str] = field(default_factory=list)
    """Everything that might be an image or a video. A folder among them is unreadable or has no such file."""
    ignored: list[str] = field(default_factory=list)
    """Text files, hidden files and folders, and links to folders that are listed already."""
    links: list[str] = field(default_factory=list)
    """The links that were followed, which make their targets inputs too."""


def find_photos(names: Iterable[str]) -> Photos:
    photos = Photos()
    for name in map(os.path.expanduser, names):
        before = len(photos.paths)
        if os.path.isdir(name):
            _walk(name, photos, set())
        if len(photos.paths) == before:
            photos.paths.append(name)
    return photos


def _walk(folder: str, photos: Photos, visited: set[str]) -> None:
    real = os.path.realpath(folder)
    visited.add(real)
    try:
        entries = sorted(os.scandir(folder), key=lambda entry: entry.name)
    except OSError:
        photos.paths.append(folder)
        return
    for entry in entries:
        if _is_no_photo(entry):
            photos.ignored.append(entry.path)
            continue
        if entry.is_symlink():
            target = os.path.realpath(entry.path)
            if target in visited or os.path.commonpath([target, real]) == target:
                photos.ignored.append(entry.path)
                continue
            photos.links.append(entry.path)
        if os.path.isdir(entry.path):
            _walk(entry.path, photos, visited)
        else:
            photos.paths.append(entry.path)


def _is_no_photo(entry: os.DirEntry[str]) -> bool:
    name = entry.name.lower()
    if name.startswith("."):  # macOS keeps the attributes of a.jpg in ._a.jpg.
        return name.startswith("._") or not name.endswith(IMAGE_SUFFIXES)
    return (name in _SYSTEM_FILES or name.endswith(_TEXT_SUFFIXES)) and not os.path.isdir(entry.path)
