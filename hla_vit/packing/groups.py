"""Who or what each image shows, so that a carved split never divides a person or a clip."""

import re
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from functools import cache

from hla_vit.errors import UserError, some
from hla_vit.packing.labels import EXPRESSIONS, canonical, expression_in, words
from hla_vit.packing.readers.base import PackOptions, Sample, Source, captured, compile_pattern
from hla_vit.packing.readers.tree import ARCHIVE_SUFFIXES
from hla_vit.packing.splits import places, split_name
from hla_vit.text import folded

PERSON = re.compile(
    r"(s|p|sn|sub|subj|subject|person|participant|actor|user|patient|id|n|[ab]?[fm])[\s_-]?\d+", re.IGNORECASE
)
CLIP = re.compile(r"(clip|video|vid|seq|sequence|session|take)[\s_-]?\d+|\d{4,}", re.IGNORECASE)
# What cameras and scripts call any image.
_GENERIC = set("img image images pic picture photo face frame file sample dsc dscn dscf pxl aligned".split())
# What tools add after an image's number.
_PROCESSED = "aligned align crop cropped face resized gray grey rgb flip flipped aug jpg jpeg png".split()
# When, where or how people were recorded.
_OCCASIONS = set(
    "session sess ses day week month visit round take trial run batch part phase wave lab site room studio "
    "cam camera view angle pose light lighting condition task morning noon afternoon evening night monday "
    "tuesday wednesday thursday friday front frontal left right profile side up down dark bright dim strong "
    "weak indoor outdoor".split()
)
_DATE = re.compile(r"(19|20)\d\d[._-]?[01]\d[._-]?[0-3]\d|\d\d[._-]\d\d[._-](19|20)\d\d")

Groups = list[str | None]


def find_groups(source: Source, options: PackOptions) -> None:
    """Sets each sample's group and the source's `group_origin`, unless the reader has."""
    samples = source.samples
    if options.no_groups:
        found: tuple[Groups, str | None] = ([None] * len(samples), None)
    elif options.group_pattern:
        found = (_by_pattern(samples, options.group_pattern), "--group-pattern")
    elif source.group_origin or source.is_ungrouped:
        return
    else:
        found = next(_guesses(samples), ([], None))
    groups, source.group_origin = found
    if groups:
        source.samples = [sample._replace(group=group) for sample, group in zip(samples, groups, strict=True)]


def _by_pattern(samples: Sequence[Sample], text: str) -> Groups:
    pattern = compile_pattern("--group-pattern", text)
    groups = [captured(pattern, sample.source, "group") for sample in samples]
    usable = (pair for pair in zip(samples, groups, strict=True) if not pair[0].problem)
    if unmatched := [sample.source for sample, group in usable if not group]:
        raise UserError(
            f"--group-pattern '{text}' finds no group in {len(unmatched):,} names ({some(unmatched)}). "
            "Widen it to match them all; an image that matches as a whole is a group of its own."
        )
    return groups


def _guesses(samples: Sequence[Sample]) -> Iterator[tuple[Groups, str]]:
    """The most telling first."""
    folders = _by_folder_level(samples)
    stems = [sample.source.rpartition("/")[2].rpartition(".")[0] for sample in samples]
    people = [
        match[0] if (match := PERSON.match(stem)) and not stem[match.end() :][:1].isalnum() else None
        for stem in stems
    ]
    if personal := list(filter(_are_people, folders)):
        yield _level_of_people(personal), "the folders' names"
    if _repeats(people) and 2 * people.count(None) < len(people):
        yield people, "the start of the file names"
    levels = [groups for groups in folders if _can_be_carved(samples, groups)]
    level = _level_of_people(levels) if levels else None
    if level and not _are_occasions(level):
        yield level, "the folders' names"
    names = _by_repeated_name(samples, stems)
    are_groups = _repeats(names) and _can_be_carved(samples, names)
    if level and not (
        are_groups
        and 2 * names.count(None) < len(names)
        and _recurring(names, level)
        and not _are_occasions(names)
    ):
        yield level, "the folders' names"
    if are_groups:
        yield names, "file names that differ only in a trailing number"
    # Roboflow writes each augmented copy of NAME.jpg as NAME_jpg.rf.HASH.jpg.
    if _repeats(originals := [stem.partition(".rf.")[0] if ".rf." in stem else None for stem in stems]):
        yield originals, "the names of the photos before augmentation"
    if _repeats(
        photos := [
            sample.source.rpartition("#")[0] or sample.source if sample.box else None for sample in samples
        ]
    ):
        yield photos, "the photo that each face is cut from"


def _repeats(groups: Groups) -> bool:
    named = [group for group in groups if group]
    return len(set(named)) < len(named)


def _are_people(groups: Groups) -> bool:
    names = {group for group in groups if group}
    return len(names) > 1 and 2 * sum(bool(PERSON.fullmatch(name)) for name in names) > len(names)


def _are_occasions(groups: Groups) -> bool:
    names = {group for group in groups if group}
    return 2 * sum(bool(_OCCASIONS.intersection(words(name)) or _DATE.match(name)) for name in names) > len(
        names
    )


