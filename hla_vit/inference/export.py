"""A model as one ONNX file, with its normalisation, fusion and class names inside."""

import json
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import torch
from torch import Tensor, nn

from hla_vit import __version__
from hla_vit.data.transforms import prepare
from hla_vit.errors import UserError, first_line
from hla_vit.files import replacing
from hla_vit.inference.portable import OPSET, TRANSLATIONS, make_portable
from hla_vit.model.network import stack_logits
from hla_vit.model.saved import TrainedModel
from hla_vit.outputs import MARK, check_folder, check_ours

TOLERANCE = 1e-3


class _Deployed(nn.Module):
    """The model in the operations that OpenCV's and TensorRT's importers take."""

    resizing: Tensor
    mirroring: Tensor

    def __init__(self, model: TrainedModel) -> None:
        super().__init__()
        self.network = model.network
        # Resizing is linear. As a matrix it is exact in runtimes whose own filters differ from torch's.
        side, size = model.pixels.size, model.network.config.image_size
        rows = (255 * torch.eye(side, dtype=torch.uint8))[:, :, None, None].expand(-1, -1, side, 1)
        self.register_buffer("resizing", prepare(rows, size)[:, 0, :, 0].contiguous())
        self.register_buffer("mirroring", torch.eye(size).flip(1))

    def forward(self, pixels: Tensor) -> Tensor:
        network = self.network
        images = pixels.float().permute(0, 3, 1, 2) / 255  # TensorRT takes uint8 only into a Cast.
        if len(self.resizing) != network.config.image_size:
            images = (images.mT @ self.resizing).mT @ self.resizing
        if images.shape[1] == 1:
            images = torch.cat([images] * 3, 1)
        if not network.config.flip_average:
            return network.fuse(stack_logits(network(images))).softmax(1)
        # Each image is followed by its mirror image.
        views = torch.cat([images, images @ self.mirroring], 1).reshape(-1, *images.shape[1:])
        logits = network.fuse(stack_logits(network(views)))
        return logits.reshape(-1, 2, logits.shape[1]).mean(1).softmax(1)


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


def export_onnx(model: TrainedModel, path: Path) -> float:
    """Returns the largest difference from PyTorch's probabilities; a file that differs is not kept."""
    if path.suffix.lower() != ".onnx":
        raise UserError(f"{path} does not end in .onnx. Name the file to write, such as model.onnx.")
    check_folder(path.parent)
    check_ours([path], _is_our_export)
    pixels = _test_images(model)
    for noisy in ("torch.onnx", "onnxscript", "onnx_ir"):
        logging.getLogger(noisy).setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"), _explained():
        program = torch.onnx.export(
            _Deployed(model).eval(),
            (pixels[:2],),
            input_names=["pixels"],
            output_names=["probabilities"],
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
        classes=json.dumps(model.classes),
        input=f"uint8 (batch, {size}, {size}, {model.pixels.shape[2]}): {colour} face crops",
        framing=json.dumps(model.framing),
    )
    with replacing(path) as partial:
        partial.write_bytes(program.model_proto.SerializeToString())
        session = onnxruntime.InferenceSession(str(partial), providers=["CPUExecutionProvider"])
        with torch.no_grad():
            expected = model.network.fuse(
                model.network.predict(prepare(pixels, model.network.config.image_size))
            ).softmax(1)
        outputs = [session.run(None, {"pixels": batch.numpy()})[0] for batch in pixels.split([1, 5])]
        difference = float(np.abs(np.concatenate(outputs) - expected.numpy()).max())
        if not difference < TOLERANCE:
            raise UserError(
                f"The ONNX model differs from PyTorch's by {difference:.1e}. Upgrade onnxruntime and torch."
            )
    return difference


def _test_images(model: TrainedModel) -> Tensor:
    """Smooth blobs: to white noise a network gives nearly one answer."""
    blobs = torch.randint(256, (6, 6, 6, 3), generator=torch.Generator().manual_seed(0), dtype=torch.uint8)
    return (
        (255 * prepare(blobs, model.pixels.size))
        .permute(0, 2, 3, 1)[..., : model.pixels.shape[2]]
        .byte()
        .contiguous()
    )
