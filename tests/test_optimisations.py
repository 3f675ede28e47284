"""Each speed-up against the plain way. test_network.py does the same for the whole network."""

import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F

from hla_vit.config import preset
from hla_vit.model.network import HlaVit
from hla_vit.speed import narrow_maps
from hla_vit.speed.compiling import Workload, seconds_saved, should_compile
from hla_vit.speed.prelu import VectorisedPReLU
from hla_vit.training.objective import training_flop
from tests.helpers import learner_and_batches, losses, rehearse, result, train


def on_meta(name):
    with torch.device("meta"):
        return HlaVit(preset(name).model, 7)


def test_compiled_training_matches_eager(data, tmp_path):
    for compiled in (False, True):
        train(data, tmp_path / str(compiled), train__compile=compiled, train__max_steps=4, train__lr=1e-4)
    assert result(tmp_path / "True")["compiled"]
    assert losses(tmp_path / "True") == pytest.approx(losses(tmp_path / "False"), abs=1e-5)


@pytest.mark.parametrize(
    ("name", "steps", "compiles"),
    [("fast", 1568, True), ("fast", 5, False), ("small", 10**6, False), ("accurate", 7056, True)],
)
def test_a_cpu_compiles_only_where_it_pays(name, steps, compiles):
    network = on_meta(name)
    workload = Workload(steps, training_flop(network) * preset(name).train.batch_size, graphed=False)
    assert should_compile("auto", network, torch.device("cpu"), workload) == compiles


@pytest.mark.parametrize(
    ("name", "steps", "images", "graphed", "runs", "compiles"),
    [
        ("small", 3332, 128, True, 1, False),  # It is over before the compiler is.
        ("affectnet", 22_000, 128, True, 1, True),
        ("paper", 7840, 128, True, 1, True),
        ("fast", 3000, 128, True, 1, False),
        ("fast", 3000, 128, True, 16, True),  # The trials of a search share one compilation.
        ("paper", 15_000, 8, False, 1, False),  # The host's launches take the time, compiled or not.
    ],
)
def test_a_gpu_compiles_when_that_shortens_the_whole_wait(name, steps, images, graphed, runs, compiles):
    workload = Workload(steps, training_flop(network := on_meta(name)) * images, graphed, runs)
    assert (seconds_saved(network, torch.device("cuda"), workload) > 0) == compiles


def test_training_work_is_the_plain_networks_without_flip_averaging():
    assert (
        training_flop(on_meta("paper")) == training_flop(on_meta("fast")) == pytest.approx(80.6e9, rel=0.01)
    )


def test_nothing_recompiles_for_another_step_learning_rate_or_weight_of_the_loss(data):
    torch.compiler.reset()
    learner, batches = learner_and_batches(data, 2, train__compile=True)
    rehearse(learner, batches)
    other, _ = learner_and_batches(data, 0, train__compile=True, model__lambda_local=0.7, train__lr=0.1)
    with torch.compiler.set_stance("fail_on_recompile"):
        learner.step(batches[1], 1, 2e-3)
        assert len(rehearse(other, batches)) == 1 and other.compiled
        other.step(batches[1], 1, 3e-3)
        with pytest.raises(RuntimeError, match="recompile"):
            other.step(batches[1].rows(0, 8), 2, 3e-3)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 0.02)])
def test_the_cpus_prelu_matches_torchs(dtype, tolerance):
    torch.manual_seed(0)
    layer, features = VectorisedPReLU(6), torch.randn(3, 6, 5, 5).to(dtype).requires_grad_()
    torch.nn.init.uniform_(layer.weight, -1, 1)
    upstream = torch.randn(3, 6, 5, 5)
    ours, torchs = (
        [output.float(), *torch.autograd.grad(output, [features, layer.weight], upstream.to(output.dtype))]
        for output in (layer(features), F.prelu(features.float(), layer.weight))
    )
    torch.testing.assert_close(ours, torchs, rtol=tolerance, atol=tolerance)


@given(st.integers(1, 3), st.integers(1, 9), st.integers(1, 7), st.integers(1, 2))
def test_the_gradients_on_narrow_maps_match_torchs(images, height, width, stride):
    torch.manual_seed(0)
    ours = copy.deepcopy(plain := torch.nn.Conv2d(64, 72, 3, stride, 1, bias=False))
    narrow_maps.speed_up(ours)
    features = torch.randn(images, 64, height, width, requires_grad=True)
    with torch.autocast("cpu"):
        output = ours(features)
    assert output.grad_fn.name() == "_ConvolutionBackward"
    upstream = torch.randn_like(output)
    gradients = torch.autograd.grad(output, [features, ours.weight], upstream)
    expected = torch.autograd.grad(plain(features), [features, plain.weight], upstream)
    for got, wanted in zip(gradients, expected, strict=True):
        assert (got - wanted).norm() < 0.01 * wanted.norm()
