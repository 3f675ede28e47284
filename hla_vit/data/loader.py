"""Batches of bytes, read ahead by one thread into pinned memory."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from hla_vit.data.batch import Batch
from hla_vit.data.index import Split
from hla_vit.data.order import SampleOrder

_READ_AHEAD = 3


def read_ahead[Key, Value](
    read: Callable[[Key], Value], keys: Iterable[Key], device: torch.device
) -> Iterator[Value]:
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


def whole_pairs(rank: int, rank_batch: int) -> range:
    """A rank's positions in the global batch, with one more if an image's partner lies outside them."""
    start = rank * rank_batch
    return range(start - start % 2, start - start % 2 + rank_batch + rank_batch % 2)


@dataclass(frozen=True)
class TrainingLoader:
    """A rank's slice of each step, still on the host."""

    split: Split
    order: SampleOrder
    draw_widths: Mapping[str, int]
    device: torch.device
    soft_labels: bool = False
    label_smoothing: float = 0.0
    rank: int = 0
    world_size: int = 1
    affect: bool = False

    def read(self, step: int) -> Batch:
        pairs = whole_pairs(self.rank, self.order.batch_size // self.world_size)
        positions = np.arange(pairs.start, pairs.stop) % self.order.batch_size
        rows = self.order.rows(step)[positions]
        classes = len(self.split.pack.classes)
        if self.soft_labels and self.split.vote_shares is not None:
            targets = self.split.vote_shares[rows]
        else:
            targets = (self.split.labels[rows, None] == np.arange(classes)).astype(np.float32)
        targets = targets * (1 - self.label_smoothing) + self.label_smoothing / classes
        named, known = {"classes": targets}, {"classes": np.ones(len(rows), np.float32)}
        if self.affect and self.split.affect is not None:
            values = self.split.affect[rows]
            named["affect"], known["affect"] = (
                np.nan_to_num(values),
                np.isfinite(values).all(1).astype(np.float32),
            )
        return Batch(
            read_pixels(self.split, rows, self.device),
            {name: self._tensor(values) for name, values in named.items()},
            {name: self._tensor(values) for name, values in known.items()},
            self._tensor(self.order.draws(step, self.draw_widths)[positions]),
        )

    def _tensor(self, array: np.ndarray) -> Tensor:
        tensor = torch.from_numpy(np.ascontiguousarray(array))
        return tensor.pin_memory() if self.device.type == "cuda" else tensor

    def batches(self, steps: Iterable[int]) -> Iterator[Batch]:
        return read_ahead(self.read, steps, self.device)
