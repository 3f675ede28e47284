"""eval, predict, explain and export replace only what they wrote, and account for every input."""

import json
import os
import shutil
import tempfile
from pathlib import Path

import numpy as np
import onnx
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from hla_vit.cli import main
from hla_vit.errors import UserError
from hla_vit.evaluation.metrics import classification_scores
from hla_vit.report.page import Section, write_page
from hla_vit.report.scores import score_section
from hla_vit.training.results import check_replaceable
from tests.helpers import ROOT, cli, encoded, picture, refusal, save

STORED = ROOT / "tests/stored/format-1"


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def users_files():
    """Files of each type that we write, and files that merely mention us."""
    pq.write_table(pa.table({"key": [1], "predicted": ["fear"]}), table := pa.BufferOutputStream())
    return [
        b"",
        b"notes on hla-vit",
        b'{"accuracy": 0.9, "tool": "hla-vit"}',
        b'<!doctype html>\n<html lang="en">\n<title>hla-vit on pack-test</title>',
        b'<svg xmlns="http://www.w3.org/2000/svg"><text>hla-vit figure of attention maps</text></svg>',
        table.getvalue().to_pybytes(),
        onnx.helper.make_model(onnx.GraphProto(), producer_name="pytorch").SerializeToString(),
        *(encoded(picture(0), kind) for kind in ("PNG", "JPEG", "PDF")),
    ]


@settings(max_examples=20)
@given(
    content=st.sampled_from(users_files()) | st.binary(max_size=64),
    linked=st.booleans(),
)
def test_no_command_changes_a_byte_of_the_users_files(finished_run, faces, content, linked):
    face = min((faces / "val/fear").iterdir())
    reports = ("report.html", "mistakes.html", "predictions-test.parquet")
    reports += ("scores-test.json", "confusion-test.pdf", "embeddings-test.parquet", "tsne-test.pdf")
    with tempfile.TemporaryDirectory() as scratch:
        out = Path(scratch) / "out"
        commands = {name: ["eval", finished_run, "--embeddings", "--out", out] for name in reports}
        commands["model.onnx"] = ["export", finished_run, out / "model.onnx"]
        commands[f"{face.stem}.annotated.jpg"] = [
            "predict",
            finished_run,
            face,
            "--cropped",
            "--annotate",
            out,
        ]
        for name in ("figure.png", "figure.pdf", "figure.svg", "figure.jpg"):
            commands[name] = ["explain", finished_run, face, "--cropped", "--out", out / name]
        out.mkdir()
        for name, command in commands.items():
            (out.parent / name if linked else out / name).write_bytes(content)
            if linked:
                (out / name).symlink_to(out.parent / name)
            before = snapshot(out.parent)
            assert f"did not write {out / name}" in refusal(*command)
            assert snapshot(out.parent) == before
            (out / name).unlink()


def test_an_output_is_never_an_input_inside_one_or_above_one(finished_run, data, tmp_path):
    run, photos = shutil.copytree(finished_run, tmp_path / "runs/run"), tmp_path / "photos"
    pack = shutil.copytree(data, tmp_path / "packs/pack")
    save(picture(0), photos / "a.png")
    save(picture(1), tmp_path / "far/b.png")
    (photos / "linked").symlink_to(tmp_path / "far")
    (tmp_path / "alias").symlink_to(photos)
    before = snapshot(tmp_path)
    for command in (
        ["explain", run, photos, "--cropped", "--out", photos / "a.png"],
        ["explain", run, photos, "--cropped", "--out", tmp_path / "alias/new.png"],
        ["explain", run, photos, "--cropped", "--out", tmp_path / "far/new.png"],
        ["predict", run, photos, "--cropped", "--annotate", photos / "marked"],
        ["predict", run, photos / "a.png", "--cropped", "--annotate", photos],
        ["eval", run, "--data", pack, "--out", pack / "eval"],
        ["eval", run, "--data", pack, "--out", pack.parent],
        ["eval", run, "--out", run / "model"],
        ["export", run, run / "model/model.onnx"],
    ):
        assert "Name an output apart" in refusal(*command)
    assert "is not a folder" in refusal("eval", run, "--out", photos / "a.png")
    assert "own report" in refusal("eval", run / "model", "--data", pack, "--out", run)
    assert snapshot(tmp_path) == before
    for name in ("config.yaml", "data.json"):
        (run / name).unlink()
    assert "own report" in refusal("eval", finished_run, "--out", run)


@pytest.mark.parametrize("suffix", ["png", "pdf", "svg", "jpg"])
def test_our_own_figure_is_written_again(finished_run, faces, tmp_path, suffix):
    out, drawn = tmp_path / f"figure.{suffix}", set()
    for face in sorted((faces / "val/fear").iterdir())[:2]:
        cli("explain", finished_run, face, "--cropped", "--out", out)
        drawn.add(out.read_bytes())
    assert len(drawn) == 2


def test_annotations_replace_only_those_of_the_same_photo(finished_run, tmp_path):
    save(picture(0), tmp_path / "a/face.png")
    save(picture(1, (70_000, 8)), tmp_path / "b/face.png")
    for folder in "aba":
        cli("predict", finished_run, tmp_path / folder, "--cropped", "--annotate", tmp_path / "out")
    widths = {path.name: Image.open(path).width for path in (tmp_path / "out").iterdir()}
    assert widths == {"face.annotated.jpg": 256, "face-2.annotated.jpg": 65_500}


