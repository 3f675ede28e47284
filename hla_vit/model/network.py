"""HLA-ViT: a backbone, two streams, their loss and their fusion."""

import torch
from torch import Tensor, nn

from hla_vit.config import ModelConfig
from hla_vit.model import pretrained, winograd
from hla_vit.model.encoder import Encoder
from hla_vit.model.ir50 import STAGES, IrBackbone
from hla_vit.model.local_attention import HybridLocalAttention
from hla_vit.model.timm_backbone import TimmBackbone, from_timm

PAPER_LAYOUT = "insightface"


class HlaVit(nn.Module):
    """Takes RGB images in [0, 1] and gives logits as (stream, image, class)."""

    mean: Tensor
    std: Tensor
    loss_weights: Tensor
    fusion_weights: Tensor

    def __init__(self, config: ModelConfig, classes: int, layout: str = PAPER_LAYOUT) -> None:
        super().__init__()
        self.config, self.layout = config, layout
        self.backbone: IrBackbone | TimmBackbone = (
            IrBackbone(config.backbone, layout) if config.backbone in STAGES else from_timm(config)
        )
        winograd.speed_up(self.backbone)
        channels = self.backbone.channels
        self.local_attention = HybridLocalAttention(channels, config) if config.local_attention else None
        self.encoder = None
        self.heads = nn.ModuleDict()
        if config.local_attention or not config.vit:
            self.heads["local_stream"] = nn.Linear(channels, classes)
        if config.vit:
            self.encoder = Encoder(channels, (config.image_size // self.backbone.stride) ** 2, config)
            self.heads["global_stream"] = nn.Linear(config.width, classes)
        fusion = config.lambda_local if config.fusion_local is None else config.fusion_local
        # Tensors, not constants, so that runs with another λ share compiled code.
        for name, values in {
            "mean": torch.tensor(self.backbone.mean)[:, None, None],
            "std": torch.tensor(self.backbone.std)[:, None, None],
            "loss_weights": self._stream_weights(config.lambda_local),
            "fusion_weights": self._stream_weights(fusion),
        }.items():
            self.register_buffer(name, values, persistent=False)

    def _stream_weights(self, local: float) -> Tensor:
        return torch.tensor([local, 1 - local] if len(self.heads) == 2 else [1], dtype=torch.float32)

    @property
    def streams(self) -> list[str]:
        return [name.removesuffix("_stream") for name in self.heads]

    @property
    def noise_width(self) -> int:
        """Uniform draws that training needs for each image."""
        return 2 * self.config.depth if self.encoder is not None and self.config.drop_path else 0

    def features(self, images: Tensor) -> Tensor:
        normalised = (images - self.mean) / self.std
        return self.backbone(normalised.contiguous(memory_format=torch.channels_last))

    def classify(self, feature_map: Tensor, noise: Tensor | None = None) -> Tensor:
        features = feature_map.flatten(2).mT
        logits = []
        if "local_stream" in self.heads:
            local = features if self.local_attention is None else self.local_attention(features)
            logits.append(self.heads["local_stream"](local.mean(1)))
        if self.encoder is not None:
            logits.append(
                self.heads["global_stream"](self.encoder(features, noise if self.noise_width else None))
            )
        return torch.stack(logits).to(self.mean.dtype)

    def one_view(self, images: Tensor, noise: Tensor | None = None) -> Tensor:
        return self.classify(self.features(images), noise)

    def forward(self, images: Tensor, noise: Tensor | None = None) -> Tensor:
        if self.training or not self.config.flip_average:
            return self.one_view(images, noise)
        return self.one_view(torch.cat([images, images.flip(3)])).unflatten(1, (2, -1)).mean(1)

    def loss(self, logits: Tensor, targets: Tensor) -> Tensor:
        """Equations 6 and 7, for targets that are distributions over the classes."""
        cross_entropies = -(logits.log_softmax(-1) * targets).sum(-1).mean(-1)
        return (self.loss_weights * cross_entropies).sum()

    def fuse(self, logits: Tensor) -> Tensor:
        return (self.fusion_weights.to(logits.device)[:, None, None] * logits).sum(0)


def build_pretrained(config: ModelConfig, classes: int) -> HlaVit:
    """A new network whose backbone holds `config.weights`."""
    if config.from_scratch:
        return HlaVit(config, classes)
    weights = pretrained.read_weights(config.weights)
    layout = PAPER_LAYOUT
    if config.backbone in STAGES:
        layout, weights = pretrained.translate_ir(weights, config)
    network = HlaVit(config, classes, layout)
    if isinstance(network.backbone, TimmBackbone):
        network.backbone.check_normalisation(config.weights)
        weights = network.backbone.translate(weights)
    pretrained.load_exactly(network.backbone, weights, config.weights)
    return network
