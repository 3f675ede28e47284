"""Starts a private Ray cluster or joins an existing one, without any outside contact."""

import dataclasses
import logging
import os
import secrets
import signal
import socket
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any
from unittest.mock import patch

import psutil

from hla_vit import addresses
from hla_vit.cores import usable_cores
from hla_vit.errors import UserError, first_line, some
from hla_vit.search.resources import Allocation, Resources, allocate
from hla_vit.search.worker import SECONDS_TO_SAVE

RAY_SETTINGS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # Otherwise Ray finds a node's address by probing the route to a public host. We always give it.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_kill_child_processes_on_worker_exit": "false",  # A trainer ends by itself, after saving.
    "RAY_AIR_NEW_OUTPUT": "0",
    "RAY_TRAIN_ENABLE_V2_MIGRATION_WARNINGS": "0",
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_DISABLE_SIGINT_HANDLER": "1",
    "TUNE_DISABLE_STRICT_METRIC_CHECKING": "1",
    "TUNE_FUNCTION_THREAD_TIMEOUT_S": str(SECONDS_TO_SAVE + 10),
}
NODE_PATIENCE_S = 180
_OBJECT_STORE_BYTES = 100 * 2**20


@contextmanager
def connected(asked: Resources) -> Iterator[Allocation]:
    """Joins the cluster at `asked.address`, or starts one that ends with this context."""
    from hla_vit.training.node import usable_gpus, wants_cpu  # Here, so that `serve_node` needs no torch.

    job_nodes = int(os.environ.get("HLA_VIT_RAY_NODES", 0))  # Set by search.sbatch.
    gpus_here = 0
    if job_nodes or not asked.address:  # Otherwise this may be a login node, on which no trial runs.
        if asked.gpus is None and wants_cpu():
            asked = dataclasses.replace(asked, gpus=0)
        if asked.gpus != 0:
            gpus_here = usable_gpus()
    with patch.dict(os.environ, RAY_SETTINGS), warnings.catch_warnings(action="ignore"), ExitStack() as stack:
        if asked.address:
            _join(asked.address, job_nodes, stack)
        else:
            _start_private(gpus_here, stack)
        yield allocate(asked, [node["Resources"] for node in _live_nodes()])


def _live_nodes() -> list[dict[str, Any]]:
    import ray

    return [node for node in ray.nodes() if node["Alive"]]


def _initialise(**options: Any) -> None:
    import ray  # Only now, because it reads its settings when it is imported.

    on_term = signal.getsignal(signal.SIGTERM)
    terminated = False
    try:
        ray.init(logging_level=logging.CRITICAL, log_to_driver=False, **options)
    except (ConnectionError, ray.exceptions.RayError) as error:
        raise UserError(f"Ray did not start: {first_line(error)} Check --address and its token.") from error
    except SystemExit:
        terminated = True
        raise
    finally:
        # Ray installs its own handler, which prints a stack dump and exits with another status.
        signal.signal(signal.SIGTERM, on_term)
        if terminated:
            signal.raise_signal(signal.SIGTERM)


def _join(address: str, expected_nodes: int, stack: ExitStack) -> None:
    # The batch script starts its nodes and this process at the same time.
    deadline = time.monotonic() + (NODE_PATIENCE_S if expected_nodes else 0)
    own = _address_towards_head(address, deadline)
    if addresses.is_loopback(own):
        # The head is this machine. Ray looks for our node by the address that it was started with.
        own = _registered_address(address) or own
    _initialise(address=address, _node_ip_address=own)
    stack.callback(_shut_down)
    while len(nodes := _live_nodes()) < expected_nodes:
        if time.monotonic() > deadline:
            raise UserError(
                f"Only {len(nodes)} of {expected_nodes} nodes joined Ray within {NODE_PATIENCE_S} s "
                f"({some((node['NodeManagerHostname'] for node in nodes), 16)}). The job's log has the "
                f"others' errors. Check that they reach {address}, or leave them out with sbatch --exclude."
            )
        time.sleep(0.5)


def _registered_address(head: str) -> str | None:
    """The address under which this machine has joined the cluster."""
    import ray

    try:
        nodes = ray._raylet.GcsClient(head).get_all_node_info(timeout=30).values()  # type: ignore[attr-defined]
    except (ConnectionError, ray.exceptions.RayError) as error:
        raise UserError(f"Ray refused: {first_line(error)} Check --address and its token.") from error
    return next(filter(addresses.interface_of, (node.node_manager_address for node in nodes)), None)


def _address_towards_head(address: str, deadline: float) -> str:
    """Waits until the head answers."""
    host, _, port = address.rpartition(":")
    if not host or not port.isdecimal() or int(port) > 65535:
        raise UserError(f"--address is {address}, but must be the HOST:PORT of a Ray cluster's head.")
    while True:
        try:
            socket.create_connection((host, int(port)), timeout=10).close()
        except OSError as error:
            if time.monotonic() >= deadline:
                raise UserError(
                    f"No Ray cluster answers at {address} ({error}). Check that its head is running there."
                ) from error
            time.sleep(1)
        else:
            return addresses.address_towards(host)


def _private_home(folder: str) -> str:
    """With this file in their home, Ray's daemons skip their look-ups of cloud metadata."""
    Path(folder).mkdir(mode=0o700, exist_ok=True)
    Path(folder, "ray_bootstrap_config.yaml").write_text("{}")
    return folder


def _start_private(gpus: int, stack: ExitStack) -> None:
    """On loopback and behind a token."""
    home = _private_home(tempfile.mkdtemp(prefix="ray", dir="/tmp"))  # Short, for its sockets' paths.
    os.environ.update(RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=secrets.token_hex(32))
    earlier = set(psutil.Process().children(recursive=True))
    try:
        with patch.dict(os.environ, HOME=home):
            _initialise(
                address="local",
                include_dashboard=False,
                num_cpus=usable_cores(),
                num_gpus=gpus,
                object_store_memory=_OBJECT_STORE_BYTES,
                _temp_dir=home,
            )
    finally:
        daemons = [str(process.pid) for process in set(psutil.Process().children(recursive=True)) - earlier]
        janitor = [sys.executable, "-m", "hla_vit.search.janitor", home, *daemons]
        stack.enter_context(subprocess.Popen(janitor, stdin=subprocess.PIPE, start_new_session=True))
    stack.callback(_shut_down)


def _shut_down() -> None:
    """An idle actor of our own Ray would outlive the command by a moment."""
    import ray

    descendants = psutil.Process().children(recursive=True)
    ray.shutdown()
    for process in descendants:
        with suppress(psutil.NoSuchProcess):
            if process.name().startswith("ray::"):
                process.kill()


def serve_node(home: str, head: str, *arguments: str) -> None:
    """`ray start` on one node of a SLURM job, on the network that reaches the address `head`."""
    os.environ.update(RAY_SETTINGS, HOME=_private_home(home))
    from ray.scripts import scripts

    own = addresses.address_towards(head)
    # With its probe off, `ray start` refuses to join a cluster, as it cannot find its own address.
    with (
        patch.object(scripts.services, "get_node_ip_address", lambda *_: own),
        patch.object(scripts.ray_constants, "ENABLE_RAY_CLUSTER", True),
    ):
        ports = ["--min-worker-port=0", "--max-worker-port=0", "--dashboard-agent-listen-port=0"]
        node = [f"--node-ip-address={own}", f"--object-store-memory={_OBJECT_STORE_BYTES}"]
        scripts.start(["--block", *node, *ports, *arguments])
