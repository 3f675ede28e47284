"""The field's other datasets, each in two spellings."""

import json
import runpy
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from hla_vit.cli import main
from hla_vit.packing.readers.base import Reader, Sample, Source
from hla_vit.registry import register
from tests.helpers import cli, encoded, refusal, save
from tests.sources import SEVEN, Packed, grid, images, noise, refused, write

THREE = ("angry", "Happy", "sad")


@pytest.fixture
def root(tmp_path):
    return tmp_path / "source"


@pytest.mark.parametrize("template", ["{}/S{:03d}_001_{:08d}.png", "CK+48/{}/s{:03d}_002_{:08d}_crop.JPG"])
def test_ck_frames_are_split_by_person(root, template):
    packed = Packed(images(root, grid(template, THREE, range(12), (8, 9))))
    assert packed.keeps_together(lambda name: name.split("/")[-1][:4]) and "12 groups" in packed.said


@pytest.mark.parametrize(
    ("frames", "labels"), [("cohn-kanade-images", "Emotion"), ("CK/images", "CK/labels/x")]
)
def test_cks_original_tree(root, frames, labels):
    clips = [(f"S{person:03d}", f"{clip:03d}") for person in range(5) for clip in (1, 2, 3)]
    images(root / frames, [f"{p}/{c}/{p}_{c}_{frame:08d}.png" for p, c in clips for frame in range(1, 7)])
    assert "Emotion" in refused(root)
    for p, c in clips:
        if code := {"001": 5, "002": 2}.get(c):
            write(root / labels / p / c / f"{p}_{c}_00000006_emotion.txt", [f"   {code}.0000000e+00"])
    packed = Packed(root)
    assert packed.labels == {"neutral": 10, "happiness": 15, "contempt": 15} and len(packed.listed) == 50
    assert packed.by_source[f"{frames}/S000/001/S000_001_00000004.png"]["label"] == "happiness"
    assert packed.keeps_together(lambda name: name.split("/")[-3])


@pytest.mark.parametrize("template", ["KDEF/{0}{1}/{0}{1}{2}S.JPG", "{0}{1}{2}hl.jpg"])
def test_kdef_whose_sessions_show_the_same_people(root, template):
    names = grid(template, "AB", ("F01", "F02", "M01", "M02"), ("AF", "AN", "DI", "HA", "NE", "SA", "SU"))
    packed = Packed(images(root, [*names, "AKDEF/FAFS.JPG"]))
    assert packed.pack.classes == SEVEN and packed.by_source[names[0]]["label"] == "fear"
    assert packed.keeps_together(lambda name: name.split("/")[-1][1:4]) and len(packed.listed) == 1


@pytest.mark.parametrize("template", ["jaffedbase/{}.{}{}.29.tiff", "{}-{}{}-7.png"])
def test_jaffe(root, template):
    names = grid(template, ("KA", "KL", "YM", "NA"), ("FE", "HA", "SU"), (1, 2))
    packed = Packed(images(root, names))
    assert packed.labels == {"fear": 8, "happiness": 8, "surprise": 8}
    assert packed.keeps_together(lambda name: name.split("/")[-1][:2])


def test_class_folders_beat_the_codes_in_names(root):
    images(
        root, grid("good/{}.HA1.1.tiff", ("KA", "KL", "YM")) + grid("bad/{}.SA1.1.tiff", ("KA", "KL", "YM"))
    )
    packed = Packed(root)
    assert packed.pack.classes == ["bad", "good"] and packed.manifest["groups"]["count"] == 3


def test_label_pattern_serves_other_names(root):
    images(root, grid("{0}/{0}-{1}-{2}.jpg", ("ann", "bo", "cy", "di"), THREE, "ab"))
    assert "--label-pattern" in refused(root)
    packed = Packed(root, "--label-pattern", r"(?P<group>\w+)-(?P<label>\w+)-")
    assert packed.labels["happiness"] == 8 and packed.keeps_together(lambda name: name[:2])
    assert "matches no image" in refused(root, "--label-pattern", "(xyz)")
    assert "regular expression" in refused(root, "--label-pattern", "(")


