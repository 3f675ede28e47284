"""Which classes a pack has: --classes, and the refusal of labels that cannot be classes."""

import re
from collections import Counter
from collections.abc import Collection, Sequence

from hla_vit.errors import UserError, some
from hla_vit.packing.groups import CLIP, PERSON
from hla_vit.packing.labels import EXPRESSIONS, canonical, expression_in, in_class_order, number
from hla_vit.packing.readers.base import Sample, Source

_SHORTHANDS = {"7": EXPRESSIONS[:7], "8": EXPRESSIONS}


def _parse(text: str, present: Collection[str]) -> dict[str, str]:
    """The new name of each class that --classes keeps."""
    if text in _SHORTHANDS:
        return {name: name for name in _SHORTHANDS[text]}

    def known(written: str) -> str:
        if (name := canonical(written)) not in present:
            raise UserError(
                f"--classes names '{written.strip()}', but the source has "
                f"{some(in_class_order(present), 12)}. Keep classes with a,b, drop one with all,-c, "
                "or merge some with all,new=a+b."
            )
        return name

    entries = [entry.strip() for entry in text.split(",")]
    keeps_rest = "all" in entries or all(entry.startswith("-") for entry in entries)
    chosen: dict[str, str] = {}
    for entry in entries:
        new, equals, old = entry.rpartition("=")
        if equals and not canonical(new):
            raise UserError(f"--classes has '{entry}', which lacks a name before the '='. Add one.")
        if entry.startswith("-"):
            pairs = [(known(entry[1:]), "")]
        elif equals:
            pairs = [(known(part), canonical(new)) for part in old.split("+")]
        else:
            pairs = [] if entry == "all" else [(known(entry), known(entry))]
        for name, target in pairs:
            if chosen.setdefault(name, target) != target:
                raise UserError(f"--classes names '{name}' twice. Say once what becomes of it.")
    rest = {name: name for name in present} if keeps_rest else {}
    return {name: target for name, target in (rest | chosen).items() if target}


def select_classes(source: Source, asked: str | None) -> None:
    """Keeps, drops and merges classes, as the user or else the dataset's protocol says."""
    if not (text := asked or source.default_classes):
        return
    present = {sample.label for sample in source.samples if not sample.problem}
    if text == "8" and "contempt" not in present:
        raise UserError("--classes 8 keeps contempt, which this source lacks. Leave the option out.")
    names = _parse(text, present)
    changed = any(names.get(name) != name for name in present)
    reason = (
        "images outside the chosen classes"
        if asked
        else f"images outside the usual {text} classes, which --classes changes"
    )
    # An image without a label stays, to be listed as unusable.
    source.leave_out(lambda sample: reason if sample.label and sample.label not in names else None)
    if any(name != target for name, target in names.items()):
        source.samples = [sample._replace(label=names.get(sample.label, "")) for sample in source.samples]
    source.vote_columns = tuple(
        names.get(name, f"{name} (dropped)" if name in present else name) for name in source.vote_columns
    )
    if changed or source.default_classes:
        rule = f"{text} classes" if text in _SHORTHANDS else f"classes {text}"
        source.label_rule = rule if source.label_rule == "as given" else f"{source.label_rule}, {rule}"


def refuse_continuous(labels: Collection[str]) -> None:
    """For labels as written."""
    numeric = [
        label for label in labels if re.fullmatch(r"[-+]?\d*[.,]?\d+(e[-+]?\d+)?", label.strip().lower())
    ]
    if fractions := sorted(label for label in numeric if number(label) is None):
        raise UserError(
            f"The labels include continuous values ({some(fractions)}), but a pack needs classes. Choose "
            "another column with --label-column, or replace the values with the names of classes."
        )


def refuse_people(samples: Sequence[Sample]) -> None:
    """Refuses classes that look like people, clips or single images."""
    sizes = Counter(sample.label for sample in samples)
    if len(sizes) < 2 or any(map(expression_in, sizes)):
        return

    def most(count: int, total: int) -> bool:
        return count >= 0.8 * total

    stems = [canonical(sample.source.rpartition("/")[2].rpartition(".")[0]) for sample in samples]
    full_names = [name for name in sizes if re.fullmatch(r"[^\W\d_]+([ _][^\W\d_][^\d_ ]*){1,2}", name)]
    named_after_class = sum(
        stem.startswith(sample.label) for stem, sample in zip(stems, samples, strict=True)
    )
    expressions = Counter(map(expression_in, stems))
    if most(sum(bool(PERSON.fullmatch(name) or CLIP.fullmatch(name)) for name in sizes), len(sizes)):
        evidence = "are named like people or clips"
    elif (
        len(sizes) > 3
        and most(len(full_names), len(sizes))
        and (len(sizes) > 20 or most(named_after_class, len(stems)))
    ):
        evidence = "are named like people"
    elif len(expressions.keys() - {None}) > 1 and most(len(stems) - expressions[None], len(stems)):
        evidence = "are not the expressions that the file names mention"
    elif len(sizes) > 20 and most(list(sizes.values()).count(1), len(sizes)):
        evidence = "have one image each"
    else:
        return
    raise UserError(
        f"The classes would be {some(sorted(sizes))}, which {evidence}. If the label is in the file names, "
        "give --label-pattern; if it is in a table, pack that with --label-column. If these really are the "
        "classes, confirm with --classes all."
    )
