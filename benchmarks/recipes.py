"""How soon each preset's recipe reaches the best val accuracy of the paper's, all on one network.

    python -m benchmarks.recipes FERPLUS_PACK OUT [--network small] [training settings]

The same command resumes. `test` is never read.
"""

import argparse
import dataclasses
import math
from pathlib import Path

from benchmarks.common import HLA_VIT, metrics, run
from hla_vit.config import preset
from hla_vit.data.cache import open_pack
from hla_vit.training.plan import Plan

VALIDATIONS = 8


def validations(recipe, options, settings):
    """`small` runs for as long as `fast`, a fifth of the paper's epochs."""
    network = dataclasses.asdict(preset(options.network).model)
    del network["flip_average"]  # It belongs to the recipe.
    changes = {f"model.{name}": value for name, value in network.items() if value is not None}
    changes |= {"train.subset": options.subset, "eval.test": False}
    changes["train.epochs"] = preset("paper" if recipe == "paper" else "fast").train.epochs
    steps = Plan(preset(recipe, changes), open_pack(options.pack)).total_steps
    changes["eval.every"] = math.ceil(steps / VALIDATIONS)
    flags = [f"--{name}={value}" for name, value in changes.items()]
    out = options.out / recipe
    run(*HLA_VIT, "train", "--data", options.pack, "--out", out, "--preset", recipe, *flags, *settings)
    return [record for record in metrics(out) if "val_accuracy" in record]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("pack")
    parser.add_argument("out", type=Path)
    parser.add_argument("--network", choices=("small", "paper"), default="small")
    parser.add_argument("--subset", type=float, default=1.0, help="the fraction of train to use")
    options, settings = parser.parse_known_args()
    target = None
    # The rate of `small` suits only its own backbone.
    for recipe in ("paper", "fast", "small")[: 3 if options.network == "small" else 2]:
        records = validations(recipe, options, settings)
        best = max(records, key=lambda record: record["val_accuracy"])
        target = target or best
        reached = next((each for each in records if each["val_accuracy"] >= target["val_accuracy"]), None)
        verdict = "never reaches the paper recipe's best"
        if reached:
            steps, seconds = (reached[name] / target[name] for name in ("step", "seconds"))
            verdict = (
                f"reaches the paper recipe's best in {steps:.0%} of its steps, {seconds:.0%} of its time"
            )
        print(f"{recipe}: best {best['val_accuracy']:.2%} at step {best['step']}; {verdict}", flush=True)


if __name__ == "__main__":
    main()
