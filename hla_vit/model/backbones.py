"""Our backbones. One takes normalised images, and gives a map of `channels` at 1/`stride` of their size."""

from torch import nn

from hla_vit.config import ModelConfig
from hla_vit.model.ir50 import IrBackbone
from hla_vit.model.timm_backbone import from_timm
from hla_vit.registry import register


@register("backbone", "ir50")
@register("backbone", "ir-tiny")
def ir(config: ModelConfig, layout: str) -> nn.Module:
    return IrBackbone(config.backbone, layout)


register("backbone", "timm")(from_timm)
