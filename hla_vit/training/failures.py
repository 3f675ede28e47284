"""Turns the failures of a cluster into messages that say what to do."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist

from hla_vit.config import Config
from hla_vit.errors import LostRank, UserError, first_line

_OUT_OF_MEMORY = r"can't allocate memory|out of memory|bad_alloc|could not create a primitive$"
_LOST_RANK = r"gloo|Connection (closed|reset)|Timed out waiting|NCCL"


@contextmanager
def explained_failures(config: Config) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if isinstance(error, torch.OutOfMemoryError | MemoryError) or re.search(_OUT_OF_MEMORY, str(error)):
            raise UserError(_out_of_memory(config)) from error
        if isinstance(error, dist.DistError) or re.search(_LOST_RANK, str(error)):
            reason = re.sub(r"^\[.*?\] ", "", first_line(error))[:120]
            raise LostRank(
                f"Another rank died, or was silent for train.timeout_s ({config.train.timeout_s} s): {reason}. "
                "The same command resumes from the last checkpoint."
            ) from error
        raise


def _out_of_memory(config: Config) -> str:
    train = config.train
    share = train.batch_size // int(os.environ.get("WORLD_SIZE", 1))
    start = f"Out of memory with {share // train.accumulation} images in a pass."
    passes = next((count for count in range(2 * train.accumulation, share + 1) if share % count == 0), None)
    if passes is None:
        return f"{start} Use a smaller network, such as --preset small, or a device with more memory."
    return f"{start} Add --train.accumulation {passes}: the batch stays the same, and the run resumes."
