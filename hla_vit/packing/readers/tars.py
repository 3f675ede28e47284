"""Other people's WebDataset tars. Members are only read as bytes: none is unpickled or extracted."""

import json
import os
from typing import Any

from hla_vit.data.images import IMAGE_SUFFIXES
from hla_vit.errors import UserError, first_line
from hla_vit.packing.labels import split_in
from hla_vit.packing.readers.base import PackOptions, Sample, Source, Spill
from hla_vit.packing.readers.table import find_column
from hla_vit.packing.readers.tree import TAR_ERRORS, TAR_SUFFIXES, Tree

_END_OF_TAR = bytes(1024)


def _label(members: dict[str, Any], options: PackOptions, where: str) -> str:
    """A name in the JSON member beats a bare number in `.cls`."""
    record = json.loads(members.get("json", b"{}"))
    fields = record if isinstance(record, dict) else {}
    fields |= {key: members[key].decode().strip() for key in ("cls", "label", "txt") if key in members}
    column = find_column("label", list(fields), options.label_column, where)
    label = fields.get("cls", fields.get("txt")) if column is None else list(fields.values())[column]
    return "" if label is None else str(label)


def _read_tar(path: str, name: str, options: PackOptions, spill: Spill) -> list[Sample]:
    from webdataset.tariterators import group_by_keys, tar_file_iterator

    samples, split = [], split_in(name)
    with open(path, "rb") as stream:
        if name.lower().endswith(".tar"):  # Cut between two members, a tar reads as a shorter one.
            stream.seek(-len(_END_OF_TAR), os.SEEK_END)
            if stream.read() != _END_OF_TAR:
                raise EOFError("it is cut short")
            stream.seek(0)
        files = (member | {"__url__": name} for member in tar_file_iterator(stream))
        for members in group_by_keys(files):
            suffix = next((key for key in members if f".{key}".endswith(IMAGE_SUFFIXES)), None)
            label = _label(members, options, name)
            if suffix or label:
                problem = (
                    "no image member" if not suffix else None if label else "no .cls, .json or .txt label"
                )
                image = spill.add(members[suffix]) if suffix else ""
                samples.append(
                    Sample(f"{name}/{members['__key__']}.{suffix}", split, label, image, problem=problem)
                )
    return samples


def read(tree: Tree, options: PackOptions) -> Source:
    source = Source("webdataset", [])
    with Spill(tree.scratch) as spill:
        for name in tree.ending(*TAR_SUFFIXES):
            try:
                source.samples += _read_tar(tree.path(name), name, options, spill)
            except (*TAR_ERRORS, ValueError) as error:
                raise UserError(f"Cannot read {name}: {first_line(error)}. Download it again.") from error
    return source
