"""What a search and the paper's grids share: the pack, the common settings, and trials made from them."""

from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from hla_vit import registry
from hla_vit.config import Config, flatten, override, portable, recipe
from hla_vit.data.cache import open_pack
from hla_vit.errors import UserError
from hla_vit.outputs import check_apart
from hla_vit.search.journal import Trial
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
        self.pack = open_pack(config.data)
        self.plan = Plan(config, self.pack)
        self.metric = "accuracy" if self.plan.select == "last" else self.plan.select
        # Fetches the weights once, and fails here what would fail in every trial.
        self.network, _ = first_network(config, self.pack.classes)

    def check_can_vary(self, settings: Iterable[tuple[str, Any]], remedy: str) -> None:
        """Refuses a value whose files lie in the output, or with which `model.init` would not load."""
        shared = flatten(self.config)
        for name, value in settings:
            if not name.startswith("model.") or value == shared.get(name):
                continue
            varied = override(self.config, {name: value})
            check_out_is_apart(varied)
            if varied.model.init:
                try:
                    first_network(varied, self.pack.classes)
                except UserError as error:
                    raise UserError(
                        f"--model.init fixes the network, so {name} cannot be {value}. {remedy} "
                        f"Loading it gave: {error}"
                    ) from error

    def identity(self, kind: str) -> dict[str, Any]:
        facts = {"the command": kind, "the data's fingerprint": self.pack.fingerprint}
        # All of them, since a space may pick a part that the shared settings do not.
        return facts | {"the plug-ins": registry.loaded_plugins()} | recipe(self.config)

    def trial(self, name: str, changes: dict[str, Any], reruns: str | None = None) -> Trial:
        # Only these decide a run's length.
        lengths = {key: value for key, value in changes.items() if key.startswith("train.")}
        steps = self.plan.total_steps
        if lengths:
            with suppress(UserError):  # Settings that clash fail this trial alone, when it starts.
                steps = Plan(override(self.config, lengths), self.pack).total_steps
        return Trial(name, changes, steps, reruns, keeps_last=self.plan.select == "last")
