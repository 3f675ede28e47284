"""A model as one ONNX file, with its normalisation, fusion and class names inside."""

import json
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
import torch
from torch import Tensor, nn

from hla_vit import __version__
from hla_vit.data.transforms import prepare
from hla_vit.errors import UserError, first_line
from hla_vit.evaluation.metrics import AFFECT
from hla_vit.evaluation.scoring import embedding_of, outputs_of, predicted_classes
from hla_vit.files import replacing
from hla_vit.inference.portable import OPSET, TRANSLATIONS, make_portable
from hla_vit.model.network import HlaVit, Output
from hla_vit.model.saved import TrainedModel
from hla_vit.outputs import MARK, check_folder, check_ours
from hla_vit.speed.resizing import PrepareByProducts

TOLERANCE = 1e-3


def output_names(model: TrainedModel, embeddings: bool) -> list[str]:
    """Embeddings come only on request, since a program may expect the file to have a single output."""
    config = model.network.config
    wanted = {"probabilities": config.has_classes, "affect": config.has_affect, "embeddings": embeddings}
    return [name for name, is_wanted in wanted.items() if is_wanted]


def _result(network: HlaVit, outputs: dict[str, Output], name: str) -> Tensor:
    """For `probabilities`, their logits."""
    if name == "embeddings":
        return embedding_of(outputs)
    values: list[Any] = [each.affect if name == "affect" else each.logits for each in outputs.values()]
    return network.fuse(torch.stack(values))


class _Deployed(nn.Module):
    """The model in the operations that OpenCV's and TensorRT's importers take."""

    mirroring: Tensor

    def __init__(self, model: TrainedModel, names: list[str]) -> None:
        super().__init__()
        self.network, self.names = model.network, names
        size = model.network.config.image_size
        self.prepare = PrepareByProducts(model.pixels.size, size)
        self.register_buffer("mirroring", torch.eye(size).flip(1))

    def forward(self, pixels: Tensor) -> tuple[Tensor, ...]:
        network, images = self.network, self.prepare(pixels)
        if network.config.flip_average:  # Each image is followed by its mirror image.
            images = torch.cat([images, images @ self.mirroring], 1).reshape(-1, *images.shape[1:])
        outputs, results = network(images), []
        for name in self.names:
            result = _result(network, outputs, name)
            if network.config.flip_average:
                result = result.reshape(-1, 2, result.shape[1]).mean(1)
            results.append(result.softmax(1) if name == "probabilities" else result)
        return tuple(results)


def _is_our_export(path: Path) -> bool:
    """Tools that quantise or simplify a model keep its metadata, but name themselves as its producer."""
    model = onnx.load_model(path, "protobuf", load_external_data=False)
    if model.producer_name == MARK:
        return True
    # Version 0.1.0 left torch's name there, and wrote this metadata.
    metadata = {entry.key: entry.value for entry in model.metadata_props}
    described = metadata.keys() >= {"classes", "framing"} and metadata.get("input", "").endswith("face crops")
    return model.producer_name == "pytorch" and described


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except torch.onnx.OnnxExporterError as error:
        raise UserError(
            f"torch cannot export this network: {first_line(error.__cause__ or error)}. "
            "In a plug-in's part, use only tensor operations there, with no branch on a tensor's values."
        ) from error


def check_destination(path: Path) -> None:
    if path.suffix.lower() != ".onnx":
        raise UserError(f"{path} does not end in .onnx. Name the file to write, such as model.onnx.")
    check_folder(path.parent)
    check_ours([path], _is_our_export)


def export_onnx(model: TrainedModel, path: Path, embeddings: bool = False) -> float:
    """Returns the largest difference from PyTorch's results; a file that differs is not kept."""
    check_destination(path)
    pixels, names = _test_images(model), output_names(model, embeddings)
    for noisy in ("torch.onnx", "onnxscript", "onnx_ir"):
        logging.getLogger(noisy).setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"), _explained():
        program = torch.onnx.export(
            _Deployed(model, names).eval(),
            (pixels[:2],),
            input_names=["pixels"],
            output_names=names,
            dynamic_shapes=({0: torch.export.Dim("batch")},),
            dynamo=True,
            opset_version=OPSET,
            custom_translation_table=TRANSLATIONS,
            verbose=False,
        )
    assert program is not None
    make_portable(program.model)
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # Stack traces, with this machine's paths.
    program.model.producer_name, program.model.producer_version = MARK, __version__
    size, colour = model.pixels.size, "grey" if model.pixels.grey else "RGB"
    program.model.metadata_props.update(
        classes=json.dumps(predicted_classes(model)),
        input=f"uint8 (batch, {size}, {size}, {model.pixels.shape[2]}): {colour} face crops",
        framing=json.dumps(model.framing),
    )
    if "affect" in names:
        program.model.metadata_props["affect"] = json.dumps(AFFECT)
    if model.unfinished:
        program.model.metadata_props["unfinished"] = model.unfinished
    with replacing(path) as partial:
        partial.write_bytes(program.model_proto.SerializeToString())
        difference = _difference(partial, model.network, pixels, names)
        if not difference < TOLERANCE:
            raise UserError(
                f"The ONNX model differs from PyTorch's by {difference:.1e}. Upgrade onnxruntime and torch."
            )
    return difference


def _difference(file: Path, network: HlaVit, pixels: Tensor, names: list[str]) -> float:
    """Relative to the largest value, for features that exceed 1."""
    session = onnxruntime.InferenceSession(str(file), providers=["CPUExecutionProvider"])
    batches = [session.run(names, {"pixels": batch.numpy()}) for batch in pixels.split([1, 5])]
    outputs, differences = outputs_of(network, prepare(pixels, network.config.image_size), "fp32"), []
    for name, parts in zip(names, zip(*batches, strict=True), strict=True):
        result = _result(network, outputs, name)
        expected = (result.softmax(1) if name == "probabilities" else result).numpy()
        differences.append(np.abs(np.concatenate(parts) - expected).max() / max(1, np.abs(expected).max()))
    return float(np.max(differences))


def _test_images(model: TrainedModel) -> Tensor:
    """Smooth blobs: to white noise a network gives nearly one answer."""
    blobs = torch.randint(256, (6, 6, 6, 3), generator=torch.Generator().manual_seed(0), dtype=torch.uint8)
    return (
        (255 * prepare(blobs, model.pixels.size))
        .permute(0, 2, 3, 1)[..., : model.pixels.shape[2]]
        .byte()
        .contiguous()
    )
