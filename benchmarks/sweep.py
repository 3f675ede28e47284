"""A sweep of twelve short runs against as many `hla-vit train` commands, at equal threads and concurrency.

python -m benchmarks.sweep
"""

import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from pathlib import Path

from benchmarks.common import HLA_VIT, noise_pack, run
from hla_vit.cores import usable_cores
from hla_vit.files import sha256_of

RATES, FLIPS, SEEDS = (1e-3, 2e-3), ("true", "false"), 3
SETTINGS = ["--preset=demo", "--train.max_steps=30", "--eval.every=30", "--train.threads=1"]


def models_in(folder):
    return sorted(map(sha256_of, folder.glob("*/model/model.safetensors")))


def main(scratch):
    settings = [f"--data={noise_pack(scratch, 20)}", *SETTINGS]

    def train(combination):
        rate, flip, seed = combination
        changes = f"--train.lr={rate}", f"--augment.flip={flip}", f"--seed={seed}"
        start = time.perf_counter()
        run(*HLA_VIT, "train", *settings, *changes, f"--out={scratch}/plain/{rate}-{flip}-{seed}")
        return time.perf_counter() - start

    start = time.perf_counter()
    with ThreadPoolExecutor(usable_cores()) as pool:
        each = list(pool.map(train, product(RATES, FLIPS, range(SEEDS))))
    plain = time.perf_counter() - start

    (grid := scratch / "grid.yaml").write_text(f"train.lr: {list(RATES)}\naugment.flip: [{', '.join(FLIPS)}]")
    options = f"--grid={grid}", f"--seeds={SEEDS}", "--cpus-per-trial=1", "--gpus-per-trial=0"
    start = time.perf_counter()
    run(*HLA_VIT, "sweep", *settings, *options, f"--out={scratch}/sweep")
    swept = time.perf_counter() - start

    models = models_in(scratch / "plain")
    assert len(set(models)) == len(each) and models == models_in(scratch / "sweep/trials")
    print(
        f"{len(each)} runs of {sum(each) / len(each):.1f} s, {usable_cores()} at once: {plain:.1f} s plain, "
        f"{swept:.1f} s as a sweep ({swept / plain:.2f}x). The models are the same, bit for bit."
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
