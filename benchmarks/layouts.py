"""Stand-ins for each layout that `pack` reads. Each writer returns the options that packing needs."""

import io
import json
import tarfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from hla_vit.packing.labels import EXPRESSIONS

NAMES = EXPRESSIONS[:7]
SIDE = 160


def textures(count, side=SIDE):
    random = np.random.RandomState(0)
    sheet = Image.fromarray(random.randint(0, 256, (150, 150, 3), np.uint8)).resize((1200, 1200))
    for place in random.choice(1000**2, count, replace=False).tolist():
        left, top = divmod(place, 1000)
        yield sheet.crop((left, top, left + side, top + side))


def jpegs(count):
    """Different images, which every layout but FER's stores as they are."""
    buffers = [io.BytesIO() for _ in range(count)]
    for image, buffer in zip(textures(count), buffers, strict=True):
        image.save(buffer, "JPEG")
    return [buffer.getvalue() for buffer in buffers]


def _write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else "\n".join(content).encode())


def _in_train(index):
    return index % 10 > 0


def ferplus(root, images):
    pixel_rows, vote_rows = ["emotion,pixels,Usage"], []
    words = np.array([str(value) for value in range(256)], object)
    for index, image in enumerate(textures(len(images), 48)):
        usage = "Training" if _in_train(index) else ("PublicTest", "PrivateTest")[index // 10 % 2]
        pixel_rows.append(f"0,{' '.join(words[np.asarray(image.convert('L')).ravel()])},{usage}")
        votes = ",".join("10" if column == index % 7 else "0" for column in range(10))
        vote_rows.append(f"{usage},fer{index:07d}.png,{votes}")
    header = "Usage,Image name,neutral,happiness,surprise,sadness,anger,disgust,fear,contempt,unknown,NF"
    _write(root / "fer2013.csv", pixel_rows)
    _write(root / "fer2013new.csv", [header, *vote_rows])


def affectnet_lists(root, images):
    rows = {"training": [], "validation": []}
    for index, image in enumerate(images):
        name = f"{index % 100}/{index:x}.jpg"
        _write(root / "Manually_Annotated_Images" / name, image)
        row = f"{name},8,8,140,140,{';'.join(['101.25'] * 136)},{index % 7},0.1,0.2"
        rows["training" if _in_train(index) else "validation"].append(row)
    header = "subDirectory_filePath,face_x,face_y,face_width,face_height,facial_landmarks,expression"
    for name, lines in rows.items():
        _write(root / f"{name}.csv", [f"{header},valence,arousal", *lines])


def affectnet_arrays(root, images):
    for index, image in enumerate(images):
        folder = root / ("train_set" if _in_train(index) else "val_set")
        np.save(label := io.BytesIO(), str(index % 7))
        _write(folder / f"images/{index}.jpg", image)
        _write(folder / f"annotations/{index}_exp.npy", label.getvalue())


def rafdb(root, images):
    stems = [f"{'train' if _in_train(index) else 'test'}_{index:05d}" for index in range(len(images))]
    for stem, image in zip(stems, images, strict=True):
        _write(root / f"basic/Image/aligned/{stem}_aligned.jpg", image)
    lines = [f"{stem}.jpg {1 + index % 7}" for index, stem in enumerate(stems)]
    _write(root / "basic/EmoLabel/list_patition_label.txt", lines)


def folders(root, images):
    for index, image in enumerate(images):
        _write(root / NAMES[index % 7] / f"{index}.jpg", image)


def table(root, images):
    for index, image in enumerate(images):
        _write(root / f"photos/{index}.jpg", image)
    rows = [f"photos/{index}.jpg,{NAMES[index % 7]}" for index in range(len(images))]
    _write(root / "labels.csv", ["path,label", *rows])


def parquet(root, images):
    columns = {
        "image": [{"bytes": image, "path": f"{index}.jpg"} for index, image in enumerate(images)],
        "label": [index % 7 for index in range(len(images))],
    }
    metadata = json.dumps({"info": {"features": {"label": {"names": NAMES, "_type": "ClassLabel"}}}})
    root.mkdir()
    rows = pa.table(columns).replace_schema_metadata({"huggingface": metadata})
    pq.write_table(rows, root / "train-00000-of-00001.parquet", row_group_size=100)


def yolo(root, images):
    for index, image in enumerate(images):
        folder = root / ("train" if _in_train(index) else "valid")
        _write(folder / f"images/{index}.jpg", image)
        _write(folder / f"labels/{index}.txt", [f"{index % 7} 0.5 0.5 0.9 0.9"])
    _write(root / "data.yaml", [f"names: [{', '.join(NAMES)}]"])


def webdataset(root, images):
    root.mkdir()
    with tarfile.open(root / "train-0.tar", "w") as tar:
        for index, image in enumerate(images):
            for suffix, content in ("jpg", image), ("cls", b"%d" % (index % 7)):
                member = tarfile.TarInfo(f"{index}.{suffix}")
                member.size = len(content)
                tar.addfile(member, io.BytesIO(content))
    return ["--labels", ",".join(NAMES)]


LAYOUTS = (ferplus, affectnet_lists, affectnet_arrays, rafdb, table, parquet, yolo, webdataset, folders)
