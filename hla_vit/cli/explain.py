from collections.abc import Sequence
from pathlib import Path

from hla_vit.cli.arguments import Parser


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
    if options.out.resolve() in [Path(name).resolve() for name in images]:
        parser.error(f"--out {options.out} is one of the images")

    from hla_vit.inference.explain import draw_figure
    from hla_vit.inference.predictor import Predictor
    from hla_vit.report.console import say

    predictors = [
        Predictor(name, detector=options.detector) for name in (options.run, *more, *options.compare)
    ]
    for failure in draw_figure(predictors, images, options.cropped, options.out):
        say(f"{failure.path}: {failure.error}")
    say(f"Wrote {options.out}")
