"""What several settings must satisfy together."""

import math
import warnings
from collections.abc import Collection

from hla_vit.config.settings import Config, ModelConfig
from hla_vit.errors import UserError


def check(config: Config) -> None:
    _check_streams(config.model)
    _check_selection(config)
    _check_data(config)
    model = config.model
    if config.train.sam and config.train.zero_stage:
        raise UserError(
            "train.sam needs the whole gradient before each update, which ZeRO never holds. "
            "Use --train.zero_stage 0."
        )
    if model.width % model.heads:
        raise UserError(f"model.heads ({model.heads}) must divide model.width ({model.width}). Change one.")
    if model.flip_average and not config.augment.flip:
        raise UserError(
            "model.flip_average shows the network mirror images, but augment.flip is off, so it never "
            "learns them. Add --model.flip_average false."
        )


def _check_streams(model: ModelConfig) -> None:
    if not model.streams or len(set(model.streams)) < len(model.streams):
        raise UserError("model.streams must name at least one stream, and each only once.")
    if "fused" in model.streams:
        raise UserError("'fused' names the streams' joint prediction. Give the stream another name.")
    for weights in (model.stream_weights(), model.stream_weights(fusing=True)):
        if min(weights.values()) < -1e-9 or not any(weights.values()):
            raise UserError(
                "The weights of the streams beside the paper's must sum to at most 1, and some stream needs "
                "a weight above 0. Change --model.streams.NAME.weight or fusion_weight."
            )


def _check_selection(config: Config) -> None:
    select, model, train = config.eval.select, config.model, config.train
    of_classes = ["accuracy", "mean_class_accuracy", *config.eval.metrics]
    choices = [
        "auto",
        *(of_classes if model.has_classes else []),
        *(["ccc"] if model.has_affect else []),
        "last",
    ]
    if not model.has_classes and (
        train.teacher or config.eval.metrics or config.eval.best_on_test or train.loss == "focal"
    ):
        raise UserError(
            "train.teacher, the focal loss, eval.metrics and eval.best_on_test are for classes, which this "
            "network does not learn. Remove them, or use --model.predicts both."
        )
    if select not in choices:
        raise UserError(
            f"eval.select is {select}, but must be one of {', '.join(choices)}. "
            "Add a metric with --eval.metrics."
        )
    if config.train.patience and (select == "last" or config.train.include_val):
        raise UserError(
            "train.patience follows the val score that picks the weights. Remove it, or else remove "
            "train.include_val and eval.select last."
        )


def _check_data(config: Config) -> None:
    train, packs = config.train, len(config.locations)
    weights = train.pack_weights
    if weights and (
        packs < 2 or len(weights) != packs or not all(0 < weight < math.inf for weight in weights)
    ):
        raise UserError(
            f"train.pack_weights is {list(weights)}, but needs a weight above 0 for each of several packs, "
            f"and there are {packs}. Give each pack with its own --data, or remove the weights."
        )
    if train.fold >= (train.folds or 1):
        raise UserError(f"train.fold is {train.fold}, but counts from 0 and must be below --train.folds.")
    if train.folds and packs > 1:
        raise UserError("train.folds divides one pack. Give one --data, or remove it.")


def check_flags_apply(config: Config, flags: Collection[str]) -> None:
    """Only flags are held to this, since a preset or a run's config.yaml lists every setting."""
    model, train = config.model, config.train
    for names, applies, reason in (
        ("model.weights", not model.init, "--model.init gives all the weights"),
        (
            "model.weights_colour",
            model.backbone.startswith("ir") and not model.init and not model.from_scratch,
            "no IR50 file is loaded",
        ),
        ("train.teacher_weight train.teacher_temperature", train.teacher, "there is no --train.teacher"),
        ("train.affect_weight", model.predicts == "both", "model.predicts is not both"),
        ("plugins", False, "it is only a record. Code is loaded by --plugin"),
        ("train.lr_decay", train.schedule == "exponential", f"train.schedule is {train.schedule}"),
    ):
        for name in names.split():
            if name in flags and not applies:
                raise UserError(f"--{name} does not apply, because {reason}. Remove it.")
    # The runs of an ablation share their flags, so the settings of a stream that is off are allowed.
    has_local, has_global = (name in model.active_streams for name in ("local", "global"))
    for names, applies in (
        ("width depth heads mlp_ratio drop_path", has_global),
        ("attention_order reduction eca_kernel", has_local and model.local_attention),
        ("lambda_local fusion_local", has_local and has_global),
    ):
        unused = [f"--model.{name}" for name in names.split() if f"model.{name}" in flags]
        if unused and not applies:
            warnings.warn(f"{', '.join(unused)} will have no effect, because a stream is off.", stacklevel=2)
