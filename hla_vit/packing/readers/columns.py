"""What the columns of a table mean. Label files, pixel tables and Parquet files all come through here."""

from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from itertools import chain, islice, product

from hla_vit.errors import UserError, some
from hla_vit.packing.affect import NO_CLASS, find_affect_columns, to_affect
from hla_vit.packing.labels import EXPRESSIONS, canonical, expression_in, number, words
from hla_vit.packing.readers.base import PackOptions, Sample, Source
from hla_vit.packing.readers.boxes import find_box_columns, is_relative, refuse_unnamed_boxes
from hla_vit.packing.readers.flags import find_split_flags, flagged_split, unflagged_split
from hla_vit.packing.readers.votes import class_names, find_vote_columns, to_votes, winner
from hla_vit.packing.splits import places, split_in, split_name
from hla_vit.packing.tables import Row, Rows, cell, column_key, filled_width, folder_name, names_an_image
from hla_vit.text import folded

HEADINGS = {
    "path": "path pth file filename filepath image img imagepath imgpath imagename imgname "
    "imagefile photo picture",
    "label": "label labels expression emotion class classname category target expressionlabel emotionlabel",
    "split": "split set usage subset partition",
}
# People come before clips, since a person may have several.
_GROUPS = (
    "subject subj sub person participant actor identity patient speaker performer individual volunteer "
    "pid user model clip video vid movie sequence seq group"
).split()
_GROUP_SUFFIXES = ("id", "", *"name no nr num number code idx index file filename path".split())
_GROUP_RANKS = {
    prefix + group + suffix: rank
    for rank, (group, prefix, suffix) in enumerate(
        product(_GROUPS, ("", "source", "original"), _GROUP_SUFFIXES)
    )
}
# With one or two values, these are a study's conditions or the like.
_VAGUE_GROUPS = "group groupid groupname model modelname sub seq movie".split()
_NOT_LABELS = set("id index idx unnamed n total count sum votes raters width height".split())
_BLANKS = {"", ".", "-", "?", "na", "n/a", "#n/a", "nan", "null"}
_ROWS_TO_JUDGE_BY = 200

Locate = Callable[[Row, str | None], Sample]
"""Gives a row's image as a sample without a label, given the row's split."""


def named_column(flag: str, headings: Row, asked: str, where: object) -> int:
    keys = [column_key(heading) for heading in headings]
    if column_key(asked) and column_key(asked) in keys:
        return keys.index(column_key(asked))
    if (position := number(asked)) is not None and 1 <= position <= len(keys):
        return position - 1
    raise UserError(f"{where} has no column '{asked}'. Give {flag} a heading or a position from 1.")


def _group_columns(keys: list[str]) -> list[int]:
    """Those whose heading names a group, the most telling first."""
    return [keys.index(key) for key in sorted(_GROUP_RANKS.keys() & keys, key=_GROUP_RANKS.__getitem__)]


def find_column(role: str, headings: Row, asked: str | None, where: object) -> int | None:
    """The column that the user named, or the only one whose heading is evident."""
    if asked:
        return named_column(f"--{role}-column", headings, asked, where)
    keys = [column_key(heading) for heading in headings]
    if role == "group":
        return next(iter(_group_columns(keys)), None)
    evident = [index for index, key in enumerate(keys) if key in HEADINGS[role].split()]
    if len(evident) > 1:
        choices = " and ".join(f"'{headings[index]}'" for index in evident)
        raise UserError(f"In {where}, {choices} could each be the {role}. Choose with --{role}-column.")
    return evident[0] if evident else None


def _only(columns: Sequence[int]) -> int | None:
    return columns[0] if len(columns) == 1 else None


