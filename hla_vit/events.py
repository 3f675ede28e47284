"""What training tells its caller."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Notice:
    text: str


@dataclass(frozen=True)
class Started:
    description: dict[str, Any]
    step: int
    """Above 0 for a resumed run."""
    total_steps: int


@dataclass(frozen=True)
class Stepped:
    """A step between log lines; its loss stays on the device."""

    step: int


@dataclass(frozen=True)
class Logged:
    record: dict[str, Any]
    """A line of metrics.jsonl."""


@dataclass(frozen=True)
class Stopped:
    step: int


@dataclass(frozen=True)
class Finished:
    result: dict[str, Any]
    folder: Path


Event = Notice | Started | Stepped | Logged | Stopped | Finished
