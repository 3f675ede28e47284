import pytest

from tests.helpers import cli, contents, index_of, picture, refusal, save

ROWS = [(f"photos/p{index}.png", ("happy", "sad", "pain")[index % 3]) for index in range(18)]
CLEAN = "path,label\n" + "".join(f"{path},{label}\n" for path, label in ROWS)


@pytest.fixture
def root(tmp_path):
    for seed, (path, _) in enumerate(ROWS):
        save(picture(seed), tmp_path / "source" / path)
    return tmp_path / "source"


def pack_of(root, text, *options):
    (root / "labels.csv").write_text(text, newline="")
    cli("pack", root / "labels.csv", root.parent / "pack", "--overwrite", *options)
    return contents(root.parent / "pack")


def refusal_of(root, text, *options):
    (root / "labels.csv").write_text(text)
    return refusal("pack", root, root.parent / "refused", *options)


@pytest.mark.parametrize(
    "change",
    [
        lambda text: text.replace(",", ";"),
        lambda text: text.replace(",", "\t"),
        lambda text: text.replace(",", " , "),
        lambda text: "\ufeff" + text,
        lambda text: text.replace("\n", "\r\n"),
        lambda text: text.replace("\n", "\n\n,\n"),
        lambda text: "Faces of study 3, exported today\n\n" + text,
        lambda text: "Image labels,\n" + text,
        lambda text: "sep=;\n" + text.replace(",", ";"),
        str.upper,
        lambda text: text.replace("/", "\\"),
        lambda text: text.replace("photos/", "./photos/"),
        lambda text: text.replace("photos/", ""),
        lambda text: text.partition("\n")[2],
        lambda text: text.replace("path,label", "Foto,Gefühl"),
        lambda text: text.replace(",", " "),
        lambda text: text.replace(",", "   ").partition("\n")[2],
        lambda text: text.replace(".png", ""),
        lambda text: text.replace("photos/", "D:\\study\\photos\\"),
        lambda text: text.replace("photos/", "source/photos/"),
        lambda text: "".join(
            f'"{line.split(",")[1]}","{line.split(",")[0]}"\n' for line in text.splitlines()
        ),
    ],
)
def test_a_file_as_people_save_it_gives_the_same_pack(root, change):
    assert pack_of(root, change(CLEAN)) == pack_of(root, CLEAN)


def test_columns_that_are_not_evident_must_be_named(root):
    for header in ("file,label,emotion", "shot,first,second"):
        text = header + "\n" + "".join(f"{path},x,{label}\n" for path, label in ROWS)
        assert "--label-column" in refusal_of(root, text)
        for column in (header.split(",")[2], 3):
            assert pack_of(root, text, "--label-column", column) == pack_of(root, CLEAN)


def test_a_split_column_and_images_elsewhere(root, tmp_path):
    rows = [
        f"{path[7:]},{label},{'Validation' if index > 14 else 'train'}"
        for index, (path, label) in enumerate(ROWS)
    ]
    (table := tmp_path / "list.tsv").write_text("\n".join(["Image,Class,Set", *rows]).replace(",", "\t"))
    cli("pack", table, tmp_path / "pack", "--images", root / "photos")
    assert [row["split"] for row in index_of(tmp_path / "pack")] == ["train"] * 15 + ["val"] * 3


def test_bare_numbers_need_their_names(root):
    numbered = CLEAN.replace("happy", "1").replace("sad", "2.0").replace("pain", "3")
    assert "--labels" in refusal_of(root, numbered)
    assert pack_of(root, numbered, "--labels", "1=happy,2=sad,3=pain") == pack_of(root, CLEAN)


def test_rows_that_conflict_count_as_unusable_and_repeats_do_not(root):
    assert "line 20" in refusal_of(root, CLEAN + "photos/p0.png,sad\n")
    assert b"conflict" in pack_of(root, CLEAN + "photos/p0.png,sad\n", "--max-skipped", 10)["skipped.csv"]
    twice = pack_of(root, CLEAN + CLEAN)
    assert twice["index.parquet"] == pack_of(root, CLEAN)["index.parquet"]
    assert twice["skipped.csv"].count(b"repeat") == 18


def test_a_row_of_totals_and_a_blank_label_make_no_class(root):
    text = CLEAN.replace("p0.png,happy", "p0.png,N/A").replace("sad", "Sad.") + "Total,18\n"
    listed = pack_of(root, text, "--max-skipped", 10)["skipped.csv"]
    assert b"no label" in listed and b"name no image" in listed
    assert {row["label"] for row in index_of(root.parent / "pack")} == {"happiness", "sadness", "pain"}


def test_text_that_is_not_utf8_is_refused(root):
    (root / "labels.csv").write_text(CLEAN, "utf-16")
    assert "UTF-8" in refusal("pack", root, root.parent / "pack")


def test_a_contradiction_with_the_folders_is_the_users_to_settle(tmp_path):
    root, rows = tmp_path / "source", []
    for seed in range(12):
        folder = ("anger", "happy")[seed % 2]
        save(picture(seed), root / folder / f"{seed}.png")
        rows.append(f"{seed},{folder}/{seed}.png,{'happy' if seed == 0 else folder},0.8")
    assert "anger/0.png is listed as happiness" in refusal_of(root, "\n".join([",pth,label,relFCs", *rows]))
    for trust, label in ("table", "happiness"), ("folders", "anger"):
        cli("pack", root, tmp_path / trust, "--trust", trust)
        assert index_of(tmp_path / trust)[0]["label"] == label


def test_accents_match_however_they_are_encoded(root):
    (root / "photos/p0.png").rename(root / "photos/Zoe\u0308.png")
    pack_of(
        root, CLEAN.replace("p0", "zo\u00eb").replace("pain", "ge\u0302ne", 1).replace("pain", "g\u00eane")
    )
    rows = index_of(root.parent / "pack")
    assert len(rows) == 18 and {row["label"] for row in rows} == {"happiness", "sadness", "g\u00eane"}
