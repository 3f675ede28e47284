"""Groups, near copies and the splits that are carved around them."""

import io
import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageDraw, ImageEnhance

from hla_vit.packing.copies import LOOKS, find_copies, looks_of
from hla_vit.packing.drawn_faces import draw_face, random_features
from hla_vit.packing.holdout import Holdout
from tests.helpers import save
from tests.sources import Packed, grid, images, noise, refused, write

TWO = ("happy", "sad")


def photo(name):
    return noise(name, (12, 12)).resize((48, 48), Image.BICUBIC)


def recompressed(image):
    image.save(buffer := io.BytesIO(), "JPEG", quality=60)
    return Image.open(buffer)


CHANGES = [
    recompressed,
    lambda image: image.resize((70, 70)),
    lambda image: ImageEnhance.Brightness(image).enhance(1.15),
    lambda image: image.crop((1, 0, 48, 48)),
    lambda image: image.convert("L"),
]


def clusters_of(pictures):
    looks = np.frombuffer(b"".join(looks_of(image.convert("L"), image) for image in pictures), LOOKS)
    return find_copies(np.arange(len(pictures)), looks)


@pytest.mark.parametrize("count", [50, 3000], ids=["all pairs", "hashed"])
def test_near_copies_are_found_and_nothing_else(count):
    originals = [photo(n) for n in range(count)]
    clusters = clusters_of(originals + [CHANGES[n % 5](originals[n]) for n in range(50)])
    assert np.array_equal(clusters[:50], clusters[count:]) and len(set(clusters)) == count


