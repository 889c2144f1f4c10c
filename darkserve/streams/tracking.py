"""ByteTrack (Zhang et al., 2022) on the frames' times, with a last match by distance for low frame rates.

Boxes over the user's threshold are matched with tracks, or start one. Boxes under it only keep tracks alive.

The overlaps come from one call to pycocotools, and the rest is plain Python over the few pairs that overlap enough.
NumPy on all pairs would let go of the GIL dozens of times a frame, which is slow among the cameras' threads.
"""

import math
from array import array
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import replace
from itertools import chain, count
from operator import itemgetter
from typing import Final

import numpy as np
from pycocotools import mask as coco_mask

from darkserve.options import DetectOptions
from darkserve.results import Detections

LOW_SCORE = 0.1
LOST_SECONDS = 1.0  # a track that goes unseen for longer ends,
LOST_FRAMES = 2  # but at a low frame rate it may still miss this many frames

# The least IoU of a match.
_LEAST_IOU = 0.2
_LEAST_LOW_IOU = 0.5
_LEAST_FIRST_IOU = 0.05  # a track that was seen once has no velocity yet
# Boxes of two classes that overlap this much are one object. A rider and a bicycle overlap less.
_SAME_OBJECT_IOU = 0.7
_OTHER_CLASS_WEIGHT = 0.5
# A box is tried last for a track if its score is outside these multiples of the track's. So a weak duplicate takes no
# strong box's id, and gives it none.
_LEAST_SCORE_RATIO = 0.65
_MOST_SCORE_RATIO = 1.75
_SCORE_SMOOTHING = 0.2

# How far a box may lie from where its track should be, in units of the track's width and height.
_REACH_A_SECOND = 4.0  # a brisk walk
_LEAST_FIRST_REACH = 1.5
_MOST_REACH = 4.0
_MOST_GROWTH = 1.3  # of the longer side, in such a match

# A constant-velocity Kalman filter, in seconds and in units of the measurement's variance. The four coordinates then
# share one 2x2 covariance. The process noise is a tenth of the paper's, so a hidden track holds its course.
_POSITION_NOISE = 3.0
_VELOCITY_NOISE = 40.0
_FIRST_COVARIANCE = 4.0, 0.0, 1400.0  # position's variance, the covariance, velocity's variance

_Corners = tuple[float, float, float, float]
_Box = tuple[float, float, float, float, int, float, int]  # the corners, the class, the score and the row
_Overlap = tuple[int, int, float]  # the place of a box or a track, the row of a box, and their IoU
_Pair = tuple[bool, int, float, int, _Box]  # three keys that rank a match, the track's place, and the box
_CLASS: Final = 4
_SCORE: Final = 5
_ROW: Final = 6


class _TrackingOptions(DetectOptions):
    asked_threshold: float

    @property
    def reported_threshold(self) -> float:
        return self.asked_threshold


def with_low_scores(options: DetectOptions) -> DetectOptions:
    """The options to detect with, for a `Tracker` of `options`. The one more row tells if its result is truncated."""
    threshold = min(options.threshold, LOW_SCORE)
    lowered = options.updated({"threshold": threshold, "max_detections": options.max_detections + 1})
    return _TrackingOptions.model_construct(**vars(lowered), asked_threshold=options.threshold)


