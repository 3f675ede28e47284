import pytest
from hypothesis import given
from hypothesis import strategies as st

from hla_vit.config import preset
from hla_vit.errors import UserError
from hla_vit.search.asha import Asha
from hla_vit.search.conclusions import verdict
from hla_vit.search.journal import Trial
from hla_vit.search.spaces import default_space, read_space, suggest
from tests.helpers import cli, flags, refusal


def trial(*scores, status="running"):
    return Trial(
        "t", {}, 100, curve=[(10 * (index + 1), score) for index, score in enumerate(scores)], status=status
    )


@given(st.floats(0, 0.95))
def test_rungs_start_after_warmup(warmup):
    assert all(warmup < rung < 1 for rung in Asha(warmup).rungs)


def test_only_the_best_third_passes_a_rung_and_only_rungs_judge():
    rivals = [trial(0.1, score, 0.9) for score in (0.3, 0.4, 0.5, 0.6, 0.7)]
    for curve, kept in ((0, 0.65), True), ((0, 0.55), False), ((0,), True), ((0, 0, 0), True):
        ours = trial(*curve)
        assert Asha(0.15).keeps(ours, [*rivals, ours]) == kept


@given(st.lists(st.floats(0, 1), max_size=20))
def test_the_leader_is_never_stopped(scores):
    leader = trial(0, 1)
    assert Asha(0).keeps(leader, [leader, *(trial(0, score) for score in scores)])


def test_the_default_space_reaches_posters_rate():
    space = default_space(preset("affectnet"))
    assert space["train.lr"].low < 2e-6 and set(space) == {"train.lr", "model.lambda_local", "model.depth"}


def test_suggestions_repeat_and_move_to_what_works(tmp_path):
    (file := tmp_path / "space.yaml").write_text(
        "train:\n  lr: {low: 1e-5, high: 1, log: true}\nmodel.vit: [true, false]"
    )
    space, trials = read_space(file, preset("demo")), []
    for _ in range(30):
        changes = suggest(space, trials, 0)
        assert changes == suggest(space, trials, 0)
        trials.append(
            Trial("t", changes, 10, status="finished", curve=[(10, 1 - changes["train.lr"] ** 0.2)])
        )
    assert sum(each.changes["train.lr"] < 1e-3 for each in trials[-15:]) >= 12


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("train.lrr: [1]", "Did you mean train.lr"),
        ("train.lr: {low: 1, high: 0.1}", "range of train.lr"),
        ("train.lr: 0.1", "neither a range nor a list"),
        ("eval.test: [true]", "same in all trials"),
        ("", "names no settings"),
    ],
)
def test_a_bad_space_is_explained(tmp_path, text, message):
    (file := tmp_path / "space.yaml").write_text(text)
    with pytest.raises(UserError, match=message):
        read_space(file, preset("demo"))


def test_noise_is_called_noise():
    assert "no detectable difference" in verdict({"a": [0.86, 0.87, 0.85], "b": [0.855, 0.865, 0.85]})
    assert verdict({"b": [0.70, 0.71, 0.69], "a": [0.86, 0.87, 0.85]}).startswith(
        "a (86.00 ± 1.00) is ahead of b"
    )


def test_the_plan_runs_a_shared_configuration_once(data, tmp_path):
    # 9 weights, 5 depths and 4 variants, of which the default is one each; Tables 2 and 3 add none.
    assert "48 distinct runs" in cli("reproduce", *flags(data, tmp_path / "out"), "--plan")
    assert not (tmp_path / "out").exists()


def test_a_folder_of_other_files_is_refused(data, tmp_path):
    (tmp_path / "report.html").write_text("mine")
    assert "holds other files" in refusal("search", *flags(data, tmp_path))
