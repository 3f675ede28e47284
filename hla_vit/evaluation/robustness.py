"""Seeded tests of robustness for any dataset: parts of the face covered, and rotations."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hla_vit.data.faces import FER2013_FRAMING, Framing
from hla_vit.data.index import Split
from hla_vit.data.transforms import cover, warp
from hla_vit.evaluation.scoring import Distortion


def distortions(split: Split, seed: int) -> dict[str, Distortion]:
    """Each image's draws depend on its row alone, so batches and subsets don't change them."""
    draws = torch.from_numpy(np.random.RandomState(seed).rand(len(split), 2)).float()
    framing = Framing.recorded(split.pack.manifest["framing"]) or FER2013_FRAMING
    eyes_to_mouth = 0.37 * framing.face_height
    band = 0.6 * eyes_to_mouth

    def covering(rectangle: Any) -> Distortion:
        def distort(images: Tensor, rows: np.ndarray) -> Tensor:
            first, second = draws[rows].to(images.device).unbind(1)
            return cover(images, *(edge + torch.zeros_like(first) for edge in rectangle(first, second)))

        return distort

    def rotating(degrees: float) -> Distortion:
        def distort(images: Tensor, rows: np.ndarray) -> Tensor:
            sign = 1 - 2 * draws[rows, 0].to(images.device).round()
            return warp(
                images, images.shape[-1], sign * math.radians(degrees), sign.abs(), 0 * sign, 0 * sign
            )

        return distort

    eyes, mouth = (framing.centre_y + sign * eyes_to_mouth / 2 - band / 2 for sign in (-1, 1))
    return {
        "eyes covered": covering(lambda *_: (0, eyes, 1, band)),
        "mouth covered": covering(lambda *_: (0, mouth, 1, band)),
        "one side covered": covering(lambda side, _: (side.round() / 2, 0, 0.5, 1)),
        "random patch covered": covering(lambda x, y: (0.6 * x, 0.6 * y, 0.4, 0.4)),
        "rotated 15°": rotating(15),
        "rotated 30°": rotating(30),
    }
