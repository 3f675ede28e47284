"""An unfinished run can be used, and a run can be made longer."""

import json
import re
import shlex
import shutil

import pytest

from hla_vit.model.saved import load_model
from hla_vit.training import checkpoint
from tests.helpers import ROOT, cli, contents, flags, losses, metrics, refusal, result, train, train_until


def files_under(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_an_unfinished_runs_best_weights_can_be_scored_and_fine_tuned(data, tmp_path):
    train_until(15, data, run := tmp_path / "run", train__checkpoint_every=5, eval__every=4)
    before, best = files_under(run), max((line["val_accuracy"], line["step"]) for line in metrics(run)[3::4])
    assert (
        f"step 15 of 20. These weights are the best so far on val, from step {best[1]}."
        in load_model(run).unfinished
    )
    scores = json.loads(
        cli("eval", run, "--split=val", "--json", "--precision=fp32", "--out", tmp_path / "scores")
    )
    assert scores["accuracy"] == best[0] and files_under(run) == before
    assert "is unfinished" in cli(
        "train", *flags(data, tmp_path / "tuned", model__init=run, train__max_steps=1)
    )
    train(data, run, eval__every=4)
    assert load_model(run).unfinished is None and load_model(tmp_path / "tuned").unfinished is None


def test_an_unfinished_run_of_format_1_gives_its_latest_weights(tmp_path):
    stored = ROOT / "tests/stored/format-1"
    run = shutil.copytree(stored / "unfinished-run", tmp_path / "run")
    config = re.sub("(?m)^data: .*", f"data: {stored / 'pack'}", (run / "config.yaml").read_text())
    (run / "config.yaml").write_text(config)
    saved = checkpoint.load(checkpoint.newest_first(run / "checkpoints")[0])
    name = "global_stream.encoder.blocks.0.proj.weight"
    assert (
        load_model(run).network.state_dict()[name].equal((saved.group("best") or saved.group("model"))[name])
    )


def test_a_run_is_lengthened_in_place_and_ends_like_one_that_was_long_from_the_start(data, tmp_path):
    settings = {"train__schedule": "exponential", "train__warmup": 0, "train__max_steps": None}
    train(data, tmp_path / "long", train__epochs=2, **settings)
    train(data, run := tmp_path / "short", train__epochs=1, **settings)
    assert "lengthened from 6 to 12 steps" in cli("train", *flags(data, run, train__epochs=2, **settings))
    assert losses(run) == losses(tmp_path / "long") and contents(run / "model") == contents(
        tmp_path / "long/model"
    )
    assert "holds another run" in refusal("train", *flags(data, run, train__epochs=1, **settings))


@pytest.mark.parametrize("finished", [True, False])
def test_where_the_schedule_forbids_that_the_error_gives_a_command_that_works(
    data, finished_run, tmp_path, finished
):
    run = shutil.copytree(finished_run, tmp_path / "my run")
    if not finished:
        (run / "result.json").unlink()
        shutil.rmtree(run / "model")
    before = files_under(run)
    said = refusal("train", *flags(data, run, train__max_steps=22))
    assert "Fine-tuning" in cli(*shlex.split(re.search("`hla-vit (.*)`", said)[1]))
    assert result(tmp_path / "my run-continued")["steps"] == 2 and files_under(run) == before
