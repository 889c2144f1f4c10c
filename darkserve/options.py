"""The detection options, checked in one place whether they come from Python, HTTP, flags or darkserve.toml."""

import reprlib
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from difflib import get_close_matches
from numbers import Integral, Real
from typing import Any, Literal

import numpy as np

from darkserve.errors import OptionError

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


def parse_switch(name: str, value: Any) -> bool:
    if isinstance(value, str | Integral | np.bool_) and (word := str(value).strip().lower()) in _WORDS:
        return _WORDS[word]
    raise refusal(name, "true or false", value)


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


_PARSERS: dict[str, Callable[[str, Any], Any]] = {
    "threshold": parse_fraction,
    "nms": parse_fraction,
    "agnostic": parse_switch,
    "classes": _parse_classes,
    "max_detections": parse_count,
    "letterbox": parse_switch,
    "tile": _parse_tile,
    "hier_thresh": parse_fraction,
}
OPTION_NAMES = tuple(_PARSERS)


@dataclass(frozen=True, kw_only=True)
class DetectOptions:
    """Valid options. Each may be given as text, and is held as its own type."""

    threshold: float = 0.25
    nms: float = 0.45
    agnostic: bool = False
    classes: tuple[str | int, ...] | None = None  # None: all
    max_detections: int = 1000
    letterbox: bool | None = None  # None: the cfg's
    tile: int | Literal["auto"] | None = None
    hier_thresh: float = 0.5

    def __post_init__(self) -> None:
        for name, parse in _PARSERS.items():
            value = getattr(self, name)
            if value is not None or getattr(DetectOptions, name) is not None:
                object.__setattr__(self, name, parse(name, value))

    def updated(self, values: Mapping[str, Any]) -> "DetectOptions":
        """These options with `values` in their place. A None changes nothing; an unknown name is refused."""
        for name in values:
            if name not in _PARSERS:
                hint = suggestion(name, OPTION_NAMES) or f" The options are {', '.join(OPTION_NAMES)}."
                raise OptionError(f"There is no option {reprlib.repr(name)}.{hint}")
        given = {name: value for name, value in values.items() if value is not None}
        return replace(self, **given) if given else self
