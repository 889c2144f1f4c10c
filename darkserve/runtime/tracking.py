"""ByteTrack (Zhang et al., 2022) on the frames' times.

Boxes over the user's threshold are matched with tracks, or start one. Boxes under it only keep tracks alive.

This is plain Python over the few pairs that overlap. NumPy on all pairs lets go of the GIL dozens of times a frame,
which costs more than the arithmetic once each camera has a thread.
"""

from bisect import bisect_left
from dataclasses import replace
from itertools import count

import numpy as np

from darkserve.options import DetectOptions
from darkserve.results import Detections

LOW_SCORE = 0.1
LOST_SECONDS = 1.0  # a track that goes unseen for longer ends,
LOST_FRAMES = 2  # but at a low frame rate it may still miss this many frames

# The least IoU of a match. A box of another class must be the same object under a new label, not its neighbour.
_LEAST_IOU, _LEAST_LOW_IOU, _LEAST_OTHER_CLASS_IOU = 0.2, 0.5, 0.7
_LEAST_FIRST_IOU = 0.05  # a track that was seen once has no velocity yet
_OTHER_CLASS_WEIGHT = 0.5

# A constant-velocity Kalman filter, in seconds and in units of the measurement's variance. The four coordinates then
# share one 2x2 covariance. The process noise is a tenth of the paper's, so a hidden track holds its course.
_POSITION_NOISE, _VELOCITY_NOISE = 3.0, 40.0
_FIRST_COVARIANCE = 4.0, 0.0, 1400.0  # position's variance, the covariance, velocity's variance

_Corners = tuple[float, float, float, float]
_Box = tuple[float, float, float, float, int, int]  # the corners, the class and the row


def with_low_scores(options: DetectOptions) -> DetectOptions:
    """The options to detect with, for a `Tracker` of `options`. The one more row tells if its result is truncated."""
    threshold = min(options.threshold, LOW_SCORE)
    return options.updated({"threshold": threshold, "max_detections": options.max_detections + 1})


class _Track:
    __slots__ = ("class_id", "confirmed", "corners", "covariance", "id", "misses", "unseen", "velocity")

    def __init__(self, id: int, box: _Box) -> None:
        self.id, self.class_id, self.confirmed = id, box[4], False
        self.corners: _Corners = box[:4]
        self.velocity: _Corners = (0, 0, 0, 0)
        self.covariance = _FIRST_COVARIANCE
        self.misses, self.unseen = 0, 0.0  # frames and seconds since it was seen, this frame included

    def predict(self, step: float) -> None:
        (x1, y1, x2, y2), (u1, v1, u2, v2), (position, both, velocity) = self.corners, self.velocity, self.covariance
        if self.misses:  # a box shrinks as its object is hidden, and would vanish
            u1, v1, u2, v2 = self.velocity = ((u1 + u2) / 2, (v1 + v2) / 2) * 2
        self.corners = x1 + step * u1, y1 + step * v1, x2 + step * u2, y2 + step * v2
        drift = _VELOCITY_NOISE * step
        position += step * (_POSITION_NOISE + 2 * both + step * (velocity + drift / 3))
        self.covariance = position, both + step * (velocity + drift / 2), velocity + drift
        self.misses += 1
        self.unseen += step

    def correct(self, box: _Box) -> None:
        (x1, y1, x2, y2), (u1, v1, u2, v2), (position, both, velocity) = self.corners, self.velocity, self.covariance
        dx1, dy1, dx2, dy2 = box[0] - x1, box[1] - y1, box[2] - x2, box[3] - y2
        gain, push = position / (position + 1), both / (position + 1)
        self.corners = x1 + gain * dx1, y1 + gain * dy1, x2 + gain * dx2, y2 + gain * dy2
        self.velocity = u1 + push * dx1, v1 + push * dy1, u2 + push * dx2, v2 + push * dy2
        self.covariance = gain, push, velocity - push * both
        self.class_id, self.confirmed, self.misses, self.unseen = box[4], True, 0, 0.0


