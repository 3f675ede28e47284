import json
import os
from collections.abc import Sequence
from pathlib import Path

from hla_vit.cli import say_aside
from hla_vit.cli.arguments import Parser, positive

_SPLITS = ("train", "val", "test")


def run(arguments: Sequence[str]) -> None:
    parser = Parser("eval")
    add = parser.add_argument
    parser.add_model()
    add("--data", metavar="PACK", help="classes are matched by name (the run's own data)")
    add("--split", choices=(*_SPLITS, "all"), default="test", help="all: every image of the pack (test)")
    add(
        "--classes",
        choices=("all", "shared"),
        default="all",
        help="predict among all the model's classes, or among those that the pack has too (all)",
    )
    add("--embeddings", action="store_true", help="also write each image's features, and a t-SNE plot")
    add("--subset", type=Path, metavar="FILE", help="score only the images that a list names")
    add("--robustness", action="store_true", help="also score with parts covered, and rotated")
    add("--seed", type=int, default=0, metavar="N", help="of the robustness tests (0)")
    add(
        "--out", type=Path, metavar="DIR", help="for the report and predictions (eval/PACK-SPLIT, in the run)"
    )
    add("--json", action="store_true", help="print the scores as one JSON object")
    add("--batch-size", type=positive, metavar="N")
    parser.add_precision()
    options = parser.parse_args(arguments)
    parser.check_needs("--seed", "--robustness")

    from hla_vit import hardware, hub
    from hla_vit.data.cache import open_pack
    from hla_vit.evaluation.evaluate import evaluate
    from hla_vit.inference.predictor import Predictor
    from hla_vit.outputs import check_apart
    from hla_vit.report import console
    from hla_vit.report.evaluation import check_report_folder, default_folder, subject_of, write_evaluation
    from hla_vit.report.scores import score_section
    from hla_vit.training.run_folder import RunFolder

    predictor = Predictor(options.run, precision=options.precision)
    home = RunFolder(Path(options.run).expanduser())
    location = options.data or home.data_location()
    pack = open_pack(location) if options.data else home.open_data()
    splits = [name for name in _SPLITS if pack.count(name)] if options.split == "all" else [options.split]
    name = f"{'+'.join(pack.names)[:150]}-{options.split}"
    inputs = [hub.model_folder(options.run), location, pack.folder]
    if not options.data:
        inputs += home.stored_config().locations
    if options.classes == "shared":
        name += "-shared"
    if options.subset:
        name += f"-{options.subset.stem}"
        inputs.append(options.subset)
    subject = subject_of(hub.model_record(options.run)["weights_sha256"], location)
    in_run = os.access(home.config, os.W_OK)
    out = options.out or default_folder((home.path if in_run else Path()) / "eval" / name, subject, in_run)
    check_report_folder(out, options.split, subject, options.embeddings)
    check_apart(out, inputs)
    hardware.tune_process(predictor.device)
    scored, scores = evaluate(
        predictor.model,
        pack.split(*splits),
        predictor.precision,
        options.batch_size or hardware.inference_batch(predictor.device),
        options.subset,
        options.seed % 2**32 if options.robustness else None,
        options.classes == "shared",
        options.embeddings,
        say_aside,
    )
    if options.embeddings:
        say_aside("Drawing the t-SNE plot.")
    write_evaluation(out, f"{home.path.absolute().name} on {name}", options.split, scored, scores, subject)
    if options.json:
        print(json.dumps(scores))
        for note in scores["notes"]:
            say_aside(note)
    else:
        console.show_sections([score_section(options.split, scores)])
        console.say(f"The report, the scores, the figures and each image's prediction are in {out}")
