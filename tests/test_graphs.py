"""The recorded step, replayed on the CPU: it equals the ordinary step, and proves that before it is used."""

import bz2
import json
import random
from itertools import islice
from types import SimpleNamespace

import psutil
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from hla_vit import hardware
from hla_vit.model.network import HlaVit
from hla_vit.speed.cpu_graph import CpuGraph
from hla_vit.training import checkpoint
from tests.helpers import (
    ROOT,
    accelerate_launch,
    cli,
    contents,
    finish,
    flags,
    learner_and_batches,
    losses,
    metrics,
    rehearse,
    result,
    run_ranks,
    state_of,
    train,
    wait_for,
)


@given(
    st.lists(st.sampled_from(["square", "transpose", "row", "in place", "sum"]), max_size=8),
    st.integers(0, 99),
)
def test_a_replay_computes_new_inputs_into_the_recorded_memory(operations, seed):
    def program(values):
        values = values * 1
        for operation in operations:
            values = {
                "square": lambda x: (x * x).tanh(),
                "transpose": lambda x: x.T,
                "row": lambda x: x[:1].expand(4, 4) + x,
                "in place": lambda x: x.mul_(0.5),
                "sum": lambda x: x + x.sum(0),
            }[operation](values)
        return values

    inputs, fresh = torch.randn(2, 4, 4, generator=torch.Generator().manual_seed(seed)).unbind()
    with CpuGraph() as first:
        middle = program(inputs)
    with CpuGraph() as second:
        output = program(middle)
    inputs.copy_(fresh)
    first.replay()
    second.replay()
    assert torch.equal(output, program(program(fresh)))


@pytest.mark.parametrize(
    "settings",
    [
        {"train__precision": "bf16", "train__layer_decay": 0.5},
        {"train__precision": "fp16", "train__clip_norm": 0.5, "train__accumulation": 2},
    ],
)
def test_a_replayed_step_equals_the_ordinary_one_bit_for_bit(data, settings):
    ordinary, batches = learner_and_batches(data, 5, **settings)
    replayed, _ = learner_and_batches(data, 0, train__cuda_graph=True, **settings)
    assert rehearse(replayed, batches) == []
    # A replay runs none of the network's Python.
    replayed.network.backbone.register_forward_hook(lambda *_: 1 / 0)
    batches[2].targets["classes"][0] = torch.nan
    for learner in (ordinary, replayed):
        for step, batch in enumerate(batches):
            learner.align_statistics()
            learner.step(batch, step, 1e-3 * (1 + step))
    assert replayed.state()[1] == ordinary.state()[1] and 1 <= replayed.guard.skipped < 4
    torch.testing.assert_close(state_of(replayed), state_of(ordinary), rtol=0, atol=0)


class Counting(nn.Module):
    calls = 0

    def forward(self, features):
        self.calls += 1
        return features * min(1, self.calls / 1000)


class Remembering(nn.Module):
    def __init__(self):
        super().__init__()
        self.center = torch.zeros(())

    def forward(self, features):
        self.center = 0.999 * self.center + 0.001 * features.detach().mean()
        return features - self.center


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda x: x / x.abs().max().item(), "wait for a value"),
        (lambda x: x * x[x > 0].mean(), "wait for a value"),
        (lambda x: x * float(x.detach().numpy().std()), "a replay gave other"),
        (lambda x: x * random.uniform(0.999, 1), "random state"),
        (Counting(), "Counting.calls"),
        (Remembering(), "Remembering.center"),
    ],
)
def test_a_step_that_a_replay_would_get_wrong_is_not_replayed(data, change, reason):
    learner, batches = learner_and_batches(data, 2, train__cuda_graph=True)
    attention = learner.network.streams["local"].attention
    if isinstance(change, nn.Module):
        attention.add_module("extra", change)
    attention.register_forward_hook(lambda module, inputs, output: change(output))
    before = state_of(learner)
    (notice,) = rehearse(learner, batches)
    assert reason in notice and learner.recording is None and getattr(change, "center", 0) == 0
    torch.testing.assert_close(state_of(learner), before, rtol=0, atol=0)


def test_a_recording_that_fails_on_one_rank_falls_back_on_both(data, tmp_path):
    settings = {"train__max_steps": 6, "train__accumulation": 2, "train__clip_norm": 0.5}
    program = ["-m", "tests.unrecordable_rank"]
    said = run_ranks(2, flags(data, tmp_path / "failed", train__cuda_graph=True, **settings), program=program)
    assert "not replayed as a graph (on rank 1:" in said
    outcome = result(tmp_path / "failed")
    assert not outcome["cuda_graph"] and "rank 1" in outcome["fallbacks"][0]
    run_ranks(2, flags(data, tmp_path / "replayed", train__cuda_graph=True, **settings))
    assert result(tmp_path / "replayed")["cuda_graph"] and not result(tmp_path / "replayed")["fallbacks"]
    assert contents(tmp_path / "failed/model") == contents(tmp_path / "replayed/model")


