"""From what a user gives (files, folders, videos, PIL images and arrays) to one picture at a time."""

import os
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image

from hla_vit.data.images import BadImage, normalise, open_image
from hla_vit.errors import UserError
from hla_vit.inference import video
from hla_vit.inference.photos import find_photos

ImageInput = str | os.PathLike[str] | Image.Image | np.ndarray


class Picture(NamedTuple):
    position: int
    """Of its source among the inputs."""
    path: str | None
    content: Image.Image | np.ndarray | BadImage | None
    """None for a photo's file, which any thread can open later."""
    frame: int | None = None
    time: float | None = None

    def open(self) -> Image.Image:
        if isinstance(self.content, BadImage):
            raise self.content
        if isinstance(self.content, np.ndarray):
            return normalise(Image.fromarray(self.content))
        if self.content is not None:
            return self.content
        assert self.path is not None
        if os.path.isdir(self.path):
            readable = os.access(self.path, os.R_OK)
            raise BadImage("a folder without images" if readable else "an unreadable folder")
        return open_image(self.path)


def pictures(images: ImageInput | Iterable[ImageInput], fps: float | None, videos: bool) -> Iterator[Picture]:
    for position, source in enumerate(_expand(images)):
        path = source if isinstance(source, str) else None
        try:
            if not isinstance(source, str):
                yield Picture(position, None, _own_copy(source))
            elif not video.is_video(source):
                yield Picture(position, path, None)
            elif videos:
                for frame in video.frames(source, fps):
                    yield Picture(position, path, frame.image, frame.number, frame.time)
            else:
                raise BadImage("a video: save the frames that you mean as images first")
        except BadImage as error:
            yield Picture(position, path, error)


def _expand(images: ImageInput | Iterable[ImageInput]) -> Iterator[str | Image.Image | np.ndarray]:
    if isinstance(images, str | os.PathLike):
        yield from find_photos([os.fspath(images)]).paths
    elif isinstance(images, Image.Image) or (isinstance(images, np.ndarray) and not _is_batch(images)):
        yield images
    elif isinstance(images, Iterable) and not isinstance(images, bytes | torch.Tensor):
        for image in images:
            yield from _expand(image)
    else:
        raise UserError(
            f"Cannot predict on a {type(images).__name__}. Give paths, PIL images or NumPy arrays."
        )


def _is_batch(array: np.ndarray) -> bool:
    return array.ndim == 4 or (array.ndim == 3 and array.shape[2] > 4 and array.shape[0] != 3)


def _own_copy(image: Image.Image | np.ndarray) -> Image.Image | np.ndarray:
    """A camera's loop may fill the same buffer again while this picture still waits for the detector."""
    if isinstance(image, np.ndarray):
        return _as_bytes(image).copy()
    try:
        return normalise(image).copy()
    except OSError as error:  # A PIL image decodes only now.
        raise BadImage(f"cannot be decoded: {error}") from error


def _as_bytes(array: np.ndarray) -> np.ndarray:
    if array.ndim == 3 and array.shape[2] == 1:
        array = array[..., 0]
    shaped = array.size and (array.ndim == 2 or (array.ndim == 3 and array.shape[2] in (3, 4)))
    if shaped and array.dtype == np.uint8:
        return array
    white = 1 if array.dtype.kind == "f" else 255
    if not shaped or not 0 <= array.min() <= array.max() <= white:
        raise BadImage(
            "an array must be (height, width) or (height, width, RGB), in 0 to 255 or floats in 0 to 1"
        )
    return (array * (255 / white)).round().astype(np.uint8)
