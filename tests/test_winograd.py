import copy
import dataclasses

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F

from hla_vit.config import preset
from hla_vit.model.network import HlaVit
from hla_vit.speed import adapt, winograd
from hla_vit.speed.compiling import compile_blocks


@pytest.fixture(autouse=True, scope="module")
def on_any_cpu():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(winograd, "_AVX2_ONLY", True)
        yield


def error(ours, exact):
    return (ours - exact).norm() / exact.norm()


def assert_matches_conv2d(convolve, features, kernel):
    inputs = features.requires_grad_(), kernel.requires_grad_()
    ours, exact = convolve(features, kernel), F.conv2d(features.double(), kernel.double(), padding=1)
    upstream = torch.randn_like(ours)
    assert error(ours, exact) < 2e-5
    for pair in zip(
        *(torch.autograd.grad(output, inputs, upstream) for output in (ours, exact)), strict=True
    ):
        assert error(*pair) < 2e-5


def direct_convolutions(layer, features):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        layer(features)
    return sum(event.name == "aten::convolution" for event in profile.events())


def sped_up(**settings):
    layer = nn.Conv2d(64, 64, **{"kernel_size": 3, "padding": 1, "bias": False} | settings)
    winograd.speed_up(layer)
    return layer


@given(st.integers(1, 3), st.integers(4, 9), st.integers(4, 9), st.integers(4, 33), st.booleans())
def test_values_and_gradients_match_conv2d(images, inputs, outputs, size, channels_last):
    torch.manual_seed(0)
    layout = torch.channels_last if channels_last else torch.contiguous_format
    features, kernel = torch.randn(images, inputs, size, size), torch.randn(outputs, inputs, 3, 3)
    assert_matches_conv2d(winograd.convolve, *(part.to(memory_format=layout) for part in (features, kernel)))


def test_a_batch_in_uneven_parts_trains_after_a_prediction():
    torch.manual_seed(0)
    layer, features = sped_up(), torch.randn(131, 64, 16, 16)
    winograd._transforms.cache_clear()
    with torch.inference_mode():
        assert direct_convolutions(layer, features) == 0
    assert_matches_conv2d(lambda features, _: layer(features), features, layer.weight)


@pytest.mark.parametrize(
    "settings",
    [
        {"stride": 2},
        {"dilation": 2},
        {"groups": 2},
        {"bias": True},
        {"padding": 0},
        {"padding_mode": "reflect"},
        {"kernel_size": 5},
    ],
)
def test_other_convolutions_are_left_alone(settings):
    assert direct_convolutions(sped_up(**settings), torch.randn(16, 64, 8, 8)) == 1


def test_oblong_maps_and_export_take_torchs_own():
    layer, features = sped_up(), torch.randn(16, 64, 8, 8)
    assert direct_convolutions(layer, features) == 0
    assert direct_convolutions(layer, torch.randn(16, 64, 8, 9)) == 1
    assert direct_convolutions(torch.export.export(layer, (features,)).module(), features) == 1


@pytest.mark.parametrize(("name", "images", "size"), [("small", 64, 64), ("paper", 64, 32)])
def test_a_whole_network_matches_its_fp64_self(name, images, size):
    torch.manual_seed(0)
    network = HlaVit(dataclasses.replace(preset(name).model, image_size=size, depth=1), 7)
    for parameter in network.parameters():
        parameter.data += 0.01 * torch.randn_like(parameter)  # timm starts each residual branch at zero.
    batch = torch.rand(images, 3, size, size)
    with torch.no_grad():
        plain, exact = network.predict(batch), copy.deepcopy(network).double().predict(batch.double())
        ours = adapt(network, torch.device("cpu"), "fp32").predict(batch)
    assert any(isinstance(layer, winograd.WinogradConv2d) for layer in network.modules())
    assert error(ours, exact) < 1e-4 and not torch.equal(ours, plain)


@pytest.mark.parametrize(("precision", "compiled"), [("fp32", False), ("bf16", True)])
def test_compiling_leaves_winograds_blocks_eager(precision, compiled):
    network = HlaVit(dataclasses.replace(preset("paper").model, depth=1), 7)
    blocks = compile_blocks(adapt(network, torch.device("cpu"), precision))
    assert (network.backbone.units[-1] in blocks["backbone"]) == compiled and blocks["stream global"]
