from collections.abc import Sequence
from pathlib import Path

from hla_vit.cli.arguments import positive
from hla_vit.cli.trials import check_results_are_not_read, resources_of, trial_parser, typed_names
from hla_vit.errors import UserError


def run(arguments: Sequence[str]) -> None:
    parser = trial_parser("sweep")
    add = parser.add_argument
    add("--grid", type=Path, metavar="FILE", help="YAML with a list of values for each setting to vary")
    add("--seeds", type=positive, metavar="N", help="runs of each combination, counting up from --seed (1)")
    add("--folds", type=positive, metavar="K", help="cross-validate, by person if the pack knows people")
    add("--plan", action="store_true", help="print the plan and its cost, and run nothing")
    options, settings = parser.parse_known_args(arguments)
    resources = resources_of(options)
    if options.folds:
        if typed_names(settings) & {"train.fold", "train.folds"}:
            parser.error("--folds runs every fold, so drop --train.fold and --train.folds")
        if options.folds < 2:
            parser.error("--folds needs 2 folds or more")
        settings += [f"--train.folds={options.folds}"]

    from hla_vit.config import parse

    config = parse(settings)
    check_results_are_not_read(config.run_folder, settings, options.grid)

    from hla_vit.search.grid import read_grid

    combinations = read_grid(options.grid, config) if options.grid else [{}]
    varied = {name for changes in combinations for name in changes}
    if clashing := sorted(varied & typed_names(settings)):
        raise UserError(f"{clashing[0]} is both a flag and in {options.grid}. Keep one of the two.")
    if options.seeds and "seed" in varied:
        raise UserError(f"{options.grid} lists the seeds, so drop --seeds.")

    from hla_vit.comparison.tables import sections_of
    from hla_vit.report import console
    from hla_vit.search.study import Study
    from hla_vit.search.sweep import Sweep

    every_fold = bool(options.folds) or "train.fold" not in typed_names(settings)
    sweep = Sweep(Study(config), "sweep", combinations, options.seeds or 1, every_fold)
    console.say("\n".join([*sweep.outline(), sweep.cost()]))
    if options.plan:
        return
    with sweep.finished(resources) as journal:
        comparison = sweep.conclude(journal)
    console.show_sections(sections_of(comparison))
    console.say(f"\nreport.html, tables.md, tables.tex and table.csv are in {config.run_folder}")
    sweep.check_none_failed(journal)
