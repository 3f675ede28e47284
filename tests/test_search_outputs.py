"""`search`, `sweep`, `reproduce` and `templates` replace nothing that they did not write."""

import shutil

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from hla_vit.cli import templates
from hla_vit.files import sha256_of
from tests.helpers import ROOT, cli, flags, refusal

STORED = ROOT / "tests/stored/format-1"
CONTINUING = [
    f"--config={STORED}/search/settings.yaml",
    f"--space={STORED}/search/space.yaml",
    f"--data={STORED}/pack",
    "--no-early-stopping",
]
HIDDEN = [".lock", ".ray/trial-000.yaml", ".ray-0/hla-vit-scratch", ".journal.json.partial"]
RESULTS = [
    "journal.json",
    "best.yaml",
    "report.html",
    "trials.parquet",
    "tables.md",
    "tables.tex",
    "table.csv",
]
NAMES = [*HIDDEN, *RESULTS, "trials/trial-002/log.txt", "train.sbatch", "one_node.yaml"]
CONTENTS = [
    "",
    "mine",
    '{"format": 1, "trials": []}',
    "[1]",
    "<!doctype html><title>Search: a</title>",
    "a: 1",
]
users_files = st.dictionaries(st.sampled_from(NAMES), st.sampled_from(CONTENTS), min_size=1, max_size=3)


@settings(max_examples=20, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(users_files, st.sampled_from(["search", "sweep", "reproduce", "continue", "templates"]))
def test_no_byte_of_the_users_files_changes(without_ray, data, tmp_path_factory, files, command):
    out = tmp_path_factory.mktemp("out")
    if command == "continue":
        shutil.copytree(STORED / "search/out", out, dirs_exist_ok=True)
    for name, text in files.items():
        (out / name).parent.mkdir(parents=True, exist_ok=True)
        (out / name).write_text(text)
    if command == "templates":
        (refusal if files.keys() & {"train.sbatch", "one_node.yaml"} else cli)(command, out)
    elif command == "continue":
        clashes = files.keys() & {*RESULTS, "trials/trial-002/log.txt"}
        assert ("did not write" if clashes else "Ray would") in refusal("search", *CONTINUING, f"--out={out}")
    else:
        assert ("Ray would" in refusal(command, *flags(data, out))) == (files.keys() <= set(HIDDEN))
    assert {name: (out / name).read_text() for name in files} == files


@pytest.mark.parametrize("command", ["search", "sweep", "reproduce"])
def test_the_output_stays_apart_from_the_inputs(without_ray, data, finished_run, tmp_path, command):
    (weights := tmp_path / ".weights.pth").write_text("mine")
    (tmp_path / ".link").symlink_to(data)
    for out, more in (
        (data / "search", []),
        (tmp_path / ".link/search", []),
        (tmp_path, [f"--model.weights={weights}"]),
        (finished_run / "model/search", [f"--model.init={finished_run}"]),
    ):
        assert "Name an output apart" in refusal(command, *flags(data, out), *more)
        assert not (out / ".lock").exists()


def test_a_search_does_not_replace_the_config_that_it_reads(without_ray, tmp_path):
    out = shutil.copytree(STORED / "search/out", tmp_path / "out")
    assert "is the input" in refusal("search", f"--config={out}/best.yaml", f"--out={out}")


def test_an_unedited_template_of_an_earlier_release_is_updated(tmp_path, monkeypatch):
    (script := tmp_path / "train.sbatch").write_text("as released")
    monkeypatch.setattr(templates, "_EARLIER", {sha256_of(script)})
    cli("templates", tmp_path)
    assert script.read_text() == (ROOT / "launch/train.sbatch").read_text()