def _recurring(inner: Groups, outer: Groups) -> int:
    """How many of the inner names lie under several outer ones."""
    homes = Counter(name for name, home in set(zip(inner, outer, strict=True)) if name and home)
    return sum(count > 1 for count in homes.values())


def _level_of_people(levels: Sequence[Groups]) -> Groups:
    """The outermost level, unless the same people recur below it, as in `day1/anna` and `day2/anna`."""
    chosen = levels[0]
    for inner in levels[1:]:
        outer_names, names = (sorted(filter(None, set(groups))) for groups in (chosen, inner))
        recurring = _recurring(inner, chosen)
        are_clips = all(CLIP.fullmatch(name) and not name.isdigit() for name in names)
        if not recurring or are_clips or _are_occasions(inner):
            continue
        # `001` or `rec1` in each folder is a counter, unless the folders are no people.
        are_counters = len({tuple(words(name)) for name in names}) == 1 and not _are_people(inner)
        if _are_occasions(chosen):
            if not are_counters:
                chosen = inner
                continue
        elif are_counters or 2 * recurring <= len(names) or len(names) < len(outer_names):
            continue
        raise UserError(
            f"The people could be the folders {some(outer_names)} or the folders {some(names)}, which recur "
            "below them. Say which with --group-pattern, such as '^([^/]+)/' for the outermost folder or "
            "'^[^/]+/([^/]+)/' for the next."
        )
    return chosen


def _can_be_carved(samples: Sequence[Sample], groups: Groups) -> bool:
    """Whether most classes have three parts or more. One or two are batches or counters, not people."""
    parts = defaultdict(set)
    for sample, group in zip(samples, groups, strict=True):
        parts[sample.label].add(group or sample.source)
    return statistics.median(map(len, parts.values())) >= 3


def _by_folder_level(samples: Sequence[Sample]) -> list[Groups]:
    """The groups that each level of folders would give, outermost first, apart from splits and classes."""
    folders = [sample.source.rpartition("/")[0] for sample in samples]
    classes = {*EXPRESSIONS, *(sample.label for sample in samples)}
    found = places(folders)
    labels, names = defaultdict(set), defaultdict(set)
    for folder, label in {(folder, sample.label) for folder, sample in zip(folders, samples, strict=True)}:
        for level in enumerate(found[folder].levels):
            labels[level].add(label)
            names[level[0], label].add(level[1])

    def tells_apart(depth: int, name: str) -> bool:
        """Not a folder that holds all of a class, as a numbered class folder or a wrapper does."""
        shares_a_class = any(len(names[depth, label]) > 1 for label in labels[depth, name])
        is_container = name.lower().endswith((".parquet", *ARCHIVE_SUFFIXES))
        return (
            not is_container
            and canonical(name) not in classes
            and (shares_a_class or bool(PERSON.fullmatch(name)))
        )

    levels = []
    for depth in range(max(len(place.levels) for place in found.values())):
        kept = {name for level, name in list(labels) if level == depth and tells_apart(depth, name)}
        group_of = {
            folder: next(iter(kept.intersection(place.levels[depth : depth + 1])), None)
            for folder, place in found.items()
        }
        if len(kept) > 1:
            levels.append([group_of[folder] for folder in folders])
    return levels


def _by_repeated_name(samples: Sequence[Sample], stems: Sequence[str]) -> Groups:
    """`Jane_Doe` for `Jane_Doe_0001` and `Jane_Doe_happy_02`, but nothing for the counter `happy_001`."""
    class_sizes = Counter(sample.label for sample in samples)

    @cache
    def name_in(prefix: str) -> str | None:
        parts = [
            part
            for part in re.split(r"[\s._-]+", prefix)
            if part and not (folded(part) in _GENERIC or split_name(part) or canonical(part) in class_sizes)
        ]
        return "_".join(part for part in parts if canonical(part) != expression_in(part)) or None

    # After the number may come a tool's word, or whatever most names end in.
    spread = stems[:: 1 + len(stems) // 1000]
    ending, count = Counter(re.split(r"\d", stem)[-1] for stem in spread).most_common(1)[0]
    usual = re.escape(ending) if 2 * count > len(spread) else ""
    # Without a separator, only after a word: the digits at the end of a hash are no counter.
    numbered = re.compile(
        r"(?:(.*?)[\s._-]+(?:\(|f|fr|t|no?)?|((?:.*[\s._-])?[^\W\d_]{3,}))\d+\)?"
        rf"(?:{usual}|(?:[\s._-]+(?:{'|'.join(_PROCESSED)}))+)?",
        re.IGNORECASE,
    )
    matches = map(numbered.fullmatch, stems)
    names = [name_in(match[1] or match[2] or "") if match else None for match in matches]
    labels = defaultdict(set)
    for sample, name in zip(samples, names, strict=True):
        labels[name].add(sample.label)
    counters = {
        name
        for name, count in Counter(names).items()
        if 2 * count > sum(class_sizes[label] for label in labels[name])
    }
    return [None if name in counters else name for name in names]
