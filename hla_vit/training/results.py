"""What a finished run leaves behind. result.json comes last, and marks the run as finished."""

import platform
from importlib.metadata import version
from typing import Any

import hla_vit
from hla_vit.config import Config, recipe
from hla_vit.data.index import Pack
from hla_vit.data.summary import against_official
from hla_vit.evaluation.scoring import Scored
from hla_vit.files import write_json
from hla_vit.model.saved import TrainedModel, save_model
from hla_vit.training.run_folder import RunFolder

_NOT_STATED_BY_THE_PAPER = (
    "seed",
    "eval.",
    "train.epochs",
    "train.max_steps",
    "train.balance",
    "model.weights",
)


def deviations_from_paper(config: Config, pack: Pack, model: TrainedModel, precision: str) -> list[str]:
    paper, ours = recipe(Config()), recipe(config)
    found = [
        f"{name} is {value}, not {paper[name]}"
        for name, value in ours.items()
        if value != paper[name] and not name.startswith((*_NOT_STATED_BY_THE_PAPER, "train.precision"))
    ]
    if (
        config.model.backbone != "ir50"
        or model.network.layout != "insightface"
        or config.model.weights == "none"
    ):
        found.append("the backbone's weights are not InsightFace's MS1MV3 weights")
    if precision != "fp32":
        found.append(f"training used {precision} mixed precision")
    if not config.train.include_val:
        found.append("a held-out val split chose the weights; the paper has none")
    if pack.manifest["dataset"] == "ferplus":
        found.append(
            f"labels follow the rule '{pack.manifest['label_rule']}'; no rule gives the paper's counts"
        )
    return found


def write(
    run: RunFolder,
    config: Config,
    pack: Pack,
    model: TrainedModel,
    scored: dict[str, Scored],
    facts: dict[str, Any],
) -> dict[str, Any]:
    libraries = ["torch", "accelerate", *["deepspeed"] * bool(config.train.zero_stage)]
    result = {name: split.scores() for name, split in scored.items()} | facts
    result["data"] = {
        "fingerprint": pack.fingerprint,
        "synthetic": not config.data,
        "official_counts": against_official(pack.manifest),
    } | {name: pack.manifest[name] for name in ("dataset", "label_rule", "counts")}
    result["deviations_from_paper"] = deviations_from_paper(config, pack, model, facts["precision"])
    result["versions"] = {"hla-vit": hla_vit.__version__, "python": platform.python_version()} | {
        name: version(name) for name in libraries
    }
    save_model(run.model, model)
    for name, split in scored.items():
        split.write_predictions(run.path / f"predictions-{name}.parquet")
    write_json(run.result, result)
    return result
