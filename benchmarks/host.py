"""The host's time for a step of the paper's network, beside stock DDP's. It needs no GPU.

    python -m benchmarks.host

The network keeps its 21 units and 8 blocks, with so few channels and pixels that arithmetic is negligible.
What remains is Python, dispatch and the exchange, which no GPU can hide. Stock DDP gets two ready images.
Ours is the whole loop of `hla-vit train`, reading 16 images of 112 px a rank, without only the replays.

In a group of one rank, each exchange is called but sends nothing, so the wall's time is the host's. With two,
the wall adds Gloo's transfers over TCP, which NCCL leaves to the GPUs; Python's threads give the host's part.
"""

import sys
import tempfile
import threading
import time
from itertools import islice
from pathlib import Path

import numpy as np
import torch
from torch.nn import functional as F

from benchmarks.common import noise_pack, run, torchrun
from hla_vit.config import preset
from hla_vit.events import Logged, Started
from hla_vit.model import ir50
from hla_vit.model.network import HlaVit
from hla_vit.speed.cpu_graph import CpuGraph
from hla_vit.training.replicas import Replicas
from hla_vit.training.trainer import fit

TINY = {"model.weights": "none", "model.image_size": 16, "model.width": 8, "model.heads": 2}
STAGES = ((8, 3), (16, 4), (16, 14))
LOG_LINES = 20


def clocks():
    """The time by the wall, and the processor time of this rank's Python threads, which leaves out Gloo's."""
    threads = (time.pthread_getcpuclockid(thread.ident) for thread in threading.enumerate())
    return np.array([time.perf_counter(), sum(map(time.clock_gettime, threads))])


def median_interval(readings):
    return np.median(np.diff(readings, axis=0), 0)


def stock_ddp():
    network = HlaVit(preset("paper", TINY).model, 7)
    replica = torch.nn.parallel.DistributedDataParallel(network, gradient_as_bucket_view=True)
    optimizer = torch.optim.Adam(network.parameters(), 1e-5, fused=True)
    images, labels = torch.rand(2, 3, 16, 16), torch.tensor([0, 1])

    readings = []
    for _ in range(110):
        sum(F.cross_entropy(output.logits, labels) for output in replica(images).values()).backward()
        optimizer.step()
        optimizer.zero_grad()
        readings.append(clocks())
    return median_interval(readings[10:])


def ours(pack):
    settings = {
        "train.batch_size": 16 * torch.distributed.get_world_size(),
        "train.precision": "fp32",
        "train.cuda_graph": True,
        "train.threads": 1,
    }
    settings |= {
        "train.max_steps": 10**6,
        "eval.every": 10**6,
        "data": pack,
        "out": f"{pack}-{torch.distributed.get_world_size()}",
    }
    config = preset("paper", TINY | settings)
    events = fit(config)
    started = next(event for event in events if isinstance(event, Started))
    assert started.description["cuda_graph"]
    CpuGraph.replay = lambda self: None
    readings = [clocks() for _ in islice((event for event in events if isinstance(event, Logged)), LOG_LINES)]
    events.close()
    return median_interval(readings) / config.train.log_every


def one_rank(pack=None):
    ir50.STAGES["ir50"] = STAGES
    torch.distributed.init_process_group("gloo")
    Replicas.exchanges = True  # A lone rank too, as stock DDP does.
    seconds = ours(pack) if pack else stock_ddp()
    if torch.distributed.get_rank() == 0:
        print(*seconds)
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()


def main():
    with tempfile.TemporaryDirectory() as scratch:
        pack = noise_pack(Path(scratch), 100)
        for count in (1, 2):
            command = [*torchrun(count), "-m", "benchmarks.host", "rank"]
            stock, own = (1e3 * np.array(run(*command, *more).split(), float) for more in ([], [pack]))
            for clock, theirs, mine in zip(("by the wall", "Python's threads"), stock, own, strict=True):
                times = f"stock DDP {theirs:.1f} ms, ours {mine:.2f} ms"
                print(f"{count} rank(s), {clock}: {times}, or 1/{theirs / mine:.0f}")


if __name__ == "__main__":
    one_rank(*sys.argv[2:]) if sys.argv[1:] else main()
