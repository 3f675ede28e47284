"""The ViT's last block, computed only for the class token, since no other token reaches the head."""

import torch
from torch import Tensor
from torch.nn import functional as F

from hla_vit.model.encoder import Block, Keep, add_branch


class ClassTokenBlock(Block):
    def attention(self, tokens: Tensor) -> Tensor:
        """With one query, the key and value matrices apply to it once, not to every token."""
        tokens = self.attention_norm(tokens)
        to_query, to_key, to_value = self.qkv.weight.chunk(3)
        query_bias, _, value_bias = self.qkv.bias.chunk(3)  # A key bias cancels in the softmax.
        query = F.linear(tokens[:, 0], to_query, query_bias).unflatten(-1, (self.heads, -1))
        probes = torch.einsum("bhd,hdw->bhw", query, to_key.unflatten(0, (self.heads, -1)))
        weights = (probes @ tokens.mT * query.shape[-1] ** -0.5).softmax(-1)
        values = torch.einsum("bhw,hdw->bhd", weights @ tokens, to_value.unflatten(0, (self.heads, -1)))
        return self.proj((values.flatten(1) + value_bias)[:, None])

    def forward(self, tokens: Tensor, keep: Keep) -> Tensor:
        token = add_branch(tokens[:, :1], self.attention(tokens), keep[0])
        return add_branch(token, self.mlp(self.mlp_norm(token)), keep[1])
