"""Training speed of the paper's network: three stock loops and our trainer, in one run on this device.

    python -m benchmarks.step [--batch N] [--only a,b,d]

Each loop has a process of its own. The stock loops get their batch for free, already on the device;
ours reads shards, checks them and augments.
"""

import argparse
import statistics
import sys
import tempfile
import time
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).parents[1]))

from benchmarks.common import HLA_VIT, median_seconds, metrics, noise_pack, run
from benchmarks.plain import PlainHlaVit, plain_loss
from hla_vit import hardware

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


def repeated(action):
    def timing():
        for _ in range(STEPS_PER_TIMING):
            action()
        if ON_GPU:
            torch.cuda.synchronize()

    return timing


def peak_flops():
    side = 8192 if ON_GPU else 2048
    left, right = torch.randn(2, side, side, dtype=hardware.DTYPES[PRECISION], device=DEVICE)
    return 2 * side**3 * STEPS_PER_TIMING / median_seconds(repeated(lambda: left @ right.T), 15, WARMUPS)


def stock_loop(name, batch):
    tuned = name != "a"
    layout = torch.channels_last if tuned else torch.contiguous_format
    torch.backends.cudnn.benchmark = tuned
    network = PlainHlaVit(7, fused_attention=tuned).to(DEVICE, memory_format=layout)
    optimizer = torch.optim.Adam(network.parameters(), 4e-5, fused=tuned or None)
    forward = torch.compile(network) if name == "c" else network
    images = torch.randn(batch, 3, 112, 112, device=DEVICE).contiguous(memory_format=layout)
    labels = torch.randint(7, (batch,), device=DEVICE)

    def step():
        with hardware.autocast(DEVICE, PRECISION if tuned else "fp32"):
            loss = plain_loss(*forward(images), labels)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return batch * STEPS_PER_TIMING / median_seconds(repeated(step), TIMINGS, WARMUPS if tuned else 1)


def our_loop(batch):
    with tempfile.TemporaryDirectory() as scratch:
        pack, out, steps = noise_pack(Path(scratch), 100), Path(scratch) / "run", STEPS_PER_TIMING
        # Compiled, as a run of the paper's length is by default.
        settings = f"--model.weights=none --train.compile=true --train.batch_size={batch} --eval.every=100000"
        length = f"--train.log_every={steps} --train.max_steps={steps * (WARMUPS + TIMINGS)}"
        run(*HLA_VIT, "train", "--data", pack, "--out", out, *settings.split(), *length.split())
        timed = metrics(out)[WARMUPS:]
    return (statistics.median(line[name] for line in timed) for name in ("images_per_s", "data_wait"))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--batch", type=int, default=128 if ON_GPU else 16)
    parser.add_argument("--only", default="a,b,d,c", help="the loops to time")
    parser.add_argument("--child", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.child:
        return print(stock_loop(options.child, options.batch))
    peak = peak_flops()
    print(f"{hardware.describe(DEVICE)}, torch {torch.__version__}, batch {options.batch}")
    print(
        f"{PRECISION} matrix-product peak: {peak / 1e12:.2f} TFLOP/s, or {peak / FLOP_PER_IMAGE:,.1f} "
        "images/s"
    )
    rates = {}
    for name in options.only.split(","):
        start, note = time.perf_counter(), ""
        if name == "d":
            rates[name], wait = our_loop(options.batch)
            note = f", data wait {wait:.2%}"
        else:
            rates[name] = float(run(sys.executable, __file__, "--child", name, "--batch", options.batch))
        print(
            f"({name}) {LOOPS[name]:<56} {rates[name]:9,.2f} images/s, "
            f"{rates[name] * FLOP_PER_IMAGE / peak:.0%} of peak{note} [{time.perf_counter() - start:.0f} s "
            "with start-up]",
            flush=True,
        )
    if "d" in rates:
        print(
            ", ".join(f"d/{name} = {rates['d'] / rate:.2f}x" for name, rate in rates.items() if name != "d")
        )


if __name__ == "__main__":
    main()
