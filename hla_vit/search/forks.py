"""Starts trainers through a fork server (`hla_vit.cli.fork_server`), which lasts as long as this process."""

import json
import os
import select
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path


class ForkServer:
    def __init__(self, environment: dict[str, str]) -> None:
        self.environment = environment
        self.exit_codes: dict[int, int | None] = {}
        """By process id. None while that trainer runs."""
        self.process = subprocess.Popen(
            [sys.executable, "-m", "hla_vit.cli.fork_server"],
            env=environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            bufsize=0,
            start_new_session=True,  # If Ray dies, the trainers are not killed with its group, but save.
        )

    def start(self, arguments: list[str], log: Path, environment: dict[str, str]) -> int:
        """Runs `hla-vit train` with these further variables, and returns its process id."""
        assert self.process.stdin
        request = {"arguments": arguments, "log": str(log), "environment": environment}
        self.process.stdin.write(json.dumps(request).encode() + b"\n")
        while True:
            pid = self._read_reply()
            if self.exit_codes[pid] is None:
                return pid

    def _read_reply(self) -> int:
        assert self.process.stdout
        if not (line := self.process.stdout.readline()):
            raise ChildProcessError("The fork server has died.")
        pid, state = line.split()
        self.exit_codes[int(pid)] = None if state == b"started" else int(state)
        return int(pid)

    def poll(self, pids: list[int], seconds: float) -> list[int | None]:
        """The exit codes, after waiting that long for a trainer to end."""
        assert self.process.stdout
        if select.select([self.process.stdout], [], [], max(0, seconds))[0]:
            self._read_reply()
        return [self.exit_codes[pid] for pid in pids]

    def end(self, pids: list[int], patience_s: float) -> list[int | None]:
        """Asks the trainers to save and end, kills what remains after that long, and returns their codes."""
        for pid in pids:
            if self.exit_codes[pid] is None:
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGTERM)
        deadline = time.monotonic() + patience_s
        while None in self.poll(pids, 0) and time.monotonic() < deadline:
            self.poll(pids, 0.05)
        for pid in pids:
            with suppress(ProcessLookupError):
                os.killpg(pid, signal.SIGKILL)  # With any compiler that it started.
        while None in self.poll(pids, 0):
            self.poll(pids, 0.05)
        return [self.exit_codes.pop(pid) for pid in pids]

    def close(self) -> None:
        self.process.communicate()


_current: ForkServer | None = None


def server_for(environment: dict[str, str]) -> ForkServer:
    """Libraries read their variables when they are imported, so other variables need another server."""
    global _current
    if _current and (_current.environment != environment or _current.process.poll() is not None):
        _current.close()
        _current = None
    _current = _current or ForkServer(environment)
    return _current
