"""What a paper reports: its scores, figures and embeddings, across datasets, and valence and arousal."""

import csv
import io
import json
import shutil
from itertools import pairwise

import cv2
import numpy as np
import onnxruntime
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import pearsonr
from sklearn import metrics as reference

import hla_vit
from hla_vit.data.index import Pack, sealed
from hla_vit.evaluation.metrics import affect_scores, classification_scores
from hla_vit.files import read_json, sha256_of, write_json
from hla_vit.report.figures import new_figure, space_ticks
from tests.helpers import cli, flags, refusal, result, train, train_until


@given(st.integers(0, 999), st.integers(1, 40), st.integers(2, 9))
def test_f1_and_precision_are_scikit_learns(seed, images, classes):
    random = np.random.RandomState(seed)
    logits, labels = random.randn(images, classes), random.randint(classes, size=images)
    scores = classification_scores(logits, labels, list(map(str, range(classes))))
    precision, _, f1, _ = reference.precision_recall_fscore_support(
        labels, logits.argmax(1), average=None, zero_division=0
    )
    assert (scores["macro_precision"], scores["macro_f1"]) == pytest.approx((precision.mean(), f1.mean()))
    expected = dict(zip(map(str, np.union1d(labels, logits.argmax(1))), precision, strict=True))
    assert all(each["precision"] == expected[name] for name, each in scores["per_class"].items())


@given(st.integers(0, 999), st.integers(4, 50), st.floats(-2, 2))
def test_ccc_and_rmse_follow_from_scipy_and_skip_missing_values(seed, images, slope):
    random = np.random.RandomState(seed)
    true = random.uniform(-1, 1, (images, 2))
    said = slope * true + random.rand(images, 2)
    true[0] = np.nan
    scores = affect_scores(said, true)
    for name, x, y in zip(("valence", "arousal"), said[1:].T, true[1:].T, strict=True):
        ccc = 2 * pearsonr(x, y)[0] * x.std() * y.std() / (x.var() + y.var() + (x.mean() - y.mean()) ** 2)
        assert scores[name] == pytest.approx({"ccc": ccc, "rmse": reference.root_mean_squared_error(y, x)})
    assert scores["count"] == images - 1 and affect_scores(said[:1], true[:1])["ccc"] is None


@pytest.mark.parametrize(
    ("positions", "scale"),
    [
        ([0, 1_250_000], "linear"),
        ([0.00011, 0.00019], "linear"),
        ([2e-4, 9e-4], "log"),
        ([1e-5, 2e-3], "log"),
        ([1e-12, 10], "log"),
        (["spatial-first", "channel-first", "neither of the two", "both"], "linear"),
        ([f"variant {n}" for n in range(40)], "linear"),
    ],
)
def test_tick_labels_stay_apart(positions, scale):
    with new_figure(4.8, 3.2) as figure:
        axes = figure.subplots(subplot_kw={"xscale": scale})
        axes.plot(positions, range(len(positions)))
        space_ticks(axes, positions)
        figure.draw_without_rendering()
        boxes = [
            label.get_window_extent() for label in axes.get_xticklabels(which="both") if label.get_text()
        ]
    assert len(boxes) > 1 and all(left.x1 < right.x0 for left, right in pairwise(boxes))


def column(path, name):
    return np.array(pq.read_table(path)[name].to_pylist())


