"""The one way from an image, as cameras and the web deliver it, to the pixels that a network sees."""

import io
import os
import stat
import warnings
from pathlib import Path
from typing import BinaryIO

import numpy as np
from PIL import Image, ImageOps, ImageSequence

from hla_vit.config import PixelFormat
from hla_vit.errors import UserError, first_line

MAX_PIXELS = 80_000_000
IMAGE_SUFFIXES = tuple(".jpg .jpeg .jfif .png .bmp .tif .tiff .webp .gif .ppm .pgm .avif .heic".split())
# Named, because Pillow hands some other formats to outside programs.
_DECODERS = ("JPEG", "PNG", "BMP", "TIFF", "WEBP", "GIF", "PPM", "AVIF")
_ORIENTATION, _SUBFILE_TYPE = 0x0112, 0x00FE  # TIFF tags. An odd subfile type marks a preview.
_TOO_LARGE = f"larger than {MAX_PIXELS // 10**6} megapixels; scale it down"

Box = tuple[float, float, float, float]
"""Left, top, right and bottom, in pixels."""

warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # MAX_PIXELS is stricter.


class BadImage(UserError):
    """One image cannot be used; the rest can go on."""


def open_image(file: str | Path | bytes) -> Image.Image:
    """Decoded, upright, and 8-bit grey or RGB. The content decides the format, not the extension."""
    try:
        with _open(file) as stream:
            if not stream.read(1):
                raise BadImage("empty file")
            image = Image.open(stream, formats=_DECODERS)
            if _has_several_frames(image):
                raise BadImage("it has several frames; save the one that you mean as a still image")
            return normalise(image)
    except BadImage:
        raise
    except FileNotFoundError:
        raise BadImage("missing file") from None
    except Image.DecompressionBombError:
        raise BadImage(_TOO_LARGE) from None
    except Image.UnidentifiedImageError:
        raise BadImage(f"not a readable image ({', '.join(_DECODERS)})") from None
    except Exception as error:  # Decoders raise many types on damaged data.
        if isinstance(error, MemoryError) or "out of memory" in str(error):
            name = "an image" if isinstance(file, bytes) else file
            raise UserError(
                f"Ran out of memory while decoding {name}. Free some memory, or use fewer workers."
            ) from error
        raise BadImage(f"cannot be decoded: {first_line(error)}") from error


def looks_like_image(path: str) -> bool:
    """Whether a file starts as an image does, for one whose name does not say."""
    try:
        with _open(path) as stream:
            Image.open(stream, formats=_DECODERS)
    except (BadImage, OSError, ValueError):
        return False
    except Image.DecompressionBombError:
        pass
    return True


def _open(file: str | Path | bytes) -> BinaryIO:
    if isinstance(file, bytes):
        return io.BytesIO(file)
    if not stat.S_ISREG(os.stat(file).st_mode):  # Opening a pipe would wait for a writer.
        raise BadImage("not a regular file")
    return open(file, "rb")


def _has_several_frames(image: Image.Image) -> bool:
    """A camera's preview, in a JPEG or a TIFF, is not a second frame."""
    if image.format == "MPO" or not getattr(image, "is_animated", False):
        return False
    if image.format != "TIFF":
        return True
    pages = [
        page.tell() for page in ImageSequence.Iterator(image) if not page.getexif().get(_SUBFILE_TYPE, 0) & 1
    ]
    image.seek(pages[0] if pages else 0)
    return len(pages) > 1


def normalise(image: Image.Image) -> Image.Image:
    if image.width * image.height > MAX_PIXELS:
        raise BadImage(_TOO_LARGE)
    image.load()
    if image.getexif().get(_ORIENTATION, 1) != 1:
        image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I") or image.mode == "F":
        values = np.asarray(image, dtype=np.float32)
        # Pillow's own conversion clips instead of scaling. A float image spans either 1 or 255.
        white = 65535 if image.mode != "F" else 1 if values.max() <= 1 else 255
        return Image.fromarray((values * (255 / white)).round().clip(0, 255).astype(np.uint8))
    mode = "L" if image.mode in ("1", "L", "LA") else "RGB"
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == mode else image.convert(mode)


def crop(image: Image.Image, box: Box) -> Image.Image:
    """A box may reach past the edge, which reads as black, so that the face stays in place."""
    left, top, right, bottom = (round(edge) for edge in box)
    overlaps = min(right, image.width) > max(left, 0) and min(bottom, image.height) > max(top, 0)
    if not overlaps or max(right - left, bottom - top) > 3 * max(image.size):
        raise BadImage(f"its face box {box} does not fit its {image.width}x{image.height} pixels")
    return image.crop((left, top, right, bottom))


def to_pixels(image: Image.Image, pixels: PixelFormat) -> np.ndarray:
    """Bytes as (row, column, channel)."""
    return np.frombuffer(fitted(image, pixels).tobytes(), np.uint8).reshape(pixels.shape)


def fitted(image: Image.Image, pixels: PixelFormat) -> Image.Image:
    """In the given size and mode. The whole image is kept: another shape is squeezed square."""
    if pixels.grey:
        image = image.convert("L")
    if image.size != (pixels.size, pixels.size):
        factor, rest = divmod(image.width, pixels.size)
        if image.width == image.height and not rest:
            image = image.reduce(factor)  # An area average, several times faster than a filter.
        else:
            image = image.resize((pixels.size, pixels.size), Image.Resampling.BILINEAR)
    if not pixels.grey and image.mode != "RGB":
        image = image.convert("RGB")
    return image


def from_pixels(pixels: np.ndarray) -> Image.Image:
    return Image.fromarray(pixels[..., 0] if pixels.shape[-1] == 1 else pixels)
