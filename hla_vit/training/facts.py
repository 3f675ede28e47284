"""What a run says about itself."""

from collections.abc import Iterator
from typing import Any

from hla_vit import hardware
from hla_vit.model.saved import TrainedModel
from hla_vit.training.learner import Learner
from hla_vit.training.plan import Plan


def description(learner: Learner, plan: Plan, fallbacks: list[str]) -> dict[str, Any]:
    """What really runs, whatever the config asked for."""
    config, runtime, stage = learner.config, learner.runtime, learner.config.train.zero_stage
    return {
        "preset": config.preset,
        "parameters": sum(parameter.numel() for parameter in learner.network.parameters()),
        "flop_per_image": learner.objective.flop / 3,
        "training_images": plan.order.images,
        "balanced": plan.order.balance,
        "device": hardware.describe(runtime.device),
        "world_size": runtime.world_size,
        "parallelism": f"ZeRO-{stage}" if stage else "DDP" if runtime.world_size > 1 else "none",
        "precision": runtime.precision,
        "batch_norm": learner.batch_norm,
        "compiled": bool(learner.compiled),
        "compiled_parts": list(learner.compiled),
        "cuda_graph": bool(learner.recording),
        "fallbacks": fallbacks,
        "plugins": list(config.plugins),
    }


def cautions(learner: Learner, plan: Plan) -> Iterator[str]:
    runtime, train = learner.runtime, learner.config.train
    if runtime.precision != "fp32" and hardware.resolve_precision("auto", runtime.device) == "fp32":
        yield (
            f"This device only emulates {runtime.precision}, many times slower than fp32. "
            "Without --train.precision or a launcher's mixed precision, fp32 is used."
        )
    if frozen := sum(each.numel() for each in learner.network.parameters() if not each.requires_grad):
        yield f"{frozen:,} of the network's parameters are frozen."
    if train.ema and (remaining := train.ema**plan.total_steps) > 0.05:
        yield (
            f"At the end of so short a run, the initial weights will still make up {remaining:.0%} of the "
            "average. A lower --train.ema would suit it."
        )


def hashes_of_weights(learner: Learner, model: TrainedModel) -> dict[str, str]:
    """By the setting that names them."""
    hashes = {
        "model.init" if learner.config.model.init else "model.weights": model.origin.get("sha256"),
        "train.teacher": learner.teacher.sha256 if learner.teacher else None,
    }
    return {setting: sha256 for setting, sha256 in hashes.items() if sha256}
