"""Packing and loading at AffectNet's size, beside the usual torchvision loader and stock WebDataset.

    python -m benchmarks.data SCRATCH_FOLDER    # needs 16 GB there

The stand-in has AffectNet's later layout, counts and imbalance; its 224 px JPEGs are textured noise.
"""

import argparse
import io
import json
import os
import shutil
import tarfile
import time
from concurrent.futures import ProcessPoolExecutor
from itertools import islice
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
import webdataset
from PIL import Image
from torchvision import transforms

from benchmarks.common import HLA_VIT, measured, metrics, ranks
from hla_vit.cores import usable_cores
from hla_vit.data.index import Pack, sealed
from hla_vit.data.loader import TrainingLoader
from hla_vit.data.order import SampleOrder
from hla_vit.files import sha256_of

COUNTS = {"train_set": (74_874, 134_415, 25_459, 14_090, 6_378, 3_803, 24_882), "val_set": (500,) * 7}
USUAL = transforms.Compose(
    [
        transforms.Resize((112, 112)),
        transforms.RandomHorizontalFlip(),
        transforms.ToTensor(),
        transforms.Normalize([0.5] * 3, [0.5] * 3),
        transforms.RandomErasing(scale=(0.02, 0.1)),
    ]
)


def write_class(folder, label, first_id, count):
    random = np.random.RandomState(first_id + len(folder.name))
    texture = Image.fromarray(random.randint(0, 256, (400, 400, 3), np.uint8)).resize(
        (3200, 3200), Image.BICUBIC
    )
    np.save(annotation := io.BytesIO(), str(label))
    for offset, place in enumerate(random.choice(2900**2, count, replace=False).tolist()):
        left, top = divmod(place, 2900)
        texture.crop((left, top, left + 224, top + 224)).save(folder / f"images/{first_id + offset}.jpg")
        (folder / f"annotations/{first_id + offset}_exp.npy").write_bytes(annotation.getvalue())


def stand_in(root, share):
    if not root.exists():
        with ProcessPoolExecutor() as pool:
            jobs = []
            for name, counts in COUNTS.items():
                for part in ("images", "annotations"):
                    (root / name / part).mkdir(parents=True)
                for label, count in enumerate(counts):
                    jobs.append(
                        pool.submit(write_class, root / name, label, label * 10**6, round(count * share))
                    )
            for job in jobs:
                job.result()
        os.sync()
    return root


class Files(torch.utils.data.Dataset):
    def __init__(self, paths):
        self.paths = paths

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        return USUAL(Image.open(self.paths[index]).convert("RGB")), 0


def images_per_s(batches, count):
    """In this one process, by processor time, so that a reading thread is counted too."""
    next(batches)
    start = time.process_time()
    return sum(len(batch[0]) for batch in islice(batches, count)) / (time.process_time() - start)


def our_batches(pack):
    train = pack.split("train")
    return TrainingLoader(train, SampleOrder(train.labels, 128, 0, False), 26, torch.device("cpu")).batches(
        range(1001)
    )


def compare_loaders(source, pack, scratch):
    """All three from the page cache."""
    paths = sorted(source.glob("*/images/*"))[:6000]
    pack.verify()
    with tarfile.open(scratch / "jpegs.tar", "w") as tar:
        for index, path in enumerate(paths):
            tar.add(path, f"{index}.jpg")
    stock = webdataset.WebDataset(str(scratch / "jpegs.tar"), shardshuffle=False).decode("pil")
    rates = {
        "torchvision": images_per_s(iter(torch.utils.data.DataLoader(Files(paths), 128, shuffle=True)), 40),
        "WebDataset": images_per_s(iter(stock.to_tuple("jpg").map_tuple(USUAL).batched(128)), 40),
        "ours": images_per_s(our_batches(pack), 1000),
    }
    for name, rate in rates.items():
        print(f"loader, one core, {name}: {rate:,.0f} images/s (ours is {rates['ours'] / rate:.1f}x)")


def time_tenfold_index(pack, folder):
    folder.mkdir()
    for shard in pack.shard_paths:
        (folder / Path(shard).name).symlink_to(shard)
    pq.write_table(
        pa.concat_tables([pq.read_table(pack.folder / "index.parquet")] * 10), folder / "index.parquet"
    )
    manifest = sealed(pack.manifest | {"index_sha256": sha256_of(folder / "index.parquet")})
    (folder / "manifest.json").write_text(json.dumps(manifest))
    start = time.perf_counter()
    train = Pack(folder).split("train")
    train.read(SampleOrder(train.labels, 128, 0, True).rows(0))
    print(
        f"opening and ordering {len(train):,} rows, to the first batch: {time.perf_counter() - start:.1f} s"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("scratch", type=lambda text: Path(text).absolute())
    scratch = parser.parse_args().scratch
    torch.set_num_threads(1)
    shutil.rmtree(work := scratch / "hla-vit-benchmark", ignore_errors=True)
    for name, share in ("tenth", 0.1), ("whole", 1):
        source = stand_in(scratch / f"stand-in-{name}", share)
        seconds, memory = measured(*HLA_VIT, "pack", source, work / name)
        print(f"pack, {name}: {seconds:.1f} s, {memory:.2f} GB", flush=True)
    os.sync()
    paths, start = [str(path) for path in source.glob("*/images/*")], time.perf_counter()
    for _ in torch.utils.data.DataLoader(Files(paths), 128, shuffle=True, num_workers=usable_cores()):
        pass
    usual = time.perf_counter() - start
    print(
        f"one torchvision pass over {len(paths):,} files: {usual:.1f} s; packing took "
        f"{seconds / usual:.2f} of it"
    )
    pack = Pack(work / "whole")
    compare_loaders(scratch / "stand-in-tenth", Pack(work / "tenth"), work)
    print(
        "loader, one core, ours over the whole pack, cached or not: "
        f"{images_per_s(our_batches(pack), 1000):,.0f} images/s"
    )
    time_tenfold_index(pack, work / "tenfold")
    settings = "--preset=demo --model.image_size=32 --train.epochs=1 --train.batch_size=128".split()
    seconds, memory = measured(*ranks(2), "--data", pack.folder, "--out", work / "run", *settings)
    wait = np.mean([line["data_wait"] for line in metrics(work / "run")])
    size = sum(shard["bytes"] for shard in pack.manifest["shards"]) / 1e9
    print(
        f"an epoch on two ranks: {seconds:.0f} s, data wait {wait:.1%}, {memory:.2f} GB beside {size:.1f} "
        "GB of shards"
    )
    shutil.rmtree(work)


if __name__ == "__main__":
    main()
