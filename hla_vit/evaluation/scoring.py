"""Runs a model over the images of a pack, and scores what it says."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from torch import Tensor

from hla_vit import hardware
from hla_vit.data.images import from_pixels, to_pixels
from hla_vit.data.index import Split
from hla_vit.data.loader import read_ahead, read_pixels
from hla_vit.data.transforms import prepare
from hla_vit.evaluation.metrics import accuracy_of, classification_scores, softmax
from hla_vit.files import replacing
from hla_vit.model.network import HlaVit
from hla_vit.model.saved import TrainedModel
from hla_vit.outputs import MARK

_INDEX_COLUMNS = ("key", "source", "label", "copy_of_train")

Distortion = Callable[[Tensor, np.ndarray], Tensor]
"""Changes a batch of network inputs, given their rows."""


def network_input(network: HlaVit, pixels: Tensor) -> Tensor:
    return prepare(pixels.to(network.mean.device, non_blocking=True), network.config.image_size)


@torch.no_grad()
def logits_of(network: HlaVit, images: Tensor, precision: str) -> Tensor:
    with hardware.autocast(images.device, precision):
        return network.predict(images)


def predict_rows(
    model: TrainedModel,
    split: Split,
    rows: np.ndarray,
    precision: str,
    batch_size: int,
    distort: Distortion | None = None,
) -> np.ndarray:
    """Logits as (stream, image, class)."""
    network, device = model.network, model.network.mean.device

    def read(batch: np.ndarray) -> Tensor:
        if split.pack.pixels == model.pixels:
            return read_pixels(split, batch, device)
        return torch.from_numpy(
            np.stack([to_pixels(from_pixels(image), model.pixels) for image in split.read(batch)])
        )

    batches = [rows[start : start + batch_size] for start in range(0, len(rows), batch_size)]
    logits = [torch.empty(len(network.streams), 0, len(model.classes), device=device)]
    for batch, pixels in zip(batches, read_ahead(read, batches, device), strict=True):
        images = network_input(network, pixels)
        logits.append(logits_of(network, distort(images, batch) if distort else images, precision))
    return torch.cat(logits, 1).cpu().numpy()


def model_labels(model: TrainedModel, split: Split) -> np.ndarray:
    """Each image's class in the model's order, matched by name; -1 where the model lacks it."""
    known = [model.classes.index(name) if name in model.classes else -1 for name in split.pack.classes]
    return np.array(known)[split.labels]


@dataclass(frozen=True)
class Scored:
    model: TrainedModel
    split: Split
    rows: np.ndarray
    logits: np.ndarray

    @cached_property
    def labels(self) -> np.ndarray:
        return model_labels(self.model, self.split)[self.rows]

    @cached_property
    def fused(self) -> np.ndarray:
        return self.model.network.fuse(torch.from_numpy(self.logits)).numpy()

    @property
    def correct(self) -> np.ndarray:
        return self.fused.argmax(1) == self.labels

    @property
    def trained(self) -> np.ndarray:
        """Which of these images the model is known to have learned from."""
        return self.model.trained_on.overlap(self.split)[self.rows]

    def only(self, kept: np.ndarray) -> "Scored":
        return Scored(self.model, self.split, self.rows[kept], self.logits[:, kept])

    def scores(self) -> dict[str, Any]:
        sets, trained = self.model.trained_on.sets, self.trained
        knowable = trained.any() or any(each.is_recognisable_in(self.split) for each in sets[-1:])
        streams = dict(zip(self.model.network.streams, self.logits, strict=True)) | {"fused": self.fused}
        return classification_scores(self.fused, self.labels, self.model.classes, self.model.metrics) | {
            "streams": {
                name: float((logits.argmax(1) == self.labels).mean()) for name, logits in streams.items()
            },
            "without_training_copies": accuracy_of(self.correct[~trained]) if knowable else None,
        }

    def write_predictions(self, path: Path) -> None:
        classes, probabilities = self.model.classes, softmax(self.fused)
        table = self.split.columns(*_INDEX_COLUMNS).take(self.rows)
        columns = {
            "trained_on": pa.array(self.trained),
            "predicted": pa.array(np.array(classes)[self.fused.argmax(1)]),
            "confidence": pa.array(probabilities.max(1)),
            "probabilities": pa.StructArray.from_arrays(list(probabilities.T), classes),
        } | {
            f"{stream}_logits": pa.StructArray.from_arrays(list(logits.T), classes)
            for stream, logits in zip(self.model.network.streams, self.logits, strict=True)
        }
        for name, column in columns.items():
            table = table.append_column(name, column)
        with replacing(path) as partial:
            pq.write_table(table.replace_schema_metadata({"generator": MARK}), partial)


def is_our_predictions(path: Path) -> bool:
    """Not if the user has added to the table, which keeps its mark, or saved it again from pandas."""
    schema = pq.read_schema(path)
    columns = [name for name in schema.names if not name.endswith("_logits")]
    predicted = ["predicted", "confidence", "probabilities"]
    if not schema.metadata:  # Version 0.1.0 wrote no mark, but these very columns.
        return columns == [*_INDEX_COLUMNS, *predicted]
    marked = schema.metadata == {b"generator": MARK.encode()}
    return marked and columns == [*_INDEX_COLUMNS, "trained_on", *predicted]
