"""What only a GPU can show: each path against the CPU. `make gpu-check` runs these."""

import subprocess
import sys
from functools import cache
from pathlib import Path

import pytest
import torch

from tests.helpers import (
    finish,
    flags,
    learner_and_batches,
    losses,
    rehearse,
    result,
    run_ranks,
    start,
    start_ranks,
    state_of,
)

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")]
# The largest power of two, from 2 to 8, which then divides the batch.
RANKS = min(8, max(2, 1 << max(0, torch.cuda.device_count().bit_length() - 1)))
SHORT = {"train__max_steps": 8, "train__lr": 1e-4, "train__clip_norm": 0.5, "train__checkpoint_every": 4}
EVERY_SETTING = {"train__sam": 0.05, "train__ema": 0.5, "train__loss": "focal", "train__freeze": "stem"}
EVERY_SETTING |= {"augment__mixup": 0.4, "augment__cutmix": 1, "augment__colour": 0.2}
FROZEN, SYNC = {"train__batch_norm": "frozen"}, {"train__batch_norm": "sync"}
AUTO = {"train__precision": "auto"}
# For each path: the recipe, which the CPU follows too; how the GPUs run it; and whether as graphs.
ALONE = {
    "ordinary step": ({}, {"train__cuda_graph": False}, False),
    "graphs": ({}, AUTO, True),
    "compiled graphs": ({}, AUTO | {"train__compile": True}, True),
    "fp16": ({}, {"train__precision": "fp16"}, True),
    "ViT backbone": ({"model__backbone": "test_vit", "model__backbone_drop_path": 0.2}, AUTO, True),
    "every recipe setting": (EVERY_SETTING, AUTO, True),
    "SGD": ({"train__optimizer": "sgd", "train__optimizer__momentum": 0.9}, AUTO, True),
    "Muon": ({"train__optimizer": "muon"}, AUTO, True),
}
TOGETHER = {
    "graphs": (FROZEN, {"train__accumulation": 2}, True),
    "compiled graphs with bf16 traffic": (
        FROZEN,
        AUTO | {"train__compile": True, "train__gradient_traffic": "bf16"},
        True,
    ),
    "synchronised BatchNorm": (SYNC, {}, False),
    "ZeRO-1": (FROZEN, {"train__zero_stage": 1}, False),
    "ZeRO-2 with synchronised BatchNorm": (SYNC, {"train__zero_stage": 2}, False),
}


def train_alone(data, out, settings, env=None):
    finish(start(sys.executable, "-m", "hla_vit", "train", *flags(data, out, **SHORT | settings), env=env))


def assert_follows_the_cpu(data, folder, recipe, running, graphed):
    train_alone(data, folder / "cpu", recipe, {"CUDA_VISIBLE_DEVICES": "", "ACCELERATE_USE_CPU": "true"})
    outcome, expected = result(folder / "gpu"), result(folder / "cpu")
    tolerance = 0.03 if "train__precision" in running else 5e-3
    assert losses(folder / "gpu") == pytest.approx(losses(folder / "cpu"), abs=tolerance)
    assert outcome["test"]["loss"] == pytest.approx(expected["test"]["loss"], abs=0.05)
    assert outcome["cuda_graph"] == graphed, outcome["fallbacks"]
    assert outcome["compiled"] == ("train__compile" in running), outcome["fallbacks"]
    assert outcome["device"] == torch.cuda.get_device_name() and outcome["test"]["count"] == 35


@pytest.mark.parametrize("path", ALONE)
def test_one_gpu(data, tmp_path, path):
    recipe, running, _ = ALONE[path]
    train_alone(data, tmp_path / "gpu", recipe | running)
    assert_follows_the_cpu(data, tmp_path, *ALONE[path])


def as_its_own_host(rank):
    """NCCL refuses two ranks on one GPU, unless it takes them for two machines."""
    nccl = {"NCCL_HOSTID": f"host{rank}", "NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": 1}
    return nccl | {"LOCAL_RANK": 0, "LOCAL_WORLD_SIZE": 1} if torch.cuda.device_count() == 1 else {}


@cache
def ranks_can_share_a_gpu():
    program = "import torch; torch.distributed.init_process_group('nccl'); t = torch.ones(1).cuda()"
    program += "; torch.distributed.all_reduce(t); assert t == 2; torch.distributed.destroy_process_group()"
    processes = start_ranks(2, [], program=["-c", program], environment=as_its_own_host)
    try:
        return not any(process.wait(60) for process in processes)
    except subprocess.TimeoutExpired:
        return False
    finally:
        for process in processes:
            process.kill()


@pytest.mark.parametrize("path", TOGETHER)
def test_nccl_ranks(data, tmp_path, path):
    if torch.cuda.device_count() == 1 and not ranks_can_share_a_gpu():
        pytest.skip("this NCCL cannot put two ranks on one GPU")
    recipe, running, _ = TOGETHER[path]
    run_ranks(RANKS, flags(data, tmp_path / "gpu", **SHORT | recipe | running), environment=as_its_own_host)
    assert result(tmp_path / "gpu")["world_size"] == RANKS
    assert_follows_the_cpu(data, tmp_path, *TOGETHER[path])


def test_a_checkpoint_written_in_the_background_resumes(data, tmp_path):
    train_alone(data, run := tmp_path / "gpu", {})
    (run / "result.json").unlink()
    (run / "checkpoints/step-00000008.safetensors").unlink()
    train_alone(data, run, {})
    assert_follows_the_cpu(data, tmp_path, {}, {}, True)


def test_a_step_that_cannot_be_recorded_falls_back(data, tmp_path):
    program = [sys.executable, "-m", "tests.unrecordable_rank", *flags(data, tmp_path / "gpu", **SHORT)]
    assert "not replayed" in finish(start(*program))
    assert_follows_the_cpu(data, tmp_path, {}, {}, False)


def test_a_replay_has_no_host_sync_and_skips_an_overflow(data):
    finish(start(sys.executable, "-m", "tests.test_gpu", data))


def _steps_without_sync(data):
    learner, batches = learner_and_batches(data, 2, train__precision="auto", train__clip_norm=1.0)
    assert rehearse(learner, batches) == []
    learner.step(batches[0], 0, 1e-3)
    before = state_of(learner)
    batches[1].targets["classes"][0] = torch.nan
    torch.cuda.set_sync_debug_mode("error")
    learner.step(batches[1], 1, 1e-3)
    torch.cuda.set_sync_debug_mode("default")
    torch.testing.assert_close(state_of(learner), before, rtol=0, atol=0)


if __name__ == "__main__":
    _steps_without_sync(Path(sys.argv[1]))
