"""Follows one camera's tracked objects through its zones and over its lines.

Most objects are far from any edge. Each remembers how far it can move with no effect, so it costs one test a frame.
"""

import math
import time
from itertools import count
from typing import Any

from darkserve.results import Detections
from darkserve.streams.alerts.alert import Alert, AlertType
from darkserve.streams.geometry import Point, distance_to_line, distance_to_polygon, edges_of
from darkserve.streams.layout import Layout
from darkserve.streams.zone_states import CONFIRM_SECONDS, LineState, ZoneState

# The margin around an edge, as shares of a box's width and height.
MARGIN_ACROSS = 0.25
MARGIN_DOWN = 0.08
# An object is gone when it has been unseen this long. One that stood still, such as a parked car, gets longer.
GONE_SECONDS = 3.0
GONE_FRAMES = 3
GONE_SHARE_OF_STILL_TIME = 0.25
MOST_GONE_SECONDS = 60.0
# After a start or a break, objects that appear within this time were there already.
SETTLE_SECONDS = 1.0
SETTLE_FRAMES = 3
# A break is a new connection, or a gap between frames that is longer than both of these.
BREAK_SECONDS = 3.0
BREAK_STEPS = 3

_LEAST_MARGIN = 0.002  # of the picture
_BORDER = 1e-4  # a box that the picture cuts off still stands within a zone that reaches the border
_SAME_PLACE = 0.5  # of a box's width and height, for a new track to continue a lost one
_SAME_SIZE = 1.5
_MOST_EARLIER_IDS = 4

Counts = dict[str, dict[str, dict[str, int]]]


class _Object:
    """It outlives its track where another continues it."""

    __slots__ = (
        "anchor",
        "confirmed",
        "earlier_ids",
        "first_seconds",
        "found",
        "frame",
        "lines",
        "point",
        "row",
        "seconds",
        "size",
        "slack_x",
        "slack_y",
        "still_point",
        "still_seconds",
        "was_there",
        "zones",
    )

    def __init__(self, found: Detections, row: int, point: Point, seconds: float, was_there: bool) -> None:
        self.first_seconds = seconds
        self.was_there = was_there  # when the camera started
        self.confirmed = False  # it is more than a passing false detection
        self.earlier_ids: list[int] = []  # of its last tracks, which may return
        self.zones: list[ZoneState] = []
        self.lines: list[LineState] = []
        # As it was last seen.
        self.found = found
        self.row = row
        self.point = point
        self.seconds = seconds
        self.frame = 0
        # As it was last examined.
        self.size = (0.0, 0.0)
        self.anchor = point
        self.slack_x = 0.0
        self.slack_y = 0.0
        self.still_point = point
        self.still_seconds = seconds

    @property
    def class_id(self) -> int:
        return int(self.found.class_ids[self.row])

    def patience(self) -> float:
        """The seconds for which it may go unseen."""
        still = self.seconds - self.still_seconds
        return min(max(GONE_SECONDS, GONE_SHARE_OF_STILL_TIME * still), MOST_GONE_SECONDS)


