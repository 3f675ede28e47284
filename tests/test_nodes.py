"""What a rank finds on its node: GPUs that torch cannot use, Debian's hosts file, a failing network."""

import os
import shlex
import sys

import pytest
import torch
import torch.distributed as dist

from hla_vit.config import Config
from hla_vit.errors import LostRank, UserError
from hla_vit.search.driver import JournalQueue, Work
from hla_vit.search.journal import Trial, opened_journal
from hla_vit.search.resources import Allocation
from hla_vit.search.worker import run_trial
from hla_vit.training import node
from hla_vit.training.failures import explained_failures
from hla_vit.training.stopping import StopRequest
from tests.helpers import ROOT, config_of, finish, flags, refusal, result, start


def on_two_hosts(loopback, command):
    """Runs a shell command on n1 and n2 at once, with $NODE set to 0 and 1."""
    script = 'NODE=1 $ON_N2 bash -c "$0" & NODE=0 bash -c "$0" && wait $!'
    hosts = ROOT / "tests/two_hosts.sh"
    return finish(start(loopback, hosts, "timeout", 200, "bash", "-c", script, command))


def test_two_nodes_train_though_each_knows_its_name_as_loopback(loopback, data, tmp_path):
    arguments = shlex.join(flags(data, tmp_path, train__max_steps=3, train__timeout_s=100))
    launch = f"accelerate launch --config_file {ROOT}/launch/multi_node.yaml --num_processes 2"
    on_two_hosts(loopback, f"{launch} --machine_rank $NODE --main_process_ip n1 -m hla_vit train {arguments}")
    assert result(tmp_path)["world_size"] == 2


def test_ranks_without_a_launcher_choose_the_shared_network_for_gloo_and_nccl(loopback):
    program = (
        "import os, torch.distributed as dist; from hla_vit.training import node; node.prepare(100); "
        "dist.init_process_group('gloo'); dist.barrier(); dist.destroy_process_group(); "
        "os.system('echo $RANK $GLOO_SOCKET_IFNAME $NCCL_SOCKET_IFNAME')"
    )
    world = "RANK=$NODE WORLD_SIZE=2 MASTER_ADDR=n1 MASTER_PORT=29500"
    said = on_two_hosts(loopback, f"{world} {sys.executable} -c {shlex.quote(program)}")
    assert "0 wire1 =wire1" in said and "1 wire2 =wire2" in said


@pytest.fixture
def machine(monkeypatch, tmp_path):
    """Has no GPU for torch. Call it with a line for `nvidia-smi` to print."""
    for name in ("ACCELERATE_USE_CPU", "CUDA_VISIBLE_DEVICES", "SLURM_GPUS_ON_NODE", "SLURM_JOB_ID"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(node, "_DEVICE_FILES", tmp_path)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")

    def show(line):
        (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\necho '{line}'")
        (tmp_path / "nvidia-smi").chmod(0o755)

    show("No devices were found")
    return show


@pytest.mark.parametrize("sign", ["SLURM_GPUS_ON_NODE", "CUDA_VISIBLE_DEVICES", "driver", "nvidia0"])
def test_gpus_that_torch_cannot_use_are_refused_unless_the_cpu_is_wanted(
    machine, without_ray, data, tmp_path, monkeypatch, sign
):
    assert node.prepare() == "cpu"
    if sign == "driver":
        machine("NVIDIA A100, 535.104.05, 8.0")
    elif sign == "nvidia0":
        (tmp_path / sign).touch()
    else:
        monkeypatch.setenv(sign, "1")
    arguments = flags(data, tmp_path / "out", train__max_steps=1)
    for command in ("train", "search"):
        message = refusal(command, *arguments)
        assert "pip install" in message and "cu126" in message and 'CUDA_VISIBLE_DEVICES=""' in message
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert node.prepare() == "cpu" and "Ray would" in refusal("search", *arguments)


def test_a_trial_that_lands_on_an_unusable_gpu_ends_the_search(data, tmp_path):
    with opened_journal(tmp_path, {}) as journal, journal.scratch() as scratch:
        trials = iter([journal.add(Trial(name, {}, 20)) for name in "ab"])
        work = Work(journal, config_of(data, tmp_path), "val_accuracy", trials, print)
        queue = JournalQueue(work, Allocation(gpus=1, cpus=1, ranks=1, concurrent_trials=1), scratch)
        granted = {"CUDA_VISIBLE_DEVICES": "99", "ACCELERATE_USE_CPU": "false"}
        for report in run_trial(**queue.start_next("first"), environment=granted):
            queue.on_report("first", report)
        assert "pip install" in queue.refusal or "check CUDA_VISIBLE_DEVICES" in queue.refusal
        assert queue.start_next("second") is None


@pytest.mark.parametrize(("capability", "works"), [((7, 0), False), ((8, 9), True), ((13, 0), True)])
def test_a_gpu_needs_kernels_of_its_generation(machine, monkeypatch, capability, works):
    machine("A GPU, 580.65.06, {}.{}".format(*capability))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_86", "sm_120", "compute_120"])
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    if works:
        assert node.prepare() == "cuda"
    else:
        with pytest.raises(UserError, match=r"capability 7\.0.*cu126"):
            node.prepare()


def explained(error):
    with pytest.raises(UserError) as raised, explained_failures(Config()):
        raise error
    return raised.value


def test_a_network_error_keeps_its_cause():
    last = "Last error:\nError while creating shared memory segment /dev/shm/nccl-1 (size 9637888)"
    error = explained(dist.DistBackendError(f"NCCL error in: {'path/' * 40}, unhandled system error\n{last}"))
    assert "/dev/shm/nccl-1" in str(error) and "died" not in str(error) and isinstance(error, LostRank)
    error = explained(RuntimeError("Distributed package doesn't have NCCL built in"))
    assert "NCCL built in" in str(error) and "died" not in str(error) and not isinstance(error, LostRank)


def test_a_stop_file_is_seen_while_nfs_still_remembers_it_as_missing(tmp_path, monkeypatch):
    (stop := tmp_path / "stop").touch()
    stat = os.stat
    monkeypatch.setattr(os, "stat", lambda path, **more: stat(f"{path}-" if path == stop else path, **more))
    assert not stop.exists() and StopRequest([stop]).poll()