@pytest.mark.parametrize(
    ("train", "val"),
    [
        ("train_afew", "val_afew"),
        ("AFEW-Training", "AFEW-Validation"),
        ("data/train2017/train2017", "data/val2017"),
        ("TrainSet/frames", "DevSet"),
    ],
)
def test_named_splits_are_kept(root, train, val):
    images(
        root,
        grid(train + "/{}/{:09d}/{}.jpg", THREE, range(3), (0, 1))
        + grid(val + "/{}/7/{}.jpg", THREE, (0, 1)),
    )
    assert Packed(root).sizes == [18, 6, 0]


def test_trainval_is_train_and_a_list_of_landmarks_is_no_label_file(root):
    names = grid("{}/{}/{}.png", ("trainval", "test"), THREE, range(3))
    write(images(root, names) / "landmarks.txt", [f"{name} 1 2 3 4 5 6" for name in names])
    packed = Packed(root)
    assert packed.sizes[2] == 9 and packed.manifest["carved"]["splits"] == ["val"]


def test_a_person_called_val_is_not_a_split(root):
    packed = Packed(
        images(root, grid("{}/{}/{}.jpg", THREE, ("Val_Kilmer", "Dev_Patel", "Ann_Lee", "Bo_Li"), (0, 1)))
    )
    assert packed.keeps_together(lambda name: name.split("/")[1])


@pytest.mark.parametrize(("packed_splits", "kind"), [(["test"], "zip"), (["train", "test"], "gztar")])
def test_archives_beside_folders_or_each_other(root, packed_splits, kind):
    images(root, grid("{}/{}/{}.png", ("train", "test"), THREE, range(3)))
    for split in packed_splits:
        shutil.make_archive(root / split, kind, root / split)
        shutil.rmtree(root / split)
    assert Packed(root).sizes[2] == 9


def test_an_archive_that_is_already_unpacked_is_listed(root):
    images(root, grid("train/{}/{}.png", THREE, range(4)))
    for name in ("train", "backup"):
        shutil.make_archive(root / name, "zip", root / "train")
    packed = Packed(root)
    assert len(packed.rows) == 12 and [row["source"] for row in packed.listed] == ["backup.zip", "train.zip"]


@pytest.mark.parametrize("unlabelled", ["test/{}.png", "Testing/unknown/{}.png"])
def test_an_unlabelled_test_folder_is_left_out(root, unlabelled):
    packed = Packed(images(root, grid("train/{}/{}.png", THREE, range(4)) + grid(unlabelled, range(5))))
    assert len(packed.rows) == 12 and all(packed.sizes) and "5 left out" in packed.said


def test_a_pack_may_be_all_test(root):
    images(root, grid("test/{}/{}.png", THREE, range(4)))
    for source in (root, root / "test"):
        packed = Packed(source, out=root.with_name(f"of-{source.name}"))
        assert packed.sizes == [0, 0, 12] and "intact" in cli("verify", packed.out)
    assert all(Packed(root, "--resplit").sizes)


def rafdb_names(split, count):
    return [(f"{split}_{n + 1:04d}_aligned.jpg", n % 7 + 1) for n in range(count)]


@pytest.mark.parametrize(("train", "val"), [("train/", "valid/"), ("RAF/Training/", "RAF/val/"), ("", "")])
def test_rafdbs_test_prefix_is_its_test_set(root, train, val):
    images(root, [f"{train}{label}/{name}" for name, label in rafdb_names("train", 28)])
    packed = Packed(images(root, [f"{val}{label}/{name}" for name, label in rafdb_names("test", 7)]))
    assert packed.sizes[2] == 7 and packed.sizes[1] >= 7 and packed.manifest["dataset"] == "rafdb"


