"""Runs a model over the images of a pack, and scores what it says."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hla_vit import hardware
from hla_vit.data.images import from_pixels, to_pixels
from hla_vit.data.index import Split
from hla_vit.data.loader import read_ahead, read_pixels
from hla_vit.data.transforms import prepare
from hla_vit.evaluation.metrics import (
    accuracy_of,
    affect_scores,
    classification_scores,
    cross_entropy,
    softmax,
)
from hla_vit.model.network import HlaVit, Output
from hla_vit.model.saved import TrainedModel

Distortion = Callable[[Tensor, np.ndarray], Tensor]
"""Changes a batch of network inputs, given their rows."""


def network_input(network: HlaVit, pixels: Tensor) -> Tensor:
    return prepare(pixels.to(network.mean.device, non_blocking=True), network.config.image_size)


def stacked(outputs: Mapping[str, Output]) -> Tensor:
    """(stream, image, value): the logits, then valence and arousal if the network has them."""
    return torch.stack(
        [
            output.logits if output.affect is None else torch.cat([output.logits, output.affect], 1)
            for output in outputs.values()
        ]
    )


def embedding_of(outputs: Mapping[str, Output]) -> Tensor:
    """(image, feature): what each stream's classifier sees, one stream after another."""
    features = [output.features.flatten(1) for output in outputs.values()]
    return torch.cat(features, 1) if len(features) > 1 else features[0]


@torch.no_grad()
def outputs_of(network: HlaVit, images: Tensor, precision: str) -> dict[str, Output]:
    with hardware.autocast(images.device, precision):
        return network.outputs(images)


def batch_outputs(
    model: TrainedModel,
    split: Split,
    rows: np.ndarray,
    precision: str,
    batch_size: int,
    distort: Distortion | None = None,
) -> Iterator[dict[str, Output]]:
    network, device = model.network, model.network.mean.device

    def read(batch: np.ndarray) -> Tensor:
        if split.pack.pixels == model.pixels:
            return read_pixels(split, batch, device)
        return torch.from_numpy(
            np.stack([to_pixels(from_pixels(image), model.pixels) for image in split.read(batch)])
        )

    batches = [rows[start : start + batch_size] for start in range(0, len(rows), batch_size)]
    for batch, pixels in zip(batches, read_ahead(read, batches, device), strict=True):
        images = network_input(network, pixels)
        yield outputs_of(network, distort(images, batch) if distort else images, precision)


def predict_rows(
    model: TrainedModel, split: Split, rows: np.ndarray, precision: str, batch_size: int
) -> np.ndarray:
    """As `stacked` gives them."""
    if not len(rows):
        width = len(model.classes) + (2 if model.network.config.has_affect else 0)
        return np.empty((len(model.network.streams), 0, width), np.float32)
    batches = batch_outputs(model, split, rows, precision, batch_size)
    return torch.cat(list(map(stacked, batches)), 1).cpu().numpy()


def predicted_classes(model: TrainedModel) -> list[str]:
    """Empty for a model that learned only valence and arousal."""
    return model.classes if model.network.config.has_classes else []


def labels_among(classes: Sequence[str], split: Split) -> np.ndarray:
    """Each image's position in `classes`, matched by name; -1 where its class is not among them."""
    known = [classes.index(name) if name in classes else -1 for name in split.pack.classes]
    return np.array(known)[split.labels]


@dataclass(frozen=True)
class Scored:
    model: TrainedModel
    split: Split
    rows: np.ndarray
    values: np.ndarray
    """As `predict_rows` gives them."""
    among: list[str] | None = None
    """The classes that a prediction is chosen from, if not all the model's."""
    embeddings: np.ndarray | None = None

    @cached_property
    def classes(self) -> list[str]:
        """Empty if only valence and arousal are scored."""
        return predicted_classes(self.model) if self.among is None else self.among

    @cached_property
    def labels(self) -> np.ndarray:
        return labels_among(self.classes, self.split)[self.rows]

    @cached_property
    def logits(self) -> np.ndarray:
        return self.values.take([self.model.classes.index(name) for name in self.classes], -1)

    @cached_property
    def fused(self) -> np.ndarray:
        return self._fuse(self.logits)

    @cached_property
    def affect(self) -> np.ndarray | None:
        """The predicted valence and arousal, as (image, 2)."""
        return self._fuse(self.values[..., -2:]) if self.model.network.config.has_affect else None

    @cached_property
    def true_affect(self) -> np.ndarray | None:
        """None unless both the model and the pack have valence and arousal."""
        return None if self.affect is None or self.split.affect is None else self.split.affect[self.rows]

    def _fuse(self, values: np.ndarray) -> np.ndarray:
        return self.model.network.fuse(torch.from_numpy(values)).numpy()

    @property
    def correct(self) -> np.ndarray:
        return self.fused.argmax(1) == self.labels

    @cached_property
    def vote_losses(self) -> np.ndarray | None:
        """Each image's cross-entropy against its votes. None unless every voted class is scored."""
        shares, voted = self.split.vote_shares, self.split.pack.classes
        if shares is None or not set(voted) <= set(self.classes):
            return None
        probabilities = softmax(self.fused.astype(np.float64))
        return cross_entropy(
            probabilities[:, [self.classes.index(name) for name in voted]], shares[self.rows]
        )

    @property
    def trained(self) -> np.ndarray:
        """Which of these images the model is known to have learned from."""
        return self.model.trained_on.overlap(self.split)[self.rows]

    def only(self, kept: np.ndarray) -> "Scored":
        embeddings = None if self.embeddings is None else self.embeddings[kept]
        return replace(self, rows=self.rows[kept], values=self.values[:, kept], embeddings=embeddings)

    def scores(self) -> dict[str, Any]:
        scores = self._scores()
        if len(self.split.pack.names) > 1:
            packs = self.split.columns("pack")["pack"].to_numpy()[self.rows]
            scores["by_pack"] = {
                name: self.only(packs == name)._scores() for name in self.split.pack.names if name in packs
            }
            for own in scores["by_pack"].values():
                own.pop("confusion", None)
        return scores

    def _scores(self) -> dict[str, Any]:
        scores = self._class_scores() if self.classes else {"count": len(self.rows)}
        return scores | self._affect_scores()

    def _class_scores(self) -> dict[str, Any]:
        sets, trained = self.model.trained_on.sets, self.trained
        knowable = trained.any() or any(each.is_recognisable_in(self.split) for each in sets[-1:])
        streams = dict(zip(self.model.network.streams, self.logits, strict=True)) | {"fused": self.fused}
        scores = classification_scores(self.fused, self.labels, self.classes, self.model.metrics)
        if self.vote_losses is not None:
            scores["vote_loss"] = float(self.vote_losses.mean())
        return scores | {
            "streams": {
                name: float((logits.argmax(1) == self.labels).mean()) for name, logits in streams.items()
            },
            "without_training_copies": accuracy_of(self.correct[~trained]) if knowable else None,
        }

    def _affect_scores(self) -> dict[str, Any]:
        if self.affect is None or self.true_affect is None:
            return {}
        return {"affect": affect_scores(self.affect, self.true_affect)}

    def brief(self) -> dict[str, Any]:
        """The accuracy and the scores of valence and arousal, as far as there are any."""
        return (
            accuracy_of(self.correct) if self.classes else {"count": len(self.rows)}
        ) | self._affect_scores()
