"""`compare`, on the files of one real run with their settings and answers varied."""

import csv
import json
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import yaml

from hla_vit.config import flatten
from tests.helpers import ROOT, cli, contents, refusal, result

STORED = ROOT / "tests/stored/format-1/search/out"


@pytest.fixture
def make_run(finished_run, tmp_path):
    def make(name, right=0.8, data=None, without=(), **settings):
        """It answers that share of 400 images correctly."""
        (folder := tmp_path / name).mkdir(parents=True)
        stored = flatten(yaml.safe_load((finished_run / "config.yaml").read_text()))
        stored |= {name.replace("__", "."): value for name, value in settings.items()}
        (folder / "config.yaml").write_text(yaml.safe_dump(stored))
        record, random = result(finished_run), np.random.default_rng(list(name.encode()))
        record["data"] |= data or {}
        for split in ("val", "test"):
            labels, correct = np.array(["fear", "anger", "anger", "anger"] * 100), random.random(400) < right
            keys = [f"{split}{stored['train.fold']}-{number}" for number in range(400)]
            table = {
                "key": keys,
                "source": keys,
                "label": labels,
                "predicted": np.where(correct, labels, "x"),
            }
            pq.write_table(
                pa.table(table).take(random.permutation(400)), folder / f"predictions-{split}.parquet"
            )
            recalls = [correct[labels == label].mean() for label in ("fear", "anger")]
            record[split] |= {
                "accuracy": correct.mean(),
                "mean_class_accuracy": np.mean(recalls),
                "count": 400,
            }
        (folder / "result.json").write_text(json.dumps({k: v for k, v in record.items() if k not in without}))
        return folder

    return make


def compared(*arguments):
    return json.loads(cli("compare", *arguments, "--json"))


def test_runs_are_grouped_ranked_and_tested(make_run, tmp_path):
    good = [make_run(f"runs/good{seed}", seed=seed) for seed in range(3)]
    for seed in range(3):
        make_run(f"runs/poor{seed}", 0.5, seed=seed, model__depth=1, train__log_every=seed + 1)
    found = compared(tmp_path / "runs")
    best, worst = found["rows"]
    scores = [result(run)["test"]["accuracy"] for run in good]
    assert (best["settings"], worst["settings"]) == ({"model.depth": 2}, {"model.depth": 1})
    summary = best["test"]["accuracy"]
    assert (summary["mean"], summary["sd_seeds"]) == pytest.approx((np.mean(scores), np.std(scores, ddof=1)))
    assert best["flop_per_image"] == result(good[0])["flop_per_image"] and found["pairs"][0]["real"] is True
    assert "A is ahead of B" in cli("compare", tmp_path / "runs")
    by_class = compared(tmp_path / "runs", "--metric=mean_class_accuracy")
    first, second = (row["test"]["mean_class_accuracy"]["mean"] for row in by_class["rows"])
    assert by_class["pairs"][0]["difference"] == pytest.approx(first - second)
    assert "one of accuracy" in refusal("compare", *good, "--metric=loss")


def test_two_seed_sets_of_one_recipe_do_not_differ(make_run, tmp_path):
    for seed in range(6):
        make_run(f"{seed // 3}/{seed}", seed=seed)
    assert [row["seeds"] for row in compared(tmp_path / "0", tmp_path / "1")["rows"]] == [list(range(6))]
    assert "no detectable difference" in cli("compare", tmp_path / "0", tmp_path / "1", "--apart")


def test_one_seed_proves_nothing_about_a_recipe(make_run):
    (pair,) = compared(make_run("a"), make_run("b", 0.4, model__depth=1))["pairs"]
    assert pair["test"] == "McNemar" and pair["p_value"] < 1e-6 and pair["real"] is None


def test_no_run_counts_twice(make_run, tmp_path):
    run = make_run("a")
    (tmp_path / "link").symlink_to(run)
    found = compared(run, run, tmp_path / "link", shutil.copytree(run, tmp_path / "copy"), "--apart")
    assert [row["runs"] for row in found["rows"]] == [[str(run)]] and len(found["notes"]) == 3


def test_a_repeat_on_the_same_seed_has_a_row_only_if_asked(make_run):
    runs = make_run("here"), make_run("there", train__zero_stage=2)
    assert [len(compared(*runs, *option)["rows"]) for option in ([], ["--apart"])] == [1, 2]


def test_a_sweep_over_an_operational_setting_keeps_its_rows(make_run, tmp_path):
    trials = [{"name": f"{n}", "status": "finished", "changes": {"train.zero_stage": n}} for n in (0, 2)]
    for stage in (0, 2):
        make_run(f"trials/{stage}", train__zero_stage=stage)
    (tmp_path / "journal.json").write_text(json.dumps({"trials": trials}))
    assert {row["settings"]["train.zero_stage"] for row in compared(tmp_path)["rows"]} == {0, 2}


