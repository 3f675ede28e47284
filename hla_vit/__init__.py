"""Distributed training of HLA-ViT for facial expression recognition."""

from os import PathLike
from typing import TYPE_CHECKING

from hla_vit.errors import UserError
from hla_vit.registry import register

if TYPE_CHECKING:
    from hla_vit.inference.predictor import Predictor

__all__ = ["UserError", "load", "register"]
__version__ = "0.1.0"


def load(
    run: "str | PathLike[str]",
    device: str | None = None,
    precision: str = "auto",
    detector: "str | PathLike[str] | None" = None,
) -> "Predictor":
    """A trained model, ready to predict: from a run, a model folder or a Hugging Face id."""
    from hla_vit.inference.predictor import Predictor

    return Predictor(run, device, precision, detector)
