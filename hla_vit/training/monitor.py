"""Where a run's time goes: throughput, utilisation, memory, the host's share, and the profiler."""

import resource
import time
from collections import Counter, deque
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch.profiler import profile

from hla_vit import hardware
from hla_vit.files import replacing
from hla_vit.training.runtime import Runtime

_PROFILED_STEPS, _STEPS_BEFORE_PROFILING = 5, 10
_MOST_QUEUED_STEPS = 8


class Stopwatch:
    """Seconds by activity. The time of an inner activity does not count for the one around it."""

    def __init__(self) -> None:
        self.seconds: Counter[str] = Counter()
        self._activity, self._since = "other", time.perf_counter()

    def switch(self, activity: str) -> str:
        """Returns the activity that ends."""
        now, ended = time.perf_counter(), self._activity
        self.seconds[ended] += now - self._since  # type: ignore[assignment]
        self._activity, self._since = activity, now
        return ended

    @contextmanager
    def doing(self, activity: str) -> Iterator[None]:
        outer = self.switch(activity)
        try:
            yield
        finally:
            self.switch(outer)


class Monitor:
    """A step's time is the host's own work, its wait for data, or its wait for any rank's device."""

    STEP = ("host", "data", "device")

    def __init__(self, runtime: Runtime, flop_per_step: float, step: int) -> None:
        self.runtime, self.flop_per_step = runtime, flop_per_step
        self.peak = hardware.peak_flops(runtime.device, runtime.precision)
        self.stopwatch = Stopwatch()
        self._step, self._seconds = step, Counter[str]()
        self._queued: deque[Any] = deque()

    def limit_lead(self) -> None:
        """Keeps the host at most a few steps ahead of its GPU, so that a request to stop acts soon."""
        if self.runtime.device.type == "cuda":
            self._queued.append(torch.cuda.current_stream().record_event())
            if len(self._queued) > _MOST_QUEUED_STEPS:
                with self.stopwatch.doing("device"):
                    self._queued.popleft().synchronize()

    def take(self, step: int) -> dict[str, Any]:
        """The log's figures since the last call: the worst rank's, and with several ranks each one's."""
        runtime, steps = self.runtime, step - self._step
        host, data, device = (self.stopwatch.seconds[name] - self._seconds[name] for name in self.STEP)
        self._step, self._seconds = step, self.stopwatch.seconds.copy()
        seconds = host + data + device
        if runtime.device.type == "cuda":
            memory = torch.cuda.max_memory_reserved(runtime.device)
        else:
            memory = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        own = {
            "data_wait": data / seconds,
            "host_share": (host + data) / seconds,
            "utilisation": steps * self.flop_per_step / seconds / self.peak,
            "memory_gb": memory / 1e9,
        }
        ranks = runtime.gather(own)
        worst = {name: (min if name == "utilisation" else max)(each[name] for each in ranks) for name in own}
        record = {"images_per_s": steps * runtime.train.batch_size / seconds} | worst
        return record | ({"ranks": ranks} if len(ranks) > 1 else {})


class Profiler:
    """Writes one Chrome trace of a few steps, soon after the start."""

    def __init__(self, path: Path, steps: range) -> None:
        self.path, self.steps = path, steps[: _STEPS_BEFORE_PROFILING + _PROFILED_STEPS][-_PROFILED_STEPS:]
        self._profile: profile | None = None

    def before(self, step: int) -> None:
        if step == self.steps.start:
            self._profile = profile()
            self._profile.start()

    def after(self, step: int) -> None:
        if step == self.steps[-1]:
            self.close()

    def close(self) -> None:
        if self._profile:
            finished, self._profile = self._profile, None
            finished.stop()
            with replacing(self.path) as partial:
                finished.export_chrome_trace(str(partial))
