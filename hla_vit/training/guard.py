"""Keeps non-finite values out of BatchNorm's statistics and counts failed steps, all on the device."""

import torch
from torch import Tensor

from hla_vit.errors import Diverged

PATIENCE = 20
"""Failed steps in a row that end a run. Enough for fp16's loss scale to fall from its start to 1."""
_START_SCALE, _GROW_AFTER = 2.0**12, 1000


class Guard:
    def __init__(self, statistics: list[Tensor], precision: str, device: torch.device) -> None:
        self.statistics, self.precision = statistics, precision
        self._sizes = [len(tensor) for tensor in statistics]
        self.loss_scale = torch.tensor(_START_SCALE if precision == "fp16" else 1.0, device=device)
        self.skipped, self.failing, self.succeeding = torch.zeros(3, dtype=torch.int64, device=device)
        self.loss_sum, self.loss_count = torch.zeros(2, dtype=torch.float64, device=device)
        self.last_loss = torch.zeros((), device=device)
        self._good = torch.cat(statistics) if statistics else None

    def remember_statistics(self) -> None:
        if self._good is not None:
            self._good.copy_(torch.cat(self.statistics))

    def record(self, loss: Tensor, finite: Tensor) -> None:
        """After a step, given whether its gradients were finite on all ranks. In place, for CUDA graphs."""
        if self._good is not None:
            current = torch.cat(self.statistics)
            # A variance can overflow while the loss and gradients stay finite.
            self._good.copy_(torch.where(finite & current.isfinite().all(), current, self._good))
            torch._foreach_copy_(self.statistics, self._good.split(self._sizes))
        self.last_loss.copy_(loss)
        self.loss_sum += torch.where(finite, loss, 0)
        self.loss_count += finite
        self.skipped += ~finite
        self.failing.add_(1).mul_(~finite)
        if self.precision == "fp16":
            self.succeeding.add_(1).mul_(finite)
            factor = torch.where(finite, 1.0 + (self.succeeding % _GROW_AFTER == 0), 0.5)
            self.loss_scale.mul_(factor).clamp_(1, 2.0**24)

    def take_mean_loss(self) -> float | None:
        """Since the last call. Syncs with the host."""
        total, count = self.loss_sum.item(), self.loss_count.item()
        self.loss_sum.zero_()
        self.loss_count.zero_()
        return total / count if count else None

    def check(self, step: int, last: bool = False) -> None:
        """Raises if the failures persist. Syncs with the host."""
        failing = int(self.failing)
        if failing < PATIENCE and not (last and 2 * failing > step):
            return
        first = step - failing + 1
        where = "gradients have" if self.last_loss.isfinite() else "loss has"
        if self.precision == "fp16":
            cause = "fp16 overflows here: use --train.precision bf16 or fp32, or a lower --train.lr"
        elif first == 1:
            cause = (
                "Nothing had been learned yet, so the pretrained weights are suspect: check --model.weights"
            )
        else:
            cause = "The learning rate is probably too high: lower --train.lr or set --train.clip_norm"
        raise Diverged(f"The {where} not been finite since step {first}; those steps were skipped. {cause}.")

    def state(self) -> dict[str, float]:
        names = ("loss_scale", "skipped", "failing", "succeeding", "loss_sum", "loss_count")
        return {name: getattr(self, name).item() for name in names}

    def restore(self, state: dict[str, float]) -> None:
        for name, value in state.items():
            if name != "loss_scale" or (self.precision == "fp16" and value > 1):
                getattr(self, name).fill_(value)
