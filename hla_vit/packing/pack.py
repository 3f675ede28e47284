"""Packs a source into shards, an index and a manifest: all or nothing."""

import dataclasses
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from hla_vit import hub
from hla_vit.config import PixelFormat
from hla_vit.data import faces
from hla_vit.data.images import BadImage
from hla_vit.data.index import (
    CONTACT_SHEET_FILE,
    FORMAT,
    INDEX_FILE,
    MANIFEST_FILE,
    SKIPPED_FILE,
    Pack,
    sealed,
)
from hla_vit.errors import UserError, some
from hla_vit.files import sha256_of, write_json
from hla_vit.packing import summary
from hla_vit.packing.affect import NO_CLASS
from hla_vit.packing.holdout import Holdout
from hla_vit.packing.labels import SPLITS, in_class_order
from hla_vit.packing.readers.base import PackOptions, Sample, Source, flag
from hla_vit.packing.shards import ShardWriter, storable
from hla_vit.packing.source import read_source
from hla_vit.packing.staging import staged
from hla_vit.packing.writing import Job, OnProgress

MAX_CLASSES = 1000
VAL_FRACTION = 0.1
_FER2013_IMAGES = ("ferplus", "fer2013")


def pack(
    location: str, out: Path, options: PackOptions, on_progress: OnProgress = lambda done, total: None
) -> Pack:
    _check(location, options)
    inputs = [name.removeprefix("file://") for name in (location, options.images, options.detector) if name]
    with staged(out, inputs, options.overwrite) as (folder, scratch):
        write_pack(read_source(location, options, scratch, out), folder, options, on_progress)
    return Pack(out)


def _check(location: str, options: PackOptions) -> None:
    if not location.strip():
        raise UserError("The source is empty. Give the folder, label file or archive of a dataset.")
    for name in sorted(options.given()):
        if not str(getattr(options, name)).strip():
            raise UserError(f"{flag(name)} is empty. Give it a value, or leave it out.")
    for name, holds, wanted in (
        ("size", lambda size: 16 <= size <= 512, "from 16 to 512"),
        ("val_fraction", lambda fraction: 0 < fraction < 0.5, "above 0 and below 0.5"),
        ("max_skipped", lambda percent: 0 <= percent <= 100, "a percentage"),
        ("workers", lambda workers: workers > 0, "at least 1"),
        ("seed", lambda seed: 0 <= seed < 2**32, "from 0 to 4294967295"),
    ):
        if name in options.given() and not holds(getattr(options, name)):
            raise UserError(f"{flag(name)} must be {wanted}.")
    if len(rivals := sorted(options.given() & {"group_column", "group_pattern", "no_groups"})) > 1:
        raise UserError(f"{' and '.join(map(flag, rivals))} exclude each other. Give only one.")


def write_pack(source: Source, folder: Path, options: PackOptions, on_progress: OnProgress) -> None:
    job = Job(source.samples, options, on_progress)
    usable = [sample for sample in source.samples if not sample.problem]
    classes = in_class_order(sample.label for sample in usable)
    holdout = _holdout(usable, source.balanced, options)
    _check_classes(classes, holdout.class_sizes)
    if options.detector and not options.detect and source.dataset in _FER2013_IMAGES:
        raise UserError("--detector does not apply, because FER2013's framing is known. Leave it out.")
    detector = _detector(options)
    pixels = _pixel_format(usable, options.size)
    index = job.run(ShardWriter(folder, classes, pixels, detector if options.detect else None), holdout)

    counts = {split: dict.fromkeys(classes, 0) for split in SPLITS}
    for group in index.group_by(["split", "label"]).aggregate([("key", "count")]).to_pylist():
        counts[group["split"]][group["label"]] = group["key_count"]
    if holdout.class_sizes:
        _check_classes(classes, counts["train"])
        _check_val(counts["val"], source)
    with (folder / INDEX_FILE).open("wb") as file:  # Arrow takes only UTF-8 paths.
        pq.write_table(index, file, compression="zstd")
    unusable = [
        source.samples[position]._replace(problem=why) for position, why in sorted(job.skipped.items())
    ]
    summary.write_skipped(folder, unusable, source.left_out)
    origin = "boxes" if any(sample.box for sample in usable) else "cropped"
    manifest: dict[str, Any] = {
        "format": FORMAT,
        "dataset": source.dataset,
        "classes": classes,
        "counts": counts,
        "label_rule": source.label_rule,
        "vote_columns": source.vote_columns,
        "balance": source.balanced,
        "pixels": dataclasses.asdict(pixels),
        "framing": {"origin": "detector" if options.detect else origin},
        "carved": {"splits": holdout.splits, "seed": holdout.seed} if holdout.splits else None,
        "groups": _groups(index, source.group_origin),
        "found": len(source.samples) + len(source.left_out),
        "skipped": len(unusable),
        "left_out": dict(Counter(sample.left_out for sample in source.left_out).most_common()),
        **_copies(index),
        "notes": [storable(note) for note in source.notes],
        "index_sha256": sha256_of(folder / INDEX_FILE),
        "shards": [record for _, record in sorted(job.records.items()) if record["count"]],
    }
    write_json(folder / MANIFEST_FILE, sealed(manifest))
    packed = Pack(folder)
    if framing := _framing(packed, detector):
        manifest["framing"] |= framing._asdict()
    summary.write_contact_sheet(packed)
    manifest["files"] = {name: sha256_of(folder / name) for name in (SKIPPED_FILE, CONTACT_SHEET_FILE)}
    write_json(folder / MANIFEST_FILE, sealed(manifest))


