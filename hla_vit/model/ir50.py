"""The first three stages of the ArcFace IR50, in each of its published layouts."""

from typing import NamedTuple

from torch import Tensor, nn


class Layout(NamedTuple):
    middle_norm: bool
    projected_first_shortcut: bool


LAYOUTS = {
    "insightface": Layout(middle_norm=True, projected_first_shortcut=True),
    "adaface": Layout(middle_norm=True, projected_first_shortcut=False),
    "evolve": Layout(middle_norm=False, projected_first_shortcut=False),
}
# (channels, units) of each stage.
STAGES = {"ir50": ((64, 3), (128, 4), (256, 14)), "ir-tiny": ((16, 1), (32, 1), (64, 1))}


class Unit(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int, layout: Layout) -> None:
        super().__init__()
        self.bn1 = nn.BatchNorm2d(inputs)
        self.conv1 = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)
        self.bn2 = nn.BatchNorm2d(outputs) if layout.middle_norm else nn.Identity()
        self.prelu = nn.PReLU(outputs)
        self.conv2 = nn.Conv2d(outputs, outputs, 3, stride, padding=1, bias=False)
        self.bn3 = nn.BatchNorm2d(outputs)
        self.stride = stride
        self.downsample: nn.Module | None = None
        if inputs != outputs or (stride > 1 and layout.projected_first_shortcut):
            projection = nn.Conv2d(inputs, outputs, 1, stride, bias=False)
            self.downsample = nn.Sequential(projection, nn.BatchNorm2d(outputs))

    def forward(self, features: Tensor) -> Tensor:
        residual = self.bn3(self.conv2(self.prelu(self.bn2(self.conv1(self.bn1(features))))))
        if self.downsample is not None:
            return residual + self.downsample(features)
        return residual + (features[:, :, :: self.stride, :: self.stride] if self.stride > 1 else features)


class IrBackbone(nn.Module):
    mean = std = (0.5, 0.5, 0.5)
    stride = 8

    def __init__(self, name: str, layout: str) -> None:
        super().__init__()
        self.stages = STAGES[name]
        self.channels = self.stages[0][0]
        self.stem = nn.Sequential(
            nn.Conv2d(3, self.channels, 3, padding=1, bias=False),
            nn.BatchNorm2d(self.channels),
            nn.PReLU(self.channels),
        )
        self.units = nn.Sequential()
        for channels, count in self.stages:
            for position in range(count):
                self.units.append(Unit(self.channels, channels, 1 if position else 2, LAYOUTS[layout]))
                self.channels = channels

    def forward(self, images: Tensor) -> Tensor:
        return self.units(self.stem(images))

    def blocks(self) -> list[nn.Module]:
        return [self.stem, *self.units]
