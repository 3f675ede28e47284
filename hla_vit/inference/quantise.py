"""An ONNX file with int8 convolutions, kept only if it is faster and nearly as accurate."""

import logging
import tempfile
import timeit
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
import onnxruntime
from onnxruntime import quantization

from hla_vit.data.index import Pack, Split
from hla_vit.errors import UserError
from hla_vit.evaluation.scoring import labels_among, predicted_classes
from hla_vit.files import replacing
from hla_vit.inference.export import check_destination, export_onnx
from hla_vit.model.saved import TrainedModel
from hla_vit.model.timm_backbone import TransformerBackbone
from hla_vit.outputs import MARK

MOST_POINTS_LOST = 0.3
_CALIBRATION_IMAGES, _BATCH = 512, 16
_REMEDY = "Export it without --int8."


class Figures(NamedTuple):
    accuracy: float
    """On val."""
    milliseconds: float
    """For one face on one core."""

    def __str__(self) -> str:
        return f"{self.accuracy:.2%} on val and {self.milliseconds:.2f} ms for one face on one core"


def export_int8(
    model: TrainedModel, path: Path, pack: Pack, embeddings: bool = False
) -> tuple[Figures, Figures]:
    """Calibrates on the pack's train images. Returns the figures in fp32 and in int8."""
    check_destination(path)
    if isinstance(model.network.backbone, TransformerBackbone):
        raise UserError(f"--int8 speeds up convolutions, and this model's backbone is a ViT. {_REMEDY}")
    if pack.pixels != model.pixels or not set(pack.classes) & set(predicted_classes(model)):
        raise UserError(
            "--int8 checks its accuracy on a pack with the model's classes, image size and colour. "
            "Give such a pack with --data, or export without --int8."
        )
    if not pack.count("train") or not pack.count("val"):
        raise UserError("--int8 needs a pack with train and val images. Give one with --data.")
    with tempfile.TemporaryDirectory() as folder:
        files = Path(folder, "fp32.onnx"), Path(folder, "int8.onnx")
        export_onnx(model, files[0], embeddings)
        _quantise(*files, pack.split("train"))
        before, after = (_measure(file, model, pack.split("val")) for file in files)
        check_worth_keeping(before, after)
        with replacing(path) as partial:
            partial.write_bytes(files[1].read_bytes())
    return before, after


def check_worth_keeping(fp32: Figures, int8: Figures) -> None:
    if 100 * (fp32.accuracy - int8.accuracy) >= MOST_POINTS_LOST or int8.milliseconds >= fp32.milliseconds:
        raise UserError(
            f"In int8 this model gives {int8}, and in fp32 {fp32}. An int8 file is kept only if it is "
            f"faster and loses under {MOST_POINTS_LOST} points. {_REMEDY}"
        )


def _batches(rows: np.ndarray) -> list[np.ndarray]:
    return np.split(rows, range(_BATCH, len(rows), _BATCH))


class _Calibration(quantization.CalibrationDataReader):
    def __init__(self, split: Split) -> None:
        rows = np.random.RandomState(0).permutation(len(split))[:_CALIBRATION_IMAGES]
        self._inputs = ({"pixels": split.read(batch)} for batch in _batches(rows))

    def get_next(self) -> dict[str, np.ndarray] | None:
        return next(self._inputs, None)


def _convolutional_nodes(graph: onnx.GraphProto) -> list[str]:
    """With the operations between them, so that the values stay in int8 from one to the next."""
    names, outputs = [], set[str]()
    for node in graph.node:
        between = node.op_type in ("Relu", "Add", "MaxPool") and outputs.issuperset(node.input)
        if node.op_type == "Conv" or between:
            names.append(node.name)
            outputs.update(node.output)
    return names


def _quantise(source: Path, target: Path, train: Split) -> None:
    logging.disable(logging.WARNING)  # It advises a preparation that the export has already done.
    try:
        quantization.quantize_static(
            source,
            target,
            _Calibration(train),
            nodes_to_quantize=_convolutional_nodes(onnx.load_model(source).graph),
            activation_type=quantization.QuantType.QUInt8,
            per_channel=True,
            reduce_range=True,  # With all 8 bits in the weights, sums saturate on CPUs without VNNI.
        )
    finally:
        logging.disable(logging.NOTSET)
    quantised = onnx.load_model(target)
    quantised.producer_name = MARK
    onnx.save_model(quantised, target)


def _measure(file: Path, model: TrainedModel, val: Split) -> Figures:
    def session(threads: int) -> onnxruntime.InferenceSession:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        return onnxruntime.InferenceSession(file, options, providers=["CPUExecutionProvider"])

    labels, on_all_cores, on_one_core = labels_among(model.classes, val), session(0), session(1)
    rows = np.flatnonzero(labels >= 0)
    probabilities = [on_all_cores.run(None, {"pixels": val.read(batch)})[0] for batch in _batches(rows)]
    face = {"pixels": val.read(rows[:1])}
    seconds = min(timeit.repeat(lambda: on_one_core.run(None, face), number=1, repeat=50))
    return Figures(float(np.mean(np.concatenate(probabilities).argmax(1) == labels[rows])), 1000 * seconds)
