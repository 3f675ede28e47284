"""Packs a source into shards: in parallel, the same bytes for any number of workers, all or nothing."""

import dataclasses
import multiprocessing
import os
import signal
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from hla_vit import hub
from hla_vit.config import PixelFormat
from hla_vit.cores import usable_cores
from hla_vit.data import faces
from hla_vit.data.images import BadImage
from hla_vit.data.index import FORMAT, INDEX_FILE, MANIFEST_FILE, Pack, sealed
from hla_vit.errors import UserError, some
from hla_vit.files import sha256_of, write_json
from hla_vit.packing import summary
from hla_vit.packing.holdout import Holdout
from hla_vit.packing.labels import SPLITS, in_class_order
from hla_vit.packing.readers import read_source
from hla_vit.packing.readers.base import PackOptions, Sample, Source
from hla_vit.packing.shards import SAMPLES_PER_SHARD, Numbered, ShardWriter, Written
from hla_vit.packing.staging import staged

MAX_CLASSES = 1000
OnProgress = Callable[[int, int], None]


def pack(
    location: str, out: Path, options: PackOptions, on_progress: OnProgress = lambda done, total: None
) -> Pack:
    _check(options)
    with staged(out, options.overwrite) as (folder, scratch):
        write_pack(read_source(location, options, scratch), folder, options, on_progress)
    return Pack(out)


def _check(options: PackOptions) -> None:
    for flag, holds, wanted in (
        ("size", 16 <= options.size <= 512, "from 16 to 512"),
        ("val-fraction", 0 < options.val_fraction < 0.5, "above 0 and below 0.5"),
        ("max-skipped", 0 <= options.max_skipped <= 100, "a percentage"),
        ("workers", options.workers is None or options.workers > 0, "at least 1"),
        ("seed", 0 <= options.seed < 2**32, "from 0 to 4294967295"),
    ):
        if not holds:
            raise UserError(f"--{flag} must be {wanted}.")


def write_pack(source: Source, folder: Path, options: PackOptions, on_progress: OnProgress) -> None:
    classes = in_class_order(sample.label for sample in source.samples if sample.label)
    splits = _by_split(source)
    detector = _detector(options)
    job = _Job(source, options, on_progress)
    job.skip({position: sample.problem for position, sample in enumerate(source.samples) if sample.problem})
    _check_classes(classes, Counter(sample.label for _, sample in splits["train"]))
    balanced = source.dataset == "affectnet"
    lacking = [] if splits["val"] else ["val"] if splits["test"] else ["val", "test"]
    holdout = Holdout(splits["train"], lacking, options.val_fraction, balanced, options.seed)
    writer = ShardWriter(
        folder, classes, _pixel_format(source.samples, options.size), detector if options.detect else None
    )
    with _workers(options.workers, len(source.samples)) as parallel_map:
        candidates = [source.samples[position] for position in holdout.candidates]
        withhold = frozenset(set(parallel_map(writer.picture, candidates, chunksize=128)) - {None})
        withheld = job.write(parallel_map, writer, {"train": splits.pop("train")}, withhold)
        job.write(parallel_map, writer, splits | holdout.settle(withheld))

    index = pa.concat_tables(shard.rows for shard in job.shards).sort_by("key").combine_chunks()
    in_train = pc.equal(index["split"], "train")
    pictures, training = index["picture"].to_numpy(), in_train.to_numpy()
    index = index.append_column("copy_of_train", pa.array(~training & np.isin(pictures, pictures[training])))
    counts = {split: dict.fromkeys(classes, 0) for split in SPLITS}
    for group in index.group_by(["split", "label"]).aggregate([("key", "count")]).to_pylist():
        counts[group["split"]][group["label"]] = group["key_count"]
    _check_classes(classes, counts["train"])
    if not any(counts["val"].values()):
        raise UserError("Too few distinct images to hold any out for val. Add more images to each class.")
    pq.write_table(index, folder / INDEX_FILE, compression="zstd")
    summary.write_skipped(
        folder, [(source.samples[position], why) for position, why in sorted(job.skipped.items())]
    )
    copies = Counter(index.filter(index["copy_of_train"])["split"].to_pylist())
    manifest: dict[str, Any] = {
        "format": FORMAT,
        "dataset": source.dataset,
        "classes": classes,
        "counts": counts,
        "label_rule": source.label_rule,
        "vote_columns": source.vote_columns,
        "balance": balanced,
        "pixels": dataclasses.asdict(writer.pixels),
        "framing": {
            "origin": "detector"
            if options.detect
            else "boxes"
            if any(sample.box for sample in source.samples)
            else "cropped"
        },
        "carved": {"splits": lacking, "seed": options.seed} if lacking else None,
        "skipped": len(job.skipped),
        "copies_of_train": {split: copies[split] for split in SPLITS[1:]},
        "notes": source.notes,
        "index_sha256": sha256_of(folder / INDEX_FILE),
        "shards": sorted(
            (shard.record for shard in job.shards if shard.rows), key=lambda record: record["name"]
        ),
    }
    write_json(folder / MANIFEST_FILE, sealed(manifest))
    packed = Pack(folder)
    if framing := _framing(packed, detector):
        write_json(
            folder / MANIFEST_FILE, sealed(manifest | {"framing": manifest["framing"] | framing._asdict()})
        )
    summary.write_contact_sheet(packed)


