"""The text of a cfg: sections, keys and Darknet's way of reading values."""

import logging
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import NamedTuple

from darkserve.errors import ModelError
from darkserve.formats.darknet.side_files import path_value, read_tree
from darkserve.formats.network import MAX_LAYERS
from darkserve.formats.text import find_mentioned, numbered_lines, quoted, read_text, suggestion
from darkserve.graph.heads import WordTree

log = logging.getLogger(__name__)

MAX_LINES = 65536
MAX_LIST = 1024
MAX_INTEGER = 1 << 20
MAX_WARNINGS = 20

ALIASES = {
    "network": "net",
    "conv": "convolutional",
    "deconv": "deconvolutional",
    "conn": "connected",
    "max": "maxpool",
    "avg": "avgpool",
    "local_avg": "local_avgpool",
    "soft": "softmax",
    "lrn": "normalization",
    "silence": "empty",
}

_INTEGER = re.compile(r"[+-]?[0-9]+")
_FLOAT = re.compile(r"[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?")


class Option(NamedTuple):
    value: str  # as written; empty for a key with no `=`
    line: int


class Warnings:
    """Logs each of a file's oddities once, however often the file is lowered."""

    def __init__(self) -> None:
        self._given: set[str] = set()

    def add(self, message: str) -> None:
        if message not in self._given and len(self._given) < MAX_WARNINGS:
            self._given.add(message)
            log.warning("%s", message)


def _bare(text: str) -> str:
    """Without its comment and, as in Darknet, without any blank."""
    return "".join(re.split("[#;]", text, maxsplit=1)[0].split())


@dataclass(eq=False)
class Section:
    source: str
    name: str
    line: int
    layer: int  # -1 for [net]
    warnings: Warnings
    options: dict[str, Option] = field(default_factory=dict)
    asked: set[str] = field(default_factory=set)  # the keys that the lowering has looked for

    def place(self, key: str = "") -> str:
        line = self.options[key].line if key in self.options else self.line
        layer = f"layer {self.layer}, " if self.layer >= 0 else ""
        return f"{self.source}, line {line} ({layer}[{self.name}])"

    def error(self, message: str, key: str = "") -> ModelError:
        return ModelError(f"{self.place(key)}: {message}")

    def missing(self, key: str) -> ModelError:
        for written in self.options:
            if written != key and written.lower() == key:
                return self.error(f"keys are lower case: write {key}, not {written}", written)
        return self.error(f"the key {key} is missing")

    def warn(self, message: str, key: str = "") -> None:
        self.warnings.add(f"{self.place(key)}: {message}")

    def text(self, key: str, default: str = "") -> str:
        self.asked.add(key)
        return (_bare(self.options[key].value) if key in self.options else "") or default

    def path(self, key: str) -> str:
        return path_value(self.options[key].value) if self.text(key) else ""

    def choice(self, key: str, default: str, known: Collection[str]) -> str:
        value = self.text(key, default)
        if value not in known:
            cure = suggestion(value, known) or f" The choices are {', '.join(known)}."
            raise self.error(f"unknown {key} {quoted(value)}.{cure}", key)
        return value

    def integer(self, key: str, default: int, least: int = 1, most: int = MAX_INTEGER) -> int:
        text = self.text(key)
        value = self._number(key, text, _INTEGER) if text else default
        if not least <= value <= most:
            raise self.error(f"{key} must be from {least} to {most}, not {quoted(text or str(default))}", key)
        return int(value)

    def flag(self, key: str) -> bool:
        return self._number(key, self.text(key, "0"), _INTEGER) != 0

    def real(self, key: str, default: float) -> float:
        return self._number(key, self.text(key), _FLOAT) if self.text(key) else default

    def integers(self, key: str) -> list[int]:
        items = self._items(key)
        if "" in items:
            self.warn(f"{key} has a stray comma, which adds the item 0 as it does in Darknet", key)
        return [int(self._number(key, item or "0", _INTEGER)) for item in items]

    def reals(self, key: str) -> list[float]:
        items = self._items(key)
        if items and not items[-1]:
            items.pop()
        return [self._number(key, item, _FLOAT) for item in items]

    def _items(self, key: str) -> list[str]:
        items = self.text(key).split(",") if self.text(key) else []
        if len(items) > MAX_LIST:
            raise self.error(f"{key} has {len(items)} items; the limit is {MAX_LIST}", key)
        return items

    def _number(self, key: str, text: str, form: re.Pattern[str]) -> float:
        """The longest prefix that is a number, else 0: the weights were trained on that reading."""
        prefix = match[0] if (match := form.match(text)) else "0"
        value = float(prefix)
        if abs(value) > 1e15:
            raise self.error(f"{quoted(text)} is too large for {key}", key)
        if prefix != text:
            self.warn(f"{quoted(text)} in {key} is read as {value:g}, as Darknet reads it", key)
        return value


@dataclass(frozen=True, eq=False)
class Cfg:
    source: str  # what messages call it
    text: str
    net: Section
    layers: tuple[Section, ...]
    find_tree: Callable[[str], WordTree | None]  # from the value of a `tree` key
    class_map: list[int] | None = None  # a packed model's own


def parse_cfg(text: str, source: str = "cfg", find_tree: Callable[[str], WordTree | None] = lambda _: None) -> Cfg:
    sections: list[Section] = []
    warnings = Warnings()
    for number, line in numbered_lines(text):
        if number > MAX_LINES:
            raise ModelError(f"{source} is too long for a cfg: the limit is {MAX_LINES} lines")
        if not line or line[0] in "#;":
            continue
        if line[0] == "[":
            header = re.fullmatch(r"\[(\w{1,40})\]", _bare(line).lower())
            if not header:
                raise ModelError(f"{source}, line {number}: expected a [section] alone on its line, not {quoted(line)}")
            if len(sections) > MAX_LAYERS:
                raise ModelError(f"{source}, line {number}: too many layers; the limit is {MAX_LAYERS}")
            sections.append(Section(source, ALIASES.get(header[1], header[1]), number, len(sections) - 1, warnings))
        elif sections:
            _add_option(sections[-1], line, number)
        else:
            raise ModelError(f"{source}, line {number}: a cfg starts with [net], not {quoted(line)}")
    if not sections:
        raise ModelError(f"{source} is empty, but a cfg needs [net] and at least one layer")
    if sections[0].name != "net":
        raise ModelError(f"{source}, line {sections[0].line}: a cfg starts with [net], not [{sections[0].name}]")
    if len(sections) == 1:
        raise ModelError(f"{source} has no layers after [net]. Was it cut short?")
    return Cfg(source, text, sections[0], tuple(sections[1:]), cache(find_tree))


def _add_option(section: Section, line: str, number: int) -> None:
    key, equals, value = _bare(line).partition("=")
    place = f"{section.source}, line {number}: {quoted(key)}"
    if first := section.options.get(key):
        section.warnings.add(f"{place} is repeated; the first, on line {first.line}, wins")
    elif value:
        section.options[key] = Option(line.partition("=")[2], number)
    else:
        section.warnings.add(f"{place} has no value")
        if not equals:  # Darknet forgets `key=`, but lets a bare `key` hide a later one
            section.options[key] = Option("", number)


def read_cfg(path: Path) -> Cfg:
    def find_tree(mention: str) -> WordTree | None:
        found = find_mentioned(mention, path)
        return read_tree(found) if found else None

    # Keys and numbers are ASCII, so a comment in an old code page does no harm.
    return parse_cfg(read_text(path, "cfg", errors="replace"), str(path), find_tree)
