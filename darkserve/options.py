"""The one schema of options. Python, HTTP, the flags and darkserve.toml take their names, checks and help from it."""

import reprlib
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, fields, replace
from difflib import get_close_matches
from functools import cache
from numbers import Integral, Real
from typing import Any, Literal, NamedTuple, Self, get_args

import numpy as np

from darkserve.errors import OptionError

Decode = Literal["auto", "cpu", "gpu"]  # where video is decoded
DEFAULT_DECODE: Decode = "auto"
LEAST_TILE = 32
_LARGEST_COUNT = 2**31 - 1  # engines hold counts as int32
_WORDS = {"true": True, "1": True, "yes": True, "on": True, "false": False, "0": False, "no": False, "off": False}


def refusal(name: str, wanted: str, value: object) -> OptionError:
    return OptionError(f"{name} must be {wanted}, not {reprlib.repr(value)}")


def suggestion(word: str, among: Iterable[str]) -> str:
    """A question that ends a message, if `word` looks like a slip for one of `among`."""
    known = {candidate.lower(): candidate for candidate in among}
    return "".join(f" Did you mean {known[match]!r}?" for match in get_close_matches(word[:100].lower(), known, 1))


def parse_fraction(name: str, value: Any) -> float:
    if isinstance(value, str | Real) and not isinstance(value, bool):
        with suppress(ValueError, OverflowError):
            if 0 <= (number := float(value)) <= 1:
                return number
    raise refusal(name, "a number from 0 to 1", value)


def parse_count(name: str, value: Any, least: int = 1) -> int:
    if isinstance(value, str | Integral) and not isinstance(value, bool):
        with suppress(ValueError):
            if (number := int(value)) >= least:
                return min(number, _LARGEST_COUNT)
    raise refusal(name, f"a whole number, {least} or more", value)


def parse_rate(name: str, value: Any) -> float:
    if isinstance(value, Real) and not isinstance(value, bool) and 0 < float(value) < float("inf"):
        return float(value)
    raise refusal(name, "a number above 0", value)


def parse_switch(name: str, value: Any) -> bool:
    if isinstance(value, str | Integral | np.bool_) and (word := str(value).strip().lower()) in _WORDS:
        return _WORDS[word]
    raise refusal(name, "true or false", value)


def parse_decode(name: str, value: Any) -> Decode:
    if value not in get_args(Decode):
        raise refusal(name, "auto, cpu or gpu", value)
    return value


def parse_size(value: Any) -> tuple[int, int]:
    """A network's (width, height), from a pair, `608x352`, or one number for a square."""
    sides = value.lower().split("x") if isinstance(value, str) else value if isinstance(value, Iterable) else [value]
    with suppress(OptionError):
        if len(lengths := [parse_count("size", side) for side in sides]) in (1, 2):
            return lengths[0], lengths[-1]
    raise refusal("size", "a width and a height, such as 608x352", value)


def _parse_classes(name: str, value: Any) -> tuple[str | int, ...] | None:
    if isinstance(value, str):
        return tuple(dict.fromkeys(item.strip() for item in value.split(",") if item.strip())) or None
    items = list(value) if isinstance(value, Iterable) and not isinstance(value, bytes) else [value]
    if any(isinstance(item, bool) or not isinstance(item, str | Integral) for item in items):
        raise refusal(name, "labels or class ids", value)
    return tuple(dict.fromkeys(item if isinstance(item, str) else int(item) for item in items))


def _parse_tile(name: str, value: Any) -> int | str | None:
    if str(value).strip().lower() == "auto":
        return "auto"
    with suppress(OptionError):
        return "auto" if parse_switch(name, value) else None
    with suppress(OptionError):
        return parse_count(name, value, LEAST_TILE)
    raise refusal(name, f"auto, off, or a side of {LEAST_TILE} pixels or more", value)


class Kind(NamedTuple):
    """A type of option."""

    parse: Callable[[str, Any], Any]
    type: type  # of its flag
    json_schema: dict[str, Any]
    toml_types: tuple[Any, ...]
    wanted: str  # what a message about darkserve.toml asks for


FRACTION = Kind(parse_fraction, float, {"type": "number", "minimum": 0, "maximum": 1}, (int, float), "a number")
_COUNT = Kind(parse_count, int, {"type": "integer", "minimum": 1}, (int,), "a whole number")
_SWITCH = Kind(parse_switch, bool, {"type": "boolean"}, (bool,), "true or false")
_CLASSES = Kind(_parse_classes, str, {"type": "string"}, (list, str, int), "a list of labels or ids")
_TILE = Kind(_parse_tile, str, {"type": "string"}, (str, int), '"auto" or a number of pixels')


class Option(NamedTuple):
    kind: Kind
    help: str
    default: str  # as help shows it


def _option(default: Any, kind: Kind, help: str, shown: str = "") -> Any:
    return field(default=default, metadata={"option": Option(kind, help, shown or str(default).lower())})


@dataclass(frozen=True, kw_only=True)
class Options:
    """Valid options. Each may be given as text, and is held as its own type."""

    @classmethod
    @cache
    def schema(cls) -> dict[str, Option]:
        return {each.name: each.metadata["option"] for each in fields(cls)}

    def __post_init__(self) -> None:
        for name, option in self.schema().items():
            value = getattr(self, name)
            if value is not None or getattr(type(self), name) is not None:
                object.__setattr__(self, name, option.kind.parse(name, value))

    def updated(self, values: Mapping[str, Any]) -> Self:
        """These options with `values` in their place. A None changes nothing; an unknown name is refused."""
        for name in values:
            if name not in (known := self.schema()):
                hint = suggestion(name, known) or f" The options are {', '.join(known)}."
                raise OptionError(f"There is no option {reprlib.repr(name)}.{hint}")
        given = {name: value for name, value in values.items() if value is not None}
        return replace(self, **given) if given else self


@dataclass(frozen=True, kw_only=True)
class DetectOptions(Options):
    threshold: float = _option(0.25, FRACTION, "The least score.")
    nms: float = _option(0.45, FRACTION, "The overlap limit; 0 turns NMS off.")
    agnostic: bool = _option(False, _SWITCH, "One label for each object, with NMS across classes.")
    classes: tuple[str | int, ...] | None = _option(None, _CLASSES, "The labels or ids to keep, such as dog,2.", "all")
    max_detections: int = _option(1000, _COUNT, "The most detections to give; the best are kept.")
    letterbox: bool | None = _option(None, _SWITCH, "Keep the aspect ratio.", "the cfg's")
    tile: int | Literal["auto"] | None = _option(None, _TILE, "Also search tiles: auto, or a side in pixels.", "off")
    hier_thresh: float = _option(0.5, FRACTION, "How sure a WordTree must be to go one level down.")


@dataclass(frozen=True, kw_only=True)
class ClassifyOptions(Options):
    top: int = _option(5, _COUNT, "How many classes to give.")
