import dataclasses

import pytest
import torch
from torch.nn import functional as F

from benchmarks.plain import PlainHlaVit, plain_loss
from hla_vit.config import ModelConfig, preset
from hla_vit.model.encoder import _attend
from hla_vit.model.network import HlaVit

DEMO = preset("demo").model


def test_paper_network_has_the_papers_size():
    with torch.device("meta"):
        network = HlaVit(ModelConfig(), 7)
    assert round(sum(p.numel() for p in network.parameters()) / 1e6, 1) == 55.8
    assert round(sum(p.numel() for p in network.backbone.parameters()) / 1e6, 1) == 17.6


def test_outputs_and_gradients_match_the_literal_equations():
    torch.manual_seed(0)
    ours, plain = HlaVit(ModelConfig(drop_path=0.5), 7).double(), PlainHlaVit(7, drop_path=0.5).double()
    in_plains_order = sorted(ours.named_parameters(), key=lambda item: item[0].startswith("heads"))
    pairs = list(zip(in_plains_order, plain.parameters(), strict=True))
    with torch.no_grad():
        for (_, mine), theirs in pairs:
            mine += 0.01 * torch.randn_like(mine)  # No bias is zero, so none can be forgotten.
            theirs.copy_(mine.reshape(theirs.shape))
    images, labels, draws = torch.rand(2, 3, 112, 112).double(), torch.tensor([1, 5]), torch.rand(2, 16)
    logits, expected = ours(images, draws), plain(images * 2 - 1, draws)
    torch.testing.assert_close(logits, torch.stack(expected), rtol=0, atol=1e-6)
    torch.testing.assert_close(ours.fuse(logits), 0.4 * expected[0] + 0.6 * expected[1], rtol=0, atol=1e-6)
    ours.loss(logits, F.one_hot(labels, 7) * 0.9 + 0.1 / 7).backward()
    plain_loss(*expected, labels).backward()
    for (name, mine), theirs in pairs:
        assert (mine.grad.flatten() - theirs.grad.flatten()).norm() < 1e-5 * theirs.grad.norm() + 1e-10, name


def test_cpu_bf16_attention_matches_the_fused_kernel():
    query, key, value = torch.randn(3, 2, 4, 37, 16, generator=torch.Generator().manual_seed(0)).bfloat16()
    expected = F.scaled_dot_product_attention(query.float(), key.float(), value.float())
    torch.testing.assert_close(_attend(query, key, value).float(), expected, rtol=0, atol=0.02)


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
    logits = network(torch.rand(4, 3, 48, 48), torch.rand(4, network.noise_width))
    network.loss(logits, torch.eye(3)[[0, 1, 2, 0]]).backward()
    assert network.streams == streams and logits.shape == (len(streams), 4, 3)
    assert all(parameter.grad is not None for parameter in network.parameters())
    assert any("local_attention" in name for name in network.state_dict()) == local_attention


def test_attention_order_is_a_switch():
    outputs = []
    for order in ("spatial-first", "channel-first"):
        torch.manual_seed(0)
        outputs.append(HlaVit(dataclasses.replace(DEMO, attention_order=order), 3)(torch.rand(2, 3, 48, 48)))
    assert not torch.allclose(outputs[0][0], outputs[1][0], atol=1e-6) and torch.equal(
        outputs[0][1], outputs[1][1]
    )