class _Track:
    __slots__ = (
        "class_id",
        "confirmed",
        "corners",
        "covariance",
        "id",
        "last",
        "misses",
        "score",
        "unseen",
        "velocity",
    )

    def __init__(self, id: int, box: _Box) -> None:
        self.id = id
        self.class_id = box[_CLASS]
        self.score = box[_SCORE]  # a running mean
        self.confirmed = False  # it has been seen twice
        self.last = box
        self.corners: _Corners = box[:4]
        self.velocity: _Corners = (0, 0, 0, 0)
        self.covariance = _FIRST_COVARIANCE
        self.misses = 0  # frames since it was seen, this one included
        self.unseen = 0.0  # seconds

    def predict(self, step: float) -> None:
        x1, y1, x2, y2 = self.corners
        u1, v1, u2, v2 = self.velocity
        position, both, velocity = self.covariance
        if self.misses:  # a box shrinks as its object is hidden, and would vanish
            u1 = u2 = (u1 + u2) / 2
            v1 = v2 = (v1 + v2) / 2
            self.velocity = u1, v1, u2, v2
        self.corners = x1 + step * u1, y1 + step * v1, x2 + step * u2, y2 + step * v2
        drift = _VELOCITY_NOISE * step
        position += step * (_POSITION_NOISE + 2 * both + step * (velocity + drift / 3))
        self.covariance = position, both + step * (velocity + drift / 2), velocity + drift
        self.misses += 1
        self.unseen += step

    def correct(self, box: _Box) -> None:
        x1, y1, x2, y2 = self.corners
        u1, v1, u2, v2 = self.velocity
        position, both, velocity = self.covariance
        dx1 = box[0] - x1
        dy1 = box[1] - y1
        dx2 = box[2] - x2
        dy2 = box[3] - y2
        gain = position / (position + 1)
        push = both / (position + 1)
        self.corners = x1 + gain * dx1, y1 + gain * dy1, x2 + gain * dx2, y2 + gain * dy2
        self.velocity = u1 + push * dx1, v1 + push * dy1, u2 + push * dx2, v2 + push * dy2
        self.covariance = gain, push, velocity - push * both
        self._see(box)

    def jump(self, box: _Box) -> None:
        """To a box far from the prediction. The filter would take several frames to follow, so it starts anew."""
        x, y = _centre(box)
        last_x, last_y = _centre(self.last)
        self.corners = box[:4]
        if self.unseen:
            self.velocity = ((x - last_x) / self.unseen, (y - last_y) / self.unseen) * 2
        self.covariance = _FIRST_COVARIANCE
        self._see(box)

    def scores_unlike(self, box: _Box) -> bool:
        return not _LEAST_SCORE_RATIO * self.score <= box[_SCORE] <= _MOST_SCORE_RATIO * self.score

    def _see(self, box: _Box) -> None:
        self.class_id = box[_CLASS]
        self.score += _SCORE_SMOOTHING * (box[_SCORE] - self.score)
        self.confirmed = True
        self.last = box
        self.misses = 0
        self.unseen = 0.0


class Tracker:
    """Follows the objects of one source."""

    def __init__(self, options: DetectOptions) -> None:
        self._options = options
        self._ids = count(1)
        self._last_seconds = 0.0
        self._tracks: list[_Track] = []

    def update(self, found: Detections, seconds: float) -> Detections:
        """From what `with_low_scores` found in the next frame, the objects that the options ask for, with track ids."""
        step = max(0.0, float(seconds) - self._last_seconds)
        self._last_seconds = float(seconds)
        self._predict(step)

        rows_passing = int(np.count_nonzero(found.scores > self._options.threshold))
        boxes = _boxes_of(found)
        twins, overlaps = _overlaps(boxes, self._tracks, rows_passing)
        boxes = _without_second_labels(boxes, twins)
        passing = bisect_left(boxes, rows_passing, key=itemgetter(_ROW))
        high = boxes[: min(passing, self._options.max_detections)]
        ids = self._associate(high, boxes[len(high) :], overlaps, step)

        rows = [box[_ROW] for box in high]
        truncated = passing > len(high) or (found.truncated and rows_passing == len(found)) or found.children_truncated
        track_ids = np.array([ids[row] for row in rows], np.int64)
        if len(rows) < len(found):
            found = found[np.array(rows, np.intp)]
        return replace(found, track_ids=track_ids, truncated=truncated)

    def _predict(self, step: float) -> None:
        self._tracks = [
            track for track in self._tracks if track.misses <= LOST_FRAMES or track.unseen + step <= LOST_SECONDS
        ]
        for track in self._tracks:
            track.predict(step)

    def _associate(self, high: list[_Box], low: list[_Box], overlaps: list[_Overlap], step: float) -> dict[int, int]:
        """The id of each high box, by its row."""
        tracks = self._tracks
        ids = _match_by_overlap(tracks, high, overlaps)
        # A low score is too weak to bring a lost track back.
        close = [each for each in overlaps if tracks[each[0]].misses == 1 and each[2] >= _LEAST_LOW_IOU]
        _match_by_overlap(tracks, low, close)
        unmatched = [box for box in high if box[_ROW] not in ids]
        if unmatched:
            ids |= _match_by_distance(self._tracks, unmatched, step)
        for box in unmatched:
            if box[_ROW] not in ids:
                ids[box[_ROW]] = next(self._ids)
                self._tracks.append(_Track(ids[box[_ROW]], box))
        return ids


