"""The quicker ways to run the network and the detector give the plain ways' results."""

import cv2
import numpy as np
import pytest
import torch
from PIL import ImageOps
from torch import nn

import hla_vit
from hla_vit.config import PixelFormat, preset
from hla_vit.data import faces
from hla_vit.data.images import open_image
from hla_vit.data.transforms import prepare
from hla_vit.data.yunet import YuNet
from hla_vit.model.network import HlaVit
from hla_vit.model.saved import TrainedModel, load_model, save_model
from hla_vit.speed import traced


@pytest.mark.parametrize("name", ["small", "demo"])
def test_a_traced_network_gives_pytorchs_results_for_any_number_of_faces(tmp_path, name):
    torch.manual_seed(0)
    config = preset(name, {"model.weights": "none", "model.image_size": 64}).model
    plain, pixels = HlaVit(config, 3), torch.randint(256, (19, 6, 6, 1), dtype=torch.uint8)
    with torch.no_grad():
        plain(prepare(pixels, 64))  # Moves BatchNorm's statistics off their defaults.
        expected = plain.fuse(plain.eval().predict(prepare(pixels, 64))).softmax(1).numpy()
    save_model(tmp_path, TrainedModel(plain, list("abc"), PixelFormat(6, True), {}, ""))
    model = hla_vit.load(tmp_path, "cpu", "fp32")
    for count, traces in (1, []), (2, [1]), (16, [1]), (19, [1, 8]):
        predictions = model.predict(pixels[:count].numpy(), cropped=True)
        assert (
            np.abs([[*each.probabilities.values()] for each in predictions] - expected[:count]).max() < 1e-5
        )
        assert [size for size, session in model.traced.sessions.items() if session] == traces
    assert expected.std(0).max() > 1e-4


def test_a_first_job_is_traced_only_if_it_is_long(finished_run):
    for count, traces in (200, []), (2080, [8]):
        model = hla_vit.load(finished_run, "cpu", "fp32")
        model.predict(np.zeros((count, *model.model.pixels.shape), np.uint8), cropped=True, batch_size=32)
        assert [*model.traced.sessions] == traces


def test_a_network_that_a_trace_would_get_wrong_stays_in_pytorch(finished_run):
    network, cpu = load_model(finished_run).network, torch.device("cpu")
    function = traced.Traced(network, lambda _, images: [images.flatten(1) + images.mean().item()])
    function.jobs = 2
    for level in (10, 20, 30):
        assert function(np.full((1, 2, 2, 3), level, np.uint8))[0] == pytest.approx(level / 127.5, abs=1e-5)
    assert function.sessions == {1: None}

    class UsersLayer(nn.Module):
        pass

    assert traced.suits(network, cpu, "fp32")
    network.backbone.extra = UsersLayer()
    assert not traced.suits(network, cpu, "fp32")


@pytest.mark.parametrize("name", ["city.jpg", "camera.png", "grace_hopper.jpg"])
def test_the_detector_finds_what_opencv_finds(shared, name):
    file, image = shared / "data/photos" / faces.FILE, open_image(shared / "data/photos" / name)
    canvas = np.asarray(ImageOps.expand(image.convert("RGB"), 16))[..., ::-1].copy()
    rows = cv2.FaceDetectorYN.create(str(file), "", canvas.shape[1::-1], 0.6).detect(canvas)[1]
    points, scores = YuNet(file).detect(image, 16, 0.6)
    expected = np.hstack([rows[:, :2], rows[:, :2] + rows[:, 2:4], rows[:, 4:14]]) - 16
    assert points.reshape(-1, 14) == pytest.approx(expected, abs=0.01)
    assert scores == pytest.approx(rows[:, 14], abs=1e-4)
