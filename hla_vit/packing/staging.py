"""A pack is built beside its destination and appears there whole, or not at all."""

import os
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from hla_vit.errors import UserError
from hla_vit.files import flush_to_disk, sole_writer
from hla_vit.outputs import check_apart, check_ours
from hla_vit.packing.ownership import files_of_pack
from hla_vit.packing.readers.tree import WORK_MARKER


def _check_destination(out: Path, overwrite: bool) -> None:
    if not out.exists():
        return
    if not out.is_dir() or os.path.ismount(out) or out == Path.cwd():
        raise UserError(f"{out} cannot become a pack. Name a new folder, such as {out.parent / 'pack'}.")
    present = sorted(out.iterdir())
    check_ours(present, files_of_pack(out).__contains__)
    if present and not overwrite:
        raise UserError(f"{out} already holds a pack. Name another folder, or replace it with --overwrite.")


def _is_work_folder(path: Path) -> bool:
    return path.is_dir() and not path.is_symlink() and ((path / WORK_MARKER).exists() or not os.listdir(path))


@contextmanager
def _work_folder(out: Path, inputs: list[str]) -> Iterator[Path]:
    """A hidden folder beside `out` that only this job uses, cleared of what a killed job left."""
    work = out.with_name(f".{out.name}.packing")
    check_apart(work, inputs)
    check_ours([work], _is_work_folder)
    work.mkdir(parents=True, exist_ok=True)
    (work / WORK_MARKER).touch()

    def clear() -> None:
        if (work / "replaced").exists() and not out.exists():  # Stopped between the two renames.
            (work / "replaced").rename(out)
        for name in ("pack", "scratch", "replaced"):
            shutil.rmtree(work / name, ignore_errors=True)

    with ExitStack() as lock:
        lock.enter_context(sole_writer(work / "lock", out))
        try:
            clear()
            yield work
        finally:
            clear()
            lock.close()  # A network file system cannot remove a folder that holds an open file.
            if set(os.listdir(work)) <= {"lock", WORK_MARKER}:
                shutil.rmtree(work, ignore_errors=True)


@contextmanager
def staged(out: Path, inputs: list[str], overwrite: bool) -> Iterator[tuple[Path, Path]]:
    """Yields the folder to fill and a scratch folder."""
    check_apart(out, inputs)
    out = out.expanduser().resolve()
    try:
        with _work_folder(out, inputs) as work:
            _check_destination(out, overwrite)
            for name in ("pack", "scratch"):
                (work / name).mkdir()
            yield work / "pack", work / "scratch"
            _check_destination(out, overwrite)  # The user may have put a file there meanwhile.
            if out.exists() and os.listdir(out):
                for file in (work / "pack").iterdir():  # Before the only other copy goes.
                    flush_to_disk(file)
                out.rename(work / "replaced")
            (work / "pack").rename(out)
    except OSError as error:
        raise UserError(
            f"Packing into {out} failed: {error}. Nothing was changed. Check the free space and permissions."
        ) from error
