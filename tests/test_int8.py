import numpy as np
import onnx
import onnxruntime
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hla_vit.data.index import Pack
from hla_vit.errors import UserError
from hla_vit.inference import quantise
from hla_vit.inference.quantise import Figures, check_worth_keeping
from tests.helpers import cli, refusal, result, train


@pytest.fixture(scope="module")
def resnet_run(data, tmp_path_factory):
    settings = {"model__backbone": "resnet10t", "model__image_size": 32, "train__max_steps": 40}
    train(data, run := tmp_path_factory.mktemp("resnet") / "run", **settings)
    return run


def test_an_int8_file_is_smaller_and_answers_alike(data, resnet_run, tmp_path, monkeypatch):
    verdicts = []  # The real verdict depends on this machine's speed.
    monkeypatch.setattr(quantise, "check_worth_keeping", lambda *figures: verdicts.append(figures))
    cli("export", resnet_run, file := tmp_path / "model.onnx", "--embeddings")
    size, pixels = file.stat().st_size, {"pixels": (val := Pack(data).split("val")).read(np.arange(len(val)))}
    expected = onnxruntime.InferenceSession(file).run(None, pixels)
    output = cli("export", resnet_run, file, "--embeddings", "--int8")
    probabilities, embeddings = onnxruntime.InferenceSession(file).run(None, pixels)
    assert file.stat().st_size < 0.4 * size and embeddings.shape == expected[1].shape
    assert 0 < np.abs(probabilities - expected[0]).mean() < 0.1 * expected[0].std(0).mean()
    ((fp32, int8),) = verdicts
    assert fp32.accuracy == pytest.approx(result(resnet_run)["val"]["accuracy"])
    assert int8.accuracy == np.mean(probabilities.argmax(1) == val.labels) and str(int8) in output
    assert "classes" in {entry.key for entry in onnx.load(file).metadata_props}
    cli("export", resnet_run, file)  # It knows the int8 file as its own.
    assert file.stat().st_size > 0.9 * size


def test_a_file_that_loses_too_much_replaces_nothing(resnet_run, tmp_path, monkeypatch):
    monkeypatch.setattr(quantise, "MOST_POINTS_LOST", -100)
    assert "without --int8" in refusal("export", resnet_run, tmp_path / "model.onnx", "--int8")
    assert not list(tmp_path.iterdir())


@given(st.integers(-20, 20), st.integers(1, 20))
def test_only_a_faster_file_that_loses_under_three_tenths_is_kept(lost, milliseconds):
    fp32, int8 = Figures(2800 / 3199, 10), Figures((2800 - lost) / 3199, milliseconds)
    if lost < 10 and milliseconds < 10:
        check_worth_keeping(fp32, int8)
    else:
        with pytest.raises(UserError, match=f"{int8.accuracy:.2%} on val"):
            check_worth_keeping(fp32, int8)


def test_what_cannot_be_checked_or_sped_up_is_refused(data, faces, finished_run, tmp_path):
    file = tmp_path / "model.onnx"
    cli("pack", faces, tmp_path / "other", "--size", 20)
    assert "image size" in refusal("export", finished_run, file, "--int8", "--data", tmp_path / "other")
    assert "--data" in refusal("export", finished_run / "model", file, "--int8")
    train(data, tmp_path / "vit", model__backbone="test_vit", train__max_steps=1)
    assert "is a ViT" in refusal("export", tmp_path / "vit", file, "--int8")
