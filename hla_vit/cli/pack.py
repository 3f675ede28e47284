import argparse
from collections.abc import Sequence
from pathlib import Path

from hla_vit.cli.arguments import Parser, positive
from hla_vit.packing.labels import ORDERS


class _ListFormats(argparse.Action):
    """Apart from --help, which stays quick by importing no reader."""

    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> None:
        from hla_vit.packing.source import readers

        print("\n".join(sorted(readers())))
        parser.exit()


def _parser() -> Parser:
    parser = Parser("pack")
    parser.argument_default = argparse.SUPPRESS  # PackOptions holds the defaults.
    add = parser.add_argument
    add("source", help="a folder, label file, archive or URL; its layout is recognised")
    add("out", type=Path, help="the folder to create")
    add("--format", help="the layout, where it is not recognised")
    add("--list-formats", action=_ListFormats, nargs=0, help="print the names that --format takes")
    add("--overwrite", action="store_true", help="replace a pack that is already there")
    add("--max-skipped", type=float, metavar="PERCENT", help="unusable images above which packing stops (1)")
    add("--workers", type=positive, help="processes; the pack is the same for any number (one per core)")

    add = parser.add_argument_group("labels").add_argument
    add("--labels", help=f"what label numbers mean: {', '.join(ORDERS)}, names from 0 (a,b), or 1=a,2=b")
    add("--label-pattern", metavar="REGEX", help="finds the label in each image's name or path")
    add(
        "--classes",
        help="keep (a,b), drop (all,-c) or merge (all,new=a+b) classes; "
        "7 keeps the basic expressions, and 8 contempt too",
    )
    add(
        "--rule",
        choices=("majority", "plurality"),
        help="how votes become a label (majority for FERPlus, else plurality)",
    )

    add = parser.add_argument_group("tables", "A column is its heading, or its position from 1.").add_argument
    add("--images", metavar="DIR", help="where a label file's images are (beside it)")
    add("--path-column", metavar="COLUMN", help="the column of the images")
    add("--label-column", metavar="COLUMN", help="the column of the labels, or several of votes (a,b,c)")
    add("--split-column", metavar="COLUMN", help="the column of the splits; none ignores it")
    add("--group-column", metavar="COLUMN", help="the column of the people or clips")
    add(
        "--box-columns",
        metavar="STYLE:COLUMNS",
        help="face boxes, such as xyxy:left,top,right,bottom or xywh:bbox; none ignores them",
    )
    add("--trust", choices=("table", "folders"), help="which is right where labels contradict the folders")

    add = parser.add_argument_group("splits").add_argument
    add("--group-pattern", metavar="REGEX", help="finds the person or clip in each image's name or path")
    add("--no-groups", action="store_true", help="let a person or clip be in several carved splits")
    add("--resplit", action="store_true", help="ignore the source's own splits, and carve new ones")
    add("--val-fraction", type=float, metavar="SHARE", help="the share held out for each carved split (0.1)")
    add("--seed", type=int, help="chooses the held-out images (0)")

    add = parser.add_argument_group("images").add_argument
    add("--size", type=positive, help="the largest side to store; smaller images keep their size (112)")
    add("--detect", action="store_true", help="the images are whole photos: find and crop the face in each")
    parser.add_detector()
    return parser


def run(arguments: Sequence[str]) -> None:
    options = vars(_parser().parse_args(arguments))

    from hla_vit.data.index import CONTACT_SHEET_FILE
    from hla_vit.packing.pack import pack
    from hla_vit.packing.readers.base import PackOptions
    from hla_vit.report import console

    source, out = options.pop("source"), options.pop("out")
    with console.progress_bar() as bar:
        task = bar.add_task("packing", total=None)
        packed = pack(
            source,
            out,
            PackOptions(**options),
            lambda done, total: bar.update(task, completed=done, total=total),
        )
    console.show_pack(packed)
    console.say(f"Check the labels by eye in {out / CONTACT_SHEET_FILE}")
