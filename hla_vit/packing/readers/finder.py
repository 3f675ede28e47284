"""Finds the image that a label file means, despite backslashes, letter case and wrapper folders."""

import os
import posixpath
from collections import defaultdict
from functools import cached_property

from hla_vit.errors import UserError, some
from hla_vit.packing.readers.tree import Tree
from hla_vit.packing.splits import split_in
from hla_vit.text import folded


class ImageFinder:
    def __init__(self, tree: Tree) -> None:
        self.tree = tree

    @cached_property
    def _by_tail(self) -> dict[str, list[str]]:
        """The files whose path ends in each run of names, with or without the extension."""
        found = defaultdict(list)
        for name in (*self.tree.images, *self.tree.others):
            parts = folded(name).split("/")
            for start in range(len(parts)):
                found["/".join(parts[start:])].append(name)
        return found

    @cached_property
    def _suffixes(self) -> list[str]:
        return sorted({posixpath.splitext(name)[1].lower() for name in self.tree.images})

    def find(self, written: str, near: str = "", split: str | None = None) -> tuple[str, str | None]:
        """The image's name, and its path unless it is missing. `near` is the label file's folder."""
        if not written or "://" in written:
            return written, None
        written = posixpath.normpath(written.replace("\\", "/"))
        beside = posixpath.normpath(posixpath.join(near, written))
        for name in (beside, written, written.removeprefix(f"{self.tree.root}/")):
            if name in self.tree:
                return name, self.tree.path(name)
        if found := self._search(written, beside, split):
            return found, self.tree.path(found)
        # The path may lead out of the source, or start at a folder above it.
        bases = [self.tree.root / near, *(self.tree.root.parents if "/" in written else ())]
        paths = (os.path.normpath(os.path.join(base, written)) for base in bases)
        if not (path := next(filter(os.path.isfile, paths), None)):
            return self._moved(written)
        name = path.removeprefix(f"{self.tree.root}/")
        return name if name in self.tree else written, path

    def _search(self, written: str, beside: str, split: str | None) -> str | None:
        tails = [folded(written)]
        if tails[0] not in self._by_tail:
            tails = [tails[0] + suffix for suffix in self._suffixes]
        found = [name for tail in tails for name in self._by_tail.get(tail, ())]
        if len(found) > 1:
            wanted = {folded(beside), folded(written)}
            exact = [name for name in found if wanted & {folded(name), folded(posixpath.splitext(name)[0])}]
            found = (
                exact
                or [name for name in found if split and split_in(posixpath.dirname(name)) == split]
                or found
            )
        if len(found) > 1:
            raise UserError(f"'{written}' could be any of {some(found)}. Point --images at the right folder.")
        return found[0] if found else None

    def _moved(self, written: str) -> tuple[str, str | None]:
        """For a path from another machine, which ends in a whole name of this source."""
        parts = folded(written).split("/")
        for start in range(1, len(parts)):
            tail = "/".join(parts[start:])
            if whole := [name for name in self._by_tail.get(tail, ()) if folded(name) == tail]:
                return whole[0], self.tree.path(whole[0])
            if os.path.isdir(self.tree.path(written.split("/")[start - 1] or "-")):
                break  # The rest names a missing file in one of this source's folders.
        return written, None
