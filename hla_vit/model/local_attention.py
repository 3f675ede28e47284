"""The hybrid local attention of equations 1 to 5, on features laid out as (batch, position, channel)."""

import torch
from torch import Tensor, nn

from hla_vit.config import ModelConfig


class SpatialAttention(nn.Module):
    """The greater of two independent maps. A 1x1 convolution is a linear layer over channels."""

    def __init__(self, channels: int, reduction: int) -> None:
        super().__init__()
        hidden = max(1, channels // reduction)
        self.branches = nn.ModuleList(
            nn.Sequential(nn.Linear(channels, hidden), nn.ReLU(), nn.Linear(hidden, 1)) for _ in range(2)
        )

    def forward(self, features: Tensor) -> Tensor:
        return torch.maximum(*(branch(features) for branch in self.branches)).sigmoid()


class ChannelAttention(nn.Module):
    """ECA: each channel's weight comes from its neighbours' means."""

    def __init__(self, kernel: int) -> None:
        super().__init__()
        self.conv = nn.Conv1d(1, 1, kernel, padding=kernel // 2, bias=False)

    def forward(self, features: Tensor) -> Tensor:
        return self.conv(features.mean(1, keepdim=True)).sigmoid()


class HybridLocalAttention(nn.Module):
    def __init__(self, channels: int, config: ModelConfig) -> None:
        super().__init__()
        self.spatial = SpatialAttention(channels, config.reduction)
        self.channel = ChannelAttention(config.eca_kernel)
        self.spatial_first = config.attention_order == "spatial-first"

    def forward(self, features: Tensor) -> Tensor:
        first, second = (self.spatial, self.channel) if self.spatial_first else (self.channel, self.spatial)
        features = features * first(features)
        return features * second(features)
