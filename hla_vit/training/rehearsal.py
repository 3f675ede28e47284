"""Tries compiling and recording before the first step. What fails on any rank is dropped on all.

A rehearsal leaves out the exchanges between ranks, so one rank's failure cannot leave another waiting.
It ends by putting back all the state that it changed.
"""

import copy
import gc
import os
import pickle
import random
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from hla_vit.data.batch import Batch
from hla_vit.errors import UserError, first_line
from hla_vit.events import Notice
from hla_vit.model.timm_backbone import ScaledBranch
from hla_vit.speed import compiling
from hla_vit.speed.graphs import Recorder
from hla_vit.training import batchnorm
from hla_vit.training.learner import Learner

State = dict[str, list[Tensor]]

# A replay may differ from an ordinary step by this share of what the step changed, or by a few times
# what two ordinary steps differ by, since GPUs sum in no fixed order. But never by half.
_TOLERANCE, _NOISE_ALLOWED, _NEVER = 1e-3, 4, 0.5


class Rehearsal:
    def __init__(self, learner: Learner, total_steps: int) -> None:
        self.learner, self.runtime, self.train = learner, learner.runtime, learner.config.train
        self.fallbacks: list[str] = []
        train, device = self.train, self.runtime.device
        self.graphs_wanted = device.type == "cuda" if train.cuda_graph == "auto" else train.cuda_graph
        workload = compiling.Workload(
            passes=total_steps * train.accumulation * train.passes_per_image,
            flop=learner.objective.flop * self.runtime.micro_batch,
            graphed=self.graphs_wanted and not self._obstacle_to_graphs(),
            runs=int(os.environ.get(compiling.RUNS_VARIABLE, 1)),
        )
        self.compiles = self.runtime.on_main(
            lambda: compiling.should_compile(train.compile, learner.network, device, workload)
        )

    def run(self, read: Callable[[int], Batch]) -> Iterator[Notice]:
        learner = self.learner
        if self.compiles:
            # Their collectives would split the compiled code.
            learner.compiled = compiling.compile_blocks(learner.network, (batchnorm.SyncedBatchNorm,))
        if learner.compiled:
            yield Notice("Compiling. This takes a minute or two the first time.")
            if failure := self._on_any_rank(lambda: self._try_compiled(read(0))):
                compiling.undo(learner.compiled)
                yield self._fall_back(f"Compiling failed ({failure}), so the run goes on without it.")
        if not self.graphs_wanted:
            return
        failure = self._obstacle_to_graphs() or self._on_any_rank(lambda: self._record(read(0), read(1)))
        if failure:
            learner.recording = None
            for parameter in learner.objective.parameters():
                parameter.grad = None  # They would hold on to the graphs' memory.
            gc.collect()
            yield self._fall_back(f"The step is not replayed as a graph ({failure}), which only costs speed.")

    def _fall_back(self, text: str) -> Notice:
        self.fallbacks.append(text)
        return Notice(text)

    def _obstacle_to_graphs(self) -> str | None:
        if self.train.zero_stage:
            return "ZeRO makes the host wait in every step"
        if self.learner.batch_norm == "sync":
            return "synchronised BatchNorm talks to the other ranks in every layer"
        if self.learner.compiled and self.runtime.device.type == "cpu":
            return "a CPU cannot record compiled code"
        return None

    def _on_any_rank(self, attempt: Callable[[], None]) -> str | None:
        """The first failure of any rank, on every rank."""
        failure = None
        try:
            with self._undone():
                attempt()
        except Exception as error:  # A real fault in the step comes again in the ordinary one.
            cause = getattr(error, "inner_exception", error)  # torch.compile wraps it.
            failure = first_line(cause)[:300].rstrip(".")
            if self.runtime.world_size > 1:
                failure = f"on rank {self.runtime.rank}: {failure}"
        return next(filter(None, self.runtime.gather(failure, starting=True)), None)

    def _state(self) -> State:
        """Everything that a step changes on the device."""
        learner, optimizer = self.learner, self.learner.replicas.optimizer
        state: State = {
            "weights": list(learner.objective.parameters()),
            "statistics": [value for *_, value in self._attributes() if isinstance(value, Tensor)],
            "losses": learner.guard.tensors(),
            "averaged weights": list(learner.averaged.state_dict().values()) if learner.averaged else [],
        }
        for values in optimizer.state.values() if learner.replicas.fused else ():
            for key, tensor in values.items():
                state.setdefault(f"values of Adam's {key}", []).append(tensor)
        return state

    @contextmanager
    def _undone(self) -> Iterator[None]:
        attributes = [
            (module, name, copy.copy(value) if isinstance(value, list | dict | deque) else value)
            for _, module, name, value in self._attributes()
        ]
        self._tensors = self._state()
        self._start = _copied(self._tensors)
        try:
            yield
        except Exception:
            # Only after a failure, since a recording may use what a part has cached.
            for module, name, value in attributes:
                setattr(module, name, value)
            raise
        finally:
            self._restart()
            self._start = {}

    @torch.no_grad()
    def _restart(self) -> None:
        for name, tensors in self._tensors.items():
            for tensor, value in zip(tensors, self._start[name], strict=True):
                tensor.copy_(value)

    def _try_compiled(self, batch: Batch) -> None:
        objective = self.learner.objective
        micro_batch = self.learner.micro_batches(batch.map(lambda tensor: tensor.to(self.runtime.device)))[0]
        # ZeRO's hooks stay out too: they wait for a call of the module, or for .backward().
        with batchnorm.alone():
            loss = objective.forward(micro_batch)[0]
            torch.autograd.grad(loss, list(objective.learning().values()), allow_unused=True)

    def _record(self, first: Batch, second: Batch) -> None:
        """Records with one batch and learning rate, and proves the replay with another."""
        learner, device = self.learner, self.runtime.device
        recorder = Recorder(device)
        with recorder.own_stream():
            self._outcome(first)  # cuDNN's search for kernels cannot be recorded.
            on_host = self._host_state()
            again = self._outcome(second)
            expected = self._outcome(second, recorder)
            if changed := [name for name, value in self._host_state().items() if value != on_host.get(name)]:
                raise UserError(
                    f"each step changes {changed[0]}, which a replay would not. "
                    "Use draws, and change buffers in place"
                )
            inputs = first.map(lambda tensor: tensor.to(device, copy=True))
            learner.replicas.set_learning_rate(0.0)
            with _capturable(learner):
                recorder.record(learner.segments(inputs))
        learner.recording = recorder, inputs
        replayed = self._outcome(second)
        for name, tensors in expected.items():
            change = _distance(tensors, self._start.get(name) or [torch.zeros(())] * len(tensors))
            noise = _distance(again[name], tensors) if device.type == "cuda" else 0
            allowed = min(_TOLERANCE * change + _NOISE_ALLOWED * noise, _NEVER * change)
            if not _distance(replayed[name], tensors) <= allowed:
                raise UserError(f"a replay gave other {name} than an ordinary step")

    def _outcome(self, batch: Batch, watcher: Recorder | None = None) -> State:
        """The state after one step from the start."""
        self._restart()
        self.learner.guard.loss_scale.fill_(1)  # A step that fp16 skipped would prove little.
        segments = self.learner.begin(batch, 0, self.train.lr)
        with watcher.refusing_to_wait() if watcher else nullcontext():
            for _host_call in segments:
                pass
        return _copied(self._tensors | {"gradients": list(self.learner.replicas.gradients().values())})

    def _attributes(self) -> Iterator[tuple[str, nn.Module, str, Any]]:
        """Each module's own attributes and buffers. Stochastic depth sets its factors anew in every pass."""
        of_torch = vars(nn.Module()).keys()
        for path, module in self.learner.objective.named_modules():
            if not isinstance(module, ScaledBranch):
                for name, value in (vars(module) | dict(module.named_buffers(recurse=False))).items():
                    if name not in of_torch:
                        yield path, module, name, value

    def _host_state(self) -> dict[str, object]:
        """What a plug-in might change in Python, where a replay does not go."""
        state: dict[str, object] = {}
        for path, module, name, value in self._attributes():
            key = f"{type(module).__name__}.{name} in {path}"
            if isinstance(value, Tensor):
                state[key] = _Same(value)
            elif isinstance(value, list | dict | deque):
                state[key] = list(map(_Same, value.values() if isinstance(value, dict) else value))
            elif isinstance(value, int | float):
                state[key] = value
        state["Python's or NumPy's random state"] = pickle.dumps((random.getstate(), np.random.get_state()))
        if self.runtime.device.type == "cuda":
            state["the CPU's random state"] = torch.get_rng_state().tolist()
        return state


class _Same:
    """Equal only for the very same object."""

    def __init__(self, value: object) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and other.value is self.value


@contextmanager
def _capturable(learner: Learner) -> Iterator[None]:
    """Adam refuses to be recorded without this flag, and warns when it has it otherwise."""
    is_needed = learner.replicas.fused and learner.runtime.device.type == "cuda"
    groups = learner.replicas.optimizer.param_groups if is_needed else []
    for group in groups:
        group["capturable"] = True
    try:
        yield
    finally:
        for group in groups:
            group["capturable"] = False


def _copied(state: State) -> State:
    """To the host, since the device's memory may be just enough for training."""
    return {
        name: [tensor.detach().to("cpu", copy=True) for tensor in tensors] for name, tensors in state.items()
    }


def _distance(first: Sequence[Tensor], second: Sequence[Tensor]) -> float:
    """A step with a NaN is skipped, and must be skipped alike."""
    squares = (
        (one.float().nan_to_num(0, 0, 0) - other.float().nan_to_num(0, 0, 0)).norm().item() ** 2
        for one, other in zip(first, second, strict=True)
    )
    return sum(squares) ** 0.5
