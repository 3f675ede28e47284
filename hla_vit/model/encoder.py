"""The ViT stream: each position of the backbone's map is a token."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from hla_vit.config import ModelConfig


def _attention_weights(query: Tensor, key: Tensor) -> Tensor:
    return ((query * query.shape[-1] ** -0.5) @ key.mT).softmax(-1)


def _attend(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    if query.is_cpu and query.dtype == torch.bfloat16:
        # At these lengths two plain products are three times as fast as the CPU's fused kernel.
        return _attention_weights(query, key) @ value
    return F.scaled_dot_product_attention(query, key, value)


class Block(nn.Module):
    def __init__(self, config: ModelConfig, last: bool) -> None:
        super().__init__()
        width, hidden = config.width, max(1, int(config.width * config.mlp_ratio))
        self.heads = config.heads
        self.last = last
        self.attention_norm = nn.LayerNorm(width, eps=1e-6)
        self.qkv = nn.Linear(width, 3 * width)
        self.mix = nn.Linear(width, width)
        self.mlp_norm = nn.LayerNorm(width, eps=1e-6)
        self.mlp = nn.Sequential(nn.Linear(width, hidden), nn.GELU(), nn.Linear(hidden, width))

    def _by_head(self, tokens: Tensor) -> Tensor:
        return tokens.unflatten(-1, (self.heads, -1)).transpose(1, 2)

    def _project(self, tokens: Tensor) -> list[Tensor]:
        return [self._by_head(part) for part in self.qkv(self.attention_norm(tokens)).chunk(3, -1)]

    def attention_weights(self, tokens: Tensor) -> Tensor:
        """(batch, head, query, key), which the fused kernel never forms."""
        query, key, _ = self._project(tokens)
        return _attention_weights(query, key)

    def _attend_from_class_token(self, tokens: Tensor) -> Tensor:
        """With one query, the key and value matrices apply to it once, not to every token."""
        tokens = self.attention_norm(tokens)
        to_query, to_key, to_value = self.qkv.weight.chunk(3)
        query_bias, _, value_bias = self.qkv.bias.chunk(3)  # A key bias cancels in the softmax.
        query = F.linear(tokens[:, 0], to_query, query_bias).unflatten(-1, (self.heads, -1))
        probes = torch.einsum("bhd,hdw->bhw", query, to_key.unflatten(0, (self.heads, -1)))
        weights = (probes @ tokens.mT * query.shape[-1] ** -0.5).softmax(-1)
        values = torch.einsum("bhw,hdw->bhd", weights @ tokens, to_value.unflatten(0, (self.heads, -1)))
        return (values.flatten(1) + value_bias)[:, None]

    def forward(self, tokens: Tensor, keep: Tensor | None) -> Tensor:
        """`keep` is (batch, 2): stochastic depth's factor for each of the two branches."""
        if self.last:  # Only the class token's row reaches the head.
            attended, tokens = self._attend_from_class_token(tokens), tokens[:, :1]
        else:
            query, key, value = self._project(tokens)
            attended = _attend(query, key, value).transpose(1, 2).flatten(2)
        tokens = _add(tokens, self.mix(attended), keep, 0)
        return _add(tokens, self.mlp(self.mlp_norm(tokens)), keep, 1)


def _add(tokens: Tensor, branch: Tensor, keep: Tensor | None, column: int) -> Tensor:
    return tokens + branch if keep is None else torch.addcmul(tokens, branch, keep[:, column, None, None])


class Encoder(nn.Module):
    drop_rates: Tensor

    def __init__(self, channels: int, positions: int, config: ModelConfig) -> None:
        super().__init__()
        self.embed = nn.Linear(channels, config.width)
        self.class_token = nn.Parameter(torch.randn(config.width) * 0.02)
        self.position = nn.Parameter(torch.randn(1 + positions, config.width) * 0.02)
        self.blocks = nn.ModuleList(Block(config, index == config.depth - 1) for index in range(config.depth))
        self.norm = nn.LayerNorm(config.width, eps=1e-6)
        rates = torch.linspace(0, config.drop_path, config.depth)
        self.register_buffer("drop_rates", rates[:, None, None], persistent=False)
        for module in self.modules():
            if isinstance(module, nn.Linear):
                nn.init.normal_(module.weight, std=0.02)
                nn.init.zeros_(module.bias)

    def forward(self, features: Tensor, noise: Tensor | None) -> Tensor:
        """`noise` is (batch, 2 x depth) of uniform draws, so that no rank has a random state of its own."""
        class_tokens = self.class_token.expand(features.shape[0], 1, -1)
        tokens = torch.cat([class_tokens, self.embed(features)], 1) + self.position
        keeps = None
        if noise is not None:
            draws = noise.unflatten(1, (-1, 2)).transpose(0, 1).contiguous()
            keeps = (draws >= self.drop_rates) / (1 - self.drop_rates)
        for index, block in enumerate(self.blocks):
            tokens = block(tokens, None if keeps is None else keeps[index])
        return self.norm(tokens[:, 0])
