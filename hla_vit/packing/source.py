"""From a location to samples with their classes, splits and groups. Every reader shares these steps."""

import os
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

from hla_vit.errors import UserError, some
from hla_vit.outputs import check_apart
from hla_vit.packing.affect import settle_affect
from hla_vit.packing.classes import refuse_continuous, refuse_people, select_classes
from hla_vit.packing.groups import find_groups
from hla_vit.packing.labels import EXPRESSIONS, canonical, names_for, number, parse_order
from hla_vit.packing.readers.base import READER_OPTIONS, PackOptions, Reader, Sample, Source, flag
from hla_vit.packing.readers.tree import Tree
from hla_vit.packing.split_lists import listed_splits
from hla_vit.packing.splits import HELD_OUT, places, split_name, split_prefix, splits_of_files
from hla_vit.packing.tables import folder_name
from hla_vit.registry import parts

_NESTED_ARCHIVES = 3  # RAF-DB comes as a zip that holds zips.
# By how a problem's text starts. Any other is taken for damage.
_REMEDIES = {
    "its split": "write train, val or test in the split column, or carve new splits with --resplit",
    "no label": "give each row a label, in a column that is headed label or named with --label-column",
    "no face box": "give each row a box of four numbers, or ignore the boxes with --box-columns none",
    "its rows conflict": "keep one row for each image",
    "its row has": "give each row one cell for each column",
    "its votes": "write each vote as a number",
    "not in a class folder": "move each image into a class folder",
    "--label-pattern": "widen --label-pattern",
}


def readers() -> dict[str, Reader]:
    """Ours and plug-ins', in the order in which they are tried."""
    ordered = sorted(parts("reader").items(), key=lambda item: (item[1].rank, item[0]))
    return {name: reader() for name, reader in ordered}


def read_source(location: str, options: PackOptions, scratch: Path, out: Path) -> Source:
    tree = Tree(location, scratch)
    name, reader = _choose_reader(tree, options)
    for option in sorted(options.given() & READER_OPTIONS - set(reader.options)):
        raise UserError(
            f"{flag(option)} does not apply to {tree.source}, which is read as '{name}'. Leave it out, or "
            "choose another layout with --format."
        )
    source = reader.read(tree, options)
    _check_inputs_apart(out, tree, source)
    _list_unread_files(source, tree)
    source.leave_out(lambda sample: sample.left_out)
    _settle_splits(source, tree, options)
    _settle_repeats(source)
    if not source.samples:
        raise UserError(f"{tree.source} holds no labelled images in the {name} layout. Check --format.")
    if all(sample.problem for sample in source.samples):
        check_skipped(source.samples, dict(enumerate(sample.problem or "" for sample in source.samples)), 0)
    for each in readers().values():
        each.adopt(source, tree, options)
    _name_labels(source, options)
    if not options.classes:
        refuse_people([sample for sample in source.samples if not sample.problem])
    select_classes(source, str(options.classes) if options.classes else None)
    if not source.samples:
        raise UserError(f"--classes leaves no image of {tree.source}. Choose classes that it has.")
    settle_affect(source)
    find_groups(source, options)
    _finish_splits(source, options)
    return source


def check_skipped(samples: Sequence[Sample], skipped: Mapping[int, str], max_skipped: float) -> None:
    if 100 * len(skipped) > max_skipped * len(samples):
        examples = (f"{samples[position].source}: {why}" for position, why in skipped.items())
        remedies = list(dict.fromkeys(map(_remedy, skipped.values())))
        if "missing file" in skipped.values():
            remedies.append("give the folder of the images with --images")
        if len(skipped) < len(samples):
            remedies.append(f"allow more than {max_skipped:g}% with --max-skipped PERCENT")
        advice = ", or ".join(remedies)
        raise UserError(
            f"At least {len(skipped):,} of {len(samples):,} images cannot be used ({some(examples)}). "
            f"{advice[0].upper()}{advice[1:]}."
        )


def _remedy(problem: str) -> str:
    known = (remedy for start, remedy in _REMEDIES.items() if problem.startswith(start))
    return next(known, "check that the download is whole")


