"""darkserve.toml: one model's own files and defaults."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from darkserve.errors import ModelError
from darkserve.formats.architecture import InputRules
from darkserve.formats.text import find_mentioned, quoted, suggestion
from darkserve.formats.toml_file import TomlFile
from darkserve.options import DetectOptions

FILE_NAME = "darkserve.toml"

_PATH = (str,), "a path in quotes"
_OPTIONS = {name: (option.kind.toml_types, option.kind.wanted) for name, option in DetectOptions.describe().items()}
_INPUT_RULES = {
    "resize": ((str,), '"half_pixel" or "align_corners"'),
    "placement": ((str,), '"centre", "top_left" or "darknet"'),
    "padding": ((int, float), "a level from 0 to 255"),
    "channel_order": ((str,), '"rgb" or "bgr"'),
    "input_range": ((int,), "1 or 255"),
}
_KEYS: dict[str, tuple[tuple[type, ...], str]] = {
    "weights": _PATH,
    "names": _PATH,
    "map": _PATH,
    "size": ((str, list, int), '"WIDTHxHEIGHT"'),
    "precision": ((str,), '"fp32", "fp16" or "int8"'),
    **_INPUT_RULES,
    **_OPTIONS,
}


@dataclass(frozen=True)
class Settings:
    source: Path | None = None
    paths: Mapping[str, str] = field(default_factory=dict)  # as written
    size: tuple[int, int] | None = None  # width, height
    precision: str | None = None
    options: Mapping[str, Any] = field(default_factory=dict)  # detection options; their ranges are not checked here
    input_rules: Mapping[str, Any] = field(default_factory=dict)  # some fields of `InputRules`

    def file(self, key: str) -> Path | None:
        """The file under `weights`, `names` or `map`. Sought only on demand, since a flag may stand in for it."""
        if self.source is None or key not in self.paths:
            return None
        if found := find_mentioned(self.paths[key], self.source):
            return found
        raise ModelError(f"{self.source}: the {key} file {self.paths[key]!r} is not found")

    @property
    def class_map(self) -> Path | None:
        return self.file("map")

    def over(self, others: "Settings") -> "Settings":
        """These settings, with `others` for what they leave out."""
        return Settings(
            source=self.source or others.source,
            paths=self.paths,
            size=self.size or others.size,
            precision=self.precision or others.precision,
            options={**others.options, **self.options},
            input_rules={**others.input_rules, **self.input_rules},
        )


def stored_settings(path: Path, table: Mapping[str, Any]) -> Settings:
    """Those that a model's own file holds. A key that this version does not know is ignored."""
    return _checked(path, {key: value for key, value in table.items() if key in _KEYS and _KEYS[key] is not _PATH})


def read_settings(path: Path) -> Settings:
    if not path.exists():
        return Settings()
    return _checked(path, {key.replace("-", "_"): value for key, value in TomlFile(path).table.items()})


def _checked(path: Path, table: dict[str, Any]) -> Settings:
    for key, value in table.items():
        if key not in _KEYS:
            cure = suggestion(key, _KEYS) or f" The keys are {', '.join(_KEYS)}."
            raise ModelError(f"{path}: unknown key {quoted(key)}.{cure}")
        if type(value) not in _KEYS[key][0] or not _is_allowed(key, value):
            raise ModelError(f"{path}: {key} must be {_KEYS[key][1]}, not {quoted(str(value))}")
    return Settings(
        path,
        {key: table[key] for key in ("weights", "names", "map") if key in table},
        _parse_size(path, table["size"]) if "size" in table else None,
        table.get("precision"),
        {key: value for key, value in table.items() if key in _OPTIONS},
        {key: value for key, value in table.items() if key in _INPUT_RULES},
    )


def _is_allowed(key: str, value: object) -> bool:
    if key in _INPUT_RULES:
        try:
            InputRules.model_validate({key: value})
        except ValidationError:
            return False
    return key != "precision" or value in ("fp32", "fp16", "int8")


def _parse_size(path: Path, value: str | int | list[object]) -> tuple[int, int]:
    text = "x".join(map(str, value)) if isinstance(value, list) else str(value)
    if match := re.fullmatch(r"([0-9]{1,9})(?:x([0-9]{1,9}))?", text.lower().replace(" ", "")):
        return int(match[1]), int(match[2] or match[1])
    raise ModelError(f'{path}: size must be "WIDTHxHEIGHT", such as "608x352", not {quoted(text)}')
