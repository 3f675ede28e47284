"""Labels in file names: the base of such datasets' readers, and --label-pattern for any other."""

import re
from collections import defaultdict
from collections.abc import Mapping
from typing import ClassVar

from hla_vit.errors import UserError, some
from hla_vit.packing.labels import EXPRESSIONS, canonical
from hla_vit.packing.readers.base import PackOptions, Reader, Sample, Source, captured, compile_pattern
from hla_vit.packing.readers.tree import Tree
from hla_vit.packing.tables import folder_name
from hla_vit.registry import register


class NamedFiles(Reader):
    """A dataset whose file names start with `pattern`, in which `(?P<group>...)` is the person.

    Where it has `(?P<label>...)`, `codes` gives the class for each value in capitals.
    """

    rank = 40
    dataset: ClassVar[str]
    pattern: ClassVar[str]
    codes: ClassVar[Mapping[str, str]] = {}

    def matches(self, names: list[str]) -> dict[str, re.Match[str]]:
        match = re.compile(self.pattern, re.IGNORECASE).match
        return {name: found for name in names if (found := match(name.rpartition("/")[2]))}

    def _is_this_dataset(self, names: list[str]) -> bool:
        spread = names[:: 1 + len(names) // 1000]
        return 2 * len(self.matches(spread)) > len(spread)

    def recognises(self, tree: Tree, options: PackOptions) -> bool:
        """Not if someone has sorted the files into classes, perhaps by a judgement of their own."""
        if not self._is_this_dataset(tree.images):
            return False
        folders = defaultdict(set)
        for name, match in self.matches(tree.images).items():
            folders[match["label"].upper()].add(folder_name(name))
        every = set().union(*folders.values())
        sorted_by_code = len(every) > 1 and all(len(names) == 1 for names in folders.values())
        return not sorted_by_code and not any(canonical(name) in EXPRESSIONS for name in every)

    def read(self, tree: Tree, options: PackOptions) -> Source:
        labels = {
            name: self.codes[match["label"].upper()] for name, match in self.matches(tree.images).items()
        }
        return Source(
            self.dataset, [Sample(name, None, label, tree.path(name)) for name, label in labels.items()]
        )

    def adopt(self, source: Source, tree: Tree, options: PackOptions) -> None:
        names = [sample.source for sample in source.samples]
        if not source.group_origin and self._is_this_dataset(names):
            people = {name: match["group"].upper() for name, match in self.matches(names).items()}
            source.samples = [sample._replace(group=people.get(sample.source)) for sample in source.samples]
            source.group_origin = f"the people in {self.dataset.upper()}'s file names"


@register("reader", "names")
class LabelPattern(Reader):
    rank = -1  # The user's word comes before any guess.
    options = ("label_pattern",)

    def recognises(self, tree: Tree, options: PackOptions) -> bool:
        return bool(options.label_pattern and tree.images)

    def read(self, tree: Tree, options: PackOptions) -> Source:
        if not options.label_pattern:
            raise UserError("--format names needs --label-pattern, such as '_([a-z]+)\\.jpg$'. Add it.")
        pattern = compile_pattern("--label-pattern", options.label_pattern)
        source = Source("names", [])
        for name in tree.images:
            label = captured(pattern, name, "label")
            group = captured(pattern, name, "group") if "group" in pattern.groupindex else None
            problem = None if label else "--label-pattern finds no label in its name"
            source.samples.append(
                Sample(name, None, label or "", tree.path(name), group=group, problem=problem)
            )
        if not any(sample.label for sample in source.samples):
            raise UserError(
                f"--label-pattern '{options.label_pattern}' matches no image ({some(tree.images)}). "
                "Give a regular expression with the label in brackets."
            )
        if "group" in pattern.groupindex:
            source.group_origin = "--label-pattern"
        return source
