"""Predictions as JSON lines, CSV or a table, printed as they come."""

import csv
import json
import sys
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import NamedTuple

from hla_vit.evaluation.metrics import AFFECT
from hla_vit.inference.predictor import Prediction
from hla_vit.text import percent, spreadsheet_text

_ROWS_OF_A_TABLE = 200


class Columns(NamedTuple):
    """What one command's predictions hold. Whatever they cannot hold gets no column."""

    classes: list[str]
    affect: bool
    video: bool
    embeddings: bool

    @property
    def numbers(self) -> list[str]:
        """The further fields of a `Prediction` that are one number each."""
        return [*(AFFECT if self.affect else ()), *(("frame", "time", "track") if self.video else ())]


def print_json(predictions: Iterable[Prediction], columns: Columns) -> None:
    of_classes = ["label", "probabilities"] if columns.classes else []
    keys = ["index", "path", "box", *of_classes, "error", *columns.numbers]
    if columns.embeddings:
        keys.append("embedding")
    for each in predictions:
        print(json.dumps({key: getattr(each, key) for key in keys}))


def print_csv(predictions: Iterable[Prediction], columns: Columns, embedding_size: int) -> None:
    writer = csv.writer(sys.stdout, lineterminator="\n")
    of_classes = ["label", *columns.classes] if columns.classes else []
    features = [f"embedding_{index}" for index in range(embedding_size)]
    headings = ["path", "left", "top", "width", "height", *of_classes, "error", *columns.numbers, *features]
    writer.writerow(map(spreadsheet_text, headings))
    for each in predictions:
        path, label, error = (spreadsheet_text(text or "") for text in (each.path, each.label, each.error))
        classified = [label, *each.probabilities.values()] if each.probabilities else [""] * len(of_classes)
        numbers = [getattr(each, name) for name in columns.numbers]
        embedding: Sequence[object] = each.embedding or [""] * embedding_size
        writer.writerow([path, *(each.box or [""] * 4), *classified, error, *numbers, *embedding])


def print_table(predictions: Iterator[Prediction], columns: Columns) -> None:
    from hla_vit.report import console

    texts = ["path", "box", "label" if columns.classes else "error"]
    headings = [*texts, *(["probability"] if columns.classes else []), *columns.numbers]
    # A table is held whole to find its widths, so a long video gets several.
    while rows := [_cells(each, columns) for each in islice(predictions, _ROWS_OF_A_TABLE)]:
        console.console().print(console.table(headings, rows, left=len(texts)))


def _cells(face: Prediction, columns: Columns) -> list[object]:
    cells: list[object] = [face.path, " ".join(map(str, face.box or ())), face.error or face.label or ""]
    if columns.classes:
        cells.append(percent(max(face.probabilities.values())) if face.probabilities else "")
    for name in columns.numbers:
        value = getattr(face, name)
        cells.append("" if value is None else f"{value:.2f}" if isinstance(value, float) else value)
    return cells
