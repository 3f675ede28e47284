"""Training speed of the paper's network: three stock loops and our trainer, in one run on this device.

    python -m benchmarks.step [--batch N] [--ranks N] [--only a,b,d]

Each loop has processes of its own. The stock loops get their batch for free, already on the device, and use
stock DDP on several ranks. Ours reads shards, checks them and augments.
"""

import argparse
import os
import re
import statistics
import sys
import tempfile
import time
from pathlib import Path

import torch

from benchmarks.common import median_seconds, metrics, noise_pack, ranks, run, torchrun
from benchmarks.plain import PlainHlaVit, plain_loss
from hla_vit import hardware
from hla_vit.files import read_json

LOOPS = {
    "a": "plain fp32 eager loop",
    "b": "stock autocast, channels-last, fused attention and Adam",
    "c": "the same with torch.compile",
    "d": "hla-vit train, fed from shards",
}
FLOP_PER_IMAGE = 80.6e9
DEVICE = hardware.default_device()
PRECISION = hardware.resolve_precision("auto", DEVICE)
ON_GPU = DEVICE.type == "cuda"
STEPS_PER_TIMING = 10 if ON_GPU else 1
WARMUPS, TIMINGS = 3, 7


def stock_loop(name, batch):
    """One rank's images a second."""
    tuned, distributed = name != "a", "RANK" in os.environ
    if distributed:
        if ON_GPU:
            torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
        torch.distributed.init_process_group("nccl" if ON_GPU else "gloo")
    layout = torch.channels_last if tuned else torch.contiguous_format
    torch.backends.cudnn.benchmark = tuned
    network = PlainHlaVit(7, fused_attention=tuned).to(DEVICE, memory_format=layout)
    optimizer = torch.optim.Adam(network.parameters(), 4e-5, fused=tuned or None)
    if distributed:
        network = torch.nn.parallel.DistributedDataParallel(network, gradient_as_bucket_view=tuned)
    forward = torch.compile(network) if name == "c" else network
    images = torch.randn(batch, 3, 112, 112, device=DEVICE).contiguous(memory_format=layout)
    labels = torch.randint(7, (batch,), device=DEVICE)

    def steps():
        for _ in range(STEPS_PER_TIMING):
            with hardware.autocast(DEVICE, PRECISION if tuned else "fp32"):
                loss = plain_loss(*forward(images), labels)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        loss.item()

    seconds = median_seconds(steps, TIMINGS, WARMUPS if tuned else 1)
    if distributed:
        torch.distributed.destroy_process_group()
    return batch * STEPS_PER_TIMING / seconds


def time_stock(name, batch, world_size, ddp=False, timeout=None):
    """Images a second of all ranks together, each with `batch` images."""
    start = torchrun(world_size) if ddp or world_size > 1 else [sys.executable]
    command = [*start, "-m", "benchmarks.step", "--child", name, "--batch", batch]
    return world_size * float(re.search(r"images/s: (\S+)", run(*command, timeout=timeout))[1])


def time_ours(scratch, batch, world_size, *settings, timeout=None):
    """The median of each logged figure, and the run's folder."""
    pack = scratch / "pack" if (scratch / "pack").exists() else noise_pack(scratch, 300)
    out, steps = Path(tempfile.mkdtemp(dir=scratch)), STEPS_PER_TIMING
    fixed = f"--model.weights=none --train.batch_size={batch * world_size} --eval.every=100000"
    length = f"--train.log_every={steps} --train.max_steps={steps * (WARMUPS + TIMINGS)}"
    run(
        *ranks(world_size),
        "--data",
        pack,
        "--out",
        out,
        *fixed.split(),
        *length.split(),
        *settings,
        timeout=timeout,
    )
    names = ("images_per_s", "data_wait", "host_share", "utilisation", "memory_gb")
    figures = {name: statistics.median(line[name] for line in metrics(out)[WARMUPS:]) for name in names}
    return figures | {"fallbacks": read_json(out / "result.json")["fallbacks"]}, out


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--batch", type=int, default=128 if ON_GPU else 16, help="images of each rank")
    parser.add_argument("--ranks", type=int, default=1)
    parser.add_argument("--only", default="a,b,d,c", help="the loops to time")
    parser.add_argument("--child", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.child:
        speed = stock_loop(options.child, options.batch)
        if os.environ.get("RANK", "0") == "0":
            print(f"images/s: {speed}")  # Tagged, since NCCL prints here too.
        return
    peak = hardware.peak_flops(DEVICE, PRECISION) * (options.ranks if ON_GPU else 1)
    print(f"{options.ranks} x {hardware.describe(DEVICE)}, torch {torch.__version__}, batch {options.batch}")
    print(f"{PRECISION} matrix-product peak: {peak / 1e12:.2f} TFLOP/s")
    speeds = {}
    for name in options.only.split(","):
        start, note = time.perf_counter(), ""
        if name == "d":
            with tempfile.TemporaryDirectory() as scratch:
                # Compiled, as a run of the paper's length is by default.
                figures, _ = time_ours(Path(scratch), options.batch, options.ranks, "--train.compile=true")
            speeds[name] = figures["images_per_s"]
            note = " ".join([f", data wait {figures['data_wait']:.2%}", *figures["fallbacks"]])
        else:
            speeds[name] = time_stock(name, options.batch, options.ranks)
        print(
            f"({name}) {LOOPS[name]:<56} {speeds[name]:9,.2f} images/s, "
            f"{speeds[name] * FLOP_PER_IMAGE / peak:.0%} of peak{note} "
            f"[{time.perf_counter() - start:.0f} s with start-up]",
            flush=True,
        )
    if "d" in speeds:
        print(
            ", ".join(
                f"d/{name} = {speeds['d'] / speed:.2f}x" for name, speed in speeds.items() if name != "d"
            )
        )


if __name__ == "__main__":
    main()
