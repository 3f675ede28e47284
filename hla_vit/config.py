"""The one typed config: a preset, then YAML files, then flags."""

import argparse
import dataclasses
import json
import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NoReturn

import jsonargparse
import yaml

from hla_vit import hub
from hla_vit.errors import UserError

PRESETS = Path(__file__).with_name("presets")


@dataclass(frozen=True)
class ModelConfig:
    """The network. The defaults are the paper's."""

    backbone: str = "ir50"
    """ir50, ir-tiny, or from timm: a convolutional network, cut at stride 16, or a plain ViT."""
    weights: str = "minchul/cvlface_adaface_ir50_webface4m"
    """Pretrained weights of the backbone: a file, a hub id, or none to start from scratch."""
    init: str | None = None
    """A trained run, model folder or hub id to fine-tune. Its network replaces the preset's."""
    weights_colour: Literal["auto", "rgb", "bgr"] = "auto"
    """The channel order that an IR50 file was trained on. auto: BGR for AdaFace's .ckpt, else RGB."""
    image_size: int = 112
    """The side of the network's input, a multiple of 16."""
    local_attention: bool = True
    """The hybrid local attention stream. With this and vit off, the network is the paper's baseline."""
    vit: bool = True
    """The ViT stream."""
    attention_order: Literal["spatial-first", "channel-first"] = "spatial-first"
    """The order of the two local attentions."""
    reduction: int = 16
    """The channel reduction r in the spatial attention."""
    eca_kernel: int = 5
    """The kernel of the channel attention."""
    width: int = 768
    """The ViT's token width."""
    depth: int = 8
    """The ViT's blocks."""
    heads: int = 12
    """The ViT's attention heads."""
    mlp_ratio: float = 2.0
    """The ViT's hidden width, as a multiple of its token width."""
    drop_path: float = 0.01
    """Stochastic depth in the last block; it rises from 0 in the first."""
    lambda_local: float = 0.4
    """λ₁, the weight of the local stream's loss. λ₂ is 1 − λ₁."""
    fusion_local: float | None = None
    """The weight of the local stream's logits in a prediction. null: λ₁."""
    flip_average: bool = False
    """Predict from the mean logits of each image and its mirror image, at twice the cost."""

    @property
    def from_scratch(self) -> bool:
        """Whether the backbone starts from random weights."""
        return not self.init and self.weights.lower() == "none"


@dataclass(frozen=True)
class AugmentConfig:
    """Random changes to training images. The defaults are the paper's."""

    flip: bool = True
    """Mirror half of the images."""
    rotate: float = 0.0
    """The largest rotation, in degrees."""
    zoom: float = 0.0
    """The largest change of scale, as a fraction."""
    shift: float = 0.0
    """The largest shift, as a fraction of the side."""
    erase: float = 0.5
    """The probability of covering 2 to 10% of an image with grey."""


@dataclass(frozen=True)
class TrainConfig:
    """The optimisation, and how it is run."""

    epochs: int = 40
    """Passes over the training images."""
    max_steps: int | None = None
    """The length of the run in steps, in place of epochs."""
    batch_size: int = 128
    """The global batch: images per step, over all ranks."""
    accumulation: int = 1
    """Passes into which a rank splits its share of a step, to save memory."""
    lr: float = 4e-5
    """The peak learning rate."""
    schedule: Literal["exponential", "linear"] = "exponential"
    """After warm-up the rate falls by lr_decay each epoch, or in a line to zero."""
    lr_decay: float = 0.98
    """The exponential schedule's factor per epoch."""
    layer_decay: float = 1.0
    """The factor by which the rate falls with each block of the backbone, from its last to its first."""
    warmup: float = 0.0
    """The fraction of the run over which the rate rises."""
    weight_decay: float = 0.0
    """Decoupled weight decay, on matrices and kernels only."""
    clip_norm: float | None = None
    """The largest gradient norm. null: no clipping."""
    label_smoothing: float = 0.1
    """The share of a target that is spread over all classes."""
    soft_labels: bool = False
    """Learn the annotators' vote shares where the pack has votes (FERPlus)."""
    balance: bool | Literal["auto"] = "auto"
    """Draw each class equally often. auto: where the pack calls for it (AffectNet)."""
    subset: float = 1.0
    """The fraction of each class to train on; the same images for every seed."""
    include_val: bool = False
    """Train on val too, for a final run. The last weights are kept."""
    precision: Literal["auto", "bf16", "fp16", "fp32"] = "auto"
    """auto: the 16-bit type that the hardware accelerates, else fp32."""
    batch_norm: Literal["auto", "local", "sync", "frozen"] = "auto"
    """Whose images BatchNorm's statistics come from. auto: local unless a rank's batch is thin."""
    zero_stage: Literal[0, 1, 2] = 0
    """0 is DDP; 1 and 2 are DeepSpeed's ZeRO stages."""
    gradient_traffic: Literal["fp32", "bf16"] = "fp32"
    """The type in which ranks exchange gradients."""
    compile: bool | Literal["auto"] = "auto"
    """torch.compile. auto: when the run is long enough to repay it."""
    threads: int | None = None
    """CPU threads of each rank; they decide the summation order. null: an even share of the cores."""
    log_every: int = 50
    """Steps between log lines."""
    checkpoint_every: int | None = None
    """Steps between checkpoints. null: by time only."""
    checkpoint_minutes: float = 5.0
    """Minutes between checkpoints."""
    keep_checkpoints: int = 2
    """How many of the newest checkpoints stay."""
    timeout_s: int = 600
    """How long ranks wait for a silent one before the job ends."""


