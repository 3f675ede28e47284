"""Synthetic cartoon faces for the demo, with the expression in the mouth, brows and eyes."""

import math
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw

from hla_vit.data.index import MANIFEST_FILE
from hla_vit.files import taking_turns
from hla_vit.packing.pack import pack
from hla_vit.packing.readers.base import PackOptions

SIZE = 48
IMAGES_PER_CLASS = {"train": 600, "val": 60, "test": 100}
_CANVAS = 2 * SIZE


class Features(NamedTuple):
    smile: float
    mouth_open: float
    mouth_width: float
    brow_slant: float
    """Positive lowers the inner ends."""
    brow_lift: float
    eye_open: float
    sneer: float = 0

    @property
    def affect(self) -> tuple[float, float]:
        """An invented valence and arousal: the one follows the mouth, the other the eyes and brows."""
        valence = (self.smile - abs(self.sneer) / 2 - abs(self.brow_slant) / 3) / 8
        arousal = (self.eye_open + self.mouth_open / 2 + self.brow_slant / 2 - 5) / 6
        return math.tanh(valence), math.tanh(arousal)


_FEATURES = {
    "neutral": Features(0, 0, 13, 0, 0, 4),
    "happiness": Features(8, 3, 17, 0, 1, 3.5),
    "sadness": Features(-7, 0, 13, -4, 0, 3),
    "surprise": Features(0, 9, 8, 0, 6, 7),
    "fear": Features(-3, 5, 16, -4, 4, 6.5),
    "disgust": Features(-3, 2, 13, 1, -2, 1.5, 5),
    "anger": Features(-2, 0, 11, 6, -2, 4),
}


def random_features(expression: str, random: np.random.RandomState) -> Features:
    return Features(
        *(value * random.uniform(0.8, 1.2) + random.normal(0, 0.4) for value in _FEATURES[expression])
    )


def draw_face(face: Features, random: np.random.RandomState) -> Image.Image:
    def colour(low: int, high: int) -> tuple[int, ...]:
        return tuple(random.randint(low, high, 3).tolist())

    background, ink = colour(0, 256), colour(0, 70)
    image = Image.new("RGB", (_CANVAS, _CANVAS), background)
    pen = ImageDraw.Draw(image)
    pen.ellipse((10, 4, 86, 92), colour(140, 256))
    middle = 48 + random.uniform(-6, 6)  # A turned head moves its features sideways.
    for side in (-1, 1):
        eye, lid, brow = middle + 15 * side, max(1.0, face.eye_open), 28 - face.brow_lift
        pen.ellipse((eye - 7, 41 - lid, eye + 7, 41 + lid), "white", ink)
        pen.ellipse((eye - 3, 41 - min(3, lid), eye + 3, 41 + min(3, lid)), ink)
        pen.line((eye - 8 * side, brow + face.brow_slant, eye + 8 * side, brow - face.brow_slant), ink, 3)
    across = np.linspace(-1, 1, 13)
    lips = 68 + face.smile * (0.5 - across**2) + face.sneer * across
    gap = 1 + abs(face.mouth_open) * np.sqrt(1 - across**2)
    xs = middle + face.mouth_width * across
    pen.polygon([*zip(xs, lips - gap, strict=True), *zip(xs[::-1], (lips + gap)[::-1], strict=True)], ink)
    if random.rand() < 0.3:
        left, top = random.uniform(0, 76, 2)
        pen.rectangle(
            (left, top, left + random.uniform(10, 24), top + random.uniform(10, 24)), colour(0, 256)
        )
    shift = tuple(random.randint(-5, 6, 2).tolist())
    posed = image.rotate(
        random.uniform(-20, 20), Image.Resampling.BILINEAR, translate=shift, fillcolor=background
    )
    return posed.reduce(_CANVAS // SIZE)


def draw_dataset(folder: Path, images_per_class: dict[str, int]) -> str:
    """Writes class folders, and returns a table of each image's class, valence and arousal."""
    random, rows = np.random.RandomState(0), ["path,label,valence,arousal"]
    for split, count in images_per_class.items():
        for expression in _FEATURES:
            (folder / split / expression).mkdir(parents=True)
            for index in range(count):
                face, name = random_features(expression, random), f"{split}/{expression}/drawn{index:05d}.ppm"
                draw_face(face, random).save(folder / name)
                rows.append(",".join([name, expression, *(f"{value:.3f}" for value in face.affect)]))
    return "\n".join(rows)


def demo_pack(out: Path) -> Path:
    """Draws and packs the faces, unless another rank or an earlier run has."""
    out.parent.mkdir(parents=True, exist_ok=True)
    with taking_turns(out.with_name(f".{out.name}.drawing")):
        if not (out / MANIFEST_FILE).exists():
            with tempfile.TemporaryDirectory() as folder:
                Path(folder, "labels.csv").write_text(draw_dataset(Path(folder), IMAGES_PER_CLASS))
                pack(folder, out, PackOptions(workers=1))
    return out
