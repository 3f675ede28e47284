"""Copies of photos with each face boxed and labelled."""

import hashlib
import os
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

from PIL import Image, ImageDraw

from hla_vit.data.images import open_image
from hla_vit.files import replacing
from hla_vit.inference.predictor import Prediction
from hla_vit.outputs import MARK, check_folder, check_ours

_SMALLEST_SIDE, _LARGEST_JPEG_SIDE, _COLOUR = 256, 65_500, "#1f6fb4"
_LONGEST_STEM = 200  # Bytes. With our additions, a name stays within the usual limit of 255.
_MARK = f"{MARK} annotation of ".encode()


def _mark_for(photo: str) -> bytes:
    return _MARK + hashlib.sha256(os.fsencode(os.path.abspath(photo))).hexdigest()[:16].encode()


def _mark_in(path: Path) -> bytes:
    with Image.open(path, formats=["JPEG"]) as image:
        return image.info.get("comment", b"")


def annotation_paths(photos: Iterable[str], folder: Path) -> dict[str, Path]:
    """Where each photo's copy goes: over its own earlier copy, and never over another photo's."""
    check_folder(folder)
    paths: dict[str, Path] = {}
    taken: set[str] = set()
    numbers: Counter[str] = Counter()
    for photo in photos:
        stem = os.fsdecode(os.fsencode(Path(photo).stem)[:_LONGEST_STEM])
        while photo not in paths:
            numbers[stem] += 1
            name = stem if numbers[stem] == 1 else f"{stem}-{numbers[stem]}"
            path = folder / f"{name}.annotated.jpg"
            check_ours([path], lambda existing: _mark_in(existing).startswith(_MARK))
            if name.lower() not in taken and (not path.exists() or _mark_in(path) == _mark_for(photo)):
                paths[photo] = path
                taken.add(name.lower())
    return paths


def annotate(predictions: Sequence[Prediction], path: Path) -> None:
    """For the faces of one file."""
    photo = predictions[0].path or ""
    image = open_image(photo).convert("RGB")
    longest = max(image.size)
    scale = min(max(1, _SMALLEST_SIDE / longest), _LARGEST_JPEG_SIDE / longest)
    image = image.resize((max(1, round(scale * image.width)), max(1, round(scale * image.height))))
    pen, font_size = ImageDraw.Draw(image), max(14, min(max(image.size) // 60, min(image.size) // 8))
    for face in predictions:
        if face.box and face.label and face.probabilities:
            left, top, width, height = (scale * value for value in face.box)
            pen.rectangle((left, top, left + width, top + height), outline=_COLOUR, width=font_size // 7)
            pen.text(
                (left, max(0, top - 1.3 * font_size)),
                f"{face.label} {face.probabilities[face.label]:.0%}",
                "white",
                font_size=font_size,
                stroke_width=font_size // 6,
                stroke_fill=_COLOUR,
            )
    with replacing(path) as partial:
        image.save(partial, "JPEG", quality=92, comment=_mark_for(photo))
