"""Real ranks under DDP and ZeRO."""

from contextlib import nullcontext

import pytest
import torch

from hla_vit import registry
from hla_vit.config import TrainConfig
from hla_vit.errors import UserError
from hla_vit.training import checkpoint
from hla_vit.training.launcher import agreed_precision
from hla_vit.training.zero import check_shardable
from tests.helpers import (
    ROOT,
    accelerate_launch,
    finish,
    flags,
    losses,
    metrics,
    result,
    run_ranks,
    train,
    train_until,
    weight_gap,
)

FROZEN = {"train__batch_norm": "frozen", "train__clip_norm": 0.5, "eval__select": "last"}
# The next BatchNorm cancels these biases, so their gradient is rounding noise, which Adam scales up.
CANCELLED = r"units\.[01]\.(bn3|downsample\.1)\.bias|units\.[12]\.(bn1|downsample\.1)\.running_mean"
ACCUMULATING = {"train__clip_norm": 0.5, "train__accumulation": 2, "train__lr": 4e-5, "eval__select": "last"}


def gradient_averages(run):
    """Adam's first moments. Unlike its updates, they would show a wrong scale of the gradients."""
    saved = checkpoint.load(checkpoint.newest_first(run / "checkpoints")[0])
    return torch.cat(
        [
            moment.flatten()
            for name, moment in sorted(saved.group("optimizer").items())
            if name.endswith("/exp_avg")
        ]
    )


def test_two_launched_ranks_match_one_and_count_each_image_once(data, tmp_path):
    train(data, tmp_path / "one", **FROZEN)
    launcher = ["--config_file", ROOT / "launch/cpu_ranks.yaml", ROOT / "launch/train.py"]
    assert "2 x CPU" in finish(accelerate_launch(*launcher, *flags(data, tmp_path / "two", **FROZEN)))
    assert losses(tmp_path / "two") == pytest.approx(losses(tmp_path / "one"), abs=1e-5)
    assert weight_gap(tmp_path / "one", tmp_path / "two") < 1e-4
    for split, count in ("val", 21), ("test", 35):
        two, one = result(tmp_path / "two")[split], result(tmp_path / "one")[split]
        assert two["count"] == count and two["confusion"] == one["confusion"]
        assert two["loss"] == pytest.approx(one["loss"], abs=1e-5)


def test_a_closed_runtime_leaves_no_thread_that_could_abort_the_exit():
    program = """
from pathlib import Path
from hla_vit import registry
from hla_vit.config import TrainConfig
from hla_vit.training.runtime import Runtime

def threads():
    return [name for name in Path("/proc/self/task").glob("*/comm") if "gloo" in name.read_text()]

runtime = Runtime(TrainConfig())
runtime.any_rank([True])
assert threads()
runtime.close()
assert not threads()
"""
    run_ranks(2, [], program=("-c", program))


def test_synchronised_batchnorm_matches_one_rank_with_the_whole_batch(data, tmp_path):
    short = {"train__max_steps": 6, "train__lr": 1e-4}
    train(data, tmp_path / "one", **short)
    run_ranks(2, flags(data, tmp_path / "two", train__batch_norm="auto", **short))
    assert result(tmp_path / "two")["batch_norm"] == "sync"
    assert losses(tmp_path / "two") == pytest.approx(losses(tmp_path / "one"), abs=1e-5)
    assert metrics(tmp_path / "two")[-1]["val_loss"] == pytest.approx(
        metrics(tmp_path / "one")[-1]["val_loss"], abs=1e-4
    )


def test_zero_matches_ddp_with_clipping_and_accumulation(data, tmp_path):
    program = ("-m", "tests.smooth_rank")
    for stage in (0, 1):
        run_ranks(
            2, flags(data, tmp_path / str(stage), train__zero_stage=stage, **ACCUMULATING), program=program
        )
    launcher = ["--use_deepspeed", "--zero_stage=2", "--num_processes=2", *program]
    finish(accelerate_launch(*launcher, *flags(data, tmp_path / "2", train__zero_stage=2, **ACCUMULATING)))
    for stage in "12":
        assert result(tmp_path / stage)["parallelism"] == f"ZeRO-{stage}"
        assert losses(tmp_path / stage) == pytest.approx(losses(tmp_path / "0"), abs=1e-5)
        assert weight_gap(tmp_path / stage, tmp_path / "0", CANCELLED) < 1e-5
        ours, ddp = gradient_averages(tmp_path / stage), gradient_averages(tmp_path / "0")
        assert (ours - ddp).norm() < 1e-3 * ddp.norm()


@pytest.mark.parametrize(("stage", "precision"), [(0, "bf16"), (2, "bf16"), (1, "fp16")])
def test_mixed_precision_and_bf16_traffic_stay_close_to_fp32(data, tmp_path, stage, precision):
    settings = {"train__max_steps": 8, "train__batch_norm": "sync", "train__clip_norm": 0.5}
    train(data, tmp_path / "fp32", **settings)
    mixed = {"train__zero_stage": stage, "train__precision": precision, "train__gradient_traffic": "bf16"}
    run_ranks(2, flags(data, tmp_path / "mixed", **settings, **mixed))
    assert losses(tmp_path / "mixed") == pytest.approx(losses(tmp_path / "fp32"), abs=0.03)
    assert 0 < weight_gap(tmp_path / "mixed", tmp_path / "fp32") < 0.05


