"""YOLO copies: `images/`, `labels/` with a box for each face, and class names in `data.yaml`."""

import re
from pathlib import Path

import yaml

from hla_vit.errors import UserError, first_line
from hla_vit.packing.labels import number
from hla_vit.packing.readers.base import PackOptions, Reader, Sample, Source
from hla_vit.packing.readers.boxes import is_relative, to_box
from hla_vit.packing.readers.tree import Tree
from hla_vit.registry import register

NAMES_FILE = r"data(set)?\.ya?ml"


def _class_order(tree: Tree) -> dict[int, str] | None:
    for name in tree.named(NAMES_FILE):
        try:
            names = yaml.safe_load(Path(tree.path(name)).read_bytes())["names"]
            pairs = names.items() if isinstance(names, dict) else enumerate(names)
            return {int(key): str(value) for key, value in pairs}
        except (yaml.YAMLError, KeyError, TypeError, ValueError) as error:
            raise UserError(
                f"{name} has no usable list of `names` ({first_line(error)}). Add one."
            ) from error
    return None


def _face(photo: Sample, line: int, text: str) -> Sample:
    label, *edges = text.split()
    box = to_box(edges, "cxcywh")
    if number(label) is None or not box or not is_relative(box):
        return photo._replace(problem="its label is not 'class x y width height'", line=line)
    return photo._replace(label=label, box=box, box_is_relative=True, line=line)


@register("reader", "yolo")
class Yolo(Reader):
    rank = 15

    def recognises(self, tree: Tree, options: PackOptions) -> bool:
        labels = {name.lower() for name in tree.tables}
        return any(_label_file(image) in labels for image in tree.images) if labels else False

    def read(self, tree: Tree, options: PackOptions) -> Source:
        label_files = {name.lower(): name for name in tree.tables}
        samples = []
        for image in filter(_label_file, tree.images):
            labels = label_files.get(_label_file(image))
            text = Path(tree.path(labels)).read_text("utf-8-sig", "replace") if labels else ""
            photo = Sample(image, None, "", tree.path(image))
            faces = [_face(photo, line, row) for line, row in enumerate(text.splitlines(), 1) if row.strip()]
            samples += faces or [photo._replace(problem="no label")]
        return Source("yolo", samples, _class_order(tree))


def _label_file(image: str) -> str:
    """In lower case; empty for an image outside `images/`."""
    match = re.fullmatch(r"(.*/|)images/(.*)\.\w+", image.lower())
    return f"{match[1]}labels/{match[2]}.txt" if match else ""
