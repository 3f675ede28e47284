"""The learning rate, as a function of the step."""

import math

from hla_vit.config import TrainConfig


def learning_rate(train: TrainConfig, step: int, total_steps: int, steps_per_epoch: int) -> float:
    """For a step counted from 0."""
    warmup = int(train.warmup * total_steps)
    if step < warmup:
        return train.lr * (step + 1) / warmup
    if train.schedule == "linear":
        return train.lr * (total_steps - step) / (total_steps - warmup)
    if train.schedule == "cosine":
        return train.lr * (1 + math.cos(math.pi * (step - warmup) / (total_steps - warmup))) / 2
    return train.lr * train.lr_decay ** (step // steps_per_epoch)


def depends_on_length(train: TrainConfig, *lengths: int) -> bool:
    """Whether runs of these lengths would take any of their common steps at different learning rates."""
    return train.schedule != "exponential" or len({int(train.warmup * steps) for steps in lengths}) > 1
