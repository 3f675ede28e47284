"""The YuNet face detector in onnxruntime, which gives OpenCV's detections in about half its time."""

from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from PIL import Image

_STRIDES = (8, 16, 32)
_OUTPUTS = [f"{kind}_{stride}" for stride in _STRIDES for kind in ("cls", "obj", "bbox", "kps")]
_SAME_BOX = 0.3
# The way to the declared shapes in ONNX's schema: each message's fields, with their numbers and types.
_SCHEMA: dict[str, dict[str, tuple[int, str]]] = {
    "Model": {"graph": (7, "Graph")},
    "Graph": {"input": (11, "Value"), "output": (12, "Value"), "value_info": (13, "Value")},
    "Value": {"type": (2, "Type")},
    "Type": {"tensor_type": (1, "Tensor")},
    "Tensor": {"shape": (2, "Shape")},
    "Shape": {},
}


def _without_shapes(content: bytes) -> bytes:
    """YuNet's file declares one size of picture, but its layers take any multiple of the largest stride.

    Importing `onnx` for this would add 0.7 s to a command. protobuf keeps the fields that it is not told of.
    """
    schema = descriptor_pb2.FileDescriptorProto(name="shapes.proto")
    for name, fields in _SCHEMA.items():
        message = schema.message_type.add(name=name)
        for field, (number, kind) in fields.items():
            label = "LABEL_REPEATED" if kind == "Value" else "LABEL_OPTIONAL"
            message.field.add(name=field, number=number, label=label, type="TYPE_MESSAGE", type_name=kind)
    (pool := descriptor_pool.DescriptorPool()).Add(schema)
    model: Any = message_factory.GetMessageClass(pool.FindMessageTypeByName("Model")).FromString(content)
    for value in (*model.graph.input, *model.graph.output, *model.graph.value_info):
        value.type.tensor_type.ClearField("shape")
    return model.SerializeToString()


class YuNet:
    """Each call uses one core, and several threads may call at once."""

    def __init__(self, file: Path) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 3
        options.enable_mem_pattern = False  # It would keep a plan for every size of picture.
        graph = _without_shapes(file.read_bytes())
        self._session = onnxruntime.InferenceSession(graph, options, ["CPUExecutionProvider"])
        self._input = self._session.get_inputs()[0].name
        if missing := set(_OUTPUTS) - {output.name for output in self._session.get_outputs()}:
            raise ValueError(f"it lacks the output {min(missing)}")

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
