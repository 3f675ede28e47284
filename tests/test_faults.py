"""Each fault, provoked for real."""

import os
import resource
import shutil
import signal
import subprocess
import sys

import numpy as np
import psutil
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from hla_vit.events import Notice, Started
from hla_vit.training import checkpoint
from tests.helpers import (
    ROOT,
    accelerate_launch,
    cli,
    finish,
    flags,
    flip_byte,
    learner_and_batches,
    losses,
    metrics,
    refusal,
    run_ranks,
    start,
    start_ranks,
    state_of,
    train,
    train_until,
    wait_for,
    weight_gap,
    weights,
)

ENDLESS = {"train__max_steps": 100_000, "train__checkpoint_every": None}


@pytest.mark.parametrize("place", ["activation", "gradient", "loss"])
def test_a_non_finite_value_changes_nothing(data, place):
    learner, (batch,) = learner_and_batches(data, 1)
    learner.step(batch, 0, 1e-3)
    before = state_of(learner)
    network = learner.network
    position = network.streams["global"].encoder.position
    hook = {
        "activation": lambda: network.backbone.stem.register_forward_hook(lambda *args: args[2] * torch.inf),
        "gradient": lambda: position.register_hook(lambda gradient: gradient * torch.nan),
        "loss": lambda: network.streams["local"].head.register_forward_hook(
            lambda *args: args[2] + torch.tensor([-torch.inf, *[0] * 6])
        ),
    }[place]()
    learner.step(batch, 1, 1e-3)
    after = state_of(learner)
    assert learner.guard.skipped == 1 and all(torch.equal(after[name], before[name]) for name in before)
    hook.remove()
    learner.step(batch, 1, 1e-3)
    assert learner.guard.failing == 0 and not torch.equal(
        position, before["model/global_stream.encoder.position"]
    )


def test_an_overflowing_variance_stays_out_of_the_statistics(data):
    learner, (batch,) = learner_and_batches(data, 1)
    learner.network.backbone.stem[0].weight.data *= 1e21
    learner.step(batch, 1, 1e-3)
    assert all(tensor.isfinite().all() for tensor in learner.network.state_dict().values())


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_a_step_never_asks_the_device_for_a_value(data, finished_run, precision):
    operations = set()

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            operations.add(function.__name__.partition(".")[0])
            return function(*args, **(kwargs or {}))

    settings = {
        "train__ema": 0.9,
        "train__sam": 0.05,
        "train__loss": "focal",
        "train__teacher": str(finished_run),
    }
    settings |= {"augment__mixup": 1, "augment__cutmix": 1, "augment__colour": 0.2, "train__clip_norm": 1.0}
    learner, (batch,) = learner_and_batches(data, 1, train__precision=precision, **settings)
    with Recorder():
        learner.step(batch, 1, 1e-3)
    # lift_fresh makes a tensor from Python's values, which a GPU would have to be sent.
    assert "_fused_adamw_" in operations
    assert not operations & {"_local_scalar_dense", "nonzero", "equal", "lift_fresh"}


@pytest.mark.parametrize("stage", [0, 2])
def test_one_ranks_overflow_is_skipped_by_all(data, tmp_path, stage):
    arguments = flags(data, tmp_path, train__zero_stage=stage, train__max_steps=6)
    run_ranks(2, arguments, program=["-m", "tests.poisoned_rank"])
    assert [loss is None for loss in losses(tmp_path)] == [False, False, True, False, False, False]
    assert all(np.isfinite(tensor).all() for tensor in weights(tmp_path).values())


def test_divergence_stops_with_the_step_and_the_cause(data, tmp_path):
    settings = {"train__lr": 1e30, "train__max_steps": 60, "eval__every": 60, "train__checkpoint_every": 2}
    message = refusal("train", *flags(data, tmp_path, **settings))
    assert "since step 2" in message and "--train.lr" in message
    saved = checkpoint.load(checkpoint.newest_first(tmp_path / "checkpoints")[0])
    assert all(tensor.isfinite().all() for tensor in saved.tensors.values())
    said = cli("train", *flags(data, tmp_path, train__max_steps=2))
    assert (
        "has moved to" in said
        and len(losses(tmp_path)) == 2
        and (tmp_path / "diverged-1/checkpoints").is_dir()
    )


@pytest.mark.parametrize("damage", [lambda path: flip_byte(path, -50), lambda path: os.truncate(path, 999)])
def test_a_damaged_checkpoint_falls_back_and_says_so(data, finished_run, tmp_path, damage):
    train_until(13, data, tmp_path, train__checkpoint_every=3)
    newest, _older = checkpoint.newest_first(tmp_path / "checkpoints")
    damage(newest)
    events = train(data, tmp_path)
    assert any(
        isinstance(event, Notice) and "falling back to step-00000009" in event.text for event in events
    )
    assert weight_gap(tmp_path, finished_run) == 0


