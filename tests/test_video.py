"""Videos and animated images, through `predict`."""

import csv
import io
import json
import os
import shutil
import socket
from fractions import Fraction
from itertools import islice

import av
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import hla_vit
from hla_vit.data import faces
from hla_vit.data.images import BadImage, open_image
from hla_vit.inference import video
from hla_vit.inference.tracking import Tracker
from tests.helpers import cli, picture, refusal, save


def write_video(path, images, rate=10, codec="h264", turned=0, pixel_aspect=1, **options):
    with av.open(str(path), "w", **options) as container:
        stream = container.add_stream(codec, rate)
        stream.codec_context.width, stream.codec_context.height = images[0].size
        stream.codec_context.sample_aspect_ratio = Fraction(pixel_aspect)
        if turned:
            stream.set_display_rotation(turned)
        for image in images:
            container.mux(stream.encode(av.VideoFrame.from_image(image)))
        container.mux(stream.encode())
    return path


def shades(count):
    return [Image.new("RGB", (48, 32), (8 * n,) * 3) for n in range(count)]


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.avi", "a.ts", "a.flv", "a.gif", "a.webp", "a.png"])
def test_frames_come_at_the_chosen_rate_from_every_kind_of_file(tmp_path, name):
    first, *rest = shades(25)
    if name.endswith(("gif", "webp", "png")):
        first.save(tmp_path / name, save_all=True, append_images=rest, duration=100)
    else:
        write_video(tmp_path / name, [first, *rest], codec="mpeg4" if name == "a.avi" else "h264")
    path = str((tmp_path / name).rename(tmp_path / "no extension"))
    assert video.is_video(path)
    for fps, numbers in (None, range(25)), (60, range(25)), (2, range(0, 25, 5)), (0.5, [0, 20]):
        frames = list(video.frames(path, fps))
        assert [frame.number for frame in frames] == list(numbers)
        assert [frame.time for frame in frames] == pytest.approx([n / 10 for n in numbers])
        assert [np.mean(frame.image) for frame in frames] == pytest.approx([8 * n for n in numbers], abs=3.9)


def test_frames_are_turned_and_stretched_as_a_player_shows_them(tmp_path):
    image = Image.new("RGB", (48, 32))
    image.paste("white", (0, 0, 16, 16))
    (frame,) = video.frames(str(write_video(tmp_path / "phone.mp4", [image], turned=-90, pixel_aspect=2)))
    assert frame.image.size == (32, 96) and min(frame.image.getpixel((26, 10))) > 200


