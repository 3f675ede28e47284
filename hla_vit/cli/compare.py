import json
from collections.abc import Sequence
from pathlib import Path

from hla_vit.cli.arguments import Parser
from hla_vit.outputs import check_apart


def run(arguments: Sequence[str]) -> None:
    parser = Parser("compare")
    add = parser.add_argument
    add(
        "runs", nargs="+", type=Path, metavar="RUN_OR_SWEEP", help="runs, sweeps, searches or folders of them"
    )
    add("--out", type=Path, metavar="DIR", help="also write the table as HTML, Markdown, LaTeX and CSV")
    add("--json", action="store_true", help="print JSON instead of the table")
    add("--split", choices=("val", "test"), help="the scores to compare (test, if every run has them)")
    add("--metric", metavar="NAME", help="the score to rank and test by (accuracy)")
    add("--apart", action="store_true", help="keep each argument's runs apart, even with the same settings")
    options = parser.parse_args(arguments)

    from hla_vit.comparison import tables
    from hla_vit.comparison.rows import compare
    from hla_vit.comparison.runs import find_runs

    runs, notes = find_runs(options.runs)
    if options.out:
        check_apart(options.out, [*options.runs, *(run.folder for run in runs)])
        tables.check_writable(options.out)
    comparison = compare(runs, options.split, options.metric, options.apart)
    comparison.notes.extend(notes)
    if options.out:
        tables.write_comparison(options.out, comparison)
    if options.json:
        print(json.dumps(tables.as_json(comparison), indent=2, default=str))
        return

    from hla_vit.report import console

    console.show_sections(tables.sections_of(comparison))
    if options.out:
        console.say(f"\nreport.html, tables.md, tables.tex and table.csv are in {options.out}")
