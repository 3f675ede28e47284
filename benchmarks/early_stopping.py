"""What early stopping saves and loses: 16 fixed trials run in full, then the scheduler replayed on them.

    python -m benchmarks.early_stopping FERPLUS_PACK OUT

The trials are random points of the default space for light.yaml, on a fixed fifth of train. The same
command again only replays.
"""

import argparse
import dataclasses
import random
import statistics

from scipy.stats import spearmanr

from benchmarks.common import LIGHT
from hla_vit.config import override, parse
from hla_vit.search import driver
from hla_vit.search.asha import VALIDATIONS, Asha, score_at
from hla_vit.search.cluster import connected
from hla_vit.search.display import live_trials
from hla_vit.search.journal import opened_journal
from hla_vit.search.resources import Resources
from hla_vit.search.sampler import suggest
from hla_vit.search.spaces import default_space
from hla_vit.search.study import Study

SETTINGS = {"train.subset": 0.2, "train.epochs": 5, "eval.test": False, "eval.every": 200 // VALIDATIONS}
TRIALS, SEEDS, ORDERS = 16, 3, 1000


def replay(asha, trials):
    """The share of steps taken and the accuracy lost, for trials that arrive one at a time."""
    seen = []
    for whole in trials:
        seen.append(trial := dataclasses.replace(whole, curve=[]))
        for point in whole.curve:
            trial.curve.append(point)
            if not asha.keeps(trial, seen):
                break
    found = max(trial.score for trial in seen if trial.step == trial.total_steps)
    return sum(t.step for t in seen) / sum(t.total_steps for t in seen), max(t.score for t in trials) - found


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data")
    parser.add_argument("out")
    study = Study(override(parse([LIGHT]), SETTINGS | vars(parser.parse_args())))
    space = default_space(study.config)
    with opened_journal(study.config.run_folder, study.identity("early stopping")) as journal:
        trials = [journal.add(study.trial(f"trial-{n}", suggest(space, [], n))) for n in range(TRIALS)]
        seeds = [journal.add(study.trial(f"default-seed{n}", {"seed": n})) for n in range(SEEDS)]
        if any(not trial.status.has_ended for trial in trials + seeds):
            with (
                connected(Resources(cpus=1)) as allocation,
                live_trials(journal, list(space)) as show,
            ):
                driver.run(
                    driver.Work(journal, study.config, "val_accuracy", iter(trials + seeds), show), allocation
                )
    asha, finals = Asha(study.config.train.warmup), [trial.score for trial in trials]
    print(f"final val accuracy: {min(finals):.2%} to {max(finals):.2%}")
    print(
        f"spread between {SEEDS} seeds: s.d. {100 * statistics.stdev(trial.score for trial in seeds):.2f} "
        "points"
    )
    for rung in asha.rungs:
        correlation = spearmanr([score_at(trial, rung) for trial in trials], finals).statistic
        print(f"rung at {rung:.0%}: rank correlation with the final score {correlation:.2f}")
    share, lost = replay(asha, trials)
    print(f"in their own order: {share:.1%} of the steps, {100 * lost:.2f} points lost")
    shares, losses = zip(
        *(replay(asha, random.Random(n).sample(trials, TRIALS)) for n in range(ORDERS)), strict=True
    )
    print(
        f"over {ORDERS} orders: {statistics.mean(shares):.1%} of the steps, "
        f"{100 * statistics.mean(losses):.2f} points lost on average and {100 * max(losses):.2f} at worst"
    )


if __name__ == "__main__":
    main()
