"""What this machine accelerates, and the process settings that let it."""

import ctypes
import math
import os
import platform
import time
from functools import cache

import torch

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def default_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def resolve_precision(precision: str, device: torch.device) -> str:
    """`auto` is the 16-bit type that has instructions here; an emulated one is slower than fp32."""
    if precision != "auto":
        return precision
    if device.type == "cuda":
        major, _ = torch.cuda.get_device_capability(device)
        return "bf16" if major >= 8 else "fp16" if major == 7 else "fp32"
    return "bf16" if torch.cpu._is_avx512_bf16_supported() else "fp32"


def autocast(device: torch.device, precision: str) -> torch.autocast:
    enabled = precision != "fp32"
    return torch.autocast(device.type, DTYPES[precision] if enabled else None, enabled=enabled)


def tune_process(device: torch.device) -> None:
    if device.type == "cuda":
        torch.backends.cudnn.benchmark = True
    elif platform.libc_ver()[0] == "glibc":
        # glibc returns freed tensors to the kernel, which zeroes their pages again for the next step.
        # The largest still go back: kept, they fragment the heap to twice the memory.
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 32 * 2**20)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)


def inference_batch(device: torch.device) -> int:
    return 256 if device.type == "cuda" else 32


def describe(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"CPU, {torch.get_num_threads()} of {os.cpu_count()} threads"


@cache
def peak_flops(device: torch.device, precision: str) -> float:
    """The device's speed at one large matrix product, measured in some hundredths of a second."""

    def seconds(matrix: torch.Tensor) -> float:
        start = time.perf_counter()
        (matrix @ matrix.T)[0, 0].item()
        return time.perf_counter() - start

    times = [math.inf]
    for side in (2**power for power in range(6, 14)):
        # Not zeros, on which a GPU draws less power and runs faster than it ever does in training.
        matrix = (
            torch.linspace(0, side**2, side**2, device=device).sin_().view(side, side).to(DTYPES[precision])
        )
        times.append(min(seconds(matrix) for _ in range(3)))
        # A time that does not grow with the matrix is a wait for a busy core, not arithmetic.
        if times[-1] > max(0.004, 3 * times[-2]):
            break
    return 2 * side**3 / times[-1]
