"""RAF-DB: one list, whose names carry the split and omit `_aligned`. Copies keep those names."""

import re
from pathlib import Path

from hla_vit.errors import UserError
from hla_vit.packing.labels import ORDERS, canonical, number, words
from hla_vit.packing.readers.base import PackOptions, Reader, Sample, Source
from hla_vit.packing.readers.tree import Tree
from hla_vit.packing.splits import split_prefix
from hla_vit.packing.tables import cell, filled_width, read_rows
from hla_vit.registry import register

LIST_FILE = r"list_pa[rt]+ition_label\.txt"
_IMAGE = re.compile(r"(?:^|/)((?:train|test)_\d+_aligned)\.\w+$", re.IGNORECASE)


def _is_compound(path: str) -> bool:
    return "compound" in words(path)


@register("reader", "rafdb")
class RafDb(Reader):
    rank = 5
    options = ("images",)
    names_dataset = True

    def recognises(self, tree: Tree, options: PackOptions) -> bool:
        return bool((tree.images or options.images or tree.single_file) and tree.named(LIST_FILE))

    def read(self, tree: Tree, options: PackOptions) -> Source:
        # The compound set reuses the basic set's file names for other faces.
        listing = min(tree.named(LIST_FILE), key=_is_compound)
        pictures = tree.with_images(options.images, "emolabel")
        found = [(match[1].lower(), name) for name in pictures.images if (match := _IMAGE.search(name))]
        found = [pair for pair in found if _is_compound(pair[1]) == _is_compound(listing)] or (
            found if pictures is not tree else []
        )
        if not (aligned := {stem: pictures.path(name) for stem, name in found}):
            raise UserError(
                f"{pictures.source} has no images like train_00001_aligned.jpg. Unzip Image/aligned.zip, "
                "or point --images at them."
            )
        rows = read_rows(
            Path(tree.path(listing)),
            lambda row: filled_width(row) == 2 and number(row[1]) is not None and bool(split_prefix(row[0])),
            "line like 'train_00001.jpg 5'",
        )
        samples = []
        for line, row in rows:
            name = Path(row[0].replace("\\", "/")).stem.lower().removesuffix("_aligned") + "_aligned"
            label, split = number(cell(row, 1)), split_prefix(name)
            if label is None or split is None:
                raise UserError(f"{listing}, line {line}: '{' '.join(row)}' is not like 'train_00001.jpg 5'.")
            problem = None if name in aligned else "missing file"
            samples.append(
                Sample(f"{name}.jpg", split, str(label), aligned.get(name, ""), problem=problem, line=line)
            )
        return Source("rafdb-compound" if _is_compound(listing) else "rafdb", samples)

    def adopt(self, source: Source, tree: Tree, options: PackOptions) -> None:
        usable = [sample for sample in source.samples if not sample.problem]
        is_official = source.dataset.startswith("rafdb") or options.format == "rafdb"
        if source.dataset == "affectnet" or not (
            is_official or all(_IMAGE.search(sample.source) for sample in usable)
        ):
            return
        labels = {canonical(label) for label in {sample.label for sample in usable}}
        compound = ORDERS["rafdb-compound"]
        has_compound_labels = labels & {"9", "10", "11", *compound.values()} and "0" not in labels
        is_compound = (
            source.dataset == "rafdb-compound" or _is_compound(tree.name) or _is_compound(usable[0].source)
        )
        source.dataset = "rafdb-compound" if is_compound or has_compound_labels else "rafdb"
        source.is_ungrouped = True
        # A copy that counts from 0 has been renumbered, in an order that only its maker knows.
        if is_official or "0" not in labels:
            source.order = source.order or ORDERS[source.dataset]
        in_val = [index for index, sample in enumerate(source.samples) if sample.split == "val"]
        if misplaced := [index for index in in_val if split_prefix(source.samples[index].source) == "test"]:
            for index in misplaced:
                source.samples[index] = source.samples[index]._replace(split="test")
            source.notes.append(
                f"The {len(misplaced):,} images named test_* in the source's val are RAF-DB's test set, "
                "and are packed as test."
            )
        if trained := sum(
            sample.split == "train" and split_prefix(sample.source) == "test" for sample in usable
        ):
            source.notes.append(
                f"The source has {trained:,} of RAF-DB's test images in train, so scores on this pack are "
                "not RAF-DB scores."
            )
