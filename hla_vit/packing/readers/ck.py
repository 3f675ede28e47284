"""CK+: `S005_001_00000011.png` is the person, the clip and the frame. A clip goes from neutral to peak."""

import re
from collections import defaultdict
from pathlib import Path

from hla_vit.errors import UserError
from hla_vit.packing.labels import ORDERS
from hla_vit.packing.readers.base import PackOptions, Sample, Source
from hla_vit.packing.readers.names import NamedFiles
from hla_vit.packing.readers.tree import Tree
from hla_vit.registry import register

_PEAK_FRAMES = 3


def _expression(path: Path) -> str:
    """The file holds one number, written as 3.0000000e+00."""
    try:
        return ORDERS["ck+"][round(float(path.read_bytes()))]
    except (ValueError, KeyError, OverflowError):
        raise UserError(f"{path} does not hold a number from 0 to 7. Correct or remove it.") from None


@register("reader", "ck+")
class CohnKanade(NamedFiles):
    rank = 10
    dataset = "ck+"
    pattern = r"(?P<clip>(?P<group>S\d{3})_\d{3})_(?P<frame>\d{8})"

    def _label_files(self, tree: Tree) -> dict[str, str]:
        names = [name for name in tree.tables if name.lower().endswith("_emotion.txt")]
        return {match["clip"].upper(): name for name, match in self.matches(names).items()}

    def recognises(self, tree: Tree, options: PackOptions) -> bool:
        # The original folders without their labels count too, so that the error says what is missing.
        in_clip_folders = (re.search(r"(^|/)(S\d{3})/(\d{3})/\2_\3_", name) for name in tree.images)
        return bool(tree.images and (self._label_files(tree) or all(in_clip_folders)))

    def read(self, tree: Tree, options: PackOptions) -> Source:
        label_files, clips = self._label_files(tree), defaultdict(list)
        if not label_files:
            raise UserError(
                f"{tree.source} lacks CK+'s Emotion folder. Unzip Emotion_labels.zip beside the images."
            )
        for name, match in self.matches(tree.images).items():
            clips[match["clip"].upper()].append((int(match["frame"]), name))
        samples = []
        for clip, frames in clips.items():
            peak = _expression(Path(tree.path(label_files.pop(clip)))) if clip in label_files else ""
            for position, (frame, name) in enumerate(sorted(frames)):
                label = (
                    "neutral"
                    if frame == 1 and len(frames) > 1
                    else peak
                    if position >= len(frames) - _PEAK_FRAMES
                    else ""
                )
                left_out = (
                    "frames of clips without a label"
                    if not peak
                    else None
                    if label
                    else "frames before a clip's peak"
                )
                samples.append(Sample(name, None, label, tree.path(name), left_out=left_out))
        samples += [Sample(name, None, "", "", problem="missing file") for name in label_files.values()]
        notes = [f"Each labelled clip gives its last {_PEAK_FRAMES} frames, and its first as neutral."]
        if not options.detect:
            notes.append("CK+'s frames show the head and shoulders; --detect crops the faces.")
        return Source(self.dataset, samples, label_rule="first and last three frames", notes=notes)
