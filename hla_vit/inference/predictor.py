"""From photos, videos and arrays to a prediction for each face."""

import math
import os
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from hla_vit import hardware, speed
from hla_vit.data import faces
from hla_vit.data.images import BadImage, to_pixels
from hla_vit.errors import UserError
from hla_vit.evaluation.metrics import AFFECT, softmax
from hla_vit.evaluation.scoring import embedding_of, network_input, outputs_of, predicted_classes, stacked
from hla_vit.inference.pictures import ImageInput, Picture, pictures
from hla_vit.inference.tracking import Tracker
from hla_vit.model.network import HlaVit
from hla_vit.model.saved import load_model
from hla_vit.speed import traced

NO_FACE = "no face found"
_MOST_THREADS = 8  # Each holds a decoded photo, which may take hundreds of megabytes.


@dataclass(frozen=True)
class Prediction:
    """One face, or one image or frame that gave none; then `error` says why."""

    index: int
    """The position of its image or video among the inputs, with folders expanded."""
    path: str | None
    box: tuple[int, int, int, int] | None = None
    """Left, top, width and height, in the upright image."""
    label: str | None = None
    probabilities: dict[str, float] | None = None
    error: str | None = None
    valence: float | None = None
    arousal: float | None = None
    frame: int | None = None
    """Its number among all of a video's frames, from 0."""
    time: float | None = None
    """In seconds from the video's first frame."""
    track: int | None = None
    """A number that stays with a face from frame to frame of one video."""
    embedding: list[float] | None = None

    @property
    def is_unreadable(self) -> bool:
        return self.error not in (None, NO_FACE)


class Crop(NamedTuple):
    origin: Prediction
    pixels: np.ndarray | None
    image: Image.Image | None = None


def _answers(network: HlaVit, images: Tensor, precision: str) -> tuple[Tensor, Tensor]:
    """Each image's fused values, as `stacked` orders them, and its embedding."""
    outputs = outputs_of(network, images, precision)
    return network.fuse(stacked(outputs)), embedding_of(outputs)


