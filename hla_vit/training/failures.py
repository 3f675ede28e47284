"""Turns the failures of a cluster into messages that say what to do."""

import gc
import os
import re
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist

from hla_vit import hardware, speed
from hla_vit.config import Config
from hla_vit.errors import LostRank, OutOfMemory, UserError
from hla_vit.model.network import HlaVit, stack_logits

_OUT_OF_MEMORY = r"can't allocate memory|out of memory|bad_alloc|could not (create|execute) a primitive$"
_COMMUNICATION = r"[Gg]loo|NCCL|Connection (closed|reset)|Timed out waiting"
_LOST_RANK = r"connection (was likely )?(closed|reset)|broken pipe|timed out|timeout|remote process exited"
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
        if isinstance(error, dist.DistError) or re.search(_COMMUNICATION, str(error)):
            raise _communication_error(error, config.train.timeout_s) from error
        if _is_out_of_memory(error):
            traceback.clear_frames(error.__traceback__)  # They hold the failed step's tensors.
            raise OutOfMemory(_out_of_memory(config)) from error
        raise


def _communication_error(error: BaseException, timeout_s: int) -> UserError:
    """Keeps every line but the C++ stack: NCCL gives the real cause last, after "Last error"."""
    cause = " ".join(str(error).partition("Exception raised from")[0].split()).rstrip(".")
    if re.search(r"built[ -]in", cause):
        return UserError(
            f"This torch cannot connect the ranks: {cause}. Install a Linux build from pytorch.org, "
            "or train on one device."
        )
    if re.search(_LOST_RANK, cause, re.IGNORECASE):
        return LostRank(
            f"Another rank died, or was silent for train.timeout_s ({timeout_s} s): {cause}. "
            "The same command resumes from the last checkpoint."
        )
    if re.search(r"address already in use", cause, re.IGNORECASE):
        remedy = "Give the launcher another port."
    elif re.search(_OUT_OF_MEMORY, cause):
        remedy = "Raise --train.accumulation, to leave memory for the exchange."
    elif "NCCL" in cause:
        remedy = "Run again with NCCL_DEBUG=INFO for details. NCCL_SOCKET_IFNAME chooses another network."
    else:
        remedy = "Check that the nodes reach each other on any port. GLOO_SOCKET_IFNAME chooses the network."
    return LostRank(f"The ranks cannot communicate: {cause}. {remedy}")


def _out_of_memory(config: Config) -> str:
    train = config.train
    share = train.batch_size // int(os.environ.get("WORLD_SIZE", 1))
    start = f"Out of memory with {share // train.accumulation} images in a pass."
    for passes in range(train.accumulation + 1, share + 1):
        if share % passes == 0 and _fits(config, round(_HEADROOM * share / passes)):
            return f"{start} Add --train.accumulation {passes}: that fitted in a trial, and keeps the batch."
    return f"{start} Not even one image fits. Use a smaller network (--preset small) or a larger device."


def _fits(config: Config, images: int) -> bool:
    """oneDNN crashes, or fails from then on, if memory runs out while it compiles a kernel.

    So a CPU's trial runs in a fork, which starts with this process's memory in use.
    """
    gc.collect()
    if torch.cuda.is_available() or sys.platform != "linux":
        return _try_pass(config, images)
    if child := os.fork():
        return os.waitpid(child, 0)[1] == 0
    fits = False
    try:
        torch.set_num_threads(1)  # A fork has lost OpenMP's threads, and would wait for them.
        fits = _try_pass(config, images)
    finally:
        os._exit(0 if fits else 1)


def _try_pass(config: Config, images: int) -> bool:
    """On this rank alone."""
    device = torch.device("cuda" if torch.cuda.is_initialized() else "cpu")
    try:
        precision = hardware.resolve_precision(config.train.precision, device)
        network = speed.adapt(HlaVit(config.model, 2), device, precision)
        # Stands for Adam's two moments and the gradients of earlier passes.
        _ballast = [torch.zeros_like(parameter) for parameter in network.parameters() for _ in range(3)]
        with hardware.autocast(device, precision):
            outputs = network(torch.rand(images, 3, *[config.model.image_size] * 2, device=device))
        stack_logits(outputs).sum().backward()
    except (RuntimeError, MemoryError) as error:
        if _is_out_of_memory(error):
            return False
        raise
    return True
