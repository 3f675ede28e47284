"""What a pack says about itself, so that its labels and counts can be checked by eye."""

import csv
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from PIL import Image, ImageDraw

from hla_vit.data.index import CONTACT_SHEET_FILE, SKIPPED_FILE, Pack, Split
from hla_vit.errors import some
from hla_vit.packing.labels import SPLITS, expression_in
from hla_vit.packing.readers.base import Sample
from hla_vit.packing.shards import storable
from hla_vit.text import spreadsheet_text

# Images in train, val and test as released; None where the release has no such split.
_OFFICIAL: dict[tuple[str, str], tuple[int, int | None, int]] = {
    ("ferplus", "majority, fer2013new.csv"): (25_060, 3_199, 3_153),
    ("ferplus", "majority, label.csv"): (25_045, 3_191, 3_137),
    ("ferplus", "plurality, fer2013new.csv"): (28_389, 3_553, 3_546),
    ("ferplus", "plurality, label.csv"): (28_385, 3_555, 3_545),
    ("fer2013", "as given"): (28_709, 3_589, 3_589),
    ("rafdb", "as given"): (12_271, None, 3_068),
    ("affectnet", "7 classes"): (283_901, None, 3_500),
    ("affectnet", "8 classes"): (287_651, None, 4_000),
}
TITLES = {
    "ferplus": "FERPlus",
    "fer2013": "FER2013",
    "rafdb": "RAF-DB",
    "rafdb-compound": "RAF-DB compound",
    "affectnet": "AffectNet",
    "ck+": "CK+",
    "jaffe": "JAFFE",
    "kdef": "KDEF",
    "expw": "ExpW",
}
_THUMBNAIL, _PER_CLASS, _CAPTION, _SHEET_CLASSES = 64, 16, 130, 100
SHEET_WIDTH = _CAPTION + _PER_CLASS * _THUMBNAIL
SKIPPED_COLUMNS = ("source", "split", "label", "reason", "kind", "line")


def against_official(manifest: dict[str, Any]) -> str | None:
    if not (official := _OFFICIAL.get((manifest["dataset"], manifest["label_rule"]))):
        return None
    train, val, test = (sum(manifest["counts"][split].values()) for split in SPLITS)
    ours = (train, val, test) if official[1] else (train + val, None, test)
    theirs, found = (
        " / ".join(f"{count:,}" for count in counts if count is not None) for counts in (official, ours)
    )
    title, splits = (
        TITLES[manifest["dataset"]],
        "train / val / test" if official[1] else "train with val / test",
    )
    if ours == official:
        return f"The counts match {title}'s official {theirs} ({splits})."
    # Even the official downloads lack a file or two.
    close = all(abs((a or 0) - (b or 0)) <= 0.001 * (b or 0) for a, b in zip(ours, official, strict=True))
    verdict = "a few images differ" if close else f"scores on this pack are not {title} scores"
    return f"The counts are {found}, not {title}'s official {theirs} ({splits}): {verdict}."


def findings(pack: Pack) -> list[str]:
    manifest = pack.manifest
    lines = [*manifest["notes"], against_official(manifest), *_about_splits(pack)]
    if not any(map(expression_in, pack.classes)) and len(pack.classes) > 1:
        lines.append("None of the classes is a known expression. Check that they are the labels you mean.")
    if manifest["format"] > 1:
        lines += _about_groups(manifest)
    lines += [*_about_copies(pack), *_about_totals(pack)]
    if manifest["balance"] and pack.count("train"):
        lines.append("Training will draw each class equally often.")
    return [line for line in lines if line]


