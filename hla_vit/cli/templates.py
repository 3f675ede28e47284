from collections.abc import Sequence
from pathlib import Path

from hla_vit.cli.arguments import Parser
from hla_vit.files import sha256_of, write_text
from hla_vit.outputs import check_folder, check_ours

TEMPLATES = Path(__file__).parents[1] / "templates"
# The SHA-256 of templates from earlier releases. A copy that nobody has edited is brought up to date.
_EARLIER = {
    "d15d8000b63f09bf96701dccce3c47f7ac578bcb1cf03a10e70bbab125208b74",  # search.sbatch
    "bf5b4c9ce2c0842cf5db81b1dbb7b31f5d98501b0ccb36231a2b49d4d8683849",  # search.sbatch
    "1829590d2b9513999bd2a267e8569bfb9411776bf005bb5f63f9964fb9ebeb09",  # train.sbatch
}


def run(arguments: Sequence[str]) -> None:
    parser = Parser("templates")
    parser.add_argument(
        "folder", type=Path, nargs="?", default=Path("launch"), help="where to write them (launch)"
    )
    folder = parser.parse_args(arguments).folder
    sources = {folder / file.name: file for file in sorted(TEMPLATES.iterdir()) if file.is_file()}
    outdated = [
        path for path, source in sources.items() if not path.is_file() or sha256_of(path) != sha256_of(source)
    ]
    if outdated:
        check_folder(folder)
    check_ours(outdated, lambda path: sha256_of(path) in _EARLIER)
    for path, source in sources.items():
        if path in outdated:
            write_text(path, source.read_text("utf-8"))
        print(path)
