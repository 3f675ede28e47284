"""What only a GPU can show. Run these on a new cluster: benchmarks/gpu_check.sh."""

import sys
from importlib.util import find_spec

import pytest
import torch

from tests.helpers import finish, flags, learner_and_batches, losses, result, run_ranks, start

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")]
# The largest power of two, up to 8, which then divides the batch.
ALL_GPUS = min(8, 1 << max(0, torch.cuda.device_count().bit_length() - 1))
SHORT = {"train__max_steps": 8, "train__lr": 1e-4, "train__clip_norm": 0.5}


def alone(data, out, env=None, **changes):
    finish(start(sys.executable, "-m", "hla_vit", "train", *flags(data, out, **SHORT | changes), env=env))
    return losses(out)


@pytest.fixture(scope="module")
def on_cpu(data, tmp_path_factory):
    return alone(data, tmp_path_factory.mktemp("cpu"), {"CUDA_VISIBLE_DEVICES": ""})


def test_cuda_graphs_in_mixed_precision_follow_the_cpu(data, on_cpu, tmp_path):
    assert alone(data, tmp_path, train__precision="auto", train__compile=True) == pytest.approx(
        on_cpu, abs=0.03
    )
    assert (
        result(tmp_path)["device"] == torch.cuda.get_device_name() and result(tmp_path)["test"]["count"] == 35
    )


def test_fp16_scales_its_loss(data, on_cpu, tmp_path):
    assert alone(data, tmp_path, train__precision="fp16") == pytest.approx(on_cpu, abs=0.03)


@pytest.mark.parametrize("stage", [0, 1, 2])
@pytest.mark.parametrize("ranks", sorted({1, ALL_GPUS}))
def test_nccl_with_synchronised_batchnorm_follows_the_cpu(data, on_cpu, tmp_path, ranks, stage):
    if stage and not find_spec("deepspeed"):
        pytest.skip("needs DeepSpeed")
    run_ranks(ranks, flags(data, tmp_path, train__zero_stage=stage, train__batch_norm="sync", **SHORT))
    assert losses(tmp_path) == pytest.approx(on_cpu, abs=5e-3)
    assert (result(tmp_path)["world_size"], result(tmp_path)["val"]["count"]) == (ranks, 21)


def test_a_step_has_no_host_sync_and_skips_an_overflow(data):
    finish(start(sys.executable, "-m", "tests.test_gpu", data))


def _steps_without_sync(data):
    learner, (batch,) = learner_and_batches(data, 1, train__precision="auto", train__clip_norm=1.0)
    learner.step(batch, 1e-3)
    before = learner.weights()
    torch.cuda.set_sync_debug_mode("error")
    learner.step(batch._replace(targets=batch.targets * torch.nan), 1e-3)
    torch.cuda.set_sync_debug_mode("default")
    assert all(
        torch.equal(value, before[name]) for name, value in learner.weights().items() if "batches" not in name
    )


if __name__ == "__main__":
    _steps_without_sync(sys.argv[1])