def test_checkpoints_are_taken_by_time_and_never_all_ignored(data, tmp_path):
    train_until(4, data, tmp_path, train__checkpoint_minutes=1e-9, train__keep_checkpoints=3)
    saved = checkpoint.newest_first(tmp_path / "checkpoints")
    assert [path.stem for path in saved] == ["step-00000004", "step-00000003", "step-00000002"]
    for path in saved:
        flip_byte(path, -1)
    assert "Every checkpoint" in refusal("train", *flags(data, tmp_path))


def test_a_full_disk_leaves_the_last_checkpoint_whole(data, finished_run, tmp_path):
    (disk := tmp_path / "disk").mkdir()
    if (
        not shutil.which("unshare")
        or subprocess.run(["unshare", "-m", "mount", "-t", "tmpfs", "x", disk]).returncode
    ):
        pytest.skip("needs the right to mount a small file system")
    script = 'mount -t tmpfs -o size=3m x "$0" && ! "$@" && cp -r "$0/run" "$0/../rescued"'
    arguments = flags(data, disk / "run", train__checkpoint_every=4)
    output = finish(
        start(
            "unshare", "-m", "bash", "-c", script, disk, sys.executable, "-m", "hla_vit", "train", *arguments
        )
    )
    assert "No space left" in output and "Traceback" not in output
    assert [event.step for event in train(data, tmp_path / "rescued") if isinstance(event, Started)] == [4]
    assert weight_gap(tmp_path / "rescued", finished_run) == 0


def test_out_of_memory_names_an_accumulation_that_fits(data, tmp_path):
    def limited(**changes):
        settings = {
            "model__image_size": 192,
            "model__vit": False,
            "train__batch_size": 96,
            "train__max_steps": 1,
        }
        arguments = flags(data, tmp_path, **settings, **changes)
        limit = lambda: resource.setrlimit(resource.RLIMIT_DATA, (int(3.8e9),) * 2)  # noqa: E731
        return start(sys.executable, "-m", "hla_vit", "train", *arguments, preexec_fn=limit)

    output = finish(limited(), code=1)
    assert "Traceback" not in output
    finish(limited(train__accumulation=int(output.split("--train.accumulation ")[1].split(":")[0])))


def test_an_altered_shard_stops_training_with_its_name(data, tmp_path):
    pack = shutil.copytree(data, tmp_path / "pack")
    flip_byte(pack / "train-00000.tar", 3000)
    assert "train-00000.tar" in refusal("train", *flags(pack, tmp_path / "run"))


@pytest.mark.parametrize("request_", ["SIGTERM", "SIGINT", "file"])
def test_all_ranks_save_and_stop_when_one_is_asked(data, tmp_path, request_):
    ranks = start_ranks(2, flags(data, tmp_path, **ENDLESS))
    wait_for(lambda: metrics(tmp_path))
    if request_ == "file":
        assert "Another job is writing" in refusal("train", *flags(data, tmp_path, **ENDLESS))
        (tmp_path / "stop").touch()
    else:
        ranks[1].send_signal(getattr(signal, request_))
    assert "Stopped and saved" in [finish(rank) for rank in ranks][0]  # noqa: RUF015
    saved = checkpoint.load(checkpoint.newest_first(tmp_path / "checkpoints")[0])
    assert saved.record["step"] == metrics(tmp_path)[-1]["step"] and not (tmp_path / "stop").exists()


@pytest.mark.parametrize("sent", [signal.SIGKILL, signal.SIGSTOP])
def test_a_dead_or_frozen_rank_ends_the_job(data, tmp_path, sent):
    first, second = start_ranks(2, flags(data, tmp_path, train__timeout_s=15, **ENDLESS))
    try:
        wait_for(lambda: metrics(tmp_path))
        second.send_signal(sent)
        output = finish(first, code=1, timeout=90)
    finally:
        second.kill()
    assert "Another rank died" in output and "Traceback" not in output


def test_a_killed_launcher_does_not_block_its_successor(data, tmp_path):
    launcher = accelerate_launch(ROOT / "launch/train.py", *flags(data, tmp_path, **ENDLESS))
    wait_for(lambda: metrics(tmp_path))
    (worker,) = psutil.Process(launcher.pid).children()
    launcher.kill()
    try:
        assert "Stopped and saved" in launcher.communicate(timeout=60)[0]
    except BaseException:
        worker.kill()
        raise
    train_until(metrics(tmp_path)[-1]["step"] + 1, data, tmp_path, **ENDLESS)


def test_a_few_random_kills_of_two_ranks(data):
    settings = [flag for flag in flags(data, "", train__max_steps=60) if not flag.startswith("--out")]
    output = finish(start(sys.executable, "-m", "benchmarks.soak", "--kills=3", *settings, cwd=ROOT))
    assert "3 kills" in output and "identical" in output