def _holdout(samples: Sequence[Sample], balanced: bool, options: PackOptions) -> Holdout:
    given = {sample.split or "train" for sample in samples}
    lacking: tuple[str, ...] = ()
    if "train" in given and "val" not in given:
        lacking = ("val",) if "test" in given else ("val", "test")
    if not lacking and (idle := sorted(options.given() & {"seed", "val_fraction"})):
        raise UserError(
            f"{flag(idle[0])} does not apply, because the source has its own splits and none is carved. "
            "Leave it out, or carve new splits with --resplit."
        )
    sizes = Counter(sample.label for sample in samples if sample.split in (None, "train"))
    return Holdout(lacking, sizes, options.val_fraction or VAL_FRACTION, balanced, options.seed or 0)


def _check_classes(classes: Sequence[str], training_counts: Mapping[str, int]) -> None:
    """`training_counts` is empty for a pack that is only for scoring."""
    if not 2 <= len(classes) <= MAX_CLASSES and classes != [NO_CLASS]:
        raise UserError(
            f"A pack needs 2 to {MAX_CLASSES:,} classes, but this one would have {len(classes):,} "
            f"({some(classes)}). Check that the right folders or column hold the labels, and any --classes."
        )
    if training_counts and (empty := [name for name in classes if not training_counts[name]]):
        raise UserError(
            f"The class {some(empty, 8)} is empty in train. Add training images for it, check its spelling, "
            f"or drop it with --classes 'all,-{empty[0]}'."
        )


def _check_val(counts: Mapping[str, int], source: Source) -> None:
    if any(counts.values()):
        return
    if source.group_origin:
        raise UserError(
            f"There are too few groups (from {source.group_origin}) to hold one out for val and still train "
            "on each class. Add images of more people, or let a group be in several splits with --no-groups."
        )
    raise UserError("Too few distinct images to hold any out for val. Add more images to each class.")


def _groups(index: pa.Table, origin: str | None) -> dict[str, Any] | None:
    if not origin:
        return None
    grouped = index.filter(index["group"].is_valid())
    names = {
        split: set(grouped.filter(pc.equal(grouped["split"], split))["group"].unique().to_pylist())
        for split in SPLITS
    }
    everyone = sorted(set().union(*names.values()))
    return {
        "origin": storable(origin),
        "count": len(everyone),
        "examples": everyone[:3],
        "ungrouped_images": len(index) - len(grouped),
        "by_split": {split: len(names[split]) for split in SPLITS},
        "also_in_train": {split: len(names[split] & names["train"]) for split in SPLITS[1:]},
    }


def _copies(index: pa.Table) -> dict[str, dict[str, int]]:
    pictures, near = index["picture"].to_numpy(), index["copy_of_train"].to_numpy()
    rows = {split: pc.equal(index["split"], split).to_numpy() for split in SPLITS}
    exact = np.isin(pictures, pictures[rows["train"]])
    return {
        key: {split: int(copies[rows[split]].sum()) for split in SPLITS[1:]}
        for key, copies in (("copies_of_train", near), ("exact_copies_of_train", exact))
    }


def _detector(options: PackOptions) -> Path | None:
    """Only --detect may download it; to measure a framing, a copy that is already here will do."""
    wanted = options.detect or options.detector or hub.cached(faces.REPOSITORY, faces.FILE)
    return faces.detector_file(options.detector, "leave out --detect") if wanted else None


def _framing(packed: Pack, detector: Path | None) -> faces.Framing | None:
    if packed.manifest["framing"]["origin"] == "detector":
        return faces.DETECTED_FRAMING
    if packed.manifest["dataset"] in _FER2013_IMAGES:
        return faces.FER2013_FRAMING
    if not detector:
        return None
    return faces.measure_framing(summary.shown_split(packed).sample(faces.FRAMING_SAMPLE), detector)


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
