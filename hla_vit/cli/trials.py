"""The options that `search` and `reproduce` share."""

import argparse

from hla_vit.cli.arguments import Parser, positive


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


def resources_of(options: argparse.Namespace) -> tuple[str | None, float | None, int | None, int | None]:
    return options.address, options.gpus_per_trial, options.cpus_per_trial, options.ranks_per_trial
