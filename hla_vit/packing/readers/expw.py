"""ExpW: whole photos, and `label.lst` with a box and one of FER2013's numbers for each face."""

from itertools import islice
from pathlib import Path

from hla_vit.errors import UserError
from hla_vit.packing.labels import ORDERS, number
from hla_vit.packing.readers.base import PackOptions, Reader, Source
from hla_vit.packing.readers.columns import Table
from hla_vit.packing.readers.table import read_label_files
from hla_vit.packing.readers.tree import Tree
from hla_vit.packing.tables import Row, Rows, UnknownTable, names_an_image, read_rows
from hla_vit.registry import register

_HEADINGS = ["image", "face", "top", "left", "right", "bottom", "confidence", "label"]


def _is_face(row: Row) -> bool:
    return len(row) == len(_HEADINGS) and names_an_image(row[0]) and number(row[-1]) is not None


def _rows(tree: Tree, name: str) -> Rows:
    return read_rows(Path(tree.path(name)), _is_face, f"line of {', '.join(_HEADINGS)}")


@register("reader", "expw")
class ExpW(Reader):
    rank = 10
    options = ("images",)

    def _list(self, tree: Tree) -> str | None:
        for name in tree.named(r"labels?\.lst"):
            try:
                if all(_is_face(row) for _, row in islice(_rows(tree, name), 2)):
                    return name
            except UnknownTable:
                continue
        return None

    def recognises(self, tree: Tree, options: PackOptions) -> bool:
        return bool((tree.images or options.images or tree.single_file) and self._list(tree))

    def read(self, tree: Tree, options: PackOptions) -> Source:
        if not (name := self._list(tree) or tree.single_file):
            raise UserError(f"{tree.source} has no label.lst like ExpW's. Give the file itself.")
        source = read_label_files("expw", tree, [Table(name, _HEADINGS, _rows(tree, name), options)], options)
        source.order, source.is_ungrouped = ORDERS["expw"], True
        # The file names are search words and a counter, so only the photo says which faces belong together.
        source.samples = [sample._replace(group=sample.source) for sample in source.samples]
        source.group_origin = "the photo that each face is cut from"
        return source
