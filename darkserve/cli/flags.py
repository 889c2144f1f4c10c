"""The flags that several commands share, as annotations: `def command(device: flags.Device = "auto")`."""

import os
from pathlib import Path
from typing import Annotated, Any

import typer

from darkserve import options
from darkserve.errors import OptionError

MODEL_HELP = "A .cfg or .onnx file, a folder that holds one, a packed file, or a name from `darkserve pull`."


def _model_flag(flag: str, help: str, metavar: str | None = None) -> typer.models.OptionInfo:
    variable = f"DARKSERVE_{flag.removeprefix('--').upper()}"
    return typer.Option(flag, help=help, metavar=metavar, envvar=variable, rich_help_panel="Model")


def model_or_default(model: str | None = None) -> str | None:
    """With no `model`, that of DARKSERVE_MODEL, which `serve` may read as several."""
    variable = os.environ.get("DARKSERVE_MODEL", "").strip()
    if model is not None or not variable:
        return model
    if len(variable.split()) > 1 and not os.path.exists(variable):  # noqa: PTH110
        raise OptionError(f"DARKSERVE_MODEL is {variable!r}, which is not one model. Name the one to use")
    return variable


_MODEL_SETTINGS: dict[str, Any] = {
    "metavar": "MODEL",
    "help": MODEL_HELP,
    "callback": model_or_default,
    "show_default": "DARKSERVE_MODEL",
}
Model = Annotated[str | None, typer.Option("--model", "-m", **_MODEL_SETTINGS)]
ModelArgument = Annotated[str | None, typer.Argument(**_MODEL_SETTINGS)]
Device = Annotated[str, _model_flag("--device", "auto, cuda, cuda:N, cpu or reference.", "DEVICE")]
Precision = Annotated[str | None, _model_flag("--precision", "fp32 (the default), fp16 or int8.", "PRECISION")]
Half = Annotated[bool, _model_flag("--half", "Use fp16 on tensor cores, as CUDNN_HALF=1 does.")]
Size = Annotated[str | None, _model_flag("--size", "Run at another input size, such as 608x608.", "WxH")]
Weights = Annotated[Path | None, _model_flag("--weights", "The .weights file, if it is not beside the cfg.", "FILE")]
Checkpoints = Annotated[
    list[Path] | None, _model_flag("--weights", "The .weights file. Several, or a folder of them, are ranked.", "PATH")
]
Names = Annotated[Path | None, _model_flag("--names", "The labels, one to a line.", "FILE")]
ClassMap = Annotated[Path | None, _model_flag("--map", "The WordTree nodes to report, one to a line.", "FILE")]

Json = Annotated[bool, typer.Option("--json", help="Print JSON, one object to a line.")]


def parse_size(size: str | None) -> tuple[int, int] | None:
    """(width, height) from `--size`. One number is a square."""
    return None if size is None else options.parse_size(size)
