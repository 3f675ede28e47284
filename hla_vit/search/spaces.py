"""What a search may vary, and which point Optuna tries next."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import optuna
import yaml
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.trial import TrialState, create_trial

from hla_vit.config import Config, flatten, override
from hla_vit.errors import UserError, first_line
from hla_vit.search.journal import Trial

Space = dict[str, BaseDistribution]
RANDOM_TRIALS = 8
_FIXED = ("data", "out", "preset", "eval.test", "eval.best_on_test", "eval.select", "train.include_val")
_FORM = "Write `train.lr: {low: 1e-5, high: 1e-3, log: true}` or `model.depth: [2, 4, 8]`."


def default_space(config: Config) -> Space:
    """Around the preset. For the paper's rate it reaches below the 2e-6 that POSTER uses on AffectNet."""
    model = config.model
    space: Space = {"train.lr": FloatDistribution(config.train.lr / 30, config.train.lr * 10, log=True)}
    if model.vit and model.local_attention:
        space["model.lambda_local"] = FloatDistribution(0.1, 0.9)
    if model.vit:
        space["model.depth"] = IntDistribution(2, 10, step=2) if model.depth > 4 else IntDistribution(1, 4)
    return space


def read_space(path: Path, config: Config) -> Space:
    try:
        entries = yaml.safe_load(path.read_bytes())
    except yaml.YAMLError as error:
        raise UserError(f"{path} is not YAML ({first_line(error)}). {_FORM}") from error
    if not isinstance(entries, dict) or not entries:
        raise UserError(f"{path} names no settings. {_FORM}")
    dotted: dict[str, Any] = {}
    for name, entry in entries.items():
        is_section = isinstance(entry, dict) and name in ("model", "augment", "train", "eval")
        dotted |= {f"{name}.{key}": value for key, value in entry.items()} if is_section else {name: entry}
    return {name: _distribution(name, entry, config) for name, entry in dotted.items()}


def _distribution(name: str, entry: object, config: Config) -> BaseDistribution:
    def checked(value: object) -> Any:
        return flatten(override(config, {name: value}))[name]

    if name in _FIXED:
        raise UserError(f"{name} must be the same in all trials. Remove it from the space.")
    if isinstance(entry, list) and entry:
        return CategoricalDistribution([checked(value) for value in entry])
    if not isinstance(entry, dict) or not {"low", "high"} <= entry.keys() <= {"low", "high", "log", "step"}:
        raise UserError(f"The space's entry for {name} is neither a range nor a list. {_FORM}")
    low, high = checked(entry["low"]), checked(entry["high"])
    try:
        if isinstance(low, int) and isinstance(high, int):
            return IntDistribution(low, high, bool(entry.get("log")), int(entry.get("step", 1)))
        return FloatDistribution(low, high, bool(entry.get("log")), float(entry.get("step", 0)) or None)
    except (ValueError, TypeError) as error:
        raise UserError(f"The range of {name} is wrong: {first_line(error)} {_FORM}") from error


def suggest(space: Space, trials: Iterable[Trial], seed: int) -> dict[str, Any]:
    """A function of the journal alone, so a resumed search needs no saved sampler."""
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    trials = list(trials)
    sampler = optuna.samplers.TPESampler(
        seed=(seed + 7919 * len(trials)) % 2**32, n_startup_trials=RANDOM_TRIALS
    )
    study = optuna.create_study(direction="maximize", sampler=sampler)
    for trial in trials:
        point: dict[str, Any] = {
            "params": {name: trial.changes[name] for name in space},
            "distributions": space,
        }
        if trial.status == "stopped":
            reached = {round(100 * trial.step / trial.total_steps): trial.score}
            study.add_trial(create_trial(state=TrialState.PRUNED, intermediate_values=reached, **point))
        elif trial.status in ("finished", "diverged", "failed"):
            study.add_trial(create_trial(value=trial.score if trial.status == "finished" else 0, **point))
    return study.ask(space).params
