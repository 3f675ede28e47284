"""The best weights so far of a stopped or running run, as a model like any other."""

import dataclasses
import hashlib
import shutil
from pathlib import Path

from hla_vit import registry
from hla_vit.data.cache import cache_folder
from hla_vit.errors import UserError
from hla_vit.files import taking_turns
from hla_vit.model.network import HlaVit
from hla_vit.model.pretrained import load_exactly
from hla_vit.model.saved import save_model
from hla_vit.model_record import CONFIG_FILE
from hla_vit.training import checkpoint
from hla_vit.training.plan import Plan
from hla_vit.training.run_folder import RunFolder

_KEPT = 2


def model_so_far(path: Path) -> Path:
    """Its folder is in the node's cache, since the run's own belongs to the job that may be training it."""
    run = RunFolder(path)
    home = cache_folder() / "models" / hashlib.sha256(bytes(path.resolve())).hexdigest()[:16]
    with taking_turns(home.with_suffix(".lock")):
        for file in checkpoint.newest_first(run.checkpoints):
            try:
                folder = home / f"{file.stat().st_mtime_ns}-{file.stem}"
                if not (folder / CONFIG_FILE).exists():
                    _write(run, checkpoint.load(file), folder)
            except (checkpoint.Damaged, FileNotFoundError):  # A running job removes its older checkpoints.
                continue
            for old in sorted(set(home.iterdir()) - {folder})[: -(_KEPT - 1)]:
                shutil.rmtree(old)
            return folder
    raise UserError(f"The run {path} has no whole checkpoint. Run its training command again.")


def _write(run: RunFolder, saved: checkpoint.Checkpoint, folder: Path) -> None:
    config, pack = run.stored_config(), run.open_data()
    if pack.fingerprint != run.fingerprint():
        raise UserError(
            f"The data of the unfinished run {run.path} have changed since it began. Restore them."
        )
    registry.require(config.model.parts, config.plugins)
    plan, progress = Plan(config, pack), saved.record["progress"]
    network = HlaVit(config.model, len(pack.classes), saved.record["layout"])
    load_exactly(network, saved.group("best") or saved.group("ema") or saved.group("model"), "The checkpoint")
    which = (
        f"the best so far on val, from step {progress['best_step']:,}"
        if progress["best_step"]
        else "the latest"
    )
    note = (
        f"The run {run.path.resolve().name} is unfinished, saved at step {progress['step']:,} of "
        f"{plan.total_steps:,}. These weights are {which}."
    )
    save_model(folder, dataclasses.replace(plan.model(network), unfinished=note))
