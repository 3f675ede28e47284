"""An ImageNet network from timm, cut where its map has stride 16."""

from typing import Any

from torch import Tensor, nn

from hla_vit.errors import UserError


class TimmBackbone(nn.Module):
    stride = 16

    def __init__(self, name: str) -> None:
        import timm

        super().__init__()
        if not timm.is_model(name):
            raise UserError(f"model.backbone '{name}' is unknown. Use ir50, ir-tiny or a name from timm.")
        body: Any = timm.create_model(name)
        self.body: Any = body
        stages = getattr(self.body, "feature_info", [])
        cuts = [index for index, stage in enumerate(stages) if stage["reduction"] == self.stride]
        if len(cuts) != 1 or not hasattr(self.body, "prune_intermediate_layers"):
            raise UserError(
                f"timm's {name} has no single stage at stride 16. Use a convolutional backbone, "
                "such as resnet18 or resnet50."
            )
        self.cut = cuts
        self.channels: int = stages[cuts[0]]["num_chs"]
        self.mean, self.std = body.pretrained_cfg["mean"], body.pretrained_cfg["std"]
        whole = set(self.body.state_dict())
        body.prune_intermediate_layers(self.cut, prune_norm=True, prune_head=True)
        self.discarded = whole - set(self.body.state_dict())

    def forward(self, images: Tensor) -> Tensor:
        return self.body.forward_intermediates(images, self.cut, stop_early=True, intermediates_only=True)[0]

    def blocks(self) -> list[nn.Module]:
        return [self]
