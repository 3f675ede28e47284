"""Finds the convolutions for which a CPU may have a faster way."""

from torch import nn

# With fewer, rearranging the maps costs more than it saves.
_ENOUGH_CHANNELS = 64


def plain_3x3_layers(backbone: nn.Module) -> list[nn.Conv2d]:
    return [
        layer
        for layer in backbone.modules()
        if type(layer) is nn.Conv2d
        and (layer.kernel_size, layer.padding, layer.padding_mode) == ((3, 3), (1, 1), "zeros")
        and (layer.dilation, layer.groups, layer.bias) == ((1, 1), 1, None)
        and layer.stride in ((1, 1), (2, 2))
        and min(layer.in_channels, layer.out_channels) >= _ENOUGH_CHANNELS
    ]
