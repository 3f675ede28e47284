"""Each speed-up against the plain way. test_network.py does the same for the whole network."""

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional as F

from hla_vit.config import preset
from hla_vit.data.loader import Batch
from hla_vit.model.ir50 import PReLU
from hla_vit.model.network import HlaVit
from hla_vit.training.compiling import should_compile, training_flop
from tests.helpers import learner_and_batches, losses, result, train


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
    config = preset(name)
    with torch.device("meta"):
        network = HlaVit(config.model, 7)
    assert should_compile(config.train, network, steps, 1, torch.device("cpu")) == compiles


def test_flip_averaging_is_not_counted_as_training_work():
    with torch.device("meta"):
        paper, fast = (training_flop(HlaVit(preset(name).model, 7)) for name in ("paper", "fast"))
    assert paper == fast


def test_nothing_recompiles_for_another_step_rate_or_weight_of_the_loss(data):
    torch.compiler.reset()
    learner, batches = learner_and_batches(data, 2, train__compile=True)
    learner.step(batches[0], 1e-3)
    other, _ = learner_and_batches(data, 0, train__compile=True, model__lambda_local=0.7, train__lr=0.1)
    with torch.compiler.set_stance("fail_on_recompile"):
        learner.step(batches[1], 2e-3)
        other.step(batches[1], 3e-3)
        with pytest.raises(RuntimeError, match="recompile"):
            other.step(batches[1].chunks(2)[0], 3e-3)


@pytest.mark.parametrize(
    "settings",
    [
        {"train__precision": "bf16", "train__layer_decay": 0.5},
        {"train__precision": "fp16", "train__clip_norm": 0.5, "train__accumulation": 2},
    ],
)
def test_a_step_recorded_as_one_graph_replays_bit_for_bit(data, settings):
    """What a CUDA graph needs. Tracing fails on a host sync, and a replay runs none of our Python."""
    eager, batches = learner_and_batches(data, 5, **settings)
    replayed, _ = learner_and_batches(data, 0, **settings)
    batches[2].targets[0] = torch.nan
    rates = [1e-3, 2e-3, 3e-3, 4e-3, 5e-3]
    for batch, rate in zip(batches, rates, strict=True):
        eager.step(batch, rate)
    replayed.set_rate(rates[0])
    graph = make_fx(lambda *parts: replayed.update(Batch(*parts)))(*batches[0])
    for batch, rate in zip(batches[1:], rates[1:], strict=True):
        replayed.align_statistics()
        replayed.set_rate(rate)
        with torch.no_grad():
            graph(*batch)
    (expected, expected_record), (tensors, record) = eager.state(), replayed.state()
    assert record == expected_record and 1 <= record["guard"]["skipped"] < 4
    torch.testing.assert_close(tensors, expected, rtol=0, atol=0)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 0.02)])
def test_the_cpus_prelu_matches_torchs(dtype, tolerance):
    torch.manual_seed(0)
    layer, features = PReLU(6), torch.randn(3, 6, 5, 5).to(dtype).requires_grad_()
    torch.nn.init.uniform_(layer.weight, -1, 1)
    upstream = torch.randn(3, 6, 5, 5)
    ours, torchs = (
        [output.float(), *torch.autograd.grad(output, [features, layer.weight], upstream.to(output.dtype))]
        for output in (layer(features), F.prelu(features.float(), layer.weight))
    )
    torch.testing.assert_close(ours, torchs, rtol=tolerance, atol=tolerance)
