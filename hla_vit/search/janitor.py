"""Ends Ray's daemons and removes their folder once the search is gone, even if it was killed.

Ray's agents would otherwise linger for a minute. Run as: janitor FOLDER PID...
"""

import shutil
import sys
from contextlib import suppress

import psutil


def main(folder: str, *pids: str) -> None:
    daemons = []
    for pid in pids:
        with suppress(psutil.NoSuchProcess):
            daemons.append(psutil.Process(int(pid)))  # Remembers its start time, so a reused id is safe.
    sys.stdin.read()  # Returns when the search closes the pipe, or dies.
    for daemon in daemons:
        with suppress(psutil.NoSuchProcess):
            daemon.kill()
    shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
