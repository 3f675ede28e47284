import argparse
from collections.abc import Sequence
from pathlib import Path

from hla_vit.cli.arguments import Parser, positive


def _parser() -> Parser:
    parser = Parser("pack")
    parser.argument_default = argparse.SUPPRESS  # PackOptions holds the defaults.
    add = parser.add_argument
    add("source", help="a folder, label file, archive or URL; its layout is recognised")
    add("out", type=Path, help="the folder to create")
    add(
        "--format",
        help="ferplus, fer2013, ferplus-folders, affectnet, rafdb, parquet, webdataset, yolo, table, folders",
    )
    add(
        "--labels",
        help="what label numbers mean: affectnet, rafdb, ferplus, fer2013, names from 0 (a,b), or 1=a,2=b",
    )
    add("--rule", choices=("majority", "plurality"), help="how FERPlus's votes become a label (majority)")
    add("--classes", type=int, choices=(7, 8), help="AffectNet without or with contempt (7)")
    add("--images", metavar="DIR", help="where a label file's images are (beside it)")
    for role in ("path", "label", "split"):
        add(f"--{role}-column", metavar="COLUMN", help=f"the {role} column's heading, or its position from 1")
    add("--trust", choices=("table", "folders"), help="which is right where labels contradict the folders")
    add("--detect", action="store_true", help="the images are whole photos: find and crop the face in each")
    parser.add_detector()
    add("--size", type=positive, help="the largest side to store; smaller images keep their size (112)")
    add(
        "--val-fraction",
        type=float,
        metavar="SHARE",
        help="of each class, held out where a split is lacking (0.1)",
    )
    add("--seed", type=int, help="chooses the held-out images (0)")
    add("--max-skipped", type=float, metavar="PERCENT", help="unusable images above which packing stops (1)")
    add("--workers", type=positive, help="processes; the pack is the same for any number (one per core)")
    add("--overwrite", action="store_true", help="replace a pack that is already there")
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
