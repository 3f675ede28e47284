"""Fine-tuning a FERPlus `small` model on 350 new images, beside training on them from ImageNet weights.

    python -m benchmarks.fine_tuning RUN FER2013_PACK    # a pack made with --format fer2013

The new pack is FER2013's PublicTest under its own seven labels, without copies of training images.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.common import HLA_VIT, LIGHT, run
from hla_vit.data.images import from_pixels
from hla_vit.data.index import Pack
from hla_vit.evaluation.evaluate import evaluate
from hla_vit.files import read_json
from hla_vit.model.saved import load_model
from hla_vit.text import with_interval

RECIPE = [LIGHT, "--train.epochs=20", "--train.batch_size=35", "--eval.every=50", "--eval.test=false"]
LEARNING_RATES = (3e-4, 3e-3)


def new_pack(fer2013, scratch):
    source = fer2013.split("val")
    rows = np.random.RandomState(0).permutation(
        np.flatnonzero(~source.columns("copy_of_train")[0].to_numpy())
    )
    for position, (row, pixels) in enumerate(zip(rows, source.read(rows), strict=True)):
        split = "train" if position < 350 else "val" if position < 850 else "test"
        (folder := scratch / "images" / split / fer2013.classes[source.labels[row]]).mkdir(
            parents=True, exist_ok=True
        )
        from_pixels(pixels).save(folder / f"{row}.pgm")
    run(*HLA_VIT, "pack", scratch / "images", scratch / "pack")
    return Pack(scratch / "pack")


def main(trained, fer2013, scratch):
    pack = new_pack(Pack(Path(fer2013)), scratch)
    for name, start in ("ImageNet", []), ("FERPlus", ["--model.init", trained]):
        runs = {scratch / f"{name}-{lr}": lr for lr in LEARNING_RATES}
        for out, lr in runs.items():
            run(*HLA_VIT, "train", "--data", pack.folder, "--out", out, *RECIPE, f"--train.lr={lr}", *start)
        best = max(runs, key=lambda out: read_json(out / "result.json")["val"]["accuracy"])
        scores = evaluate(load_model(best), pack.split("test"), "fp32", 64)[1]
        accuracy = f"{with_interval(scores)} on {scores['count']:,} test images"
        print(f"from {name}, at learning rate {runs[best]}: {accuracy}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(*sys.argv[1:], Path(folder))
