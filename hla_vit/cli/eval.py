import json
import os
from collections.abc import Sequence
from pathlib import Path

from hla_vit.cli.arguments import Parser, positive


def run(arguments: Sequence[str]) -> None:
    parser = Parser("eval")
    add = parser.add_argument
    parser.add_model()
    add("--data", metavar="PACK", help="classes are matched by name (the run's own pack)")
    add("--split", choices=("train", "val", "test"), default="test", help="(test)")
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

    from hla_vit import hardware
    from hla_vit.data.cache import open_pack
    from hla_vit.evaluation.evaluate import evaluate
    from hla_vit.inference.predictor import Predictor
    from hla_vit.report import console
    from hla_vit.report.scores import score_section, write_reports
    from hla_vit.training.run_folder import RunFolder

    predictor, home = (
        Predictor(options.run, precision=options.precision),
        RunFolder(Path(options.run).expanduser()),
    )
    pack = open_pack(options.data or home.data_location())
    name = "-".join(
        [pack.folder.absolute().name, options.split, *([options.subset.stem] if options.subset else [])]
    )
    out = options.out or (home.path if os.access(home.config, os.W_OK) else Path()) / "eval" / name
    if (out / "config.yaml").exists():
        parser.error(f"--out {out} is a run, whose own report would be replaced")
    hardware.tune_process(predictor.device)
    scored, scores = evaluate(
        predictor.model,
        pack.split(options.split),
        predictor.precision,
        options.batch_size or hardware.inference_batch(predictor.device),
        options.subset,
        options.seed % 2**32 if options.robustness else None,
    )
    section = score_section(options.split, scores)
    write_reports(out, f"{home.path.absolute().name} on {name}", [section], {options.split: scored})
    if options.json:
        print(json.dumps(scores))
    else:
        console.show_sections([section])
        console.say(f"The report, the mistakes and each image's prediction are in {out}")
