"""What a rank settles about its own machine before it meets the others."""

import os

import torch

from hla_vit.errors import UserError


def prepare() -> str:
    """Returns the type of device to train on: cuda or cpu."""
    on_cpu = not torch.cuda.is_available() or os.environ.get("ACCELERATE_USE_CPU", "").lower() == "true"
    local_ranks = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    if not on_cpu and local_ranks > torch.cuda.device_count():
        raise UserError(
            f"{local_ranks} ranks share {torch.cuda.device_count()} GPUs here. Start one per GPU."
        )
    return "cpu" if on_cpu else "cuda"
