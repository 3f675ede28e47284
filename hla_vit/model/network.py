"""HLA-ViT: a backbone, the streams on its map, and the fusion of their logits."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from hla_vit import registry
from hla_vit.config import ModelConfig
from hla_vit.config.settings import STREAM_WEIGHTS
from hla_vit.errors import UserError
from hla_vit.model import pretrained
from hla_vit.model.ir50 import STAGES
from hla_vit.model.timm_backbone import TimmBackbone

PAPER_LAYOUT = "insightface"
_IMAGENET = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}

Draws = Mapping[str, Tensor]
"""Uniform random numbers as (image, draw), by the name of the part that uses them."""


class Output(NamedTuple):
    """What one stream makes of a batch."""

    features: Tensor
    logits: Tensor
    affect: Tensor | None = None
    """Valence and arousal from -1 to 1, if the network learns them."""


class HlaVit(nn.Module):
    """Takes RGB images in [0, 1], and gives each stream's output by name."""

    mean: Tensor
    std: Tensor
    fusion_weights: Tensor

    def __init__(self, config: ModelConfig, num_classes: int, layout: str = PAPER_LAYOUT) -> None:
        super().__init__()
        self.config, self.num_classes, self.layout = config, num_classes, layout
        self.backbone: Any = _build_backbone(config, layout)
        self.map_side: int = config.image_size // self.backbone.stride
        supplied = {"channels": self.backbone.channels, "size": self.map_side}
        self.streams: dict[str, nn.Module] = {}
        for name in config.active_streams:
            arguments = config.arguments_of(f"streams.{name}")
            own = {key: value for key, value in arguments.items() if key not in STREAM_WEIGHTS}
            self.streams[name] = registry.build(
                "stream", name, own, num_classes=num_classes, config=config, **supplied
            )
            self.add_module(f"{name}_stream", self.streams[name])  # A bare `global` would break torch.export.
        self.affect_heads = nn.ModuleDict()
        if config.has_affect:
            with torch.no_grad():
                example = self.eval()._streams_on(torch.zeros(2, supplied["channels"], *[self.map_side] * 2))
            self.train()
            for name, (features, _) in example.items():
                self.affect_heads[f"{name}_stream"] = nn.Linear(features.shape[1], 2)
        fusion_weights = list(config.stream_weights(fusing=True).values())
        for name, values in {
            "mean": torch.tensor(self.backbone.mean)[:, None, None],
            "std": torch.tensor(self.backbone.std)[:, None, None],
            "fusion_weights": torch.tensor(fusion_weights, dtype=torch.float32),
        }.items():
            self.register_buffer(name, values, persistent=False)

    def parts(self) -> dict[str, nn.Module]:
        return {"backbone": self.backbone} | {
            f"stream {name}": stream for name, stream in self.streams.items()
        }

    def feature_map(self, images: Tensor, draws: Draws | None = None) -> Tensor:
        normalised = ((images - self.mean) / self.std).contiguous(memory_format=torch.channels_last)
        return _call(self.backbone, normalised, draws, "backbone")

    def classify(self, feature_map: Tensor, draws: Draws | None = None) -> dict[str, Output]:
        outputs, dtype = {}, self.mean.dtype
        for name, (features, logits) in self._streams_on(feature_map, draws).items():
            affect = (
                self.affect_heads[f"{name}_stream"](features).to(dtype).tanh() if self.affect_heads else None
            )
            outputs[name] = Output(features.to(dtype), logits.to(dtype), affect)
        return outputs

    def _streams_on(
        self, feature_map: Tensor, draws: Draws | None = None
    ) -> dict[str, tuple[Tensor, Tensor]]:
        outputs = {}
        for name, stream in self.streams.items():
            output = _call(stream, feature_map, draws, f"stream {name}")
            if (
                not isinstance(output, tuple)
                or len(output) != 2
                or output[1].shape[1:] != (self.num_classes,)
            ):
                raise UserError(
                    f"The stream '{name}' must return features and logits, the logits with a column for "
                    f"each of the {self.num_classes} classes. Correct its forward method."
                )
            outputs[name] = output
        return outputs

    def forward(self, images: Tensor, draws: Draws | None = None) -> dict[str, Output]:
        return self.classify(self.feature_map(images, draws), draws)

    def outputs(self, images: Tensor) -> dict[str, Output]:
        """For predictions: averaged with the mirror image's, if the config says so."""
        if not self.config.flip_average:
            return self(images)

        def mean(tensor: Any) -> Any:
            return None if tensor is None else tensor.unflatten(0, (2, -1)).mean(0)

        return {
            name: Output(*map(mean, both)) for name, both in self(torch.cat([images, images.flip(3)])).items()
        }

    def predict(self, images: Tensor) -> Tensor:
        """Logits as (stream, image, class)."""
        return stack_logits(self.outputs(images))

    def fuse(self, logits: Tensor) -> Tensor:
        return (self.fusion_weights.to(logits.device)[:, None, None] * logits).sum(0)


def stack_logits(outputs: Mapping[str, Output]) -> Tensor:
    return torch.stack([output.logits for output in outputs.values()])


def _call(part: nn.Module, inputs: Tensor, draws: Draws | None, name: str) -> Any:
    """A part that asks for draws gets them in training, and None otherwise."""
    if getattr(part, "draws", 0):
        return part(inputs, draws[name] if draws and part.training else None)
    return part(inputs)


def _build_backbone(config: ModelConfig, layout: str) -> Any:
    name = config.backbone
    backbone = registry.build("backbone", name, config.arguments_of("backbone"), config=config, layout=layout)
    if not hasattr(backbone, "channels") or not hasattr(backbone, "stride"):
        raise UserError(f"The backbone '{name}' must have the attributes `channels` and `stride`. Add them.")
    size, stride = config.image_size, backbone.stride
    if size % stride:
        raise UserError(
            f"model.image_size is {size}, but {name} gives a position for every {stride} px. "
            f"Use a multiple of {stride}, such as {size + -size % stride}."
        )
    if config.backbone_drop_path and not getattr(backbone, "draws", 0):
        raise UserError(f"model.backbone_drop_path is for ViT backbones, and {name} is none. Set it to 0.")
    for attribute, default in _IMAGENET.items():
        setattr(backbone, attribute, getattr(backbone, attribute, default))
    return backbone


def blocks_of(part: Any) -> list[nn.Module]:
    """The like pieces that a backbone or stream is made of, for compiling and layer decay."""
    blocks = getattr(part, "blocks", [])
    return list(blocks if isinstance(blocks, Iterable) else blocks())


def build_pretrained(config: ModelConfig, num_classes: int) -> HlaVit:
    """A new network whose backbone holds `config.weights`."""
    if config.from_scratch:
        return HlaVit(config, num_classes)
    weights = pretrained.read_weights(config.weights)
    layout = PAPER_LAYOUT
    if config.backbone in STAGES:
        layout, weights = pretrained.translate_ir(weights, config)
    network = HlaVit(config, num_classes, layout)
    if isinstance(network.backbone, TimmBackbone):
        network.backbone.check_normalisation(config.weights)
        weights = network.backbone.translate(weights)
    pretrained.load_exactly(network.backbone, weights, config.weights)
    return network
