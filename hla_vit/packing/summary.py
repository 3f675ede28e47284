"""What a pack says about itself, so that its labels and counts can be checked by eye."""

import csv
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from PIL import Image, ImageDraw

from hla_vit.data.index import CONTACT_SHEET_FILE, SKIPPED_FILE, Pack
from hla_vit.packing.labels import SPLITS
from hla_vit.packing.readers.base import Sample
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
TITLES = {"ferplus": "FERPlus", "fer2013": "FER2013", "rafdb": "RAF-DB", "affectnet": "AffectNet"}
_THUMBNAIL, _PER_CLASS, _CAPTION, _SHEET_CLASSES = 64, 16, 130, 100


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
    lines = [*manifest["notes"], against_official(manifest)]
    if carved := manifest["carved"]:
        splits, way = " or ".join(carved["splits"]), "balanced" if manifest["balance"] else "stratified"
        lines.append(
            f"The source has no {splits} split: {' and '.join(carved['splits'])} came out of train "
            f"({way}, seed {carved['seed']}). --train.include_val true takes val back for a final run."
        )
    if not pack.count("test"):
        lines.append("The source has no test split, so runs report only val, on which their epoch is chosen.")
    for split, copies in manifest["copies_of_train"].items():
        if pack.count(split):
            lines.append(f"{copies:,} of {pack.count(split):,} {split} images are copies of training images.")
    if manifest["skipped"]:
        lines.append(f"{manifest['skipped']:,} images were skipped; {pack.folder / SKIPPED_FILE} says why.")
    if manifest["balance"]:
        lines.append("Training will draw each class equally often.")
    return [line for line in lines if line]


def write_skipped(folder: Path, skipped: Sequence[tuple[Sample, str]]) -> None:
    with (folder / SKIPPED_FILE).open("w", newline="", encoding="utf-8", errors="backslashreplace") as file:
        rows = ((sample.source, sample.split or "", sample.label, why) for sample, why in skipped)
        writer = csv.writer(file)
        writer.writerow(("source", "split", "label", "reason"))
        writer.writerows(map(spreadsheet_text, row) for row in rows)


def write_contact_sheet(pack: Pack) -> None:
    """A row of random training images for each class."""
    train, classes = pack.split("train"), pack.classes[:_SHEET_CLASSES]
    sheet = Image.new("RGB", (_CAPTION + _PER_CLASS * _THUMBNAIL, len(classes) * _THUMBNAIL), "white")
    for label, name in enumerate(classes):
        top = label * _THUMBNAIL
        ImageDraw.Draw(sheet).text((6, top + 22), name.partition("\n")[0][:16], "black", font_size=16)
        for column, image in enumerate(train.sample(_PER_CLASS, label)):
            sheet.paste(image.resize((_THUMBNAIL,) * 2), (_CAPTION + column * _THUMBNAIL, top))
    sheet.save(pack.folder / CONTACT_SHEET_FILE)
