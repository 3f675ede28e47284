"""Data-parallel updates in which every rank holds the whole optimizer state."""

from collections.abc import Callable, Generator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from hla_vit import hardware
from hla_vit.data.batch import Batch
from hla_vit.training import optimizers
from hla_vit.training.exchange import Bucket, gradients_of
from hla_vit.training.guard import Guard
from hla_vit.training.objective import Objective
from hla_vit.training.runtime import Runtime

type Segments[Result] = Generator[Callable[[], object], None, Result]
"""Work on the device, which yields each call that the host must make in between. See `speed.graphs`."""
States = dict[str, dict[str, Any]]
"""The optimizer's state, by parameter name and key."""


class Update(NamedTuple):
    losses: Tensor
    """The loss, followed by its terms."""
    gradient_norm: Tensor
    finite: Tensor
    """Whether the gradients were finite on all ranks. If not, no weight or optimizer state has changed."""


class Replicas:
    def __init__(self, runtime: Runtime, objective: Objective, guard: Guard) -> None:
        self.runtime, self.train, self.objective, self.guard = runtime, runtime.train, objective, guard
        self.parameters: dict[str, nn.Parameter] = objective.learning()
        groups = optimizers.parameter_groups(objective.network, self.parameters, self.train)
        self.optimizer: Any = optimizers.build_optimizer(groups, self.train, runtime.precision)
        self.fused = optimizers.is_fused(self.train)
        self._distribute()
        self._lr_scales = [group["lr_scale"] for group in self.optimizer.param_groups]
        if self.fused:
            # Tensors, so that a recorded step follows them, of the type that each device's fused Adam reads.
            dtype = torch.float32 if runtime.device.type == "cuda" else torch.float64
            self._lr_scale_tensor = torch.tensor(self._lr_scales, dtype=dtype, device=runtime.device)
            self.learning_rates = torch.zeros_like(self._lr_scale_tensor)
            for group, learning_rate in zip(self.optimizer.param_groups, self.learning_rates, strict=True):
                group["lr"] = learning_rate

    @property
    def exchanges(self) -> bool:
        return self.runtime.world_size > 1

    def _distribute(self) -> None:
        in_backbone = set(self.objective.network.backbone.parameters())
        groups = (
            [each for each in self.parameters.values() if each not in in_backbone],
            [each for each in self.parameters.values() if each in in_backbone],
        )
        traffic = hardware.DTYPES[self.train.gradient_traffic]
        # In the order in which the backward pass finishes them.
        self.buckets = [Bucket(group, traffic) for group in groups if group and self.exchanges]
        if self.fused:  # A skipped update makes Adam's state, which a recording must find in place.
            self.gradients()
            self.optimizer.found_inf = torch.ones((), device=self.runtime.device)
            self.optimizer.step()
            self.optimizer.zero_grad()

    def set_learning_rate(self, learning_rate: float) -> None:
        if self.fused:
            torch.mul(self._lr_scale_tensor, learning_rate, out=self.learning_rates)
        else:
            for group, scale in zip(self.optimizer.param_groups, self._lr_scales, strict=True):
                group["lr"] = learning_rate * scale

    def update(self, micro_batches: Sequence[Batch]) -> Segments[Update]:
        losses = yield from self._backward(micro_batches)
        if self.train.sam:
            yield from self._backward_at_sharpest_point(micro_batches, self.train.sam)
        gradients, loss_scale = self.gradients(), self.guard.loss_scale
        norm = nn.utils.get_total_norm(gradients.values()) / loss_scale
        finite, divisor = norm.isfinite(), None
        if clip := self.train.clip_norm:
            divisor = loss_scale * ((norm + 1e-6) / clip).clamp(min=1)
        elif self.runtime.precision == "fp16":
            divisor = loss_scale.clone()
        if self.fused:  # It divides by grad_scale and skips on found_inf, so the host need not wait.
            self.optimizer.found_inf, self.optimizer.grad_scale = (~finite).float(), divisor
            self.optimizer.step()
        else:
            if divisor is not None:
                torch._foreach_div_(list(gradients.values()), divisor)
            yield partial(self._step_if_finite, finite, gradients)
        return Update(losses, norm, finite)

    def gradients(self) -> dict[nn.Parameter, Tensor]:
        return dict(zip(self.parameters.values(), gradients_of(self.parameters.values()), strict=True))

    def _step_if_finite(self, finite: Tensor, gradients: Mapping[nn.Parameter, Tensor]) -> None:
        if finite:
            for parameter, gradient in gradients.items():  # An optimizer may have dropped a recorded one.
                parameter.grad = gradient
            self.optimizer.step()

    def _backward(self, micro_batches: Sequence[Batch]) -> Segments[Tensor]:
        """Leaves the global batch's mean gradients, times the loss scale, in the parameters."""
        for parameter in self.parameters.values():
            parameter.grad = None
        factor = self.guard.loss_scale / (len(micro_batches) * self.runtime.world_size)
        losses, cut = [], _Cut()
        for micro_batch in micro_batches:
            overlapping = micro_batch is micro_batches[-1] and len(self.buckets) == 2
            values = self.objective(micro_batch, cut if overlapping else None)
            (values[0] * factor).backward()
            losses.append(values.detach())
        if len(self.buckets) == 2:  # The streams' gradients travel during the backbone's backward pass.
            self.buckets[0].stage()
            yield self.buckets[0].start
            cut.backward()
        if self.buckets:
            self.buckets[-1].stage()
            yield self._finish_exchange
            for bucket in self.buckets:
                bucket.unstage()
        return torch.stack(losses).mean(0)

    def _finish_exchange(self) -> None:
        self.buckets[-1].start()
        for bucket in self.buckets:
            bucket.wait()

    def _backward_at_sharpest_point(self, micro_batches: Sequence[Batch], radius: float) -> Segments[None]:
        """SAM (Foret et al., 2021): the gradient is taken again, `radius` uphill of the weights."""
        gradients = self.gradients()
        weights, ascent = [each.detach() for each in gradients], list(gradients.values())
        unchanged, statistics = [each.clone() for each in weights], self.guard.copy_statistics()
        torch._foreach_mul_(ascent, radius / (nn.utils.get_total_norm(ascent) + 1e-12))
        torch._foreach_add_(weights, ascent)
        yield from self._backward(micro_batches)
        torch._foreach_copy_(weights, unchanged)
        self.guard.set_statistics(statistics)

    def optimizer_state(self) -> States:
        """All ranks call this."""
        return {name: dict(self.optimizer.state.get(each, {})) for name, each in self.parameters.items()}

    def load_optimizer_state(self, states: States) -> None:
        for name, state in states.items():
            if state and (parameter := self.parameters.get(name)) is not None:
                self.optimizer.state[parameter] = {
                    key: self._placed(key, value, parameter) for key, value in state.items()
                }

    def _placed(self, key: str, value: Any, parameter: Tensor) -> Any:
        """As torch's optimizers keep it: laid out like the weights, with step counts on the host."""
        if isinstance(value, list):
            return [self._placed(key, item, parameter) for item in value]
        if not isinstance(value, Tensor):
            return value
        if key == "step" and not self.fused:
            return value.clone()
        if value.shape == parameter.shape:
            return torch.empty_like(parameter, dtype=value.dtype).copy_(value)
        return value.to(parameter.device, copy=True)


class _Cut:
    """Stops the backward pass at the backbone's map, so that it can go on from there later."""

    def __call__(self, feature_map: Tensor) -> Tensor:
        self.before, self.after = feature_map, feature_map.detach().requires_grad_()
        return self.after

    def backward(self) -> None:
        if self.before.requires_grad:
            self.before.backward(self.after.grad)
        del self.before, self.after
