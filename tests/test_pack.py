import csv
import shutil
import signal
import sys
from collections import defaultdict
from functools import partial

import numpy as np
import pytest
import webdataset
from hypothesis import given, settings
from hypothesis import strategies as st

from hla_vit.data.index import Pack
from hla_vit.errors import UserError
from hla_vit.packing.pack import pack
from hla_vit.packing.readers.base import PackOptions
from tests.helpers import cli, contents, flip_byte, index_of, picture, refusal, save, start, wait_for


def class_folders(root, counts, size=(24, 24)):
    for offset, (folder, count) in enumerate(counts.items()):
        for index in range(count):
            save(picture(offset * 10_000 + index, size), root / folder / f"{index}.png")
    return root


def assert_stock_reader_agrees(packed):
    for name in ("train", "val", "test"):
        split = packed.split(name)
        rows = {key: row for row, key in enumerate(split.columns("key")["key"].to_pylist())}
        pixels = split.read(np.arange(len(split)))
        tars = [path for path in packed.shard_paths if f"/{name}-" in path]
        for sample in webdataset.WebDataset(tars, shardshuffle=False).decode("pil"):
            row = rows.pop(sample["__key__"])
            assert (np.asarray(sample.get("ppm") or sample["pgm"]) == pixels[row]).all()
            assert (
                sample["cls"] == split.labels[row]
                and sample["json"]["label"] == packed.classes[sample["cls"]]
            )
        assert not rows


def test_the_stock_reader_gets_the_same_images_and_labels(data):
    assert_stock_reader_agrees(Pack(data))


def test_pixels_are_stored_losslessly_at_no_more_than_the_input_size(tmp_path):
    small = pack(str(class_folders(tmp_path / "small", {"a": 5, "b": 5})), tmp_path / "1", PackOptions())
    train = small.split("train")
    first = train.columns("source")["source"][0].as_py()
    assert np.array_equal(train.read(np.array([0]))[0], picture(int(first[2])))
    save(picture(99, (300, 200)), tmp_path / "small/b/large.png")
    assert pack(str(tmp_path / "small"), tmp_path / "2", PackOptions()).pixels.shape == (112, 112, 3)


def test_any_number_of_workers_writes_the_same_bytes(tmp_path):
    source = class_folders(tmp_path / "source", {"a": 1500, "b": 700}, (16, 16))
    for workers in (1, 3):
        cli("pack", source, tmp_path / str(workers), "--workers", workers)
    assert contents(tmp_path / "1") == contents(tmp_path / "3") and (tmp_path / "1/train-00001.tar").exists()


def test_missing_splits_are_carved_by_class_and_said(tmp_path):
    source = class_folders(tmp_path / "source", {"Pain": 100, "bored": 30})
    said = cli("pack", source, tmp_path / "pack")
    counts = Pack(tmp_path / "pack").manifest["counts"]
    assert all(
        4 <= counts[split]["pain"] <= 16 and 1 <= counts[split]["bored"] <= 7 for split in ("val", "test")
    )
    assert "no val or test split" in said
    cli("pack", source, tmp_path / "other", "--seed", 1)
    assert Pack(tmp_path / "other").fingerprint != Pack(tmp_path / "pack").fingerprint


@settings(max_examples=12)
@given(st.lists(st.tuples(st.sampled_from("ab"), st.integers(0, 25)), max_size=50), st.integers(0, 99))
def test_copies_of_a_picture_stay_on_one_side(tmp_path_factory, extras, seed):
    source = class_folders(tmp_path_factory.mktemp("source"), {"a": 20, "b": 20})
    for index, (label, original) in enumerate(extras):
        save(picture(original), source / label / f"copy{index}.bmp")
    rows = index_of(pack(str(source), tmp_path_factory.mktemp("pack"), PackOptions(seed=seed)).folder)
    sides = defaultdict(set)
    for row in rows:
        sides[row["picture"]].add(row["split"])
    assert len(rows) == 40 + len(extras) and all(len(splits) == 1 for splits in sides.values())


def test_copies_in_given_splits_are_counted(tmp_path):
    source = class_folders(tmp_path / "source", {"train/a": 4, "train/b": 4, "valid/a": 2})
    shutil.copy(source / "train/a/0.png", source / "valid/a/again.png")
    said = cli("pack", source, tmp_path / "pack")
    assert "1 of 3 val images are copies" in said and "no test split" in said


