"""One thread that writes the log and the checkpoints in order, while the steps go on."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor


class BackgroundWriter:
    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1)
        self._last: Future[None] | None = None
        self.error: Exception | None = None
        """The first failure. Nothing is written after it, so no checkpoint runs ahead of the log."""

    def submit(self, write: Callable[[], object]) -> None:
        self._last = self._thread.submit(self._attempt, write)

    def _attempt(self, write: Callable[[], object]) -> None:
        try:
            if not self.error:
                write()
        except Exception as error:
            self.error = error

    def wait(self) -> None:
        """Until all is written. Raises what a write raised."""
        if self._last:
            self._last.result()
        if self.error:
            raise self.error

    def close(self, last_call: Callable[[], object]) -> None:
        """`last_call` runs on the same thread, even after a failure."""
        self._thread.submit(last_call)
        self._thread.shutdown()
