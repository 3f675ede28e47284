"""YOLO copies: `images/`, `labels/` with a box for each face, and class names in `data.yaml`."""

import re
from pathlib import Path

import yaml

from hla_vit.errors import UserError, first_line
from hla_vit.packing.labels import number
from hla_vit.packing.readers.base import PackOptions, Sample, Source
from hla_vit.packing.readers.folders import split_and_rest
from hla_vit.packing.readers.tree import Tree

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


def _faces(face: Sample, lines: list[str]) -> list[Sample]:
    samples = []
    for index, line in enumerate(lines):
        label, *rest = line.split()
        named = face._replace(source=face.source + f"#{index}" * (len(lines) > 1))
        try:
            x, y, width, height = map(float, rest)
        except ValueError:
            width = 0
        if number(label) is None or not (0 < width <= 2 and 0 < height <= 2 and 0 <= x <= 1 and 0 <= y <= 1):
            samples.append(named._replace(problem="its label is not 'class x y width height'"))
        else:
            box = (x - width / 2, y - height / 2, x + width / 2, y + height / 2)
            samples.append(named._replace(label=label, box=box, box_is_relative=True))
    return samples or [face._replace(problem="no label")]


def read(tree: Tree, options: PackOptions) -> Source:
    label_files = {name.lower(): name for name in tree.ending(".txt")}
    samples = []
    for image in tree.images:
        if not (match := re.fullmatch(r"(.*/|)images/(.*)\.\w+", image.lower())):
            continue
        labels = label_files.get(f"{match[1]}labels/{match[2]}.txt")
        text = Path(tree.path(labels)).read_text("utf-8-sig", "replace") if labels else ""
        face = Sample(image, split_and_rest(image.rpartition("/")[0])[0], "", tree.path(image))
        samples += _faces(face, [line for line in text.splitlines() if line.strip()])
    return Source("yolo", samples, _class_order(tree))
