"""Points, lines and polygons in a picture, whose y axis points down.

Distances are in units of `scale`, which has a length along x and another along y.
"""

import math
from collections.abc import Iterator, Sequence
from itertools import combinations

Point = tuple[float, float]
Segment = tuple[Point, Point]

_LEAST_AREA = 1e-9


def edges_of(corners: Sequence[Point]) -> Iterator[Segment]:
    return zip(corners, [*corners[1:], *corners[:1]], strict=True)


def side_of(line: Segment, point: Point) -> float:
    """Positive on the right of a line that is drawn from top to bottom."""
    (x1, y1), (x2, y2) = line
    return (y2 - y1) * (point[0] - x1) - (x2 - x1) * (point[1] - y1)


def distance_to_line(line: Segment, point: Point, scale: Point) -> float:
    """To the line without ends, with the sign of `side_of`."""
    (x1, y1), (x2, y2) = line
    return side_of(line, point) / math.hypot((y2 - y1) * scale[0], (x2 - x1) * scale[1])


def distance_to_polygon(edges: Sequence[Segment], point: Point, scale: Point) -> float:
    """To its nearest edge: positive inside, and negative outside."""
    x, y = point
    scale_x, scale_y = scale
    least = math.inf
    sign = -1
    for (x1, y1), (x2, y2) in edges:
        if (y1 > y) != (y2 > y) and x < x1 + (y - y1) * (x2 - x1) / (y2 - y1):
            sign = -sign
        edge_x = (x2 - x1) / scale_x
        edge_y = (y2 - y1) / scale_y
        to_x = (x - x1) / scale_x
        to_y = (y - y1) / scale_y
        along = (to_x * edge_x + to_y * edge_y) / (edge_x * edge_x + edge_y * edge_y)
        along = 0 if along < 0 else 1 if along > 1 else along  # calls of min and max are slow
        distance = math.hypot(to_x - along * edge_x, to_y - along * edge_y)
        if distance < least:
            least = distance
    return sign * least


def passes_between_ends(path: Segment, line: Segment) -> bool:
    """Of a path from one side of the line to the other."""
    return side_of(path, line[0]) * side_of(path, line[1]) <= 0


def crosses_itself(corners: Sequence[Point]) -> bool:
    return any(_separates(one, other) and _separates(other, one) for one, other in combinations(edges_of(corners), 2))


def has_area(corners: Sequence[Point]) -> bool:
    return abs(sum(x1 * y2 - x2 * y1 for (x1, y1), (x2, y2) in edges_of(corners))) / 2 > _LEAST_AREA


def _separates(line: Segment, ends: Segment) -> bool:
    return side_of(line, ends[0]) * side_of(line, ends[1]) < 0
