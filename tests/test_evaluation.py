import json

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binomtest

from hla_vit.data.index import Pack
from hla_vit.errors import UserError
from hla_vit.evaluation.metrics import classification_scores, wilson_interval
from hla_vit.evaluation.robustness import distortions
from hla_vit.evaluation.subset import listed_rows
from tests.helpers import cli, refusal


@given(st.integers(1, 5000), st.floats(0, 1))
def test_the_interval_is_wilsons(count, share):
    hits = round(share * count)
    expected = binomtest(hits, count).proportion_ci(method="wilson")
    assert wilson_interval(hits / count, count) == pytest.approx(list(expected), abs=1e-4)


def test_scores_of_a_case_worked_by_hand():
    probabilities = np.array([[0.85, 0.1, 0.05]] * 3 + [[0.2, 0.75, 0.05]] * 2)
    scores = classification_scores(np.log(probabilities), np.array([0, 0, 1, 1, 1]), ["a", "b", "c"])
    assert scores["confusion"] == [[2, 0, 0], [1, 2, 0], [0, 0, 0]] and scores["accuracy"] == 0.8
    assert scores["mean_class_accuracy"] == pytest.approx(5 / 6) and scores["per_class"]["a"]["f1"] == 0.8
    assert scores["calibration"]["expected_error"] == pytest.approx(0.6 * (0.85 - 2 / 3) + 0.4 * 0.25)


def pack_with_test_names(folder, names):
    files = [f"test/a/{name}" for name in names] + [
        f"{split}/{label}/{n}.pgm" for split in ("train", "val") for label in "ab" for n in "xy"
    ]
    for index, file in enumerate(files):
        (folder / "source" / file).parent.mkdir(parents=True, exist_ok=True)
        (folder / "source" / file).write_bytes(b"P5 2 2 255\n" + index.to_bytes(4))
    cli("pack", folder / "source", folder / "pack")
    return Pack(folder / "pack").split("test")


def test_the_fields_real_lists_match_by_stem(shared, tmp_path):
    lists = shared / "data/challenge-lists"
    hashes = {
        part.removesuffix(".jpg")
        for file in lists.glob("Aff*/*")
        for part in file.read_text().replace("/", " ").split()
        if len(part) > 30
    }
    names = [f"test_{n:04d}_aligned.jpg" for n in range(1, 3069)] + [
        f"fer{n:07d}.png" for n in range(32_220, 35_802)
    ]
    split = pack_with_test_names(tmp_path, [*names, "8.jpg", *(f"{name}.JPG" for name in hashes)])
    for file, count in {
        "RAF_DB_dir/rafdb_occlusion_list.txt": 734,
        "RAF_DB_dir/val_raf_db_list.txt": 1247,
        "FERplus_dir/jianfei_occlusion_list.txt": 605,
        "FERplus_dir/pose_45_ferplus_list.txt": 633,
        "AffectNet_dir/occlusion_affectnet_list.txt": 683,
        "AffectNet_dir/pose_45_affectnet_list.txt": 983,
    }.items():
        rows, report = listed_rows(lists / file, split)
        assert (len(rows), report["matched"]) == (count, report["entries"]), file


def test_an_entry_names_one_image_or_none(tmp_path):
    for index, file in enumerate(
        f"{split}/{label}/{name}.pgm"
        for split in ("train", "val", "test")
        for label in ("happy", "sad")
        for name in ("000", f"only {split} {label}")
    ):
        (tmp_path / "source" / file).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "source" / file).write_bytes(b"P5 2 2 255\n" + (9973**2 * index).to_bytes(4))
    cli("pack", tmp_path / "source", tmp_path / "pack")
    split, listing = Pack(tmp_path / "pack").split("test"), tmp_path / "list.txt"

    def named(*entries):
        listing.write_text("\n".join(entries))
        return split.columns("source")["source"].take(listed_rows(listing, split)[0]).to_pylist()

    for entry in ("happy/000.pgm", "Happy\\000.PNG 3", "/data/test/happy/000.pgm", '"./happy/000.pgm",happy'):
        assert named(entry) == ["test/happy/000.pgm"]
    strangers = ("train/sad/000.pgm", "fear/000.pgm", "happy/only test sad.pgm", "only val sad.pgm")
    assert named("3/only test happy.pgm 1 0", *strangers) == ["test/happy/only test happy.pgm"]
    with pytest.raises(UserError, match="fits 2 images") as refused:
        named("000.pgm")
    assert "test/sad/000.pgm" in str(refused.value) and named("test/sad/000.pgm") == ["test/sad/000.pgm"]


def test_a_subset_says_how_many_entries_matched(finished_run, tmp_path):
    (listing := tmp_path / "list.txt").write_text(
        "test\\fear\\drawn00001.ppm\r\n\r\ntest/anger/drawn00002.ppm 3\r\nnobody.png\r\n"
    )
    scores = json.loads(
        cli("eval", finished_run, "--subset", listing, "--robustness", "--json", "--out", tmp_path / "out")
    )
    assert (scores["count"], scores["subset"]["matched"], scores["subset"]["entries"]) == (2, 2, 3)
    assert [test["count"] for test in scores["robustness"].values()] == [2] * 6
    listing.write_text("nobody.png")
    assert "None of the 1 entries" in refusal("eval", finished_run, "--subset", listing)


def test_distortions_depend_on_the_seed_and_the_image_alone(data):
    split, images, rows = Pack(data).split("test"), torch.rand(35, 3, 40, 40), np.arange(35)
    first, again, other = (distortions(split, seed) for seed in (0, 0, 1))
    for name, distort in first.items():
        torch.testing.assert_close(distort(images, rows)[7:9], again[name](images[7:9], rows[7:9]))
    covered = {name: (distort(images, rows) == 0.5).float() for name, distort in first.items()}
    assert (
        covered["one side covered"].mean() == pytest.approx(0.5)
        and covered["eyes covered"][:, :, 22:].sum() < 3
    )
    assert covered["mouth covered"][:, :, :22].sum() < 3 and covered["mouth covered"][:, :, 31].all()
    assert not torch.equal(
        first["random patch covered"](images, rows), other["random patch covered"](images, rows)
    )