class Table:
    """Rows, and the role of each column. `headings` is None for a table without a header."""

    def __init__(
        self, name: str, headings: Row | None, rows: Rows, options: PackOptions, image: int | None = None
    ) -> None:
        self.name, self.options = name, options
        top = list(islice(rows, _ROWS_TO_JUDGE_BY))
        if not top:
            raise UserError(f"{name} has a header but no rows. Add a row for each image.")
        self._rows, self.top = chain(top, rows), [row for _, row in top]
        widths = [filled_width(row) for row in self.top]
        self.headings = (
            headings[: filled_width(headings)] if headings else [""] * max(set(widths), key=widths.count)
        )
        has_splits = (options.split_column or "").lower() != "none"
        self.split: int | None = None
        self.flags: dict[int, str] = {}
        if has_splits:
            self._find_splits()
        self.group = self._find_group()
        self.boxes = find_box_columns(name, self.headings, self.top, options.box_columns, self._box_column)
        self.affect = find_affect_columns(self.headings)
        self.label: int | None = None
        self.votes: list[int] = []
        self.image = find_column("path", self.headings, options.path_column, name) if image is None else image
        if "," in (asked := options.label_column or ""):
            self.votes = [
                named_column("--label-column", self.headings, each, name) for each in asked.split(",")
            ]
        elif not (self.affect and asked.lower() == "none"):
            self.label = find_column("label", self.headings, asked, name)
        if self.image is None:
            self.image = _only(self._free(names_an_image))
        if self.image is None:
            raise self._which("path")
        if has_splits and self.split is None and not self.flags:
            self.split = _only(self._free(split_name))
        if not asked:
            self._find_labels()
        if self.label == self.group and not options.group_column:
            self.group = None
        if not headings and not options.box_columns:
            refuse_unnamed_boxes(name, self.top, self._free())

    def _all_rows(self) -> list[Row]:
        """For what the top of a sorted table cannot show. Most tables are never held whole."""
        numbered = list(self._rows)
        self._rows = chain(numbered)
        return [row for _, row in numbered]

    def _find_splits(self) -> None:
        asked = self.options.split_column
        column = find_column("split", self.headings, asked, self.name)
        columns = range(len(self.headings)) if column is None else [column]
        self.flags = find_split_flags(self.headings, columns, self.top, self._all_rows, bool(asked))
        self.split = None if self.flags else column

    def _find_group(self) -> int | None:
        if asked := self.options.group_column:
            return named_column("--group-column", self.headings, asked, self.name)
        keys = [column_key(heading) for heading in self.headings]
        for column in _group_columns(keys):
            if self._mostly(column, names_an_image):
                continue
            if keys[column] not in _VAGUE_GROUPS or len({cell(row, column) for row in self._all_rows()}) > 2:
                return column
        return None

    def _box_column(self, asked: str) -> int:
        return named_column("--box-columns", self.headings, asked, self.name)

    def _which(self, role: str) -> UserError:
        first = self.headings if any(self.headings) else self.top[0]
        shown = some((text[:40] for text in first), 8)
        other = ", or none for valence and arousal alone" if self.affect and role == "label" else ""
        return UserError(
            f"Which column of {self.name} holds the {role}? It starts with: {shown}. "
            f"Give --{role}-column a heading or a position from 1{other}."
        )

    def _mostly(self, column: int | None, test: Callable[[str], object]) -> bool:
        return 2 * sum(bool(test(cell(row, column))) for row in self.top) > len(self.top)

    def _free(self, test: Callable[[str], object] = bool) -> list[int]:
        """The columns without a role, most of whose cells pass `test`."""
        taken = {
            self.image,
            self.label,
            self.split,
            self.group,
            *self.flags,
            *self.affect,
            *(self.boxes.columns if self.boxes else ()),
        }
        return [
            index for index in range(len(self.headings)) if index not in taken and self._mostly(index, test)
        ]

    def _find_labels(self) -> None:
        numeric = list(filter(self._may_hold_labels, self._free(lambda text: to_votes(text) is not None)))
        self.votes = find_vote_columns(
            self.name, self.headings, self.top, self._all_rows, numeric, self.label is not None
        )
        if self.votes or self.label is not None:
            return
        has_header = any(self.headings)
        if (
            has_header
            and self._in_class_folders()
            and not self._free(lambda text: canonical(text) in EXPRESSIONS)
        ):
            return  # The table only describes images that are sorted into classes.
        free = [index for index in self._free() if not has_header or self._may_hold_labels(index)]
        # Beside valence and arousal, a further column need not hold classes at all.
        if len(free) > 1 or (self.affect and free and not self._mostly(free[0], expression_in)):
            raise self._which("label")
        self.label = _only(free)

    def _may_hold_labels(self, column: int) -> bool:
        return not set(words(self.headings[column])) <= _NOT_LABELS

    def _in_class_folders(self) -> bool:
        return self._mostly(self.image, lambda path: canonical(_folder_of(path)) in EXPRESSIONS)

    @cached_property
    def vote_columns(self) -> tuple[str, ...]:
        return class_names([self.headings[column] for column in self.votes])

    def samples(self, locate: Locate) -> list[Sample]:
        samples: list[Sample] = []
        ragged = []
        for line, row in self._rows:
            if row[: len(self.headings)] == self.headings:  # Files that were joined repeat their header.
                continue
            if not filled_width(row) <= len(self.headings) <= len(row):
                ragged.append(len(samples))
            samples.append(self._sample(line, row, locate))
        # A lost or extra separator shifts the cells, so such a row must have a label that others have too.
        suspects = set(ragged)
        labels = {canonical(sample.label) for index, sample in enumerate(samples) if index not in suspects}
        for index in ragged if labels else ():
            sample = samples[index]
            if not sample.problem and (
                self.votes or self.boxes or canonical(sample.label) not in {*labels, *EXPRESSIONS}
            ):
                samples[index] = sample._replace(problem="its row has too many or too few cells")
        return samples

    def _sample(self, line: int, row: Row, locate: Locate) -> Sample:
        split = flagged_split(row, self.flags) if self.flags else cell(row, self.split)
        group = cell(row, self.group)
        box = self.boxes.box(row) if self.boxes else None
        sample = locate(row, split_name(split))
        sample = sample._replace(
            source=sample.source or f"{self.name}, line {line}",
            split=split_name(split),
            box=box,
            box_is_relative=bool(box and is_relative(box)),
            group=None
            if folded(group) in _BLANKS
            else group
            if number(group) is None
            else str(number(group)),
            line=line,
            affect=to_affect([cell(row, column) for column in self.affect]) if self.affect else None,
        )
        if sample.problem and self._names_images and not names_an_image(cell(row, self.image)):
            return sample._replace(left_out="rows that name no image")  # Such as a row of totals.
        if (split or self.split is not None) and not sample.split and not self.options.resplit:
            return sample._replace(problem=f"its split '{split}' is not train, val or test")
        if self.boxes and not box:
            return sample._replace(problem="no face box")
        return self._labelled(sample, row)

    def _labelled(self, sample: Sample, row: Row) -> Sample:
        counts = [to_votes(cell(row, column)) for column in self.votes]
        if None in counts:
            return sample._replace(problem="its votes are not all numbers")
        label, votes = cell(row, self.label), tuple(count or 0 for count in counts)
        if self.label is None and any(votes):
            rule = self.options.rule or "plurality"
            if not (label := winner(votes, self.vote_columns, rule) or ""):
                return sample._replace(left_out=f"images with no {rule} for one class")
        elif self._has_only_affect:
            return sample._replace(
                label=NO_CLASS, left_out=None if sample.affect else "images with no valence and arousal"
            )
        elif self.label is None and not votes and self._names_images:
            # A list of nothing but paths takes its labels from their folders.
            folder = _folder_of(cell(row, self.image))
            label = "" if split_name(folder) else folder
        if folded(label) in _BLANKS:
            return sample._replace(problem="no label")
        return sample._replace(label=label, votes=votes or None)

    @cached_property
    def _has_only_affect(self) -> bool:
        return bool(self.affect) and self.label is None and not self.votes and not self._in_class_folders()

    @cached_property
    def _names_images(self) -> bool:
        return self._mostly(self.image, names_an_image)