@dataclass(frozen=True)
class EvalConfig:
    """Scoring during and after training."""

    every: int | None = None
    """Steps between validations. null: each epoch."""
    select: Literal["auto", "accuracy", "mean_class_accuracy", "last"] = "auto"
    """The val score that picks the weights. auto: mean class accuracy if balancing, else accuracy."""
    test: bool = True
    """Score test once, at the end. Turn it off while tuning."""
    best_on_test: bool = False
    """Also score test at each validation and report its maximum, an optimistic figure."""


@dataclass(frozen=True)
class Config:
    """A training run."""

    data: str | None = None
    """A pack: a folder, or a URL such as s3://, https:// or hf://. Without it, drawn faces."""
    out: str | None = None
    """The run's folder. The same command again resumes it. Without it, runs/PRESET."""
    preset: str = "paper"
    """The settings to start from: paper (the default with --data), fast, affectnet, small, accurate, demo."""
    seed: int = 0
    """Fixes the initial weights, the sample order and the augmentations."""
    model: ModelConfig = ModelConfig()
    augment: AugmentConfig = AugmentConfig()
    train: TrainConfig = TrainConfig()
    eval: EvalConfig = EvalConfig()

    @property
    def run_folder(self) -> Path:
        return Path(self.out or f"runs/{self.preset}").expanduser()


@dataclass(frozen=True)
class PixelFormat:
    """How a pack stores images, and so how its models must be shown new ones."""

    size: int
    grey: bool

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.size, self.size, 1 if self.grey else 3


# These change how a run proceeds, not what it learns, so they may differ when it resumes.
OPERATIONAL = {"data", "out", "preset"} | {
    f"train.{name}"
    for name in (
        "accumulation",
        "zero_stage",
        "gradient_traffic",
        "compile",
        "threads",
        "log_every",
        "checkpoint_every",
        "checkpoint_minutes",
        "keep_checkpoints",
        "timeout_s",
    )
}

_RANGES = {
    "above 0": (
        lambda value: 0 < value < math.inf,
        "model.image_size model.reduction model.eca_kernel model.width model.depth model.heads "
        "model.mlp_ratio train.epochs train.max_steps train.batch_size train.accumulation train.lr "
        "train.clip_norm train.log_every train.checkpoint_every train.checkpoint_minutes "
        "train.keep_checkpoints train.threads train.timeout_s eval.every",
    ),
    "0 or more": (lambda value: 0 <= value < math.inf, "augment.rotate train.weight_decay"),
    "from 0 to 1": (lambda value: 0 <= value <= 1, "model.lambda_local model.fusion_local augment.erase"),
    "from 0 to below 1": (
        lambda value: 0 <= value < 1,
        "model.drop_path augment.zoom augment.shift train.warmup train.label_smoothing",
    ),
    "above 0 and at most 1": (lambda value: 0 < value <= 1, "train.lr_decay train.layer_decay train.subset"),
    "from 0 to 4294967295": (lambda value: 0 <= value < 2**32, "seed"),
    "a multiple of 16, at most 512": (lambda value: value % 16 == 0 and value <= 512, "model.image_size"),
    "odd": (lambda value: value % 2 == 1, "model.eca_kernel"),
}


def flatten(settings: Mapping[str, Any] | Config) -> dict[str, Any]:
    """Settings by their dotted names."""
    flat: dict[str, Any] = {}
    for name, value in (dataclasses.asdict(settings) if isinstance(settings, Config) else settings).items():
        if isinstance(value, Mapping):
            flat |= {f"{name}.{inner}": item for inner, item in value.items()}
        else:
            flat[name] = value
    return flat


def recipe(config: Config) -> dict[str, Any]:
    """The settings that decide what a run learns."""
    return {name: value for name, value in flatten(config).items() if name not in OPERATIONAL}


