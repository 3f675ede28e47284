import gzip
import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hla_vit.data.index import Pack
from hla_vit.packing.labels import SPLITS
from hla_vit.packing.readers.fer import VOTE_COLUMNS, label_from_votes
from hla_vit.packing.tables import read_columns
from tests.helpers import cli, contents, index_of, picture, refusal, save
from tests.test_pack import assert_stock_reader_agrees

USAGES = ["Training"] * 4 + ["PublicTest"] * 2 + ["PrivateTest"] * 2
VOTES = ["9,1,0,0,0,0,0,0,0,0", "2,8,0,0,0,0,0,0,0,0"] * 4


def pixel_text(seed):
    return " ".join(map(str, np.asarray(picture(seed, (48, 48), "L")).ravel()))


@pytest.fixture
def csv_folder(tmp_path):
    (folder := tmp_path / "source").mkdir()
    rows = [f"{3 + index % 2},{pixel_text(index)},{usage}" for index, usage in enumerate(USAGES)]
    (folder / "fer2013.csv").write_text("\n".join(["emotion,pixels,Usage", *rows]))
    rows = [f"{usage},fer{90 - index:07d}.png,{VOTES[index]}" for index, usage in enumerate(USAGES)]
    (folder / "fer2013new.csv").write_text("\n".join([f"Usage,Image name,{','.join(VOTE_COLUMNS)}", *rows]))
    return folder


def test_real_ferplus(shared, tmp_path):
    assert "match FERPlus's official" in cli("pack", shared / "data/ferplus", tmp_path / "pack")
    pack = Pack(tmp_path / "pack")
    assert [pack.count(split) for split in SPLITS] == [25_060, 3_199, 3_153]
    assert [pack.manifest["counts"]["test"][name] for name in VOTE_COLUMNS[:8]] == [
        1090,
        893,
        396,
        384,
        273,
        18,
        83,
        16,
    ]
    assert all(380 < copies < 480 for copies in pack.manifest["copies_of_train"].values())
    assert pack.manifest["found"] == 35_887
    assert pack.manifest["exact_copies_of_train"] == {"val": 251, "test": 259} and pack.pixels.shape == (
        48,
        48,
        1,
    )
    assert_stock_reader_agrees(pack)


def test_plurality_gives_the_known_counts(shared):
    rows = read_columns(shared / "data/ferplus/fer2013new.csv", ("Usage", *VOTE_COLUMNS))
    kept = [usage for _, (usage, *votes) in rows if label_from_votes(list(map(int, votes)), "plurality")]
    assert [kept.count(usage) for usage in ("Training", "PublicTest", "PrivateTest")] == [
        28_389,
        3_553,
        3_546,
    ]


@given(st.lists(st.integers(0, 9), min_size=10, max_size=10))
def test_a_majority_is_also_the_plurality(ballots):
    votes = np.bincount(ballots, minlength=10).tolist()
    assert label_from_votes(votes, "majority") in (None, label_from_votes(votes, "plurality"))


def test_votes_join_by_position_and_are_kept(csv_folder, tmp_path):
    cli("pack", csv_folder / "fer2013.csv", tmp_path / "pack")
    row, train = index_of(tmp_path / "pack")[1], Pack(tmp_path / "pack").split("train")
    assert (row["source"], row["label"], row["votes"][:2]) == ("fer0000089.png", "happiness", [2, 8])
    assert np.array_equal(train.read(np.array([1]))[0, ..., 0], picture(1, (48, 48), "L"))
    assert train.vote_shares[1].tolist() == pytest.approx([0.2, 0.8])


def test_classes_applies_to_votes(csv_folder, tmp_path):
    votes = csv_folder / "fer2013new.csv"
    votes.write_text(votes.read_text().replace(VOTES[0], "0,0,0,0,0,0,0,10,0,0", 1))
    cli("pack", csv_folder, tmp_path / "pack", "--classes", 7)
    assert Pack(tmp_path / "pack").classes == ["neutral", "happiness"]
    assert "contempt" in (tmp_path / "pack/skipped.csv").read_text()


def test_votes_that_do_not_line_up_are_refused(csv_folder, tmp_path):
    lines = (csv_folder / "fer2013new.csv").read_text().splitlines()
    (csv_folder / "fer2013new.csv").write_text("\n".join(lines[:2] + lines[3:]))
    assert "joined by position" in refusal("pack", csv_folder, tmp_path / "pack")
    (csv_folder / "fer2013.csv").unlink()
    assert "no fer2013.csv" in refusal("pack", csv_folder, tmp_path / "pack")


def test_fer2013_alone_in_kaggles_form_compressed_or_zipped(csv_folder, tmp_path):
    (csv_folder / "fer2013new.csv").unlink()
    cli("pack", csv_folder, tmp_path / "plain")
    assert Pack(tmp_path / "plain").classes == ["happiness", "sadness"]
    rows = [f"{3 + index % 2},{usage},{pixel_text(index)}" for index, usage in enumerate(USAGES)]
    (tmp_path / "icml_face_data.csv.gz").write_bytes(
        gzip.compress("\n".join(["emotion, Usage, pixels", *rows]).encode())
    )
    for name, source in enumerate(
        [tmp_path / "icml_face_data.csv.gz", shutil.make_archive(tmp_path / "a", "zip", csv_folder)]
    ):
        cli("pack", source, tmp_path / str(name))
        assert contents(tmp_path / str(name)) == contents(tmp_path / "plain")


def test_microsofts_folders_under_both_rules(tmp_path):
    for folder in ("FER2013Train", "FER2013Valid", "FER2013Test"):
        rows = []
        for index, votes in enumerate([*VOTES[:2], "4,3,3,0,0,0,0,0,0,0", "0,0,0,0,0,0,0,0,0,10"]):
            save(picture(index, (48, 48), "L"), tmp_path / "data" / folder / f"fer{index}.png")
            rows.append(f'fer{index}.png,"(0, 0, 48, 48)",{votes}')
        (tmp_path / "data" / folder / "label.csv").write_text("\n".join(rows))
    for rule, neutral in ("majority", 1), ("plurality", 2):
        cli("pack", tmp_path / "data", tmp_path / rule, "--rule", rule)
        assert Pack(tmp_path / rule).manifest["counts"]["val"] == {"neutral": neutral, "happiness": 1}
