"""A lone GPU's whole step as one CUDA graph: with small batches, launching kernels is the main cost."""

from collections.abc import Callable

import torch

from hla_vit.data.loader import Batch

# Ordinary steps that come first: compiling and cuDNN's search for kernels cannot be recorded.
WARM_UP_STEPS = 3


class GraphedUpdate:
    """`update` must change its state in place and never read a tensor on the host."""

    def __init__(self, update: Callable[[Batch], None], optimizer: torch.optim.Optimizer) -> None:
        self.update, self.optimizer = update, optimizer
        self.stream, self.graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
        self.steps = 0

    def __call__(self, batch: Batch) -> None:
        self.steps += 1
        if self.steps <= WARM_UP_STEPS:
            self.stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(self.stream):
                self.update(batch)
            torch.cuda.current_stream().wait_stream(self.stream)
            return
        if self.steps == WARM_UP_STEPS + 1:
            self._record(batch)
        for recorded, fresh in zip(self.batch, batch, strict=True):
            recorded.copy_(fresh)
        self.graph.replay()

    def _record(self, batch: Batch) -> None:
        self.batch = Batch(*(tensor.clone() for tensor in batch))
        for group in self.optimizer.param_groups:
            group["capturable"] = True
        # In the default mode, the loader's thread would fail when it pins memory meanwhile.
        with torch.cuda.graph(self.graph, stream=self.stream, capture_error_mode="thread_local"):
            self.update(self.batch)