@pytest.mark.parametrize(
    "draw",
    [
        lambda n: draw_face(random_features("happiness", random := np.random.RandomState(n)), random),
        lambda n: Image.new("RGB", (20, 20), (n % 256, n // 256, 0)),
        noise,
    ],
    ids=["drawn", "flat", "noise"],
)
def test_unrelated_images_are_not_lumped_together(draw):
    clusters = clusters_of([draw(n) for n in range(600)])
    assert len(set(clusters)) >= 590


def test_near_copies_in_given_splits_are_counted(tmp_path):
    for n in range(10):
        save(photo(n), tmp_path / f"source/train/{TWO[n % 2]}/{n}.png")
        save(CHANGES[n](photo(n)) if n < 5 else photo(-n), tmp_path / f"source/val/{TWO[n % 2]}/{n}.png")
    packed = Packed(tmp_path / "source")
    assert "5 of 10 val images are copies of training images (0 exact, 5 near)" in packed.said
    assert sum(row["copy_of_train"] for row in packed.rows) == 5


@settings(max_examples=15)
@given(
    st.lists(st.tuples(st.integers(0, 2), st.integers(0, 30), st.none() | st.integers(0, 11)), max_size=40),
    st.integers(0, 99),
)
def test_no_group_or_near_copy_crosses_a_carved_split(tmp_path_factory, extras, seed):
    root, classes = tmp_path_factory.mktemp("case") / "source", ("happy", "sad", "fear")
    # Each face is its class, its person, and the picture that it is a copy of. Three people stay apart.
    faces = [(label, f"apart{person}", None) for label in range(3) for person in range(3)] + extras
    for n, (_, _, original) in enumerate(faces):
        save(photo(f"own{n}") if original is None else CHANGES[n % 4](photo(original)), root / f"{n}.png")
    rows = [f"{n}.png,{classes[label]},{person}" for n, (label, person, _) in enumerate(faces)]
    packed = Packed(write(root / "labels.csv", ["image,label,Subject ID", *rows]).parent, "--seed", seed)
    assert packed.keeps_together(lambda name: faces[int(name[:-4])][1])
    assert packed.keeps_together(
        lambda name: name if (copied := faces[int(name[:-4])][2]) is None else copied
    )
    assert all(all(counts.values()) for counts in packed.manifest["counts"].values())


def carve(units_and_labels, seed, balanced=False, fraction=0.1):
    units, labels = np.array(units_and_labels).T
    sizes = {str(label): int(size) for label, size in enumerate(np.bincount(labels)) if size}
    holdout = Holdout(("val", "test"), sizes, fraction, balanced, seed)
    return holdout.carve(labels, np.array([holdout.draw(unit) for unit in units.tolist()]), units)


@settings(max_examples=80)
@given(
    st.lists(st.tuples(st.integers(0, 5), st.integers(0, 3)), min_size=1, max_size=25),
    st.integers(0, 99),
    st.booleans(),
)
def test_each_class_is_in_as_many_splits_as_any_carving_allows(faces, seed, balanced):
    def presence(sides):
        pairs = {(side, label) for side, (_, label) in zip(sides, faces, strict=True)}
        return sum(side == 0 for side, _ in pairs), len(pairs)

    every = ([sides[unit] for unit, _ in faces] for sides in itertools.product(range(3), repeat=6))
    assert presence(carve(faces, seed, balanced)) == max(map(presence, every))


@given(st.integers(3, 400), st.integers(1, 400), st.integers(0, 99))
def test_adding_images_takes_none_out_of_train(count, added, seed):
    faces = [(n, n % 2) for n in range(100 + count + added)]
    before, after = carve(faces[: 100 + count], seed), carve(faces, seed)
    assert not after[: len(before)][before == 0].any()


def test_a_carved_split_is_stable_under_new_files_copies_names_and_sizes(tmp_path):
    root = tmp_path / "source"
    for n in range(120):
        save(photo(n), root / TWO[n % 2] / f"{n + 100}.png")
    trained = {row["original"] for row in Packed(root).rows if row["split"] == "train"}
    for n in range(120):
        (root / TWO[n % 2] / f"{n + 100}.png").rename(root / TWO[n % 2] / f"{900 - n}.png")
    for n in range(20):
        save(photo(f"new{n}"), root / TWO[n % 2] / f"{n}.png")
        save(recompressed(photo(n)), root / TWO[n % 2] / f"{n + 50}.png")
    assert trained <= {row["original"] for row in Packed(root, "--size", 32).rows if row["split"] == "train"}


def test_unnamed_clips_are_held_out_whole_and_in_proportion(tmp_path):
    for n in range(240):
        save(CHANGES[n % 4](photo(n // 4)), tmp_path / "source" / TWO[n // 4 % 2] / f"{n}.png")
    packed = Packed(tmp_path / "source")
    assert packed.keeps_together(lambda name: int(name.split("/")[1][:-4]) // 4) and packed.sizes == [
        192,
        24,
        24,
    ]


PEOPLE = ("Jane_Doe", "John_Roe", "Ann_Lee", "Bo_Li", "Cy_Ng")


@pytest.mark.parametrize(
    ("template", "options"),
    [
        ("{person}/{label}/{n}.png", []),
        ("{label}/{person}/{n}.png", []),
        ("lab{n}/S{number}/{label}/1.png", []),
        ("{label}/{person}_{n:04d}.png", []),
        ("{label}/{person} {label} ({n}).png", []),
        ("{label}/subject{number}.take{n}x.png", []),
        ("{label}/x{number}x_jpg.rf.{n}f.png", []),
        ("{label}/{n}-{person}.png", ["--group-pattern", r"\d-(\w+)"]),
    ],
)
def test_where_groups_come_from(tmp_path, template, options):
    people = {
        template.format(person=person, number=number, label=label, n=n): person
        for number, person in enumerate(PEOPLE)
        for label in TWO
        for n in range(3)
    }
    packed = Packed(images(tmp_path / "source", people), *options)
    assert packed.keeps_together(people.get) and "There are 5 groups" in packed.said
    assert Packed(tmp_path / "source", "--no-groups").manifest["groups"] is None


@pytest.mark.parametrize(
    "template",
    [
        "{0}/{0}_{1:03d}.png",
        "{0}/IMG_{1}.png",
        "{0}/shot{1}.png",
        "{0}/{0}pics/{1}.png",
        "{0}/{0}ish-{1}.png",
    ],
)
def test_a_counter_is_not_a_group(tmp_path, template):
    assert "No groups" in Packed(images(tmp_path / "source", grid(template, (*TWO, "fear"), range(6)))).said


def test_people_in_one_studio_are_still_divided(tmp_path):
    for person, (label, backdrop) in itertools.product(range(20), itertools.product(TWO, "abc")):
        shot = Image.blend(photo(label + backdrop), photo((person, label, backdrop)), 0.29)
        save(shot, tmp_path / f"source/S{person}/{label}/{backdrop}.png")
    packed = Packed(tmp_path / "source")
    assert packed.keeps_together(lambda name: name.split("/")[0]) and packed.sizes[0] >= 60


def test_a_long_clip_among_look_alikes_is_one_picture_but_a_style_is_not():
    def drawing(ground, skin, speck=0):
        image = Image.new("L", (48, 48), ground)
        ImageDraw.Draw(image).ellipse((6, 4, 42, 44), skin)
        image.putpixel((speck, 0), 255)
        return image

    style = [drawing(ground, skin) for ground in range(0, 60, 3) for skin in range(200, 250, 3)]
    clusters = clusters_of([drawing(100, 170, speck) for speck in range(30)] + style)
    assert len(set(clusters[:30])) == 1 and len(set(clusters[30:])) == len(style)


def test_too_few_people_to_split(tmp_path):
    root = images(
        tmp_path / "source", [*grid("S01/happy/{}.png", range(4)), *grid("S02/sad/{}.png", range(4))]
    )
    assert "--no-groups" in refused(root)
    assert all(Packed(root, "--no-groups").sizes)


def test_people_shared_by_the_sources_splits_are_counted(tmp_path):
    root = images(
        tmp_path / "source",
        grid("train/{}/S{}/1.png", TWO, range(5)) + grid("val/{}/S{}/2.png", TWO, (3, 4, 5)),
    )
    assert "2 of the 3 groups in the source's val" in Packed(root).said
    assert Packed(root, "--resplit").keeps_together(lambda name: name.split("/")[2])
