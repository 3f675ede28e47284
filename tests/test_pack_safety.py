"""`pack` destroys nothing of the user's, drops nothing silently and ignores no option."""

import contextlib
import io
import os
import shutil
import tarfile

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hla_vit.data.index import Pack
from hla_vit.errors import UserError
from hla_vit.packing.pack import pack
from hla_vit.packing.readers.base import PackOptions
from tests.helpers import ROOT, cli, encoded, flip_byte, refusal
from tests.sources import Packed, grid, images, noise, refused, write

TWO = ("happy", "sad")
FORMAT_1 = ROOT / "tests/stored/format-1/pack"


@pytest.fixture
def root(tmp_path):
    return images(tmp_path / "source", grid("{}/{}.png", TWO, range(4)))


def users_tar():
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w") as tar:
        for n in range(8):
            for suffix, content in ("png", encoded(noise(n))), ("txt", TWO[n % 2].encode()):
                member = tarfile.TarInfo(f"{n:08d}.{suffix}")
                member.size = len(content)
                tar.addfile(member, io.BytesIO(content))
    return buffer.getvalue()


def users_parquet():
    pq.write_table(pa.table({"key": ["a"], "label": ["b"]}), buffer := io.BytesIO())
    return buffer.getvalue()


USERS_FILES = {
    "out/manifest.json": b'{"format": 1, "shards": [], "classes": ["mine"]}',
    "out/index.parquet": users_parquet(),
    "out/train-00000.tar": users_tar(),
    "out/train-00009.tar": b"not even a tar",
    "out/skipped.csv": b"name,why\nmine,too dark\n",
    "out/contact-sheet.png": encoded(noise(0)),
    "out/val-00003.tar/notes.txt": b"a folder",
    ".out.packing/pack/thesis.txt": b"mine",
    ".out.packing/lock": b"mine",
    ".out.replaced/thesis.txt": b"mine",
    ".out.lock": b"mine",
}


@settings(max_examples=60)
@given(
    st.sets(st.sampled_from(sorted(USERS_FILES)), min_size=1, max_size=4),
    st.sampled_from(["none", "old", "new"]),
    st.booleans(),
)
def test_not_one_byte_of_the_users_changes(tmp_path_factory, data, names, beside, overwrite):
    home = tmp_path_factory.mktemp("home")
    source = images(home / "source", grid("{}/{}/1.png", ("train", "val"), TWO))
    if beside != "none":
        shutil.copytree(FORMAT_1 if beside == "old" else data, home / "out")
    for name in names:
        (home / name).parent.mkdir(parents=True, exist_ok=True)
        (home / name).write_bytes(USERS_FILES[name])
    with contextlib.suppress(UserError):
        pack(str(source), home / "out", PackOptions(overwrite=overwrite))
    assert all((home / name).read_bytes() == USERS_FILES[name] for name in names)