def test_bad_images_are_listed_and_stop_the_pack_above_one_percent(tmp_path):
    source = class_folders(tmp_path / "source", {"a": 60, "b": 60})
    (source / "a/=SUM(1).jpg").write_bytes(b"<html>")
    assert "1 images were skipped" in cli("pack", source, tmp_path / "one")
    (source / "b/empty.jpg").touch()
    assert "--max-skipped" in refusal("pack", source, tmp_path / "two") and not (tmp_path / "two").exists()
    cli("pack", source, tmp_path / "two", "--max-skipped", 5)
    with (tmp_path / "two/skipped.csv").open() as file:
        assert [row["reason"][:14] for row in csv.DictReader(file)] == ["not a readable", "empty file"]


@pytest.mark.parametrize("empty", ["train/fear", "train/pain", "test/anger"])
def test_an_empty_class_is_refused(tmp_path, empty):
    source = class_folders(tmp_path / "source", {"train/happy": 5, "train/sad": 5, "test/sad": 2})
    (source / empty).mkdir()
    if empty.startswith("test"):
        save(picture(1), source / empty / "only-here.png")
    message = refusal("pack", source, tmp_path / "pack")
    assert "empty" in message and empty.split("/")[1] in message


def test_what_is_already_there_is_never_harmed(faces, data, tmp_path):
    out = shutil.copytree(data, tmp_path / "pack")
    assert "--overwrite" in refusal("pack", faces, out)
    assert "does not exist" in refusal("pack", tmp_path / "nowhere", out, "--overwrite")
    assert contents(out) == contents(data)
    (out / "notes.txt").write_text("mine")
    assert "notes.txt" in refusal("pack", faces, out, "--overwrite")


@pytest.mark.parametrize("sent", [signal.SIGKILL, signal.SIGINT])
def test_an_interrupted_pack_leaves_the_old_one_and_can_be_repeated(faces, data, tmp_path, sent):
    out, source = (
        shutil.copytree(data, tmp_path / "pack"),
        class_folders(tmp_path / "source", {"a": 3, "b": 3}, (400, 400)),
    )
    for index in range(2500):
        (source / f"a/link{index}.png").symlink_to(source / "a/0.png")
    # A shell's background job, such as CI may be, inherits an ignored SIGINT.
    hearing = partial(signal.signal, signal.SIGINT, signal.default_int_handler)
    command = [sys.executable, "-m", "hla_vit", "pack", source, out, "--overwrite", "--workers=2"]
    process = start(*command, preexec_fn=hearing)
    wait_for(lambda: any(tmp_path.glob(".pack.packing/pack/*.tar")))
    process.send_signal(sent)
    assert "Traceback" not in process.communicate(timeout=60)[0] and process.returncode
    assert contents(out) == contents(data)
    cli("pack", faces, out, "--overwrite", "--size", 32)
    assert Pack(out).pixels.size == 32 and not (tmp_path / ".pack.packing").exists()


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda out: (out / "manifest.json").unlink(), "half-written"),
        (lambda out: (out / "manifest.json").write_text("{"), "damaged"),
        (lambda out: (out / "val-00000.tar").unlink(), "val-00000.tar is missing"),
        (lambda out: (out / "test-00000.tar").write_bytes(b""), "test-00000.tar has 0 bytes"),
        (lambda out: flip_byte(out / "train-00000.tar", 100), "train-00000.tar is altered"),
        (lambda out: flip_byte(out / "index.parquet", 100), "index.parquet"),
    ],
)
def test_verify_names_the_damage(data, tmp_path, damage, message):
    out = shutil.copytree(data, tmp_path / "pack")
    assert "intact" in cli("verify", out)
    damage(out)
    assert message in refusal("verify", out)


@settings(max_examples=15)
@given(st.integers(0, 83), st.integers(0, 48 * 48 * 3 - 1))
def test_no_altered_pixel_is_ever_returned(data, tmp_path_factory, row, within):
    out = shutil.copytree(data, tmp_path_factory.mktemp("copy") / "pack")
    train = Pack(out).split("train")
    flip_byte(out / "train-00000.tar", train.columns("offset")["offset"][row].as_py() + within)
    with pytest.raises(UserError, match=r"train-00000\.tar"):
        train.read(np.array([row]))