def _folder_of(path: str) -> str:
    return folder_name(path.replace("\\", "/"))


def read_tables(dataset: str, tables: Iterable[tuple[Table, Locate]], options: PackOptions) -> Source:
    """Several tables are a source's splits, or parts of them."""
    source, parts = Source(dataset, []), [(table, table.samples(locate)) for table, locate in tables]
    voted = [table for table, _ in parts if table.votes]
    source.vote_columns = tuple(dict.fromkeys(name for table in voted for name in table.vote_columns))
    for table, samples in parts:
        split = split_in(table.name) or unflagged_split(table.flags)
        if split in table.flags.values():  # The rows of train.csv that are not `is_train`.
            split = unflagged_split(table.flags)
        if len(parts) == 1:  # A lone table's name counts for less than the folders of its images.
            folders = places(sample.source.rpartition("/")[0] for sample in samples)
            split = (
                None
                if any(place.split for place in folders.values())
                else unflagged_split(table.flags) or split_in(table.name.rpartition("/")[2])
            )
        source.has_split_column |= table.split is not None
        for sample in samples:
            votes = dict(zip(table.vote_columns, sample.votes or (), strict=False))
            aligned = tuple(votes.get(name, 0) for name in source.vote_columns)
            source.samples.append(sample._replace(split=sample.split or split, votes=aligned or None))
        if table.group is not None:
            source.group_origin = f"the column '{table.headings[table.group] or table.group + 1}'"
    if any(table.label is None for table in voted):
        source.label_rule = f"{options.rule or 'plurality'} of the votes"
    elif options.rule:
        raise UserError("--rule does not apply, because the labels do not come from votes. Leave it out.")
    if voted:
        source.notes.append(
            f"The columns {some(source.vote_columns, 12)} are kept as votes, for soft labels."
        )
    return source
