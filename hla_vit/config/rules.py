"""What several settings must satisfy together."""

import warnings
from collections.abc import Collection

from hla_vit.config.settings import Config
from hla_vit.errors import UserError


def check(config: Config) -> None:
    model = config.model
    if model.width % model.heads:
        raise UserError(f"model.heads ({model.heads}) must divide model.width ({model.width}). Change one.")
    if model.flip_average and not config.augment.flip:
        raise UserError(
            "model.flip_average shows the network mirror images, but augment.flip is off, so it never "
            "learns them. Add --model.flip_average false."
        )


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
        ("train.lr_decay", train.schedule == "exponential", f"train.schedule is {train.schedule}"),
    ):
        for name in names.split():
            if name in flags and not applies:
                raise UserError(f"--{name} does not apply, because {reason}. Remove it.")
    # The runs of an ablation share their flags, so the settings of a stream that is off are allowed.
    for names, applies in (
        ("width depth heads mlp_ratio drop_path", model.vit),
        ("attention_order reduction eca_kernel", model.local_attention),
        ("lambda_local fusion_local", model.vit and model.local_attention),
    ):
        unused = [f"--model.{name}" for name in names.split() if f"model.{name}" in flags]
        if unused and not applies:
            warnings.warn(f"{', '.join(unused)} will have no effect, because a stream is off.", stacklevel=2)
