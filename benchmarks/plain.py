"""The paper's network as the paper writes it: the baseline of the benchmarks and the tests' reference.

It shares no code with hla_vit.model, and spares no work.
"""

import torch
from torch import nn
from torch.nn import functional as F


class ResidualUnit(nn.Module):
    def __init__(self, inputs, outputs, stride):
        super().__init__()
        self.branch = nn.Sequential(
            nn.BatchNorm2d(inputs),
            nn.Conv2d(inputs, outputs, 3, 1, 1, bias=False),
            nn.BatchNorm2d(outputs),
            nn.PReLU(outputs),
            nn.Conv2d(outputs, outputs, 3, stride, 1, bias=False),
            nn.BatchNorm2d(outputs),
        )
        self.shortcut = nn.Identity()
        if stride == 2:
            self.shortcut = nn.Sequential(
                nn.Conv2d(inputs, outputs, 1, 2, bias=False), nn.BatchNorm2d(outputs)
            )

    def forward(self, x):
        return self.branch(x) + self.shortcut(x)


class TransformerBlock(nn.Module):
    def __init__(self, fused_attention):
        super().__init__()
        self.fused_attention = fused_attention
        self.norm1 = nn.LayerNorm(768, 1e-6)
        self.qkv = nn.Linear(768, 3 * 768)
        self.out = nn.Linear(768, 768)
        self.norm2 = nn.LayerNorm(768, 1e-6)
        self.mlp = nn.Sequential(nn.Linear(768, 1536), nn.GELU(), nn.Linear(1536, 768))

    def forward(self, x, keep):
        q, k, v = self.qkv(self.norm1(x)).reshape(len(x), 197, 3, 12, 64).permute(2, 0, 3, 1, 4)
        if self.fused_attention:
            heads = F.scaled_dot_product_attention(q, k, v)
        else:
            heads = (q @ k.transpose(2, 3) / 8).softmax(3) @ v
        x = x + keep[0] * self.out(heads.transpose(1, 2).reshape(len(x), 197, 768))
        return x + keep[1] * self.mlp(self.norm2(x))


class PlainHlaVit(nn.Module):
    def __init__(self, classes, fused_attention=False, drop_path=0.01):
        super().__init__()
        self.drop_path = drop_path
        layers = [nn.Conv2d(3, 64, 3, 1, 1, bias=False), nn.BatchNorm2d(64), nn.PReLU(64)]
        for inputs, outputs, count in (64, 64, 3), (64, 128, 4), (128, 256, 14):
            layers.append(ResidualUnit(inputs, outputs, 2))
            layers += [ResidualUnit(outputs, outputs, 1) for _ in range(count - 1)]
        self.ir50 = nn.Sequential(*layers)
        self.branch1, self.branch2 = (
            nn.Sequential(nn.Conv2d(256, 16, 1), nn.ReLU(), nn.Conv2d(16, 1, 1), nn.Sigmoid())
            for _ in range(2)
        )
        self.eca = nn.Conv1d(1, 1, 5, padding=2, bias=False)
        self.tokens = nn.ParameterList([torch.zeros(1, 1, 768), torch.randn(1, 197, 768) * 0.02])
        self.projection = nn.Linear(256, 768)
        self.blocks = nn.ModuleList(TransformerBlock(fused_attention) for _ in range(8))
        self.norm = nn.LayerNorm(768, 1e-6)
        self.local_head = nn.Linear(256, classes)
        self.global_head = nn.Linear(768, classes)

    def forward(self, images, draws=None):
        """For images in [-1, 1]. `draws` fixes stochastic depth."""
        x = self.ir50(images)
        x_out = torch.maximum(self.branch1(x), self.branch2(x))  # Equations 1 to 4
        attended = x_out * x  # Equation 5
        attended = attended * self.eca(attended.mean((2, 3))[:, None]).sigmoid().reshape(-1, 256, 1, 1)

        class_token, position = self.tokens
        z = self.projection(x.flatten(2).transpose(1, 2))
        z = torch.cat([class_token.expand(len(x), 1, 768), z], 1) + position
        if draws is None:
            draws = torch.rand(len(x), 16, device=x.device)
        for index, block in enumerate(self.blocks):
            rate = self.drop_path * index / 7 * self.training
            keep = (draws[:, 2 * index : 2 * index + 2] >= rate).to(z.dtype) / (1 - rate)
            z = block(z, keep.T[:, :, None, None])
        return self.local_head(attended.mean((2, 3))), self.global_head(self.norm(z)[:, 0])


def plain_loss(local_logits, global_logits, labels):
    """Equations 6 and 7."""
    local, global_ = (
        F.cross_entropy(logits, labels, label_smoothing=0.1) for logits in (local_logits, global_logits)
    )
    return 0.4 * local + 0.6 * global_
