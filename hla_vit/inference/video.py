"""The frames of a video or an animated image, one at a time."""

import math
import mimetypes
import os
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

from PIL import Image, ImageSequence

from hla_vit.data.images import MAX_PIXELS, BadImage, looks_like_image, normalise
from hla_vit.errors import first_line

_ANIMATIONS = ("GIF", "PNG", "WEBP", "AVIF")
# FFmpeg also reads playlists and scripts, which name other files and URLs. It is allowed only containers that
# hold their own frames, and no protocol by which to open anything.
_CONFINED = {
    "format_whitelist": "mov,matroska,avi,mpegts,mpeg,flv,ogg,asf,mxf,dv,yuv4mpegpipe",
    "protocol_whitelist": "none",
}
# Still pictures in MP4's container. FFmpeg would give one tile or a thumbnail of them.
_STILL_BRANDS = ("heic", "heix", "mif1", "avif", "crx ")
_USUAL_GIF_DELAY_MS, _USUAL_FPS, _MISSING_SECONDS = 100, 25, 1.0

Timed = tuple[float, Callable[[], Image.Image]]
"""A frame's time, and how to get its picture, which is skipped for most frames at a low rate."""


class Frame(NamedTuple):
    number: int
    time: float
    """In seconds from the first frame."""
    image: Image.Image


def is_video(path: str) -> bool:
    """By its content. A damaged file counts as one if its name says so."""
    if not os.path.isfile(path):
        return False
    if looks_like_image(path):
        return _is_animation(path)
    try:
        with open_container(path) as container:
            return _picture_stream(container) is not None
    except Exception:  # Decoders raise many types on damaged data.
        return (mimetypes.guess_type(path)[0] or "").startswith("video/")


def _is_animation(path: str) -> bool:
    try:
        with Image.open(path, formats=_ANIMATIONS) as image:
            return getattr(image, "is_animated", False)
    except Exception:  # Reading it as a photo then says what is wrong.
        return False


@contextmanager
def open_container(path: str | os.PathLike[str]) -> Iterator[Any]:
    import av

    # Opened here, so that FFmpeg never takes a file's name for a URL.
    with (
        open(path, "rb") as file,
        av.open(file, container_options=_CONFINED) as container,
    ):
        yield container


def _picture_stream(container: Any) -> Any:
    import av

    if container.metadata.get("major_brand") in _STILL_BRANDS:
        return None
    cover_art = av.stream.Disposition.attached_pic
    return next((stream for stream in container.streams.video if not stream.disposition & cover_art), None)


def frames(path: str, fps: float | None = None) -> Generator[Frame, None, None]:
    """Every frame, or the first of each 1/`fps` seconds. Raises BadImage where the file is damaged."""
    timed = _animation_frames(path) if _is_animation(path) else _video_frames(path)
    taken, number = -1, -1
    try:
        for number, (time, picture) in enumerate(timed):
            # Some containers round times to a millisecond.
            period = math.floor((time + 0.001) * fps) if fps else number
            if period > taken:
                taken = period
                yield Frame(number, round(time, 6), picture())
    except BadImage:
        raise
    except Exception as error:
        if number < 0:
            raise BadImage("not a readable video; convert it to MP4, MKV or AVI") from error
        reason = getattr(error, "strerror", None) or first_line(error)
        raise BadImage(f"cannot be decoded after frame {number}: {reason}") from error
    if number < 0:
        raise BadImage("a video without frames")


def _animation_frames(path: str) -> Iterator[Timed]:
    milliseconds = 0
    with Image.open(path, formats=_ANIMATIONS) as animation:
        for frame in ImageSequence.Iterator(animation):
            yield milliseconds / 1000, normalise(frame).copy
            milliseconds += frame.info.get("duration") or _USUAL_GIF_DELAY_MS


def _video_frames(path: str) -> Iterator[Timed]:
    with open_container(path) as container:
        stream = _picture_stream(container)
        if stream.codec_context.width * stream.codec_context.height > MAX_PIXELS:
            raise BadImage(f"its frames are larger than {MAX_PIXELS // 10**6} megapixels; scale it down")
        stream.codec_context.options = {"max_pixels": str(MAX_PIXELS)}  # Later frames may be of another size.
        step = 1 / float(stream.average_rate or _USUAL_FPS)
        offset, time, end = None, -step, 0.0
        for packet in container.demux():
            if packet.pts is not None and packet.time_base:
                end = max(end, float((packet.pts + (packet.duration or 0)) * packet.time_base))
            for frame in packet.decode() if packet.stream is stream else ():
                # Times start at 0, and go on rising where a file lacks them or its clock starts again.
                if frame.time is None:
                    time += step
                elif offset is None or frame.time + offset <= time:
                    time += step
                    offset = time - frame.time
                else:
                    time = frame.time + offset
                yield time, partial(_upright, frame, float(stream.sample_aspect_ratio or 1))
        if max(end, time + step) + _MISSING_SECONDS < (declared := (container.duration or 0) / 1e6):
            raise BadImage(f"cut short: it ends after {time + step:.1f} of its {declared:.1f} seconds")


def _upright(frame: Any, pixel_aspect: float) -> Image.Image:
    """As a player shows it: with square pixels, and turned as the camera was held."""
    width = round(frame.width * pixel_aspect) if 0.25 <= pixel_aspect <= 4 else frame.width
    image = Image.fromarray(frame.to_ndarray(format="rgb24", width=width))
    return image.rotate(frame.rotation, expand=True) if frame.rotation else image
