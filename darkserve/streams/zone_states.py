"""Where one object stands towards one zone or line. A box jitters, so a change needs some distance and some time.

Distances are in margins: an object is *clear* of an edge at a distance of 1 or more.
"""

from darkserve.streams.geometry import Point, Segment, passes_between_ends

CONFIRM_SECONDS = 0.15
LINGER_SECONDS = 1.0  # over a line, but not clear of it
_FAR = 4  # a box's whole width, which is more than it jitters


def _weight(distance: float, step: float) -> float:
    """The seconds that a frame counts for. Near an edge it takes two frames at any rate, since one box may be wild."""
    return step if abs(distance) >= _FAR else min(step, 0.6 * CONFIRM_SECONDS)


class ZoneState:
    """An object enters at the zone's edge, and leaves only once it is clear of it."""

    __slots__ = ("_seconds", "inside")

    def __init__(self, inside: bool) -> None:
        self.inside = inside
        self._seconds = 0.0  # that speak for a change

    def update(self, distance: float, step: float) -> bool:
        """Whether it has just entered or left. `distance` is positive inside, and `step` is the frame's seconds."""
        if -1 < distance < 0:
            return False
        if (distance >= 0) == self.inside:
            self._seconds = 0.0
            return False
        self._seconds += _weight(distance, step)
        if self._seconds < CONFIRM_SECONDS:
            return False
        self.inside = not self.inside
        self._seconds = 0.0
        return True

    def slack(self, distance: float) -> float:
        """How far it can move with no effect."""
        return distance if self.inside else -distance - 1


class LineState:
    """An object crosses once it is clear on the other side. It may also linger there, but that counts only once."""

    __slots__ = ("_between_ends", "_frames_over", "_line", "_may_linger", "_progress", "side")

    def __init__(self, line: Segment, distance: float) -> None:
        self.side = 1 if distance >= 0 else -1
        self._line = line
        self._may_linger = abs(distance) >= 1
        self._frames_over = 0  # in a row, in which it was on the other side,
        self._between_ends = False  # and did not go round an end to get there
        self._progress = 0.0  # towards a change of side, which is at 1

    def update(self, distance: float, step: float, last_point: Point, point: Point) -> bool:
        """Whether it has just crossed."""
        distance *= self.side
        if distance < 0 and not self._frames_over:
            self._between_ends = passes_between_ends((last_point, point), self._line)
        self._frames_over = self._frames_over + 1 if distance < 0 else 0
        if distance >= 1:
            self._may_linger = True
        if not self._frames_over:
            if distance >= 1 or not self._may_linger:
                self._progress = 0.0
            return False
        if distance <= -1:
            self._progress += _weight(distance, step) / CONFIRM_SECONDS
        elif self._may_linger:
            self._progress += min(step / LINGER_SECONDS, 0.5)
        return self._progress >= 1 and self._change_side()

    def finish(self) -> bool:
        """Whether an object that is gone had just crossed, as at a line beside the picture's border."""
        return self._frames_over > 1 and self._may_linger and self._change_side()

    def slack(self, distance: float) -> float:
        """How far it can move with no effect."""
        return distance * self.side - 1 if self._may_linger else 0

    def _change_side(self) -> bool:
        self.side = -self.side
        self._may_linger = False
        self._frames_over = 0
        self._progress = 0.0
        return self._between_ends
