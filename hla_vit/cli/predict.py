from collections.abc import Iterator, Sequence
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING

from hla_vit.cli import say_aside
from hla_vit.cli.arguments import Parser, positive, positive_number
from hla_vit.errors import UserError, some

if TYPE_CHECKING:
    from hla_vit.inference.photos import Photos
    from hla_vit.inference.predictor import Prediction
    from hla_vit.model.saved import TrainedModel


def run(arguments: Sequence[str]) -> None:
    parser = Parser(
        "predict",
        "Videos may stand among the images. A box is left, top, width and height. "
        "Exits with 1 if any file was unreadable.",
    )
    parser.add_model()
    parser.add_photos()
    forms = parser.add_mutually_exclusive_group()
    forms.add_argument("--json", action="store_true", help="print a JSON line for each face")
    forms.add_argument("--csv", action="store_true", help="print a CSV row for each face")
    parser.add_argument(
        "--annotate", type=Path, metavar="DIR", help="also write the photos and videos with their labels"
    )
    parser.add_argument(
        "--fps", type=positive_number, metavar="N", help="frames to take from each second of a video (all)"
    )
    parser.add_argument(
        "--embeddings", action="store_true", help="add each face's features to --json or --csv"
    )
    parser.add_argument("--batch-size", type=positive, metavar="N")
    parser.add_precision()
    options = parser.parse_intermixed_args(arguments)
    if options.embeddings and not (options.json or options.csv):
        parser.error("--embeddings applies only with --json or --csv, so add one of those")

    from hla_vit import hardware, hub
    from hla_vit.inference import printing
    from hla_vit.inference.annotate import annotated, annotation_paths
    from hla_vit.inference.photos import find_photos
    from hla_vit.inference.predictor import Predictor
    from hla_vit.inference.video import is_video
    from hla_vit.outputs import check_apart

    photos, copies = find_photos(options.images), {}
    videos = set(filter(is_video, photos.paths))
    if options.fps and not videos:
        parser.error("--fps applies only to videos, and none of these files is one, so remove it")
    if options.annotate:
        inputs = [hub.model_folder(options.run), *options.images, *photos.links, options.detector]
        check_apart(options.annotate, filter(None, inputs))
        copies = annotation_paths(photos.paths, options.annotate, videos)
    predictor = Predictor(options.run, precision=options.precision, detector=options.detector)
    say_if_unfinished(predictor.model)
    if predictor.device.type == "cpu":
        hardware.tune_process(predictor.device)
    failures: list[Prediction] = []

    def predictions() -> Iterator["Prediction"]:
        stream = predictor.stream(
            photos.paths, options.cropped, options.batch_size, options.fps, options.embeddings
        )
        for index, group in groupby(stream, lambda prediction: prediction.index):
            has_face = False
            for each in annotated(group, copies[photos.paths[index]], options.fps) if copies else group:
                has_face = has_face or not each.error
                yield each
            if each.is_unreadable or not has_face:  # Damage is a video's last row.
                failures.append(each)

    columns = printing.Columns(predictor.classes, predictor.has_affect, bool(videos), options.embeddings)
    if options.json:
        printing.print_json(predictions(), columns)
    elif options.csv:
        printing.print_csv(predictions(), columns, predictor.embedding_size if options.embeddings else 0)
    else:
        printing.print_table(predictions(), columns)
    account_for(photos, failures)


def say_if_unfinished(model: "TrainedModel") -> None:
    if model.unfinished:
        say_aside(model.unfinished)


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
        say_aside(f"{totals}.")
    if unreadable:
        raise UserError(
            f"Could not read {len(unreadable):,} of the files ({some(unreadable)}). The rest were done."
        )
