"""Where a model looks: its local attention, the ViT's attention rollout, and Grad-CAM."""

import warnings
from collections.abc import Sequence
from contextlib import ExitStack
from itertools import islice
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from hla_vit.errors import UserError
from hla_vit.evaluation.scoring import network_input
from hla_vit.files import replacing
from hla_vit.inference.predictor import Crop, Prediction, Predictor
from hla_vit.model.encoder import Block
from hla_vit.model.local_attention import SpatialAttention
from hla_vit.model.network import HlaVit, stack_logits
from hla_vit.outputs import MARK, check_folder, check_ours

MAX_FACES = 40
_MARK = f"{MARK} figure of attention maps"
_MARK_ARGUMENTS: dict[str, dict[str, Any]] = {
    ".png": {"metadata": {"Software": _MARK}},
    ".pdf": {"metadata": {"Creator": _MARK}},
    ".svg": {"metadata": {"Creator": _MARK}},
    ".jpg": {"pil_kwargs": {"comment": _MARK}},
}
"""How `savefig` puts our mark in each type of file."""


def attention_maps(network: HlaVit, pixels: np.ndarray) -> tuple[Tensor, dict[str, Tensor]]:
    """One face's class probabilities, and each map that this network has, as (row, column)."""
    maps: dict[str, Tensor] = {}
    attentions: list[Tensor] = []

    def keep_local(module: Any, inputs: Any, output: Tensor) -> None:
        maps["local attention"] = output.detach()

    def keep_attention(block: Any, inputs: Any) -> None:
        attentions.append(block.attention_weights(inputs[0].detach())[0].mean(0))

    with torch.no_grad():
        image = network_input(network, torch.tensor(pixels[None]))
        features = network.feature_map(image)
        # The maps are of the unmirrored face, but the class is the one that `predict` names.
        averaged = network.fuse(network.predict(image))[0] if network.config.flip_average else None
    with ExitStack() as hooks, torch.enable_grad():
        for name, stream in network.streams.items():
            for module in stream.modules():
                if name == "local" and isinstance(module, SpatialAttention):
                    hooks.enter_context(module.register_forward_hook(keep_local))
                elif name == "global" and isinstance(module, Block):
                    hooks.enter_context(module.register_forward_pre_hook(keep_attention))
        logits = network.fuse(stack_logits(network.classify(features.requires_grad_())))[0]
        predicted = logits.detach() if averaged is None else averaged
        (gradient,) = torch.autograd.grad(logits[predicted.argmax()], features)
    if attentions:
        # Back from the class token, with half of each block's flow taking the residual path.
        flow = torch.eye(len(attentions[0]), device=features.device)[0]
        for attention in reversed(attentions):
            flow = (flow @ attention + flow) / 2
        maps["attention rollout"] = flow[1:]
    maps["Grad-CAM"] = (gradient.mean((2, 3), keepdim=True) * features).sum(1).relu()
    shaped = {name: values.detach().reshape(features.shape[2:]).cpu() for name, values in maps.items()}
    return predicted.softmax(0).cpu(), shaped


def _names(predictors: Sequence[Predictor]) -> list[str]:
    paths = [Path(predictor.run).absolute() for predictor in predictors]
    return [(path.parent if path.name == "model" else path).name for path in paths]


def check_figure_path(out: Path) -> None:
    if out.suffix.lower() not in _MARK_ARGUMENTS:
        raise UserError(f"--out must end in one of {', '.join(_MARK_ARGUMENTS)}.")
    check_folder(out.parent)
    check_ours([out], _is_our_figure)


def _is_our_figure(path: Path) -> bool:
    """The mark must be the file's own, not that of a figure of ours pasted into it."""
    suffix = path.suffix.lower()
    if suffix == ".pdf":
        content = path.read_bytes()
        return f"/Creator ({_MARK})".encode() in content and b"/Producer (Matplotlib" in content
    if suffix == ".svg":
        creator = ElementTree.parse(path).findtext("{*}metadata/{*}RDF/{*}Work/{*}creator/{*}Agent/{*}title")
        return creator == _MARK
    with Image.open(path, formats=["PNG", "JPEG"]) as image:
        return image.info.get("Software") == _MARK or image.info.get("comment") == _MARK.encode()


def draw_figure(
    predictors: Sequence[Predictor], images: Sequence[str], cropped: bool, out: Path
) -> list[Prediction]:
    """A row for each face and a group of columns for each model. Returns the images that gave no face."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    # Each model frames a face in its own way.
    by_face = list(
        islice(
            zip(*(predictor.crops(images, cropped) for predictor in predictors), strict=True), MAX_FACES + 1
        )
    )
    if len(by_face) > MAX_FACES:
        raise UserError(f"A figure holds at most {MAX_FACES} faces. Give fewer images.")
    failed = [crops[0].origin for crops in by_face if crops[0].origin.error]
    rows = [
        [
            panel
            for arguments in zip(predictors, _names(predictors), crops, strict=True)
            for panel in _panels(*arguments)
        ]
        for crops in by_face
        if crops[0].image
    ]
    if not rows:
        raise UserError(f"There is nothing to draw. {failed[0].path}: {failed[0].error}.")
    with rc_context({"text.parse_math": False, "font.size": 9}), warnings.catch_warnings(action="ignore"):
        height = 1.7 * len(rows) + 0.3
        figure = Figure((1.5 * len(rows[0]), height))
        # Fixed margins: matplotlib's layout engine takes longer than the small network does.
        figure.subplots_adjust(0.01, 0.25 / height, 0.99, 1 - 0.25 / height, wspace=0.05, hspace=0.18)
        for index, (axes, panels) in enumerate(
            zip(figure.subplots(len(rows), len(rows[0]), squeeze=False), rows, strict=True)
        ):
            for axis, (title, caption, picture, heat) in zip(axes, panels, strict=True):
                axis.imshow(picture, extent=(0, 1, 0, 1))
                if heat is not None:
                    axis.imshow(heat, cmap="turbo", alpha=0.5, interpolation="bicubic", extent=(0, 1, 0, 1))
                axis.set(xticks=[], yticks=[], xlabel=caption, title=None if index else title)
                axis.title.set_size(9)
        with replacing(out) as partial:
            suffix = out.suffix.lower()
            figure.savefig(partial, format=suffix[1:], dpi=110, **_MARK_ARGUMENTS[suffix])
    return failed


def _panels(predictor: Predictor, name: str, crop: Crop) -> list[tuple[str, str, Any, Tensor | None]]:
    """The title, caption, picture and heat map of each."""
    assert crop.image is not None and crop.pixels is not None
    probabilities, maps = attention_maps(predictor.model.network, crop.pixels)
    picture = crop.image.convert("RGB").resize((224, 224))
    caption = f"{predictor.classes[int(probabilities.argmax())][:16]} {probabilities.max():.0%}"
    grey = picture.convert("L").convert("RGB")
    return [(name[-24:], caption, picture, None), *((title, "", grey, heat) for title, heat in maps.items())]
