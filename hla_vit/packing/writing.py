"""Writes all of a source's shards, in parallel and with the same bytes for any number of workers."""

import multiprocessing
import os
import signal
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager
from typing import Any

import numpy as np
import pyarrow as pa

from hla_vit.cores import usable_cores
from hla_vit.errors import UserError
from hla_vit.packing.copies import LOOKS, MIN_COSINE, find_copies, first_equal, linked
from hla_vit.packing.holdout import Holdout
from hla_vit.packing.labels import SPLITS
from hla_vit.packing.readers.base import PackOptions, Sample
from hla_vit.packing.shards import DECODED, SAMPLES_PER_SHARD, ShardWriter, Written
from hla_vit.packing.source import check_skipped
from hla_vit.text import folded

_FEW_GROUPS = 5
OnProgress = Callable[[int, int], None]
_Task = tuple[str, list[int]]
"""A shard's name, and the positions of its samples."""


class Job:
    """The shards written so far, and the images skipped."""

    def __init__(self, samples: Sequence[Sample], options: PackOptions, on_progress: OnProgress) -> None:
        self.samples, self.options, self.on_progress = samples, options, on_progress
        self.records: dict[str, dict[str, Any]] = {}
        self.skipped: dict[int, str] = {}
        self._rows: dict[str, pa.Table] = {}
        self._shards_per_split: Counter[str] = Counter()
        self._skip({position: sample.problem for position, sample in enumerate(samples) if sample.problem})

    def run(self, writer: ShardWriter, holdout: Holdout) -> pa.Table:
        """Returns the index.

        Copies show only once every image is decoded. So the first pass withholds the images that are likely
        to be held out, and the second stores them where they belong.
        """
        splits = np.array([SPLITS.index(sample.split or "train") for sample in self.samples])
        usable = np.array([not sample.problem for sample in self.samples])
        decoded, looks = np.zeros(len(splits), DECODED), np.zeros(len(splits), LOOKS)
        with _workers(self.options.workers, len(self.samples)) as parallel_map:
            first_pass = self._new_shards(splits, usable)
            for shard in self._write(parallel_map, writer, first_pass, holdout):
                decoded[shard.decoded["position"]] = shard.decoded
                looks[shard.decoded["position"]] = np.frombuffer(shard.looks, LOOKS)
            usable[list(self.skipped)] = False
            final, pool = splits.copy(), np.flatnonzero(usable & (splits == 0))
            if holdout.splits and len(pool):
                copies, units = self._units(pool, decoded, looks)
                class_numbers = {name: label for label, name in enumerate(writer.classes)}
                labels = np.array([class_numbers[self.samples[position].label] for position in pool.tolist()])
                sides = holdout.carve(labels, decoded["draw"][pool], units)
                final[pool] = np.array([0, *map(SPLITS.index, holdout.splits)])[sides]
            else:
                copies = find_copies(decoded["picture"], looks)
            moved = decoded["stored"] & (final != splits)
            stays = decoded["stored"] & ~moved
            stale = [(name, [p for p in held if stays[p]]) for name, held in first_pass if moved[held].any()]
            for shard in self._write(parallel_map, writer, stale + self._new_shards(final, usable & ~stays)):
                usable[list(shard.skipped)] = False
        index = pa.concat_tables(self._rows.values()).sort_by("key").combine_chunks()
        index = index.append_column(
            "family", pa.array(self._families(np.flatnonzero(usable), copies), pa.int64())
        )
        in_train, copies = final[usable] == 0, copies[usable]
        return index.append_column("copy_of_train", pa.array(~in_train & np.isin(copies, copies[in_train])))

    def _families(self, positions: np.ndarray, copies: np.ndarray) -> np.ndarray:
        """A number that the images of a group and their copies share. Folds keep each family whole."""
        families = first_equal(copies[positions])
        groups = [folded(self.samples[position].group or "") for position in positions.tolist()]
        if not any(groups):
            return families
        rows = np.arange(len(positions))
        same_group = np.where(list(map(bool, groups)), first_equal(np.array(groups)), rows)
        joined = linked(len(rows), np.tile(rows, 2), np.concatenate([same_group, families]))
        # Where people look alike enough to join most of them, the groups alone decide.
        return joined if 2 * len(set(joined.tolist())) > len(set(same_group.tolist())) else same_group

    def _units(
        self, pool: np.ndarray, decoded: np.ndarray, looks: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """The copies among all samples, and what must stay together among those of `pool`.

        In one studio, different people can look like near copies. If that joins most groups, the bar rises.
        """
        same_draw = first_equal(decoded["draw"][pool])  # The images of a group share their draw.
        groups = [row for row in np.unique(same_draw).tolist() if self.samples[pool[row]].group]
        for min_cosine in (MIN_COSINE, 0.9, 0.97):
            copies = find_copies(decoded["picture"], looks, min_cosine)
            others = np.concatenate([same_draw, first_equal(copies[pool])])
            units = linked(len(pool), np.tile(np.arange(len(pool)), 2), others)
            if not groups or np.bincount(units[groups]).max() <= max(_FEW_GROUPS, len(groups) / 2):
                break
        return copies, units

    def _skip(self, reasons: dict[int, str]) -> None:
        self.skipped |= reasons
        check_skipped(self.samples, self.skipped, self.options.max_skipped)

    def _new_shards(self, splits: np.ndarray, chosen: np.ndarray) -> list[_Task]:
        tasks = []
        for number, split in enumerate(SPLITS):
            positions = np.flatnonzero(chosen & (splits == number)).tolist()
            for start in range(0, len(positions), SAMPLES_PER_SHARD):
                name = f"{split}-{self._shards_per_split[split]:05d}.tar"
                self._shards_per_split[split] += 1
                tasks.append((name, positions[start : start + SAMPLES_PER_SHARD]))
        return tasks

    def _write(
        self,
        parallel_map: Callable[..., Iterable[Any]],
        writer: ShardWriter,
        tasks: list[_Task],
        holdout: Holdout | None = None,
    ) -> Iterator[Written]:
        names = [name for name, _ in tasks]
        samples = [[(position, self.samples[position]) for position in positions] for _, positions in tasks]
        holdouts = [holdout if name.startswith("train") else None for name in names]
        for name, shard in zip(names, parallel_map(writer.write, names, samples, holdouts), strict=True):
            self._skip(shard.skipped)
            self._rows[name], self.records[name] = shard.rows, shard.record
            self.on_progress(sum(map(len, self._rows.values())) + len(self.skipped), len(self.samples))
            yield shard


@contextmanager
def _workers(asked: int | None, images: int) -> Iterator[Callable[..., Iterable[Any]]]:
    """An ordered `map`, over processes where there is enough work for them."""
    count = asked or min(usable_cores(), 32, images // (4 * SAMPLES_PER_SHARD))
    if count < 2:
        yield map
        return
    pool = ProcessPoolExecutor(count, multiprocessing.get_context("spawn"), _follow_parent)
    try:
        yield pool.map
    except BrokenProcessPool:
        raise UserError("A packing worker was killed, probably for memory. Try fewer --workers.") from None
    finally:
        pool.shutdown(cancel_futures=True)


def _follow_parent() -> None:
    """A worker leaves Ctrl-C to its parent, and ends with it."""

    def exit_with_parent() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=exit_with_parent, daemon=True).start()
