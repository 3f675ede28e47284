"""The options that `search`, `sweep` and `reproduce` share."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from hla_vit.cli.arguments import Parser, positive
from hla_vit.outputs import check_apart
from hla_vit.search.resources import Resources


def trial_parser(command: str) -> Parser:
    parser = Parser(command, "Any setting of `hla-vit train` applies to all runs. The same command resumes.")
    parser.usage = "%(prog)s --data PACK --out FOLDER [--preset NAME] [options] [training settings]"
    add = parser.add_argument_group("resources").add_argument
    add("--address", metavar="HOST:PORT", help="join this Ray cluster instead of starting a local one")
    add(
        "--gpus-per-trial", type=float, metavar="N", help="a fraction, or several for DDP or ZeRO (1, if any)"
    )
    add(
        "--cpus-per-trial",
        type=positive,
        metavar="N",
        help="(up to 4 for a CPU trial, else one for each rank)",
    )
    add("--ranks-per-trial", type=positive, metavar="N", help="data-parallel ranks of a CPU trial (1)")
    return parser


def resources_of(options: argparse.Namespace) -> Resources:
    return Resources(options.address, options.gpus_per_trial, options.cpus_per_trial, options.ranks_per_trial)


def typed_names(settings: Sequence[str]) -> set[str]:
    """The training settings that the command line names."""
    return {word[2:].partition("=")[0] for word in settings if word.startswith("--")}


def check_results_are_not_read(out: Path, settings: Sequence[str], space: Path | None = None) -> None:
    """Config, space and grid files may lie in the output folder, unless the command would write over them."""
    from hla_vit.search.folder import RESULTS

    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--config", action="append", default=[space] if space else [])
    files = parser.parse_known_args(settings)[0].config
    for name in RESULTS:
        check_apart(out / name, files)
