"""One trial on its node: the ordinary trainer in processes of its own, watched through its files."""

import os
import shutil
import signal
import socket
import time
from collections.abc import Generator
from pathlib import Path
from typing import Any

from hla_vit.files import exists_now, read_json_lines
from hla_vit.search.forks import ForkServer, server_for
from hla_vit.search.status import Status

STOPPED_EARLY_FILE = "stopped-early"
SECONDS_TO_SAVE = 25
_HEARTBEAT_S = 3


def _start_ranks(server: ForkServer, folder: Path, arguments: list[str], ranks: int) -> list[int]:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    world = {"WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
    pids = []
    for rank in range(ranks):
        variables: dict[str, object] = {"HLA_VIT_JOB_DIR": folder}
        if ranks > 1:
            variables |= world | {"RANK": rank, "LOCAL_RANK": rank}
        environment = {name: str(value) for name, value in variables.items()}
        pids.append(server.start(arguments, folder / "log.txt", environment))
    return pids


def _outcome(folder: Path) -> tuple[str, str]:
    """The word that `hla-vit train` last wrote about this run, and its message."""
    file = folder / "outcome"
    word, _, message = (file.read_text("utf-8") if exists_now(file) else "").partition("\n")
    return word, message


def _ending(folder: Path, codes: list[int | None]) -> tuple[Status, str]:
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
    server = server_for(os.environ | environment)
    pids = _start_ranks(server, folder, arguments, ranks)
    log, size_read = folder / "metrics.jsonl", 0
    try:
        ended, reported_at = False, time.monotonic()
        while not ended:
            if time.monotonic() > reported_at + _HEARTBEAT_S:  # Ray can stop a trial only when it reports.
                reported_at = time.monotonic()
                yield {"step": 0}
            codes = server.poll(pids, 0.05)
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
        exit_codes = server.end(pids, 0 if stopped_early else SECONDS_TO_SAVE)
        if stopped_early:
            shutil.rmtree(folder / "checkpoints", ignore_errors=True)
    status, message = _ending(folder, exit_codes)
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
