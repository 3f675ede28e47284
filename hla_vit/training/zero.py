"""Data-parallel updates under DeepSpeed's ZeRO, which gives each rank a slice of the optimizer state."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from hla_vit.config import TrainConfig
from hla_vit.data.batch import Batch
from hla_vit.errors import UserError
from hla_vit.training import optimizers
from hla_vit.training.batchnorm import SyncedBatchNorm
from hla_vit.training.muon import Muon
from hla_vit.training.replicas import Replicas, Segments, States, Update


class ZeroReplicas(Replicas):
    """The engine exchanges, clips and updates inside the last backward pass, so this cannot be recorded."""

    def _distribute(self) -> None:
        if not isinstance(self.optimizer, Muon):
            check_shardable(self.train)
        self.accelerator = self.runtime.accelerator
        self._names = {parameter: name for name, parameter in self.parameters.items()}
        self._groups = [list(group["params"]) for group in self.optimizer.param_groups]
        # Overlapping uses a second stream, where its collectives could deadlock with BatchNorm's.
        synchronised = any(isinstance(module, SyncedBatchNorm) for module in self.objective.modules())
        settings = self.accelerator.state.deepspeed_plugin.deepspeed_config["zero_optimization"]
        settings["overlap_comm"] = self.runtime.device.type == "cuda" and not synchronised
        self.engine = self.accelerator.prepare(self.objective, self.optimizer)[0]
        self.optimizer = self.engine.optimizer.optimizer  # Its parameters are now one flat slice a group.
        if isinstance(self.optimizer, Muon):
            self.optimizer.updates_of_slice = {
                flat: partial(self._muon_updates, parameters) for flat, parameters in self._slices()
            }

    def _muon_updates(self, matrices: list[nn.Parameter], momenta: Tensor) -> Tensor:
        """Gathers a group's momentum, and orthogonalises the matrices that reach into this rank's slice."""
        size, first = momenta.numel(), momenta.numel() * self.runtime.rank
        whole = momenta.new_empty(size * self.runtime.world_size)
        dist.all_gather(list(whole.split(size)), momenta.flatten())
        for matrix in matrices:
            start = int(matrix.storage_offset())  # ZeRO has made it a view of the flat group.
            if start < first + size and first < start + matrix.numel():
                own = whole[start : start + matrix.numel()].view(1, *matrix.shape)
                own.copy_(self.optimizer.updates(own))
        return whole[first : first + size].view_as(momenta)

    def update(self, micro_batches: Sequence[Batch]) -> Segments[Update]:
        yield from ()
        if self.runtime.precision == "fp16":
            self.engine.optimizer.override_loss_scale(self.guard.loss_scale.item())
        losses = []
        for micro_batch in micro_batches:
            with self.accelerator.accumulate(self.engine):
                values = self.engine(micro_batch)
                self.accelerator.backward(values[0])
            losses.append(values.detach())
        norm, finite = self.engine.get_global_grad_norm(), not self.engine.optimizer.overflow
        device = self.runtime.device
        return Update(
            torch.stack(losses).mean(0),
            torch.as_tensor(norm, dtype=torch.float32, device=device),
            torch.full((), finite, device=device),
        )

    def _slices(self) -> Iterator[tuple[Tensor, list[nn.Parameter]]]:
        """This rank's slice of each group, and the parameters that the group was made from."""
        return zip((group["params"][0] for group in self.optimizer.param_groups), self._groups, strict=True)

    def optimizer_state(self) -> States:
        from deepspeed.utils import safe_get_full_optimizer_state

        self.engine.optimizer._relink_hp_params_optimizer_state()
        return {
            self._names[parameter]: {
                key: self._whole(safe_get_full_optimizer_state(parameter, key))
                if _is_elementwise(key, value, flat)
                else value
                for key, value in self.optimizer.state.get(flat, {}).items()
            }
            for flat, parameters in self._slices()
            for parameter in parameters
        }

    def _whole(self, gathered: Tensor) -> Tensor | None:
        """Off the device at once, where it would undo the sharding."""
        return gathered.cpu() if self.runtime.is_main else None

    def load_optimizer_state(self, states: States) -> None:
        from deepspeed.utils import safe_set_full_optimizer_state

        for flat, parameters in self._slices():
            if stateful := [each for each in parameters if states.get(self._names[each])]:
                largest = max(stateful, key=Tensor.numel)
                self.optimizer.state[flat] = {
                    key: torch.zeros_like(flat)
                    if _is_elementwise(key, value, largest)
                    else self._placed(key, value, flat)
                    for key, value in states[self._names[largest]].items()
                }
        self.engine.optimizer._relink_hp_params_optimizer_state()
        for flat, parameters in self._slices():
            for parameter in parameters:
                for key, value in states.get(self._names[parameter], {}).items():
                    if _is_elementwise(key, self.optimizer.state[flat][key], flat):
                        safe_set_full_optimizer_state(parameter, value, key)


def _is_elementwise(key: str, value: Any, weights: Tensor) -> bool:
    return key != "step" and isinstance(value, Tensor) and value.shape == weights.shape


def check_shardable(train: TrainConfig) -> None:
    """By trial: a matrix must get the same updates as its two flat halves, each in a group of its own."""
    weights, *gradients = torch.randn(
        9, 6, 4, dtype=torch.float64, generator=torch.Generator().manual_seed(0)
    )
    gradients = [gradient * torch.logspace(-1, 1, 6)[:, None] for gradient in gradients]

    def moves(shapes: list[tuple[int, ...]]) -> Tensor:
        def pieces(matrix: Tensor) -> list[Tensor]:
            return [
                part.reshape(shape).clone()
                for part, shape in zip(matrix.chunk(len(shapes)), shapes, strict=True)
            ]

        parameters = list(map(nn.Parameter, pieces(weights)))
        shards = [optimizers.build_optimizer([{"params": [each]}], train, "fp32") for each in parameters]
        for gradient in gradients:
            for parameter, shard, piece in zip(parameters, shards, pieces(gradient), strict=True):
                parameter.grad = piece
                shard.step()
        return torch.cat([each.detach().flatten() for each in parameters]) - weights.flatten()

    whole = moves([(6, 4)])
    try:
        shardable = bool((moves([(12,), (12,)]) - whole).norm() <= 1e-6 * whole.norm())
    except (UserError, RuntimeError, IndexError, AssertionError):  # It takes only matrices.
        shardable = False
    if not shardable:
        raise UserError(
            f"ZeRO cannot shard the optimizer '{train.optimizer}', whose update of a weight depends on the "
            "shape or norm of its whole tensor. Use --train.zero_stage 0."
        )
