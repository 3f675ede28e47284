"""Fine-tuning at another image size."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from hla_vit.model.positions import resample
from hla_vit.model.saved import load_model
from tests.helpers import train


@given(old=st.integers(2, 9), new=st.integers(2, 12), extra=st.integers(0, 5))
def test_rows_stay_rows_and_extra_tokens_stay_as_they_are(old, new, extra):
    row_numbers = torch.arange(old).repeat_interleave(old).float()
    embedding = torch.cat([torch.arange(extra) + 100.0, row_numbers])[:, None].expand(-1, 3)
    tokens, grid = resample(embedding, new, extra).split([extra, new**2])
    assert torch.equal(tokens, embedding[:extra])
    grid = grid[:, 0].view(new, new)
    torch.testing.assert_close(grid, grid[:, :1].expand(new, new))
    assert grid[0, 0] < (old - 1) / 2 < grid[-1, 0]


@pytest.mark.parametrize("backbone, embeddings", [("ir-tiny", 1), ("test_vit", 2)])
def test_a_run_is_finished_at_a_larger_size(data, tmp_path, backbone, embeddings):
    train(data, tmp_path / "first", model__backbone=backbone, train__max_steps=2)
    settings = {"model__backbone": backbone, "model__image_size": 64, "train__max_steps": 1}
    train(data, tmp_path / "second", model__init=str(tmp_path / "first"), train__lr=1e-9, **settings)
    first, second = (load_model(tmp_path / name).network for name in ("first", "second"))
    assert second.config.image_size == 64
    before, grown = dict(first.named_parameters()), 0
    for name, after in second.named_parameters():
        expected = before[name]
        if after.shape != expected.shape:
            grown += 1
            expected = resample(expected, second.map_side, 1)
        torch.testing.assert_close(after, expected)
    assert grown == embeddings
