"""Each recipe setting, and a program that takes a few steps with each: recipes.py PACK TEACHER FILE."""

import sys
from pathlib import Path

import torch

from tests.helpers import learner_and_batches, rehearse, state_of

STEPS = 4
RECIPES = {
    "adamw": {"train__accumulation": 2, "train__clip_norm": 0.5},
    "sgd": {"train__optimizer": "sgd", "train__optimizer__momentum": 0.9, "train__clip_norm": 0.5},
    "radam": {"train__optimizer": "radam", "train__schedule": "cosine"},
    "muon": {"train__optimizer": "muon"},
    "ema": {"train__ema": 0.5},
    "freeze": {"train__freeze": "backbone.stem,local_stream"},
    "freeze the backbone": {"train__freeze": "backbone"},
    "sam": {"train__sam": 0.05, "train__accumulation": 2},
    "focal": {"train__loss": "focal", "train__loss__class_weights": '{"happy": 3.0}'},
    "mix": {"augment__mixup": 0.4, "augment__cutmix": 1.0, "augment__colour": 0.3, "train__batch_size": 6},
    "drop path": {"model__backbone": "test_vit", "model__backbone_drop_path": 0.5},
    "teacher": {"train__teacher": None},
}


def settings_of(name, teacher):
    return RECIPES[name] | ({"train__teacher": str(teacher)} if name == "teacher" else {})


def trained(data, teacher, name, **changes):
    """With frozen statistics, so that the number of ranks changes nothing but the order of sums."""
    settings = settings_of(name, teacher) | {"train__batch_norm": "frozen"} | changes
    learner, batches = learner_and_batches(data, STEPS, **settings)
    assert rehearse(learner, batches) == []
    if learner.runtime.rank == learner.runtime.world_size - 1:
        batches[1].targets["classes"][-1] = torch.nan
    for step, batch in enumerate(batches):
        learner.step(batch, step, 1e-4)
    assert learner.guard.skipped == 1
    return learner


if __name__ == "__main__":
    data, teacher, file = map(Path, sys.argv[1:])
    states = {
        name: state_of(learner := trained(data, teacher, name, train__cuda_graph=True)) for name in RECIPES
    }
    if learner.runtime.is_main:
        torch.save(states, file)
    learner.runtime.close()
