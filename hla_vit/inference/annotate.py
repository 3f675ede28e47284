"""Copies of photos with each face boxed and labelled."""

from collections.abc import Sequence
from itertools import count
from pathlib import Path

from PIL import ImageDraw

from hla_vit.data.images import open_image
from hla_vit.files import replacing
from hla_vit.inference.predictor import Prediction

_SMALLEST_SIDE, _COLOUR = 256, "#1f6fb4"


def annotate(predictions: Sequence[Prediction], folder: Path) -> Path:
    """For the faces of one file. No existing file is replaced: a taken name gets a number."""
    source = Path(predictions[0].path or "")
    image = open_image(source).convert("RGB")
    scale = max(1, -(-_SMALLEST_SIDE // max(image.size)))
    image = image.resize((image.width * scale, image.height * scale))
    pen, size = ImageDraw.Draw(image), max(14, max(image.size) // 60)
    for face in predictions:
        if face.box and face.label and face.probabilities:
            left, top, width, height = (scale * value for value in face.box)
            pen.rectangle((left, top, left + width, top + height), outline=_COLOUR, width=size // 7)
            text, corner = (
                f"{face.label} {face.probabilities[face.label]:.0%}",
                (left, max(0, top - 1.3 * size)),
            )
            pen.text(corner, text, "white", font_size=size, stroke_width=size // 6, stroke_fill=_COLOUR)
    names = (folder / f"{source.stem}{f'-{number}' * (number > 1)}.annotated.jpg" for number in count(1))
    with replacing(target := next(name for name in names if not name.exists())) as partial:
        image.save(partial, "JPEG", quality=92)
    return target
