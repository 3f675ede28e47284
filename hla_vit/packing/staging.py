"""A pack is built beside its destination and appears there whole, or not at all."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from hla_vit.data.index import PACK_FILE
from hla_vit.errors import UserError, some
from hla_vit.files import flush_to_disk, sole_writer


def _check_destination(out: Path, overwrite: bool) -> None:
    if not out.exists():
        return
    if not out.is_dir() or os.path.ismount(out) or out == Path.cwd():
        raise UserError(f"{out} cannot become a pack. Name a new folder, such as {out.parent / 'pack'}.")
    names = sorted(os.listdir(out))
    if foreign := [name for name in names if not PACK_FILE.fullmatch(name)]:
        raise UserError(f"{out} holds other files ({some(foreign)}). Name a new or empty folder.")
    if names and not overwrite:
        raise UserError(f"{out} already holds a pack. Name another folder, or replace it with --overwrite.")


@contextmanager
def staged(out: Path, overwrite: bool) -> Iterator[tuple[Path, Path]]:
    """Yields the folder to fill and a scratch folder."""
    out = out.expanduser().resolve()
    work, replaced = (out.with_name(f".{out.name}.{role}") for role in ("packing", "replaced"))
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        with sole_writer(out.with_name(f".{out.name}.lock"), out):
            if replaced.exists() and not out.exists():  # An earlier job was killed between the two renames.
                replaced.rename(out)
            _check_destination(out, overwrite)
            for leftover in (work, replaced):
                shutil.rmtree(leftover, ignore_errors=True)
            try:
                for name in ("pack", "scratch"):
                    (work / name).mkdir(parents=True)
                yield work / "pack", work / "scratch"
                if out.exists() and os.listdir(out):
                    for file in (work / "pack").iterdir():  # Before the only other copy goes.
                        flush_to_disk(file)
                    out.rename(replaced)
                (work / "pack").rename(out)
                shutil.rmtree(replaced, ignore_errors=True)
            finally:
                shutil.rmtree(work, ignore_errors=True)
    except OSError as error:
        raise UserError(
            f"Packing into {out} failed: {error}. Nothing was changed. Check the free space and permissions."
        ) from error
