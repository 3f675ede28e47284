"""Detection and framing, on real photos."""

import json
import shutil

import numpy as np
import pytest
from PIL import Image

import hla_vit
from hla_vit.data import faces
from hla_vit.data.images import open_image
from hla_vit.data.index import Pack
from tests.helpers import cli, refusal, save, train


@pytest.fixture(scope="module")
def photos(shared):
    return shared / "data/photos"


@pytest.fixture(scope="module")
def detector(photos):
    return photos / faces.FILE


def test_faces_are_found_at_any_size(photos, detector):
    for name in ("astronaut.png", "camera.png", "grace_hopper.jpg"):
        assert len(faces.find_faces(open_image(photos / name), detector)) == 1
    assert len(faces.find_faces(open_image(photos / "city.jpg"), detector)) >= 15
    astronaut = open_image(photos / "astronaut.png")
    face, enlarged = (
        faces.find_faces(image, detector)[0] for image in (astronaut, astronaut.resize((4096, 4096)))
    )
    assert np.abs(enlarged.centre / 8 - face.centre).max() < 4
    for side in (40, 2000):
        assert len(faces.find_faces(astronaut.crop(face.box).resize((side, side)), detector)) == 1


@pytest.mark.parametrize("framing", [faces.Framing(0.5, 0.55, 0.6), faces.Framing(0.45, 0.6, 1.0)])
def test_a_measured_framing_is_the_one_that_cut_the_images(photos, detector, framing):
    images = [open_image(photos / name) for name in ("astronaut.png", "grace_hopper.jpg", "camera.png")]
    crops = [framing.cut(image, faces.find_faces(image, detector)[0]) for image in images]
    assert faces.measure_framing(crops, detector) == pytest.approx(tuple(framing), rel=0.1)


def photo_folders(photos, root, transform):
    for label, name in ("happy", "astronaut.png"), ("neutral", "grace_hopper.jpg"):
        for index in range(5):
            save(transform(open_image(photos / name).rotate(6 * index - 12)), root / label / f"{index}.png")
    return root


def test_a_packs_framing_reaches_prediction(photos, detector, tmp_path):
    loose = faces.Framing(0.5, 0.5, 0.6)
    source = photo_folders(
        photos, tmp_path / "source", lambda image: loose.cut(image, faces.find_faces(image, detector)[0])
    )
    for name, options in ("recorded", ["--detector", detector]), ("measured-later", []):
        cli("pack", source, tmp_path / name, *options)
        train(tmp_path / name, tmp_path / f"{name}-run", train__max_steps=1)
        if options:
            shutil.rmtree(tmp_path / name)
        assert hla_vit.load(tmp_path / f"{name}-run", detector=detector).framing == pytest.approx(
            pytest.approx(tuple(loose), rel=0.1)
        )


def test_pack_detect_crops_as_predict_does(photos, detector, tmp_path):
    source = photo_folders(photos, tmp_path / "source", lambda image: image)
    save(Image.new("RGB", (200, 200)), source / "happy/wall.png")
    cli("pack", source, tmp_path / "pack", "--detect", "--detector", detector, "--max-skipped", 10)
    assert "no face found" in (tmp_path / "pack/skipped.csv").read_text()
    train(tmp_path / "pack", tmp_path / "run", train__max_steps=1)
    split = Pack(tmp_path / "pack").split("test")
    (crop,) = hla_vit.load(tmp_path / "run", detector=detector).crops(
        source / split.columns("source")[0][0].as_py(), False
    )
    assert np.array_equal(crop.pixels, split.read(np.array([0]))[0])


@pytest.mark.filterwarnings("ignore:This model's framing")
def test_predict_on_photos_sideways_or_empty(finished_run, photos, detector, tmp_path):
    (exif := Image.Exif())[0x0112] = 6
    Image.open(photos / "astronaut.png").rotate(90).save(tmp_path / "astronaut.png", exif=exif)
    Image.new("RGB", (300, 2)).save(tmp_path / "wall.png")
    images = [photos / "astronaut.png", tmp_path / "astronaut.png", tmp_path / "wall.png"]
    said = cli(
        "predict", finished_run, *images, "--detector", detector, "--json", "--annotate", tmp_path / "marked"
    )
    upright, sideways, wall = map(json.loads, said.splitlines())
    assert upright["box"] == sideways["box"] and upright["probabilities"] == pytest.approx(
        sideways["probabilities"]
    )
    assert wall["error"] == "no face found" and len(list((tmp_path / "marked").iterdir())) == 3
    assert "not a YuNet" in refusal("predict", finished_run, images[0], "--detector", images[0])
