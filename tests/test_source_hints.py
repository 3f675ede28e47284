"""What a source says about votes, splits, people and boxes is used or refused, and never lost."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from hla_vit.errors import UserError
from hla_vit.packing.readers.base import PackOptions
from hla_vit.packing.source import read_source
from tests.helpers import encoded
from tests.sources import Packed, grid, images, noise, refused, write

THREE = ("happy", "sad", "angry")
PEOPLE = ("ann", "bo", "cy", "di", "ed")


@pytest.fixture
def root(tmp_path):
    return tmp_path / "source"


def read(source, **options):
    return read_source(str(source), PackOptions(**options), source.parent, source.parent / "out")


def table(root, headings, cells, count=24):
    images(root, grid("{}.png", range(count)))
    write(root / "labels.csv", [f"image,{headings}", *(f"{n}.png,{cells(n)}" for n in range(count))])
    return root


def labelled(root, headings, cells):
    return table(root, f"emotion,{headings}", lambda n: f"{THREE[n % 3]},{cells(n)}")


def votes(n, most=8, classes=3):
    return ",".join(str(most if n % classes == kind else most // 8) for kind in range(classes))


def splits(source):
    return [sample.split for sample in source.samples]


@pytest.mark.parametrize("heading", ["face_id", "male", "fold", "glasses"])
@pytest.mark.parametrize("most", [1, 8])
def test_a_number_beside_votes_is_no_class(root, heading, most):
    source = read(table(root, f"happy,sad,angry,{heading}", lambda n: f"{votes(n, most)},{int(n % 5 == 0)}"))
    assert source.vote_columns == ("happiness", "sadness", "anger") and len(source.samples) == 24


@pytest.mark.parametrize("headings", ["happy,sad,smug,coy", "wry,shy,smug,coy"])
def test_own_classes_complete_the_rows_and_a_flag_does_not(root, headings):
    source = read(table(root, f"{headings},hat", lambda n: f"{votes(n, 1, 4)},{int(n % 5 == 0)}"))
    assert source.vote_columns[2:] == ("smug", "coy")


def test_an_unclear_column_beside_votes_is_asked_about(root):
    table(root, "happy,sad,angry,blur", lambda n: f"{votes(n, 8 + n % 7)},{n % 4}")
    assert "--label-column 'happy,sad,angry'" in refused(root)
    assert len(read(root, label_column="happy,sad,angry").vote_columns) == 3


@pytest.mark.parametrize(
    ("template", "train", "test"),
    [
        ("afew_{}/{}/{}.png", "train", "eval"),
        ("ck{}/{}/{}.png", "train", "test"),
        ("{1}/{2}_{0}.png", "train", "test"),
        ("{1}/{0}{2}.png", "Training", "Test"),
        ("{1}/ck{0}{2}.png", "train", "test"),
    ],
)
def test_splits_in_names_are_kept(root, template, train, test):
    source = read(images(root, grid(template, (train, test), THREE, range(3))))
    assert splits(source) == ["test" if test in sample.source else "train" for sample in source.samples]


@pytest.mark.parametrize(
    "names",
    [
        [*grid("{}/{}_{}.png", THREE, ("train", "test"), range(3)), "happy/extra.png"],
        grid("afew_{}/{}/{}.png", ("train", "unseen"), THREE, range(3)),
    ],
)
def test_images_outside_the_named_splits_are_refused(root, names):
    assert "--resplit" in refused(images(root, names))
    assert not any(splits(read(root, resplit=True)))


def test_a_stray_name_is_no_split(root):
    names = [*grid("{}/{}.png", THREE, range(8)), "sad/test.png", "sad/on_a_train.png"]
    assert not any(splits(read(images(root, names))))


@pytest.mark.parametrize("has_table", [True, False])
def test_lists_without_extensions_give_the_splits(root, has_table):
    if has_table:
        stems = grid("{}", range(24))
        table(root, "emotion", lambda n: THREE[n % 3])
    else:
        stems = grid("{1}/{0}", range(8), THREE)
        images(root / "images", grid("{}.png", stems))
    write(root / "train.txt", stems[:18])
    write(root / "test.txt", stems[18:])
    assert sorted(splits(read(root))) == ["test"] * 6 + ["train"] * 18
    write(root / "test.txt", stems[17:])
    assert "several splits" in refused(root) and not any(splits(read(root, resplit=True)))


@pytest.mark.parametrize(
    ("heading", "values", "expected"),
    [
        ("is_test", "01", ["train", "test"]),
        ("is_valid", ("False", "True"), ["train", "val"]),
        ("isTrain", ("yes", "no"), ["train", "test"]),
        ("split", ("train", "eval"), ["train", "test"]),
        ("is_valid", "10", [None, None]),
    ],
)
def test_columns_of_splits(root, heading, values, expected):
    source = read(labelled(root, heading, lambda n: values[n >= 18]))
    assert splits(source) == [expected[0]] * 18 + [expected[1]] * 6


def test_unknown_splits_and_missing_labels_get_advice_that_works(root):
    said = refused(labelled(root, "partition", lambda n: 2 * (n >= 18)))
    assert "--resplit" in said and "download" not in said
    assert all(Packed(root, "--resplit").sizes) and all(Packed(root, "--split-column", "none").sizes)
    said = refused(table(root, "subject", lambda n: n // 3))
    assert "--label-column" in said and "download" not in said


@pytest.mark.parametrize(
    "template",
    [
        "session{2}/{0}/{1}/1.png",
        "2021-03-0{2}/{1}/{0}/1.png",
        "{0}/day{2}/{1}/1.png",
        "{0}/{1}/00{2}/1.png",
        "{1}/take{2}/{0}_1.png",
        "{1}/{0}_000{2}_aligned.png",
        "{1}/{0}_000{2}-mtcnn.png",
        "{1}/{0}_f00{2}.png",
    ],
)
def test_people_are_found_among_occasions(root, template):
    source = read(images(root, grid(template, PEOPLE, THREE, range(3))))
    assert {sample.group for sample in source.samples} == set(PEOPLE)


def test_two_levels_that_could_be_people_are_asked_about(root):
    images(root, grid("{}/{}/{}/1.png", ("oslo", "rome", "kyiv"), PEOPLE, THREE))
    with pytest.raises(UserError, match="--group-pattern"):
        read(root)
    assert {sample.group for sample in read(root, group_pattern="^[^/]+/([^/]+)/").samples} == set(PEOPLE)


@pytest.mark.parametrize("heading", ["user_id", "subj", "video_file", "Model ID"])
def test_group_headings_beat_a_studys_two_groups(root, heading):
    source = read(labelled(root, f"group,{heading}", lambda n: f"{n // 12},u{n // 3}"))
    assert len({sample.group for sample in source.samples}) == 8


def test_boxes_under_initials(root):
    assert read(labelled(root, "l,t,r,b", lambda n: "1,2,9,12")).samples[0].box == (1, 2, 9, 12)


@pytest.mark.parametrize("kind", ["jsonl", "parquet"])
def test_hugging_faces_nested_boxes(root, kind):
    objects = {"bbox": [[0, 0, 8, 8], [8, 8, 6, 6]], "category": ["happy", "sad"]}
    if kind == "jsonl":
        records = [{"file_name": name, "objects": objects} for name in grid("{}.png", range(4))]
        write(images(root, grid("{}.png", range(4))) / "metadata.jsonl", map(json.dumps, records))
    else:
        root.mkdir()
        records = [{"image": {"bytes": encoded(noise(n))}, "objects": objects} for n in range(4)]
        pq.write_table(pa.Table.from_pylist(records), root / "faces.parquet")
    assert "objects.bbox" in refused(root)
    faces = [(sample.label, sample.box) for sample in read(root, box_columns="xywh:objects.bbox").samples]
    assert faces == [("happiness", (0, 0, 8, 8)), ("sadness", (8, 8, 14, 14))] * 4
