from collections.abc import Sequence
from pathlib import Path

from hla_vit.cli.arguments import positive
from hla_vit.cli.trials import check_results_are_not_read, resources_of, trial_parser, typed_names


def run(arguments: Sequence[str]) -> None:
    parser = trial_parser("search")
    add = parser.add_argument
    add(
        "--trials",
        type=positive,
        metavar="N",
        help="how many settings to try (16, or no limit with --minutes)",
    )
    add("--minutes", type=float, metavar="M", help="stop searching after this long, counted over resumptions")
    add("--space", type=Path, metavar="FILE", help="YAML of the settings to vary (λ₁, depth and train.lr)")
    add("--no-early-stopping", action="store_true", help="run every trial in full")
    add("--confirm", type=positive, default=0, metavar="SEEDS", help="rerun the top three and the default")
    options, settings = parser.parse_known_args(arguments)
    if options.confirm == 1:
        parser.error("--confirm needs 2 seeds or more to show a spread")
    if options.minutes is not None and not 0 < options.minutes < 1e6:
        parser.error("--minutes must be above 0")
    resources = resources_of(options)

    from hla_vit.config import parse

    config = parse(settings)
    check_results_are_not_read(config.run_folder, settings, options.space)

    from hla_vit.report import console
    from hla_vit.search.display import trial_table
    from hla_vit.search.tuning import Search, SearchOptions

    bounds = SearchOptions(
        options.trials,
        options.minutes,
        options.space,
        not options.no_early_stopping,
        options.confirm,
        typed_names(settings),
    )
    findings = Search(config, bounds).run(resources)
    console.console().print(console.table(*trial_table(findings.trials, list(findings.is_logarithmic))))
    console.say("\n".join(findings.lines()))
    console.say(f"See {findings.folder / 'report.html'}. To train the best and score it on test:")
    console.say(f"  hla-vit train --config {findings.folder / 'best.yaml'} --out RUN")