def _overlaps(boxes: list[_Box], tracks: list[_Track], rows_passing: int) -> tuple[list[_Overlap], list[_Overlap]]:
    """Those that are large enough to matter: of each box with the worse ones, and of each track with the boxes."""
    if not boxes:
        return [], []
    corners = [box[:4] for box in boxes] + [track.corners for track in tracks]
    rectangles = np.frombuffer(array("d", chain.from_iterable(corners))).reshape(-1, 4)
    rectangles[:, 2:] -= rectangles[:, :2]  # COCO's have a width and a height
    table = coco_mask.iou(rectangles, rectangles[: len(boxes)], [False] * len(boxes)).T
    least = [_SAME_OBJECT_IOU] * len(boxes) + [_LEAST_IOU if track.confirmed else _LEAST_FIRST_IOU for track in tracks]
    (cells,) = (table >= least).ravel().nonzero()
    rows, places = np.divmod(cells, len(corners))
    ious = table.ravel()[cells]
    of_boxes = places < rows
    of_tracks = (places >= len(boxes)) & ((rows < rows_passing) | (ious >= _LEAST_LOW_IOU))
    return _listed(places, rows, ious, of_boxes), _listed(places - len(boxes), rows, ious, of_tracks)


def _listed(places: np.ndarray, rows: np.ndarray, ious: np.ndarray, chosen: np.ndarray) -> list[_Overlap]:
    return list(zip(places[chosen].tolist(), rows[chosen].tolist(), ious[chosen].tolist(), strict=True))


def _boxes_of(found: Detections) -> list[_Box]:
    boxes = []
    columns = found.boxes.tolist(), found.class_ids.tolist(), found.scores.tolist()
    for (x1, y1, x2, y2), class_id, score, row in zip(*columns, count()):
        if x2 < x1 or y2 < y1:  # YOLOv1's sizes can be negative
            boxes.append((min(x1, x2), min(y1, y2), max(x1, x2), max(y1, y2), class_id, score, row))
        else:
            boxes.append((x1, y1, x2, y2, class_id, score, row))
    return boxes


def _without_second_labels(boxes: list[_Box], twins: list[_Overlap]) -> list[_Box]:
    """Of a car that is also a truck, only the better box stays. `boxes` are all the rows, best first."""
    dropped: set[int] = set()
    for better, worse, _ in sorted(twins):
        if better not in dropped and boxes[better][_CLASS] != boxes[worse][_CLASS]:
            dropped.add(worse)
    return [box for box in boxes if box[_ROW] not in dropped] if dropped else boxes


def _match_by_overlap(tracks: list[_Track], boxes: list[_Box], overlaps: list[_Overlap]) -> dict[int, int]:
    """Corrects the tracks that find one of these boxes, and gives their ids by the boxes' rows."""
    by_row = {box[_ROW]: box for box in boxes}
    pairs: list[_Pair] = []
    for number, row, iou in overlaps:
        box = by_row.get(row)
        if box is None:
            continue
        track = tracks[number]
        same_class = box[_CLASS] == track.class_id
        if same_class or iou >= _SAME_OBJECT_IOU:
            cost = -iou if same_class else -_OTHER_CLASS_WEIGHT * iou
            pairs.append((track.scores_unlike(box), not track.confirmed, cost, number, box))
    return _assign(tracks, pairs, _Track.correct)


def _match_by_distance(tracks: list[_Track], boxes: list[_Box], step: float) -> dict[int, int]:
    """As `_match_by_overlap`, for objects that move more than their own size from one frame to the next."""
    pairs: list[_Pair] = []
    for number, track in enumerate(tracks):
        width, height = _size(track.last)
        if not (0 < track.misses <= LOST_FRAMES and width > 0 and height > 0):
            continue
        reach = min(_REACH_A_SECOND * step, _MOST_REACH)
        if not track.confirmed:
            reach = max(reach, _LEAST_FIRST_REACH)
        expected_x, expected_y = _centre(track.corners)
        for box in boxes:
            x, y = _centre(box)
            distance = math.hypot((x - expected_x) / width, (y - expected_y) / height)
            growth = max(_size(box)) / max(width, height)
            if distance <= reach and box[_CLASS] == track.class_id and 1 / _MOST_GROWTH <= growth <= _MOST_GROWTH:
                pairs.append((track.scores_unlike(box), track.misses, distance, number, box))
    return _assign(tracks, pairs, _Track.jump)


def _assign(tracks: list[_Track], pairs: list[_Pair], update: Callable[[_Track, _Box], None]) -> dict[int, int]:
    """Takes the pairs best first, each track and box once."""
    ids = {}
    for _, _, _, number, box in sorted(pairs):
        track = tracks[number]
        if track.misses and box[_ROW] not in ids:
            update(track, box)
            ids[box[_ROW]] = track.id
    return ids


def _centre(box: _Corners | _Box) -> tuple[float, float]:
    return (box[0] + box[2]) / 2, (box[1] + box[3]) / 2


def _size(box: _Box) -> tuple[float, float]:
    return box[2] - box[0], box[3] - box[1]
