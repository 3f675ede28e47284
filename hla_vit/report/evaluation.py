"""Where an evaluation's report goes, and which earlier report it may replace."""

import hashlib
import os
import re
from pathlib import Path

from hla_vit.errors import UserError
from hla_vit.outputs import check_folder
from hla_vit.report.page import page_subject
from hla_vit.report.scores import REPORT_FILE, check_reports

_PREFIX = "evaluation of "


def subject_of(weights_sha256: str, pack_location: str) -> str:
    """Names the model and the pack in a report's mark, without a path or a URL."""
    place = pack_location if "://" in pack_location else os.path.realpath(os.path.expanduser(pack_location))
    return f"{_PREFIX}{weights_sha256[:16]} on {_short_hash(place.partition('?')[0])}"


def _short_hash(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:8]


def default_folder(usual: Path, subject: str, in_run: bool) -> Path:
    """`usual`, unless it holds the report of another model or pack of the same name."""
    earlier = page_subject(usual / REPORT_FILE)
    # Without a subject, a report is known to be of this model only inside its run.
    if earlier is None or earlier == subject or (in_run and not earlier):
        return usual
    return usual.with_name(f"{usual.name}-{_short_hash(subject)}")


def check_report_folder(folder: Path, split: str, subject: str) -> None:
    check_folder(folder)
    check_reports(folder, [split])
    earlier = page_subject(folder / REPORT_FILE)
    is_run = all((folder / name).exists() for name in ("config.yaml", "data.json"))
    if is_run or (earlier is not None and not _is_evaluation(folder / REPORT_FILE, earlier)):
        raise UserError(
            f"{folder} belongs to a run or a search, whose own report would be replaced. Name another --out."
        )
    if earlier and earlier.partition(" on ")[0] != subject.partition(" on ")[0]:
        raise UserError(f"{folder} holds the report of another model. Name another --out.")


def _is_evaluation(report: Path, subject: str) -> bool:
    if subject:
        return subject.startswith(_PREFIX)
    # Version 0.1.0 wrote no subject. Its evaluations have one section, named after the split.
    return re.findall("<h2>(.*)</h2>", report.read_text("utf-8", "replace")) in (["train"], ["val"], ["test"])
