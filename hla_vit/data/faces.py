"""Finds faces with YuNet, and frames them as a dataset's images are framed."""

from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from hla_vit import hub
from hla_vit.data.images import BadImage, Box
from hla_vit.errors import UserError
from hla_vit.files import sha256_of

REPOSITORY, FILE = "opencv/face_detection_yunet", "face_detection_yunet_2023mar.onnx"
SHA256 = "8f2383e4dd3cfbb4553ea8718107fc0423210dc964f9f4280604804ed2552fa4"
FRAMING_SAMPLE = 200
_MIN_SCORE, _SURE_SCORE, _SAME_FACE, _ALREADY_A_CROP = 0.6, 0.8, 0.4, 0.65
# YuNet finds faces of about 10 to 300 pixels, so a photo is tried at several sizes.
_CLOSE_UP, _SIDES, _SECOND_CHANCES = 128, (640, 1920), (256, 80)


class Face(NamedTuple):
    box: Box
    landmarks: np.ndarray
    """The eyes, the nose and the corners of the mouth, as (5, 2)."""
    score: float

    @property
    def centre(self) -> np.ndarray:
        """Without the nose, which swings with the head."""
        return self.landmarks[[0, 1, 3, 4]].mean(0)

    @property
    def height(self) -> float:
        """The steadiest of YuNet's measures of size, and one that a turned head does not shorten."""
        return self.box[3] - self.box[1]


class Framing(NamedTuple):
    """Where a dataset's faces lie, in fractions of an image's side."""

    centre_x: float
    centre_y: float
    face_height: float

    @staticmethod
    def recorded(record: dict[str, Any]) -> "Framing | None":
        return Framing(*(record[name] for name in Framing._fields)) if "face_height" in record else None

    def cut(self, image: Image.Image, face: Face) -> Image.Image:
        side, (x, y) = max(2.0, face.height / self.face_height), face.centre
        left, top = x - self.centre_x * side, y - self.centre_y * side
        square = (left, top, left + side, top + side)
        if _overlap(square, (0, 0, *image.size), of_union=True) > _ALREADY_A_CROP:
            return image
        return image.crop(square)


FER2013_FRAMING = Framing(0.5, 0.555, 1.103)
"""`measure_framing` on FERPlus's training images."""
DETECTED_FRAMING = Framing(0.5, 0.55, 0.95)
"""Of `pack --detect`: the whole face, with the forehead and chin."""


def _overlap(first: Box, second: Box, of_union: bool = False) -> float:
    width, height = (max(0, min(first[i + 2], second[i + 2]) - max(first[i], second[i])) for i in (0, 1))
    areas = [(right - left) * (bottom - top) for left, top, right, bottom in (first, second)]
    return width * height / max(1e-9, sum(areas) - width * height if of_union else min(areas))


def detector_file(given: str | None, to_do_without: str = "pass --cropped") -> Path:
    if given:
        if not (path := Path(given).expanduser()).is_file():
            raise UserError(f"--detector {given} is not a file. Give the path of {FILE}.")
        return path
    remedy = f"Give a copy of it with --detector FILE, or {to_do_without} if each image is one cropped face."
    if sha256_of(path := hub.fetch(REPOSITORY, FILE, remedy)) != SHA256:
        raise UserError(f"{path} is not the expected version of the face detector. {remedy}")
    return path


@cache
def _network(file: Path) -> Any:
    from hla_vit.data.yunet import YuNet

    try:
        return YuNet(file)
    except Exception as error:  # protobuf and onnxruntime each have types of their own.
        raise UserError(f"{file} is not a YuNet model. Give the path of {FILE}.") from error


def _detect_at(image: Image.Image, side: int, margin: int, file: Path) -> list[Face]:
    size = tuple(max(1, round(edge * side / max(image.size))) for edge in image.size)
    scaled = image.resize((size[0], size[1]), Image.Resampling.BILINEAR, reducing_gap=2)
    points, scores = _network(file).detect(scaled, margin, _MIN_SCORE)
    return [
        Face(tuple(each[:2].ravel().tolist()), each[2:], score)
        for each, score in zip(points * image.size / size, scores, strict=True)
    ]


def _close_up(image: Image.Image, file: Path) -> list[Face]:
    """With a margin, without which a face that fills its picture is missed."""
    return _detect_at(image, _CLOSE_UP, _CLOSE_UP // 4, file)


def _holds_up(face: Face, image: Image.Image, file: Path) -> bool:
    """Beside a surer face, a large but doubtful one must be found again on its own; flukes rarely are."""
    if face.score > _SURE_SCORE or not _CLOSE_UP / 2 < face.height < max(image.size) / 2:
        return True
    x, y = face.centre
    around = image.crop((x - face.height, y - face.height, x + face.height, y + face.height))
    return bool(_detect_at(around, _CLOSE_UP, 0, file))


def find_faces(image: Image.Image, file: Path) -> list[Face]:
    """The largest first."""
    longest = max(image.size)
    sides = {min(side, longest) for side in _SIDES if longest > _CLOSE_UP}
    # The small pass sees only large faces well.
    found = [face for face in _close_up(image, file) if not sides or face.height > 0.4 * longest]
    found += [face for side in sorted(sides) for face in _detect_at(image, side, 16, file)]
    for side in _SECOND_CHANCES:
        found = found or _detect_at(image, side, 32, file)
    faces: list[Face] = []
    for face in sorted(found, key=lambda face: -face.score):
        is_new = all(_overlap(face.box, other.box) < _SAME_FACE for other in faces)
        if not faces or (is_new and _holds_up(face, image, file)):
            faces.append(face)
    return sorted(faces, key=lambda face: -face.height)


def only_face(image: Image.Image, file: Path) -> Image.Image:
    """The face that a photo's label is about."""
    if not (faces := find_faces(image, file)):
        raise BadImage("no face found")
    if len(faces) > 1 and faces[1].height > 0.6 * faces[0].height:
        raise BadImage("several faces of similar size")
    return DETECTED_FRAMING.cut(image, faces[0])


def measure_framing(images: Iterable[Image.Image], file: Path) -> Framing | None:
    """From square crops of a dataset. None if most show no face."""
    found = [
        (max(_close_up(image, file), key=lambda face: face.score, default=None), image.width)
        for image in images
    ]
    places = [np.array([*face.centre, face.height]) / side for face, side in found if face]
    return Framing(*np.median(places, 0).round(3).tolist()) if 2 * len(places) > len(found) else None
