"""A lock for file systems that have none, such as Lustre mounted without `flock`.

The lease is a folder of numbered files, and belongs to whoever created the highest one. Its owner keeps
rewriting that file, so others can tell a killed owner from a live one without comparing clocks.
"""

import os
import socket
import threading
import time
from contextlib import suppress
from itertools import count
from pathlib import Path

import psutil

RENEW_EVERY_S = 1.0
EXPIRES_AFTER_S = 60.0
_RELEASED = "released"


class Lease:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._releasing = threading.Event()

    def acquire(self, patience_s: float) -> bool:
        """False if a live owner keeps it for `patience_s`. A silent owner is waited for until it expires."""
        self.folder.mkdir(exist_ok=True)
        deadline = time.monotonic() + patience_s
        seen, seen_at = self._newest(), time.monotonic()
        while True:
            number, content = seen
            is_free = content == _RELEASED or _has_died_here(content)
            if (is_free or time.monotonic() > seen_at + EXPIRES_AFTER_S) and self._claim(number + 1):
                return True
            time.sleep(0.1)
            newest = self._newest()
            if newest != seen:
                seen, seen_at = newest, time.monotonic()
                if newest[1] != _RELEASED and seen_at > deadline:
                    return False

    def release(self) -> None:
        self._releasing.set()
        self._renewer.join()

    def _numbers(self) -> list[int]:
        return sorted(int(name) for name in os.listdir(self.folder) if name.isdecimal())

    def _newest(self) -> tuple[int, str]:
        numbers = self._numbers()
        if not numbers:
            return 0, _RELEASED
        try:
            return numbers[-1], (self.folder / str(numbers[-1])).read_text()
        except FileNotFoundError:  # A successor has just removed it.
            return numbers[-1], ""

    def _claim(self, number: int) -> bool:
        file = self.folder / str(number)
        try:
            file.touch(exist_ok=False)
        except FileExistsError:
            return False
        *earlier, highest = self._numbers()
        if highest != number:
            return False
        file.write_text(f"{_host()} {os.getpid()}")
        for old in earlier:
            (self.folder / str(old)).unlink(missing_ok=True)
        self._renewer = threading.Thread(target=self._renew, args=(file,), daemon=True)
        self._renewer.start()
        return True

    def _renew(self, file: Path) -> None:
        for renewal in count():
            releasing = self._releasing.wait(RENEW_EVERY_S)
            # Written in place, so that a kill never leaves it empty.
            with suppress(OSError), file.open("r+") as stream:
                stream.write(_RELEASED if releasing else f"{_host()} {os.getpid()} {renewal}")
                stream.truncate()
            if releasing:
                return


def _host() -> str:
    """Containers may share a host name, but then each has process ids of its own."""
    namespace = Path("/proc/self/ns/pid")
    return f"{socket.gethostname()}/{namespace.stat().st_ino if namespace.exists() else 0}"


def _has_died_here(content: str) -> bool:
    words = content.split()
    return len(words) > 1 and words[0] == _host() and not psutil.pid_exists(int(words[1]))
