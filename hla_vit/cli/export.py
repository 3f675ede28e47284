from collections.abc import Sequence
from pathlib import Path

from hla_vit.cli.arguments import Parser
from hla_vit.cli.predict import say_if_unfinished


def run(arguments: Sequence[str]) -> None:
    parser = Parser("export")
    parser.add_model()
    parser.add_argument("file", type=Path, help="the .onnx file to write")
    parser.add_argument("--embeddings", action="store_true", help="add each face's features as an output")
    options = parser.parse_args(arguments)

    from hla_vit import hub
    from hla_vit.inference.export import export_onnx, output_names
    from hla_vit.model.saved import load_model
    from hla_vit.outputs import check_apart

    check_apart(options.file, [hub.model_folder(options.run)])
    model = load_model(options.run)
    say_if_unfinished(model)
    difference = export_onnx(model, options.file, options.embeddings)
    outputs = " and ".join(f"`{name}`" for name in output_names(model, options.embeddings))
    print(
        f"Wrote {options.file}. It takes uint8 `pixels` of shape (batch, "
        f"{', '.join(map(str, model.pixels.shape))}) and gives {outputs}, within {difference:.0e} of "
        "PyTorch's. Its metadata names the columns."
    )
