"""`serve`'s flags, made from the fields of `Settings`."""

from inspect import Parameter, Signature
from typing import Annotated, Any

import typer
from annotated_types import Ge, Le
from pydantic.fields import FieldInfo

from darkserve.cli import flags
from darkserve.serve.settings import Flag, Settings, flag_name

_MODELS = typer.Argument(help=flags.MODEL_HELP, envvar="DARKSERVE_MODEL", show_default="built in")
_SHARED_WITH_OTHER_COMMANDS: dict[str, tuple[Any, Any]] = {
    "model": (Annotated[list[str] | None, _MODELS], None),
    "precision": (flags.Precision, None),
    "half": (flags.Half, False),
    "size": (flags.Size, None),
    "weights": (flags.Weights, None),
    "names": (flags.Names, None),
    "class_map": (flags.ClassMap, None),
}
_PANELS = ("Model", "Server", "Limits")


def signature() -> Signature:
    """The signature from which typer makes the command."""
    parameters = [
        Parameter(keyword, Parameter.KEYWORD_ONLY, default=default, annotation=annotation)
        for keyword, (annotation, default) in _SHARED_WITH_OTHER_COMMANDS.items()
    ]
    for panel in _PANELS:
        for name, field in Settings.model_fields.items():
            flag = _metadata(field, Flag)
            if flag and flag.panel == panel:
                parameters.append(_parameter(field.alias or name, field, flag))
    return Signature(parameters)


def _parameter(keyword: str, field: FieldInfo, flag: Flag) -> Parameter:
    names = flag_name(keyword)
    if field.default is True:
        names += "/" + flag_name(f"no_{keyword}")
    least = _metadata(field, Ge)
    most = _metadata(field, Le)
    option = typer.Option(
        names,
        help=flag.help,
        metavar=flag.metavar,
        envvar=f"DARKSERVE_{keyword.upper()}",
        rich_help_panel=flag.panel,
        show_default=flag.default or True,
        min=least and least.ge,
        max=most and most.le,
    )
    annotation: Any = Annotated[flag.type or field.annotation, option]
    default = None if flag.default else field.default  # None leaves it to `Settings`
    return Parameter(keyword, Parameter.KEYWORD_ONLY, default=default, annotation=annotation)


def _metadata(field: FieldInfo, kind: type) -> Any:
    return next((item for item in field.metadata if isinstance(item, kind)), None)
