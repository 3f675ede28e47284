"""Each layout, on a small generated copy with its known quirks."""

import io
import json
import os
import pickle
import shutil
import tarfile
import zipfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from hla_vit.data.index import Pack
from hla_vit.packing.labels import EXPRESSIONS, ORDERS
from tests.helpers import cli, contents, encoded, index_of, picture, refusal, save


def packed(source, *options):
    out = source.parent / f"pack{len(os.listdir(source.parent))}"
    said = cli("pack", source, out, *options)
    return Pack(out), {row["source"]: row for row in index_of(out)}, said


def red_face_on_blue(seed):
    photo = Image.new("RGB", (60, 50), "blue")
    photo.paste((200, seed % 256, seed // 256), (20, 10, 44, 34))
    return photo


def is_all_red(pack):
    train = pack.split("train")
    return (train.read(np.arange(len(train)))[..., 0] == 200).all()


def write_tar(path, members):
    path.parent.mkdir(exist_ok=True)
    with tarfile.open(path, "w") as tar:
        for name, content in members.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            tar.addfile(member, io.BytesIO(content))


def test_affectnet_first_release(tmp_path):
    root, rows = tmp_path / "source", []
    for index in range(121):
        name = f"{index % 3}/{index:x}{('.png', '.JPG', '.bmp', '.tif')[index % 4]}"
        save(red_face_on_blue(index), root / "Manually_Annotated_Images" / name, format="PNG")
        rows.append(f"{name},20,10,24,24,{';'.join(['1.5'] * 136)},{index % 11},0.1,-0.2")
    (root / "Manually_Annotated_Images/0/zero.jpg").touch()
    save(picture(0), root / "Manually_Annotated_Images/0/null.jpg")
    quirks = [
        "0/null.jpg,NULL,NULL,NULL,NULL,NULL,1,0,0",
        "0/gone.jpg,1,1,9,9,1;1,1,0,0",
        "0/zero.jpg,1,1,9,9,1;1,1,0,0",
    ]
    header = "subDirectory_filePath,face_x,face_y,face_width,face_height,facial_landmarks,expression"
    header += ",valence,arousal"
    (lists := root / "Manually_Annotated_file_lists").mkdir()
    (lists / "training.csv").write_text("\n".join([header, *rows[:110], *quirks]))
    (lists / "validation.csv").write_text("\n".join(rows[110:]))
    pack, index, said = packed(root, "--max-skipped", 5)
    assert pack.classes == list(EXPRESSIONS[:7]) and pack.manifest["balance"] and is_all_red(pack)
    assert [pack.count(split) for split in ("train", "val", "test")] == [63, 7, 7]
    assert index["2/2.bmp"]["label"] == "sadness" and "not AffectNet scores" in said
    assert all(
        why in (pack.folder / "skipped.csv").read_text() for why in ("no face box", "missing", "empty")
    )
    assert packed(root, "--max-skipped", 5, "--classes", 8)[0].classes[-1] == "contempt"
    renamed = (lists / "training.csv").rename(lists / "my list.csv")
    assert is_all_red(packed(renamed, "--max-skipped", 5)[0])


def test_affectnets_real_rows(shared, tmp_path):
    lines = (shared / "data/labels/affectnet_two_rows.csv").read_text().splitlines()
    (root := tmp_path / "source").mkdir()
    rows = []
    for index in range(8):
        _, *cells = lines[1 + index % 2].split(",")
        save(picture(index, (8, 8)).resize((1300, 1300)), root / f"images/1/{index}.jpg")
        rows.append(",".join([f"1/{index}.jpg", *cells[:5], str(index % 2), *cells[6:]]))
    (root / "training.csv").write_text("\n".join([lines[0], *rows]))
    assert packed(root)[0].manifest["framing"]["origin"] == "boxes"


def test_affectnet_later_release_with_a_balanced_val_also_as_downloaded(tmp_path):
    root = tmp_path / "source"
    for folder, labels in ("train_set", [0] * 90 + [1] * 30 + [7] * 3), ("val_set", [1, 0, 7]):
        (root / folder / "annotations").mkdir(parents=True)
        for index, label in enumerate(labels):
            save(picture(index + 1000 * len(labels)), root / folder / f"images/{3 * index}.jpg")
            np.save(root / folder / f"annotations/{3 * index}_exp.npy", str(label) if index % 2 else label)
            np.save(root / folder / f"annotations/{3 * index}_val.npy", 0.5)
        shutil.make_archive(tmp_path / "download" / folder, "tar", root, folder)
    pack, index, _ = packed(root)
    assert pack.manifest["counts"]["val"] == {"neutral": 3, "happiness": 3}
    assert (index["val_set/images/0.jpg"]["split"], index["val_set/images/0.jpg"]["label"]) == (
        "test",
        "happiness",
    )
    assert index["train_set/images/0.jpg"]["label"] == "neutral"
    assert contents(packed(tmp_path / "download")[0].folder) == contents(pack.folder)


def test_rafdbs_real_list(shared, tmp_path):
    root = tmp_path / "source"
    (images := root / "basic/Image/aligned/aligned").mkdir(parents=True)
    for kind in ("basic", "compound"):
        (root / kind / "EmoLabel").mkdir(parents=True)
    (root / "compound/EmoLabel/list_patition_label.txt").write_text("train_00001.jpg 11\n")
    listing = shutil.copy(shared / "data/labels/list_patition_label.txt", root / "basic/EmoLabel")
    with open(listing) as lines:
        for index, line in enumerate(lines):
            (images / line.split()[0].replace(".", "_aligned.")).write_bytes(
                b"P5 2 2 255\n" + index.to_bytes(4)
            )
    pack, _, said = packed(root)
    counts, order = pack.manifest["counts"], ORDERS["rafdb"].values()
    assert [counts["train"][name] + counts["val"][name] for name in order] == [
        1290,
        281,
        717,
        4772,
        1982,
        705,
        2524,
    ]
    assert [counts["test"][name] for name in order] == [329, 74, 160, 1185, 478, 162, 680]
    assert "match RAF-DB's official 12,271 / 3,068" in said


@pytest.mark.parametrize("layout", ["official zip", "kaggle", "kaggle with tables"])
def test_rafdb(tmp_path, layout):
    root = tmp_path / "source"
    faces = [
        (f"{split}_{index:04d}", split, 1 + index % 7) for split in ("train", "test") for index in range(21)
    ]
    for seed, (stem, split, label) in enumerate(faces):
        folder = tmp_path / "aligned" if layout == "official zip" else root / f"DATASET/{split}/{label}"
        save(picture(seed), folder / f"{stem}_aligned.jpg")
    if layout == "official zip":
        shutil.make_archive(root / "basic/Image/aligned", "zip", tmp_path, "aligned")
        (root / "basic/EmoLabel").mkdir()
        lines = "".join(f"{stem}.jpg {label}\r\n" for stem, _, label in faces)
        (root / "basic/EmoLabel/list_patition_label.txt").write_text(lines)
        root = tmp_path / shutil.make_archive(tmp_path / "raf", "zip", root)
    for name in ("train", "test") if layout == "kaggle with tables" else ():
        rows = [f"{stem}_aligned.jpg,{label}" for stem, split, label in faces if split == name]
        (root / f"{name}_labels.csv").write_text("\n".join(["image,label", *rows]))
    pack, index, _ = packed(root)
    row = next(row for source, row in index.items() if source.endswith("test_0000_aligned.jpg"))
    assert (pack.manifest["dataset"], row["split"], row["label"], pack.count("test")) == (
        "rafdb",
        "test",
        "surprise",
        21,
    )


def test_class_folders_in_any_spelling_with_the_litter_of_real_disks(tmp_path):
    root = tmp_path / "source"
    for seed, folder in enumerate(
        ["Train/Happy", "Train/angry/day2", "Train/Pain", "Test/HAPPINESS", "Test/pain"] * 3
    ):
        save(picture(seed), root / "wrapper" / folder / f"{seed}.PNG")
    for litter in ("Train/Happy/._0.PNG", "Train/Happy/Thumbs.db", "__MACOSX/Train/x/1.png", "README.txt"):
        (root / "wrapper" / litter).parent.mkdir(parents=True, exist_ok=True)
        (root / "wrapper" / litter).write_text("x")
    pack, _, _ = packed(root)
    assert (
        pack.manifest["counts"]["test"] == {"happiness": 3, "anger": 0, "pain": 3}
        and not pack.manifest["skipped"]
    )


def test_numbered_folders_are_never_guessed(tmp_path):
    root = tmp_path / "source"
    for seed in range(64):
        save(picture(seed), root / ("train" if seed < 48 else "val") / str(seed % 8) / f"{seed}.png")
    assert "--labels" in refusal("pack", root, tmp_path / "out")
    assert "Label 0 has no name" in refusal("pack", root, tmp_path / "out", "--labels", "rafdb")
    other = packed(root, "--labels", "affectnet")[0].manifest
    assert (other["dataset"], other["balance"], len(other["classes"])) == ("folders", False, 8)
    pack, index, said = packed(root, "--format", "affectnet")
    assert (
        index["train/2/2.png"]["label"] == "sadness"
        and pack.count("test") == 14
        and "not AffectNet scores" in said
    )
    assert packed(root, "--labels", "a,b,Sad,d,e,f,g,h")[1]["train/2/2.png"]["label"] == "sadness"


def test_hugging_face_parquet_names_come_from_each_files_schema(tmp_path):
    (root := tmp_path / "source/data").mkdir(parents=True)
    for split, names in ("train", ["sad", "happy"]), ("validation", ["happy", "sad"]), ("test", []):
        images = [
            {"bytes": encoded(picture(index + len(split) * 9)), "path": f"{split}{index}.png"}
            for index in range(4)
        ]
        table = pa.table({"image": images, "label": [0, 1, 0, 1] if names else [-1] * 4})
        metadata = json.dumps({"info": {"features": {"label": {"names": names, "_type": "ClassLabel"}}}})
        pq.write_table(
            table.replace_schema_metadata({"huggingface": metadata}), root / f"{split}-00000-of-00001.parquet"
        )
    pack, index, said = packed(root.parent)
    assert (index["train0.png"]["label"], index["validation0.png"]["label"]) == ("sadness", "happiness")
    assert "has no labels" in said
    cli("pack", f"file://{root.parent}", tmp_path / "by-url")
    assert Pack(tmp_path / "by-url").fingerprint == pack.fingerprint


def test_yolo_copy_is_cropped_by_its_boxes(tmp_path):
    root = tmp_path / "source"
    for seed in range(12):
        split = ("train", "train", "valid")[seed % 3]
        save(red_face_on_blue(seed), root / split / f"images/f{seed}.rf.1.png")
        (root / split / "labels").mkdir(exist_ok=True)
        (root / split / f"labels/f{seed}.rf.1.txt").write_text(
            f"{seed % 2} {32 / 60} {22 / 50} {24 / 60} {24 / 50}\n"
        )
    assert "--labels" in refusal("pack", root, tmp_path / "out")
    (root / "data.yaml").write_text("nc: 2\nnames: [Anger, Happy]\n")
    pack, index, _ = packed(root)
    assert (
        index["train/images/f0.rf.1.png"]["label"] == "anger" and pack.count("val") == 4 and is_all_red(pack)
    )


def test_other_peoples_tars_do_no_harm(tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    members = {}
    for index in range(12):
        key = f"../../escaped{index}" if index == 3 else f"s{index}"
        members |= {
            f"{key}.png": encoded(picture(index)),
            f"{key}.cls": b"%d" % (index % 2),
            f"{key}.pkl": pickle.dumps(Payload()),
        }
    write_tar(tar := tmp_path / "source/train-{0}#.tar", members)
    assert "--labels" in refusal("pack", tar.parent, tmp_path / "out")
    _, index, _ = packed(tar.parent, "--labels", "sad,happy")
    assert (
        len(index) == 12 and not (tmp_path / "ran").exists() and not list(tmp_path.parent.rglob("escaped*"))
    )
    tar.write_bytes(tar.read_bytes()[: 5 * 512 + 2 * 1024])
    assert "train-{0}#.tar" in refusal("pack", tar.parent, tmp_path / "out", "--labels", "sad,happy")


def test_a_tars_members_may_have_several_suffixes(tmp_path):
    members = {}
    for index in range(12):
        members[f"v1.2/{index}.rgb.PNG"] = encoded(picture(index))
        members[f"v1.2/{index}.txt"] = b"sad" if index % 2 else b"happy"
    write_tar(tmp_path / "source/train.tar", members)
    assert packed(tmp_path / "source")[1]["train.tar/v1.2/3.rgb.png"]["label"] == "sadness"


def test_an_archive_cannot_write_outside_its_folder(tmp_path):
    members = {
        f"{label}/{index}.png": encoded(picture(index + 9 * len(label)))
        for label in ("happy", "sad")
        for index in range(5)
    }
    write_tar(tmp_path / "evil.tar", members | {"../../../escaped.png": b"x"})
    assert "unsafe" in refusal("pack", tmp_path / "evil.tar", tmp_path / "out")
    with zipfile.ZipFile(tmp_path / "evil.zip", "w") as archive:
        for name, content in (members | {"../../../escaped.txt": b"x"}).items():
            archive.writestr(name, content)
    assert len(packed(tmp_path / "evil.zip")[1]) == 10 and not list(tmp_path.rglob("escaped*"))
