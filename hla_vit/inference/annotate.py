"""Copies of photos and videos with each face boxed and labelled."""

import hashlib
import os
from collections import Counter
from collections.abc import Container, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing
from fractions import Fraction
from itertools import groupby
from pathlib import Path
from typing import Any

from PIL import Image, ImageDraw

from hla_vit.data.images import open_image
from hla_vit.files import replacing
from hla_vit.inference import video
from hla_vit.inference.predictor import Prediction
from hla_vit.outputs import MARK, check_folder, check_ours

_SMALLEST_SIDE, _LARGEST_JPEG_SIDE, _COLOUR = 256, 65_500, "#1f6fb4"
_LONGEST_STEM = 200  # Bytes. With our additions, a name stays within the usual limit of 255.
_TICK = Fraction(1, 90_000)  # MPEG's unit of time.
_MARK = f"{MARK} annotation of ".encode()


def _mark_for(photo: str) -> bytes:
    return _MARK + hashlib.sha256(os.fsencode(os.path.abspath(photo))).hexdigest()[:16].encode()


def _mark_in(path: Path) -> bytes:
    if path.suffix == ".mp4":
        with video.open_container(path) as container:
            # Tools that cut or convert a video keep its comment, but drop a tag that they do not know.
            return container.metadata.get(MARK, "").encode()
    with Image.open(path, formats=["JPEG"]) as image:
        return image.info.get("comment", b"")


def annotation_paths(photos: Iterable[str], folder: Path, videos: Container[str] = ()) -> dict[str, Path]:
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
            path = folder / f"{name}.annotated.{'mp4' if photo in videos else 'jpg'}"
            check_ours([path], lambda existing: _mark_in(existing).startswith(_MARK))
            if path.name.lower() not in taken and (not path.exists() or _mark_in(path) == _mark_for(photo)):
                paths[photo] = path
                taken.add(path.name.lower())
    return paths


def _caption(face: Prediction) -> str:
    lines = []
    if face.label and face.probabilities:
        lines.append(f"{face.label} {face.probabilities[face.label]:.0%}")
    if face.valence is not None:
        lines.append(f"V {face.valence:+.2f} A {face.arousal:+.2f}")
    caption = "\n".join(lines)
    return caption if face.track is None else f"#{face.track} {caption}"


def _drawn_on(image: Image.Image, faces: Sequence[Prediction]) -> Image.Image:
    longest = max(image.size)
    scale = min(max(1, _SMALLEST_SIDE / longest), _LARGEST_JPEG_SIDE / longest)
    size = max(1, round(scale * image.width)), max(1, round(scale * image.height))
    image = image.convert("RGB").resize(size)
    pen, font_size = ImageDraw.Draw(image), max(14, min(max(size) // 60, min(size) // 8))
    for face in faces:
        if face.box:
            left, top, width, height = (scale * value for value in face.box)
            caption = _caption(face)
            pen.rectangle((left, top, left + width, top + height), outline=_COLOUR, width=font_size // 7)
            pen.text(
                (left, max(0, top - 1.4 * font_size * len(caption.splitlines()))),
                caption,
                "white",
                font_size=font_size,
                stroke_width=font_size // 6,
                stroke_fill=_COLOUR,
            )
    return image


def annotated(predictions: Iterable[Prediction], path: Path, fps: float | None) -> Iterator[Prediction]:
    """Passes on the predictions of one file, and writes its copy as they go by."""
    with ExitStack() as open_files:
        stream = frames = None
        for number, group in groupby(predictions, lambda face: face.frame):
            faces = list(group)
            source = faces[0].path or ""
            if number is not None:
                # Decoding again costs less than holding the frames of a batch.
                frames = frames or open_files.enter_context(closing(video.frames(source, fps)))
                frame = next(frames)
                image = _drawn_on(frame.image, faces)
                stream = stream or _start_video(open_files, path, source, image.size)
                _encode(stream, image, frame.time)
            elif not faces[0].is_unreadable:
                with replacing(path) as partial:
                    image = _drawn_on(open_image(source), faces)
                    image.save(partial, "JPEG", quality=92, comment=_mark_for(source))
            yield from faces
        if stream:
            stream.container.mux(stream.encode())


def _start_video(open_files: ExitStack, path: Path, source: str, size: tuple[int, int]) -> Any:
    import av

    file = open_files.enter_context(open_files.enter_context(replacing(path)).open("wb"))
    container = open_files.enter_context(av.open(file, "w", "mp4", options={"movflags": "use_metadata_tags"}))
    container.metadata[MARK] = _mark_for(source).decode()
    # Without B-frames, which make players misjudge the length of a video whose frames come unevenly.
    stream = container.add_stream("h264", options={"preset": "veryfast", "bf": "0"})
    encoder = stream.codec_context
    encoder.width, encoder.height = (side + side % 2 for side in size)  # This format needs even sides.
    encoder.pix_fmt, encoder.time_base, stream.time_base = "yuv420p", _TICK, _TICK
    return stream


def _encode(stream: Any, image: Image.Image, time: float) -> None:
    import av

    frame = av.VideoFrame.from_image(image)
    frame.pts, frame.time_base = round(time / _TICK), _TICK
    stream.container.mux(stream.encode(frame))