def test_a_run_moves_between_world_sizes_and_between_zero_and_ddp(data, tmp_path):
    def leg(ranks, stage, stop_at):
        arguments = flags(
            data, tmp_path / "moved", train__zero_stage=stage, train__checkpoint_every=5, **FROZEN
        )
        run_ranks(
            ranks, [stop_at, tmp_path / "moved-images", *arguments], program=["-m", "tests.recording_rank"]
        )

    for ranks, stage, stop_at in (2, 2, 5), (1, 0, 10), (1, 1, 15), (4, 0, 20):
        leg(ranks, stage, stop_at)
    arguments = flags(data, tmp_path / "whole", **FROZEN)
    run_ranks(1, [20, tmp_path / "whole-images", *arguments], program=["-m", "tests.recording_rank"])

    def seen(name):
        return sorted(line for file in (tmp_path / name).iterdir() for line in file.read_text().splitlines())

    assert len(seen("whole-images")) == 20 * 16 and seen("moved-images") == seen("whole-images")
    assert losses(tmp_path / "moved") == pytest.approx(losses(tmp_path / "whole"), abs=1e-5)
    assert result(tmp_path / "moved")["world_size"] == 4


@pytest.mark.parametrize(("optimizer", "ranks", "stage"), [("radam", 2, 2), ("muon", 2, 2), ("muon", 4, 1)])
def test_other_optimizers_move_between_zero_and_ddp(data, tmp_path, optimizer, ranks, stage):
    settings = FROZEN | {"train__optimizer": optimizer, "train__ema": 0.5, "train__freeze": "stem"}
    settings |= {"train__max_steps": 9, "train__checkpoint_every": 3, "train__lr": 1e-2}
    train(data, tmp_path / "whole", **settings)
    train_until(3, data, moved := tmp_path / "moved", **settings)
    arguments = flags(data, moved, train__zero_stage=stage, **settings)
    run_ranks(ranks, [6, tmp_path / "images", *arguments], program=["-m", "tests.recording_rank"])
    train(data, moved, **settings)
    for name in ("loss", "grad_norm"):
        ours, expected = ([line[name] for line in metrics(run)] for run in (moved, tmp_path / "whole"))
        assert ours == pytest.approx(expected, rel=1e-3)
    assert weight_gap(moved, tmp_path / "whole") < 1e-4


@pytest.mark.parametrize("name", sorted(registry.parts("optimizer").keys() - {"muon"}))
def test_zero_refuses_the_optimizers_that_need_whole_tensors(name):
    needs_whole_tensors = name in ("adafactor", "lamb")
    with pytest.raises(UserError, match="cannot shard") if needs_whole_tensors else nullcontext():
        check_shardable(TrainConfig(optimizer=name))


def test_a_batch_that_the_ranks_do_not_divide_is_said_once(data, tmp_path):
    launcher = ["--multi_gpu", "--num_processes=2", ROOT / "launch/train.py"]
    output = finish(accelerate_launch(*launcher, *flags(data, tmp_path, train__batch_size=15)), code=1)
    assert output.count("must divide among 2 ranks") == 1


@pytest.mark.parametrize(
    ("launcher", "message"),
    [
        ("--cpu --num_processes 2", "asked for 2 processes but started 1"),
        ("--mixed_precision no", "precision fp32"),
    ],
)
def test_launcher_flags_are_never_ignored(data, tmp_path, launcher, message):
    command = [*launcher.split(), ROOT / "launch/train.py", *flags(data, tmp_path, train__precision="bf16")]
    assert message in finish(accelerate_launch(*command), code=1)


@pytest.mark.parametrize(
    ("environment", "message"),
    [
        ({"MIXED_PRECISION": "fp16"}, "--train.precision fp16"),
        ({"GRADIENT_ACCUMULATION_STEPS": "4"}, "--train.accumulation 4"),
        ({"GRADIENT_CLIPPING": "1.0"}, "--train.clip_norm 1.0"),
        ({"USE_DEEPSPEED": "true"}, "--train.zero_stage 2"),
        ({"USE_DEEPSPEED": "true", "DEEPSPEED_ZERO_STAGE": "3"}, "stage 3"),
        ({"DEEPSPEED_CONFIG_FILE": "ds.json"}, "DeepSpeed config file"),
        ({"USE_FSDP": "true"}, "FSDP"),
        ({"DYNAMO_BACKEND": "INDUCTOR"}, "--train.compile"),
    ],
)
def test_an_accelerate_config_that_contradicts_ours_is_refused(monkeypatch, environment, message):
    for name, value in environment.items():
        monkeypatch.setenv(f"ACCELERATE_{name}", value)
    with pytest.raises(UserError, match=message):
        agreed_precision(TrainConfig(precision="bf16"))


def test_auto_precision_follows_the_launcher(monkeypatch):
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "fp16")
    assert agreed_precision(TrainConfig()) == "fp16"
