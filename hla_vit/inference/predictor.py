"""From files, folders, PIL images and arrays to a label for each face."""

import mimetypes
import os
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image

from hla_vit import hardware, speed
from hla_vit.data import faces
from hla_vit.data.images import BadImage, normalise, open_image, to_pixels
from hla_vit.errors import UserError
from hla_vit.evaluation.scoring import logits_of, network_input
from hla_vit.inference.photos import find_photos
from hla_vit.model.saved import load_model

ImageInput = str | os.PathLike[str] | Image.Image | np.ndarray
NO_FACE = "no face found"


@dataclass(frozen=True)
class Prediction:
    """One face, or one image that gave none; then only `index`, `path` and `error` are set."""

    index: int
    """The image's position among the inputs, with folders expanded."""
    path: str | None
    box: tuple[int, int, int, int] | None = None
    """Left, top, width and height, in the upright image."""
    label: str | None = None
    probabilities: dict[str, float] | None = None
    error: str | None = None

    @property
    def is_unreadable(self) -> bool:
        return self.error not in (None, NO_FACE)


class Crop(NamedTuple):
    origin: Prediction
    pixels: np.ndarray | None
    image: Image.Image | None = None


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


def _open_file(path: str) -> Image.Image:
    if os.path.isdir(path):
        raise BadImage("a folder without images" if os.access(path, os.R_OK) else "an unreadable folder")
    try:
        return open_image(path)
    except BadImage:
        if os.path.isfile(path) and (mimetypes.guess_type(path)[0] or "").startswith("video/"):
            raise BadImage("a video: save its frames as images first") from None
        raise


def _open(image: str | Image.Image | np.ndarray) -> Image.Image:
    if isinstance(image, str):
        return _open_file(image)
    if isinstance(image, np.ndarray):
        if image.ndim == 3 and image.shape[2] == 1:
            image = image[..., 0]
        white = 1 if image.dtype.kind == "f" else 255
        shaped = image.size and (image.ndim == 2 or (image.ndim == 3 and image.shape[2] in (3, 4)))
        if not shaped or not 0 <= image.min() <= image.max() <= white:
            raise BadImage(
                "an array must be (height, width) or (height, width, RGB), in 0 to 255 or floats in 0 to 1"
            )
        image = Image.fromarray(
            image if image.dtype == np.uint8 else (image * (255 / white)).round().astype(np.uint8)
        )
    try:
        return normalise(image)
    except OSError as error:  # A PIL image decodes only now.
        raise BadImage(f"cannot be decoded: {error}") from error


class Predictor:
    def __init__(
        self,
        run: str | os.PathLike[str],
        device: str | None = None,
        precision: str = "auto",
        detector: str | os.PathLike[str] | None = None,
    ) -> None:
        if precision not in ("auto", *hardware.DTYPES):
            raise UserError(f"precision '{precision}' is unknown. Use auto, {', '.join(hardware.DTYPES)}.")
        self.run, self._detector = os.fspath(run), detector and os.fspath(detector)
        self.model = load_model(self.run)
        self.classes = self.model.classes
        self.device = torch.device(device) if device else hardware.default_device()
        self.precision = hardware.resolve_precision(precision, self.device)
        speed.adapt(self.model.network.requires_grad_(False), self.device, self.precision)

    @cached_property
    def detector(self) -> Path:
        return faces.detector_file(self._detector or None)

    @cached_property
    def framing(self) -> faces.Framing:
        """As the pack recorded it; failing that, measured now on the run's pack."""
        if framing := faces.Framing.recorded(self.model.framing) or self._measure_framing():
            return framing
        warnings.warn(
            "This model's framing is unknown and its pack is not here, so faces are framed as in FER2013. "
            "Pack with --detector to record it.",
            stacklevel=2,
        )
        return faces.FER2013_FRAMING

    def _measure_framing(self) -> faces.Framing | None:
        from hla_vit.data.index import Pack
        from hla_vit.training.run_folder import RunFolder

        try:
            pack = Pack(Path(RunFolder(Path(self.run).expanduser()).data_location()))
            if pack.fingerprint != self.model.data_fingerprint:
                return None
        except UserError:
            return None
        return faces.measure_framing(pack.split("train").sample(faces.FRAMING_SAMPLE), self.detector)

    def crops(self, images: ImageInput | Iterable[ImageInput], cropped: bool) -> Iterator[Crop]:
        for index, source in enumerate(_expand(images)):
            path = source if isinstance(source, str) else None
            try:
                image = _open(source)
            except BadImage as error:
                yield Crop(Prediction(index, path, error=str(error)), None)
                continue
            if image.mode == "L" and not self.model.pixels.grey:
                warnings.warn(  # Python shows it once.
                    "This model was trained in colour, so it is less accurate on grey images.", stacklevel=1
                )
            found: list[tuple[Any, Image.Image]] = [((0, 0, *image.size), image)]
            if not cropped:
                found = [
                    (face.box, self.framing.cut(image, face))
                    for face in faces.find_faces(image, self.detector)
                ]
            for box, cut in found:
                left, top, right, bottom = np.clip(np.round(box), 0, image.size * 2).astype(int).tolist()
                origin = Prediction(index, path, (left, top, right - left, bottom - top))
                yield Crop(origin, to_pixels(cut, self.model.pixels), cut)
            if not found:
                yield Crop(Prediction(index, path, error=NO_FACE), None)

    def stream(
        self, images: ImageInput | Iterable[ImageInput], cropped: bool = False, batch_size: int | None = None
    ) -> Iterator[Prediction]:
        """Like `predict`, holding only one batch at a time."""
        batch: list[Crop] = []
        for crop in self.crops(images, cropped):
            batch.append(crop._replace(image=None))
            if len(batch) >= (batch_size or hardware.inference_batch(self.device)):
                yield from self._classify(batch)
                batch = []
        yield from self._classify(batch)

    def predict(
        self, images: ImageInput | Iterable[ImageInput], cropped: bool = False, batch_size: int | None = None
    ) -> list[Prediction]:
        """A prediction for each face, in input order and the largest first. `cropped` skips detection."""
        return list(self.stream(images, cropped, batch_size))

    def _classify(self, batch: list[Crop]) -> Iterator[Prediction]:
        network = self.model.network
        rows: Iterator[list[float]] = iter(())
        if pixels := [crop.pixels for crop in batch if crop.pixels is not None]:
            logits = logits_of(
                network, network_input(network, torch.from_numpy(np.stack(pixels))), self.precision
            )
            rows = iter(network.fuse(logits).softmax(1).tolist())
        for crop in batch:
            if crop.pixels is None:
                yield crop.origin
            else:
                probabilities = dict(zip(self.classes, next(rows), strict=True))
                label = max(probabilities, key=probabilities.__getitem__)
                yield replace(crop.origin, label=label, probabilities=probabilities)