def _about_splits(pack: Pack) -> Iterator[str]:
    manifest = pack.manifest
    if carved := manifest["carved"]:
        splits, way = " or ".join(carved["splits"]), "balanced, " if manifest["balance"] else ""
        yield (
            f"The source has no {splits} split: {' and '.join(carved['splits'])} came out of train "
            f"({way}seed {carved['seed']}). --train.include_val true takes val back for a final run."
        )
        for split in carved["splits"]:
            if absent := [name for name, count in manifest["counts"][split].items() if not count]:
                yield f"There is no {some(absent, 8)} in {split}: too few distinct images or groups have it."
    if not pack.count("train"):
        yield "The source has no train split, so this pack is only for scoring. --resplit carves all three."
    elif not pack.count("test"):
        yield "The pack has no test split, so runs report only val, on which their epoch is chosen."


def _about_groups(manifest: dict[str, Any]) -> Iterator[str]:
    if not (groups := manifest["groups"]):
        advice = " If a person or clip has several images, give --group-column or --group-pattern."
        yield "No groups, such as people or clips, are known." + (advice if manifest["carved"] else "")
        return
    line = (
        f"There are {groups['count']:,} groups, such as {some(groups['examples'])}, from {groups['origin']}."
    )
    if groups["ungrouped_images"]:
        line += f" {groups['ungrouped_images']:,} images are in none."
    if manifest["carved"]:
        line += " No carved split divides a group."
    yield line
    for split, shared in groups["also_in_train"].items():
        if shared:
            yield (
                f"{shared:,} of the {groups['by_split'][split]:,} groups in the source's {split} split have "
                "the name of a group in train. If they are the same people, --resplit keeps them apart."
            )


def _about_copies(pack: Pack) -> Iterator[str]:
    exact = pack.manifest.get("exact_copies_of_train")
    for split, copies in pack.manifest["copies_of_train"].items():
        if pack.count(split) and pack.count("train"):
            kinds = f"{exact[split]:,} exact, {copies - exact[split]:,} near" if exact else "exact ones only"
            share = f"{copies:,} of {pack.count(split):,}"
            yield f"{share} {split} images are copies of training images ({kinds})."


def _about_totals(pack: Pack) -> Iterator[str]:
    manifest, listing = pack.manifest, pack.folder / SKIPPED_FILE
    left_out = manifest.get("left_out", {})
    for reason, count in left_out.items():
        yield f"{count:,} left out: {reason}."
    if manifest["skipped"]:
        yield f"{manifest['skipped']:,} images were skipped as unusable."
    if manifest["format"] > 1:
        yield (
            f"Of {manifest['found']:,} rows and files, {sum(map(pack.count, SPLITS)):,} are packed, "
            f"{manifest['skipped']:,} skipped and {sum(left_out.values()):,} left out."
        )
    if left_out or manifest["skipped"]:
        yield f"{listing} lists each with its reason."


def write_skipped(folder: Path, unusable: Sequence[Sample], left_out: Sequence[Sample]) -> None:
    with (folder / SKIPPED_FILE).open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        writer.writerow(SKIPPED_COLUMNS)
        for kind, samples in ("unusable", unusable), ("left out", left_out):
            for sample in samples:
                row = (
                    sample.source,
                    sample.split,
                    sample.label,
                    sample.left_out or sample.problem,
                    kind,
                    sample.line,
                )
                writer.writerow(spreadsheet_text(storable(str(value or ""))) for value in row)


def shown_split(pack: Pack) -> Split:
    """Train, or all there is in a pack that is only for scoring."""
    return pack.split("train") if pack.count("train") else pack.split("val", "test")


def write_contact_sheet(pack: Pack) -> None:
    """A row of random training images for each class."""
    train, classes = shown_split(pack), pack.classes[:_SHEET_CLASSES]
    sheet = Image.new("RGB", (SHEET_WIDTH, len(classes) * _THUMBNAIL), "white")
    for label, name in enumerate(classes):
        top = label * _THUMBNAIL
        ImageDraw.Draw(sheet).text((6, top + 22), name.partition("\n")[0][:16], "black", font_size=16)
        for column, image in enumerate(train.sample(_PER_CLASS, label)):
            sheet.paste(image.resize((_THUMBNAIL,) * 2), (_CAPTION + column * _THUMBNAIL, top))
    sheet.save(pack.folder / CONTACT_SHEET_FILE)