def _choose_reader(tree: Tree, options: PackOptions) -> tuple[str, Reader]:
    known = readers()
    if options.format not in ("auto", *known):
        raise UserError(f"--format '{options.format}' is unknown. Choose one of {', '.join(known)}.")

    def recognised() -> str | None:
        return next((name for name, reader in known.items() if reader.recognises(tree, options)), None)

    forced = known.get(options.format)
    name = options.format if forced and forced.recognises(tree, options) else recognised()
    for _ in range(_NESTED_ARCHIVES):
        # Beside a dataset, an archive may be a backup. It is a part only if its name says so.
        if (forced and forced.reads_archives) or not tree.unpack_archives(only_parts=name is not None):
            break
        name = recognised()
    if forced and (not forced.names_dataset or forced.recognises(tree, options)):
        return options.format, forced
    if name:
        return name, known[name]
    raise UserError(
        f"{tree.source} holds no dataset that hla-vit knows (it has {some(tree.names) or 'no files'}). "
        "Give class folders, a table of paths and labels, or a known dataset with its images. "
        "If the labels are in the file names, give --label-pattern."
    )


def _check_inputs_apart(out: Path, tree: Tree, source: Source) -> None:
    """Links, and the paths in a label file, can lead anywhere."""
    files = {sample.file for sample in source.samples if sample.file and isinstance(sample.file, str)}
    inside = os.path.realpath(out.expanduser()) + os.sep
    folders = {file.rpartition(os.sep)[0] for file in files}
    held = [folder for folder in folders if (os.path.realpath(folder) + os.sep).startswith(inside)]
    links = [link for each in tree.trees for link in each.links if not each.is_surroundings or link in files]
    check_apart(out, [*held, *links])


def _list_unread_files(source: Source, tree: Tree) -> None:
    used = {sample.file for sample in source.samples}
    for each in tree.trees:
        for name, why in each.unread(used):
            source.left_out.append(Sample(name, None, "", "", left_out=why))


def _settle_splits(source: Source, tree: Tree, options: PackOptions) -> None:
    """Where the reader gave no split, the folders may, or else lists, file names or the source's name."""
    samples = source.samples
    if not all(sample.split for sample in samples):
        found = places(sample.source.rpartition("/")[0] for sample in samples)
        splits = [sample.split or found[sample.source.rpartition("/")[0]].split for sample in samples]
        if not any(splits):
            splits = listed_splits(tree, [sample.source for sample in samples], options.resplit)
        if not any(splits):
            splits = splits_of_files([sample.source for sample in samples])
        if not any(splits) and all(split_prefix(sample.source) for sample in samples if not sample.problem):
            splits = [split_prefix(sample.source) for sample in samples]
        if not any(splits) and split_name(tree.name) == "test":
            splits = ["test"] * len(samples)
        if any(splits):
            source.samples = [
                sample._replace(split=split) for sample, split in zip(samples, splits, strict=True)
            ]
    _settle_held_out(source)
    labels = defaultdict(set)
    for sample in source.samples:
        labels[sample.split].add(sample.label)
    for split in ("val", "test"):
        names = {canonical(label) for label in labels[split]} - {""}
        others = {canonical(label) for other in labels if other != split for label in labels[other]} - {""}
        placeholder = len(names) == 1 and not names & {*others, *EXPRESSIONS}  # As in test/unknown/.
        if others and labels[split] and (not names or placeholder):
            reason = f"images of the source's {split} split, which has no labels"
            source.leave_out(lambda sample: reason if sample.split == split else None)  # noqa: B023


def _settle_held_out(source: Source) -> None:
    """A split such as `eval` is test, or val beside a test. Alone, or beside both, it is no split."""
    splits = {sample.split for sample in source.samples}
    if HELD_OUT not in splits:
        return
    lacking = [split for split in ("test", "val") if split not in splits]
    meant = lacking[0] if lacking and splits - {HELD_OUT, None} else None
    source.samples = [
        sample._replace(split=meant) if sample.split == HELD_OUT else sample for sample in source.samples
    ]
    if meant:
        source.notes.append(
            f"The source's held-out images, which it calls neither val nor test, are {meant}."
        )


