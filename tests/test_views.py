"""Folds of one pack, and several packs as one."""

import json
import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hla_vit.data.index import Pack
from hla_vit.data.order import MixedOrder, SampleOrder
from hla_vit.data.views import Fold, Joined
from tests.helpers import cli, contents, flags, metrics, picture, refusal, result, save, train, train_until


@pytest.fixture(scope="module")
def people(tmp_path_factory):
    """Like CK+: 23 people, each with some of three expressions in one to three frames. Grey, of 24 px."""
    folder = tmp_path_factory.mktemp("people")
    for person in range(23):
        for kind, name in enumerate(["Angry", "happy", "pain"][: 2 + person % 2]):
            for frame in range(1 + person % 3):
                image = picture(100 * person + 10 * kind + frame, mode="L")
                save(image, folder / "source" / name / f"S{person:03d}_{kind:03d}_{frame:08d}.png")
    cli("pack", folder / "source", folder / "people")
    return folder / "people"


def column(split, name):
    return split.columns(name)[name].to_pylist()


@given(st.integers(2, 12))
def test_each_image_is_tested_once_and_no_person_crosses_a_split(people, folds):
    pack, tested = Pack(people), []
    for number in range(folds):
        splits = [Fold(pack, number, folds).split(name) for name in ("train", "val", "test")]
        groups = [set(column(split, "group")) for split in splits]
        assert sum(map(len, groups)) == len(set.union(*groups)) == 23 and 23 // folds <= len(groups[2]) <= -(
            -23 // folds
        )
        tested += column(splits[2], "key")
    assert sorted(tested) == pack.index(["key"])["key"].to_pylist()


def test_folds_without_people_are_stratified_and_read_the_packs_own_pixels(data):
    whole, test = Pack(data).split("train", "val", "test"), Fold(Pack(data), 3, 5).split("test")
    assert np.ptp(np.bincount(test.labels)) <= 1 and len(test) == 28
    rows = [column(whole, "key").index(key) for key in column(test, "key")]
    assert np.array_equal(test.read(np.arange(28)), whole.read(rows))


def test_a_fold_is_trained_and_scored_as_its_own_data(people, tmp_path):
    outcome = train(people, tmp_path, train__folds=4, train__fold=1, train__max_steps=2)[-1].result
    assert outcome["data"]["fold"] == [1, 4] and outcome["data"]["fingerprint"] == Pack(people).fingerprint
    assert outcome["test"]["count"] == len(Fold(Pack(people), 1, 4).split("test"))
    overlap = json.loads(cli("eval", tmp_path, "--data", people, "--split=train", "--json"))[
        "training_overlap"
    ]
    assert 0 < overlap["images"] < overlap["of"] and overlap["left_out"]
    assert "too few for 22 folds" in refusal("train", *flags(people, tmp_path / "other", train__folds=22))


def test_joined_packs_match_classes_by_name_and_keep_their_pixels(data, people):
    first, second = Pack(data), Pack(people)
    joined = Joined([first, second], ["faces", "people"]).split("train")
    assert joined.pack.classes == [*first.classes, "pain"] and joined.pack.pixels == first.pixels
    assert [joined.pack.classes[label] for label in joined.labels] == column(joined, "label")
    assert joined.vote_shares is None
    enlarged, own = joined.read([84 + 5, 3])
    assert np.array_equal(own, first.split("train").read([3])[0]) and np.ptp(enlarged, axis=2).max() == 0
    assert enlarged.mean() == pytest.approx(second.split("train").read([5]).mean(), abs=1)


def test_joined_packs_keep_their_votes(data, faces, tmp_path):
    shutil.copytree(faces / "train/fear", tmp_path / "source")
    rows = [
        f"{path.name},{2 + n % 2 * 6},{8 - n % 2 * 6}"
        for n, path in enumerate(sorted((tmp_path / "source").iterdir()))
    ]
    (tmp_path / "source/votes.csv").write_text("\n".join(["image,contempt,angry", *rows]))
    cli("pack", tmp_path / "source", tmp_path / "voted")
    joined = Joined([Pack(data), Pack(tmp_path / "voted")], ["a", "b"]).split("train")
    assert np.array_equal(joined.vote_shares.argmax(1), joined.labels)
    anger = joined.vote_shares[84:, joined.pack.classes.index("anger")]
    assert sorted(set(anger.round(3).tolist())) == pytest.approx([0.2, 0.8]) and np.allclose(
        joined.vote_shares.sum(1), 1
    )


@given(
    st.lists(st.tuples(st.integers(5, 60), st.floats(0.2, 5), st.booleans()), min_size=2, max_size=3),
    st.integers(0, 9),
)
def test_each_pack_gets_its_share_and_in_time_shows_every_image(packs, seed):
    sizes, weights, _ = zip(*packs, strict=True)
    orders = [SampleOrder(np.arange(size) % 2, 1, seed, balance) for size, _, balance in packs]
    order = MixedOrder(orders, sizes, weights)
    rows = np.concatenate([order.rows_of_epoch(epoch, order.images) for epoch in range(60)])
    shares = np.bincount(np.searchsorted(np.cumsum(sizes), rows, "right")) / len(rows)
    assert shares == pytest.approx(np.array(weights) / sum(weights), abs=1.5 / sum(sizes))
    assert set(rows) == set(range(sum(sizes)))


def test_a_run_on_two_packs_resumes_bit_for_bit(data, people, tmp_path):
    settings = {"train__pack_weights": [1, 3], "train__max_steps": 6, "train__checkpoint_every": 3}
    cli("train", "--data", data, *flags(people, tmp_path / "whole", **settings))
    train_until(4, [data, people], tmp_path / "broken", **settings)
    cli("train", "--config", tmp_path / "broken/config.yaml")
    assert contents(tmp_path / "broken/model") == contents(tmp_path / "whole/model")
    outcome = result(tmp_path / "whole")
    assert outcome["test"]["count"] == 35 + Pack(people).count("test") and metrics(tmp_path / "whole")
    assert "the same pack twice" in refusal("train", "--data", data, *flags(data, tmp_path / "twice"))
    assert "a weight above 0 for each" in refusal("train", *flags(data, tmp_path / "one", **settings))
