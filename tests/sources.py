"""Small sources for the tests of `pack`."""

import csv
import itertools
import zlib
from collections import Counter, defaultdict
from functools import cached_property

from hla_vit.data.index import Pack
from tests.helpers import cli, index_of, picture, refusal, save

SEVEN = ["neutral", "happiness", "sadness", "surprise", "fear", "disgust", "anger"]


def noise(name, size=(16, 16), mode="RGB"):
    return picture(zlib.crc32(str(name).encode()), size, mode)


def images(root, names):
    """A different image under each name."""
    for name in names:
        save(noise(name), root / name, format="PNG")
    return root


def grid(template, *axes):
    return [template.format(*values) for values in itertools.product(*axes)]


def write(path, lines):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("\n".join(lines) + "\n")
    return path


class Packed:
    """Packs a source beside it, and checks that the totals add up."""

    def __init__(self, source, *options, out=None):
        self.out = out or source.parent / f"pack{len(list(source.parent.iterdir()))}"
        self.said = " ".join(cli("pack", source, self.out, *options).split())
        self.pack, self.rows = Pack(self.out), index_of(self.out)
        self.manifest = self.pack.manifest
        with (self.out / "skipped.csv").open(newline="") as file:
            self.listed = list(csv.DictReader(file))
        assert self.manifest["found"] == len(self.rows) + len(self.listed)
        assert len(self.listed) == self.manifest["skipped"] + sum(self.manifest["left_out"].values())

    @cached_property
    def by_source(self):
        return {row["source"]: row for row in self.rows}

    @property
    def sizes(self):
        return [self.pack.count(split) for split in ("train", "val", "test")]

    @property
    def labels(self):
        return Counter(row["label"] for row in self.rows)

    def keeps_together(self, key):
        """Whether all three splits are used, and no value of `key(source)` is in two."""
        sides = defaultdict(set)
        for row in self.rows:
            sides[key(row["source"])].add(row["split"])
        return all(self.sizes) and all(len(splits) == 1 for splits in sides.values())


def refused(source, *options):
    return refusal("pack", source, source.parent / "refused", *options)
