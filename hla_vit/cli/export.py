from collections.abc import Sequence
from pathlib import Path

from hla_vit.cli.arguments import Parser


def run(arguments: Sequence[str]) -> None:
    parser = Parser("export")
    parser.add_model()
    parser.add_argument("file", type=Path, help="the .onnx file to write")
    options = parser.parse_args(arguments)

    from hla_vit import hub
    from hla_vit.inference.export import export_onnx
    from hla_vit.model.saved import load_model
    from hla_vit.outputs import check_apart

    check_apart(options.file, [hub.model_folder(options.run)])
    model = load_model(options.run)
    difference = export_onnx(model, options.file)
    print(
        f"Wrote {options.file}. It takes uint8 `pixels` of shape (batch, "
        f"{', '.join(map(str, model.pixels.shape))}) and gives `probabilities`, within {difference:.0e} of "
        "PyTorch's. Its metadata holds the class names."
    )
