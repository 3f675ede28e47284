"""The state that training changes, and the step that changes it."""

import copy
import random
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim.swa_utils import get_ema_multi_avg_fn

from hla_vit import speed
from hla_vit.data.batch import Batch
from hla_vit.data.loader import whole_pairs
from hla_vit.errors import UserError
from hla_vit.model.network import HlaVit
from hla_vit.model.pretrained import Weights, load_exactly
from hla_vit.speed.graphs import Recorder
from hla_vit.training import batchnorm, optimizers
from hla_vit.training.checkpoint import Checkpoint, pack_optimizer, unpack_optimizer
from hla_vit.training.guard import Guard
from hla_vit.training.objective import Objective
from hla_vit.training.plan import Plan
from hla_vit.training.replicas import Replicas, Segments
from hla_vit.training.runtime import Runtime
from hla_vit.training.teacher import Teacher
from hla_vit.training.zero import ZeroReplicas


class Learner:
    def __init__(self, plan: Plan, runtime: Runtime, network: HlaVit, resumed: Checkpoint | None) -> None:
        config = plan.config
        train, device, classes = config.train, runtime.device, plan.images.pack.classes
        self.config, self.runtime, self.network = config, runtime, network
        optimizers.freeze(network, train.freeze)
        self.teacher = Teacher(train.teacher, classes, device, runtime.precision) if train.teacher else None
        torch.manual_seed(config.seed)  # For the weights that a loss may have.
        self.objective = Objective(config, network.to(device), classes, plan.class_counts, runtime.precision)
        # ZeRO and other optimizers view the weights as flat. The activations are channels-last even so.
        speed.adapt(network, device, runtime.precision, optimizers.is_fused(train) and not train.zero_stage)
        self.objective.to(device)
        runtime.copy_from_main([*self.objective.parameters(), *self.objective.statistics()])
        self.averaged = copy.deepcopy(network).requires_grad_(False).eval() if train.ema else None
        self._averaged_pairs = (
            (_to_average(self.averaged), _to_average(network)) if self.averaged else ([], [])
        )
        if resumed:  # Before ZeRO takes its own copy of the weights.
            self._restore_modules(resumed)
        self.batch_norm = batchnorm.resolve_mode(
            config, self.objective, runtime.micro_batch, runtime.world_size
        )
        if self.batch_norm == "sync":
            batchnorm.synchronise(self.objective)
        batchnorm.start_training(self.objective, self.batch_norm)
        names = ["loss", *(f"loss_{term}" for term in self.objective.terms), "grad_norm"]
        self.guard = Guard(self.objective.statistics(), names, runtime.precision, device)
        self.replicas = (ZeroReplicas if train.zero_stage else Replicas)(runtime, self.objective, self.guard)
        if resumed:
            self._restore_optimizer(resumed)
        self.recording: tuple[Recorder, Batch] | None = None
        """The recorded step, and the tensors from which it reads its batch."""
        self.compiled: dict[str, list[nn.Module]] = {}
        self._generator = (
            torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator
        )

    @property
    def scored_network(self) -> HlaVit:
        return self.averaged or self.network

    def step(self, batch: Batch, step: int, learning_rate: float) -> None:
        runs_plugins = self.config.plugins and not self.recording
        with self._hosting_plugins(step) if runs_plugins else nullcontext():
            for host_call in self.begin(batch, step, learning_rate):
                host_call()

    def _seed(self, step: int) -> int:
        return zlib.crc32(f"{self.config.seed} {step} {self.runtime.rank}".encode())

    @contextmanager
    def _hosting_plugins(self, step: int) -> Iterator[None]:
        """A plug-in may draw from any global generator. The caller's own sequences go on afterwards."""
        states, buffers = (random.getstate(), np.random.get_state()), dict(self.objective.named_buffers())
        for seed in (random.seed, np.random.seed, torch.default_generator.manual_seed):
            seed(self._seed(step))
        try:
            yield
        finally:
            random.setstate(states[0])
            np.random.set_state(states[1])
        for name, buffer in self.objective.named_buffers():
            if buffers.get(name, buffer) is not buffer:  # The guard and SAM would still hold the old one.
                raise UserError(
                    f"A step replaces the buffer {name}. Change it in place, with copy_ or lerp_."
                )

    def begin(self, batch: Batch, step: int, learning_rate: float) -> Iterator[Callable[[], object]]:
        """The step's segments, replayed if they have been recorded."""
        self.replicas.set_learning_rate(learning_rate)
        # For parts that use torch's own randomness, such as dropout, so that they resume alike too.
        self._generator.manual_seed(self._seed(step))
        if not self.recording:
            return self.segments(batch.map(lambda tensor: tensor.to(self.runtime.device, non_blocking=True)))
        recorder, inputs = self.recording
        for recorded, fresh in zip(inputs.tensors(), batch.tensors(), strict=True):
            recorded.copy_(fresh, non_blocking=True)
        return recorder.replay()

    def micro_batches(self, batch: Batch) -> list[Batch]:
        runtime, accumulation = self.runtime, self.config.train.accumulation
        size, rank_batch = runtime.micro_batch, runtime.micro_batch * accumulation
        first = runtime.rank * rank_batch - whole_pairs(runtime.rank, rank_batch).start
        augmented = self.objective.augment(batch)
        parts = [augmented.rows(first + index * size, size) for index in range(accumulation)]
        return list(map(self.teacher, parts)) if self.teacher else parts

    def segments(self, batch: Batch) -> Segments[None]:
        """From bytes to new weights. With a fused optimizer and no ZeRO, the host never waits."""
        losses, gradient_norm, finite = yield from self.replicas.update(self.micro_batches(batch))
        self.guard.record(torch.cat([losses, gradient_norm[None]]), finite)
        if decay := self.config.train.ema:
            get_ema_multi_avg_fn(decay)(*self._averaged_pairs, None)

    def align_statistics(self) -> None:
        """All ranks take the first one's. A mean would make the result depend on when saves happen."""
        averaged = (
            [each for each in self.averaged.buffers() if each.is_floating_point()] if self.averaged else []
        )
        self.runtime.copy_from_main([*self.guard.statistics, *averaged])
        self.guard.accept_statistics(self.guard.copy_statistics())

    def modules(self) -> dict[str, nn.Module]:
        """By the prefix of their tensors in a checkpoint."""
        modules = {"model": self.network, "loss": self.objective.loss, "augment": self.objective.augmenter}
        return modules | ({"ema": self.averaged} if self.averaged else {})

    def state(self) -> tuple[Weights, dict[str, Any]]:
        """What a checkpoint needs, not copied. All ranks call this, and the first one's result is whole."""
        tensors, optimizer = pack_optimizer(
            self.replicas.optimizer_state(), self.replicas.optimizer.param_groups
        )
        for prefix, module in self.modules().items():
            tensors |= {f"{prefix}/{name}": tensor for name, tensor in module.state_dict().items()}
        guard = self.guard.state()
        sums = self.runtime.gather(guard["sums"])
        guard["sums"] = {name: sum(each[name] for each in sums) / len(sums) for name in guard["sums"]}
        teacher = self.teacher and self.teacher.sha256
        return tensors, {
            "guard": guard,
            "layout": self.network.layout,
            "optimizer": optimizer,
            "teacher": teacher,
        }

    def _restore_modules(self, checkpoint: Checkpoint) -> None:
        if self.teacher and self.teacher.sha256 != checkpoint.record["teacher"]:
            raise UserError(
                f"The teacher {self.config.train.teacher} has changed since this run began. "
                "Restore it, or choose another --out."
            )
        for prefix, module in self.modules().items():
            load_exactly(module, checkpoint.group(prefix), "The checkpoint", flush_denormals=False)

    def _restore_optimizer(self, checkpoint: Checkpoint) -> None:
        self.guard.restore(checkpoint.record["guard"])
        states, groups = unpack_optimizer(checkpoint)
        self.replicas.load_optimizer_state(states)
        for group, stored in zip(self.replicas.optimizer.param_groups, groups, strict=False):
            group.update(stored)


def _to_average(network: nn.Module) -> list[Tensor]:
    """Not counters, and not a mask of infinities, whose average would be NaN."""
    tensors = network.state_dict(keep_vars=True).values()
    return [each for each in tensors if each.is_floating_point() and each.isfinite().all()]
