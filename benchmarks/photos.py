"""Accuracy through detection: a pack's faces, pasted at random places and scales into larger pictures.

python -m benchmarks.photos RUN PACK [--split test] [--detector FILE]
"""

import argparse
from itertools import groupby
from pathlib import Path

import numpy as np
from PIL import Image

import hla_vit
from hla_vit.data.faces import FRAMING_SAMPLE, measure_framing
from hla_vit.data.images import from_pixels
from hla_vit.data.index import Pack


def pasted(pixels, seed):
    """At 48 to 200 pixels, on a 480x360 background of smooth random colour."""
    random = np.random.RandomState(seed)
    picture = Image.fromarray(random.randint(0, 256, (6, 8, 3), np.uint8)).resize((480, 360), Image.BICUBIC)
    side = random.randint(48, 201)
    picture.paste(
        from_pixels(pixels).resize((side, side)), (random.randint(480 - side), random.randint(360 - side))
    )
    return picture


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("run")
    parser.add_argument("pack", type=Path)
    parser.add_argument("--split", default="test")
    parser.add_argument("--detector")
    options = parser.parse_args()
    model, pack = hla_vit.load(options.run, detector=options.detector), Pack(options.pack)
    print(
        f"recorded: {model.framing}\nmeasured: "
        f"{measure_framing(pack.split('train').sample(FRAMING_SAMPLE), model.detector)}"
    )
    split = pack.split(options.split)
    faces, truth = split.read(np.arange(len(split))), np.array(pack.classes)[split.labels]
    cropped = np.array([each.label for each in model.predict(faces, cropped=True)]) == truth
    print(f"cropped: {cropped.mean():.2%} of {len(split):,}")
    for name, pictures in ("pasted", map(pasted, faces, range(len(faces)))), ("filling their picture", faces):
        by_picture = groupby(model.stream(pictures), lambda each: each.index)
        labels = np.array([next(found).label or "" for _, found in by_picture])
        detected, correct = labels != "", labels == truth
        print(
            f"{name}: {detected.mean():.2%} detected; {correct[detected].mean():.2%} right on those "
            f"(cropped: {cropped[detected].mean():.2%}); {correct.mean():.2%} with misses counted as wrong"
        )


if __name__ == "__main__":
    main()
