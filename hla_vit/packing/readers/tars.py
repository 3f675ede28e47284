"""Other people's WebDataset tars. Members are only read as bytes: none is unpickled or extracted."""

import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from hla_vit.errors import UserError, first_line
from hla_vit.packing.readers.archives import TAR_ERRORS, TAR_SUFFIXES, holds_samples
from hla_vit.packing.readers.base import PackOptions, Reader, Sample, Source, Spill
from hla_vit.packing.readers.columns import find_column
from hla_vit.packing.readers.tree import Tree
from hla_vit.packing.splits import split_in
from hla_vit.packing.tables import as_text, names_an_image
from hla_vit.registry import register

_END_OF_TAR = bytes(1024)


def _label_and_group(members: dict[str, Any], options: PackOptions, where: str) -> tuple[str, str]:
    """A name in the JSON member beats a bare number in `.cls`."""
    record = json.loads(members.get("json", b"{}"))
    fields = record if isinstance(record, dict) else {}
    fields |= {key: members[key].decode() for key in ("cls", "label", "txt") if key in members}
    if not fields:
        return "", ""
    label = find_column("label", list(fields), options.label_column, where)
    group = find_column("group", list(fields), options.group_column, where)
    values = [as_text(value) for value in fields.values()]
    fallback = as_text(fields.get("cls", fields.get("txt")))
    return fallback if label is None else values[label], "" if group is None else values[group]


def _read_tar(path: Path, name: str, options: PackOptions, spill: Spill) -> Iterator[Sample]:
    from webdataset.tariterators import group_by_keys, tar_file_iterator

    with path.open("rb") as stream:
        if name.lower().endswith(".tar"):  # Cut between two members, a tar reads as a shorter one.
            stream.seek(-len(_END_OF_TAR), os.SEEK_END)
            if stream.read() != _END_OF_TAR:
                raise EOFError("it is cut short")
            stream.seek(0)
        files = (member | {"__url__": name} for member in tar_file_iterator(stream))
        for members in group_by_keys(files):
            suffixes = [key for key in members if names_an_image(f".{key}")]
            label, group = _label_and_group(members, options, name)
            sample = Sample(f"{name}/{members['__key__']}", split_in(name), label, "", group=group or None)
            if not suffixes:
                yield sample._replace(
                    problem="no image member", left_out=None if label else "members that are not images"
                )
            for suffix in suffixes:
                named = sample._replace(source=f"{sample.source}.{suffix}")
                if suffix != suffixes[0]:
                    yield named._replace(left_out="a sample's further images")
                else:
                    problem = None if label else "no .cls, .json or .txt label"
                    yield named._replace(file=spill.add(members[suffix]), problem=problem)


@register("reader", "webdataset")
class WebDataset(Reader):
    rank = 25
    options = ("label_column", "group_column")
    reads_archives = True

    def _tars(self, tree: Tree) -> list[str]:
        return [name for name in tree.others if name.lower().endswith(TAR_SUFFIXES)]

    def recognises(self, tree: Tree, options: PackOptions) -> bool:
        return any(holds_samples(tree.path(name)) for name in self._tars(tree)[:1])

    def read(self, tree: Tree, options: PackOptions) -> Source:
        source = Source("webdataset", [])
        with Spill(tree.scratch) as spill:
            for name in self._tars(tree):
                try:
                    source.samples += _read_tar(tree.container(name), name, options, spill)
                except (*TAR_ERRORS, ValueError) as error:
                    raise UserError(f"Cannot read {name}: {first_line(error)}. Download it again.") from error
        if any(sample.group for sample in source.samples):
            source.group_origin = "the samples' JSON"
        return source