def test_different_test_sets_are_refused(make_run):
    run = make_run("a")
    for other in (
        make_run("pack", data={"fingerprint": "0" * 16}),
        make_run("folded", data={"fold": [0, 5]}),
        make_run("images", train__fold=1, seed=1),
    ):
        assert "different test sets" in refusal("compare", run, other)


def test_val_is_never_set_against_test(make_run):
    tested, untested = make_run("a"), make_run("b", 0.5, without=["test"], model__depth=1)
    found = compared(tested, untested)
    assert found["split"] == "val" and "test" not in found["rows"][0] and "on val" in found["notes"][0]
    assert "--split val" in refusal("compare", tested, untested, "--split=test")
    assert "no held-out val" in refusal("compare", make_run("c", train__include_val=True), untested)


def test_only_seeds_with_every_fold_count(make_run):
    def fold(number, seed, right=0.8, depth=2):
        settings = {"seed": seed, "train__fold": number, "train__folds": 4, "model__depth": depth}
        return make_run(f"{number}-{seed}-{depth}", right, {"fold": [number, 4]}, **settings)

    good, poor = [fold(n, 0) for n in range(4)], [fold(n, 0, 0.4, 1) for n in range(4)]
    found = compared(*good, *poor, fold(0, 1, right=1))
    scores = [result(run)["test"]["accuracy"] for run in good]
    expected = {"mean": np.mean(scores), "sd_seeds": None, "sd_folds": np.std(scores, ddof=1)}
    assert found["rows"][0]["test"]["accuracy"] == pytest.approx(expected) and found["images"] == 1600
    assert found["pairs"][0]["real"] and "folds are missing" in found["notes"][0]
    assert "different test sets" in refusal("compare", good[0], poor[1])


def test_a_run_without_classes_shows_its_valence_and_arousal(make_run, tmp_path):
    for depth in (1, 2):
        run = make_run(f"affect{depth}", model__predicts="affect", model__depth=depth)
        axis = {"rmse": 0.25, "ccc": 0.4 * depth}
        scores = {"affect": {"valence": axis, "arousal": axis, "ccc": 0.4 * depth}}
        (run / "result.json").write_text(json.dumps(result(run) | {"val": scores, "test": scores}))
    found = compared(tmp_path / "affect1", run)
    assert found["metric"] == "ccc" and found["rows"][0]["settings"] == {"model.depth": 2}
    said = cli("compare", run, make_run("classes"), "--out", tmp_path / "out")
    assert "0.800" in said and "0.250" in said and "no paired test for B" in said


def test_a_stored_search_is_read():
    found = compared(STORED)
    assert found["split"] == "val" and found["rows"][0]["val"]["accuracy"]["mean"] == pytest.approx(2 / 7)
    assert found["rows"][0]["flop_per_image"] is None and "trial-001" in found["notes"][0]
    assert "no finished run" in refusal("compare", STORED / "trials/trial-001")


def test_the_files_keep_text_as_text_and_replace_only_their_own(make_run, tmp_path):
    runs = make_run("a"), make_run("b", 0.5, train__teacher="=1+<b>|50%\n_x")
    for _ in range(2):
        cli("compare", *runs, "--out", out := tmp_path / "out")
    with (out / "table.csv").open() as file:
        first, second = csv.DictReader(file)
    assert second["train.teacher"].startswith("'=1+")
    assert float(first["test_accuracy_mean"]) == result(runs[0])["test"]["accuracy"]
    for name, text in {
        "report.html": "&lt;b&gt;",
        "tables.md": r"\<b\>\|50% \_x",
        "tables.tex": r"50\%",
    }.items():
        assert text in (out / name).read_text()
    for name in contents(out):
        (own := tmp_path / f"own-{name}").mkdir()
        (own / name).write_text("mine")
        assert "did not write" in refusal("compare", *runs, "--out", own) and contents(own) == {name: b"mine"}
    assert "apart" in refusal("compare", *runs, "--out", runs[0] / "table")


def test_another_runs_report_is_not_replaced(make_run, finished_run):
    assert "did not write" in refusal("compare", make_run("a"), "--out", finished_run)


@pytest.mark.parametrize("name", ["result.json", "config.yaml", "predictions-test.parquet"])
@pytest.mark.parametrize("content", ["", "{}", "[1"])
def test_a_damaged_run_is_named(make_run, name, content):
    ((run := make_run("a")) / name).write_text(content)
    assert str(run) in refusal("compare", run)
