from collections.abc import Sequence
from pathlib import Path

from hla_vit.cli.arguments import Parser
from hla_vit.errors import UserError, some
from hla_vit.files import write_text

TEMPLATES = Path(__file__).parents[1] / "templates"


def run(arguments: Sequence[str]) -> None:
    parser = Parser("templates")
    parser.add_argument(
        "folder", type=Path, nargs="?", default=Path("launch"), help="where to write them (launch)"
    )
    folder = parser.parse_args(arguments).folder
    files = {
        folder / file.name: file.read_text("utf-8") for file in sorted(TEMPLATES.iterdir()) if file.is_file()
    }
    if edited := [
        path for path, text in files.items() if path.exists() and path.read_bytes() != text.encode()
    ]:
        raise UserError(f"{some(edited)} would be overwritten. Name another folder.")
    for path, text in files.items():
        if not path.exists():
            write_text(path, text)
        print(path)
