"""Zips and tars, unpacked without letting a member write outside its folder."""

import re
import shutil
import tarfile
import zipfile
import zlib
from itertools import islice
from pathlib import Path

from hla_vit.data.images import IMAGE_SUFFIXES
from hla_vit.errors import UserError, first_line

TAR_SUFFIXES = (".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")
TAR_ERRORS = (tarfile.TarError, EOFError, OSError, zlib.error)
_LABEL_MEMBERS = (".cls", ".json", ".txt", ".label", ".pkl", ".pyd", ".pickle")


def without_suffix(archive: str) -> str:
    return re.sub(r"\.(zip|tgz|tar(\.\w+)?)$", "", archive, flags=re.IGNORECASE)


def holds_samples(path: str) -> bool:
    """Whether this is a WebDataset tar, with each image's label beside it."""
    if not path.lower().endswith(TAR_SUFFIXES):
        return False
    try:
        with tarfile.open(path) as tar:
            members = [member.name.lower() for member in islice(tar, 24)]
    except TAR_ERRORS as error:
        raise _damaged(path, error) from error
    stems = [  # As in WebDataset, a key ends at the first dot of a file's name.
        {re.sub(r"(?<=[^/])\.[^/]*$", "", member) for member in members if member.endswith(suffixes)}
        for suffixes in (IMAGE_SUFFIXES, _LABEL_MEMBERS)
    ]
    return bool(stems[0] & stems[1])


def _damaged(name: object, error: Exception) -> UserError:
    return UserError(f"Cannot unpack {name}: {first_line(error)}. Download it again, or unpack it yourself.")


def extract(archive: Path, folder: Path) -> None:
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
