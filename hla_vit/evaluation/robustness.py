"""Robustness as numbers: the field's occlusion and pose lists, and seeded synthetic tests."""

import math
import re
from collections import defaultdict
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hla_vit.data.augment import cover, warp
from hla_vit.data.faces import FER2013_FRAMING, Framing
from hla_vit.data.index import Split
from hla_vit.errors import UserError, some
from hla_vit.evaluation.scoring import Distortion


def _stem(name: str) -> str:
    parts = PurePosixPath(name.lower().replace("\\", "/")).parts or ("",)
    # AffectNet's lists put the image's hash in a folder's place.
    part = next((part for part in parts if re.match(r"[0-9a-f]{32}", part)), parts[-1])
    return re.sub(r"(_aligned)?(\.[a-z]{3,4})?$", "", part)


def listed_rows(path: Path, split: Split) -> tuple[np.ndarray, dict[str, Any]]:
    """The rows that a list names, and how well it matched."""
    rows_of = defaultdict(list)
    for row, source in enumerate(split.columns("source")["source"].to_pylist()):
        for key in {source.lower(), _stem(source)}:
            rows_of[key].append(row)
    lines = path.read_text("utf-8-sig", "replace").splitlines()
    entries = list(dict.fromkeys(filter(None, (line.strip().strip(",;") for line in lines))))
    rows, matched = set(), 0
    for entry in entries:
        name = re.split(r"[\s,;]", entry)[0].strip('"')
        # `1_fer0034656.png` starts with its label.
        keys = (
            entry.lower().replace("\\", "/"),
            name.lower(),
            _stem(entry),
            _stem(name),
            re.sub(r"^\d+_(?=fer)", "", _stem(name)),
        )
        if found := next((rows_of[key] for key in keys if key in rows_of), None):
            rows.update(found)
            matched += 1
    if not rows:
        sources = split.columns("source")["source"][:2].to_pylist()
        raise UserError(
            f"None of the {len(entries):,} entries of {path} ({some(entries, 2)}) names an image of "
            f"{split.names[0]} ({some(sources)}). Check that the list is for this dataset, release and "
            "--split."
        )
    return np.array(sorted(rows)), {"file": path.name, "entries": len(entries), "matched": matched}


def distortions(split: Split, seed: int) -> dict[str, Distortion]:
    """Each image's draws depend on its row alone, so batches and subsets don't change them."""
    draws = torch.from_numpy(np.random.RandomState(seed).rand(len(split), 2)).float()
    framing = Framing.recorded(split.pack.manifest["framing"]) or FER2013_FRAMING
    eyes_to_mouth = 0.37 * framing.face_height
    band = 0.6 * eyes_to_mouth

    def covering(rectangle: Any) -> Distortion:
        def distort(images: Tensor, rows: np.ndarray) -> Tensor:
            first, second = draws[rows].to(images.device).unbind(1)
            return cover(images, *(edge + torch.zeros_like(first) for edge in rectangle(first, second)))

        return distort

    def rotating(degrees: float) -> Distortion:
        def distort(images: Tensor, rows: np.ndarray) -> Tensor:
            sign = 1 - 2 * draws[rows, 0].to(images.device).round()
            return warp(
                images, images.shape[-1], sign * math.radians(degrees), sign.abs(), 0 * sign, 0 * sign
            )

        return distort

    eyes, mouth = (framing.centre_y + sign * eyes_to_mouth / 2 - band / 2 for sign in (-1, 1))
    return {
        "eyes covered": covering(lambda *_: (0, eyes, 1, band)),
        "mouth covered": covering(lambda *_: (0, mouth, 1, band)),
        "one side covered": covering(lambda side, _: (side.round() / 2, 0, 0.5, 1)),
        "random patch covered": covering(lambda x, y: (0.6 * x, 0.6 * y, 0.4, 0.4)),
        "rotated 15°": rotating(15),
        "rotated 30°": rotating(30),
    }
