from collections.abc import Sequence
from pathlib import Path

from hla_vit.cli.arguments import Parser
from hla_vit.cli.predict import account_for, say_if_unfinished


def run(arguments: Sequence[str]) -> None:
    parser = Parser("explain")
    parser.add_model()
    parser.add_photos()
    parser.add_argument(
        "--compare", action="append", default=[], metavar="RUN", help="another model; may be repeated"
    )
    parser.add_argument(
        "--out", type=Path, required=True, metavar="FIGURE", help="a .png, .pdf, .svg or .jpg to write"
    )
    options = parser.parse_intermixed_args(arguments)
    # Further runs may also simply follow the first.
    more = [
        name
        for name in options.images
        if any((Path(name) / sub / "model.safetensors").exists() for sub in ("", "model"))
    ]
    images = [name for name in options.images if name not in more]
    if not images:
        parser.error("give at least one image")

    from hla_vit import hub
    from hla_vit.inference.explain import check_figure_path, draw_figure
    from hla_vit.inference.photos import find_photos
    from hla_vit.inference.predictor import Predictor
    from hla_vit.outputs import check_apart
    from hla_vit.report.console import say

    runs, photos = [options.run, *more, *options.compare], find_photos(images)
    check_apart(options.out, [*map(hub.model_folder, runs), *images, *photos.links])
    check_figure_path(options.out)
    predictors = [Predictor(name, detector=options.detector) for name in runs]
    for predictor in predictors:
        say_if_unfinished(predictor.model)
    failures = draw_figure(predictors, photos.paths, options.cropped, options.out)
    for failure in failures:
        say(f"{failure.path}: {failure.error}")
    say(f"Wrote {options.out}")
    account_for(photos, failures)
