"""What a search and the paper's grids share: the pack, the common settings, and trials made from them."""

from typing import Any

from hla_vit.config import Config, override, portable, recipe
from hla_vit.data.cache import open_pack
from hla_vit.errors import UserError
from hla_vit.search.journal import Trial
from hla_vit.training.plan import Plan, first_network


class Study:
    def __init__(self, config: Config) -> None:
        if not config.data or not config.out:
            raise UserError("Give both --data PACK and --out FOLDER.")
        if config.train.include_val:
            raise UserError("Trials are compared on val, so they cannot train on it. Drop train.include_val.")
        self.config = portable(config)
        self.pack = open_pack(config.data)
        self.plan = Plan(config, self.pack)
        self.metric = "accuracy" if self.plan.select == "last" else self.plan.select
        # Fetches the weights once, and fails here what would fail in every trial.
        self.network, _ = first_network(config, self.pack.classes)

    def identity(self, kind: str) -> dict[str, Any]:
        return {"the command": kind, "the data's fingerprint": self.pack.fingerprint} | recipe(self.config)

    def trial(self, name: str, changes: dict[str, Any], reruns: str | None = None) -> Trial:
        # Only these decide a run's length; any clash among the others fails that trial alone.
        lengths = {key: value for key, value in changes.items() if key.startswith("train.")}
        steps = (
            Plan(override(self.config, lengths), self.pack).total_steps if lengths else self.plan.total_steps
        )
        return Trial(name, changes, steps, reruns, keeps_last=self.plan.select == "last")
