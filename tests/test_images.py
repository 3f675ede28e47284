import os
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, TiffImagePlugin

from hla_vit.config import PixelFormat
from hla_vit.data.images import BadImage, open_image, to_pixels
from tests.helpers import encoded, finish, picture, start

FORMAT = PixelFormat(24, grey=False)
COLOUR, GREY = picture(0), picture(0, mode="L")
PALETTE = COLOUR.quantize(16)


@pytest.mark.parametrize(
    ("image", "kind", "expected"),
    [
        (GREY, "PNG", GREY),
        (PALETTE, "GIF", PALETTE),
        (COLOUR.convert("RGBA"), "PNG", COLOUR),
        (Image.new("RGBA", (24, 24), (9, 9, 9, 0)), "PNG", Image.new("RGB", (24, 24), "white")),
        (COLOUR.convert("CMYK"), "TIFF", COLOUR),
        (Image.fromarray(np.asarray(GREY).astype(np.uint16) * 257), "PNG", GREY),
        (Image.fromarray(np.asarray(GREY).astype(np.float32) / 255), "TIFF", GREY),
        (COLOUR, "BMP", COLOUR),
    ],
)
def test_any_mode_under_any_extension(tmp_path, image, kind, expected):
    (path := tmp_path / "face.jpg").write_bytes(encoded(image, kind))
    assert np.array_equal(to_pixels(open_image(path), FORMAT), np.asarray(expected.convert("RGB")))


@pytest.mark.parametrize(("orientation", "turn"), [(3, 180), (6, 90), (8, 270)])
def test_exif_rotation_is_undone(tmp_path, orientation, turn):
    (exif := Image.Exif())[0x0112] = orientation
    COLOUR.rotate(turn).save(tmp_path / "face.png", exif=exif)
    assert np.array_equal(open_image(tmp_path / "face.png"), COLOUR)


def test_an_oversized_image_is_refused_from_its_header():
    with pytest.raises(BadImage, match="megapixels"):
        open_image(b"P5 10000 10000 255\n")


@given(st.sampled_from(["JPEG", "PNG", "BMP"]), st.floats(0, 0.8))
def test_a_truncated_image_is_never_half_used(kind, share):
    content = encoded(COLOUR, kind)
    with pytest.raises(BadImage):
        open_image(content[: int(share * len(content))])


@given(st.integers(1, 300), st.integers(1, 300), st.booleans(), st.integers(0, 255))
def test_any_shape_keeps_its_brightness(width, height, grey, level):
    pixels = to_pixels(Image.new("RGB", (width, height), (level,) * 3), PixelFormat(24, grey))
    assert pixels.shape == (24, 24, 1 if grey else 3) and (pixels == level).all()


@pytest.mark.parametrize("side", [96, 100])
def test_shrinking_is_antialiased(side):
    stripes = Image.fromarray(np.tile(np.array([0, 255], np.uint8), (side, side // 2)))
    assert np.abs(to_pixels(open_image(encoded(stripes)), FORMAT) - 127.5).max() < 20


@pytest.mark.parametrize("kind", ["GIF", "TIFF", "WEBP", "PNG"])
def test_one_of_several_frames_is_never_used(tmp_path, kind):
    COLOUR.save(tmp_path / "clip", kind, save_all=True, append_images=[picture(1)])
    with pytest.raises(BadImage, match="several frames"):
        open_image(tmp_path / "clip")


def test_a_cameras_preview_is_not_a_second_frame(tmp_path):
    preview = picture(1, (8, 8))
    COLOUR.save(tmp_path / "a.jpg", "MPO", save_all=True, append_images=[preview])
    assert open_image(tmp_path / "a.jpg").size == COLOUR.size
    with TiffImagePlugin.AppendingTiffWriter(tmp_path / "a.tif", new=True) as pages:
        for page, subfile_type in (preview, 1), (COLOUR, 0):
            page.save(pages, "TIFF", tiffinfo={254: subfile_type})
            pages.newFrame()
    assert np.array_equal(open_image(tmp_path / "a.tif"), COLOUR)


def test_a_pipe_is_refused_without_waiting(tmp_path):
    os.mkfifo(tmp_path / "pipe.png")
    with pytest.raises(BadImage, match="regular file"):
        open_image(tmp_path / "pipe.png")


def test_running_out_of_memory_is_not_blamed_on_the_image(tmp_path):
    Image.new("1", (8000, 8000)).save(tmp_path / "large.png")
    program = (
        "import psutil, resource, sys\n"
        "from hla_vit.data.images import open_image\n"
        "resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 30_000_000, -1))\n"
        "open_image(sys.argv[1])"
    )
    output = finish(start(sys.executable, "-c", program, tmp_path / "large.png"), code=1)
    assert "UserError: Ran out of memory" in output and "BadImage" not in output