def test_rafdb_in_affectnets_order_is_rafdb(root):
    images(root, [f"{s}/{label - 1}/{name}" for s in ("train", "test") for name, label in rafdb_names(s, 21)])
    assert "--labels" in refused(root)
    manifest = Packed(root, "--labels", "affectnet").manifest
    assert manifest["dataset"] == "rafdb" and not manifest["balance"]


@pytest.mark.parametrize("official", [True, False])
def test_rafdbs_compound_set(root, official):
    faces = [(f"{split}_{n:04d}", split, n % 11 + 1) for split in ("train", "test") for n in range(22)]
    if official:
        images(root / "Image/aligned", [f"{stem}_aligned.jpg" for stem, _, _ in faces])
        write(root / "EmoLabel/list_patition_label.txt", [f"{stem}.jpg {label}" for stem, _, label in faces])
    else:
        images(root, [f"{split}/{label}/{stem}_aligned.jpg" for stem, split, label in faces])
    packed = Packed(root)
    assert (
        next(row["label"] for row in packed.rows if "test_0010" in row["source"]) == "disgustedly surprised"
    )
    assert len(packed.pack.classes) == 11 and "12,271" not in packed.said


@pytest.mark.parametrize(("name", "row"), [("{}.txt", "{} {}"), ("{}_list.lst", "Image/{}\t{}")])
def test_a_list_for_each_split(root, name, row):
    for split, count in ("train", 28), ("test", 7):
        images(root / "Image", [file for file, _ in rafdb_names(split, count)])
        write(root / "lists" / name.format(split), [row.format(*face) for face in rafdb_names(split, count)])
    packed = Packed(root)
    assert packed.sizes[2] == 7 and packed.by_source["Image/test_0001_aligned.jpg"]["label"] == "surprise"


def test_lists_of_paths_alone_or_with_spaces_in_names(root):
    names = grid("{1}/my photo ({0}).png", range(5), THREE)
    images(root, names)
    for row in ("{0}", "{0} {1}"):
        for split, part in ("train", names[:12]), ("test", names[12:]):
            write(root / f"{split}.txt", [row.format(name, name.split("/")[0]) for name in part])
        packed = Packed(root)
        assert packed.sizes[2] == 3 and packed.labels["anger"] == 5


def photos_with_boxes(root):
    """Each face is red, on blue. Every third photo has two."""
    faces = []
    for n in range(21):
        photo = Image.new("RGB", (80, 50), "blue")
        for face in range(1 if n % 3 else 2):
            left, top = 5 + 40 * face, n
            photo.paste((200, 10 * n, 99 * face), (left, top, left + 20, top + 20))
            faces.append(
                {
                    "file": f"p{n}.png",
                    "face": face,
                    "l": left,
                    "t": top,
                    "r": left + 20,
                    "b": top + 20,
                    "label": n % 7,
                }
            )
        save(photo, root / f"origin/p{n}.png")
    return faces


@pytest.mark.parametrize(
    ("name", "header", "row", "options"),
    [
        ("label/label.lst", "", "{file} {face} {t} {l} {r} {b} 50.5 {label}", ""),
        (
            "a.csv",
            "image,face_id,top,left,right,bottom,label",
            "{file},{face},{t},{l},{r},{b},{label}",
            "--labels expw",
        ),
        (
            "a.csv",
            "filename;width;height;class;xmin;ymin;xmax;ymax",
            "{file};80;50;{label};{l};{t};{r};{b}",
            "--labels expw",
        ),
        ("a.csv", "path,Box X,Box Y,Box W,Box H,emotion", "{file},{l},{t},20,20,{label}", "--labels expw"),
        (
            "a.csv",
            "path,bbox,emotion",
            '{file},"[{l}, {t}, 20, 20]",{label}',
            "--labels expw --box-columns xywh:bbox",
        ),
        (
            "a.csv",
            "",
            "{file},{label},{l},{t},{r},{b}",
            "--labels expw --label-column 2 --box-columns xyxy:3,4,5,6",
        ),
    ],
)
def test_faces_are_cut_by_their_boxes(root, name, header, row, options):
    write(root / name, [header, *(row.format(**face) for face in photos_with_boxes(root))])
    if "--box-columns" in options:
        assert "--box-columns" in refused(root, *options.split()[:-2])
    packed = Packed(root, *options.split())
    faces = packed.pack.split("train", "val", "test")
    assert len(faces) == 28 and (faces.read(np.arange(28))[..., 0] == 200).all()
    assert packed.by_source["origin/p3.png#1"]["label"] == "happiness"
    assert packed.keeps_together(lambda source: source.partition("#")[0])


