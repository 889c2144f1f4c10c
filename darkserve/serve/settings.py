"""The server's settings. `serve`'s flags, their variables and `create_app`'s keywords all come from this model."""

import os
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ByteSize,
    ConfigDict,
    Field,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)

from darkserve.errors import OptionError
from darkserve.options import chosen_precision, parse_size, suggestion
from darkserve.serve import setting_values as values
from darkserve.serve.sizing import default_workers
from darkserve.system.resources import usable_memory


def api_key() -> str | None:
    return os.environ.get("DARKSERVE_API_KEY", "").strip() or None


def human(size: int) -> str:
    return ByteSize(size).human_readable(decimal=True)


def flag_name(keyword: str) -> str:
    return f"--{keyword.replace('_', '-')}"


@dataclass(frozen=True)
class Flag:
    """How a setting appears on the command line."""

    panel: str
    help: str
    metavar: str | None = None
    type: Any = None  # of what is typed, if that is not the field's type
    default: str | None = None  # as help shows it, if that is not the field's default


def _with_flag_name(parse: Callable[[str, Any], Any]) -> Callable[[Any, ValidationInfo], Any]:
    return lambda value, info: parse(flag_name(info.field_name or ""), value)


def _default_workers(settings: dict[str, Any]) -> int:
    return default_workers(len(settings["devices"]), settings["engines"], settings["cameras"] is not None)


def _default_request_memory() -> int:
    return min(usable_memory() // 4, 4 * 10**9)


_Bytes = Annotated[int, BeforeValidator(_with_flag_name(values.parse_bytes))]
_BytesOrShare = Annotated[int, BeforeValidator(_with_flag_name(values.parse_bytes_or_share))]
_Seconds = Annotated[float, AfterValidator(_with_flag_name(values.parse_seconds))]

_model = partial(Flag, "Model")
_server = partial(Flag, "Server")
_limit = partial(Flag, "Limits")


class HttpSettings(BaseModel):
    """The part that the live view has too."""

    model_config = ConfigDict(frozen=True, validate_default=True, defer_build=True)

    api_key: str | None = Field(default_factory=api_key, min_length=1, repr=False)
    root_path: Annotated[str, AfterValidator(values.parse_root_path), _server("A proxy's path prefix.", "PATH")] = ""
    access_log: Annotated[bool, _server("Log each request.")] = True


class Settings(HttpSettings):
    """Sizes are in bytes and times in seconds. A field is given by its alias, if it has one."""

    models: tuple[str, ...] = Field((), alias="model")
    models_folder: Annotated[Path | None, _model("Serve its subfolders, ONNX files and packed files.", "DIR")] = Field(
        None, alias="models"
    )
    default_model: Annotated[str | None, _model("For requests that name none.", "NAME")] = None
    watch: Annotated[bool, _model("Load changed and new models while serving.")] = False
    devices: Annotated[
        tuple[str, ...],
        BeforeValidator(values.parse_devices),
        _model("auto, cuda, cuda:N, a list such as cuda:0,1, cpu or reference.", "DEVICE", str),
    ] = Field("auto", alias="device")  # type: ignore[arg-type]

    # Their flags are those of the other commands.
    half: bool = False
    precision: str | None = None
    size: Annotated[tuple[int, int], BeforeValidator(parse_size)] | None = None
    weights: Path | None = None
    names: Path | None = None
    class_map: Path | None = None

    cameras: Annotated[Path | None, _server("Run and follow the cameras of this TOML file.", "FILE")] = None
    host: Annotated[str, _server("The address to listen on.", "HOST")] = "127.0.0.1"
    port: Annotated[int, _server("0 takes any free port.", "N")] = Field(8000, ge=0, le=65535)
    engines: Annotated[int | None, _server("Engine processes on each device.", "N", default="as many as help")] = Field(
        None, ge=1, le=16
    )
    workers: Annotated[int, _server("HTTP processes; 0 runs all as one.", "N", default="by cores")] = Field(
        default_factory=_default_workers, ge=0, le=256
    )
    allow_origins: Annotated[
        tuple[str, ...],
        BeforeValidator(values.parse_origins),
        _server("A web origin that may call the server; repeat it.", "URL", list[str], default="none"),
    ] = Field((), alias="allow_origin")
    frigate: Annotated[bool, _server("On the DeepStack routes: at most 20 objects, spelt as Frigate does.")] = False
    log_format: Annotated[Literal["text", "json"], _server("How to write the log.")] = "text"

    max_batch: Annotated[int | None, _limit("Images in a batch.", "N", default="what fits, to 32")] = Field(
        None, ge=1, le=1024
    )
    queue_size: Annotated[int, _limit("Requests under way for each model; more get a 429.", "N")] = Field(256, ge=1)
    deadline: Annotated[_Seconds, _limit("From upload to answer.", "SECONDS")] = 30
    upload_timeout: Annotated[_Seconds, _limit("For a body to arrive.", "SECONDS")] = 30
    max_body: Annotated[_Bytes, _limit("A request's body.", "SIZE", str, default="32MB")] = 32 * 10**6
    max_pixels: Annotated[int, _limit("An image's pixels.", "N")] = Field(100_000_000, ge=1)
    request_memory: Annotated[
        _Bytes, _limit("All bodies and images in flight.", "SIZE", str, default="RAM / 4, to 4GB")
    ] = Field(default_factory=_default_request_memory)
    gpu_memory: Annotated[
        _Bytes | None, _limit("Weights and workspace on each device.", "SIZE", str, default="all that is free")
    ] = None
    shadow_memory: Annotated[
        _BytesOrShare, _limit("Host copies of evicted models: a size, or a share of RAM.", "SIZE", str)
    ] = Field("0.25")  # type: ignore[assignment]

    @classmethod
    def parse(cls, given: Mapping[str, Any]) -> Self:
        """The settings for these keywords. A None means the default, and any fault is an OptionError."""
        known = [field.alias or name for name, field in cls.model_fields.items()]
        for keyword in given:
            if keyword not in known:
                raise OptionError(f"There is no setting {keyword!r}.{suggestion(keyword, known)}")
        try:
            return cls.model_validate({keyword: value for keyword, value in given.items() if value is not None})
        except ValidationError as error:
            first = error.errors()[0]
            raise OptionError(f"{first['loc'][0]}: {first['msg']}") from None

    @field_validator("precision")
    @classmethod
    def _include_half(cls, precision: str | None, info: ValidationInfo) -> str | None:
        return chosen_precision(precision, info.data.get("half", False))

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        if self.workers == 0 and len(self.devices) > 1:
            raise OptionError("Each device needs a process of its own, so --workers cannot be 0")
        if self.workers == 0 and self.engines and self.engines > 1:
            raise OptionError("Each engine needs a process of its own, so --workers cannot be 0")
        if self.workers and sys.platform != "linux":
            raise OptionError("--workers needs Linux. Here the server runs as one process")
        if self.request_memory > usable_memory():
            raise OptionError(f"--request-memory is more than the {human(usable_memory())} that may be used here")
        return self
