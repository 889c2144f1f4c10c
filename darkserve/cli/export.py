from pathlib import Path
from typing import Annotated, Literal

import typer

from darkserve.cli import flags
from darkserve.cli.outputs import Overwrite, model_paths
from darkserve.errors import OptionError
from darkserve.formats.loader import read_model
from darkserve.formats.locate import locate
from darkserve.system.outputs import Outputs
from darkserve.system.terminal import printable


def _is_exported(path: Path) -> bool:
    """An ONNX file starts with its IR version and the name of its producer."""
    with path.open("rb") as file:
        return file.read(13)[2:] == b"\x12\x09darkserve"


def export(
    output: Annotated[Path, typer.Option("--output", "-o", metavar="FILE.onnx", help="The file to write.")],
    model: flags.ModelArgument = None,
    layout: Annotated[
        Literal["darkserve", "ultralytics", "darknet2onnx"],
        typer.Option(help="A detector's output tensors: ultralytics for Frigate, darknet2onnx for Obico."),
    ] = "darkserve",
    overwrite: Overwrite = False,
    size: flags.Size = None,
    weights: flags.Weights = None,
    names: flags.Names = None,
    class_map: flags.ClassMap = None,
) -> None:
    """Write a model as ONNX, with a free batch dimension and decoded boxes and scores."""
    from darkserve.engines.onnx.export import export_onnx

    if output.suffix.lower() != ".onnx":
        raise OptionError(f"-o takes the name of an .onnx file, not {output}")
    files = locate(model, weights, names)
    outputs = Outputs(overwrite, model_paths(files, names, class_map))
    target = outputs.claim("-o", output, _is_exported)
    on_host = read_model(files, precision="fp32", size=size, class_map=class_map)
    outputs.protect(on_host.paths)
    exported = export_onnx(on_host.graph, on_host.labels.names, layout)
    target.write(exported.SerializeToString())
    print(f"{printable(str(output))}: {output.stat().st_size / 1e6:.1f} MB")
    for role, values in (("input", exported.graph.input), ("output", exported.graph.output)):
        for value in values:
            shape = ", ".join(str(side.dim_param or side.dim_value) for side in value.type.tensor_type.shape.dim)
            print(f"  {role} {value.name}: ({shape})")
