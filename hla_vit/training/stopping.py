"""Requests to save and stop: a signal, a stop file, or the death of the launcher."""

import os
import signal
import threading
import time
from pathlib import Path
from typing import Any

from hla_vit.files import exists_now
from hla_vit.training import launcher

_LOOK_EVERY_S = 0.25


class StopRequest:
    def __init__(self, files: list[Path]) -> None:
        self.files = files
        self.requested = False
        self._parent = os.getppid() if launcher.is_launched() else None
        self._next_look = 0.0
        self._handlers: dict[int, Any] = {}

    def __enter__(self) -> "StopRequest":
        if threading.current_thread() is threading.main_thread():
            self._handlers = {
                number: signal.signal(number, self._on_signal) for number in (signal.SIGTERM, signal.SIGINT)
            }
        return self

    def __exit__(self, *exception: object) -> None:
        for number, handler in self._handlers.items():
            signal.signal(number, handler)

    def _on_signal(self, *_: object) -> None:
        self.requested = True

    def poll(self) -> bool:
        # Ranks left behind by a killed launcher would hold the run against its successor.
        orphaned = self._parent is not None and os.getppid() != self._parent
        if (now := time.monotonic()) > self._next_look:  # A network file system answers slowly.
            self._next_look = now + _LOOK_EVERY_S
            self.requested |= any(exists_now(file) for file in self.files)
        return self.requested or orphaned
