import json
import os
import re
import signal
import socket
import sys
import types
import zlib

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from hla_vit import hub
from hla_vit.config import ModelConfig
from hla_vit.errors import UserError
from hla_vit.files import read_json, sha256_of
from hla_vit.model.network import build_pretrained
from hla_vit.model.pretrained import read_weights
from tests.helpers import finish, flags, start, train

INPUT = torch.tensor(np.random.RandomState(0).uniform(-1, 1, (1, 3, 112, 112)), dtype=torch.float32)


def filled(shared, layout):
    tensors = {}
    for key, shape in json.loads((shared / f"data/ir50/{layout}.keys.json").read_text()).items():
        if np.prod(shape) > 10**6:  # Discarded anyway, and slow to draw.
            shape = [1]
        u = np.random.RandomState(zlib.crc32(key.encode())).uniform(-1, 1, shape)
        by_kind = {"running_var": 1 + u / 2, "weight": 0.75 + u / 4, "num_batches_tracked": 0 * u}
        value = (
            u * np.sqrt(3 / np.prod(shape[1:])) if len(shape) > 1 else by_kind.get(key.split(".")[-1], u / 10)
        )
        tensors[key] = torch.tensor(value, dtype=torch.int64 if "num_batches" in key else torch.float32)
    return tensors


def load(path, **settings):
    return build_pretrained(ModelConfig(weights=str(path), vit=False, **settings), 7).eval()


def prefixed(prefix):
    return lambda tensors: {prefix + key: value for key, value in tensors.items()}


def split_body(tensors):
    def rename(match):
        unit = int(match[1])
        stage = sum(unit >= start for start in (0, 3, 7, 21))
        return f"body{stage}.{unit - (0, 3, 7, 21)[stage - 1]}"

    return {re.sub(r"^body\.(\d+)", rename, key): value for key, value in tensors.items()}


@pytest.mark.parametrize(
    ("layout", "file", "wrap", "bgr"),
    [
        ("insightface", "backbone.pth", dict, False),
        ("insightface", "parallel.pth", prefixed("module."), False),
        ("adaface", "model.safetensors", prefixed("model.net."), False),
        (
            "adaface",
            "a.ckpt",
            lambda t: {"state_dict": prefixed("model.")(t) | {"head.kernel": torch.ones(2)}},
            True,
        ),
        ("evolve", "ir50.pth", dict, False),
        ("evolve", "poster_v2.pth", split_body, False),
    ],
)
def test_published_layouts_reproduce_upstream_outputs(shared, tmp_path, layout, file, wrap, bgr):
    (save_file if file.endswith("safetensors") else torch.save)(wrap(filled(shared, layout)), tmp_path / file)
    network = load(tmp_path / file)
    with torch.no_grad():
        output = network.feature_map(((INPUT.flip(1) if bgr else INPUT) + 1) / 2)
    assert network.layout == layout
    assert np.abs(output.numpy() - np.load(shared / f"data/ir50/{layout}.stage3.npy")).max() < 1e-3


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("layer2.1.conv1.weight", None, "1 tensors missing"),
        ("layer3.14.conv1.weight", torch.ones(3), "unexpected"),
        ("layer1.0.se.weight", torch.ones(3), "unexpected"),
        ("prelu.weight", torch.ones(3), "another shape"),
        ("prelu.weight", torch.full((64,), torch.nan), "not finite"),
    ],
)
def test_every_tensor_or_an_error(shared, tmp_path, key, value, message):
    tensors = filled(shared, "insightface") | {key: value}
    torch.save({name: tensor for name, tensor in tensors.items() if tensor is not None}, tmp_path / "w.pth")
    with pytest.raises(UserError, match=message):
        load(tmp_path / "w.pth")


def test_denormal_weights_are_flushed(shared, tmp_path):
    torch.save(
        filled(shared, "evolve") | {"input_layer.2.weight": torch.full((64,), 1e-40)}, tmp_path / "w.pth"
    )
    assert not load(tmp_path / "w.pth").backbone.stem[2].weight.any()


def test_a_weights_file_cannot_run_code(tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"conv1.weight": Payload()}, tmp_path / "w.pth")
    with pytest.raises(UserError, match="could run code"):
        load(tmp_path / "w.pth")
    assert not (tmp_path / "ran").exists()


def test_missing_weights_never_mean_training_from_scratch():
    with pytest.raises(UserError, match="is not a file"):
        load("weights/backbone.pth")


def test_timm_backbone_equals_timms_own_stage_and_refuses_another_network(tmp_path):
    import timm

    reference = timm.create_model("resnet18").eval()
    save_file(reference.state_dict(), tmp_path / "18.safetensors")
    network = load(tmp_path / "18.safetensors", backbone="resnet18")
    assert torch.equal(
        network.backbone(INPUT), reference.forward_intermediates(INPUT, intermediates_only=True)[3]
    )
    save_file(timm.create_model("resnet34").state_dict(), tmp_path / "34.safetensors")
    with pytest.raises(UserError, match="unexpected"):
        load(tmp_path / "34.safetensors", backbone="resnet18")


def test_a_lightning_checkpoint_opens_without_lightning(tmp_path, monkeypatch):
    name = "pytorch_lightning.callbacks.model_checkpoint"
    callback = type("ModelCheckpoint", (), {"__module__": name})
    with monkeypatch.context() as patch:
        for module in ("pytorch_lightning", "pytorch_lightning.callbacks", name):
            patch.setitem(sys.modules, module, types.SimpleNamespace(ModelCheckpoint=callback))
        content = {"state_dict": {"a": torch.ones(2)}, "callbacks": {callback: {"monitor": "val_acc"}}}
        torch.save(content, tmp_path / "adaface.ckpt")
    assert read_weights(str(tmp_path / "adaface.ckpt"))["a"].tolist() == [1, 1]


def test_hub_weights_are_recorded_also_beside_a_folder_of_their_owners_name(data, tmp_path, monkeypatch):
    import timm

    repository = tmp_path / "hub/models--lab--net"
    (file := repository / "snapshots/abc123/model.safetensors").parent.mkdir(parents=True)
    save_file(timm.create_model("test_resnet").state_dict(), file)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text("abc123")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.chdir(tmp_path)
    for owner in ("timm", "lab"):
        os.mkdir(owner)
    assert hub.is_hub_id("timm/resnet18.a1_in1k") and not hub.is_hub_id("lab/typo")
    train(data, "run", model__backbone="test_resnet", model__weights="lab/net", train__max_steps=1)
    origin = {"name": "lab/net", "revision": "abc123", "sha256": sha256_of(file)}
    assert read_json(tmp_path / "run/model/config.json")["origin"] == origin
    assert "lab/net at revision abc123" in (tmp_path / "run/model/README.md").read_text()


def test_ctrl_c_ends_a_download_of_weights(data, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as silent_hub:
        silent_hub.settimeout(120)
        environment = {
            "HF_ENDPOINT": f"http://127.0.0.1:{silent_hub.getsockname()[1]}",
            "HF_HOME": str(tmp_path / "hub"),
            "HF_HUB_OFFLINE": "0",
            "no_proxy": "127.0.0.1",
        }
        process = start(
            *(sys.executable, "-m", "hla_vit", "train"),
            *flags(data, tmp_path / "run", model__weights="lab/net"),
            env=environment,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )
        with silent_hub.accept()[0]:
            process.send_signal(signal.SIGINT)
            said = finish(process, 128 + signal.SIGINT)
    assert "Interrupted." in said and "Traceback" not in said