def differences(before: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    before = {**flatten(Config()), **before}  # A run older than a setting behaved as its default does.
    return [
        f"{name} was {before[name]}, now {value}"
        for name, value in now.items()
        if name in before and before[name] != value
    ]


def to_yaml(config: Config) -> str:
    return yaml.safe_dump(dataclasses.asdict(config), sort_keys=False, allow_unicode=True)


def portable(config: Config) -> Config:
    """With paths that mean the same from any folder."""

    def absolute(name: str) -> str:
        return os.path.abspath(path) if os.path.exists(path := os.path.expanduser(name)) else name

    init = config.model.init and absolute(config.model.init)
    model = dataclasses.replace(config.model, weights=absolute(config.model.weights), init=init)
    return dataclasses.replace(config, data=config.data and absolute(config.data), model=model)


def override(config: Config, changes: Mapping[str, Any]) -> Config:
    """`config` with some dotted fields changed, checked as flags are."""
    parser = _parser()
    try:
        settings = parser.parse_object(flatten(config) | dict(changes))
    except jsonargparse.ArgumentError as error:
        raise UserError(_explain(error)) from None
    return _checked(settings)


def preset(name: str, changes: Mapping[str, Any] | None = None) -> Config:
    return override(parse(["--preset", name]), changes or {})


def parse(arguments: Sequence[str], prog: str = "hla-vit train") -> Config:
    """The config of a command line. Flags beat files wherever they stand."""
    layers = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    layers.add_argument("--config", action="append", default=[])
    parser = _parser(prog)
    try:
        named, flags = layers.parse_known_args(arguments)
        for file in named.config:
            if not Path(file).is_file():
                raise UserError(f"--config {file} is not a file. Check the path.")
        own = [f"--config={file}" for file in named.config] + flags
        parser.set_defaults(preset="")
        asked = parser.parse_args(own)
        name = asked.preset or ("paper" if asked.data else "demo")
        if name not in (known := sorted(path.stem for path in PRESETS.glob("*.yaml"))):
            raise UserError(f"There is no preset '{name}'. Choose one of {', '.join(known)}.")
        base = [f"--config={PRESETS / name}.yaml"]
        if asked.model.init:
            base.append(f"--config={json.dumps({'model': hub.model_record(asked.model.init)['model']})}")
        return _checked(parser.parse_args([*base, *own, f"--preset={name}"]))
    except argparse.ArgumentError as error:
        raise UserError(_explain(error)) from None


class _Parser(jsonargparse.ArgumentParser):
    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        raise jsonargparse.ArgumentError(None, message)


def _parser(prog: str = "hla-vit train") -> jsonargparse.ArgumentParser:
    jsonargparse.set_parsing_settings(docstring_parse_attribute_docstrings=True)
    parser = _Parser(prog=prog, usage="%(prog)s [--data PACK] [--out RUN] [options]", allow_abbrev=False)
    parser.add_argument("--config", action="config", help="A YAML file of settings; may be repeated.")
    parser.add_class_arguments(Config)
    return parser


def _explain(error: Exception) -> str:
    import difflib
    import re

    message = " ".join(str(error).split())
    names = list(flatten(Config()))
    for word in re.findall(r"(?:--|['\"])([a-z][\w.-]+)", message):
        close = [name for name in names if name.endswith(f".{word}")]
        if word not in names and (close := close or difflib.get_close_matches(word, names, 1, 0.75)):
            return f"{message}. Did you mean {close[0]}?"
    return f"{message}. `hla-vit train --help` lists the settings."


def _checked(settings: jsonargparse.Namespace) -> Config:
    values = settings.as_dict()
    sections = {"model": ModelConfig, "augment": AugmentConfig, "train": TrainConfig, "eval": EvalConfig}
    if wrong := [name for name in sections if not isinstance(values[name], dict)]:
        raise UserError(_explain(ValueError(f"{wrong[0]} is a section, with settings indented beneath it")))
    values |= {name: section(**values[name]) for name, section in sections.items()}
    config = Config(**{field.name: values[field.name] for field in dataclasses.fields(Config)})
    flat = flatten(config)
    for wanted, (holds, names) in _RANGES.items():
        for name in names.split():
            if flat[name] is not None and not holds(flat[name]):
                raise UserError(f"{name} is {flat[name]}, but must be {wanted}.")
    if config.model.width % config.model.heads:
        raise UserError(
            f"model.heads ({config.model.heads}) must divide model.width ({config.model.width}). Change one."
        )
    if config.model.flip_average and not config.augment.flip:
        raise UserError(
            "model.flip_average shows the network mirror images, but augment.flip is off, so it never "
            "learns them. Add --model.flip_average false."
        )
    return config
