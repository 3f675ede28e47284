"""The files of a source, listed once, whether it is a folder, a file, an archive or a URL."""

import os
import re
import tempfile
from collections.abc import Collection, Iterator
from pathlib import Path

from hla_vit.data.images import IMAGE_SUFFIXES, looks_like_image
from hla_vit.data.index import INDEX_FILE, MANIFEST_FILE
from hla_vit.data.remote import download
from hla_vit.errors import UserError
from hla_vit.packing.labels import EXPRESSIONS, canonical
from hla_vit.packing.readers.archives import TAR_SUFFIXES, extract, holds_samples, without_suffix
from hla_vit.packing.splits import split_in
from hla_vit.packing.tables import table_kind
from hla_vit.text import without_secrets

WORK_MARKER = "hla-vit-is-packing-here"
"""An empty file, by which the hidden folder in which a pack is built is known to be ours."""

ARCHIVE_SUFFIXES = (".zip", ".7z", ".rar", *TAR_SUFFIXES)
# Any other file might hold a face, so it is packed or listed.
_DOCUMENTS = tuple(
    ".npy .txt .csv .tsv .json .jsonl .lst .md .db .ini .xml .yaml .yml .xls .xlsx .pdf .py .ipynb .pts .log "
    ".html .doc .docx .cache .bib readme license licence".split()
)


