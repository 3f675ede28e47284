"""Every setting of a run, with its type, range and meaning."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple


class Range(NamedTuple):
    words: str
    holds: Callable[[Any], bool]


class Picks(NamedTuple):
    """Marks a setting that names registered parts of this kind. Their arguments are settings beneath it."""

    kind: str


ABOVE_0 = Range("above 0", lambda value: 0 < value < math.inf)
AT_LEAST_0 = Range("0 or more", lambda value: 0 <= value < math.inf)
FROM_0_TO_1 = Range("from 0 to 1", lambda value: 0 <= value <= 1)
BELOW_1 = Range("from 0 to below 1", lambda value: 0 <= value < 1)
UP_TO_1 = Range("above 0 and at most 1", lambda value: 0 < value <= 1)
ODD = Range("above 0 and odd", lambda value: value > 0 and value % 2 == 1)
SEED = Range("from 0 to 4294967295", lambda value: 0 <= value < 2**32)
IMAGE_SIZE = Range("a multiple of 16, from 16 to 512", lambda value: value % 16 == 0 and 0 < value <= 512)
OPERATIONAL = (
    "Marks a setting that changes how a run proceeds, not what it learns. It may differ on resuming."
)


@dataclass(frozen=True)
class Section:
    arguments: dict[str, Any] = field(default_factory=dict, kw_only=True, hash=False)
    """Those of the parts that this section picks, by names such as `loss.gamma` or `streams.gem.power`."""

    def arguments_of(self, part: str) -> dict[str, Any]:
        prefix = f"{part}."
        return {
            name.removeprefix(prefix): value
            for name, value in self.arguments.items()
            if name.startswith(prefix)
        }


@dataclass(frozen=True)
class ModelConfig(Section):
    """The network. The defaults are the paper's."""

    backbone: str = "ir50"
    """ir50, ir-tiny, or from timm: a convolutional network, cut at stride 16, or a plain ViT."""
    weights: str = "minchul/cvlface_adaface_ir50_webface4m"
    """Pretrained weights of the backbone: a file, a hub id, or none to start from scratch."""
    init: str | None = None
    """A trained run, model folder or hub id to fine-tune. Its network replaces the preset's."""
    weights_colour: Literal["auto", "rgb", "bgr"] = "auto"
    """The channel order that an IR50 file was trained on. auto: BGR for AdaFace's .ckpt, else RGB."""
    image_size: Annotated[int, IMAGE_SIZE] = 112
    """The side of the network's input, a multiple of 16."""
    local_attention: bool = True
    """The hybrid local attention stream. With this and vit off, the network is the paper's baseline."""
    vit: bool = True
    """The ViT stream."""
    attention_order: Literal["spatial-first", "channel-first"] = "spatial-first"
    """The order of the two local attentions."""
    reduction: Annotated[int, ABOVE_0] = 16
    """The channel reduction r in the spatial attention."""
    eca_kernel: Annotated[int, ODD] = 5
    """The kernel of the channel attention."""
    width: Annotated[int, ABOVE_0] = 768
    """The ViT's token width."""
    depth: Annotated[int, ABOVE_0] = 8
    """The ViT's blocks."""
    heads: Annotated[int, ABOVE_0] = 12
    """The ViT's attention heads."""
    mlp_ratio: Annotated[float, ABOVE_0] = 2.0
    """The ViT's hidden width, as a multiple of its token width."""
    drop_path: Annotated[float, BELOW_1] = 0.01
    """Stochastic depth in the last block; it rises from 0 in the first."""
    lambda_local: Annotated[float, FROM_0_TO_1] = 0.4
    """λ₁, the weight of the local stream's loss. λ₂ is 1 − λ₁."""
    fusion_local: Annotated[float | None, FROM_0_TO_1] = None
    """The weight of the local stream's logits in a prediction. null: λ₁."""
    flip_average: bool = False
    """Predict from the mean logits of each image and its mirror image, at twice the cost."""

    @property
    def from_scratch(self) -> bool:
        """Whether the backbone starts from random weights."""
        return not self.init and self.weights == "none"


@dataclass(frozen=True)
class AugmentConfig(Section):
    """Random changes to training images. The defaults are the paper's."""

    flip: bool = True
    """Mirror half of the images."""
    rotate: Annotated[float, AT_LEAST_0] = 0.0
    """The largest rotation, in degrees."""
    zoom: Annotated[float, BELOW_1] = 0.0
    """The largest change of scale, as a fraction."""
    shift: Annotated[float, BELOW_1] = 0.0
    """The largest shift, as a fraction of the side."""
    erase: Annotated[float, FROM_0_TO_1] = 0.5
    """The probability of covering 2 to 10% of an image with grey."""


