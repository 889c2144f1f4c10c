"""A camera's zones and lines, as the cameras file gives them."""

import reprlib
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, field_validator

from darkserve.errors import OptionError
from darkserve.options import refusal
from darkserve.streams.geometry import Point, crosses_itself, has_area

MOST_SHAPES = 64  # zones of a camera, and lines
MOST_CORNERS = 100
LONGEST_NAME = 64

Shape = TypeVar("Shape")


class ShapeError(OptionError):
    """It names the zone or line at fault, so that its line in the file can be found."""

    def __init__(self, message: str, name: str) -> None:
        super().__init__(message)
        self.name = name


class Layout(BaseModel):
    """Points are fractions of the picture's width and height, from its top left. A bad one raises OptionError."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    zones: dict[str, tuple[Point, ...]] = {}
    lines: dict[str, tuple[Point, Point]] = {}

    def __bool__(self) -> bool:
        return bool(self.zones or self.lines)

    @field_validator("zones", mode="plain")
    @classmethod
    def _parse_zones(cls, table: Any) -> dict[str, tuple[Point, ...]]:
        _check_names("zones", table, "{drive = [[0.1, 0.5], [0.9, 0.5], [0.5, 1]]}")
        return _parse_each("zones", table, _parse_zone)

    @field_validator("lines", mode="plain")
    @classmethod
    def _parse_lines(cls, table: Any) -> dict[str, tuple[Point, Point]]:
        _check_names("lines", table, "{door = [[0.5, 0], [0.5, 1]]}")
        return _parse_each("lines", table, _parse_line)


def _check_names(key: str, table: Any, example: str) -> None:
    if not isinstance(table, Mapping):
        raise refusal(key, f"a table of names and points, such as {example}", table)
    if len(table) > MOST_SHAPES:
        raise OptionError(f"{key} has {len(table)} entries, and a camera may have {MOST_SHAPES}")
    for name in table:
        if not (isinstance(name, str) and name.strip() and name.isprintable() and len(name) <= LONGEST_NAME):
            raise OptionError(f"{key} needs names of 1 to {LONGEST_NAME} visible characters, not {reprlib.repr(name)}")


def _parse_each(key: str, table: Mapping[str, Any], parse: Callable[[str, Any], Shape]) -> dict[str, Shape]:
    shapes = {}
    for name, points in table.items():
        try:
            shapes[name] = parse(f"{key}.{name}", points)
        except OptionError as error:
            raise ShapeError(str(error), name) from None
    return shapes


def _parse_zone(key: str, value: Any) -> tuple[Point, ...]:
    if not isinstance(value, list | tuple) or not 3 <= len(value) <= MOST_CORNERS:
        raise refusal(key, f"a list of 3 to {MOST_CORNERS} corners, each [x, y]", value)
    points = [_parse_point(key, point) for point in value]
    # Many tools repeat the first corner at the end.
    corners = tuple(
        point for point, following in zip(points, points[1:] + points[:1], strict=True) if point != following
    )
    if crosses_itself(corners):
        raise OptionError(f"{key} has edges that cross; list its corners in order around the zone")
    if not has_area(corners):
        raise OptionError(f"{key} has no area, since its corners lie on one line")
    return corners


def _parse_line(key: str, value: Any) -> tuple[Point, Point]:
    if not isinstance(value, list | tuple) or len(value) != 2:
        raise refusal(key, "a list of two ends, each [x, y]", value)
    start = _parse_point(key, value[0])
    end = _parse_point(key, value[1])
    if start == end:
        raise OptionError(f"{key} has both ends at the same point")
    if any(start[axis] == end[axis] and start[axis] in (0, 1) for axis in (0, 1)):
        raise OptionError(f"{key} lies on the picture's border, where nothing is seen to cross it; move it inward")
    return start, end


def _parse_point(key: str, value: Any) -> Point:
    is_pair = isinstance(value, list | tuple) and len(value) == 2
    if not is_pair or any(type(number) not in (int, float) for number in value):
        raise OptionError(f"{key} has {reprlib.repr(value)} where a point such as [0.5, 0.25] belongs")
    if not all(0 <= number <= 1 for number in value):
        raise OptionError(f"{key} has the point {reprlib.repr(value)}; write fractions of the picture, from 0 to 1")
    return float(value[0]), float(value[1])
