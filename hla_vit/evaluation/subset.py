"""Finds the images that a list names, such as the field's occlusion and pose lists."""

import re
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np

from hla_vit.data.index import Split
from hla_vit.errors import UserError, some
from hla_vit.text import folded

Parts = tuple[str, ...]
"""A path's folders and its stem, in lower case."""


def _parts(name: str) -> Parts:
    parts = [part for part in re.split(r"[/\\]", folded(name)) if part not in ("", ".")] or [""]
    # AffectNet's names are hashes, which its lists put in a folder's place, or under folders of their own.
    if hashes := [part for part in parts if re.match(r"[0-9a-f]{32}", part)]:
        parts = hashes[-1:] if re.match(r"[0-9a-f]{32}|\d\.jpg", parts[-1]) else parts
    stem = re.sub(r"(_aligned)?(\.[a-z]{3,4})?$", "", parts[-1])
    return (*parts[:-1], re.sub(r"^\d+_(?=fer)", "", stem))  # `1_fer0034656.png` starts with its label.


class _Finder:
    """Looks in the whole pack, so that an entry for an image of another split matches none of this one."""

    def __init__(self, split: Split) -> None:
        others = tuple(name for name in split.pack.manifest["counts"] if name not in split.names)
        self.count = len(split)
        splits = [split, Split(split.pack, others)] if others else [split]
        self.sources: list[str] = [
            source for each in splits for source in each.columns("source")["source"].to_pylist()
        ]
        self.parts = [_parts(source) for source in self.sources]
        self.folders = {folder for parts in self.parts for folder in parts[:-1]}
        self.by_ending: dict[Parts, list[int]] = defaultdict(list)
        for row, parts in enumerate(self.parts):
            for start in range(len(parts)):
                self.by_ending[parts[start:]].append(row)

    def find(self, name: str) -> list[int]:
        """The split's rows whose path ends as `name` does, or is its end."""
        parts = _parts(name)
        rows = self.by_ending.get(parts, [])
        for start in range(1, len(parts)):
            ending = parts[start:]
            rows = rows or [row for row in self.by_ending.get(ending, []) if self.parts[row] == ending]
        rows = [row for row in rows or self._by_stem(parts) if row < self.count]
        written = name.replace("\\", "/").rpartition("/")[2]
        return [row for row in rows if self.sources[row].endswith(written)] or rows

    def _by_stem(self, parts: Parts) -> list[int]:
        """For a list made with other folders than the pack's, where the stem leaves no doubt."""
        rows = self.by_ending.get(parts[-1:], [])
        if not rows or any(self.sources[row] != self.sources[rows[0]] for row in rows):
            return []
        elsewhere = self.folders.intersection(parts[:-1]).difference(self.parts[rows[0]])
        if not parts[-1].isdecimal():  # The field's lists put the label's number before a unique name.
            elsewhere = {folder for folder in elsewhere if not folder.isdecimal()}
        return [] if elsewhere else rows


def listed_rows(path: Path, split: Split) -> tuple[np.ndarray, dict[str, Any]]:
    """The rows that a list names, and how well it matched. An entry names one image at most."""
    lines = path.read_text("utf-8-sig", "replace").splitlines()
    entries = list(dict.fromkeys(filter(None, (line.strip().strip(",;") for line in lines))))
    finder, rows, unmatched = _Finder(split), set(), []
    for entry in entries:
        # A name may hold spaces, and further columns may follow it.
        names = (entry, re.split(r"[\t,;]", entry)[0], re.sub(r"(\s+\d+)+$", "", entry), entry.split()[0])
        found = next(filter(None, (finder.find(name.strip(' "')) for name in names)), [])
        if len(sources := sorted({finder.sources[row] for row in found})) > 1:
            raise UserError(
                f"The entry {entry} of {path} fits {len(sources):,} images ({some(sources)}). "
                "Write each entry with its folders, as shown here."
            )
        rows.update(found)
        if not found:
            unmatched.append(entry)
    if not rows:
        raise UserError(
            f"None of the {len(entries):,} entries of {path} ({some(entries, 2)}) names an image of "
            f"{' + '.join(split.names)} ({some(finder.sources[:2])}). Check that the list is for this "
            "dataset, release and --split."
        )
    matched = len(entries) - len(unmatched)
    report = {"file": path.name, "entries": len(entries), "matched": matched, "unmatched": unmatched}
    return np.array(sorted(rows)), report
