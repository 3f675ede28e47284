"""Records a step once and replays it. With small batches, launching kernels costs more than running them."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from hla_vit.speed.cpu_graph import CpuGraph

Segments = Iterator[Callable[[], object]]
"""A step. Its work on the device runs as it is iterated, and it yields what the host must do in between."""


class Recorder:
    """A graph for each segment. Collectives stay outside the graphs, and so keep their timeouts."""

    def __init__(self, device: torch.device) -> None:
        self.stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self.graphs: list[Any] = []
        self.host_calls: list[Callable[[], object]] = []

    @contextmanager
    def own_stream(self) -> Iterator[None]:
        """CUDA records only a side stream, on which the libraries must already have set themselves up."""
        if not self.stream:
            yield
            return
        torch.cuda.synchronize()
        try:
            with torch.cuda.stream(self.stream):
                yield
        finally:
            torch.cuda.synchronize()

    @contextmanager
    def refusing_to_wait(self) -> Iterator[None]:
        """Raises where the host would wait for a GPU. A recording that fails so can leave CUDA unusable."""
        if not self.stream:
            yield
            return
        with warnings.catch_warnings(action="ignore"):  # torch calls this mode a prototype.
            torch.cuda.set_sync_debug_mode("error")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode("default")

    def record(self, segments: Segments) -> None:
        """The segments must change their state in place, and never read a tensor on the host."""
        pool = torch.cuda.graph_pool_handle() if self.stream else None
        while len(self.graphs) == len(self.host_calls):
            graph: Any = torch.cuda.CUDAGraph() if self.stream else CpuGraph()
            # In the default mode, NCCL's watchdog thread would spoil the recording.
            with torch.cuda.graph(graph, pool, self.stream, "thread_local") if self.stream else graph:
                host_call = next(segments, None)
            self.graphs.append(graph)
            if host_call:
                self.host_calls.append(host_call)

    def replay(self) -> Segments:
        for graph, host_call in zip(self.graphs, self.host_calls, strict=False):
            graph.replay()
            yield host_call
        self.graphs[-1].replay()
