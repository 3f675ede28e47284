import csv
import dataclasses
import io
import json
import shutil
import subprocess
import sys

import cv2
import numpy as np
import onnx
import onnxruntime
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image

import hla_vit
from hla_vit.config import parse
from hla_vit.data.index import Pack
from hla_vit.evaluation.scoring import network_input
from hla_vit.inference.explain import attention_maps
from hla_vit.model.saved import load_model
from hla_vit.training.plan import first_network
from tests.helpers import cli, flags, flip_byte, picture, refusal, result, save, train


def predicted(*arguments):
    return [
        json.loads(line) for line in cli("predict", *arguments, "--json", "--precision=fp32").splitlines()
    ]


@pytest.mark.parametrize(("stored", "network", "grey"), [(48, 40, False), (20, 48, True)])
def test_predict_eval_and_onnx_agree_at_any_batch_size(faces, tmp_path, stored, network, grey):
    source, run = shutil.copytree(faces, tmp_path / "source"), tmp_path / "run"
    for path in source.rglob("*.ppm"):
        Image.open(path).convert("L" if grey else "RGB").resize((70, 61)).save(path)
    cli("pack", source, tmp_path / "pack", "--size", stored)
    settings = {"model__image_size": network, "model__lambda_local": 0.7, "model__flip_average": grey}
    train(tmp_path / "pack", run, eval__select="last", **settings)
    cli("eval", run, "--precision=fp32", "--batch-size=4", "--out", tmp_path / "eval")
    rows = pq.read_table(tmp_path / "eval/predictions-test.parquet").to_pylist()
    expected = np.array([list(row["probabilities"].values()) for row in rows])
    assert expected.std(0).max() > 3e-3
    for batch in (1, 13):
        lines = predicted(run, *(source / row["source"] for row in rows), "--cropped", "--batch-size", batch)
        assert np.abs([list(line["probabilities"].values()) for line in lines] - expected).max() < 1e-4
    # As the first release marked its files, which we may replace too.
    earlier = onnx.helper.make_model(onnx.GraphProto(), producer_name="pytorch" if grey else "hla-vit")
    onnx.helper.set_model_props(earlier, {"classes": "[]", "input": "RGB face crops", "framing": "{}"})
    onnx.save(earlier, tmp_path / "model.onnx")
    cli("export", run, tmp_path / "model.onnx")
    exported = onnx.load(tmp_path / "model.onnx")
    assert exported.producer_name == "hla-vit"
    assert [node.op_type for node in exported.graph.node if "pixels" in node.input] == ["Cast"]
    # OpenCV 4 cannot parse these, or gets them wrong.
    assert not {"Shape", "Expand", "Einsum", "ReduceMean"} & {node.op_type for node in exported.graph.node}
    opencv = cv2.dnn.readNetFromONNX(str(tmp_path / "model.onnx"))
    session, test = (
        onnxruntime.InferenceSession(tmp_path / "model.onnx"),
        Pack(tmp_path / "pack").split("test"),
    )
    for batch in (1, 35):
        opencv.setInput(test.read(np.arange(batch)))
        assert np.abs(opencv.forward() - expected[:batch]).max() < 1e-4
        assert (
            np.abs(session.run(None, {"pixels": test.read(np.arange(batch))})[0] - expected[:batch]).max()
            < 1e-4
        )
    assert json.loads(session.get_modelmeta().custom_metadata_map["classes"]) == list(
        rows[0]["probabilities"]
    )


def test_flip_averaging_is_the_mean_of_both_views_in_prediction_alone(finished_run, data, tmp_path):
    plain, averaging = load_model(finished_run).network, load_model(finished_run).network
    averaging.config = dataclasses.replace(plain.config, flip_average=True)
    pixels = Pack(data).split("test").read(np.arange(3))
    images = network_input(plain, torch.from_numpy(pixels))
    expected = (plain.predict(images) + plain.predict(images.flip(3))) / 2
    assert not torch.allclose(plain.predict(images), expected, atol=1e-3)
    torch.testing.assert_close(averaging.predict(images), expected)
    torch.testing.assert_close(attention_maps(averaging, pixels[0])[0], plain.fuse(expected)[0].softmax(0))
    torch.testing.assert_close(averaging.train()(images), plain.train()(images))
    unlearned = flags(data, tmp_path, model__flip_average=True, augment__flip=False)
    assert "--model.flip_average false" in refusal("train", *unlearned)


def test_python_takes_paths_folders_images_and_arrays(finished_run, faces, tmp_path):
    model = hla_vit.load(shutil.copytree(finished_run / "model", tmp_path / "shared-model"), precision="fp32")
    path = min((faces / "test/fear").iterdir())
    array = np.asarray(Image.open(path))
    results = model.predict(
        [path.parent, str(path), Image.open(path), array, array / 255, array[None]], cropped=True
    )
    assert [each.index for each in results] == list(range(10))
    for each in results[5:]:
        assert each.probabilities == pytest.approx(results[0].probabilities, abs=1e-5)
    assert "must be" in model.predict(array.transpose(2, 0, 1), cropped=True)[0].error


