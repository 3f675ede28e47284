"""Whether a run may go on for longer than it first planned."""

import shlex

from hla_vit import plugins
from hla_vit.config import Config
from hla_vit.data.index import Pack
from hla_vit.errors import UserError
from hla_vit.training.plan import Plan
from hla_vit.training.schedule import depends_on_length

LENGTHS = ("train.epochs ", "train.max_steps ")
"""How the differences in a run's length begin."""


def check(before: Config, now: Config, pack: Pack, has_checkpoint: bool, differences: list[str]) -> str:
    """Returns a note if the steps so far are those that the longer run would have taken."""
    old, new = Plan(before, pack).total_steps, Plan(now, pack).total_steps
    run, problem = before.run_folder, f"{before.run_folder} holds another run: {'; '.join(differences)}."
    if new <= old:
        raise UserError(f"{problem} Repeat its settings to continue it, or choose another --out.")
    if has_checkpoint and not depends_on_length(now.train, old, new):
        return f"The run is lengthened from {old:,} to {new:,} steps."
    reason = "its learning rates depend on its length" if has_checkpoint else "it has no checkpoint"
    command = ["hla-vit", "train", "--config", run / "config.yaml", "--model.init", run]
    command += ["--out", f"{run}-continued", "--train.max_steps", new - old, *plugins.as_flags()]
    raise UserError(
        f"{problem} It cannot be lengthened in place, because {reason}. To go on from its best weights "
        f"with a new schedule, run `{shlex.join(map(str, command))}`."
    )
