"""Valence and arousal, as sources write them."""

import math
from collections.abc import Sequence

from hla_vit.errors import UserError
from hla_vit.packing.readers.base import Source
from hla_vit.packing.tables import column_key

NO_CLASS = "unlabelled"
"""The one class of a pack that has only valence and arousal."""
_HEADINGS = (
    ("valence", "val", "valencemean", "meanvalence"),
    ("arousal", "aro", "arousalmean", "meanarousal"),
)
_NONE = -2  # AffectNet's mark for a face that was not rated.


def find_affect_columns(headings: Sequence[str]) -> list[int]:
    """Both, or none."""
    keys = list(map(column_key, headings))
    columns = [next((keys.index(name) for name in names if name in keys), -1) for names in _HEADINGS]
    return [] if -1 in columns else columns


def to_affect(texts: Sequence[str]) -> tuple[float, float] | None:
    try:
        valence, arousal = (float(text.replace(",", ".").replace("−", "-")) for text in texts)
    except ValueError:
        return None
    return (
        (valence, arousal) if math.isfinite(valence + arousal) and _NONE not in (valence, arousal) else None
    )


def settle_affect(source: Source) -> None:
    """Says how many images have the values. On another scale than -1 to 1 they cannot be kept."""
    rated = [sample.affect for sample in source.samples if sample.affect and not sample.problem]
    if not rated:
        return
    low, high = min(map(min, rated)), max(map(max, rated))
    has_classes = any(sample.label != NO_CLASS for sample in source.samples if not sample.problem)
    if low >= -1 and high <= 1:
        use = "both" if has_classes else "affect, since there are no classes"
        source.notes.append(
            f"{len(rated):,} images have a valence and arousal. Learn them with --model.predicts {use}."
        )
        return
    problem = f"Valence and arousal range from {low:g} to {high:g}, but must lie from -1 to 1."
    if not has_classes:
        raise UserError(f"{problem} Rescale the two columns.")
    source.samples = [sample._replace(affect=None) for sample in source.samples]
    source.notes.append(f"{problem} They are left out; rescale the two columns to keep them.")
