from collections.abc import Sequence
from pathlib import Path

from hla_vit.cli.arguments import Parser
from hla_vit.cli.predict import say_if_unfinished


def run(arguments: Sequence[str]) -> None:
    parser = Parser("export")
    parser.add_model()
    parser.add_argument("file", type=Path, help="the .onnx file to write")
    parser.add_argument("--embeddings", action="store_true", help="add each face's features as an output")
    parser.add_argument("--int8", action="store_true", help="quantise the convolutions, if that pays")
    parser.add_argument("--data", metavar="PACK", help="to calibrate and check --int8 (the run's own data)")
    options = parser.parse_args(arguments)
    parser.check_needs("--data", "--int8")

    from hla_vit import hub
    from hla_vit.inference.export import export_onnx, output_names
    from hla_vit.model.saved import load_model
    from hla_vit.outputs import check_apart

    check_apart(options.file, [hub.model_folder(options.run)])
    model = load_model(options.run)
    say_if_unfinished(model)
    if options.int8:
        from hla_vit.data.cache import open_pack
        from hla_vit.inference.quantise import export_int8
        from hla_vit.training.run_folder import RunFolder

        home = RunFolder(Path(options.run).expanduser())
        pack = open_pack(options.data) if options.data else home.open_data()
        check_apart(options.file, [pack.folder])
        fp32, int8 = export_int8(model, options.file, pack, options.embeddings)
        checked = f"In int8 it gives {int8}, and in fp32 {fp32}."
    else:
        difference = export_onnx(model, options.file, options.embeddings)
        checked = f"It is within {difference:.0e} of PyTorch's results."
    outputs = " and ".join(f"`{name}`" for name in output_names(model, options.embeddings))
    print(
        f"Wrote {options.file}. It takes uint8 `pixels` of shape (batch, "
        f"{', '.join(map(str, model.pixels.shape))}) and gives {outputs}. Its metadata names the columns. "
        f"{checked}"
    )
