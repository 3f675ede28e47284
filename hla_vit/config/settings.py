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
FOLDS = Range("2 or more", lambda value: value >= 2)
SEED = Range("from 0 to 4294967295", lambda value: 0 <= value < 2**32)
IMAGE_SIZE = Range("from 16 to 512", lambda value: 16 <= value <= 512)
OPERATIONAL = (
    "Marks a setting that changes how a run proceeds, not what it learns. It may differ on resuming."
)
PAPER_STREAMS = ("local", "global")
STREAM_WEIGHTS = ("weight", "fusion_weight")
"""The arguments that every other stream has: its share of the loss, and of a prediction."""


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

    backbone: Annotated[str, Picks("backbone")] = "ir50"
    """ir50, ir-tiny, a plug-in's, or from timm: a convolutional network, cut at stride 16, or a plain ViT."""
    backbone_drop_path: Annotated[float, BELOW_1] = 0.0
    """Stochastic depth in the last block of a ViT backbone; it rises from 0 in the first."""
    weights: str = "minchul/cvlface_adaface_ir50_webface4m"
    """Pretrained weights of the backbone: a file, a hub id, or none to start from scratch."""
    init: str | None = None
    """A trained run, model folder or hub id to fine-tune. Its network replaces the preset's."""
    weights_colour: Literal["auto", "rgb", "bgr"] = "auto"
    """The channel order that an IR50 file was trained on. auto: BGR for AdaFace's .ckpt, else RGB."""
    image_size: Annotated[int, IMAGE_SIZE] = 112
    """The side of the network's input: a multiple of the backbone's stride, or of a ViT's patch size."""
    streams: Annotated[tuple[str, ...], Picks("stream")] = PAPER_STREAMS
    """The streams on the backbone's map. --model.streams.NAME.weight is a plug-in's share of the loss."""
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
    predicts: Literal["classes", "affect", "both"] = "classes"
    """What the network learns: the expression's class, its valence and arousal (affect), or both."""
    flip_average: bool = False
    """Predict from the mean logits of each image and its mirror image, at twice the cost."""

    @property
    def from_scratch(self) -> bool:
        """Whether the backbone starts from random weights."""
        return not self.init and self.weights.lower() == "none"

    @property
    def has_classes(self) -> bool:
        return self.predicts != "affect"

    @property
    def has_affect(self) -> bool:
        return self.predicts != "classes"

    @property
    def active_streams(self) -> list[str]:
        """With every stream switched off, the local one remains as plain average pooling."""
        is_on = {"local": self.local_attention, "global": self.vit}
        return [name for name in self.streams if is_on.get(name, True)] or ["local"]

    def stream_weights(self, fusing: bool = False) -> dict[str, float]:
        """Shares that sum to 1. The paper's streams divide what the others leave, as λ₁ and λ₂."""
        names, weights = self.active_streams, {}
        for name in names:
            if name not in PAPER_STREAMS:
                own = self.arguments_of(f"streams.{name}")
                weight = own.get("weight", 1 / len(names))
                weights[name] = own.get("fusion_weight", weight) if fusing else weight
        taken = sum(weights.values())
        papers = [name for name in names if name in PAPER_STREAMS]
        if not papers:
            return {name: weight / (taken or 1) for name, weight in weights.items()}
        local = self.fusion_local if fusing and self.fusion_local is not None else self.lambda_local
        shares = {"local": local, "global": 1 - local} if len(papers) == 2 else {papers[0]: 1.0}
        return {name: weights[name] if name in weights else shares[name] * (1 - taken) for name in names}

    @property
    def parts(self) -> list[tuple[str, str]]:
        """The kind and name of each registered part that the network is built from."""
        return [("backbone", self.backbone), *(("stream", name) for name in self.active_streams)]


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
    colour: Annotated[float, FROM_0_TO_1] = 0.0
    """Colour jitter: the largest change of brightness, contrast and saturation, as a fraction."""
    mixup: Annotated[float, AT_LEAST_0] = 0.0
    """Mixup's alpha: each image and its target are blended with another's. 0: off."""
    cutmix: Annotated[float, AT_LEAST_0] = 0.0
    """CutMix's alpha: a box of each image comes from another. With mixup, each gets half of the images."""
    extra: Annotated[tuple[str, ...], Picks("augmentation")] = ()
    """Further augmentations by name, such as a plug-in's. They run in order, before mixup and CutMix."""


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
    optimizer: Annotated[str, Picks("optimizer")] = "adamw"
    """A class of torch.optim in lower case, lamb, lion, muon, or a plug-in's. Its arguments are settings
    such as --train.optimizer.momentum."""
    schedule: Literal["exponential", "linear", "cosine"] = "exponential"
    """After warm-up the learning rate falls by lr_decay each epoch, or to zero along a line or a cosine."""
    lr_decay: Annotated[float, UP_TO_1] = 0.98
    """The exponential schedule's factor per epoch."""
    layer_decay: Annotated[float, UP_TO_1] = 1.0
    """The learning rate falls by this factor with each block of the backbone, from last to first."""
    warmup: Annotated[float, BELOW_1] = 0.0
    """The fraction of the run over which the learning rate rises."""
    weight_decay: Annotated[float, AT_LEAST_0] = 0.0
    """The optimizer's weight decay, on matrices and kernels only. AdamW's is decoupled."""
    clip_norm: Annotated[float | None, ABOVE_0] = None
    """The largest gradient norm. null: no clipping."""
    ema: Annotated[float | None, BELOW_1] = None
    """The decay of a moving average of the weights, which is then what is scored and kept. null: none."""
    sam: Annotated[float | None, ABOVE_0] = None
    """The radius of sharpness-aware minimisation, such as 0.05. It doubles a step's cost. null: off."""
    freeze: tuple[str, ...] = ()
    """Modules that do not learn, such as backbone or backbone.stem. A name may hold the wildcard *."""
    loss: Annotated[str, Picks("loss")] = "cross_entropy"
    """cross_entropy, focal, or a plug-in's. Ours take --train.loss.class_weights: balanced, or a weight by
    name. focal takes --train.loss.gamma."""
    affect_weight: Annotated[float, ABOVE_0] = 1.0
    """The weight of the squared error in valence and arousal, beside the classes' loss."""
    teacher: str | None = None
    """A trained run, model folder or hub id to distil from."""
    teacher_weight: Annotated[float, FROM_0_TO_1] = 0.5
    """The teacher's share of the loss."""
    teacher_temperature: Annotated[float, ABOVE_0] = 2.0
    """Softens the teacher's and the student's probabilities."""
    patience: Annotated[int | None, ABOVE_0] = None
    """End the run after this many validations in a row without a gain. null: never."""
    label_smoothing: Annotated[float, BELOW_1] = 0.1
    """The share of a target that is spread over all classes."""
    soft_labels: bool = False
    """Learn the annotators' vote shares where the pack has votes (FERPlus)."""
    balance: bool | Literal["auto"] = "auto"
    """Draw each class equally often. auto: where the pack calls for it (AffectNet)."""
    subset: Annotated[float, UP_TO_1] = 1.0
    """The fraction of each class to train on; the same images for every seed."""
    pack_weights: tuple[float, ...] = ()
    """With several --data, each pack's share of the images drawn, such as [1, 1]. Empty: by their sizes."""
    folds: Annotated[int | None, FOLDS] = None
    """For cross-validation: divide all the pack's images into so many folds, by person where known."""
    fold: Annotated[int, AT_LEAST_0] = 0
    """The fold that is this run's test split, counted from 0. Its val comes from the other folds."""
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
    cuda_graph: Annotated[bool | Literal["auto"], OPERATIONAL] = "auto"
    """Record the step once and replay it. auto: on GPUs. On a CPU, true replays too, as a check."""
    profile: Annotated[bool, OPERATIONAL] = False
    """Write a profiler trace of five steps for each rank, into the run's profile folder."""
    trackers: Annotated[tuple[Literal["wandb", "mlflow"], ...], OPERATIONAL] = ()
    """Where else to send the settings and the log."""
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

    @property
    def passes_per_image(self) -> int:
        """Forward and backward passes over each image of a step."""
        return 2 if self.sam else 1


