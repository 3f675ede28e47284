from collections import Counter
from itertools import product

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from optuna.distributions import CategoricalDistribution, FloatDistribution, IntDistribution

from hla_vit.config import preset
from hla_vit.errors import UserError
from hla_vit.search.asha import Asha
from hla_vit.search.conclusions import verdict
from hla_vit.search.journal import Trial
from hla_vit.search.resources import Allocation, Resources, allocate
from hla_vit.search.sampler import is_exhausted, suggest
from hla_vit.search.spaces import default_space, read_space
from hla_vit.search.tuning import Search, SearchOptions
from tests.helpers import cli, config_of, flags, refusal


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
        ("train.lr: [0.1]\ntrain.lr: [0.2]", "'train.lr' is given twice"),
        ("train.lr: [0.1]\ntrain: {lr: [0.2]}", "train.lr twice"),
        ("train:\n  lr:\n", "'lr' is empty"),
        ("train.lr: []", "train.lr is neither"),
        ("model.depth: [2, 2]", "2 twice for model.depth"),
        ("model.depth: {low: 1, high: 4, step: 1.5}", "whole number"),
        ("model.vit: {low: false, high: true}", "must be numbers"),
        ("train.lr_decay: [0.9, 0.99]", "no effect while train.schedule is linear"),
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


AXES = [
    (CategoricalDistribution([True, False, "auto"]), [True, False, "auto"]),
    (IntDistribution(2, 6, step=2), [2, 4, 6]),
    (IntDistribution(1, 2, log=True), [1, 2]),
    (FloatDistribution(0.1, 0.3, step=0.1), [0.1, 0.2, 0.3]),
    (FloatDistribution(0.5, 0.5), [0.5]),
]


@settings(max_examples=15)
@given(st.lists(st.sampled_from(AXES), min_size=1, max_size=3), st.integers(0, 2**32 - 1), st.data())
def test_a_finite_space_yields_each_point_once(axes, seed, data):
    space, trials = {str(number): axis for number, (axis, _) in enumerate(axes)}, []
    while not is_exhausted(space, trials):
        status = data.draw(st.sampled_from(["finished", "running", "failed", "stopped"]))
        trials.append(Trial("t", suggest(space, trials, seed), 10, status=status, curve=[(5, 0.5)]))
    points = Counter(
        tuple(round(value, 9) if isinstance(value, float) else value for value in each.changes.values())
        for each in trials
    )
    assert points == Counter(product(*(values for _, values in axes)))


def test_only_a_failure_of_its_own_settings_teaches_the_sampler():
    space = {"train.lr": FloatDistribution(0, 1)}
    known = [Trial("t", {"train.lr": n / 10}, 10, status="finished", curve=[(10, n / 10)]) for n in range(10)]

    def after(**ending):
        return suggest(space, known + [Trial("t", {"train.lr": 0.9}, 10, **ending)] * 5, 0)

    assert after(status="failed") == after(status="waiting") != after(status="failed", settings_at_fault=True)


def test_fine_tuning_varies_only_what_can_load(without_ray, data, finished_run, tmp_path):
    search = Search(config_of(data, tmp_path / "out", model__init=str(finished_run)), SearchOptions())
    assert set(search.space) == {"train.lr", "model.lambda_local"}
    arguments = [*flags(data, tmp_path / "out"), f"--model.init={finished_run}"]
    for text, message in (
        ("model.depth: [1, 3]", "model.depth cannot be"),
        ("model.drop_path: [0]", "Ray would"),
    ):
        (tmp_path / "space.yaml").write_text(text)
        assert message in refusal("search", *arguments, "--space", tmp_path / "space.yaml")
    assert "--only" in refusal("reproduce", *arguments)
    assert "Ray would" in refusal("reproduce", *arguments, "--only", "table1")


def test_no_option_is_ignored(without_ray, data, tmp_path):
    search = Search(config_of(data, tmp_path, model__depth=3), SearchOptions(typed={"model.depth"}))
    assert "model.depth" not in search.space
    for options in (["--eval.best_on_test=true"], ["--ranks-per-trial=3", "--gpus-per-trial=2"]):
        assert (
            f"drop {options[0].partition('=')[0]}"
            in refusal("search", *flags(data, tmp_path), *options).lower()
        )


def test_trials_are_fitted_to_the_nodes():
    nodes = [{"CPU": 8, "GPU": 2}, {"CPU": 8}]
    assert allocate(Resources(), nodes) == Allocation(gpus=1, cpus=1, ranks=1, concurrent_trials=2)
    assert allocate(Resources(gpus=0.5), nodes).concurrent_trials == 4
    assert allocate(Resources(gpus=0), nodes) == Allocation(gpus=0, cpus=4, ranks=1, concurrent_trials=4)
    with pytest.raises(UserError, match="4 ranks"):
        allocate(Resources(ranks=4), nodes)
