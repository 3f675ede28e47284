"""An edited or missing model is noticed, and the advice given then works."""

import json
import re
import shlex
import shutil

import pytest

from hla_vit.errors import UserError
from hla_vit.files import read_json
from hla_vit.model.saved import load_model
from tests.helpers import ROOT, cli, flip_byte, refusal

EDITS = {
    "heads": lambda record: record["model"].update(heads=1),
    "fusion": lambda record: record["model"].update(fusion_local=0.9),
    "flip": lambda record: record["model"].update(flip_average=True),
    "class order": lambda record: record["classes"].reverse(),
    "size": lambda record: record["preprocessing"].update(size=20),
    "grey": lambda record: record["preprocessing"].update(grey=True),
    "mean": lambda record: record["preprocessing"].update(mean=[0.4] * 3),
    "fingerprint": lambda record: record.update(data_fingerprint="0" * 16),
    "layout": lambda record: record.update(layout="other"),
    "format": lambda record: record.update(format={1: 2, 2: 1}[record["format"]]),
    "unknown key": lambda record: record.update(author="me"),
    "unknown setting": lambda record: record["model"].update(dropout=0.1),
    "missing key": lambda record: record.pop("classes"),
    "missing format": lambda record: record.pop("format"),
    "missing setting": lambda record: record["model"].pop("heads"),
    "wrong type": lambda record: record["model"].update(depth="2"),
}


@pytest.mark.parametrize("edit", EDITS.values(), ids=EDITS)
def test_an_edited_record_is_refused_in_either_format(finished_run, tmp_path, edit):
    for name, original in ("new", finished_run / "model"), ("old", ROOT / "tests/stored/format-1/model"):
        path = shutil.copytree(original, tmp_path / name) / "config.json"
        edit(record := read_json(path))
        path.write_text(json.dumps(record))
        with pytest.raises(UserError, match="was edited"):
            load_model(path.parent)


def test_a_record_saved_in_another_layout_of_json_still_opens(finished_run, tmp_path):
    path = shutil.copytree(finished_run / "model", tmp_path / "model") / "config.json"
    path.write_text(json.dumps(read_json(path), sort_keys=True, indent="\t"), newline="\r\n")
    assert load_model(path.parent).classes == read_json(path)["classes"]
    flip_byte(path.with_name("trained-on.parquet"), 40)
    with pytest.raises(UserError, match=r"trained-on\.parquet is missing or does not match"):
        load_model(path.parent)


@pytest.mark.parametrize("keep_checkpoints", [True, False])
def test_the_advice_for_a_deleted_model_works(finished_run, faces, tmp_path, monkeypatch, keep_checkpoints):
    monkeypatch.chdir(tmp_path)
    run = shutil.copytree(finished_run, tmp_path / "my run")
    shutil.rmtree(run / "model")
    if not keep_checkpoints:
        shutil.rmtree(run / "checkpoints")
    said = refusal("predict", run, faces / "val/fear", "--cropped")
    command = shlex.split(re.search("`hla-vit (.*)`", said)[1])
    cli(*command)
    assert cli("predict", command[-1], faces / "val/fear", "--cropped", "--json").count("\n") == 3