@pytest.mark.parametrize(
    ("header", "classes"),
    [
        ("filename, angry, happy, sad", ["happiness", "sadness", "anger"]),
        ("File;Bored;Calm;In pain", ["bored", "calm", "in pain"]),
        ("image,bored,happy,sad", ["happiness", "sadness", "bored"]),
    ],
)
def test_one_hot_columns(root, header, classes):
    separator = ";" if ";" in header else ", "
    for split in ("train", "valid", "test"):
        names = grid(split + "{}_jpg.rf.0a.jpg", range(6))
        rows = [
            separator.join([name, *("01"[n % 3 == kind] for kind in range(3))])
            for n, name in enumerate(names)
        ]
        write(images(root / split, names) / "_classes.csv", [header, *rows])
    packed = Packed(root)
    assert packed.pack.classes == classes and packed.sizes == [6, 6, 6]


def test_vote_counts_are_soft_labels_also_when_merged(root):
    votes = ["300,100,0,0", "0,200,100,100", "0,0,100,0"] * 3 + ["5,5,0,0", "0,0,1,9"]
    images(root, grid("{}.png", range(11)))
    write(
        root / "votes.csv",
        [
            "id,image,votes_happy,votes_sad,votes_angry,unknown,age",
            *(f"{n},{n}.png,{row},30" for n, row in enumerate(votes)),
        ],
    )
    packed = Packed(root)
    assert packed.pack.split("train", "val", "test").vote_shares[0].tolist() == [0.75, 0.25, 0]
    assert len(packed.listed) == 2 and len(Packed(root, "--rule", "majority").listed) == 5
    merged = Packed(root, "--classes", "happy,negative=sad+angry").pack
    assert merged.classes == ["happiness", "negative"]
    assert merged.split("train", "val", "test").vote_shares[:2].tolist() == [[0.75, 0.25], [0, 1]]


def pixel_text(name, side):
    return " ".join(map(str, noise(name, (side, side), "L").tobytes()))


def test_pixels_in_a_column_under_any_name(root):
    write(root / "train.csv", ["emotion,pixels", *(f'{n % 7},"{pixel_text(n, 48)}"' for n in range(28))])
    write(root / "test.csv", ["id,pixels", *(f"{n},{pixel_text(-n, 48)}" for n in range(1, 4))])
    packed = Packed(root)
    assert len(packed.rows) == 28 and all(packed.sizes) and packed.rows[0]["label"] == "anger"
    other = write(
        root.parent / "other/faces.tsv",
        ["Pixels\tLabel", *(f"{pixel_text(n, 20)}\t{n % 2}" for n in range(8))],
    )
    assert "--labels" in refused(other)
    assert Packed(other, "--labels", "sad,happy").pack.pixels.shape == (20, 20, 1)