def test_a_compiler_that_fails_costs_only_its_speed(data, finished_run, tmp_path, monkeypatch):
    (compiler := tmp_path / "compiler").write_text("#!/bin/sh\necho 'Python.h: No such file' >&2\nexit 1\n")
    compiler.chmod(0o755)
    monkeypatch.setenv("CXX", str(compiler))
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "empty"))
    said = run_ranks(1, flags(data, tmp_path / "run", train__compile=True))
    assert "Compiling failed" in said and "Traceback" not in said and not result(tmp_path / "run")["compiled"]
    assert losses(tmp_path / "run") == losses(finished_run)


def test_two_launched_ranks_replay_ferplus_and_resume_bit_for_bit(shared, tmp_path):
    source = tmp_path / "ferplus"
    source.mkdir()
    for name, opener in ("fer2013.csv.bz2", bz2.open), ("fer2013new.csv", open):
        with opener(shared / "data/ferplus" / name, "rt") as file:  # Every 40th row, for speed.
            (source / name.removesuffix(".bz2")).write_text("".join(islice(file, 0, None, 40)))
    cli("pack", source, data := tmp_path / "pack")
    settings = {"train__max_steps": 30, "train__accumulation": 2, "train__clip_norm": 0.5}
    settings |= {"train__checkpoint_every": 5}

    def launch(out, **changes):
        launcher = ["--multi_gpu", "--num_processes=2", ROOT / "launch/train.py"]
        return accelerate_launch(*launcher, *flags(data, tmp_path / out, **settings, **changes))

    killed = launch("replayed", train__cuda_graph=True)
    wait_for(lambda: checkpoint.newest_first(tmp_path / "replayed/checkpoints") or killed.poll() is not None)
    for process in (*psutil.Process(killed.pid).children(), killed):
        process.kill()
    killed.communicate()
    said = finish(launch("replayed", train__cuda_graph=True))
    assert "Resuming" in said and "replayed on the CPU" in said
    run_ranks(2, flags(data, tmp_path / "ordinary", **settings))
    assert contents(tmp_path / "replayed/model") == contents(tmp_path / "ordinary/model")
    assert losses(tmp_path / "replayed") == losses(tmp_path / "ordinary")
    outcome = result(tmp_path / "replayed")
    assert outcome["cuda_graph"] and outcome["data"]["dataset"] == "ferplus" and outcome["test"]["count"] > 50
    assert len(metrics(tmp_path / "replayed")[-1]["ranks"]) == 2


def test_the_log_says_where_the_time_goes_and_a_switch_writes_a_trace(data, tmp_path):
    outcome = train(data, tmp_path, train__profile=True, train__max_steps=7)[-1].result
    for record in metrics(tmp_path):
        assert 0 < record["data_wait"] < record["host_share"] < 1 and record["utilisation"] > 0
        assert record["memory_gb"] > 0.1 and ("validation_s" in record) == (record["step"] in (6, 7))
    assert 0 < sum(outcome["seconds_by_activity"].values()) <= outcome["seconds"]
    (trace,) = (tmp_path / "profile").iterdir()
    names = [event["name"] for event in json.loads(trace.read_text())["traceEvents"]]
    assert names.count("Optimizer.step#AdamW.step") == 5


def test_waiting_for_a_busy_core_does_not_pass_for_the_devices_peak(monkeypatch):
    now, product = [0.0], torch.Tensor.__matmul__

    def at_10_gflops_after_a_wait(left, right):
        now[0] += 0.005 + 2 * len(left) ** 3 / 1e10
        return product(left, right)

    monkeypatch.setattr(torch.Tensor, "__matmul__", at_10_gflops_after_a_wait)
    monkeypatch.setattr(hardware, "time", SimpleNamespace(perf_counter=lambda: now[0]))
    assert 0.8e10 < hardware.peak_flops.__wrapped__(torch.device("cpu"), "fp32") < 1e10


@pytest.mark.parametrize("select", ["accuracy", "last"])
def test_no_weights_are_scored_twice(data, tmp_path, select):
    scored = []

    def note(module, inputs):
        if isinstance(module, HlaVit):
            scored.append(len(inputs[0]))

    with nn.modules.module.register_module_forward_pre_hook(note):
        train(data, tmp_path, train__max_steps=8, eval__select=select)
    # Two images show the outputs' shapes. Then val at steps 6 and 8, and test.
    assert scored == [2, 21, 21, 32, 3]
