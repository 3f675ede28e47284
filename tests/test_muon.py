"""Muon against its definition, and against timm's."""

import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from timm.optim import Muon as TimmMuon

from hla_vit.training.muon import Muon, orthogonalise
from tests.helpers import flags, learner_and_batches, refusal, state_of

SIDES = st.integers(1, 40)


@given(SIDES, SIDES, SIDES, st.integers(0, 1000), st.floats(-4, 4), st.booleans())
def test_singular_values_come_near_1_and_the_vectors_stay(rows, columns, rank, seed, log_scale, by_gram):
    generator, rank = torch.Generator().manual_seed(seed), min(rank, rows, columns)
    left, right = (torch.linalg.qr(torch.randn(2, n, rank, generator=generator)).Q for n in (rows, columns))
    values = 10**log_scale * (0.05 + torch.rand(2, 1, rank, generator=generator))
    error = orthogonalise(left * values @ right.mT, by_gram) - left @ right.mT
    assert torch.linalg.matrix_norm(error, 2).max() < 0.06


@pytest.mark.parametrize(("nesterov", "precision"), [(True, "fp32"), (False, "fp32"), (True, "bf16")])
def test_matrices_move_as_under_timms_muon_and_the_rest_as_under_adamw(nesterov, precision):
    torch.manual_seed(0)
    shapes = [(32, 48), (32, 48), (96, 32), (32, 8, 3, 3), (32,), (7, 32), (32, 1, 3, 3)]
    start = [torch.randn(shape) for shape in shapes]
    start[3] = start[3].to(memory_format=torch.channels_last)
    ours, theirs = ([torch.nn.Parameter(each.clone()) for each in start] for _ in range(2))
    shared = {"lr": 0.1, "weight_decay": 0.01}
    optimizers = [
        Muon([{"params": ours}], precision=precision, nesterov=nesterov, **shared),
        TimmMuon(theirs[:4], momentum=0.9, nesterov=nesterov, **shared),
        torch.optim.AdamW(theirs[4:], betas=(0.9, 0.95), **shared),
    ]
    for _ in range(4):
        for one, other in zip(ours, theirs, strict=True):
            one.grad = torch.randn_like(one)
            other.grad = one.grad.clone()
        for optimizer in optimizers:
            optimizer.step()
    for first, one, other in zip(start, ours, theirs, strict=True):
        assert (one - other).norm() < 0.04 * (other - first).norm()  # timm's computes in bf16.


def test_it_clips_on_the_device_and_a_nan_changes_nothing(data):
    settings = {"train__optimizer": "muon", "train__clip_norm": 0.5, "train__batch_norm": "frozen"}
    learner, batches = learner_and_batches(data, 2, **settings)
    assert learner.replicas.fused
    for step, batch in enumerate(batches):
        before = copy.deepcopy(state_of(learner))
        learner.step(batch._replace(targets={"classes": batch.targets["classes"] * torch.nan}), step, 1e-3)
        torch.testing.assert_close(state_of(learner), before, rtol=0, atol=0)
        learner.step(batch, step, 1e-3)
        if step == 0:
            norm = learner.guard.take_means()[-1]
            matrix = learner.network.streams["global"].encoder.embed.weight
            momentum = learner.replicas.optimizer.state[matrix]["momentum_buffer"]
            assert norm > 1
            torch.testing.assert_close(momentum, 0.1 * matrix.grad * 0.5 / norm, rtol=1e-3, atol=0)


def test_a_momentum_of_1_is_refused(data, tmp_path):
    arguments = flags(data, tmp_path, train__optimizer="muon", train__optimizer__momentum=1)
    assert "below 1" in refusal("train", *arguments)