def _detector(options: PackOptions) -> Path | None:
    """Only --detect may download it; to measure a framing, a copy that is already here will do."""
    wanted = options.detect or options.detector or hub.cached(faces.REPOSITORY, faces.FILE)
    return faces.detector_file(options.detector) if wanted else None


def _framing(packed: Pack, detector: Path | None) -> faces.Framing | None:
    if packed.manifest["framing"]["origin"] == "detector":
        return faces.DETECTED_FRAMING
    if packed.manifest["dataset"] in ("ferplus", "fer2013"):
        return faces.FER2013_FRAMING
    return (
        faces.measure_framing(packed.split("train").sample(faces.FRAMING_SAMPLE), detector)
        if detector
        else None
    )


class _Job:
    """The shards written so far, and the images skipped."""

    def __init__(self, source: Source, options: PackOptions, on_progress: OnProgress) -> None:
        self.samples, self.max_skipped, self.on_progress = source.samples, options.max_skipped, on_progress
        self.shards: list[Written] = []
        self.skipped: dict[int, str] = {}
        self.shards_per_split: Counter[str] = Counter()
        self.stored = 0

    def skip(self, reasons: dict[int, str]) -> None:
        self.skipped |= reasons
        if 100 * len(self.skipped) > self.max_skipped * len(self.samples):
            examples = (f"{self.samples[position].source}: {why}" for position, why in self.skipped.items())
            raise UserError(
                f"At least {len(self.skipped):,} of {len(self.samples):,} images cannot be used, more than "
                f"{self.max_skipped:g}% ({some(examples)}). Check that the download is whole and the paths "
                "are right, or allow it with --max-skipped PERCENT."
            )

    def write(
        self,
        parallel_map: Callable[..., Iterable[Any]],
        writer: ShardWriter,
        splits: dict[str, list[Numbered]],
        withhold: frozenset[int] = frozenset(),
    ) -> dict[int, int]:
        """Writes the samples whose pictures are not in `withhold`; returns the pictures of the others."""
        tasks = []
        for split, samples in splits.items():
            for start in range(0, len(samples), SAMPLES_PER_SHARD):
                name = f"{split}-{self.shards_per_split[split]:05d}.tar"
                self.shards_per_split[split] += 1
                tasks.append((name, split, samples[start : start + SAMPLES_PER_SHARD], withhold))
        withheld: dict[int, int] = {}
        for shard in parallel_map(writer.write, *zip(*tasks, strict=True)) if tasks else ():
            self.skip(shard.skipped)
            self.shards.append(shard)
            withheld |= shard.withheld
            self.stored += len(shard.rows)
            self.on_progress(self.stored + len(self.skipped), len(self.samples))
        return withheld


def _by_split(source: Source) -> dict[str, list[Numbered]]:
    usable = [(position, sample) for position, sample in enumerate(source.samples) if not sample.problem]
    outside = [sample.source for _, sample in usable if not sample.split]
    if outside and len(outside) < len(usable):
        raise UserError(
            f"Some images belong to train, val or test, but {len(outside):,} belong to none "
            f"({some(outside)}). Give every image a split, or none."
        )
    return {split: [item for item in usable if (item[1].split or "train") == split] for split in SPLITS}


def _check_classes(classes: Sequence[str], training_counts: dict[str, int]) -> None:
    if not 2 <= len(classes) <= MAX_CLASSES:
        raise UserError(
            f"A pack needs 2 to {MAX_CLASSES:,} classes, but this source has {len(classes):,} "
            f"({some(classes)}). Check that the right folders or column hold the labels."
        )
    if empty := [name for name in classes if not training_counts[name]]:
        raise UserError(
            f"The class {some(empty, 8)} is empty in train. Add training images for it, or remove it "
            "from the other splits; check its spelling too."
        )


def _pixel_format(samples: Sequence[Sample], limit: int) -> PixelFormat:
    """The smallest format that loses nothing up to `limit`. One large colour image ends the search."""
    size, grey = 1, True
    for sample in samples:
        try:
            image = sample.open()
        except BadImage:
            continue
        size, grey = min(limit, max(size, *image.size)), grey and image.mode == "L"
        if size == limit and not grey:
            break
    return PixelFormat(size, grey)


@contextmanager
def _workers(asked: int | None, images: int) -> Iterator[Callable[..., Iterable[Any]]]:
    """An ordered `map`, over processes where there is enough work for them."""
    count = asked or min(usable_cores(), 32, images // (4 * SAMPLES_PER_SHARD))
    if count < 2:
        yield lambda function, *arguments, chunksize=1: map(function, *arguments)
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
