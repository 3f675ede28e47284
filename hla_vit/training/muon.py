"""Muon (Jordan et al., 2024): a matrix moves by its orthogonalised momentum, and the rest by AdamW.

torch's takes no convolutions. timm's needs the host at every step, and bf16 even where it is emulated.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import product
from typing import Any

import torch
from torch import Tensor

# Jiacheng You's five Newton-Schulz steps. Each maps a singular value s to a s + b s^3 + c s^5.
_STEPS = (
    (4.0848, -6.8946, 2.9270),
    (3.9505, -6.3029, 2.6377),
    (3.7418, -5.5913, 2.3037),
    (2.8769, -3.1427, 1.2046),
    (2.8366, -3.0525, 1.2012),
)
# AdamW's usual root mean square of an update, so that one learning rate suits both (Liu et al., 2025).
_UPDATE_RMS = 0.2
_FEWEST_ROWS = 32


def _polynomial(gram: Tensor, a: float, b: float, c: float) -> Tensor:
    factor = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
    factor.diagonal(dim1=1, dim2=2).add_(a)
    return factor


def orthogonalise(matrices: Tensor, by_gram: bool) -> Tensor:
    """Brings the singular values of a stack of matrices near 1.

    `by_gram` iterates on the small Gram matrix alone. That halves the arithmetic, but needs true fp32.
    """
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalise(matrices.mT, by_gram).mT
    matrices = matrices / matrices.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)
    if not by_gram:
        for step in _STEPS:
            matrices = _polynomial(matrices @ matrices.mT, *step) @ matrices
        return matrices
    gram = matrices @ matrices.mT
    combined = factor = _polynomial(gram, *_STEPS[0])
    for step in _STEPS[1:]:
        gram = factor @ gram @ factor
        factor = _polynomial(gram, *step)
        combined = factor @ combined
    return combined @ matrices


def _is_matrix(parameter: Tensor) -> bool:
    """Not a vector, a depthwise kernel, or a layer with few outputs, such as a head."""
    return parameter.ndim > 1 and parameter.shape[0] >= _FEWEST_ROWS and parameter.shape[1] > 1


def _divided(groups: Iterable[Mapping[str, Any]]) -> Iterator[dict[str, Any]]:
    """ZeRO flattens each group, so none may mix matrices with the rest."""
    for group, matrices in product(groups, (True, False)):
        if own := [each for each in group["params"] if _is_matrix(each) == matrices]:
            yield {**group, "params": own, "matrices": matrices}


class Muon(torch.optim.AdamW):
    """Like fused Adam, it divides by `grad_scale` and skips on `found_inf`, so a step can be recorded."""

    grad_scale: Tensor | None = None
    found_inf: Tensor | None = None

    def __init__(
        self,
        params: Iterable[Mapping[str, Any]],
        lr: float,
        weight_decay: float = 0.0,
        precision: str = "fp32",
        momentum: float = 0.9,
        nesterov: bool = True,
    ) -> None:
        if not 0 <= momentum < 1:
            raise ValueError(f"the momentum must be from 0 to below 1, not {momentum}")
        super().__init__(list(_divided(params)), lr, betas=(0.9, 0.95), weight_decay=weight_decay, fused=True)
        self.in_bf16, self.momentum, self.nesterov = precision == "bf16", momentum, nesterov
        self.updates_of_slice: dict[Tensor, Callable[[Tensor], Tensor]] = {}
        """What stands in for `updates` where ZeRO has replaced a group's matrices by a flat slice."""

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        groups, alike = self.param_groups, defaultdict(list)
        for group in groups:
            for parameter in group["params"]:
                if group["matrices"] and parameter.grad is not None:
                    updates = self.updates_of_slice.get(parameter, self.updates)
                    alike[parameter.shape, updates].append((parameter, group))
        for (_, updates), members in alike.items():
            self._move(members, updates)
        self.param_groups = [group for group in groups if not group["matrices"]]
        try:
            super().step()
        finally:
            self.param_groups = groups

    def updates(self, momenta: Tensor) -> Tensor:
        """For a stack of matrices or kernels, at a learning rate of 1."""
        matrices = momenta.flatten(2).bfloat16() if self.in_bf16 else momenta.flatten(2)
        updates = orthogonalise(matrices, by_gram=matrices.is_cpu and not self.in_bf16).to(momenta.dtype)
        return updates.mul_(_UPDATE_RMS * max(matrices.shape[1:]) ** 0.5).reshape(momenta.shape)

    def _move(self, members: list[tuple[Any, dict[str, Any]]], updates: Callable[[Tensor], Tensor]) -> None:
        """Matrices of one shape move together, whatever their groups. A skipped step changes nothing."""
        gradients = torch.stack([parameter.grad for parameter, _ in members])
        taken = gradients.new_ones(()) if self.found_inf is None else 1 - self.found_inf
        if self.grad_scale is not None:
            gradients /= self.grad_scale
        gradients.nan_to_num_(0, 0, 0).mul_(taken)
        share = taken * (1 - self.momentum)
        for (parameter, _), gradient in zip(members, gradients, strict=True):
            state = self.state[parameter]
            if not state:
                state["momentum_buffer"] = torch.zeros_like(parameter)
            average = state["momentum_buffer"].lerp_(gradient, share)
            gradient.lerp_(average, self.momentum if self.nesterov else 1.0)
        for (parameter, group), update in zip(members, updates(gradients), strict=True):
            update.add_(parameter, alpha=group["weight_decay"])
            parameter.addcmul_(update, group["lr"] * taken, value=-1)