def test_one_unreadable_file_is_reported_and_the_rest_go_on(finished_run, faces, tmp_path):
    (tmp_path / "bad.jpg").write_text("no image")
    images = [tmp_path / "bad.jpg", tmp_path / "gone.jpg", faces / "test/fear"]
    command = [sys.executable, "-m", "hla_vit", "predict", finished_run, *images, "--cropped", "--json"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert [bool(json.loads(line)["label"]) for line in done.stdout.splitlines()] == [False] * 2 + [True] * 5
    assert done.returncode == 1 and "2 of the files" in done.stderr


def test_a_damaged_or_missing_model_is_refused(finished_run, faces, tmp_path):
    assert "neither a run nor a model" in refusal("predict", tmp_path, faces, "--cropped")
    flip_byte(shutil.copytree(finished_run / "model", tmp_path / "model") / "model.safetensors", -9)
    assert "checksum" in refusal("predict", tmp_path, faces, "--cropped")


def test_a_hub_id_loads_from_the_hubs_cache(finished_run, tmp_path, monkeypatch):
    repository = tmp_path / "models--lab--faces"
    shutil.copytree(finished_run / "model", repository / "snapshots/abc")
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text("abc")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    assert hla_vit.load("lab/faces").classes == result(finished_run)["val"]["classes"]


def test_the_model_folder_has_a_card_and_no_local_path(finished_run):
    card = (finished_run / "model/README.md").read_text()
    assert "not a person's feeling" in card and f"{result(finished_run)['test']['accuracy']:.2%}" in card
    assert str(finished_run.parents[1]) not in card + (finished_run / "model/config.json").read_text()


@pytest.fixture
def other_pack(faces, tmp_path):
    """Two of the model's classes, in another order and size, and one of its own."""
    for split in ("train", "val", "test"):
        for name, original in ("Angry", "anger"), ("sad", "sadness"), ("pain", "fear"):
            shutil.copytree(faces / split / original, tmp_path / "other" / split / name)
    cli("pack", tmp_path / "other", tmp_path / "other-pack")
    return tmp_path / "other-pack"


def test_another_dataset_is_matched_by_class_name(finished_run, other_pack, tmp_path):
    scores = json.loads(
        cli(
            "eval",
            finished_run,
            "--data",
            other_pack,
            "--json",
            "--precision=fp32",
            "--out",
            tmp_path / "out",
        )
    )
    own = result(finished_run)["test"]
    assert scores["count"] == 10 and scores["unmatched_classes"]["only_in_data"] == ["pain"]
    for name in ("anger", "sadness"):
        assert scores["confusion"][own["classes"].index(name)] == own["confusion"][own["classes"].index(name)]


def test_fine_tuning_keeps_the_network_and_the_rows_of_known_classes(finished_run, other_pack, tmp_path):
    arguments = [
        "--data",
        str(other_pack),
        "--model.init",
        str(finished_run),
        "--out",
        str(tmp_path / "tuned"),
    ]
    earlier, (network, _) = (
        load_model(finished_run),
        first_network(parse(arguments), ["sadness", "anger", "pain"]),
    )
    images, rows = torch.rand(2, 3, 32, 32), [earlier.classes.index(name) for name in ("sadness", "anger")]
    torch.testing.assert_close(
        network.eval().predict(images)[..., :2], earlier.network.predict(images)[..., rows]
    )
    assert "random rows: pain" in cli("train", *arguments, "--train.max_steps=2")
    assert "does not fit" in refusal("train", *arguments[:-1], tmp_path / "deeper", "--model.depth=3")


def test_names_stay_text_in_pages_and_spreadsheets(tmp_path, monkeypatch):
    names = ["<img src=x onerror=alert(1)>", "=1+1", "[bold]$x^$"]
    for seed in range(60):
        save(picture(seed), tmp_path / "source" / names[seed % 3] / f"<b>{seed}.png")
    assert all(name in cli("pack", tmp_path / "source", tmp_path / "pack", "--overwrite") for name in names)
    cli("train", *flags(tmp_path / "pack", tmp_path / "run", train__max_steps=2))
    for page in ("report.html", "mistakes.html"):
        text = (tmp_path / "run" / page).read_text()
        assert "&lt;img src=x" in text and "<img src=x" not in text and "<b>" not in text
    assert "image/png" not in (tmp_path / "run/report.html").read_text()
    monkeypatch.chdir(tmp_path / "source")
    rows = list(csv.reader(io.StringIO(cli("predict", tmp_path / "run", "=1+1", "--cropped", "--csv"))))
    assert "'=1+1" in rows[0] and not any(cell.startswith("=") for row in rows for cell in row)


def test_explain_draws_each_models_maps(finished_run, data, faces, tmp_path):
    train(data, tmp_path / "baseline", model__vit=False, model__local_attention=False, train__max_steps=2)
    pixels = Pack(data).split("test").read(np.array([0]))[0]
    _, maps = attention_maps(load_model(finished_run).network, pixels)
    assert list(maps) == ["local attention", "attention rollout", "Grad-CAM"]
    assert all(values.shape == (4, 4) and values.min() >= 0 for values in maps.values())
    # Two blocks leave a quarter or more on the class token.
    assert 0.25 < maps["attention rollout"].sum() < 0.75
    baseline = load_model(tmp_path / "baseline").network
    probabilities, maps = attention_maps(baseline, pixels)
    # On a pooled linear head, Grad-CAM is the class activation map.
    features = baseline.feature_map(network_input(baseline, torch.tensor(pixels[None])))[0]
    activation = torch.einsum(
        "c,chw->hw", baseline.streams["local"].head.weight[probabilities.argmax()], features
    )
    torch.testing.assert_close(maps["Grad-CAM"], activation.relu() / 16)
    cli(
        "explain",
        finished_run,
        tmp_path / "baseline",
        faces / "val/fear",
        "--cropped",
        "--out",
        tmp_path / "figure.png",
    )
    assert Image.open(tmp_path / "figure.png").width == 6 * 165


@pytest.mark.parametrize(
    "command", ["pack", "verify", "train", "search", "reproduce", "eval", "predict", "explain", "export"]
)
def test_help_loads_nothing_heavy(command):
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "hla_vit", command, "--help"],
        capture_output=True,
        text=True,
    )
    assert "usage" in done.stdout and not any(
        f" {name}\n" in done.stderr for name in ("torch", "numpy", "ray")
    )
