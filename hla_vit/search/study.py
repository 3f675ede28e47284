"""What a search and a sweep share: the pack, the common settings, and trials made from them."""

import dataclasses
import json
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from hla_vit import registry
from hla_vit.config import Config, flatten, override, portable, recipe
from hla_vit.data.cache import open_data
from hla_vit.data.index import Pack
from hla_vit.errors import UserError
from hla_vit.outputs import check_apart
from hla_vit.search.journal import Trial
from hla_vit.training.objective import training_flop
from hla_vit.training.plan import Plan, first_network
from hla_vit.training.run_folder import inputs_of


def check_out_is_apart(config: Config) -> None:
    check_apart(config.run_folder, inputs_of(config))


class Study:
    def __init__(self, config: Config) -> None:
        if not config.data or not config.out:
            raise UserError("Give both --data PACK and --out FOLDER.")
        if config.train.include_val:
            raise UserError("Trials are compared on val, so they cannot train on it. Drop train.include_val.")
        check_out_is_apart(config)
        self.config = portable(config)
        self.pack = open_data(config)
        self.plan = Plan(config, self.pack)
        self.metric = self.plan.select
        if self.metric == "last":
            self.metric = "accuracy" if config.model.has_classes else "ccc"
        self._folds: dict[int, Pack] = {config.train.fold: self.pack}
        self._steps = {"{}": self.plan.total_steps}
        self._costs: dict[str, tuple[float, int]] = {}
        # Fetches the weights once, and fails here what would fail in every trial.
        self.network_cost(self.config)

    def network_cost(self, config: Config) -> tuple[float, int]:
        """The FLOP of training on one image, and the parameters."""
        key = repr(dataclasses.replace(config.model, lambda_local=0, fusion_local=None, drop_path=0))
        if key not in self._costs:
            network, _ = first_network(config, self.pack.classes)
            self._costs[key] = training_flop(network), sum(each.numel() for each in network.parameters())
        return self._costs[key]

    def check_can_vary(self, combinations: Iterable[dict[str, Any]], remedy: str) -> None:
        """Refuses values whose files lie in the output, or with which `model.init` would not load."""
        shared = flatten(self.config)
        for changes in combinations:
            varied = override(self.config, changes)
            check_out_is_apart(varied)
            if not varied.model.init:
                continue
            try:
                self.network_cost(varied)
            except UserError as error:
                clashes = " and ".join(
                    f"{name} cannot be {value}"
                    for name, value in changes.items()
                    if name.startswith("model.") and value != shared.get(name)
                )
                raise UserError(
                    f"--model.init fixes the network, so {clashes}. {remedy} Loading it gave: {error}"
                ) from error

    def identity(self, kind: str) -> dict[str, Any]:
        facts = {"the command": kind, "the data's fingerprint": self.pack.fingerprint}
        # All of them, since a space may pick a part that the shared settings do not.
        return facts | {"the plug-ins": registry.loaded_plugins()} | recipe(self.config)

    def steps_of(self, changes: dict[str, Any]) -> int:
        # Only these decide a run's length.
        lengths = {name: value for name, value in changes.items() if name.startswith("train.")}
        key = json.dumps(lengths)
        if key not in self._steps:
            config = override(self.config, changes)
            if config.train.fold not in self._folds:
                self._folds[config.train.fold] = open_data(config)
            self._steps[key] = Plan(config, self._folds[config.train.fold]).total_steps
        return self._steps[key]

    def trial(self, name: str, changes: dict[str, Any], reruns: str | None = None) -> Trial:
        steps = self.plan.total_steps
        with suppress(UserError):  # Settings that clash fail this trial alone, when it starts.
            steps = self.steps_of(changes)
        return Trial(name, changes, steps, reruns, keeps_last=self.plan.select == "last")