class Tree:
    """A file's name is its path from the source's top, with forward slashes."""

    def __init__(self, source: str, scratch: Path, is_surroundings: bool = False) -> None:
        self.source, self.scratch = without_secrets(source), scratch
        self.is_surroundings = is_surroundings
        """It is the folder around a label file, of which only some files belong to the dataset."""
        if "://" in source:
            self.root = download(source, Path(tempfile.mkdtemp(dir=scratch)))
        else:
            self.root = Path(os.path.abspath(os.path.expanduser(source)))
        if not self.root.is_dir() and not self.root.is_file():
            raise UserError(
                f"{self.source} does not exist as a file or folder. Give the folder, label file or archive "
                "of a dataset."
            )
        self.name = without_suffix(self.root.name)
        self.single_file = self.root.name if self.root.is_file() else None
        self.images: list[str] = []
        """By their extension or, where that is unknown, their content."""
        self.tables: list[str] = []
        self.others: list[str] = []
        """Neither images nor documents: archives, videos and the like."""
        self.links: list[str] = []
        self.trees = [self]
        """With those that `with_images` made."""
        self._homes: dict[str, str] = {}
        self._passed_over: dict[str, str] = {}
        self._read: set[str] = set()
        if self.single_file:
            self.root = self.root.parent
            self._add_file(str(self.root), self.single_file)
        else:
            self._add_folder(str(self.root))

    def _add_file(self, home: str, name: str) -> None:
        is_new, lower = name not in self._homes, name.lower()
        self._homes[name] = home
        if not is_new or lower.endswith(".npy"):
            return
        if lower.endswith(IMAGE_SUFFIXES):
            self.images.append(name)
        elif table_kind(lower):
            self.tables.append(name)
        elif not lower.endswith(_DOCUMENTS):
            (self.images if looks_like_image(f"{home}/{name}") else self.others).append(name)

    def _add_folder(
        self, home: str, prefix: str = "", ancestors: tuple[str, ...] = (), hidden: bool = False
    ) -> None:
        folder = f"{home}/{prefix}"
        if (real := os.path.realpath(folder)) in ancestors:  # A link back up would never end.
            return
        try:
            entries = {entry.name: entry for entry in os.scandir(folder)}
        except OSError as error:
            if hidden:
                return
            raise UserError(
                f"Cannot list {error.filename}: {error.strerror}. Check its permissions."
            ) from None
        if prefix and (WORK_MARKER in entries or {MANIFEST_FILE, INDEX_FILE} <= entries.keys()):
            return  # A pack, or one that is being built.
        subfolders = []
        for name in sorted(entries):
            entry, is_hidden = entries[name], hidden or name[0] == "."
            if name.startswith(("._", "__MACOSX")) or (is_hidden and self.is_surroundings):
                continue
            if entry.is_symlink():
                if is_hidden:
                    continue
                self.links.append(entry.path)
            if entry.is_dir():
                subfolders.append((name, is_hidden))
            elif is_hidden:
                if name.lower().endswith(IMAGE_SUFFIXES):
                    self._passed_over[prefix + name] = "hidden files"
            elif entry.is_file() or name.lower().endswith(IMAGE_SUFFIXES):
                self._add_file(home, prefix + name)
            else:
                self._passed_over[prefix + name] = "broken links, pipes or devices"
        for name, is_hidden in subfolders:
            self._add_folder(home, f"{prefix}{name}/", (*ancestors, real), is_hidden)

    def __contains__(self, name: str) -> bool:
        return name in self._homes

    @property
    def names(self) -> list[str]:
        return list(self._homes)

    def path(self, name: str) -> str:
        return f"{self._homes.get(name, self.root)}/{name}"

    def container(self, name: str) -> Path:
        """The path of a file that a reader takes images out of, which is then not listed as unread."""
        self._read.add(name)
        return Path(self.path(name))

    def ending(self, *suffixes: str) -> list[str]:
        return [name for name in self._homes if name.lower().endswith(suffixes)]

    def named(self, pattern: str) -> list[str]:
        """Files other than images whose path ends in `pattern`, in any letter case, nearest the top first."""
        matches, images = re.compile(rf"/(?:{pattern})$", re.IGNORECASE).search, set(self.images)
        found = (name for name in self._homes if name not in images and matches(f"/{name}"))
        return sorted(found, key=lambda name: name.count("/"))

    def with_images(self, named: str | None, lists_folder: str = "") -> "Tree":
        """Where a label file's images are: where the user says, or around it. `lists_folder` holds none."""
        if named:
            pictures = Tree(named, self.scratch)
            if pictures.single_file:
                pictures.unpack_archives(only_parts=False)
        elif self.single_file:
            above = self.root.name.lower() == lists_folder
            pictures = Tree(str(self.root.parent if above else self.root), self.scratch, is_surroundings=True)
        else:
            return self
        self.trees.append(pictures)
        return pictures

    def unpack_archives(self, only_parts: bool) -> bool:
        """Replaces archives by their files, as if each were unpacked where it lies.

        A part is an archive that is named after a split or an expression which has no folder of images yet.
        """
        archives = [name for name in self.others if name.lower().endswith((".zip", *TAR_SUFFIXES))]
        if archives and only_parts:
            present = {name.rpartition("/")[0] for name in self.images}
            archives = [
                name for name in archives if present and _is_lacking_part(without_suffix(name), present)
            ]
        archives = [name for name in archives if not holds_samples(self.path(name))]
        for name in archives:
            home = Path(tempfile.mkdtemp(dir=self.scratch))
            # `train.zip` may hold bare class folders, so its name is kept as a folder.
            extract(Path(self.path(name)), home if name == self.single_file else home / without_suffix(name))
            del self._homes[name]
            self.others.remove(name)
            self._add_folder(str(home))
            self.single_file = None
        return bool(archives)

    def unread(self, used: Collection[object]) -> Iterator[tuple[str, str]]:
        """Each file that might hold a face and whose path is not in `used`, with the reason."""
        unused = {name: "images that no label names" for name in self.images if self.path(name) not in used}
        for name in self.others:
            if name not in self._read and self.path(name) not in used:
                is_archive = name.lower().endswith(ARCHIVE_SUFFIXES)
                unused[name] = (
                    "archives; unpack one to include it" if is_archive else "files that are not images"
                )
        folders = {name.rpartition("/")[0] for name in self.images if name not in unused}
        for name, why in (unused | self._passed_over).items():
            if not self.is_surroundings or name.rpartition("/")[0] in folders:
                yield name, why


def _is_lacking_part(stem: str, present: set[str]) -> bool:
    parent, _, name = stem.rpartition("/")
    if split := split_in(name):
        return split not in map(split_in, present)
    siblings = {
        canonical(path.removeprefix(parent).lstrip("/").partition("/")[0])
        for path in present
        if path.startswith(parent)
    }
    return canonical(name) in set(EXPRESSIONS) - siblings
