"""Hugging Face's Parquet files: encoded images, integer labels, and names in the schema's metadata."""

import json
from collections.abc import Iterator
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from hla_vit.errors import UserError, first_line, some
from hla_vit.packing.readers.base import COLUMN_OPTIONS, PackOptions, Reader, Sample, Source, Spill
from hla_vit.packing.readers.columns import Locate, Table, find_column, read_tables
from hla_vit.packing.readers.tree import Tree
from hla_vit.packing.tables import Row, Rows, as_text, flat_records
from hla_vit.registry import register


def _class_names(schema: pa.Schema) -> dict[str, list[str]]:
    """Each file has names of its own, and their order may differ."""
    metadata = json.loads((schema.metadata or {}).get(b"huggingface", b"{}"))
    features = metadata.get("info", {}).get("features", {})
    return {
        column: feature.get("names", []) for column, feature in features.items() if isinstance(feature, dict)
    }


def _cell(value: Any, names: list[str]) -> str:
    if isinstance(value, int) and 0 <= value < len(names):
        return names[value]
    return "" if value == -1 or isinstance(value, bytes | dict) else as_text(value)


def _open_table(file: pq.ParquetFile, name: str, options: PackOptions, spill: Spill) -> tuple[Table, Locate]:
    headings = file.schema_arrow.names
    encoded = [index for index, field in enumerate(file.schema_arrow) if "binary" in str(field.type)]
    image = (
        encoded[0]
        if len(encoded) == 1 and not options.path_column
        else find_column("path", headings, options.path_column, name)
    )
    if image is None:
        raise UserError(f"{name} has the columns {some(headings, 8)}. Name the images' with --path-column.")
    names = {} if options.labels else _class_names(file.schema_arrow)
    images: list[Sample] = []
    for field in file.schema_arrow:
        inner = getattr(field.type, "value_type", field.type)
        if pa.types.is_struct(inner) and "box" in f"{field.name} {inner}".lower():
            headings = [*headings, *(f"{field.name}.{child.name}" for child in inner)]

    def rows() -> Rows:
        """The image's cell is its position in `images`."""
        for batch in file.iter_batches(256):
            for record in batch.to_pylist():
                picture = record[headings[image]]
                if not isinstance(picture, dict):
                    picture = {"path" if isinstance(picture, str) else "bytes": picture}
                position, content = str(len(images)), picture.get("bytes")
                source = picture.get("path") or f"{name}/{len(images)}"
                if isinstance(content, bytes) and content:
                    images.append(Sample(source, None, "", spill.add(content)))
                else:
                    images.append(Sample(source, None, "", "", problem="no image bytes"))
                for face in flat_records(record):
                    row = [_cell(face.get(heading), names.get(heading, [])) for heading in headings]
                    row[image] = position
                    yield len(images), row

    def locate(row: Row, split: str | None) -> Sample:
        return images[int(row[image])]

    return Table(name, headings, rows(), options, image), locate


@register("reader", "parquet")
class Parquet(Reader):
    rank = 26
    options = COLUMN_OPTIONS

    def _files(self, tree: Tree) -> list[str]:
        return [name for name in tree.others if name.lower().endswith(".parquet")]

    def recognises(self, tree: Tree, options: PackOptions) -> bool:
        return bool(self._files(tree))

    def read(self, tree: Tree, options: PackOptions) -> Source:
        name = ""

        def tables(spill: Spill) -> Iterator[tuple[Table, Locate]]:
            nonlocal name
            for name in self._files(tree):
                with tree.container(name).open("rb") as stream:  # Arrow takes only UTF-8 paths.
                    yield _open_table(pq.ParquetFile(stream), name, options, spill)

        with Spill(tree.scratch) as spill:
            try:
                return read_tables("parquet", tables(spill), options)
            except (pa.ArrowException, OSError) as error:
                raise UserError(f"Cannot read {name}: {first_line(error)} Download it again.") from error
