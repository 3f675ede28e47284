"""Imports the trainer once, and then forks an `hla-vit train` for each rank of each trial.

The imports take several seconds, which is most of a short run. `hla_vit.search.forks` is the client.
It sends each request as a line of JSON, and is told `PID started` and later `PID EXIT_CODE`.
"""

import ctypes
import gc
import json
import os
import select
import signal
import sys
import warnings
from contextlib import suppress
from importlib import import_module
from typing import Any
from unittest.mock import patch

from hla_vit import cli

_PRELOADED = (
    "hla_vit.cli.train",
    "hla_vit.training.trainer",
    "hla_vit.report.console",
    # A run imports these on its way.
    "torch._dynamo",
    "pyarrow.dataset",
    "pandas",
    "pydantic.type_adapter",
    "matplotlib.figure",
    "matplotlib.backends.backend_svg",
    "tensorboard.compat.proto.event_pb2",
    "tensorboard.summary.writer.record_writer",
)
_PR_SET_PDEATHSIG = 1
_CUDA_ERROR_NOT_INITIALIZED = 3


def _preload() -> bool:
    """Returns whether a forked copy of this process can train."""
    if sys.platform != "linux":  # macOS's own libraries do not survive a fork.
        return False
    # With this, a library that asks whether there is a GPU does not start CUDA.
    with patch.dict(os.environ, PYTORCH_NVML_BASED_CUDA_CHECK="1"):
        before = set(os.environ)
        for name in _PRELOADED:
            with suppress(ImportError):  # A run reports it, if it needs that module.
                import_module(name)
        set_by_imports = {name: os.environ[name] for name in os.environ.keys() - before}
    os.environ.update(set_by_imports)
    gc.freeze()  # Otherwise the collector would touch, and so copy, every page in each child.
    return not _has_started_cuda()


def _has_started_cuda() -> bool:
    try:
        driver = ctypes.CDLL("libcuda.so.1", os.RTLD_NOLOAD)
    except OSError:
        return False
    return bool(driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) != _CUDA_ERROR_NOT_INITIALIZED)


def _serve(replies: int) -> dict[str, Any]:
    """Returns only in a child, with its request."""
    children: set[int] = set()
    requests = os.fdopen(0, "rb", buffering=0, closefd=False)  # `select` cannot see into a buffer.
    with suppress(BrokenPipeError):
        while True:
            if select.select([requests], [], [], 0.02 if children else None)[0]:
                if not (line := requests.readline()):
                    break
                with warnings.catch_warnings(action="ignore"):  # The BLAS's idle threads handle a fork.
                    pid = os.fork()
                if not pid:
                    return dict(json.loads(line))
                children.add(pid)
                os.write(replies, f"{pid} started\n".encode())
            while children and (ended := os.waitpid(-1, os.WNOHANG))[0]:
                children.discard(ended[0])
                os.write(replies, f"{ended[0]} {os.waitstatus_to_exitcode(ended[1])}\n".encode())
    for pid in children:  # Ray's worker is gone, so the trainers save and end.
        os.kill(pid, signal.SIGTERM)
    os._exit(0)


def main() -> None:
    replies = os.dup(1)
    os.dup2(2, 1)  # What an import prints is no reply.
    cli.prepare_process()
    can_train = _preload()
    request = _serve(replies)

    os.close(replies)
    os.setsid()
    if sys.platform == "linux":  # If the server is killed, the trainer saves and ends.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGTERM)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    log = os.open(request["log"], os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o666)
    os.dup2(log, 1)
    os.dup2(log, 2)
    os.environ.update(request["environment"])
    arguments = ["train", *request["arguments"]]
    if not can_train:
        os.execv(sys.executable, [sys.executable, "-m", "hla_vit", *arguments])
    sys.modules["numpy"].random.seed()  # As in a new process, for a plug-in that draws from it.
    sys.argv[1:] = arguments
    cli.main()


if __name__ == "__main__":
    main()
