"""What a finished run leaves behind. result.json comes last, and marks the run as finished."""

import dataclasses
import platform
from importlib.metadata import version
from itertools import count
from pathlib import Path
from typing import Any

from hla_vit import __version__, hub
from hla_vit.config import Config, recipe
from hla_vit.data.index import Pack
from hla_vit.data.views import Fold
from hla_vit.evaluation.scoring import Scored
from hla_vit.files import read_json_lines, write_json, write_text, writing
from hla_vit.model.saved import CARD_HEADER, TrainedModel, check_model_folder, save_model, shareable
from hla_vit.packing.summary import against_official
from hla_vit.report.page import as_markdown
from hla_vit.report.scores import (
    check_reports,
    curves_section,
    model_card,
    run_section,
    score_section,
    write_reports,
)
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
    paper, ours = recipe(Config()), recipe(dataclasses.replace(config, model=shareable(config.model)))
    ours["train.teacher"] = config.train.teacher and hub.shareable(config.train.teacher)
    found = [
        f"{name} is {value}, not {paper[name]}" if name in paper else f"{name} is {value}"
        for name, value in ours.items()
        if value != paper.get(name)
        and not name.startswith((*_NOT_STATED_BY_THE_PAPER, "train.precision", "plugins"))
    ]
    if config.model.backbone != "ir50" or model.network.layout != "insightface" or config.model.from_scratch:
        found.append("the backbone's weights are not InsightFace's MS1MV3 weights")
    if precision != "fp32":
        found.append(f"training used {precision} mixed precision")
    if not config.train.include_val:
        found.append("the weights were chosen on a held-out val split, which the paper lacks")
    if pack.manifest["dataset"] == "ferplus":
        found.append(
            f"labels follow the rule '{pack.manifest['label_rule']}', and none gives the paper's counts"
        )
    return found


def check_replaceable(folder: Path) -> None:
    """Refuses a run's folder whose reports, predictions or model files hla-vit did not write."""
    check_reports(folder, ["val", "test"])
    check_model_folder(folder / "model")


def write(
    run: RunFolder,
    config: Config,
    pack: Pack,
    model: TrainedModel,
    scored: dict[str, Scored],
    facts: dict[str, Any],
) -> dict[str, Any]:
    libraries = ["torch", "accelerate"]
    if config.train.zero_stage:
        libraries.append("deepspeed")
    result = {name: split.scores() for name, split in scored.items()} | facts
    whole = pack.whole if isinstance(pack, Fold) else pack
    result["data"] = {
        "fingerprint": whole.fingerprint,
        "fold": [config.train.fold, config.train.folds] if config.train.folds else None,
        "synthetic": not config.data,
        "official_counts": against_official(pack.manifest) if whole is pack else None,
    } | {name: pack.manifest[name] for name in ("dataset", "label_rule", "counts")}
    result["deviations_from_paper"] = deviations_from_paper(config, pack, model, facts["precision"])
    result["versions"] = {"hla-vit": __version__, "python": platform.python_version()} | {
        name: version(name) for name in libraries
    }
    result["origin"] = model.origin
    check_replaceable(run.path)
    save_model(run.model, model)
    origin = model.origin.get("name", "random weights")
    if revision := model.origin.get("revision"):
        origin += f" at revision {revision}"
    pixels = f"{pack.pixels.size}x{pack.pixels.size} {'grey' if pack.pixels.grey else 'RGB'}"
    card = as_markdown(
        "HLA-ViT for facial expression recognition", model_card(result, pack.classes, origin, pixels)
    )
    _write_card(run, CARD_HEADER + card)
    sections = [
        *(score_section(name, result[name]) for name in reversed(scored)),
        curves_section(read_json_lines(run.metrics)),
        run_section(result),
    ]
    write_reports(run.path, f"Run {run.path.absolute().name}", sections, scored)
    write_json(run.result, result)
    return result


def _write_card(run: RunFolder, text: str) -> None:
    """Users add their own notes to a card, so an earlier one is kept when the model is written again."""
    card = run.model / "README.md"
    if card.exists() and card.read_bytes() != text.encode():
        names = (run.path / f"earlier-model-card-{number}.md" for number in count(1))
        with writing(card):
            card.rename(next(name for name in names if not name.exists()))
    write_text(card, text)
