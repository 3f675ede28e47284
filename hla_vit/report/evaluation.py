"""The files of an evaluation: what they are, where they go, and which earlier ones they may replace."""

import hashlib
import os
import re
from pathlib import Path
from typing import Any, NamedTuple

from hla_vit.errors import UserError
from hla_vit.evaluation.per_image import is_our_embeddings, write_embeddings
from hla_vit.evaluation.scoring import Scored
from hla_vit.files import read_json, write_json
from hla_vit.outputs import MARK, check_folder, check_ours
from hla_vit.report import paper_figures
from hla_vit.report.page import Link, Section, page_subject
from hla_vit.report.scores import REPORT_FILE, check_reports, score_section, write_reports

_PREFIX = "evaluation of "


class _Files(NamedTuple):
    scores: Path
    confusion: Path
    embeddings: Path
    tsne: Path


def _files(folder: Path, split: str) -> _Files:
    names = "scores-{}.json", "confusion-{}.pdf", "embeddings-{}.parquet", "tsne-{}.pdf"
    return _Files(*(folder / name.format(split) for name in names))


def write_evaluation(
    folder: Path, title: str, split: str, scored: Scored, scores: dict[str, Any], subject: str
) -> None:
    files, links = _files(folder, split), []
    if scored.classes:
        paper_figures.draw_confusion(files.confusion, scores["classes"], scores["confusion"])
        links.append(Link("The normalised confusion matrix (PDF)", files.confusion.name))
    if scored.embeddings is not None:
        # The plot shows the images that the leading scores are of.
        shown = ~scored.trained if scores["training_overlap"]["left_out"] else None
        points = paper_figures.tsne_points(scored.embeddings, shown)
        write_embeddings(scored, points, files.embeddings)
        paper_figures.draw_tsne(files.tsne, points, scored)
        links.append(Link("The t-SNE plot of the embeddings (PDF)", files.tsne.name))
    write_json(files.scores, {"generator": MARK} | scores)
    links.append(Link("All scores (JSON)", files.scores.name))
    sections = [score_section(split, scores), Section("Files", links)]
    write_reports(folder, title, sections, {split: scored}, subject)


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


def check_report_folder(folder: Path, split: str, subject: str, embeddings: bool) -> None:
    check_folder(folder)
    check_reports(folder, [split])
    files = _files(folder, split)
    check_ours([files.scores], lambda path: read_json(path)["generator"] == MARK)
    paper_figures.check_replaceable(files.confusion)
    if embeddings:
        check_ours([files.embeddings], is_our_embeddings)
        paper_figures.check_replaceable(files.tsne)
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
