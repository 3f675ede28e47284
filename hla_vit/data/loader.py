"""Batches of bytes, read ahead by one thread into pinned memory."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from hla_vit.data.index import Split
from hla_vit.data.order import SampleOrder

Key = TypeVar("Key")
Value = TypeVar("Value")
_READ_AHEAD = 3


class Batch(NamedTuple):
    pixels: Tensor
    targets: Tensor
    """A distribution over the classes for each image."""
    noise: Tensor

    def to(self, device: torch.device) -> "Batch":
        return Batch(*(tensor.to(device, non_blocking=True) for tensor in self))

    def chunks(self, count: int) -> list["Batch"]:
        return [Batch(*parts) for parts in zip(*(tensor.chunk(count) for tensor in self), strict=True)]


def read_ahead(read: Callable[[Key], Value], keys: Iterable[Key], device: torch.device) -> Iterator[Value]:
    # Without its device set, the thread would open a context on the first GPU to pin memory.
    set_device = (lambda: torch.cuda.set_device(device)) if device.index and device.type == "cuda" else None
    with ThreadPoolExecutor(1, initializer=set_device) as thread:
        pending: deque[Future[Value]] = deque()
        for key in keys:
            pending.append(thread.submit(read, key))
            if len(pending) > _READ_AHEAD:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


def read_pixels(split: Split, rows: np.ndarray, device: torch.device) -> Tensor:
    shape = (len(rows), *split.pack.pixels.shape)
    pixels = torch.empty(shape, dtype=torch.uint8, pin_memory=device.type == "cuda")
    split.read(rows, pixels.numpy())
    return pixels


@dataclass(frozen=True)
class TrainingLoader:
    """A rank's slice of each step."""

    split: Split
    order: SampleOrder
    noise_width: int
    device: torch.device
    soft_labels: bool = False
    label_smoothing: float = 0.0
    rank: int = 0
    world_size: int = 1

    def read(self, step: int) -> Batch:
        share = self.order.batch_size // self.world_size
        mine = slice(self.rank * share, (self.rank + 1) * share)
        rows = self.order.rows(step)[mine]
        classes = len(self.split.pack.classes)
        if self.soft_labels and self.split.vote_shares is not None:
            targets = self.split.vote_shares[rows]
        else:
            targets = (self.split.labels[rows, None] == np.arange(classes)).astype(np.float32)
        targets = targets * (1 - self.label_smoothing) + self.label_smoothing / classes
        small = [
            torch.from_numpy(np.ascontiguousarray(array))
            for array in (targets, self.order.noise(step, self.noise_width)[mine])
        ]
        if self.device.type == "cuda":
            small = [tensor.pin_memory() for tensor in small]
        return Batch(read_pixels(self.split, rows, self.device), *small)

    def batches(self, steps: Iterable[int]) -> Iterator[Batch]:
        return (batch.to(self.device) for batch in read_ahead(self.read, steps, self.device))