DAMAGE = {
    "none": lambda out: None,
    "no manifest": lambda out: (out / "manifest.json").unlink(),
    "cut manifest": lambda out: os.truncate(out / "manifest.json", 40),
    "edited manifest": lambda out: write(
        out / "manifest.json", [(out / "manifest.json").read_text().replace("pixels", "x")]
    ),
    "no index": lambda out: (out / "index.parquet").unlink(),
    "cut index": lambda out: os.truncate(out / "index.parquet", 40),
    "empty shard": lambda out: os.truncate(out / "val-00000.tar", 0),
    "cut shard": lambda out: os.truncate(out / "val-00000.tar", 700),
    "flipped header": lambda out: flip_byte(out / "train-00000.tar", 3),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_pack_is_replaced_as_advised(root, data, tmp_path, damage):
    for name, original in ("old", FORMAT_1), ("new", data):
        DAMAGE[damage](out := shutil.copytree(original, tmp_path / name))
        assert "--overwrite" in refusal("pack", root, out)
        assert len(Packed(root, "--overwrite", out=out).rows) == 8
    assert sorted(os.listdir(tmp_path)) == ["new", "old", "source"]


def test_the_output_is_apart_from_every_input(root, data, tmp_path):
    out = shutil.copytree(data, tmp_path / "home/pack")
    table = write(
        tmp_path / "lists/labels.csv", [f"{root}/{name}/{n}.png,{name}" for name in TWO for n in range(4)]
    )
    sheet = write(tmp_path / "other/labels.csv", [table.read_text(), f"{out}/contact-sheet.png,sad"])
    linked = shutil.copytree(root, tmp_path / "linked")
    (linked / "sad/sheet.png").symlink_to(out / "contact-sheet.png")
    (tmp_path / "alias").symlink_to(root)
    for source, output, *options in [
        (out, out),
        (f"file://{out}", out),
        (out / "train-00000.tar", out),
        (root, root / "pack"),
        (root, tmp_path / "alias/pack"),
        (root, tmp_path),
        (table, root / "pack", "--images", root),
        (root, out, "--detector", out / "index.parquet"),
        (sheet, out),
        (linked, out),
    ]:
        assert "apart" in refusal("pack", source, output, "--overwrite", *options)
    assert Pack(out).fingerprint == Pack(data).fingerprint and not (root / "pack").exists()
    assert len(Packed(table, out=table.with_name("pack")).rows) == 8


def test_a_pack_that_a_kill_left_renamed_comes_back(root, data, tmp_path):
    shutil.copytree(data, tmp_path / ".out.packing/replaced")
    (tmp_path / ".out.packing/hla-vit-is-packing-here").touch()
    assert "--overwrite" in refusal("pack", root, tmp_path / "out")
    assert Pack(tmp_path / "out").fingerprint == Pack(data).fingerprint


def test_an_output_whose_name_is_not_utf8(root, tmp_path):
    cli("pack", root, out := tmp_path / os.fsdecode(b"caf\xe9"))
    assert "intact" in cli("verify", out)


ROWS = {
    "clean": "{n}.png,ok,{label}",
    "open quote": '{n}.png,"forced smile,{label}',
    "inch": '{n}.png,5" away,{label}',
    "closing quote": '{n}.png,smile",{label}',
    "two lines": '{n}.png,"first\nsecond",{label}',
    "short": "{n}.png,ok",
    "bare": "{n}.png",
    "long": "{n}.png,dark, blurred,{label}",
    "no path": ",ok,{label}",
    "missing": "gone{n}.png,ok,{label}",
    "repeat": "0.png,ok,happy",
    "conflict": "1.png,ok,happy",
}
USABLE = ("clean", "open quote", "inch", "closing quote", "two lines")


@settings(max_examples=30)
@given(st.lists(st.sampled_from(sorted(ROWS)), max_size=15), st.sampled_from(",;\t"))
def test_rows_in_are_packed_or_listed(tmp_path_factory, kinds, separator):
    kinds = ["clean"] * 10 + kinds
    rows = [ROWS[kind].format(n=n, label=TWO[n % 2]) for n, kind in enumerate(kinds)]
    names = [f"{n}.png" for n, kind in enumerate(kinds) if ROWS[kind].startswith("{n}")]
    root = images(tmp_path_factory.mktemp("case") / "source", names)
    write(root / "labels.csv", [row.replace(",", separator) for row in ["image,notes,emotion", *rows]])
    packed = Packed(root, "--max-skipped", 100)
    assert len(packed.rows) + len(packed.listed) == len(rows) and all(row["reason"] for row in packed.listed)
    expected = {f"{n}.png": ("happiness", "sadness")[n % 2] for n, kind in enumerate(kinds) if kind in USABLE}
    if "conflict" in kinds:
        del expected["1.png"]
    assert {row["source"]: row["label"] for row in packed.rows} == expected


def test_every_file_that_might_be_an_image_is_packed_or_listed(root):
    images(root, [*grid("pain/{}", range(3)), "happy/.hidden.png", ".old/1.png", "stray.png"])
    write(root / "videos/clip.mp4", ["x"])
    write(root / "sad/notes.txt", ["x"])
    noise(1).save(root / "sad/moving.gif", save_all=True, append_images=[noise(2)])
    os.mkfifo(root / "sad/pipe.png")
    os.mkfifo(root / "pipe.csv")
    (root / "happy/broken").symlink_to("nowhere")
    packed = Packed(root, "--max-skipped", 50)
    assert packed.labels == {"happiness": 4, "sadness": 4, "pain": 3}
    assert {row["source"] for row in packed.listed} == set(
        "happy/.hidden.png .old/1.png stray.png videos/clip.mp4 sad/moving.gif "
        "sad/pipe.png pipe.csv happy/broken".split()
    )


def test_no_secret_of_a_url_is_stored(root):
    rows = [f"{name}/{n}.png,{name}" for name in TWO for n in range(4)]
    write(root / "labels.csv", [*rows, "https://me:SECRET@example.invalid/a.png?sig=SECRET,sad"])
    packed = Packed(root, "--max-skipped", 50)
    assert len(packed.listed) == 1 and not any(
        b"SECRET" in file.read_bytes() for file in packed.out.iterdir()
    )


@pytest.mark.parametrize(
    "option",
    "--rule=majority --labels=rafdb --images=. --trust=table --path-column=1 --label-column=1 "
    "--split-column=1 --group-column=1 --box-columns=none --classes=8 --classes=fear,sad "
    "--resplit --group-pattern=xyz".split(),
)
def test_an_option_that_does_not_apply_is_named(root, option, monkeypatch):
    monkeypatch.chdir(root)
    assert option.partition("=")[0] in refused(root, option)


def test_options_without_effect_on_a_table_with_its_own_splits(tmp_path):
    names = grid("{}{}.png", ("a", "b"), range(4))
    rows = [f"{name},{TWO[n % 2]},{'train' if n < 4 else 'val'}" for n, name in enumerate(names)]
    root = write(images(tmp_path / "source", names) / "labels.csv", ["path,label,split", *rows]).parent
    for option in ("--seed=0", "--val-fraction=0.2", "--rule=majority", "--trust=folders"):
        assert option.partition("=")[0] in refused(root, option)
    with pytest.raises(UserError, match="--label-column is empty"):
        pack(str(root), tmp_path / "out", PackOptions(label_column=""))


@pytest.mark.parametrize(
    ("option", "expected"),
    [
        ("Happy,pain", {"happiness": 4, "pain": 4}),
        ("all,-pain", {"happiness": 4, "sadness": 4, "fear": 4}),
        ("7", {"happiness": 4, "sadness": 4, "fear": 4}),
        ("all,negative=sad+fear+pain", {"happiness": 4, "negative": 12}),
    ],
)
def test_classes_are_kept_dropped_or_merged(root, option, expected):
    assert (
        Packed(images(root, grid("{}/{}.png", ("fear", "pain"), range(4))), "--classes", option).labels
        == expected
    )


@pytest.mark.parametrize("template", ["subject{1:02d}/{2}.png", "{0}/{0}_{2:04d}.png"])
def test_people_are_not_classes_unless_confirmed(tmp_path, template):
    people = ("Jane_Doe", "John_Roe", "Ann_Lee", "Bo_Li")
    root = images(
        tmp_path / "source", [template.format(name, n, k) for n, name in enumerate(people) for k in range(3)]
    )
    assert "--classes all" in refused(root)
    assert len(Packed(root, "--classes", "all").pack.classes) == 4


def test_continuous_values_are_not_classes(tmp_path):
    root = images(tmp_path / "source", grid("{}.png", range(8)))
    write(root / "labels.csv", ["image;valence", *(f"{n}.png;-0,{n % 2 + 1}5" for n in range(8))])
    assert "continuous" in refused(root)