class Tracker:
    """Follows the objects of one source."""

    def __init__(self, options: DetectOptions) -> None:
        self._options, self._ids, self._last_seconds = options, count(1), 0.0
        self._tracks: list[_Track] = []

    def update(self, found: Detections, seconds: float) -> Detections:
        """From what `with_low_scores` found in the next frame, the rows that the options ask for, with track ids."""
        passing = int(np.count_nonzero(found.scores > self._options.threshold))
        high = min(passing, self._options.max_detections)
        truncated = passing > high or (found.truncated and passing == len(found))
        self._predict(seconds)
        ids = np.array(self._associate(found, high), np.int64)
        return replace(found if high == len(found) else found[:high], track_ids=ids, truncated=truncated)

    def _predict(self, seconds: float) -> None:
        step, self._last_seconds = max(0.0, float(seconds) - self._last_seconds), float(seconds)  # clocks jump back
        self._tracks = [
            track for track in self._tracks if track.misses <= LOST_FRAMES or track.unseen + step <= LOST_SECONDS
        ]
        for track in self._tracks:
            track.predict(step)

    def _associate(self, found: Detections, high: int) -> list[int]:
        """The ids of the first `high` boxes."""
        boxes = _boxes_of(found.boxes[:high], found.class_ids[:high])
        ids = _match(self._tracks, boxes, low=False)
        # A low score is too weak to bring a lost track back.
        if high < len(found) and (missed := [track for track in self._tracks if track.misses == 1]):
            _match(missed, _boxes_of(found.boxes[high:], found.class_ids[high:]), low=True)
        for row, box in enumerate(boxes):
            if not ids[row]:
                ids[row] = next(self._ids)
                self._tracks.append(_Track(ids[row], box))
        return ids


def _boxes_of(corners: np.ndarray, class_ids: np.ndarray) -> list[_Box]:
    boxes = []
    for (x1, y1, x2, y2), class_id, row in zip(corners.tolist(), class_ids.tolist(), count()):
        if x2 < x1 or y2 < y1:  # YOLOv1's sizes can be negative
            x1, y1, x2, y2 = min(x1, x2), min(y1, y2), max(x1, x2), max(y1, y2)
        boxes.append((x1, y1, x2, y2, class_id, row))
    return boxes


def _match(tracks: list[_Track], boxes: list[_Box], low: bool) -> list[int]:
    """Corrects the tracks that find a box. Gives each box's track id, or 0."""
    ids = [0] * len(boxes)
    for _, _, index, row in sorted(_candidates(tracks, boxes, low)):
        if not ids[row] and (track := tracks[index]).misses:
            track.correct(boxes[row])
            ids[row] = track.id
    return ids


def _candidates(tracks: list[_Track], boxes: list[_Box], low: bool) -> list[tuple[bool, float, int, int]]:
    """For each pair that may match: whether the track was seen only once, the cost, its index and the box's row."""
    by_left = sorted(box for box in boxes if box[0] < box[2] and box[1] < box[3])
    lefts, widest = [box[0] for box in by_left], max([box[2] - box[0] for box in by_left], default=0)
    pairs = []
    for index, track in enumerate(tracks):
        x1, y1, x2, y2 = track.corners
        if not (x1 < x2 and y1 < y2):
            continue
        least = _LEAST_LOW_IOU if low else _LEAST_IOU if track.confirmed else _LEAST_FIRST_IOU
        area, near = (x2 - x1) * (y2 - y1), by_left[bisect_left(lefts, x1 - widest) : bisect_left(lefts, x2)]
        for left, top, right, bottom, class_id, row in near:
            if bottom <= y1 or y2 <= top or right <= x1:
                continue
            width = (right if right < x2 else x2) - (left if left > x1 else x1)  # calls of min and max are slow
            common = width * ((bottom if bottom < y2 else y2) - (top if top > y1 else y1))
            iou, same_class = common / ((right - left) * (bottom - top) + area - common), class_id == track.class_id
            if iou >= (least if same_class else _LEAST_OTHER_CLASS_IOU):
                pairs.append((not track.confirmed, -iou if same_class else -_OTHER_CLASS_WEIGHT * iou, index, row))
    return pairs
