"""Keeps non-finite values out of the running statistics, and sums what the log shows, all on the device."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from hla_vit.errors import Diverged

MAX_FAILED_STEPS = 20
"""Failed steps in a row that end a run. Enough for fp16's loss scale to fall from its start to 1."""
_START_SCALE, _GROW_AFTER = 2.0**12, 1000
_COUNTERS = ("loss_scale", "skipped", "failing", "succeeding", "loss_count")


class Guard:
    def __init__(
        self, statistics: list[Tensor], names: Sequence[str], precision: str, device: torch.device
    ) -> None:
        """`names` are those of the values that each step reports, the loss first."""
        self.statistics = [tensor.view(-1) for tensor in statistics]
        self.names, self.precision = names, precision
        self._sizes = [len(tensor) for tensor in self.statistics]
        self.loss_scale = torch.tensor(_START_SCALE if precision == "fp16" else 1.0, device=device)
        self.skipped, self.failing, self.succeeding, self.loss_count = torch.zeros(
            4, dtype=torch.int64, device=device
        )
        self.sums = torch.zeros(len(names), dtype=torch.float64, device=device)
        self.last_loss = torch.zeros((), device=device)
        self._good = self.copy_statistics()

    def tensors(self) -> list[Tensor]:
        return [*(getattr(self, name) for name in _COUNTERS), self.sums, self.last_loss, self._good]

    def copy_statistics(self) -> Tensor:
        return torch.cat(self.statistics) if self.statistics else self.sums.new_zeros(0)

    def set_statistics(self, values: Tensor) -> None:
        if self.statistics:
            torch._foreach_copy_(self.statistics, values.split(self._sizes))

    def accept_statistics(self, values: Tensor) -> None:
        self._good.copy_(values)
        self.set_statistics(self._good)

    def record(self, values: Tensor, finite: Tensor) -> None:
        """After a step, given whether its gradients were finite on all ranks. In place, for CUDA graphs."""
        if self.statistics:
            current = self.copy_statistics()
            # A variance can overflow while the loss and gradients stay finite.
            sound = (current.isfinite() | (current == self._good)).all()  # A mask may always hold infinities.
            self.accept_statistics(torch.where(finite & sound, current, self._good))
        self.last_loss.copy_(values[0])
        self.sums += torch.where(finite, values, 0)
        self.loss_count += finite
        self.skipped += ~finite
        self.failing.add_(1).mul_(~finite)
        if self.precision == "fp16":
            self.succeeding.add_(1).mul_(finite)
            factor = torch.where(finite, 1.0 + (self.succeeding % _GROW_AFTER == 0), 0.5)
            self.loss_scale.mul_(factor).clamp_(1, 2.0**24)

    def take_means(self) -> list[float]:
        """Since the last call; NaN if every step was skipped. Waits for the device."""
        means = (self.sums / self.loss_count).tolist()
        self.sums.zero_()
        self.loss_count.zero_()
        return means

    def check(self, step: int, last: bool = False) -> None:
        """Raises if the failures persist. Waits for the device."""
        failing = int(self.failing)
        if failing < MAX_FAILED_STEPS and not (last and 2 * failing > step):
            return
        first = step - failing + 1
        where = "gradients have" if self.last_loss.isfinite() else "loss has"
        if self.precision == "fp16":
            cause = "fp16 overflows here: use --train.precision bf16 or fp32, or a lower --train.lr"
        elif first == 1:
            cause = "Nothing had been learned yet, so check --model.weights, and any plug-in"
        else:
            cause = "The learning rate is probably too high: lower --train.lr or set --train.clip_norm"
        raise Diverged(f"The {where} not been finite since step {first}; those steps were skipped. {cause}.")

    def state(self) -> dict[str, Any]:
        sums = dict(zip(self.names, self.sums.tolist(), strict=True))
        return {name: getattr(self, name).item() for name in _COUNTERS} | {"sums": sums}

    def restore(self, state: dict[str, Any]) -> None:
        for name in _COUNTERS:
            if name != "loss_scale" or (self.precision == "fp16" and state[name] > 1):
                getattr(self, name).fill_(state[name])
        if state["loss_count"]:
            self.sums.copy_(
                torch.tensor([state["sums"].get(name, math.nan) for name in self.names], dtype=torch.float64)
            )
