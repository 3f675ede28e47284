"""RAF-DB's official layout: one list, whose names carry the split and omit `_aligned`."""

import posixpath
from pathlib import Path

from hla_vit.errors import UserError
from hla_vit.packing.labels import ORDERS, number, split_in
from hla_vit.packing.readers.base import RAFDB_IMAGE, PackOptions, Sample, Source
from hla_vit.packing.readers.tree import Tree
from hla_vit.packing.tables import SEPARATORS, cell, read_rows

LIST_FILE = r"list_pa[rt]+ition_label\.txt"


def _is_compound(name: str) -> bool:
    return "compound" in name.lower().split("/")


def read(tree: Tree, options: PackOptions) -> Source:
    # The compound set reuses the basic set's file names for other faces.
    listing = min(tree.named(LIST_FILE), key=_is_compound)
    pictures = tree.with_images(options.images, "emolabel")
    aligned = {
        Path(name).stem.lower(): pictures.path(name)
        for name in pictures.named(RAFDB_IMAGE)
        if _is_compound(name) == _is_compound(listing)
    }
    if not aligned:
        raise UserError(
            f"{pictures.source} has no images like train_00001_aligned.jpg. Unzip Image/aligned.zip, "
            "or point --images at them."
        )
    rows = read_rows(
        Path(tree.path(listing)),
        lambda row: len(row) == 2 and number(row[1]) is not None and split_in(row[0]) is not None,
        "line like 'train_00001.jpg 5'",
        f" {SEPARATORS}",
    )
    samples = []
    for line, row in rows:
        stem = Path(posixpath.basename(row[0].replace("\\", "/"))).stem.lower().removesuffix("_aligned")
        label, split = number(cell(row, 1)), split_in(stem)
        if label is None or split is None:
            raise UserError(f"{listing}, line {line}: '{' '.join(row)}' is not like 'train_00001.jpg 5'.")
        if label > 7 and not options.labels:
            raise UserError(
                f"{listing}, line {line}: label {label} belongs to RAF-DB's compound set. Pack the basic/ "
                "folder, or name the compound classes with --labels 1=...,11=..."
            )
        name = f"{stem}_aligned"
        problem = None if name in aligned else "missing file"
        samples.append(Sample(f"{name}.jpg", split, str(label), aligned.get(name, ""), problem=problem))
    return Source("rafdb", samples, ORDERS["rafdb"])