class ZoneMonitor:
    """`update` takes the camera's frames in order. Any thread may call `counts`."""

    def __init__(self, camera: str, layout: Layout, counts: Counts | None = None) -> None:
        """The totals go on from `counts`, which an earlier monitor of this camera gave."""
        self._camera = camera
        self._zones = {name: list(edges_of(corners)) for name, corners in layout.zones.items()}
        self._lines = layout.lines
        self._zone_counts = {name: {"inside": 0, "entered": 0, "left": 0} for name in layout.zones}
        self._line_counts = {name: {"in": 0, "out": 0} for name in layout.lines}
        if counts:
            self._go_on_from(counts)
        self._objects: dict[int, _Object] = {}  # by track id; negative for those from before a break
        self._spare_keys = count(-1, -1)
        self._alerts: list[Alert] = []
        self._timestamp = 0.0
        self._frame = 0
        self._seconds = 0.0  # of video, without its breaks
        self._step = 0.0
        self._last_time: float | None = None
        self._usual_step = math.inf
        self._connection = 0
        self._is_starting = True  # no break has come since it first settled
        self._break_frame = 0
        self._break_seconds = 0.0

    def counts(self) -> Counts:
        return {
            "zones": {name: dict(counts) for name, counts in self._zone_counts.items()},
            "lines": {name: dict(counts) for name, counts in self._line_counts.items()},
        }

    def update(self, found: Detections, seconds: float, timestamp: float | None, connection: int = 0) -> list[Alert]:
        """The alerts of a tracked frame. `connection` is a number that changes when the camera connects again."""
        if not self._zones and not self._lines:
            return []
        assert found.track_ids is not None
        self._alerts = []
        self._timestamp = time.time() if timestamp is None else timestamp
        self._advance(seconds, connection)
        width, height = found.image_size
        objects = self._objects
        frame = self._frame
        now = self._seconds
        new = []
        for row, track_id, (x1, y1, x2, y2) in zip(count(), found.track_ids.tolist(), found.boxes.tolist()):
            x = (x1 + x2) / (2 * width)
            y = (y2 if y2 > y1 else y1) / height
            one = objects.get(track_id)
            if one is None:
                new.append((track_id, row, _within_picture(x, y)))
                continue
            one.found = found
            one.row = row
            one.frame = frame
            one.seconds = now
            anchor_x, anchor_y = one.anchor
            if abs(x - anchor_x) < one.slack_x and abs(y - anchor_y) < one.slack_y:
                one.point = (x, y)
            else:
                self._examine(one, _within_picture(x, y), (abs(x2 - x1) / width, abs(y2 - y1) / height))
        for track_id, row, point in new:
            self._add(track_id, found, row, point)
        if len(objects) > len(found):
            self._remove_gone()
        return self._alerts

    def _go_on_from(self, counts: Counts) -> None:
        for name in self._zones.keys() & counts.get("zones", {}).keys():
            self._zone_counts[name] = counts["zones"][name] | {"inside": 0}
        for name in self._lines.keys() & counts.get("lines", {}).keys():
            self._line_counts[name] = dict(counts["lines"][name])

    def _advance(self, seconds: float, connection: int) -> None:
        step = 0.0 if self._last_time is None else seconds - self._last_time
        is_gap = step > max(BREAK_SECONDS, BREAK_STEPS * self._usual_step)
        is_break = self._last_time is not None and (is_gap or step < 0 or connection != self._connection)
        if step > 0:  # frames arrive in bursts, so the usual step falls slowly
            self._usual_step = step if self._frame == 1 else max(step, 0.8 * self._usual_step)
        self._last_time = seconds
        self._connection = connection
        self._frame += 1
        self._step = 0.0 if is_break else step
        self._seconds += self._step
        if is_break:
            self._start_after_break()

    def _start_after_break(self) -> None:
        """The tracker may give an old id to another object now, and nobody saw the paths that were taken."""
        self._is_starting = self._is_starting and self._is_settling()
        self._break_frame = self._frame
        self._break_seconds = self._seconds
        known = [one for one in self._objects.values() if one.confirmed]
        self._objects = {next(self._spare_keys): one for one in known}
        for one in known:
            one.earlier_ids = []
            one.lines = []

    def _is_settling(self) -> bool:
        return self._seconds - self._break_seconds < SETTLE_SECONDS or self._frame - self._break_frame <= SETTLE_FRAMES

    def _add(self, track_id: int, found: Detections, row: int, point: Point) -> None:
        x1, y1, x2, y2 = found.boxes[row].tolist()
        size = (abs(x2 - x1) / found.image_size[0], abs(y2 - y1) / found.image_size[1])
        one = self._take_lost(track_id, int(found.class_ids[row]), point, size)
        if one is None:
            one = _Object(found, row, point, self._seconds, was_there=self._is_starting and self._is_settling())
            one.zones = [ZoneState(inside=False) for _ in self._zones]
        one.found = found
        one.row = row
        one.frame = self._frame
        one.seconds = self._seconds
        self._objects[track_id] = one
        self._examine(one, point, size)

    def _take_lost(self, track_id: int, class_id: int, point: Point, size: Point) -> _Object | None:
        """The unseen object that a track continues: its own, one at that place or, after a break, one in its zones."""
        candidates = []
        for key, one in self._objects.items():
            if one.frame == self._frame or not one.confirmed:
                continue
            in_same_zones = key < 0 and self._is_settling() and self._is_in_same_zones(one, point, size)
            is_own = track_id in one.earlier_ids  # a false detection took it meanwhile
            if is_own or ((in_same_zones or _is_at(one, point, size)) and one.class_id == class_id):
                candidates.append((not is_own, not in_same_zones, math.dist(point, one.point), key))
        if not candidates:
            return None
        key = min(candidates)[-1]
        one = self._objects.pop(key)
        one.earlier_ids = [key, *one.earlier_ids][:_MOST_EARLIER_IDS]
        return one

    def _is_in_same_zones(self, one: _Object, point: Point, size: Point) -> bool:
        distances = [distance_to_polygon(edges, point, _margin_of(size)) for edges in self._zones.values()]
        return all(d > -1 if state.inside else d < 0 for state, d in zip(one.zones, distances, strict=True))

    def _examine(self, one: _Object, point: Point, size: Point) -> None:
        margin = _margin_of(size)
        if abs(point[0] - one.still_point[0]) > size[0] or abs(point[1] - one.still_point[1]) > size[1] / 2:
            one.still_point = point
            one.still_seconds = self._seconds
        if not one.lines:
            one.lines = [LineState(line, distance_to_line(line, point, margin)) for line in self._lines.values()]
        if not one.confirmed and self._seconds - one.first_seconds >= CONFIRM_SECONDS:
            self._confirm(one, point, margin)
        slack = min(self._update_zones(one, point, margin), self._update_lines(one, point, margin), 4)
        one.point = point
        one.anchor = point
        one.size = size
        one.slack_x = slack * margin[0] / math.sqrt(2)
        one.slack_y = slack * margin[1] / math.sqrt(2)

    def _confirm(self, one: _Object, point: Point, margin: Point) -> None:
        one.confirmed = True
        for (name, edges), state in zip(self._zones.items(), one.zones, strict=True):
            if one.was_there and distance_to_polygon(edges, one.still_point, margin) >= 0:
                state.inside = True
                self._zone_counts[name]["inside"] += 1
            elif distance_to_polygon(edges, point, margin) >= 0:
                state.inside = True
                self._report_zone(one, name, inside=True)

    def _update_zones(self, one: _Object, point: Point, margin: Point) -> float:
        """Gives the least slack."""
        if not one.confirmed:
            return 0
        slack = math.inf
        for (name, edges), state in zip(self._zones.items(), one.zones, strict=True):
            distance = distance_to_polygon(edges, point, margin)
            if state.update(distance, self._step):
                self._report_zone(one, name, state.inside)
            slack = min(slack, state.slack(distance))
        return slack

    def _update_lines(self, one: _Object, point: Point, margin: Point) -> float:
        """Gives the least slack."""
        slack = math.inf
        for (name, line), state in zip(self._lines.items(), one.lines, strict=True):
            distance = distance_to_line(line, point, margin)
            if state.update(distance, self._step, one.point, point):
                self._report_line(one, name, state.side)
            slack = min(slack, state.slack(distance))
        return slack

    def _remove_gone(self) -> None:
        for key in [key for key, one in self._objects.items() if self._seconds - one.seconds > GONE_SECONDS]:
            one = self._objects[key]
            if self._frame - one.frame < GONE_FRAMES or self._seconds - one.seconds <= one.patience():
                continue
            del self._objects[key]
            for name, line in zip(self._lines, one.lines, strict=False):
                if one.confirmed and line.finish():
                    self._report_line(one, name, line.side)
            for name, zone in zip(self._zones, one.zones, strict=True):
                if zone.inside:
                    self._report_zone(one, name, inside=False)

    def _report_zone(self, one: _Object, name: str, inside: bool) -> None:
        counts = self._zone_counts[name]
        counts["inside"] += 1 if inside else -1
        counts["entered" if inside else "left"] += 1
        self._report("enter" if inside else "leave", one, zone=name)

    def _report_line(self, one: _Object, name: str, side: int) -> None:
        direction = "in" if side > 0 else "out"
        self._line_counts[name][direction] += 1
        self._report("cross", one, line=name, direction=direction)

    def _report(self, type: AlertType, one: _Object, **place: Any) -> None:
        (detection,) = one.found[one.row : one.row + 1].to_dict()["detections"]
        self._alerts.append(Alert(type, self._camera, self._timestamp, detection=detection, **place))


def _within_picture(x: float, y: float) -> Point:
    return min(max(x, _BORDER), 1 - _BORDER), min(max(y, _BORDER), 1 - _BORDER)


def _margin_of(size: Point) -> Point:
    return max(MARGIN_ACROSS * size[0], _LEAST_MARGIN), max(MARGIN_DOWN * size[1], _LEAST_MARGIN)


def _is_at(one: _Object, point: Point, size: Point) -> bool:
    width, height = one.size
    is_near = (
        abs(point[0] - one.point[0]) <= _SAME_PLACE * width and abs(point[1] - one.point[1]) <= _SAME_PLACE * height
    )
    return is_near and height / _SAME_SIZE <= size[1] <= height * _SAME_SIZE
