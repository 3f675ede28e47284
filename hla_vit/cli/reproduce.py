from collections.abc import Sequence

from hla_vit.cli.arguments import positive
from hla_vit.cli.trials import check_results_are_not_read, resources_of, trial_parser
from hla_vit.search.paper import EXPERIMENTS


def run(arguments: Sequence[str]) -> None:
    parser = trial_parser("reproduce")
    add = parser.add_argument
    add(
        "--only",
        nargs="+",
        choices=EXPERIMENTS,
        default=list(EXPERIMENTS),
        help="the experiments to run (all)",
    )
    add("--seeds", type=positive, default=3, metavar="N", help="runs of each configuration (3)")
    add("--plan", action="store_true", help="print the plan and its cost, and run nothing")
    options, settings = parser.parse_known_args(arguments)
    resources = resources_of(options)

    from hla_vit.config import parse

    config = parse(settings)
    check_results_are_not_read(config.run_folder, settings)

    from hla_vit.report import console
    from hla_vit.search.reproduce import Reproduction

    reproduction = Reproduction(config, options.only, options.seeds)
    console.say("\n".join(reproduction.plan()))
    if not options.plan:
        console.show_sections(reproduction.run(resources))
        console.say(f"tables.md, tables.tex and report.html are in {config.run_folder}")
