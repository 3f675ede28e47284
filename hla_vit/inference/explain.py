"""Where a model looks: its local attention, the ViT's attention rollout, and Grad-CAM."""

from collections.abc import Sequence
from contextlib import ExitStack
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hla_vit.errors import UserError
from hla_vit.evaluation.scoring import network_input, stacked
from hla_vit.inference.predictor import Crop, Prediction, Predictor
from hla_vit.model.encoder import Block
from hla_vit.model.local_attention import SpatialAttention
from hla_vit.model.network import HlaVit
from hla_vit.outputs import MARK, check_folder, check_ours
from hla_vit.report.figures import SUFFIXES, has_mark, new_figure, save_figure

MAX_FACES = 40
_MARK = f"{MARK} figure of attention maps"


def attention_maps(network: HlaVit, pixels: np.ndarray) -> tuple[Tensor, dict[str, Tensor]]:
    """One face's class probabilities, and each map that this network has, as (row, column).

    A network without classes gives its valence and arousal instead, and its Grad-CAM is of the valence.
    """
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
        averaged = network.fuse(stacked(network.outputs(image)))[0] if network.config.flip_average else None
    with ExitStack() as hooks, torch.enable_grad():
        for name, stream in network.streams.items():
            for module in stream.modules():
                if name == "local" and isinstance(module, SpatialAttention):
                    hooks.enter_context(module.register_forward_hook(keep_local))
                elif name == "global" and isinstance(module, Block):
                    hooks.enter_context(module.register_forward_pre_hook(keep_attention))
        values = network.fuse(stacked(network.classify(features.requires_grad_())))[0]
        predicted = values.detach() if averaged is None else averaged
        if network.config.has_classes:
            answer = predicted[: network.num_classes].softmax(0)
            explained = values[answer.argmax()]
        else:
            answer, explained = predicted[-2:], values[-2]
        (gradient,) = torch.autograd.grad(explained, features)
    if attentions:
        # Back from the class token, with half of each block's flow taking the residual path.
        flow = torch.eye(len(attentions[0]), device=features.device)[0]
        for attention in reversed(attentions):
            flow = (flow @ attention + flow) / 2
        maps["attention rollout"] = flow[1:]
    maps["Grad-CAM"] = (gradient.mean((2, 3), keepdim=True) * features).sum(1).relu()
    shaped = {name: values.detach().reshape(features.shape[2:]).cpu() for name, values in maps.items()}
    return answer.cpu(), shaped


def _names(predictors: Sequence[Predictor]) -> list[str]:
    paths = [Path(predictor.run).absolute() for predictor in predictors]
    return [(path.parent if path.name == "model" else path).name for path in paths]


def check_figure_path(out: Path) -> None:
    if out.suffix.lower() not in SUFFIXES:
        raise UserError(f"--out must end in one of {', '.join(SUFFIXES)}.")
    check_folder(out.parent)
    check_ours([out], lambda path: has_mark(path, _MARK))


def draw_figure(
    predictors: Sequence[Predictor], images: Sequence[str], cropped: bool, out: Path
) -> list[Prediction]:
    """A row for each face and a group of columns for each model. Returns the images that gave no face."""
    # Each model frames a face in its own way.
    by_model = [predictor.crops(images, cropped, videos=False) for predictor in predictors]
    by_face = list(islice(zip(*by_model, strict=True), MAX_FACES + 1))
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
    height = 1.7 * len(rows) + 0.3
    with new_figure(1.5 * len(rows[0]), height, layout=None) as figure:
        # Fixed margins: matplotlib's layout engine takes longer than the small network does.
        figure.subplots_adjust(0.01, 0.25 / height, 0.99, 1 - 0.25 / height, wspace=0.05, hspace=0.18)
        for index, (axes, panels) in enumerate(
            zip(figure.subplots(len(rows), len(rows[0]), squeeze=False), rows, strict=True)
        ):
            for axis, (title, caption, picture, heat) in zip(axes, panels, strict=True):
                axis.imshow(picture, extent=(0, 1, 0, 1))
                if heat is not None:
                    axis.imshow(heat, cmap="turbo", alpha=0.5, interpolation="bicubic", extent=(0, 1, 0, 1))
                axis.set(xticks=[], yticks=[])
                axis.spines[:].set_visible(True)
                axis.set_xlabel(caption, size=9)
                axis.set_title("" if index else title, size=9)
        save_figure(figure, out, _MARK)
    return failed


def _panels(predictor: Predictor, name: str, crop: Crop) -> list[tuple[str, str, Any, Tensor | None]]:
    """The title, caption, picture and heat map of each."""
    assert crop.image is not None and crop.pixels is not None
    answer, maps = attention_maps(predictor.model.network, crop.pixels)
    picture = crop.image.convert("RGB").resize((224, 224))
    if predictor.classes:
        caption = f"{predictor.classes[int(answer.argmax())][:16]} {answer.max():.0%}"
    else:
        caption = f"V {answer[0]:+.2f} A {answer[1]:+.2f}"
    if predictor.model.unfinished:
        name = f"{name[-11:]} (unfinished)"
    grey = picture.convert("L").convert("RGB")
    return [(name[-24:], caption, picture, None), *((title, "", grey, heat) for title, heat in maps.items())]