@pytest.mark.parametrize("kind", ["csv", "jsonl"])
def test_hugging_faces_metadata(root, kind):
    for split in ("train", "test"):
        records = [{"file_name": f"img/{n}.png", "label": THREE[n % 3], "subject": n // 3} for n in range(12)]
        images(root, [f"{split}/{record['file_name']}" for record in records])
        lines = ["file_name,label,subject", *(",".join(map(str, record.values())) for record in records)]
        write(root / split / f"metadata.{kind}", lines if kind == "csv" else map(json.dumps, records))
    packed = Packed(root)
    assert packed.sizes[2] == 12 and packed.by_source["test/img/4.png"]["group"] == "1"
    assert packed.manifest["groups"]["also_in_train"] == {"val": 0, "test": packed.sizes[0] // 3}


def test_a_parquet_files_people_are_groups(root):
    columns = {
        "jpg": [encoded(noise(n)) for n in range(24)],
        "label": list(THREE) * 8,
        "actor_id": [n // 6 for n in range(24)],
    }
    root.mkdir()
    pq.write_table(pa.table(columns), root / "faces.parquet")
    assert Packed(root).keeps_together(lambda name: int(name.split("/")[1]) // 6)


@pytest.mark.parametrize("written", ["./datasets/mine/{}", "/content/drive/mine/{}", "..\\mine\\{}"])
def test_paths_that_start_above_the_file(root, written):
    names = grid("{}_set/faces/{}.jpg", ("train", "val"), range(6))
    folder = images(root / "datasets/mine", names)
    rows = [f"{n},{name.split('_')[0]},{written.format(name)},{THREE[n % 3]}" for n, name in enumerate(names)]
    write(folder / "list.csv", [",phase,img_path,label", *rows])
    packed = Packed(folder)
    assert packed.sizes == [6, 6, 0] and not packed.listed


def test_images_that_are_elsewhere_need_the_option(root):
    images(root / "photos", grid("{}.png", range(9)))
    table = write(root / "lists/labels.csv", [f"{n}.png,{THREE[n % 3]}" for n in range(9)])
    assert "--images" in refused(table)
    assert len(Packed(table, "--images", root / "photos").rows) == 9


def test_a_new_layout_is_one_class(root, capsys):
    @register("reader", "initials")
    class Initials(Reader):
        def recognises(self, tree, options):
            return "initials.md" in tree

        def read(self, tree, options):
            labels = {"h": "Happy", "s": "sad"}
            return Source(
                "initials", [Sample(name, None, labels[name[0]], tree.path(name)) for name in tree.images]
            )

    write(images(root, grid("{}{}.png", "hs", range(4))) / "initials.md", [])
    assert Packed(root).labels == {"happiness": 4, "sadness": 4}
    assert "initials" in refusal("pack", root, root.with_name("out"), "--format", "other")
    with pytest.raises(SystemExit):
        main(["pack", "--list-formats"])
    assert "\ninitials\n" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("name", "classes", "images_packed", "given"),
    [
        ("ck_frames", 3, 180, {}),
        ("kdef", 7, 210, {}),
        ("suffixed_splits", 3, 108, {"val": 36}),
        ("rafdb_valid", 7, 91, {"test": 21}),
        ("expw", 7, 77, {}),
        ("spaced_lists", 7, 91, {"test": 21}),
        ("roboflow", 3, 69, {"val": 12, "test": 12}),
        ("pixel_columns", 7, 70, {}),
        ("one_conflict", 3, 239, {}),
        ("paths_from_above", 7, 98, {"test": 14}),
        ("open_quote", 2, 200, {}),
    ],
)
def test_the_collected_miniatures(shared, root, name, classes, images_packed, given):
    runpy.run_path(shared / "cases/layouts.py")[name](root)
    above = name == "paths_from_above"
    packed = Packed(root / "datasets/AffectNet", "--labels", "affectnet") if above else Packed(root)
    assert (len(packed.pack.classes), len(packed.rows)) == (classes, images_packed)
    assert {split: packed.pack.count(split) for split in given} == given
    assert packed.sizes[0] > images_packed / 2 and (name == "suffixed_splits" or all(packed.sizes))