def test_two_models_keep_their_reports_on_one_pack(finished_run, data, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for model in (finished_run / "model", STORED / "model") * 2:
        cli("eval", model, "--data", data)
    assert len(list(tmp_path.glob("eval/*/report.html"))) == 2
    assert "another model" in refusal("eval", STORED / "model", "--data", data, "--out", "eval/pack-test")


def test_an_evaluation_of_the_first_release_is_written_again_unless_added_to(tmp_path):
    out = shutil.copytree(STORED / "evaluation", tmp_path / "out")
    predictions = shutil.copy(STORED / "predictions-val.parquet", out)
    command = ["eval", STORED / "model", "--data", STORED / "pack", "--split=val", "--out", out]
    cli(*command)
    table = pq.read_table(predictions)
    pq.write_table(table.append_column("my notes", table["trained_on"]), predictions)
    assert "did not write" in refusal(*command)


def test_a_runs_files_are_known_by_their_content(finished_run, tmp_path):
    shutil.copytree(STORED / "model", tmp_path / "old/model")
    check_replaceable(tmp_path / "old")
    check_replaceable(run := shutil.copytree(finished_run, tmp_path / "run"))
    files = [*run.glob("*.html"), *run.glob("predictions-*"), *run.glob("model/*")]
    assert len(files) == 8
    for path in files:
        ours = path.read_bytes()
        path.write_text("{}")
        with pytest.raises(UserError, match=f"did not write {path}"):
            check_replaceable(run)
        path.write_bytes(ours)


def test_every_file_in_a_folder_is_predicted_or_accounted_for(finished_run, tmp_path, capsys):
    folder = tmp_path / "photos"
    for path in ("photos/a.png", "photos/no-extension", "photos/.hidden.png", "far/b.png"):
        save(picture(0), tmp_path / path, format="PNG")
    picture(0).save(folder / "moving.gif", save_all=True, append_images=[picture(1)])
    for name in ("clip.mp4", "raw.cr2", "labels.csv", "._a.png"):
        (folder / name).write_bytes(b"other bytes")
    os.mkfifo(folder / "pipe.png")
    for name, target in ("linked", tmp_path / "far"), ("loop", folder), ("gone.png", tmp_path / "gone"):
        (folder / name).symlink_to(target)
    with pytest.raises(SystemExit, match="1"):
        main(["predict", str(finished_run), str(folder), "--cropped", "--json"])
    printed, said = capsys.readouterr()
    errors = {Path(line["path"]).name: line["error"] for line in map(json.loads, printed.splitlines())}
    assert {name for name in errors if not errors[name]} == {
        *("a.png", "no-extension", ".hidden.png", "b.png", "moving.gif")
    }
    assert {name for name in errors if errors[name]} == {*("clip.mp4", "raw.cr2", "pipe.png", "gone.png")}
    assert "not a readable video" in errors["clip.mp4"]
    assert "Of 12 files, 5 were done, 0 had no face, 4 could not be read and 3 were ignored" in said
    figure = ["--cropped", "--out", tmp_path / "figure.png"]
    assert "clip.mp4" in refusal("explain", finished_run, folder / "a.png", folder / "clip.mp4", *figure)


@pytest.mark.parametrize(
    ("command", "named"),
    [
        (["eval", "run", "--seed", "1"], "--seed applies only with --robustness"),
        (["predict", "run", "a.png", "--cropped", "--detector", "d.onnx"], "--detector: not allowed"),
        (["explain", "run", "a.png", "--detector=d.onnx", "--cropped", "--out=f.png"], "--cropped: not"),
        (["eval", "run", "--data", "a", "--data=b"], "--data: it is given twice"),
        (["predict", "run", "--json", "a.png", "--json"], "--json: it is given twice"),
        (["pack", "a", "b", "--size=16", "--size=32"], "--size: it is given twice"),
        (["search", "--address=a", "--address=b"], "--address: it is given twice"),
        (["eval", "run", "--out="], "--out: its value is empty"),
        (["eval", "", "--data", "a"], "run: its value is empty"),
        (["predict", "run", "a.png", ""], "IMAGE_OR_FOLDER: its value is empty"),
        (["explain", "run", "a.png", "--out=f.png", "--compare", " "], "--compare: its value is empty"),
    ],
)
def test_an_option_that_would_be_ignored_is_named(command, named):
    assert named in refusal(*command)


def test_a_report_on_a_thousand_classes_is_small_and_holds_no_secret(tmp_path):
    random, classes = np.random.RandomState(0), [f"class {number}" for number in range(1000)]
    scores = classification_scores(random.rand(2000, 1000), np.arange(2000) % 1000, classes)
    section = score_section("test", scores | {"streams": {}, "without_training_copies": None})
    source = Section("Source", ["https://SECRET@host/a.png?sig=SECRET"])
    write_page(tmp_path / "report.html", "", [section, source])
    page = (tmp_path / "report.html").read_text()
    assert len(page) < 300_000 and "commonest mistakes" in page and "SECRET" not in page
