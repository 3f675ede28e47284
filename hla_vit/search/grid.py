"""A sweep's grid file, as the combinations of settings that it stands for."""

import json
import math
from itertools import product
from pathlib import Path
from typing import Any

from hla_vit.config import Config, flatten, override, portable
from hla_vit.errors import UserError
from hla_vit.search import spaces
from hla_vit.yaml_files import read_yaml

MAX_RUNS = 2000
"""The journal is written whole at every change, which would hold up a larger sweep."""
_FORM = "Write a list of values for each setting, such as `model.depth: [2, 4, 8]`."

Changes = dict[str, Any]


def check_size(runs: int) -> None:
    if runs > MAX_RUNS:
        raise UserError(
            f"That would be {runs:,} runs, and a sweep takes at most {MAX_RUNS:,}. Split it into several "
            "sweeps, or let `hla-vit search` sample the settings."
        )


def read_grid(path: Path, config: Config) -> list[Changes]:
    """The file holds one grid, or a list of grids whose combinations are joined."""
    content = read_yaml(path)
    grids = content if isinstance(content, list) else [content]
    if not any(grids) or not all(isinstance(grid, dict) for grid in grids):
        raise UserError(f"{path} names no settings. {_FORM}")
    all_axes = [_axes(grid, path) for grid in grids]
    check_size(sum(math.prod(map(len, axes.values())) for axes in all_axes))
    combinations = []
    for axes in all_axes:
        spaces.check_each_has_an_effect(axes, config, "grid")
        for values in product(*axes.values()):
            combinations.append(_checked(dict(zip(axes, values, strict=True)), config))
    return combinations


def _axes(grid: dict[str, Any], path: Path) -> dict[str, list[Any]]:
    axes: dict[str, list[Any]] = {}
    for name, entry in spaces.dotted(grid):
        if name in axes:
            raise UserError(f"{path} gives {name} twice. Keep one of the two entries.")
        if name in spaces.FIXED:
            raise UserError(
                f"{name} must be the same in all runs of a sweep. Remove it from the grid; `hla-vit compare` "
                "joins several sweeps."
            )
        if isinstance(entry, dict) or entry == []:
            raise UserError(f"The grid's entry for {name} lists no values. {_FORM}")
        axes[name] = entry if isinstance(entry, list) else [entry]
    return axes


def _checked(changes: Changes, config: Config) -> Changes:
    """In the settings' own types, and without those that this combination makes idle."""
    try:
        settings = flatten(portable(override(config, changes)))
    except UserError as error:
        combination = ", ".join(f"{name} {value}" for name, value in changes.items())
        raise UserError(f"The grid's combination {combination} cannot run. {error}") from None
    kept = {name: settings[name] for name in flatten(changes) if not spaces.unmet_needs(name, settings)}
    return json.loads(json.dumps(kept))