def _settle_repeats(source: Source) -> None:
    """One sample for each face. Rows that disagree make it unusable, and a photo's faces are numbered."""
    samples = source.samples
    if len({sample.file for sample in samples}) == len(samples):
        return
    first_rows: dict[object, int] = {}
    for position, sample in enumerate(samples):
        if (
            sample.problem
            or (first := first_rows.setdefault((sample.file, sample.box), position)) == position
        ):
            continue
        earlier = samples[first]
        claims = [(canonical(each.label), each.split, each.group) for each in (earlier, sample)]
        if claims[0] != claims[1] and not earlier.problem:
            said = (
                " ".join(filter(None, claim)) + (f" on line {each.line}" if each.line else "")
                for claim, each in zip(claims, (earlier, sample), strict=True)
            )
            samples[first] = earlier._replace(problem=f"its rows conflict: {' and '.join(said)}")
        samples[position] = sample._replace(left_out="rows that repeat an image")
    source.leave_out(lambda sample: sample.left_out)
    faces, seen = (
        Counter(sample.file for sample in source.samples if sample.box and sample.file),
        Counter[object](),
    )
    for position, sample in enumerate(source.samples):
        if sample.box and faces[sample.file] > 1:
            source.samples[position] = sample._replace(source=f"{sample.source}#{seen[sample.file]}")
            seen[sample.file] += 1


def _name_labels(source: Source, options: PackOptions) -> None:
    order = parse_order(options.labels) if options.labels else source.order
    if source.may_contradict_folders:
        _settle_against_folders(source, options, order)
    written = {sample.label for sample in source.samples if not sample.problem}
    refuse_continuous(written)
    if options.labels and all(number(label) is None for label in written):
        raise UserError(
            f"--labels gives names to numbers, but the labels are names already ({some(sorted(written))}). "
            "Leave it out; --classes renames classes."
        )
    names = names_for(written, order)
    for label in {sample.label for sample in source.samples} - written:
        names[label] = (order or {}).get(number(label), canonical(label))  # type: ignore[arg-type]
    source.samples = [sample._replace(label=names[sample.label]) for sample in source.samples]


def _settle_against_folders(source: Source, options: PackOptions, order: Mapping[int, str] | None) -> None:
    """Where a table's images lie in class folders too, the two agree or the user says which is right."""
    folders = [folder_name(sample.source) for sample in source.samples]
    labels = {sample.label for sample in source.samples if not sample.problem}
    known = set(map(canonical, labels))
    numbered = {folder for folder in set(folders) if number(folder) is not None}
    classes = {folder for folder in set(folders) - numbered if canonical(folder) in {*known, *EXPRESSIONS}}
    # Numbered folders may be people or batches; they are classes if they use the labels' numbers.
    if numbered and set(map(canonical, numbered)) <= known | set(map(str, order or ())):
        classes |= numbered
    if options.trust and not classes:
        raise UserError("--trust does not apply, because the images are not in class folders. Leave it out.")
    if not classes or options.trust == "table":
        return
    pairs = list(zip(source.samples, folders, strict=True))
    if options.trust == "folders":
        source.samples = [
            sample._replace(label=folder, problem=None if sample.problem == "no label" else sample.problem)
            if folder in classes
            else sample
            for sample, folder in pairs
        ]
        return
    refuse_continuous(labels)
    names = names_for(classes | labels, order)
    if clashes := [
        f"{sample.source} is listed as {names[sample.label]}"
        for sample, folder in pairs
        if folder in classes and not sample.problem and names[folder] != names[sample.label]
    ]:
        raise UserError(
            f"The labels contradict the class folders for {len(clashes):,} images ({some(clashes, 2)}). "
            "Say which is right with --trust table or --trust folders."
        )


def _finish_splits(source: Source, options: PackOptions) -> None:
    usable = [sample for sample in source.samples if not sample.problem]
    splits = {sample.split for sample in usable}
    if options.resplit:
        if splits in ({None}, {"train"}) and not source.has_split_column:
            raise UserError("--resplit does not apply, because the source has no val or test. Leave it out.")
        source.samples = [sample._replace(split=None) for sample in source.samples]
        source.notes.append("The source's own splits are ignored, as --resplit asks.")
    elif None in splits and len(splits) > 1:
        outside = [sample.source for sample in usable if not sample.split]
        raise UserError(
            f"Some images belong to train, val or test, but {len(outside):,} belong to none "
            f"({some(outside)}). Give every image a split called train, val or test, or ignore the splits "
            "with --resplit."
        )
    elif splits == {"val"}:
        source.samples = [sample._replace(split="test") for sample in source.samples]
        source.notes.append("The source is only a validation set, which is packed as test.")
