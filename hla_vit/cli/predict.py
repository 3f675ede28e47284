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
from hla_vit.text import percent, printable, spreadsheet_text

if TYPE_CHECKING:
    from hla_vit.inference.photos import Photos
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

    from hla_vit import hardware, hub
    from hla_vit.inference.annotate import annotate, annotation_paths
    from hla_vit.inference.photos import find_photos
    from hla_vit.inference.predictor import Predictor
    from hla_vit.outputs import check_apart

    photos, copies = find_photos(options.images), {}
    if options.annotate:
        inputs = [hub.model_folder(options.run), *options.images, *photos.links, options.detector]
        check_apart(options.annotate, filter(None, inputs))
        copies = annotation_paths(photos.paths, options.annotate)
    predictor = Predictor(options.run, precision=options.precision, detector=options.detector)
    if predictor.device.type == "cpu":
        hardware.tune_process(predictor.device)
    failures: list[Prediction] = []

    def predictions() -> Iterator["Prediction"]:
        stream = predictor.stream(photos.paths, options.cropped, options.batch_size)
        for index, group in groupby(stream, lambda prediction: prediction.index):
            found = list(group)
            if found[0].error:
                failures.append(found[0])
            if options.annotate and not found[0].is_unreadable:
                annotate(found, copies[photos.paths[index]])
            yield from found

    if options.json:
        for prediction in predictions():
            print(json.dumps(dataclasses.asdict(prediction)))
    elif options.csv:
        _print_csv(predictions(), predictor.classes)
    else:
        _print_table(predictions())
    account_for(photos, failures)


def account_for(photos: "Photos", failures: Sequence["Prediction"]) -> None:
    """Says what became of the files, and fails if any was unreadable."""
    unreadable = [f"{each.path}: {each.error}" for each in failures if each.is_unreadable]
    if failures or photos.ignored:
        totals = (
            f"Of {len(photos.paths) + len(photos.ignored):,} files, {len(photos.paths) - len(failures):,} "
            f"were done, {len(failures) - len(unreadable):,} had no face, {len(unreadable):,} could not be "
            f"read and {len(photos.ignored):,} were ignored"
        )
        if photos.ignored:
            totals += f" as text, hidden or a link to a folder already listed ({some(photos.ignored)})"
        print(printable(f"{totals}."), file=sys.stderr)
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
