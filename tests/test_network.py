import dataclasses

import pytest
import torch
from torch.nn import functional as F

from benchmarks.plain import PlainHlaVit, plain_loss
from hla_vit.config import AugmentConfig, Config, ModelConfig, preset
from hla_vit.data.batch import Batch
from hla_vit.model.encoder import Block
from hla_vit.model.network import HlaVit, stack_logits
from hla_vit.speed import adapt
from hla_vit.training.objective import Objective

DEMO = preset("demo").model


def test_paper_network_has_the_papers_size():
    with torch.device("meta"):
        network = HlaVit(ModelConfig(), 7)
    assert round(sum(p.numel() for p in network.parameters()) / 1e6, 1) == 55.8
    assert round(sum(p.numel() for p in network.backbone.parameters()) / 1e6, 1) == 17.6


def objective_of(network):
    config = Config(model=network.config, augment=AugmentConfig(flip=False, erase=0))
    classes = list("abcdefg")[: network.num_classes]
    return Objective(config, network, classes, [1] * len(classes), "fp32").train()


def batch_of(images, targets, draws):
    """The first four draws are the warp's."""
    return Batch(images, {"classes": targets}, {"classes": torch.ones(len(images))}, F.pad(draws, (4, 0)))


def test_outputs_and_gradients_match_the_literal_equations():
    torch.manual_seed(0)
    objective = objective_of(ours := HlaVit(ModelConfig(drop_path=0.5), 7))
    adapt(ours, torch.device("cpu"), "fp32").double()
    plain = PlainHlaVit(7, drop_path=0.5).double()
    in_plains_order = sorted(ours.named_parameters(), key=lambda item: ".head." in item[0])
    pairs = list(zip(in_plains_order, plain.parameters(), strict=True))
    with torch.no_grad():
        for (_, mine), theirs in pairs:
            mine += 0.01 * torch.randn_like(mine)  # No bias is zero, so none can be forgotten.
            theirs.copy_(mine.reshape(theirs.shape))
    images, labels, draws = torch.rand(2, 3, 112, 112).double(), torch.tensor([1, 5]), torch.rand(2, 16)
    logits, expected = stack_logits(ours(images, {"stream global": draws})), plain(images * 2 - 1, draws)
    torch.testing.assert_close(logits, torch.stack(expected), rtol=0, atol=1e-6)
    torch.testing.assert_close(ours.fuse(logits), 0.4 * expected[0] + 0.6 * expected[1], rtol=0, atol=1e-6)
    objective(batch_of(images, F.one_hot(labels, 7) * 0.9 + 0.1 / 7, draws))[0].backward()
    plain_loss(*expected, labels).backward()
    for (name, mine), theirs in pairs:
        assert (mine.grad.flatten() - theirs.grad.flatten()).norm() < 1e-5 * theirs.grad.norm() + 1e-10, name


def test_attention_as_two_plain_products_matches_the_fused_kernel():
    torch.manual_seed(0)
    block, tokens = Block(DEMO), 3 * torch.randn(2, 37, DEMO.width)
    expected, block.fused_attn = block.attention(tokens), False
    torch.testing.assert_close(block.attention(tokens), expected)


@pytest.mark.parametrize(
    ("local_attention", "vit", "streams"),
    [
        (False, False, ["local"]),
        (True, False, ["local"]),
        (False, True, ["global"]),
        (True, True, ["local", "global"]),
    ],
)
def test_each_variant_of_table_4_trains_all_its_parameters(local_attention, vit, streams):
    network = HlaVit(dataclasses.replace(DEMO, local_attention=local_attention, vit=vit), 3)
    objective = objective_of(network)
    values = objective(batch_of(torch.rand(4, 3, 48, 48), torch.eye(3)[[0, 1, 2, 0]], torch.rand(4, 4 * vit)))
    values[0].backward()
    assert list(network.streams) == objective.terms == streams and len(values) == 1 + len(streams)
    assert all(parameter.grad is not None for parameter in network.parameters())
    assert any("local_stream.attention" in name for name in network.state_dict()) == local_attention


def test_attention_order_is_a_switch():
    outputs = []
    for order in ("spatial-first", "channel-first"):
        torch.manual_seed(0)
        outputs.append(
            HlaVit(dataclasses.replace(DEMO, attention_order=order), 3).predict(torch.rand(2, 3, 48, 48))
        )
    assert not torch.allclose(outputs[0][0], outputs[1][0], atol=1e-6) and torch.equal(
        outputs[0][1], outputs[1][1]
    )
