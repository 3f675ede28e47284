"""The cross-entropy against the annotators' votes, from a run's log to a comparison."""

import json

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image
from torch.nn import functional as F

from tests.helpers import cli, metrics, refusal, result, train

HAPPY_VOTES = [10, 0, 7, 2, 9, 4] * 8


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder, random = tmp_path_factory.mktemp("votes"), np.random.default_rng(0)
    (source := folder / "source").mkdir()
    rows = ["image,split,votes_happy,votes_sad"]
    for index, votes in enumerate(HAPPY_VOTES):
        pixels = random.integers(0, 100, (32, 32), np.uint8) + np.uint8(15 * votes)
        Image.fromarray(pixels).save(source / f"{index}.png")
        rows.append(f"{index}.png,{['train', 'train', 'val', 'test'][index // 12]},{votes},{10 - votes}")
    (source / "votes.csv").write_text("\n".join(rows))
    cli("pack", source, folder / "pack")
    for name, lr in (("learns", 2e-3), ("idles", 1e-7)):
        train(folder / "pack", folder / name, train__lr=lr, train__soft_labels=True)
    return folder / "idles", folder / "learns"


def test_it_is_the_cross_entropy_against_the_vote_shares(runs):
    rows = pq.read_table(runs[1] / "predictions-val.parquet").to_pylist()
    shares = torch.tensor([HAPPY_VOTES[int(row["source"].removesuffix(".png"))] / 10 for row in rows])
    logits = torch.tensor([list(row["probabilities"].values()) for row in rows]).log()
    assert list(rows[0]["probabilities"]) == ["happiness", "sadness"]
    expected = F.cross_entropy(logits, torch.stack([shares, 1 - shares], 1), reduction="none")
    assert [row["vote_loss"] for row in rows] == pytest.approx(expected.tolist(), rel=1e-4)
    reported = result(runs[1])["val"]["vote_loss"]
    assert reported == pytest.approx(expected.mean().item(), rel=1e-4)
    assert reported in [line.get("val_vote_loss") for line in metrics(runs[1])]
    for _ in range(2):  # The second time, it replaces its own files.
        scores = json.loads(cli("eval", runs[1], "--split=val", "--json"))
        assert scores["vote_loss"] == pytest.approx(reported, rel=1e-4)


def test_compare_ranks_the_lowest_first_and_tests_it(runs):
    found = json.loads(cli("compare", *runs, "--split=val", "--metric=vote_loss", "--json"))
    idle, learned = (result(run)["val"]["vote_loss"] for run in runs)
    assert learned < idle and found["rows"][0]["runs"] == [str(runs[1])]
    assert found["pairs"][0]["difference"] == pytest.approx(learned - idle)


def test_a_pack_without_votes_has_none(finished_run):
    assert "vote_loss" not in result(finished_run)["val"]
    assert "cannot be ranked by vote_loss" in refusal("compare", finished_run, "--metric=vote_loss")
