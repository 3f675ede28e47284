"""The rule for the output folder of a search or sweep: it replaces only files whose content is ours."""

import os
import re
from collections.abc import Callable
from pathlib import Path

import pyarrow.parquet as pq

from hla_vit.comparison.runs import JOURNAL_FILE
from hla_vit.comparison.tables import TABLE_FILES, starts_with
from hla_vit.errors import UserError, some
from hla_vit.files import read_json
from hla_vit.outputs import check_folder, check_ours
from hla_vit.report.page import is_our_page

_TRIAL_NAME = re.compile(r"trial-\d+|.*-seed\d+")


def is_journal(path: Path) -> bool:
    record = read_json(path)
    # Any later format may change the other keys, and is then refused as newer.
    return isinstance(record["format"], int) and isinstance(record["identity"], dict) and "seconds" in record


RESULTS: dict[str, Callable[[Path], bool]] = {
    "report.html": is_our_page,
    "best.yaml": starts_with(r"# trial-\d+: val \w+ \S+ on \d+ ranks?\.\n"),
    "trials.parquet": lambda path: (
        {"trial", "reruns", "total_steps", "curve"} <= set(pq.read_schema(path).names)
    ),
    **TABLE_FILES,
}


def check_writable(folder: Path) -> None:
    """The folder is new, or empty but for hidden files, or holds a journal and only our own results."""
    check_folder(folder)
    journal = folder / JOURNAL_FILE
    if not os.path.lexists(journal):
        names = sorted(os.listdir(folder)) if folder.exists() else []
        if foreign := [name for name in names if not name.startswith(".")]:
            raise UserError(f"{folder} holds other files ({some(foreign)}). Choose a new or empty --out.")
        return
    try:
        check_ours([journal], is_journal)
    except UserError as error:
        raise UserError(f"{error} If it is a search's journal, it is damaged: restore it.") from None
    for name, is_ours in RESULTS.items():
        check_ours([folder / name], is_ours)
    check_folder(folder / "trials")


def check_trial_folders(folder: Path, known: set[str]) -> None:
    """A trial is in the journal before its folder exists, so any other folder of such a name is not ours."""
    named_like_trials = [path for path in (folder / "trials").glob("*") if _TRIAL_NAME.fullmatch(path.name)]
    check_ours(named_like_trials, lambda path: path.name in known)
