"""Hugging Face's Parquet files: encoded images, integer labels, and names in the schema's metadata."""

import json

import pyarrow as pa
import pyarrow.parquet as pq

from hla_vit.errors import UserError, first_line, some
from hla_vit.packing.labels import split_in, split_name
from hla_vit.packing.readers.base import PackOptions, Sample, Source, Spill
from hla_vit.packing.readers.table import find_column
from hla_vit.packing.readers.tree import Tree


def _class_names(schema: pa.Schema, column: str) -> list[str]:
    metadata = json.loads((schema.metadata or {}).get(b"huggingface", b"{}"))
    return metadata.get("info", {}).get("features", {}).get(column, {}).get("names", [])


def _read_file(tree: Tree, name: str, options: PackOptions, spill: Spill) -> list[Sample]:
    file = pq.ParquetFile(tree.path(name))
    headings = file.schema_arrow.names
    image = find_column("path", headings, options.path_column, name)
    label = find_column("label", headings, options.label_column, name)
    split = find_column("split", headings, options.split_column, name)
    if image is None or label is None:
        raise UserError(f"{name} has the columns {some(headings, 8)}. Give --path-column and --label-column.")
    # Each file has names of its own, and their order may differ.
    names = [] if options.labels else _class_names(file.schema_arrow, headings[label])
    samples: list[Sample] = []
    split_of_file = split_in(name)
    for batch in file.iter_batches(
        256, columns=[headings[i] for i in (image, label, split) if i is not None]
    ):
        for row in batch.to_pylist():
            picture, value = row[headings[image]], row[headings[label]]
            if not isinstance(picture, dict):
                picture = {"path" if isinstance(picture, str) else "bytes": picture}
            if isinstance(value, int) and 0 <= value < len(names):
                value = names[value]
            unlabelled = value in (None, -1)
            samples.append(
                Sample(
                    picture.get("path") or f"{name}/{len(samples)}",
                    split_of_file if split is None else split_name(str(row[headings[split]])),
                    "" if unlabelled else str(value),
                    spill.add(picture["bytes"]) if picture.get("bytes") else "",
                    problem="no label" if unlabelled else None if picture.get("bytes") else "no image bytes",
                )
            )
    return samples


def read(tree: Tree, options: PackOptions) -> Source:
    source = Source("parquet", [])
    with Spill(tree.scratch) as spill:
        for name in tree.ending(".parquet"):
            try:
                samples = _read_file(tree, name, options, spill)
            except (pa.ArrowException, OSError) as error:
                raise UserError(f"Cannot read {name}: {first_line(error)} Download it again.") from error
            if any(sample.label for sample in samples):
                source.samples += samples
            else:
                source.notes.append(f"{name} has no labels and is left out.")
    return source
