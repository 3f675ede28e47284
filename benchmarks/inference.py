"""Prediction with the paper's network beside a plain fp32 eager loop, and the commands' start-up.

python -m benchmarks.inference [PHOTO DETECTOR_FILE]
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import torch

import hla_vit
from benchmarks.common import HLA_VIT, median_seconds, run
from benchmarks.plain import PlainHlaVit
from hla_vit import hardware
from hla_vit.config import ModelConfig, PixelFormat
from hla_vit.data.faces import FER2013_FRAMING
from hla_vit.model.network import HlaVit
from hla_vit.model.saved import TrainedModel, save_model

IMAGES = 32


def main(folder, photo=None, detector=None):
    device = hardware.default_device()
    print(hardware.describe(device))
    faces = np.random.RandomState(0).randint(0, 256, (IMAGES, 112, 112, 3), np.uint8)
    plain, batch = PlainHlaVit(7).eval().to(device), torch.randn(IMAGES, 3, 112, 112, device=device)
    with torch.no_grad():
        baseline = IMAGES / median_seconds(lambda: plain(batch)[0].cpu(), 3)
    save_model(
        folder,
        TrainedModel(
            HlaVit(ModelConfig(), 7), list("abcdefg"), PixelFormat(112, False), FER2013_FRAMING._asdict(), ""
        ),
    )
    model = hla_vit.load(folder, detector=detector)
    ours = IMAGES / median_seconds(lambda: model.predict(faces, cropped=True), 3)
    print(f"batched: plain fp32 {baseline:.1f} images/s, predict {ours:.1f} images/s, {ours / baseline:.2f}x")
    print(
        f"one cropped face: {1e3 * median_seconds(lambda: model.predict(faces[0], cropped=True), 9):.0f} ms"
    )
    if photo:
        print(f"one photo, with detection: {1e3 * median_seconds(lambda: model.predict(photo), 9):.0f} ms")
    commands = {"--help": ["--help"], "train --help": ["train", "--help"]}
    for name, arguments in commands.items():
        print(
            f"hla-vit {name}: "
            f"{median_seconds(lambda arguments=arguments: run(*HLA_VIT, *arguments), 3, 0):.2f} s"
        )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch), *sys.argv[1:])
