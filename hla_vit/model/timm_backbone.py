"""Networks from timm as backbones: a convolutional one up to stride 16, or a whole vision transformer."""

from typing import Any

from torch import Tensor, nn

from hla_vit.config import ModelConfig
from hla_vit.errors import UserError
from hla_vit.model.encoder import StochasticDepth
from hla_vit.model.positions import resample
from hla_vit.model.pretrained import Weights


class TimmBackbone(nn.Module):
    stride = 16

    def __init__(self, body: Any, stage: int, keep_norm: bool = False) -> None:
        super().__init__()
        self.body, self.cut, self.keep_norm = body, [stage], keep_norm
        self.channels: int = body.feature_info[stage]["num_chs"]
        self.mean, self.std = body.pretrained_cfg["mean"], body.pretrained_cfg["std"]
        whole = set(body.state_dict())
        body.prune_intermediate_layers(self.cut, prune_norm=not keep_norm, prune_head=True)
        self.discarded = whole - set(body.state_dict())

    def forward(self, images: Tensor) -> Tensor:
        return self.body.forward_intermediates(
            images, self.cut, norm=self.keep_norm, stop_early=True, intermediates_only=True
        )[0]

    def blocks(self) -> list[nn.Module]:
        return [self]

    def check_normalisation(self, hub_id: str) -> None:
        """Weights of one architecture differ in the input that they expect, which no tensor shows."""
        import timm

        if (name := hub_id.removeprefix("timm/")) in timm.list_pretrained():
            expected: Any = timm.get_pretrained_cfg(name)
            if (expected.mean, expected.std) != (self.mean, self.std):
                raise UserError(
                    f"{hub_id} expects another normalisation than this backbone's. "
                    f"Name it in full: --model.backbone {name}."
                )

    def translate(self, weights: Weights) -> Weights:
        """timm's tensors under our names, less those of the parts that were cut off."""
        return {f"body.{key}": value for key, value in weights.items() if key not in self.discarded}


class ScaledBranch(nn.Module):
    """Stands where timm's DropPath does, which would draw from each rank's own random state."""

    keep: Tensor | None = None

    def forward(self, branch: Tensor) -> Tensor:
        return branch if self.keep is None else branch * self.keep


class TransformerBackbone(TimmBackbone):
    """Its patch tokens are the map."""

    draws = 0

    def __init__(self, body: Any, config: ModelConfig) -> None:
        super().__init__(body, len(body.blocks) - 1, keep_norm=True)
        self.stride = body.patch_embed.patch_size[0]
        self.native_positions = body.pos_embed.shape
        body.set_input_size(config.image_size)
        if config.backbone_drop_path:
            self.stochastic_depth = StochasticDepth(config.backbone_drop_path, len(body.blocks))
            self.draws = self.stochastic_depth.draws
            for block in body.blocks:
                block.drop_path1, block.drop_path2 = ScaledBranch(), ScaledBranch()

    def forward(self, images: Tensor, draws: Tensor | None = None) -> Tensor:
        if self.draws:
            for block, keep in zip(self.body.blocks, self.stochastic_depth(draws), strict=True):
                block.drop_path1.keep, block.drop_path2.keep = keep
        return super().forward(images)

    def no_weight_decay(self) -> set[str]:
        return {"body.pos_embed", "body.cls_token", "body.reg_token"}

    def blocks(self) -> list[nn.Module]:
        return list(self.body.blocks)

    def translate(self, weights: Weights) -> Weights:
        body, renamed = self.body, super().translate(weights)
        if "pos_embed" in weights and weights["pos_embed"].shape == self.native_positions:
            prefix = 0 if body.no_embed_class else body.num_prefix_tokens
            renamed["body.pos_embed"] = resample(weights["pos_embed"], body.patch_embed.grid_size[0], prefix)
        return renamed


def from_timm(config: ModelConfig) -> TimmBackbone:
    import timm

    name = config.backbone
    if not timm.is_model(name):
        raise UserError(
            f"model.backbone '{name}' is unknown. Use ir50, ir-tiny, a name from timm, or a --plugin's."
        )
    body: Any = timm.create_model(name)
    plain_vit = (
        type(body) is timm.models.VisionTransformer and type(body.patch_embed) is timm.layers.PatchEmbed
    )
    if plain_vit and body.pos_embed is not None:
        return TransformerBackbone(body, config)
    stages = getattr(body, "feature_info", [])
    cuts = [index for index, stage in enumerate(stages) if stage["reduction"] == TimmBackbone.stride]
    if len(cuts) != 1 or not hasattr(body, "prune_intermediate_layers"):
        raise UserError(
            f"timm's {name} has no single stage at stride 16. Use a convolutional backbone such as "
            "resnet50, or a plain ViT such as vit_small_patch14_dinov2."
        )
    return TimmBackbone(body, cuts[0])