def test_a_video_cannot_make_the_decoder_open_another_file_or_a_url(finished_run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_video(tmp_path / "private.ts", shades(3))
    playlist = "#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{}\n#EXT-X-ENDLIST\n"
    with socket.create_server(("127.0.0.1", 0)) as server:
        url = f"http://127.0.0.1:{server.getsockname()[1]}/a.ts"
        files = {
            "script.mp4": "ffconcat version 1.0\nfile private.ts\n",
            "local.m3u8": playlist.format("private.ts"),
            "remote.m3u8": playlist.format(url),
            "concat:private.ts": "no video",
        }
        for name, text in files.items():
            (tmp_path / name).write_text(text)
        with av.open("script.mp4") as unconfined:  # Left to itself, FFmpeg follows it.
            assert len(list(unconfined.decode(video=0))) == 3
        results = hla_vit.load(finished_run).predict([*files, url], cropped=True)
        assert [(each.is_unreadable, each.frame) for each in results] == [(True, None)] * 5
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


@pytest.mark.parametrize(("name", "options"), [("a.mkv", {}), ("a.mp4", {"movflags": "faststart"})])
def test_a_video_that_is_cut_short_gives_its_frames_and_then_says_so(tmp_path, name, options):
    path = write_video(tmp_path / name, [picture(n, (48, 32)) for n in range(60)], options=options)
    os.truncate(path, path.stat().st_size // 2)
    frames = video.frames(str(path))
    assert len(list(islice(frames, 15))) == 15
    with pytest.raises(BadImage, match=r"cut short|after frame"):
        list(frames)


def test_a_stream_holds_only_a_batch_of_a_video(finished_run, tmp_path, monkeypatch):
    converted, upright = [], video._upright
    monkeypatch.setattr(video, "_upright", lambda *arguments: converted.append(1) or upright(*arguments))
    path = write_video(tmp_path / "a.mp4", shades(30))
    assert next(hla_vit.load(finished_run).stream(path, cropped=True, batch_size=4)).frame == 0
    assert len(converted) == 4


@given(speed=st.integers(0, 30), gap=st.integers(0, 5), seed=st.integers(0, 99))
def test_tracks_survive_crossing_reordering_and_a_short_absence(speed, gap, seed):
    tracker, random = Tracker(), np.random.RandomState(seed)
    for frame in range(20):
        boxes = [(speed * frame, 100, 60, 80), (speed * (19 - frame), 130, 60, 80), (0, 400, 30, 40)]
        people = [0, 1] if 8 <= frame < 8 + gap else [0, 1, 2]
        people = random.permutation(people).tolist() if frame else people
        assert tracker.follow(frame / 10, [boxes[person] for person in people]) == people
    assert tracker.follow(3, []) == [] and tracker.follow(4, boxes[2:]) == [3]


def test_photos_keep_their_columns_and_videos_add_theirs(finished_run, tmp_path):
    save(picture(0), photo := tmp_path / "in/a.png")
    write_video(tmp_path / "in/b.mp4", shades(10))
    command = ["predict", finished_run, "--cropped"]
    assert cli(*command, photo, "--csv").splitlines()[0].endswith(",error")
    assert [*json.loads(cli(*command, photo, "--json"))] == "index path box label probabilities error".split()
    rows = list(csv.DictReader(io.StringIO(cli(*command, photo.parent, "--csv", "--fps=2"))))
    assert [(row["frame"], row["time"], row["track"]) for row in rows] == [
        *[("", "", ""), ("0", "0.0", "0"), ("5", "0.5", "0")]
    ]
    assert "0.90" in cli(*command, photo.parent) and "only to videos" in refusal(*command, photo, "--fps=2")
    assert "not a number above 0" in refusal(*command, photo, "--fps=nan")


def test_an_annotated_video_replaces_only_its_own_earlier_copy(finished_run, tmp_path):
    clip, copy = write_video(tmp_path / "a.mp4", shades(10)), tmp_path / "out/a.annotated.mp4"
    command = ["predict", finished_run, clip, "--cropped", "--annotate", copy.parent]
    for fps in (10, 5):
        cli(*command, "--fps", fps)
        times = [frame.time for frame in video.frames(str(copy))]
        assert times == pytest.approx(np.arange(fps) / fps) and os.listdir(copy.parent) == [copy.name]
    shutil.copy(clip, copy)
    assert "did not write" in refusal(*command) and copy.read_bytes() == clip.read_bytes()


def test_two_real_faces_keep_their_tracks(shared, finished_run, tmp_path, monkeypatch):
    photos, scenes = shared / "data/photos", [Image.new("RGB", (480, 320), "grey") for _ in range(8)]
    first, second = (open_image(photos / name) for name in ("astronaut.png", "grace_hopper.jpg"))
    for n, scene in enumerate(scenes[1:]):  # One grows past the other, which changes their order.
        scene.paste(first.crop((120, 30, 330, 240)).resize((100 + 20 * n,) * 2), (5 * n, 20))
        scene.paste(second.resize((200, 234)), (280, 10 * n))
    monkeypatch.setattr("torch.get_num_threads", lambda: 2)
    model = hla_vit.load(finished_run, detector=photos / faces.FILE)
    model.framing = faces.FER2013_FRAMING
    empty, *rows = model.predict(write_video(tmp_path / "a.mp4", scenes))
    assert (empty.frame, empty.error, empty.track) == (0, "no face found", None)
    assert [row.frame for row in rows] == sorted([*range(1, 8)] * 2) and rows[0].track != rows[-2].track
    assert {(row.track, row.box[0] > 280) for row in rows} == {(0, True), (1, False)}
