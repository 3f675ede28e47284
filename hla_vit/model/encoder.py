"""The ViT of the global stream: each position of the backbone's map is a token."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from hla_vit.config import ModelConfig

Keep = tuple[Tensor, Tensor] | tuple[None, None]
"""Stochastic depth's factors for a block's two branches, each as (image, 1, 1)."""


class StochasticDepth(nn.Module):
    """Decides which branches each image skips. The probability rises from 0 in the first block."""

    probabilities: Tensor

    def __init__(self, drop_path: float, depth: int) -> None:
        super().__init__()
        self.depth, self.draws = depth, 2 * depth if drop_path else 0
        probabilities = torch.linspace(0, drop_path, depth).repeat_interleave(2)
        self.register_buffer("probabilities", probabilities[:, None], persistent=False)

    def forward(self, draws: Tensor | None) -> list[Keep]:
        if draws is None:
            return [(None, None)] * self.depth
        keeps = ((draws.T.contiguous() >= self.probabilities) / (1 - self.probabilities))[..., None, None]
        return list(zip(keeps[0::2], keeps[1::2], strict=True))


class Block(nn.Module):
    fused_attn = True
    """As in timm: whether torch's fused kernel computes the attention."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        width, hidden = config.width, max(1, int(config.width * config.mlp_ratio))
        self.heads = config.heads
        self.attention_norm = nn.LayerNorm(width, eps=1e-6)
        self.qkv = nn.Linear(width, 3 * width)
        self.proj = nn.Linear(width, width)
        self.mlp_norm = nn.LayerNorm(width, eps=1e-6)
        self.mlp = nn.Sequential(nn.Linear(width, hidden), nn.GELU(), nn.Linear(hidden, width))

    def _query_key_value(self, tokens: Tensor) -> list[Tensor]:
        """Each as (image, head, token, channel)."""
        parts = self.qkv(self.attention_norm(tokens)).chunk(3, -1)
        return [part.unflatten(-1, (self.heads, -1)).transpose(1, 2) for part in parts]

    def attention_weights(self, tokens: Tensor) -> Tensor:
        """(image, head, query, key), which the fused kernel never forms."""
        query, key, _ = self._query_key_value(tokens)
        return _softmax_of_products(query, key)

    def attention(self, tokens: Tensor) -> Tensor:
        query, key, value = self._query_key_value(tokens)
        if self.fused_attn:
            heads = F.scaled_dot_product_attention(query, key, value)
        else:
            heads = _softmax_of_products(query, key) @ value
        return self.proj(heads.transpose(1, 2).flatten(2))

    def forward(self, tokens: Tensor, keep: Keep) -> Tensor:
        tokens = add_branch(tokens, self.attention(tokens), keep[0])
        return add_branch(tokens, self.mlp(self.mlp_norm(tokens)), keep[1])


def _softmax_of_products(query: Tensor, key: Tensor) -> Tensor:
    return ((query * query.shape[-1] ** -0.5) @ key.mT).softmax(-1)


def add_branch(tokens: Tensor, branch: Tensor, keep: Tensor | None) -> Tensor:
    return tokens + branch if keep is None else torch.addcmul(tokens, branch, keep)


class Encoder(nn.Module):
    def __init__(self, channels: int, positions: int, config: ModelConfig) -> None:
        super().__init__()
        self.embed = nn.Linear(channels, config.width)
        self.class_token = nn.Parameter(torch.randn(config.width) * 0.02)
        self.position = nn.Parameter(torch.randn(1 + positions, config.width) * 0.02)
        self.blocks = nn.ModuleList(Block(config) for _ in range(config.depth))
        self.norm = nn.LayerNorm(config.width, eps=1e-6)
        self.stochastic_depth = StochasticDepth(config.drop_path, config.depth)
        for module in self.modules():
            if isinstance(module, nn.Linear):
                nn.init.normal_(module.weight, std=0.02)
                nn.init.zeros_(module.bias)

    def no_weight_decay(self) -> set[str]:
        return {"position"}

    def forward(self, features: Tensor, draws: Tensor | None) -> Tensor:
        """From (image, position, channel) to the class token."""
        class_tokens = self.class_token.expand(features.shape[0], 1, -1)
        tokens = torch.cat([class_tokens, self.embed(features)], 1) + self.position
        for block, keep in zip(self.blocks, self.stochastic_depth(draws), strict=True):
            tokens = block(tokens, keep)
        return self.norm(tokens[:, 0])
