"""Every command, from start to exit, on a small and a large input, with its peak private memory.

    python -m benchmarks.width [--only pack,model,search]    # needs 4 GB of temporary space

The images are textured noise and the weights random, so it needs no network and no dataset.
"""

import argparse
import shutil
import sys
import tempfile
from pathlib import Path

from benchmarks import layouts
from benchmarks.common import HLA_VIT, measured, run
from hla_vit import hardware
from hla_vit.cores import usable_cores

SOURCE_SIZES = (200, 20_000)
PRESETS = ("small", "paper")
SHORT_RUN = "--model.weights=none --train.batch_size=8 --train.log_every=1 --eval.test=false".split()
TRIALS = 3


def row(name, *results):
    cells = (f"{seconds:.1f} s, {memory:.2f} GB" for seconds, memory in results)
    print(f"| {name} | {' | '.join(cells)} |", flush=True)


def heading(*columns):
    print(f"\n| | {' | '.join(columns)} |\n|---|{'---:|' * len(columns)}")


def time_packing(scratch):
    heading(*(f"{count:,} images" for count in SOURCE_SIZES))
    images = layouts.jpegs(max(SOURCE_SIZES))
    for write in layouts.LAYOUTS:
        results = []
        for count in SOURCE_SIZES:
            options = write(source := scratch / "source", images[:count]) or []
            results.append(measured(*HLA_VIT, "pack", source, scratch / str(count), "--overwrite", *options))
            shutil.rmtree(source)
        row(f"`pack`, {write.__name__.replace('_', ' ')}", *results)
    row("`verify`", *(measured(*HLA_VIT, "verify", scratch / str(count)) for count in SOURCE_SIZES))


def model_commands(scratch, preset):
    """Each command's name and measurement, for one network."""
    out, face = scratch / preset, next((scratch / "faces").glob("*/*"))
    train = [*HLA_VIT, "train", "--data", scratch / "pack", "--out", out, "--preset", preset, *SHORT_RUN]
    train += ["--train.max_steps=3", "--train.checkpoint_every=1"]
    yield "`train`, to the end of the first step and checkpoint", measured(*train, until="step 1/")
    for last in (out / "result.json", max((out / "checkpoints").iterdir())):
        last.unlink()
    yield "`train`, to resume", measured(*train, until="Resuming")
    for name, arguments in {
        "`eval`, 21 images": ["eval", out],
        "`eval`, 158 images": ["eval", out, "--split=train"],
        "`predict`, one face": ["predict", out, face, "--cropped"],
        "`predict`, 200 faces": ["predict", out, scratch / "faces", "--cropped"],
        "`explain`, one face": ["explain", out, face, "--cropped", "--out", out / "figure.png"],
        "`explain`, 28 faces": ["explain", out, face.parent, "--cropped", "--out", out / "figure.png"],
        "`export`": ["export", out, out / "model.onnx"],
    }.items():
        yield name, measured(*HLA_VIT, *arguments)


def time_models(scratch):
    heading(*(f"`{preset}`" for preset in PRESETS))
    for results in zip(*(model_commands(scratch, preset) for preset in PRESETS), strict=True):
        row(results[0][0], *(result for _, result in results))


def time_search(scratch):
    heading(f"{TRIALS} runs of `train`", f"`search --trials {TRIALS}`")
    settings = ["--data", scratch / "pack", "--preset=small", *SHORT_RUN, "--train.max_steps=10"]
    alone = [measured(*HLA_VIT, "train", *settings, "--out", scratch / f"run{n}") for n in range(TRIALS)]
    search = [*HLA_VIT, "search", *settings, "--out", scratch / "search", "--no-early-stopping"]
    row(
        "Ten steps of `small`, one at a time",
        (sum(seconds for seconds, _ in alone), max(memory for _, memory in alone)),
        measured(*search, f"--trials={TRIALS}", f"--cpus-per-trial={usable_cores()}"),
    )


def main():
    parts = {"pack": time_packing, "model": time_models, "search": time_search}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--only", default=",".join(parts))
    chosen = parser.parse_args().only.split(",")
    print(hardware.describe(hardware.default_device()))
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        layouts.folders(scratch / "faces", layouts.jpegs(200))
        run(*HLA_VIT, "pack", scratch / "faces", scratch / "pack")
        heading("Floor")
        row("Python importing torch", measured(sys.executable, "-c", "import torch"))
        for name in chosen:
            parts[name](scratch)


if __name__ == "__main__":
    main()