def _in_threads(
    cut: Callable[[Picture], list[Crop]], waiting: Iterable[Picture], threads: int
) -> Iterator[list[Crop]]:
    """Keeps the order, and reads only a few pictures ahead."""
    started: deque[Future[list[Crop]]] = deque()
    with ThreadPoolExecutor(threads) as pool:
        for picture in waiting:
            started.append(pool.submit(cut, picture))
            if len(started) > 2 * threads:
                yield started.popleft().result()
        while started:
            yield started.popleft().result()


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
        self.classes = predicted_classes(self.model)
        self.device = torch.device(device) if device else hardware.default_device()
        self.precision = hardware.resolve_precision(precision, self.device)
        network = speed.adapt(self.model.network.requires_grad_(False), self.device, self.precision)
        self.has_affect = network.config.has_affect
        self.traced: traced.Traced | None = None
        if traced.suits(network, self.device, self.precision):
            self.traced = traced.Traced(network, partial(_answers, precision=self.precision))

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

    @cached_property
    def embedding_size(self) -> int:
        blank = np.zeros((1, *self.model.pixels.shape), np.uint8)
        return len(next(self._fields(blank, embeddings=True))["embedding"])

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

    def _cut(self, picture: Picture, cropped: bool) -> list[Crop]:
        origin = partial(Prediction, picture.position, picture.path, frame=picture.frame, time=picture.time)
        array, shape = picture.content, self.model.pixels.shape
        if cropped and isinstance(array, np.ndarray) and np.atleast_3d(array).shape == shape:
            return [Crop(origin((0, 0, *shape[:2])), array.reshape(shape))]  # Already as the model takes it.
        try:
            image = picture.open()
        except BadImage as error:
            return [Crop(origin(error=str(error)), None)]
        if image.mode == "L" and not self.model.pixels.grey:
            warnings.warn(  # Python shows it once.
                "This model was trained in colour, so it is less accurate on grey images.", stacklevel=1
            )
        if cropped:
            return [Crop(origin((0, 0, *image.size)), to_pixels(image, self.model.pixels), image)]
        crops = []
        for face in faces.find_faces(image, self.detector):
            left, top, right, bottom = np.clip(np.round(face.box), 0, image.size * 2).astype(int).tolist()
            box, cut = (left, top, right - left, bottom - top), self.framing.cut(image, face)
            crops.append(Crop(origin(box), to_pixels(cut, self.model.pixels), cut))
        return crops or [Crop(origin(error=NO_FACE), None)]

    def crops(
        self,
        images: ImageInput | Iterable[ImageInput],
        cropped: bool,
        fps: float | None = None,
        videos: bool = True,
        read_ahead: bool = True,
    ) -> Iterator[Crop]:
        cut, waiting = partial(self._cut, cropped=cropped), pictures(images, fps, videos)
        threads = min(torch.get_num_threads(), _MOST_THREADS) if read_ahead and not cropped else 1
        trackers: dict[int, Tracker] = {}
        for crops in _in_threads(cut, waiting, threads) if threads > 1 else map(cut, waiting):
            first = crops[0].origin
            if first.time is None:
                yield from crops
                continue
            if first.index not in trackers:
                trackers = {first.index: Tracker()}
            boxes = [crop.origin.box for crop in crops if crop.origin.box]
            tracks = iter(trackers[first.index].follow(first.time, boxes))
            for crop in crops:
                yield crop._replace(origin=replace(crop.origin, track=next(tracks, None)))

    def stream(
        self,
        images: ImageInput | Iterable[ImageInput],
        cropped: bool = False,
        batch_size: int | None = None,
        fps: float | None = None,
        embeddings: bool = False,
    ) -> Iterator[Prediction]:
        """Like `predict`, holding only one batch at a time. With `batch_size=1`, it reads nothing ahead."""
        if fps is not None and not 0 < fps < math.inf:
            raise UserError(f"fps is {fps}. Give a number above 0, or None for every frame.")
        if self.traced:
            self.traced.jobs += 1
        batch: list[Crop] = []
        batch_size = batch_size or hardware.inference_batch(self.device)
        for crop in self.crops(images, cropped, fps, read_ahead=batch_size > 1):
            batch.append(Crop(crop.origin, crop.pixels))
            if len(batch) >= batch_size:
                yield from self._classify(batch, embeddings)
                batch = []
        yield from self._classify(batch, embeddings)

    def predict(
        self,
        images: ImageInput | Iterable[ImageInput],
        cropped: bool = False,
        batch_size: int | None = None,
        fps: float | None = None,
        embeddings: bool = False,
    ) -> list[Prediction]:
        """A prediction for each face, in input order and the largest first.

        `cropped` skips detection. `fps` takes only so many frames of each second of a video. `embeddings`
        adds each face's features.
        """
        return list(self.stream(images, cropped, batch_size, fps, embeddings))

    def _classify(self, batch: list[Crop], embeddings: bool) -> Iterator[Prediction]:
        pixels = [crop.pixels for crop in batch if crop.pixels is not None]
        answers = self._fields(np.stack(pixels), embeddings) if pixels else iter(())
        for crop in batch:
            yield crop.origin if crop.pixels is None else replace(crop.origin, **next(answers))

    def _fields(self, pixels: np.ndarray, embeddings: bool) -> Iterator[dict[str, Any]]:
        """The fields of each face's prediction."""
        if self.traced:
            values, features = self.traced(pixels)
        else:
            network = self.model.network
            images = network_input(network, torch.from_numpy(pixels))
            values, features = (each.cpu().numpy() for each in _answers(network, images, self.precision))
        probabilities = softmax(values[:, : len(self.model.classes)])
        for face, shares in enumerate(probabilities):
            fields: dict[str, Any] = {"embedding": features[face].tolist()} if embeddings else {}
            if self.classes:
                fields["label"] = self.classes[shares.argmax()]
                fields["probabilities"] = dict(zip(self.classes, shares.tolist(), strict=True))
            if self.has_affect:
                fields |= zip(AFFECT, values[face, -2:].tolist(), strict=True)
            yield fields