@dataclass(frozen=True)
class EvalConfig(Section):
    """Scoring during and after training."""

    every: Annotated[int | None, ABOVE_0] = None
    """Steps between validations. null: each epoch."""
    select: str = "auto"
    """The val score that picks the weights: accuracy, mean_class_accuracy, ccc, one of eval.metrics, or last.
    auto: ccc without classes, mean class accuracy if balancing, else accuracy."""
    metrics: Annotated[tuple[str, ...], Picks("metric")] = ()
    """Further scores by name, such as macro_f1 or a plug-in's. Higher must be better."""
    test: bool = True
    """Score test once, at the end. Turn it off while tuning."""
    best_on_test: bool = False
    """Also score test at each validation and report its maximum, an optimistic figure."""


@dataclass(frozen=True)
class Config:
    """A training run."""

    data: Annotated[str | tuple[str, ...] | None, OPERATIONAL] = None
    """A pack: a folder, or a URL such as s3://, https:// or hf://. Repeat it for several. Without it,
    drawn faces."""
    out: Annotated[str | None, OPERATIONAL] = None
    """The run's folder. The same command again resumes it. Without it, runs/PRESET."""
    preset: Annotated[str, OPERATIONAL] = "paper"
    """The settings to start from: paper (the default with --data), fast, affectnet, small, accurate, demo."""
    seed: Annotated[int, SEED] = 0
    """Fixes the initial weights, the sample order and the augmentations."""
    plugins: tuple[dict[str, str], ...] = ()
    """Filled in for the record: the name and hash of each plug-in in use. Only --plugin loads one."""
    model: ModelConfig = ModelConfig()
    augment: AugmentConfig = AugmentConfig()
    train: TrainConfig = TrainConfig()
    eval: EvalConfig = EvalConfig()

    @property
    def locations(self) -> list[str]:
        """Those of all its packs."""
        return [self.data] if isinstance(self.data, str) else list(self.data or ())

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
