"""A run replaces only what it wrote, and what it advises can be followed."""

import os
import shutil

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hla_vit.events import Started
from hla_vit.training.trainer import fit
from tests.helpers import (
    cli,
    config_of,
    contents,
    flags,
    losses,
    refusal,
    result,
    train,
    train_until,
    weight_gap,
)

OUR_NAMES = (
    "config.yaml data.json metrics.jsonl result.json report.html mistakes.html predictions-val.parquet stop "
    "trackers.json model/config.json model/README.md model/model.safetensors"
).split()
THEIR_CONTENT = [b'{"fingerprint": "mine", "step": 3}\n', b"seed: 1\ndata: mine\n", b"<html>notes</html>"]


def files_under(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.name != ".lock"}


@pytest.fixture(scope="module")
def unfinished_run(data, tmp_path_factory):
    train_until(3, data, out := tmp_path_factory.mktemp("unfinished"), train__checkpoint_every=3)
    return out


@settings(max_examples=60)
@given(
    st.dictionaries(st.sampled_from(OUR_NAMES), st.sampled_from(THEIR_CONTENT), min_size=1, max_size=2),
    st.booleans(),
)
def test_not_a_byte_of_the_users_files_changes(data, unfinished_run, tmp_path_factory, theirs, inside_a_run):
    out = tmp_path_factory.mktemp("project")
    if inside_a_run:
        shutil.copytree(unfinished_run, out, dirs_exist_ok=True)
    for name, content in theirs.items():
        (out / name).parent.mkdir(exist_ok=True)
        (out / name).write_bytes(content)
    before = files_under(out)
    assert "another" in refusal("train", *flags(data, out)) and files_under(out) == before


def test_a_run_stays_apart_from_its_inputs(data, finished_run, tmp_path):
    pack, origin = (
        shutil.copytree(data, tmp_path / "pack"),
        shutil.copytree(finished_run, tmp_path / "origin"),
    )
    before = files_under(tmp_path)
    for out in (pack, pack / "run", tmp_path):
        assert "apart from" in refusal("train", *flags(pack, out))
    assert "apart from" in refusal("train", *flags(pack, origin / "model/run", train__teacher=origin))
    assert "not UTF-8" in refusal("train", *flags(pack, tmp_path / os.fsdecode(b"caf\xe9")))
    assert files_under(tmp_path) == before


@pytest.mark.parametrize("damage", [b"\n\n", b"\0" * 99, b'{"step": 4, "lo'])
def test_a_damaged_log_does_not_stop_a_run_from_resuming(data, unfinished_run, tmp_path, damage):
    out = shutil.copytree(unfinished_run, tmp_path / "run")
    with (out / "metrics.jsonl").open("ab") as log:
        log.write(damage)
    train_until(5, data, out)
    assert len(losses(out)) == 5


def test_an_empty_config_is_an_error_that_can_be_mended(data, finished_run, tmp_path):
    out = shutil.copytree(finished_run, tmp_path / "run")
    (out / "config.yaml").write_text("")
    assert "missing or damaged" in refusal("train", *flags(data, out))
    assert "--data" in refusal("eval", out) and "accuracy" in cli("eval", out, "--data", data)


def test_a_deleted_model_is_written_again(data, finished_run, tmp_path):
    out = shutil.copytree(finished_run, tmp_path / "run")
    shutil.rmtree(out / "model")
    train(data, out)
    assert contents(out / "model") == contents(finished_run / "model")


def test_notes_in_a_model_card_survive_writing_the_model_again(data, finished_run, tmp_path):
    out = shutil.copytree(finished_run, tmp_path / "run")
    with (out / "model/README.md").open("a") as card:
        card.write("My notes.")
    (out / "model/model.safetensors").unlink()
    train(data, out)
    assert (out / "earlier-model-card-1.md").read_text().endswith("My notes.")


@pytest.mark.parametrize("told", [False, True])
def test_fine_tuning_resumes_after_its_origin_has_moved(data, finished_run, tmp_path, monkeypatch, told):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(finished_run / "model", "origin")
    settings = {"train__max_steps": 4, "train__checkpoint_every": 2}
    train(data, tmp_path / "whole", model__init="origin", **settings)
    train_until(2, data, tmp_path / "broken", model__init="origin", **settings)
    os.rename("origin", "moved")
    cli("train", *flags(data, "broken", model__init="moved" if told else "origin", **settings))
    assert weight_gap(tmp_path / "broken", tmp_path / "whole") == 0
    assert result(tmp_path / "broken")["origin"] == result(tmp_path / "whole")["origin"]


def test_a_run_that_never_took_a_step_may_change_its_settings(data, tmp_path):
    events = fit(config_of(data, tmp_path, train__lr=0.5))
    next(event for event in events if isinstance(event, Started))
    events.close()
    assert train(data, tmp_path, train__max_steps=1)[-1].result["steps"] == 1
