"""A score knows which images the model was trained on."""

import json
import shutil

import numpy as np
import pyarrow.parquet as pq
import pytest
from PIL import Image

from hla_vit.data.index import Pack
from hla_vit.files import read_json, sha256_of
from hla_vit.model.saved import load_model
from hla_vit.model.trained_on import TrainedOn, read_trained_on, write_trained_on
from hla_vit.training.plan import Plan, first_network
from tests.helpers import ROOT, cli, config_of, result, train

STORED = ROOT / "tests/stored/format-1"


def scores_of(model, out, *options):
    return json.loads(cli("eval", model, "--json", "--precision=fp32", "--out", out, *options))


@pytest.fixture(scope="module")
def leaky(faces, tmp_path_factory):
    """The same faces, with 14 training images moved to test under other names."""
    source = shutil.copytree(faces, tmp_path_factory.mktemp("leaky") / "source")
    for folder in (source / "train").iterdir():
        for path in sorted(folder.iterdir())[:2]:
            path.rename(source / "test" / folder.name / f"moved-{path.name}")
    cli("pack", source, source.with_name("pack"))
    return source.with_name("pack")


def test_another_pack_leads_with_the_score_without_trained_images(finished_run, leaky, tmp_path):
    model = shutil.copytree(finished_run / "model", tmp_path / "model")
    scores = scores_of(model, tmp_path / "out", "--data", leaky, "--robustness")
    assert scores["training_overlap"] == {"images": 14, "of": 49, "left_out": True, "complete": True}
    assert scores["confusion"] == result(finished_run)["test"]["confusion"]
    assert scores["count"] == scores["robustness"]["eyes covered"]["count"] == 35
    assert scores["with_training_copies"]["count"] == 49
    rows = pq.read_table(tmp_path / "out/predictions-test.parquet").to_pylist()
    assert len(rows) == 49 and all(row["trained_on"] == ("moved-" in row["source"]) for row in rows)
    said = cli("eval", model, "--data", leaky, "--out", tmp_path / "out")
    for text in (said, (tmp_path / "out/report.html").read_text()):
        assert "trained on 14 of these 49" in text
        assert text.index("without trained images, 35") < text.index("with the trained images, 49")


def test_a_repack_at_another_size_is_recognised(finished_run, leaky, tmp_path):
    cli("pack", leaky.with_name("source"), tmp_path / "pack", "--size", 16)
    scores = scores_of(finished_run, tmp_path / "out", "--data", tmp_path / "pack")
    assert scores["training_overlap"] == {"images": 14, "of": 49, "left_out": True, "complete": True}
    assert any("but these have 16" in note for note in scores["notes"])


def test_the_runs_own_test_split_keeps_its_copies_and_counts_them(faces, tmp_path):
    source = shutil.copytree(faces, tmp_path / "source")
    shutil.copy(min((source / "train/fear").iterdir()), source / "test/fear/copy.ppm")
    cli("pack", source, tmp_path / "pack")
    train(tmp_path / "pack", tmp_path / "run", train__max_steps=1, train__include_val=True)
    test, val = (scores_of(tmp_path / "run", tmp_path / "out", "--split", name) for name in ("test", "val"))
    assert (test["count"], test["without_training_copies"]["count"]) == (36, 35)
    assert test["accuracy"] == result(tmp_path / "run")["test"]["accuracy"]
    assert val["without_training_copies"]["count"] == 0 and "not a held-out score" in val["notes"][0]


def test_a_subset_of_train_counts_only_the_images_in_its_batches(data, tmp_path):
    config, pack = config_of(data, tmp_path, train__subset=0.25, seed=3), Pack(data)
    plan = Plan(config, pack)
    trained = plan.model(first_network(config, pack.classes)[0]).trained_on.overlap(pack.split("train"))
    used = np.unique([plan.order.rows(step) for step in range(plan.total_steps)])
    assert len(used) == 21 and np.flatnonzero(trained).tolist() == used.tolist()


def test_a_fine_tune_remembers_its_origin_after_that_is_gone(finished_run, leaky, tmp_path):
    origin, run = shutil.copytree(finished_run / "model", tmp_path / "origin"), tmp_path / "run"
    config, pack = config_of(leaky, run, model__init=str(origin)), Pack(leaky)
    train(leaky, run, model__init=str(origin), train__max_steps=1)
    tuned, weights_sha256 = load_model(run), sha256_of(origin / "model.safetensors")
    shutil.rmtree(origin)
    for model in (tuned, Plan(config, pack).model(tuned.network)):
        assert model.trained_on.overlap(pack.split("test")).sum() == 14
        assert model.origin == {"name": "origin", "revision": None, "sha256": weights_sha256}
    assert result(run)["test"]["without_training_copies"]["count"] == 35
    assert str(tmp_path) not in json.dumps(read_json(run / "model/config.json"))


def test_a_model_of_format_1_says_what_cannot_be_known(data, tmp_path):
    def stored(split):
        return scores_of(STORED / "model", tmp_path / "out", "--data", STORED / "pack", "--split", split)

    assert stored("val")["without_training_copies"]["count"] == 7
    assert stored("train")["without_training_copies"]["count"] == 0
    other = scores_of(STORED / "model", tmp_path / "out", "--data", data)
    assert other["without_training_copies"] is None and not other["training_overlap"]["complete"]
    assert "cannot be known" in other["notes"][0] and "f40ad7c41e879dcb" in other["notes"][0]


def test_a_colour_model_on_a_grey_pack_says_so(finished_run, faces, tmp_path):
    for path in shutil.copytree(faces, tmp_path / "grey").rglob("*.ppm"):
        Image.open(path).convert("L").save(path)
    cli("pack", tmp_path / "grey", tmp_path / "pack")
    said = cli("eval", finished_run, "--data", tmp_path / "pack", "--out", tmp_path / "out")
    assert "trained in colour, but these images are grey" in said
    with pytest.warns(UserWarning, match="trained in colour"):
        cli("predict", finished_run, tmp_path / "grey/val/fear", "--cropped")


def test_the_hashes_of_affectnets_size_take_a_megabyte(tmp_path):
    hashes = np.unique(np.random.RandomState(0).randint(0, 2**40, 283_901, np.int64))
    write_trained_on(path := tmp_path / "hashes.parquet", TrainedOn((), hashes), {})
    assert path.stat().st_size < 1e6 and np.array_equal(read_trained_on(path)[0].hashes, hashes)


def test_a_pack_that_is_all_test_is_scored_without_the_trained_images(finished_run, faces, tmp_path):
    for split in ("train", "test"):
        for file in (faces / split).glob("*/drawn00000.ppm"):
            (home := tmp_path / "source/test" / file.parent.name).mkdir(parents=True, exist_ok=True)
            shutil.copy(file, home / f"{len(split)}.ppm")
    cli("pack", tmp_path / "source", tmp_path / "pack")
    scores = json.loads(
        cli("eval", finished_run, "--data", tmp_path / "pack", "--json", "--out", tmp_path / "out")
    )
    assert (scores["training_overlap"]["images"], scores["count"]) == (7, 7)
    assert any("compressed again" in note for note in scores["notes"])