@dataclass(frozen=True)
class TrainConfig(Section):
    """The optimisation, and how it is run."""

    epochs: Annotated[int, ABOVE_0] = 40
    """Passes over the training images."""
    max_steps: Annotated[int | None, ABOVE_0] = None
    """The length of the run in steps, in place of epochs."""
    batch_size: Annotated[int, ABOVE_0] = 128
    """The global batch: images per step, over all ranks."""
    accumulation: Annotated[int, ABOVE_0, OPERATIONAL] = 1
    """Passes into which a rank splits its share of a step, to save memory."""
    lr: Annotated[float, ABOVE_0] = 4e-5
    """The peak learning rate."""
    schedule: Literal["exponential", "linear"] = "exponential"
    """After warm-up the learning rate falls by lr_decay each epoch, or in a line to zero."""
    lr_decay: Annotated[float, UP_TO_1] = 0.98
    """The exponential schedule's factor per epoch."""
    layer_decay: Annotated[float, UP_TO_1] = 1.0
    """The learning rate falls by this factor with each block of the backbone, from last to first."""
    warmup: Annotated[float, BELOW_1] = 0.0
    """The fraction of the run over which the learning rate rises."""
    weight_decay: Annotated[float, AT_LEAST_0] = 0.0
    """Decoupled weight decay, on matrices and kernels only."""
    clip_norm: Annotated[float | None, ABOVE_0] = None
    """The largest gradient norm. null: no clipping."""
    label_smoothing: Annotated[float, BELOW_1] = 0.1
    """The share of a target that is spread over all classes."""
    soft_labels: bool = False
    """Learn the annotators' vote shares where the pack has votes (FERPlus)."""
    balance: bool | Literal["auto"] = "auto"
    """Draw each class equally often. auto: where the pack calls for it (AffectNet)."""
    subset: Annotated[float, UP_TO_1] = 1.0
    """The fraction of each class to train on; the same images for every seed."""
    include_val: bool = False
    """Train on val too, for a final run. The last weights are kept."""
    precision: Literal["auto", "bf16", "fp16", "fp32"] = "auto"
    """auto: the 16-bit type that the hardware accelerates, else fp32."""
    batch_norm: Literal["auto", "local", "sync", "frozen"] = "auto"
    """Whose images BatchNorm's statistics come from. auto: local unless a rank's batch is thin."""
    zero_stage: Annotated[Literal[0, 1, 2], OPERATIONAL] = 0
    """0 is DDP; 1 and 2 are DeepSpeed's ZeRO stages."""
    gradient_traffic: Annotated[Literal["fp32", "bf16"], OPERATIONAL] = "fp32"
    """The type in which ranks exchange gradients."""
    compile: Annotated[bool | Literal["auto"], OPERATIONAL] = "auto"
    """torch.compile. auto: when the run is long enough to repay it."""
    threads: Annotated[int | None, ABOVE_0, OPERATIONAL] = None
    """CPU threads of each rank; they decide the summation order. null: an even share of the cores."""
    log_every: Annotated[int, ABOVE_0, OPERATIONAL] = 50
    """Steps between log lines."""
    checkpoint_every: Annotated[int | None, ABOVE_0, OPERATIONAL] = None
    """Steps between checkpoints. null: by time only."""
    checkpoint_minutes: Annotated[float, ABOVE_0, OPERATIONAL] = 5.0
    """Minutes between checkpoints."""
    keep_checkpoints: Annotated[int, ABOVE_0, OPERATIONAL] = 2
    """How many of the newest checkpoints stay."""
    timeout_s: Annotated[int, ABOVE_0, OPERATIONAL] = 600
    """How long ranks wait for a silent one before the job ends."""


@dataclass(frozen=True)
class EvalConfig(Section):
    """Scoring during and after training."""

    every: Annotated[int | None, ABOVE_0] = None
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

    data: Annotated[str | None, OPERATIONAL] = None
    """A pack: a folder, or a URL such as s3://, https:// or hf://. Without it, drawn faces."""
    out: Annotated[str | None, OPERATIONAL] = None
    """The run's folder. The same command again resumes it. Without it, runs/PRESET."""
    preset: Annotated[str, OPERATIONAL] = "paper"
    """The settings to start from: paper (the default with --data), fast, affectnet, small, accurate, demo."""
    seed: Annotated[int, SEED] = 0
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
