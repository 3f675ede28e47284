"""Where a trial stands. The values are stored in journals and in trials.parquet."""

from enum import StrEnum


class Status(StrEnum):
    WAITING = "waiting"
    RUNNING = "running"
    FINISHED = "finished"
    STOPPED = "stopped"
    """By early stopping. A trial that was interrupted is waiting."""
    DIVERGED = "diverged"
    FAILED = "failed"

    @property
    def has_ended(self) -> bool:
        return self not in (Status.WAITING, Status.RUNNING)

    @property
    def label(self) -> str:
        return "stopped early" if self is Status.STOPPED else self.value