def test_eval_writes_scores_figures_and_the_embeddings_that_predict_gives(
    finished_run, faces, tmp_path, monkeypatch, capsys
):
    monkeypatch.setattr("hla_vit.evaluation.evaluate._SILENCE_S", 0)
    command = ["eval", finished_run, "--embeddings", "--json", "--precision=fp32", "--out", tmp_path]
    cli(*command)
    scores = json.loads(cli(*command))
    assert "Scoring test: 91% of 35 images." in capsys.readouterr().err
    assert read_json(tmp_path / "scores-test.json") == scores | {"generator": "hla-vit"}
    page = (tmp_path / "report.html").read_text()
    for name in ("mistakes.html", "confusion-test.pdf", "tsne-test.pdf"):
        assert f'href="{name}"' in page and (tmp_path / name).stat().st_size > 1000
    assert "macro-F1" in page and "<h3>Calibration</h3>" in page and "<h3>Confusion matrix</h3>" in page
    table = tmp_path / "embeddings-test.parquet"
    embeddings, files = column(table, "embedding"), [faces / name for name in column(table, "source")]
    assert np.ptp(column(table, "tsne_x")) > 1
    model = hla_vit.load(finished_run, precision="fp32")
    predictions = model.predict(files, cropped=True, embeddings=True)
    assert np.abs([each.embedding for each in predictions] - embeddings).max() < 1e-4
    head = model.model.network.streams["global"].head
    logits = embeddings[:, -head.in_features :] @ head.weight.numpy().T + head.bias.numpy()
    stored = [[*row.values()] for row in column(tmp_path / "predictions-test.parquet", "global_logits")]
    assert np.abs(logits - stored).max() < 1e-4
    predict = ["predict", finished_run, files[0], "--cropped", "--embeddings", "--precision=fp32"]
    assert json.loads(cli(*predict, "--json"))["embedding"] == pytest.approx(embeddings[0], abs=1e-4)
    (row,) = csv.DictReader(io.StringIO(cli(*predict, "--csv")))
    assert float(row[f"embedding_{embeddings.shape[1] - 1}"]) == pytest.approx(embeddings[0, -1], abs=1e-4)
    assert "only with --json or --csv" in refusal(*predict)


@pytest.fixture(scope="module")
def two_classes(faces, tmp_path_factory):
    folder = tmp_path_factory.mktemp("two")
    for split in ("train", "val", "test"):
        for name in ("fear", "sadness"):
            shutil.copytree(faces / split / name, folder / "source" / split / name)
    cli("pack", folder / "source", folder / "small")
    return folder / "small"


def test_a_whole_other_dataset_is_scored_among_the_shared_classes(finished_run, two_classes, tmp_path):
    (listing := tmp_path / "list.txt").write_text("val/fear/drawn00001.ppm")
    command = ["eval", finished_run, "--data", two_classes, "--split=all", "--json", "--out"]
    among_all = json.loads(cli(*command, tmp_path / "all"))
    shared = json.loads(cli(*command, tmp_path / "shared", "--classes=shared"))
    assert sorted(shared["classes"]) == ["fear", "sadness"] and len(among_all["classes"]) == 7
    assert (shared["count"], shared["training_overlap"]["images"]) == (16, 24)
    rows = pq.read_table(tmp_path / "all/predictions-all.parquet").to_pylist()
    held_out = [row for row in rows if row["split"] != "train"]
    right = [max(shared["classes"], key=row["probabilities"].get) == row["label"] for row in held_out]
    assert shared["accuracy"] == np.mean(right) > among_all["accuracy"]
    assert json.loads(cli(*command, tmp_path / "all", "--subset", listing))["count"] == 1


def test_a_run_on_two_packs_is_scored_on_each(data, two_classes, tmp_path):
    settings = flags(data, run := tmp_path / "run", train__max_steps=2)
    cli("train", *settings, "--data", two_classes)
    scores = json.loads(cli("eval", run, "--json", "--precision=fp32"))
    assert (
        scores["by_pack"] == result(run)["test"]["by_pack"] and "confusion" not in scores["by_pack"]["small"]
    )
    assert {name: own["count"] for name, own in scores["by_pack"].items()} == {"pack": 35, "small": 10}
    assert ">small<" in (run / "eval/pack+small-test/report.html").read_text()
    assert "test of small" in (run / "model/README.md").read_text()


