"""The file of `serve --cameras`: its cameras, and where their alerts go."""

import re
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from darkserve.errors import ModelError, OptionError
from darkserve.formats.text import quoted
from darkserve.formats.toml_file import TomlFile
from darkserve.media.video.addresses import expand_variables, is_stream, source_names
from darkserve.media.video.settings import ConnectionSettings
from darkserve.options import (
    DEFAULT_DECODE,
    Decode,
    DetectOptions,
    parse_decode,
    parse_rate,
    parse_switch,
    refusal,
    suggestion,
)
from darkserve.streams.alerts import AlertSettings
from darkserve.streams.layout import Layout, ShapeError

MOST_CAMERAS = 1000
# A name is part of routes, file names and MQTT topics. One of digits alone would read as an id.
_NAME = re.compile(r"(?!\d+$)\w([\w .-]{0,62}\w)?")
_STREAM_KEYS = ("url", "model", "fps", "decode", "track", "rtsp_transport", "tls_ca", "tls_verify", "record")
_KEYS = (*_STREAM_KEYS, "zones", "lines", *DetectOptions.model_fields)
_URL_WANTED = "url must be an rtsp://, rtmp://, http:// or https:// address in quotes, or a webcam such as /dev/video0"


@dataclass(frozen=True, kw_only=True)
class CameraConfig:
    """One camera's table. A camera restarts when this changes."""

    name: str
    url: str = field(repr=False)
    model: str | None
    options: Mapping[str, Any]  # of detection, over the model's own
    fps: float | None
    decode: Decode
    connection: ConnectionSettings
    record: Path | None
    layout: Layout

    @property
    def source(self) -> str:
        """What may be shown of its address."""
        return source_names([self.url])[0]


class CamerasFile:
    """It is checked as far as can be without the models. A fault is an OptionError that gives the line."""

    def __init__(self, path: Path) -> None:
        try:
            self._toml = TomlFile(path)
        except ModelError as error:
            raise OptionError(str(error)) from None
        self.is_blank = self._toml.is_blank
        self._folder = path.absolute().parent
        for key in self._toml.table:
            with self.blaming(key):
                if key not in ("cameras", "alerts"):
                    raise OptionError(f"unknown key {quoted(key)}. The file has [cameras.NAME] tables, and [alerts]")
        tables = self._table("cameras")
        with self.blaming("cameras"):
            if len(tables) > MOST_CAMERAS:
                raise OptionError(f"a server takes at most {MOST_CAMERAS} cameras")
        self.cameras = {name: self._camera(name) for name in tables}
        self.alerts = self._alerts()

    @contextmanager
    def blaming(self, *keys: str) -> Iterator[None]:
        """Puts that key's line before the text of an OptionError."""
        try:
            yield
        except OptionError as error:
            place = (*keys, error.name) if isinstance(error, ShapeError) else keys
            raise OptionError(f"{self._toml.path}, line {self._toml.line_of(place)}: {error}") from None

    def blaming_key(self, camera: str, key: str) -> AbstractContextManager[None]:
        """The same for a camera's key, however it is spelt, or for the camera if it does not set that key."""
        written = [each for each in self._toml.table["cameras"][camera] if _normal(each) == key]
        return self.blaming("cameras", camera, *written[:1])

    def _table(self, key: str) -> dict[str, Any]:
        table = self._toml.table.get(key, {})
        with self.blaming(key):
            if not isinstance(table, dict):
                heading = "[cameras.NAME], one for each camera" if key == "cameras" else f"[{key}]"
                raise OptionError(f"{key} must be written as {heading}")
        return table

    def _alerts(self) -> AlertSettings:
        table = self._table("alerts")
        for key, value in table.items():
            with self.blaming("alerts", key):
                AlertSettings.from_table({key: value}, self._folder)
        with self.blaming("alerts"):
            return AlertSettings.from_table(table, self._folder)

    def _camera(self, name: str) -> CameraConfig:
        table = self._camera_table(name)
        values = {}
        for key, value in table.items():
            with self.blaming_key(name, key):
                values[key] = self._value(key, value)
        with self.blaming_key(name, "tls_ca"):
            transport = values.get("rtsp_transport", "auto")
            connection = ConnectionSettings.parse(transport, values.get("tls_ca"), values.get("tls_verify", True))
        with self.blaming("cameras", name):
            if "url" not in values:
                raise OptionError(f"the camera {name} has no url")
            layout = Layout(zones=values.get("zones", {}), lines=values.get("lines", {}))
        return CameraConfig(
            name=name,
            url=values["url"],
            model=values.get("model"),
            options={key: value for key, value in values.items() if key in DetectOptions.model_fields},
            fps=values.get("fps"),
            decode=values.get("decode", DEFAULT_DECODE),
            connection=connection,
            record=values.get("record"),
            layout=layout,
        )

    def _camera_table(self, name: str) -> dict[str, Any]:
        written = self._toml.table["cameras"][name]
        with self.blaming("cameras", name):
            if not isinstance(written, dict):
                raise OptionError("each camera needs a table of its own, such as [cameras.gate], with a url in it")
            if not _NAME.fullmatch(name):
                raise OptionError(
                    f"{quoted(name)} cannot be a camera's name. Use up to 64 letters, digits, spaces, dots, - and _, "
                    "and not digits alone"
                )
        table = {}
        for key, value in written.items():
            with self.blaming("cameras", name, key):
                if _normal(key) not in _KEYS:
                    hint = suggestion(key, _KEYS) or f" The keys are {', '.join(_KEYS)}."
                    raise OptionError(f"unknown key {quoted(key)}.{hint}")
                if _normal(key) in table:
                    raise OptionError(f"{_normal(key)} is given twice")
            table[_normal(key)] = value
        return table

    def _value(self, key: str, value: Any) -> Any:
        match key:
            case "url":
                return _parse_url(value)
            case "model":
                return _parse_text(key, value, "a served model's name")
            case "fps":
                return parse_rate(key, value)
            case "decode":
                return parse_decode(key, value)
            case "track":
                if not parse_switch(key, value):
                    raise OptionError("track cannot be false: the server's cameras are always tracked")
            case "rtsp_transport":
                ConnectionSettings.parse(value, None, True)
            case "tls_verify":
                return parse_switch(key, value)
            case "tls_ca" | "record":
                return self._folder / Path(expand_variables(_parse_text(key, value, "a path"))).expanduser()
            case "zones" | "lines":
                Layout.model_validate({key: value})
            case _:
                DetectOptions().updated({key: value})
        return value


def _normal(key: str) -> str:
    return key.replace("-", "_")


def _parse_text(key: str, value: Any, wanted: str) -> str:
    if not isinstance(value, str) or not value.strip() or not value.isprintable():
        raise refusal(key, f"{wanted} in single quotes", value)
    return value.strip()


def _parse_url(value: Any) -> str:
    """A refusal does not repeat the value, which may hold a password."""
    if type(value) not in (str, int):
        raise OptionError(_URL_WANTED)
    url = expand_variables(str(value).strip())
    if not is_stream(url):
        raise OptionError(_URL_WANTED)
    return url
