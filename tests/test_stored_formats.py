"""What an earlier release wrote must still open whole. Never regenerate the files under stored/."""

import shutil

import pyarrow.parquet as pq
import pytest

import hla_vit
from hla_vit.config import parse, recipe
from hla_vit.data.index import Pack
from tests.helpers import ROOT, cli, losses, metrics, refusal

RELEASES = sorted((ROOT / "tests/stored").iterdir())


@pytest.mark.parametrize("stored", RELEASES, ids=lambda path: path.name)
def test_a_stored_pack_and_model_give_their_stored_predictions(stored):
    (pack := Pack(stored / "pack")).verify()
    model = hla_vit.load(stored / "model", device="cpu", precision="fp32")
    results = model.predict(pack.split("val").read(list(range(pack.count("val")))), cropped=True)
    expected = pq.read_table(stored / "predictions-val.parquet")["probabilities"].to_pylist()
    assert [each.probabilities for each in results] == [pytest.approx(row, abs=1e-4) for row in expected]


@pytest.mark.parametrize("stored", RELEASES, ids=lambda path: path.name)
def test_a_stored_checkpoint_resumes_to_its_stored_losses(stored, tmp_path):
    run = shutil.copytree(stored / "unfinished-run", tmp_path / "run")
    command = ["train", "--config", run / "config.yaml", "--data", stored / "pack", "--out", run]
    assert "layer_decay was 1.0, now 0.5" in refusal(*command, "--train.layer_decay=0.5")
    assert "step 3" in cli(*command)
    assert metrics(run)[0]["step"] == 4 and losses(run) == pytest.approx(losses(stored)[3:], abs=1e-3)


@pytest.mark.parametrize("stored", RELEASES, ids=lambda path: path.name)
def test_a_stored_config_keeps_its_optimizer_though_its_preset_has_another_now(stored, tmp_path):
    original = stored / "unfinished-run/config.yaml"
    (file := tmp_path / "config.yaml").write_text(original.read_text().replace("t: demo", "t: small"))
    assert parse(["--preset=small"]).train.optimizer != "adamw"
    config = parse(["--config", str(file), "--model.flip_average=false"])
    assert config.preset == "small" and recipe(config) == recipe(parse(["--config", str(original)]))
