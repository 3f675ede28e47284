import csv
import dataclasses
import json
import sys
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING

from hla_vit.cli.arguments import Parser, positive
from hla_vit.errors import UserError, some
from hla_vit.text import percent, spreadsheet_text

if TYPE_CHECKING:
    from hla_vit.inference.predictor import Prediction


def run(arguments: Sequence[str]) -> None:
    parser = Parser(
        "predict", "A box is left, top, width and height. Exits with 1 if any file was unreadable."
    )
    parser.add_model()
    parser.add_photos()
    forms = parser.add_mutually_exclusive_group()
    forms.add_argument("--json", action="store_true", help="print a JSON line for each face")
    forms.add_argument("--csv", action="store_true", help="print a CSV row for each face")
    parser.add_argument(
        "--annotate", type=Path, metavar="DIR", help="also write the photos with their labels"
    )
    parser.add_argument("--batch-size", type=positive, metavar="N")
    parser.add_precision()
    options = parser.parse_intermixed_args(arguments)

    from hla_vit import hardware
    from hla_vit.inference.annotate import annotate
    from hla_vit.inference.predictor import NO_FACE, Predictor

    predictor = Predictor(options.run, precision=options.precision, detector=options.detector)
    if predictor.device.type == "cpu":
        hardware.tune_process(predictor.device)
    unreadable = []

    def predictions() -> Iterator["Prediction"]:
        stream = predictor.stream(options.images, options.cropped, options.batch_size)
        for _, group in groupby(stream, lambda prediction: prediction.index):
            found = list(group)
            if found[0].error not in (None, NO_FACE):
                unreadable.append(found[0].path)
            elif options.annotate:
                annotate(found, options.annotate)
            yield from found

    if options.json:
        for prediction in predictions():
            print(json.dumps(dataclasses.asdict(prediction)))
    elif options.csv:
        _print_csv(predictions(), predictor.classes)
    else:
        _print_table(predictions())
    if unreadable:
        raise UserError(
            f"Could not read {len(unreadable):,} of the files ({some(unreadable)}). The rest were done."
        )


def _print_csv(predictions: Iterable["Prediction"], classes: list[str]) -> None:
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(
        map(spreadsheet_text, ["path", "left", "top", "width", "height", "label", *classes, "error"])
    )
    for each in predictions:
        path, label, error = (spreadsheet_text(text or "") for text in (each.path, each.label, each.error))
        probabilities = each.probabilities.values() if each.probabilities else [""] * len(classes)
        writer.writerow([path, *(each.box or [""] * 4), label, *probabilities, error])


def _print_table(predictions: Iterable["Prediction"]) -> None:
    from hla_vit.report import console

    rows = (
        [each.path, " ".join(map(str, each.box)), each.label, percent(max(each.probabilities.values()))]
        if each.box and each.probabilities
        else [each.path, "", each.error, ""]
        for each in predictions
    )
    console.console().print(console.table(["path", "box", "label", "probability"], rows, left=3))
