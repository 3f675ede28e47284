"""The files of a source, listed once, whether it is a folder, a file, an archive or a URL."""

import os
import posixpath
import re
import shutil
import tarfile
import tempfile
import zipfile
import zlib
from functools import cached_property
from itertools import islice
from pathlib import Path

from hla_vit.data.images import IMAGE_SUFFIXES
from hla_vit.data.remote import download
from hla_vit.errors import UserError, first_line, some
from hla_vit.packing.labels import split_in
from hla_vit.text import folded

TAR_SUFFIXES = (".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")
TAR_ERRORS = (tarfile.TarError, EOFError, OSError, zlib.error)


class Tree:
    def __init__(self, source: str, scratch: Path) -> None:
        self.source, self.scratch = source, scratch
        self.root = download(source, scratch) if "://" in source else Path(source).expanduser().absolute()
        if not self.root.exists():
            raise UserError(f"{source} does not exist. Give the folder, label file or archive of a dataset.")
        self.single_file = self.root.name if self.root.is_file() else None
        self._homes: dict[str, str] = {}
        if self.single_file:
            self.root = self.root.parent
            self._homes[self.single_file] = str(self.root)
        else:
            self._add(self.root)

    def _add(self, home: Path) -> None:
        home_text, seen = str(home), set()
        for folder, subfolders, files in os.walk(home_text, followlinks=True, onerror=_refuse_unlisted):
            # A link back to an ancestor would never end.
            if (real := os.path.realpath(folder)) in seen and os.path.realpath(f"{folder}/..").startswith(
                real
            ):
                subfolders.clear()
                continue
            if "manifest.json" in files and "index.parquet" in files and folder != home_text:
                subfolders.clear()  # An earlier pack, written inside its own source.
                continue
            seen.add(real)
            subfolders[:] = sorted(name for name in subfolders if not name.startswith((".", "__MACOSX")))
            prefix = folder[len(home_text) :].lstrip("/") + "/" if folder != home_text else ""
            for name in sorted(files):
                if not name.startswith("."):
                    self._homes[prefix + name] = home_text

    def path(self, name: str) -> str:
        return f"{self._homes.get(name, self.root)}/{name}"

    def ending(self, *suffixes: str) -> list[str]:
        return [name for name in self._homes if name.lower().endswith(suffixes)]

    def named(self, pattern: str) -> list[str]:
        """Files whose path ends in `pattern`, in any letter case, nearest to the root first."""
        matches = re.compile(rf"/(?:{pattern})$", re.IGNORECASE).search
        return sorted((name for name in self._homes if matches(f"/{name}")), key=lambda name: name.count("/"))

    @property
    def names(self) -> list[str]:
        return list(self._homes)

    @cached_property
    def images(self) -> list[str]:
        return self.ending(*IMAGE_SUFFIXES)

    def with_images(self, named: str | None, lists_folder: str = "") -> "Tree":
        """Where a label file's images are: where the user says, or around it. `lists_folder` holds none."""
        if named or not self.single_file:
            return Tree(named, self.scratch) if named else self
        above = lists_folder and self.root.name.lower() == lists_folder
        return Tree(str(self.root.parent if above else self.root), self.scratch)

    def unpack_archives(self) -> bool:
        """Replaces each archive by its files, as if it were unpacked where it lies."""
        archives = [name for name in self.ending(".zip", *TAR_SUFFIXES) if not self.holds_samples(name)]
        for name in archives:
            home = Path(tempfile.mkdtemp(dir=self.scratch))
            # `train.zip` may hold bare class folders, so its name is kept as a folder.
            folder = re.sub(r"\.(zip|tgz|tar(\.\w+)?)$", "", name, flags=re.IGNORECASE)
            _extract(Path(self.path(name)), home if name == self.single_file else home / folder)
            del self._homes[name]
            self._add(home)
        if archives:
            self.single_file = None
            self.__dict__.pop("images", None)
        return bool(archives)

    def holds_samples(self, name: str) -> bool:
        """Whether this is a WebDataset tar, with each image's label beside it."""
        if not name.lower().endswith(TAR_SUFFIXES):
            return False
        try:
            with tarfile.open(self.path(name)) as tar:
                members = [member.name.lower() for member in islice(tar, 24)]
        except TAR_ERRORS as error:
            raise _damaged(name, error) from error
        stems = [  # As in WebDataset, a key ends at the first dot of a file's name.
            {re.sub(r"(?<=[^/])\.[^/]*$", "", member) for member in members if member.endswith(suffixes)}
            for suffixes in (IMAGE_SUFFIXES, (".cls", ".json", ".txt", ".label", ".pkl", ".pyd", ".pickle"))
        ]
        return bool(stems[0] & stems[1])


class ImageFinder:
    """Finds the image that a label file means, despite backslashes, letter case and wrapper folders."""

    def __init__(self, tree: Tree) -> None:
        self._by_name: dict[str, list[str]] = {}
        for name in tree.names:
            self._by_name.setdefault(folded(name.rpartition("/")[2]), []).append(name)

    def find(self, written: str, near: str = "", split: str | None = None) -> str | None:
        """`near` is the label file's folder. Raises if several images fit equally well."""
        written = posixpath.normpath(written.replace("\\", "/"))
        found = self._by_name.get(folded(written.rpartition("/")[2]), [])
        for exact in (posixpath.normpath(posixpath.join(near, written)), written):
            if exact in found:
                return exact
        tail = f"/{folded(written)}"
        exact_case_apart = (f"/{folded(near)}{tail}", tail)
        found = [name for name in found if f"/{folded(name)}" in exact_case_apart] or [
            name for name in found if f"/{folded(name)}".endswith(tail)
        ]
        if len(found) > 1 and split:
            found = [name for name in found if split_in(posixpath.dirname(name)) == split] or found
        if len(found) > 1:
            raise UserError(f"'{written}' could be any of {some(found)}. Point --images at the right folder.")
        return found[0] if found else None


def _refuse_unlisted(error: OSError) -> None:
    raise UserError(f"Cannot list {error.filename}: {error.strerror}. Check its permissions.")


def _damaged(name: object, error: Exception) -> UserError:
    return UserError(f"Cannot unpack {name}: {first_line(error)}. Download it again, or unpack it yourself.")


def _extract(archive: Path, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)

    def check_room(size: int) -> None:
        if size > (free := shutil.disk_usage(folder).free):
            raise UserError(
                f"{archive} needs {size / 1e9:.1f} GB beside the pack; {free / 1e9:.1f} GB are free."
            )

    try:
        if archive.suffix.lower() == ".zip":
            with zipfile.ZipFile(archive) as zipped:
                check_room(sum(member.file_size for member in zipped.infolist()))
                for member in zipped.infolist():
                    member.filename = member.filename.replace("\\", "/")
                    zipped.extract(member, folder)  # Drops `..` and leading slashes.
        else:
            with tarfile.open(archive) as tar:
                check_room(sum(member.size for member in tar))
                tar.extractall(folder, filter="data")
    except tarfile.FilterError as error:
        raise UserError(f"{archive} is unsafe and was not packed: {error}. Use another copy.") from error
    except (*TAR_ERRORS, zipfile.BadZipFile, RuntimeError) as error:
        raise _damaged(archive, error) from error
