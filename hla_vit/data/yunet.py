"""The YuNet face detector in onnxruntime, which gives OpenCV's detections in about half its time."""

from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from PIL import Image

_STRIDES = (8, 16, 32)
_OUTPUTS = [f"{kind}_{stride}" for stride in _STRIDES for kind in ("cls", "obj", "bbox", "kps")]
_SAME_BOX = 0.3


class YuNet:
    """Each call uses one core, and several threads may call at once."""

    def __init__(self, file: Path) -> None:
        model = onnx.load_model(file, "protobuf", load_external_data=False)
        if missing := set(_OUTPUTS) - {output.name for output in model.graph.output}:
            raise ValueError(f"it lacks the output {min(missing)}")
        # The file declares one size of picture, but its layers take any multiple of the largest stride.
        del model.graph.value_info[:]
        for value in (model.graph.input[0], *model.graph.output):
            value.type.tensor_type.ClearField("shape")
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 3
        options.enable_mem_pattern = False  # It would keep a plan for every size of picture.
        self._input = model.graph.input[0].name
        self._session = onnxruntime.InferenceSession(
            model.SerializeToString(), options, ["CPUExecutionProvider"]
        )

    def detect(self, image: Image.Image, margin: int, min_score: float) -> tuple[np.ndarray, np.ndarray]:
        """Each face's two corners and five landmarks as (face, 7, 2), and its score.

        The detector sees the image inside a black margin.
        """
        width, height = (side + 2 * margin + -(side + 2 * margin) % _STRIDES[-1] for side in image.size)
        canvas = np.zeros((1, 3, height, width), np.float32)
        for plane, band in zip(canvas[0], "BGR", strict=True):
            values = np.asarray(image if image.mode == "L" else image.getchannel(band))
            plane[margin : margin + image.height, margin : margin + image.width] = values
        outputs = iter(self._session.run(_OUTPUTS, {self._input: canvas}))
        all_points, all_scores = [], []
        for stride in _STRIDES:
            is_face, is_object, boxes, landmarks = (next(outputs)[0] for _ in range(4))
            scores = np.sqrt(is_face.clip(0, 1) * is_object.clip(0, 1))[:, 0]
            found = np.flatnonzero(scores >= min_score)
            cells = np.stack([found % (width // stride), found // (width // stride)], 1)[:, None]
            centres, halves = boxes[found, None, :2], np.exp(boxes[found, None, 2:]) / 2
            offsets = [centres - halves, centres + halves, landmarks[found].reshape(-1, 5, 2)]
            all_points.append((cells + np.concatenate(offsets, 1)) * stride)
            all_scores.append(scores[found])
        points, scores = np.concatenate(all_points), np.concatenate(all_scores).astype(float)
        kept = _best_of_overlapping(points[:, 0], points[:, 1], scores)
        return points[kept] - margin, scores[kept]


def _best_of_overlapping(starts: np.ndarray, ends: np.ndarray, scores: np.ndarray) -> list[int]:
    """Non-maximum suppression, on whole pixels as in OpenCV."""
    starts, sizes = np.trunc(starts), np.trunc(ends - starts)
    ends, areas = starts + sizes, sizes.prod(1)
    order = np.argsort(-scores, kind="stable")
    waiting, kept = order[np.isfinite(areas[order])], []
    while len(waiting):
        best, waiting = waiting[0], waiting[1:]
        kept.append(best)
        sides = np.minimum(ends[waiting], ends[best]) - np.maximum(starts[waiting], starts[best])
        common = sides.clip(0).prod(1)
        waiting = waiting[common <= _SAME_BOX * (areas[waiting] + areas[best] - common)]
    return kept
