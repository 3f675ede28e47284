"""Sweeps: their plans in this process, and their runs on real Ray. test_slurm.py runs the folds."""

import json

import psutil
import pytest

from hla_vit.files import sha256_of
from tests.helpers import cli, contents, finish, flags, refusal, wait_for
from tests.test_search import commands, trials_of  # noqa: F401


def grid_file(folder, text):
    (folder / "grid.yaml").write_text(text)
    return f"--grid={folder / 'grid.yaml'}"


@pytest.mark.parametrize(
    ("text", "runs"),
    [
        ("model: {depth: [1, 2]}\naugment.flip: [true, false]", 4),
        ("model.vit: [true, false]\nmodel.depth: [1, 2, 3]", 4),
        ("train.weight_decay: [1e-3, 0.001, 0]", 2),
        ("seed: [4, 9]\nmodel.depth: 1", 2),
        ("- {}\n- {train.optimizer: sgd, train.optimizer.momentum: [0, 0.9]}", 3),
        ("train.freeze: [[], [backbone.*], [backbone.s*], [backbone.stem]]", 4),
    ],
)
def test_the_plan_counts_each_distinct_combination_once(data, tmp_path, text, runs):
    said = cli("sweep", *flags(data, tmp_path / "out"), grid_file(tmp_path, text), "--plan")
    assert f"{runs} distinct runs of 'demo': {20 * runs} steps" in said and not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("", [], "names no settings"),
        ("model.dept: [1]", [], "Did you mean model.depth"),
        ("model.depth: {low: 1, high: 3}", [], "lists no values"),
        ("model.heads: [2, 5]", [], "model.heads 5 cannot run"),
        ("train.lr: [1, 2]", [], "both a flag"),
        ("train.epochs: [1, 2]", [], "no effect"),
        ("data: [a, b]", [], "same in all runs"),
        ("seed: [1, 2]", ["--seeds=2"], "drop --seeds"),
        ("model.depth: [1, 2]", ["--seeds=99999999999"], "at most 2,000"),
        ("model.depth: [1, 2]", ["--folds=1"], "2 folds or more"),
        ("model.depth: [1, 2]", ["--folds=500"], "fewer folds"),
        ("model.predicts: [classes, both]", ["--folds=2", "--train.fold=1"], "drop --train.fold"),
    ],
)
def test_a_bad_sweep_is_refused_before_any_run(without_ray, data, tmp_path, text, options, message):
    assert message in refusal("sweep", *flags(data, tmp_path / "out"), grid_file(tmp_path, text), *options)
    assert not (tmp_path / "out").exists()


def test_a_killed_grid_ends_with_twelve_runs_that_train_would_make(commands, data, tmp_path):  # noqa: F811
    out, settings = tmp_path / "sweep", {"train__max_steps": 3, "train__threads": 1}
    grid = grid_file(tmp_path, "model.depth: [1, 2]\naugment.flip: [true, false]")
    arguments = ["sweep", *flags(data, out, **settings), grid, "--seeds=3", "--cpus-per-trial=1"]
    wrapper = commands.start("-m", "hla_vit", *arguments)
    wait_for(lambda: len(list(out.glob("trials/*/result.json"))) >= 4 or wrapper.poll() is not None, 240)
    psutil.Process(wrapper.pid).children()[0].kill()
    wrapper.communicate(timeout=90)
    wait_for(lambda: not commands.survivors(), 30)
    done = {path: path.stat().st_mtime_ns for path in out.glob("trials/*/result.json")}

    said = finish(commands.start("-m", "hla_vit", *arguments))
    assert "left to do" in said and "adjusted p" in said and not commands.survivors()
    assert 4 <= len(done) < 12 and done == {path: path.stat().st_mtime_ns for path in done}
    assert [trial["status"] for trial in trials_of(out)] == ["finished"] * 12
    assert len({sha256_of(path) for path in out.glob("trials/*/model/model.safetensors")}) == 12
    assert [row["seeds"] for row in json.loads(cli("compare", out, "--json"))["rows"]] == [[0, 1, 2]] * 4
    cli("train", *flags(data, tmp_path / "plain", **settings, seed=2, model__depth=1, augment__flip=False))
    assert contents(tmp_path / "plain/model") == contents(out / "trials/flip=false-depth=1-seed2/model")
    assert "none left to do" in cli(*arguments)
    assert "holds other work" in refusal(*arguments, "--train.warmup=0.5", "--plan")
