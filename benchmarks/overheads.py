"""What surrounds the steps: a second rank, and a checkpoint.

python -m benchmarks.overheads
"""

import statistics
import tempfile
import threading
import time
from pathlib import Path

import torch

from benchmarks.common import median_seconds, metrics, noise_pack, ranks, run
from hla_vit.config import Config
from hla_vit.model.network import HlaVit
from hla_vit.training import checkpoint


def two_rank_efficiency(pack, scratch):
    rates = {}
    for count in (1, 2):
        settings = "--model.weights=none --train.threads=1 --train.compile=false"
        settings += " --train.log_every=1 --train.max_steps=6"
        settings += f" --train.batch_size={16 * count} --eval.select=last"
        run(*ranks(count), "--data", pack, "--out", scratch / f"ranks{count}", *settings.split())
        rates[count] = statistics.median(
            line["images_per_s"] for line in metrics(scratch / f"ranks{count}")[2:]
        )
    print(
        f"paper network, 16 images a rank: {rates[1]:.2f} images/s on one rank, {rates[2]:.2f} on two: "
        f"{rates[2] / rates[1] / 2:.0%}"
    )


def checkpoint_cost(scratch):
    weights = HlaVit(Config().model, 7).state_dict()
    tensors = {f"{group}/{name}": torch.clone(value) for group in "abcd" for name, value in weights.items()}
    copying = median_seconds(lambda: checkpoint.copy_to_host(tensors), 3)
    keeping = median_seconds(
        lambda: torch._foreach_copy_([tensors[f"a/{name}"] for name in weights], [*weights.values()]), 3
    )
    saved = checkpoint.Checkpoint(tensors, {"step": 1})
    writing = median_seconds(lambda: checkpoint.save(scratch / "checkpoints", saved, 1), 3)
    # How long a thread that holds Python's lock could keep the steps waiting.
    (writer := threading.Thread(target=checkpoint.save, args=(scratch / "checkpoints", saved, 1))).start()
    longest_wait = 0
    while writer.is_alive():
        longest_wait = max(longest_wait, median_seconds(lambda: time.sleep(1e-4), 1, 0))
    size = sum(tensor.nbytes for tensor in tensors.values()) / 1e6
    print(
        f"checkpoint of {size:.0f} MB: {copying:.2f} s to copy; {writing:.2f} s to write in the "
        f"background, which held up the main thread for at most {1e3 * longest_wait:.0f} ms; "
        f"keeping the best weights: {keeping:.3f} s"
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        data = noise_pack(Path(folder), 20)
        checkpoint_cost(Path(folder))
        two_rank_efficiency(data, Path(folder))
