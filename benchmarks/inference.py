"""`predict` beside onnxruntime on our own export, and beside plain loops over photos and a video.

python -m benchmarks.inference [--preset small] [--photos FOLDER --detector FILE]
"""

import argparse
import shutil
import statistics
import tempfile
import time
from pathlib import Path

import av
import cv2
import numpy as np
import onnxruntime
import torch
from PIL import Image

import hla_vit
from benchmarks.common import median_seconds
from benchmarks.plain import PlainHlaVit
from hla_vit import hardware
from hla_vit.config import PixelFormat, preset
from hla_vit.data.faces import FER2013_FRAMING
from hla_vit.data.images import IMAGE_SUFFIXES
from hla_vit.data.transforms import prepare
from hla_vit.inference.export import export_onnx
from hla_vit.model.network import HlaVit
from hla_vit.model.saved import TrainedModel, load_model, save_model

BATCH, PHOTOS, FRAMES, FRAME_SIZE = 32, 32, 32, (1280, 720)


def compare(title, count, contenders, repeats=1, rounds=3):
    """The contenders take turns, so that a busy moment slows all of them."""
    rates = {name: [] for name in contenders}
    for turn in range(rounds):
        for name, action in contenders.items():
            time.sleep(0.1)  # Lets the previous contender's threads stop spinning.
            rates[name].append(count / median_seconds(action, repeats, 0 if turn else 1))
    medians = {name: statistics.median(values) for name, values in rates.items()}
    ours = medians.pop("predict")
    others = ", ".join(f"{name} {rate:.1f} ({ours / rate:.2f}x)" for name, rate in medians.items())
    print(f"{title}/s: predict {ours:.1f}, {others}", flush=True)


def cropped_faces(model, folder, name):
    export_onnx(load_model(folder / "model"), folder / "model.onnx")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(folder / "model.onnx", options)
    faces = np.random.RandomState(0).randint(0, 256, (BATCH, *model.model.pixels.shape), np.uint8)
    plain = PlainHlaVit(7).eval().to(model.device) if name == "paper" else None
    for batch in faces[:1], faces:
        contenders = {
            "predict": lambda batch=batch: model.predict(batch, cropped=True),
            "onnxruntime": lambda batch=batch: session.run(None, {"pixels": batch}),
        }
        if plain:
            images = torch.randn(len(batch), 3, 112, 112, device=model.device)
            contenders["plain fp32"] = lambda images=images: plain(images)[0].cpu()
        repeats = 1 if plain else max(5, 100 // len(batch))
        compare(f"in batches of {len(batch)}, faces", len(batch), contenders, repeats, rounds=5)


def detect(picture, detector):
    detector.setInputSize(picture.shape[1::-1])
    return detector.detect(picture)[1]


def plain_loop(pictures, detector, model, smaller_sides=()):
    """As one would write it: OpenCV's YuNet on each whole picture, then the network on its faces.

    `predict` also searches smaller copies, for the large faces that YuNet misses. `smaller_sides` adds that.
    """
    network, pixels = model.network, model.pixels
    for picture in pictures:
        for side in smaller_sides:
            if (scale := side / max(picture.shape)) < 1:
                detect(cv2.resize(picture, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA), detector)
        if (found := detect(picture, detector)) is None:
            continue
        colours = cv2.cvtColor(picture, cv2.COLOR_BGR2GRAY if pixels.grey else cv2.COLOR_BGR2RGB)
        crops = [
            cv2.resize(colours[top : top + height, left : left + width], (pixels.size,) * 2)
            for left, top, width, height in found[:, :4].astype(int).clip(0)
        ]
        batch = torch.from_numpy(np.stack(crops).reshape(-1, *pixels.shape))
        network.fuse(network.predict(prepare(batch, network.config.image_size))).softmax(1).tolist()


def write_video(path, photos):
    """Two photos drift past each other."""
    with av.open(path, "w") as container:
        stream = container.add_stream("h264", 24, options={"preset": "veryfast"})
        stream.codec_context.width, stream.codec_context.height = FRAME_SIZE
        first, second = (Image.open(photo).convert("RGB") for photo in (photos[0], photos[-1]))
        for number in range(FRAMES):
            scene = Image.new("RGB", FRAME_SIZE, "grey")
            scene.paste(first, (2 * number, 100))
            scene.paste(second, (700, 2 * number))
            container.mux(stream.encode(av.VideoFrame.from_image(scene)))
        container.mux(stream.encode())


def frames_of(path):
    capture = cv2.VideoCapture(str(path))
    while (frame := capture.read()[1]) is not None:
        yield frame


def with_detection(model, folder, source):
    photos = sorted(path for path in source.iterdir() if path.suffix.lower() in IMAGE_SUFFIXES)
    (album := folder / "photos").mkdir()
    for number in range(PHOTOS):
        shutil.copyfile(photo := photos[number % len(photos)], album / f"{number}-{photo.name}")
    write_video(clip := folder / "clip.mp4", photos)
    detector = cv2.FaceDetectorYN.create(str(model.detector), "", FRAME_SIZE, 0.6)
    plain = load_model(folder / "model")
    for title, count, path, pictures in (
        ("photos", PHOTOS, album, lambda: map(cv2.imread, map(str, album.iterdir()))),
        ("frames of 720p video", FRAMES, clip, lambda: frames_of(clip)),
    ):
        contenders = {
            "predict": lambda path=path: model.predict(path),
            "plain loop": lambda pictures=pictures: plain_loop(pictures(), detector, plain),
            "at our sizes": lambda pictures=pictures: plain_loop(pictures(), detector, plain, (128, 640)),
        }
        compare(title, count, contenders)


def main(folder):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--preset", default="small")
    parser.add_argument("--photos", type=Path, help="a folder of uncropped photos")
    parser.add_argument("--detector")
    options = parser.parse_args()
    config = preset(options.preset, {"model.weights": "none"}).model
    pixels = PixelFormat(112, False) if options.preset == "paper" else PixelFormat(48, True)
    trained = TrainedModel(HlaVit(config, 7), list("abcdefg"), pixels, FER2013_FRAMING._asdict(), "")
    save_model(folder / "model", trained)
    model = hla_vit.load(folder / "model", detector=options.detector)
    print(f"{hardware.describe(model.device)}, {model.precision}")
    cropped_faces(model, folder, options.preset)
    if options.photos:
        with_detection(model, folder, options.photos)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, torch.no_grad():
        main(Path(scratch))
