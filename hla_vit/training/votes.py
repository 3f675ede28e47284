"""Lets the ranks agree to stop or save, without waiting for a device and at little cost to a step."""

import time
from typing import Any

import torch
import torch.distributed as dist

_SECONDS_BETWEEN_VOTES, _MOST_STEPS_BETWEEN_VOTES = 0.05, 16


class Votes:
    """Every rank calls `any_rank` once a step. A vote is counted only when the next is cast."""

    def __init__(self, hosts: Any, is_main: bool) -> None:
        self.hosts, self.is_main = hosts, is_main
        self._open: tuple[Any, torch.Tensor] | None = None
        self._raised: set[int] = set()
        self._steps, self._interval, self._cast_at = 0, 1, time.monotonic()

    def any_rank(self, flags: list[bool]) -> list[bool]:
        """Each raised flag comes back on all ranks in the same step, at most two intervals later."""
        self._raised.update(index for index, flag in enumerate(flags) if flag)
        self._steps += 1
        agreed = [0] * len(flags)
        if self._steps < self._interval:
            return list(map(bool, agreed))
        now = time.monotonic()
        # Fast steps share a vote. The first rank's clock sets the interval, which travels with the vote.
        interval = int(_SECONDS_BETWEEN_VOTES * self._steps / max(now - self._cast_at, 1e-6))
        interval = min(max(interval, 1), _MOST_STEPS_BETWEEN_VOTES) if self.is_main else 0
        if self._open:
            self._open[0].wait()
            *agreed, self._interval = self._open[1].tolist()
        ballot = torch.tensor(
            [*(index in self._raised for index in range(len(flags))), interval], dtype=torch.int32
        )
        self._open = dist.all_reduce(ballot, group=self.hosts, async_op=True), ballot
        self._raised, self._steps, self._cast_at = set(), 0, now
        return list(map(bool, agreed))
