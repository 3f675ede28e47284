"""What a search may vary."""

import json
import warnings
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution

from hla_vit.config import Config, flatten, override
from hla_vit.errors import UserError, first_line
from hla_vit.yaml_files import read_yaml

Space = dict[str, BaseDistribution]
FIXED = (
    *("data", "out", "preset", "train.folds", "train.fold", "train.include_val"),
    *("eval.test", "eval.best_on_test", "eval.select"),
)
_RANGE_KEYS = {"low", "high", "log", "step"}
_FORM = "Write `train.lr: {low: 1e-5, high: 1e-3, log: true}` or `model.depth: [2, 4, 8]`."
# Each of these settings has an effect only while another has a certain value.
_NEEDS: dict[str, dict[str, object]] = {
    **{f"model.{name}": {"model.vit": True} for name in ("depth", "width", "heads", "mlp_ratio")},
    "model.lambda_local": {"model.vit": True, "model.local_attention": True},
    "model.weights": {"model.init": None},
    "train.affect_weight": {"model.predicts": "both"},
    "train.epochs": {"train.max_steps": None},
    "train.lr_decay": {"train.schedule": "exponential"},
}


def default_space(config: Config, fixed: Collection[str] = ()) -> Space:
    """The learning rate around the config's own, and λ₁ and the depth unless they are among `fixed`."""
    model = config.model
    # For the paper's rate this reaches below the 2e-6 that POSTER uses on AffectNet.
    space: Space = {"train.lr": FloatDistribution(config.train.lr / 30, config.train.lr * 10, log=True)}
    if model.vit and model.local_attention and "model.lambda_local" not in fixed:
        space["model.lambda_local"] = FloatDistribution(0.1, 0.9)
    if model.vit and "model.depth" not in fixed:
        space["model.depth"] = IntDistribution(2, 10, step=2) if model.depth > 4 else IntDistribution(1, 4)
    return space


def outer_values(distribution: BaseDistribution) -> list[Any]:
    """The choices of a list, or the two ends of a range."""
    if isinstance(distribution, FloatDistribution | IntDistribution):
        return [distribution.low, distribution.high]
    assert isinstance(distribution, CategoricalDistribution)
    return list(distribution.choices)


def read_space(path: Path, config: Config) -> Space:
    entries = read_yaml(path)
    if not isinstance(entries, dict) or not entries:
        raise UserError(f"{path} names no settings. {_FORM}")
    space: Space = {}
    for name, entry in dotted(entries):
        if name in space:
            raise UserError(f"{path} gives {name} twice. Keep one of the two entries.")
        space[name] = _distribution(name, entry, config)
    check_each_has_an_effect(space, config)
    return space


def dotted(entries: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Sections may be nested to any depth."""
    for name, entry in entries.items():
        is_range = isinstance(entry, dict) and not entry.keys().isdisjoint(("low", "high"))
        if isinstance(entry, dict) and entry and not is_range:
            yield from dotted(entry, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", entry


def _distribution(name: str, entry: object, config: Config) -> BaseDistribution:
    def checked(value: object) -> Any:
        """In the setting's own type, and as the journal will store it."""
        return json.loads(json.dumps(flatten(override(config, {name: value})).get(name, value)))

    if name in FIXED:
        raise UserError(f"{name} must be the same in all trials. Remove it from the space.")
    if isinstance(entry, list) and entry:
        choices = [checked(value) for value in entry]
        if repeated := [choice for choice in choices if choices.count(choice) > 1]:
            raise UserError(f"The space lists {repeated[0]} twice for {name}. Remove one.")
        with warnings.catch_warnings(action="ignore"):  # Optuna could not store a list, but it never has to.
            return CategoricalDistribution(choices)
    if not isinstance(entry, dict) or not {"low", "high"} <= entry.keys() <= _RANGE_KEYS:
        raise UserError(f"The space's entry for {name} is neither a range nor a list. {_FORM}")
    low, high = checked(entry["low"]), checked(entry["high"])
    log, step = entry.get("log", False), entry.get("step")
    try:
        if not {type(low), type(high)} <= {int, float} or not isinstance(log, bool):
            raise ValueError("low and high must be numbers, and log must be true or false.")
        if isinstance(low, int) and isinstance(high, int):
            if step is not None and step % 1:
                raise ValueError("its step must be a whole number.")
            return IntDistribution(low, high, log, 1 if step is None else int(step))
        return FloatDistribution(low, high, log, step)
    except (ValueError, TypeError) as error:
        raise UserError(f"The range of {name} is wrong: {first_line(error)} {_FORM}") from error


def unmet_needs(name: str, settings: dict[str, Any]) -> dict[str, object]:
    """The values that other settings would need for this one to have an effect."""
    return {other: needed for other, needed in _NEEDS.get(name, {}).items() if settings[other] != needed}


def check_each_has_an_effect(varied: Collection[str], config: Config, what: str = "space") -> None:
    shared = flatten(config)
    for name in varied:
        for other, needed in unmet_needs(name, shared).items():
            if other not in varied:
                raise UserError(
                    f"The {what} varies {name}, which has no effect while {other} is {shared[other]}. "
                    f"Remove it from the {what}, or pass --{other} {json.dumps(needed)}."
                )
