"""`prepare` in the operations that every ONNX runtime takes."""

import torch
from torch import Tensor, nn

from hla_vit.data.transforms import prepare


class PrepareByProducts(nn.Module):
    """Resizing is linear. As a matrix it is exact in runtimes whose own filters differ from torch's."""

    resizing: Tensor

    def __init__(self, side: int, size: int) -> None:
        super().__init__()
        self.resizes = side != size
        rows = (255 * torch.eye(side, dtype=torch.uint8))[:, :, None, None].expand(-1, -1, side, 1)
        self.register_buffer("resizing", prepare(rows, size)[:, 0, :, 0].contiguous())

    def forward(self, pixels: Tensor) -> Tensor:
        images = pixels.float().permute(0, 3, 1, 2) / 255  # TensorRT takes uint8 only into a Cast.
        if self.resizes:
            images = (images.mT @ self.resizing).mT @ self.resizing
        return torch.cat([images] * 3, 1) if images.shape[1] == 1 else images
