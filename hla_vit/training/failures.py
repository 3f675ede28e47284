"""Turns the failures of a cluster into messages that say what to do."""

import gc
import os
import re
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist

from hla_vit import hardware
from hla_vit.config import Config
from hla_vit.errors import LostRank, UserError, first_line
from hla_vit.model.network import HlaVit

_OUT_OF_MEMORY = r"can't allocate memory|out of memory|bad_alloc|could not (create|execute) a primitive$"
_LOST_RANK = r"gloo|Connection (closed|reset)|Timed out waiting|NCCL"
_HEADROOM = 1.15


def _is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or bool(
        re.search(_OUT_OF_MEMORY, str(error))
    )


@contextmanager
def explained_failures(config: Config) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if _is_out_of_memory(error):
            traceback.clear_frames(error.__traceback__)  # They hold the failed step's tensors.
            raise UserError(_out_of_memory(config)) from error
        if isinstance(error, dist.DistError) or re.search(_LOST_RANK, str(error)):
            reason = re.sub(r"^\[.*?\] ", "", first_line(error))[:120]
            raise LostRank(
                f"Another rank died, or was silent for train.timeout_s ({config.train.timeout_s} s): "
                f"{reason}. The same command resumes from the last checkpoint."
            ) from error
        raise


def _out_of_memory(config: Config) -> str:
    train = config.train
    share = train.batch_size // int(os.environ.get("WORLD_SIZE", 1))
    start = f"Out of memory with {share // train.accumulation} images in a pass."
    for passes in range(train.accumulation + 1, share + 1):
        if share % passes == 0 and _fits(config, round(_HEADROOM * share / passes)):
            return f"{start} Add --train.accumulation {passes}: that fitted in a trial, and keeps the batch."
    return f"{start} Not even one image fits. Use a smaller network (--preset small) or a larger device."


def _fits(config: Config, images: int) -> bool:
    """Tries one pass on this rank alone."""
    gc.collect()
    device = torch.device("cuda" if torch.cuda.is_initialized() else "cpu")
    try:
        network = HlaVit(config.model, 2).to(device)
        # Stands for Adam's two moments and the gradients of earlier passes.
        _ballast = [torch.zeros_like(parameter) for parameter in network.parameters() for _ in range(3)]
        with hardware.autocast(device, hardware.resolve_precision(config.train.precision, device)):
            logits = network(torch.rand(images, 3, *[config.model.image_size] * 2, device=device))
        logits.sum().backward()
    except (RuntimeError, MemoryError) as error:
        if _is_out_of_memory(error):
            return False
        raise
    return True
