"""One trial on its node: the ordinary trainer in processes of its own, watched through its files."""

import ctypes
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Generator
from contextlib import suppress
from pathlib import Path
from typing import Any

from hla_vit.files import exists_now, read_json_lines
from hla_vit.search.status import Status

STOPPED_EARLY_FILE = "stopped-early"
SECONDS_TO_SAVE = 25
_HEARTBEAT_S = 3
_PR_SET_PDEATHSIG = 1


def _start_ranks(
    folder: Path, arguments: list[str], ranks: int, environment: dict[str, str]
) -> list[subprocess.Popen[bytes]]:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    shared = os.environ | environment | {"HLA_VIT_JOB_DIR": str(folder)}
    world = {"WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
    prctl = ctypes.CDLL(None).prctl if sys.platform == "linux" else None
    processes = []
    with (folder / "log.txt").open("ab") as log:
        for rank in range(ranks):
            place = world | {"RANK": rank, "LOCAL_RANK": rank} if ranks > 1 else {}
            process = subprocess.Popen(
                [sys.executable, "-m", "hla_vit", "train", *arguments],
                env=shared | {name: str(value) for name, value in place.items()},
                stdout=log,
                stderr=log,
                # If Ray dies, the trainer is not killed with its group, but told to save and end.
                start_new_session=True,
                preexec_fn=prctl and (lambda: prctl(_PR_SET_PDEATHSIG, signal.SIGTERM)),
            )
            processes.append(process)
    return processes


def _end(processes: list[subprocess.Popen[bytes]], patience_s: float) -> None:
    for process in processes:
        process.terminate()
    deadline = time.monotonic() + patience_s
    for process in processes:
        with suppress(subprocess.TimeoutExpired):
            process.wait(deadline - time.monotonic())
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)  # With any compiler that it started.
        process.wait()


def _outcome(folder: Path) -> tuple[str, str]:
    """The word that `hla-vit train` last wrote about this run, and its message."""
    file = folder / "outcome"
    word, _, message = (file.read_text("utf-8") if exists_now(file) else "").partition("\n")
    return word, message


def _ending(folder: Path, codes: list[int]) -> tuple[Status, str]:
    outcome, message = _outcome(folder)
    if outcome in (Status.FINISHED, Status.DIVERGED):
        return Status(outcome), message
    if outcome == "stopped" or 128 + signal.SIGTERM in codes or -signal.SIGTERM in codes:
        return Status.WAITING, ""
    last_line = (folder / "log.txt").read_text(errors="replace").strip().rpartition("\n")[2]
    return Status.FAILED, message or f"exit code {codes[0]}: {last_line}"


def run_trial(
    folder: Path, arguments: list[str], ranks: int, metric: str, known_step: int, environment: dict[str, str]
) -> Generator[dict[str, Any], None, None]:
    """Yields each validation after `known_step`, and last how the run ended."""
    folder.mkdir(parents=True, exist_ok=True)
    for stale in ("outcome", "stop", STOPPED_EARLY_FILE):
        if exists_now(folder / stale):
            (folder / stale).unlink(missing_ok=True)
    processes = _start_ranks(folder, arguments, ranks, environment)
    log, size_read = folder / "metrics.jsonl", 0
    try:
        ended, reported_at = False, time.monotonic()
        while not ended:
            time.sleep(0.05)
            if time.monotonic() > reported_at + _HEARTBEAT_S:  # Ray can stop a trial only when it reports.
                reported_at = time.monotonic()
                yield {"step": 0}
            codes = [process.poll() for process in processes]
            ended = None not in codes or any(codes)
            size = log.stat().st_size if log.exists() else 0
            if size == size_read and not ended:
                continue
            size_read = size
            for record in read_json_lines(log):
                if record["step"] > known_step and metric in record:
                    known_step = record["step"]
                    yield {"step": known_step, "score": record[metric], "seconds": record["seconds"]}
    finally:
        stopped_early = exists_now(folder / STOPPED_EARLY_FILE)
        _end(processes, 0 if stopped_early else SECONDS_TO_SAVE)
        if stopped_early:
            shutil.rmtree(folder / "checkpoints", ignore_errors=True)
    status, message = _ending(folder, [process.returncode for process in processes])
    yield {"status": status.value, "message": message, "outcome": _outcome(folder)[0]}


def save_and_stop(folders: list[Path]) -> None:
    """Asks trials to stop through files, which reach every node, and waits for their checkpoints."""
    deadline = time.monotonic() + SECONDS_TO_SAVE
    started = [folder for folder in folders if exists_now(folder)]
    for folder in started:
        (folder / "stop").touch()
    for folder in started:
        while _outcome(folder)[0] == "running" and time.monotonic() < deadline:
            time.sleep(0.1)
