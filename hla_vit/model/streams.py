"""The paper's two streams. A stream takes the backbone's map, and gives features and logits."""

from torch import Tensor, nn

from hla_vit.config import ModelConfig
from hla_vit.model.encoder import Encoder
from hla_vit.model.local_attention import HybridLocalAttention
from hla_vit.registry import register


@register("stream", "local")
class LocalStream(nn.Module):
    """Hybrid local attention, then average pooling. Without the attention it is the paper's baseline."""

    def __init__(self, channels: int, num_classes: int, config: ModelConfig) -> None:
        super().__init__()
        self.attention = HybridLocalAttention(channels, config) if config.local_attention else nn.Identity()
        self.head = nn.Linear(channels, num_classes)

    def forward(self, feature_map: Tensor) -> tuple[Tensor, Tensor]:
        features = self.attention(feature_map.flatten(2).mT).mean(1)
        return features, self.head(features)


@register("stream", "global")
class GlobalStream(nn.Module):
    """A ViT over the map's positions, read at its class token."""

    def __init__(self, channels: int, size: int, num_classes: int, config: ModelConfig) -> None:
        super().__init__()
        self.encoder = Encoder(channels, size**2, config)
        self.head = nn.Linear(config.width, num_classes)
        self.draws = self.encoder.stochastic_depth.draws

    def forward(self, feature_map: Tensor, draws: Tensor | None = None) -> tuple[Tensor, Tensor]:
        features = self.encoder(feature_map.flatten(2).mT, draws)
        return features, self.head(features)

    def blocks(self) -> list[nn.Module]:
        return list(self.encoder.blocks)
