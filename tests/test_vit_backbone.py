"""A plain ViT from timm in place of the convolutional backbone."""

import pytest
import timm
import torch
from safetensors.torch import save_file

from hla_vit.config import ModelConfig
from hla_vit.errors import UserError
from hla_vit.model.network import HlaVit, build_pretrained
from hla_vit.speed import adapt
from tests.helpers import cli, flags, losses, picture, result, run_ranks, train

DINO, DINO_WITH_REGISTERS = "vit_small_patch14_dinov2", "vit_small_patch14_reg4_dinov2"
TINY = {"model__backbone": "test_vit", "train__layer_decay": 0.7, "train__max_steps": 5}


def weights_file(name, folder):
    torch.manual_seed(0)
    tensors = timm.create_model(name).state_dict()
    # timm starts each branch's scale near zero, which would hide the blocks.
    tensors |= {key: torch.rand_like(value) for key, value in tensors.items() if key.endswith("gamma")}
    save_file(tensors, path := folder / f"{name}.safetensors")
    return str(path)


@pytest.mark.parametrize(
    "name, size", [(DINO, 112), (DINO_WITH_REGISTERS, 98), ("vit_tiny_patch16_224", 112)]
)
def test_the_map_is_timms_own_patch_tokens_at_another_size(name, size, tmp_path):
    path = weights_file(name, tmp_path)
    reference = timm.create_model(name, pretrained=True, pretrained_cfg_overlay={"file": path}, img_size=size)
    network = build_pretrained(ModelConfig(backbone=name, weights=path, vit=False, image_size=size), 7)
    backbone = network.backbone
    images = torch.randn(2, 3, size, size)
    with torch.no_grad():
        expected = reference.forward_features(images)[:, reference.num_prefix_tokens :]
        torch.testing.assert_close(backbone(images).flatten(2).mT, expected)
        adapt(network, torch.device("cpu"), "bf16")  # Its attention becomes two plain products.
        with torch.autocast("cpu", torch.bfloat16):
            assert (backbone(images).flatten(2).mT - expected).norm() < 0.03 * expected.norm()


def test_what_does_not_fit_is_refused(tmp_path):
    with pytest.raises(UserError, match=r"does not fit.*reg_token.*pos_embed"):
        build_pretrained(ModelConfig(backbone=DINO, weights=weights_file(DINO_WITH_REGISTERS, tmp_path)), 7)


@pytest.mark.parametrize("name, size, advice", [(DINO, 64, 70), ("resnet18", 56, 64), ("ir-tiny", 50, 56)])
def test_a_size_that_the_stride_does_not_divide_is_refused(name, size, advice):
    with pytest.raises(UserError, match=f"model.image_size is {size}.*such as {advice}"):
        HlaVit(ModelConfig(backbone=name, image_size=size), 7)


def test_weights_that_expect_another_normalisation_need_their_full_name():
    def check(backbone):
        network = HlaVit(ModelConfig(backbone=backbone, vit=False), 7)
        network.backbone.check_normalisation("timm/vit_small_patch16_224.dino")
        return network.backbone.mean

    with pytest.raises(UserError, match=r"--model.backbone vit_small_patch16_224\.dino"):
        check("vit_small_patch16_224")
    assert check("vit_small_patch16_224.dino") == (0.485, 0.456, 0.406)


def test_it_trains_alike_compiled_and_under_zero_and_can_be_used(data, tmp_path):
    train(data, run := tmp_path / "plain", **TINY)
    train(data, tmp_path / "compiled", train__compile=True, **TINY)
    run_ranks(2, flags(data, tmp_path / "zero", train__zero_stage=2, **TINY))
    for other in ("compiled", "zero"):
        assert losses(tmp_path / other) == pytest.approx(losses(run), abs=1e-4)
    assert result(tmp_path / "compiled")["compiled_parts"] == ["backbone", "stream global"]
    assert result(tmp_path / "zero")["batch_norm"] == "none"
    picture(0).save(face := tmp_path / "face.png")
    cli("explain", run, face, "--cropped", "--out", tmp_path / "maps.png")
    cli("export", run, tmp_path / "model.onnx")  # It checks its own outputs.
    assert (tmp_path / "maps.png").exists() and (tmp_path / "model.onnx").exists()