@pytest.fixture(scope="module")
def rated(data, tmp_path_factory):
    """The drawn faces with a valence and an arousal, but for every fifth."""
    folder = shutil.copytree(data, tmp_path_factory.mktemp("rated") / "pack")
    index = pq.read_table(folder / "index.parquet")
    index = index.drop_columns([name for name in ("valence", "arousal") if name in index.column_names])
    values = np.random.RandomState(0).uniform(-1, 1, (2, len(index))).astype(np.float32)
    for name, each in zip(("valence", "arousal"), values, strict=True):
        index = index.append_column(name, pa.array(each, mask=np.arange(len(index)) % 5 == 0))
    pq.write_table(index, folder / "index.parquet")
    manifest = read_json(folder / "manifest.json") | {"index_sha256": sha256_of(folder / "index.parquet")}
    write_json(folder / "manifest.json", sealed(manifest))
    return folder


def test_an_unfinished_model_of_both_kinds_agrees_everywhere_and_says_so(rated, faces, tmp_path, capsys):
    settings = {"model__predicts": "both", "model__flip_average": True, "model__depth": 1}
    train_until(6, rated, run := tmp_path / "run", train__checkpoint_every=2, **settings)
    model, split = hla_vit.load(run, precision="fp32"), Pack(rated).split("test")
    scores = json.loads(cli("eval", run, "--json", "--precision=fp32", "--out", tmp_path / "eval"))
    assert model.model.unfinished in scores["notes"] and scores["affect"]["count"] == 28
    pixels = split.read(np.arange(len(split)))
    predictions = model.predict(pixels, cropped=True, embeddings=True)
    expected = {
        "probabilities": [[*each.probabilities.values()] for each in predictions],
        "affect": np.array([(each.valence, each.arousal) for each in predictions]),
        "embeddings": [each.embedding for each in predictions],
    }
    assert scores["affect"]["arousal"] == pytest.approx(
        affect_scores(expected["affect"], split.affect)["arousal"], abs=1e-4
    )
    cli("export", run, file := tmp_path / "model.onnx", "--embeddings")
    session, opencv = onnxruntime.InferenceSession(file), cv2.dnn.readNetFromONNX(str(file))
    assert [output.name for output in session.get_outputs()] == [*expected]
    assert session.get_modelmeta().custom_metadata_map["unfinished"] == model.model.unfinished
    opencv.setInput(pixels)
    for outputs in session.run(None, {"pixels": pixels}), opencv.forward([*expected]):
        for output, values in zip(outputs, expected.values(), strict=True):
            assert np.abs(output - values).max() < 1e-4
    for command in ["predict"], ["explain", "--out", tmp_path / "figure.png"]:
        capsys.readouterr()
        cli(*command, run, min((faces / "val/fear").iterdir()), "--cropped")
        assert model.model.unfinished in capsys.readouterr().err


def test_a_model_without_classes_names_none(rated, data, faces, tmp_path):
    train(rated, run := tmp_path / "run", model__predicts="affect", train__max_steps=2)
    assert result(run)["test"].keys() == {"count", "affect"}
    card = (run / "model/README.md").read_text()
    assert "valence CCC" in card and "sorts faces" not in card
    said = cli("eval", run, "--robustness", "--embeddings", "--out", tmp_path / "eval")
    assert "arousal RMSE" in said and "accuracy" not in said + (tmp_path / "eval/report.html").read_text()
    assert "predicted" not in pq.read_schema(tmp_path / "eval/predictions-test.parquet").names
    assert "these images have none" in refusal("eval", run, "--data", data, "--out", tmp_path / "eval")
    face = [run, min((faces / "val/fear").iterdir()), "--cropped"]
    line = json.loads(cli("predict", *face, "--json", "--annotate", tmp_path / "marked"))
    assert [*line] == ["index", "path", "box", "error", "valence", "arousal"]
    (row,) = csv.DictReader(io.StringIO(cli("predict", *face, "--csv")))
    assert float(row["valence"]) == line["valence"] and "label" not in row
    assert f"{line['arousal']:.2f}" in cli("predict", *face)
    assert "Wrote" in cli("explain", *face, "--out", tmp_path / "figure.png")
