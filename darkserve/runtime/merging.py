"""One answer from the boxes of an image's tiles, joined across the seams.

Boxes here are in pixels, and have the shape (2, 2, n): the low or high corner, x or y, and the box. NumPy is several
times as quick with the long axis last.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import NamedTuple

import numpy as np

from darkserve.engines.engine import MAX_CANDIDATES, Boxes, Precision, Selection
from darkserve.engines.nms import corners
from darkserve.runtime.tiling import OVERLAP

_EDGE = 0.02  # a box that ends this share of a tile from a seam may go on beyond it
_INSIDE = 0.7  # a box with this share of its area in a better one from another view is a part of it
_BLOCK = 160  # boxes that are grown at once
_OUTWARDS = np.array([-1.0, 1.0])[:, None, None]


@np.errstate(invalid="ignore", over="ignore")  # an untrained network's boxes can be infinite
def merge(found: Sequence[Boxes], views: Sequence[Sequence[int]], selection: Selection) -> Boxes:
    """`found` has the boxes of each of `tiling.windows`."""
    relative, scores, class_ids = (np.concatenate([part[field] for part in found]) for field in range(3))
    best = np.argsort(-scores, kind="stable")[:MAX_CANDIDATES]
    view = np.arange(len(views)).repeat([len(part.scores) for part in found])[best]
    windows = np.array(views, float).T.reshape(2, 2, -1)
    seen = windows.take(view, axis=2)
    boxes = np.ascontiguousarray(corners(relative[best]).T).reshape(2, 2, -1) * _sizes(seen) + seen[0]
    whole = windows[..., :1]

    kept = np.arange(len(best))
    if selection.nms:
        groups = np.zeros_like(best) if selection.agnostic else class_ids[best]
        joiner = _Joiner(_Sightings.of(boxes, seen, whole), view, groups, whole.max(), selection.nms)
        kept = np.fromiter(islice(joiner.objects(), selection.max_detections + 1), np.intp)
    truncated = len(kept) > selection.max_detections or len(scores) > len(best) or any(part.truncated for part in found)
    kept = kept[: selection.max_detections]
    low, high = boxes[..., kept] / whole[1]
    precision: Precision = "fp32" if any(part.precision == "fp32" for part in found) else found[0].precision
    merged = np.ascontiguousarray(np.vstack([(low + high) / 2, high - low]).T, np.float32)
    return Boxes(merged, scores[best[kept]], class_ids[best[kept]], truncated, precision)


class _Sightings(NamedTuple):
    """Boxes, each with the part of the image that its view saw."""

    boxes: np.ndarray
    seen: np.ndarray
    cut: np.ndarray  # for each side, whether it ends at a seam

    @classmethod
    def of(cls, boxes: np.ndarray, seen: np.ndarray, whole: np.ndarray) -> "_Sightings":
        """It clips the cut sides of `boxes` in place."""
        cut = (seen != whole) & ((seen - boxes) * _OUTWARDS < _EDGE * _sizes(seen))
        boxes[cut] = _within(boxes, seen)[cut]
        return cls(boxes, seen, cut)

    def take(self, indices: np.ndarray) -> "_Sightings":
        return _Sightings(*(table.take(indices, axis=2) for table in self))

    def agrees_with(self, others: "_Sightings", limit: float) -> np.ndarray:
        """For each pair, whether they are twins: they overlap enough in the part of the image that both views saw."""
        mine = _within(self.boxes, others.seen)
        theirs = _within(others.boxes, self.seen)
        common = _area(_within(mine, theirs))
        return common > limit * (_area(mine) + _area(theirs) - common)

    def holds(self, others: "_Sightings") -> np.ndarray:
        return _area(_within(others.boxes, self.boxes)) > _INSIDE * _area(others.boxes)


class _Growth(NamedTuple):
    """What some boxes become, each as if it were the next to be taken. The dicts go by a box's place among them."""

    boxes: np.ndarray
    strays: list[bool]  # still cut, yet so short that the next tile saw all of it, and found nothing
    removes: dict[int, list[int]]  # its twins and parts
    needs: dict[int, list[int]]  # the twins that gave it a side


class _Joiner:
    """Takes the boxes best first. Each removes its twins and parts, and grows in place to cover its whole object."""

    def __init__(self, sightings: _Sightings, view: np.ndarray, groups: np.ndarray, side: float, limit: float) -> None:
        """`side` is the image's longer one."""
        self._all = sightings
        self._view = view
        self._groups = groups
        self._limit = limit
        self._cell_size = side / 256
        self._cells = self._cells_of(sightings.boxes)
        self._low_groups = groups.astype(np.uint8)
        self._any_cut = np.logical_or.reduce(sightings.cut, axis=(0, 1))
        self._flags = bytearray([True]) * len(view)  # Python reads these several times as quickly as an array
        self._alive = np.frombuffer(self._flags, bool)

    def objects(self) -> Iterator[int]:
        """The index of each object's best box."""
        alive = self._flags
        for start in range(0, len(alive), _BLOCK):
            block = start + np.flatnonzero(self._alive[start : start + _BLOCK])
            foreseen = self._grow(block)
            for row, k in enumerate(block.tolist()):
                if not alive[k]:
                    continue
                growth = foreseen
                if row in growth.needs and not all(alive[twin] for twin in growth.needs[row]):  # a better box took one
                    growth = self._grow(block[row : row + 1])
                    row = 0
                if row in growth.needs:
                    self._all.boxes[..., k] = growth.boxes[..., row]
                alive[k] = False
                for other in growth.removes.get(row, ()):
                    alive[other] = False
                if not growth.strays[row]:
                    yield k

    def _grow(self, block: np.ndarray) -> _Growth:
        """Carries each cut side on to where its best twin that saw further puts it, until none does."""
        own = self._all.take(block)
        view_sizes = _sizes(own.seen)
        removes: dict[int, list[int]] = defaultdict(list)
        needs: dict[int, list[int]] = defaultdict(list)
        growing = np.arange(len(block))
        while len(growing):
            pairs, others = self._rivals(block[growing], own.boxes[..., growing])
            rows = growing[pairs]
            mine = own.take(rows)
            theirs = self._all.take(others)
            twins = mine.agrees_with(theirs, self._limit)
            gone = twins | mine.holds(theirs)
            _collect(removes, rows[gone], others[gone])

            further = twins & mine.cut & ((theirs.seen - mine.seen) * _OUTWARDS > 0)
            sides, pairs = np.nonzero(further.reshape(4, -1))
            places, best = np.unique(sides * len(block) + rows[pairs], return_index=True)
            pairs = pairs[best]
            for table, source in zip(own, theirs, strict=True):
                table.put(places, source.take(sides[best] * len(rows) + pairs))
            _collect(needs, rows[pairs], others[pairs])
            growing = np.unique(rows[pairs])
        strays = (own.cut & (_sizes(own.boxes) < OVERLAP * view_sizes)).any(axis=(0, 1))
        return _Growth(own.boxes, strays.tolist(), removes, needs)

    def _rivals(self, indices: np.ndarray, boxes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Pairs, in order: a place among `indices`, which rise, and a worse box of its group that may touch its box.

        The search of all pairs is rough, so that it can be made on bytes.
        """
        later = indices[0] + np.flatnonzero(self._alive[indices[0] :])
        (x1, y1), (x2, y2) = self._cells.take(later, axis=2)
        (left, top), (right, bottom) = self._cells_of(boxes)[..., None]
        near: np.ndarray = self._low_groups[later] == self._low_groups[indices, None]
        test = np.empty_like(near)
        for low, high in (x1, right), (left, x2), (y1, bottom), (top, y2):
            near &= np.less_equal(low, high, out=test)
        rows, columns = np.divmod(np.flatnonzero(near), len(later))
        mine = indices[rows]
        others = later[columns]
        rivals = (others > mine) & (self._groups[others] == self._groups[mine])
        rivals &= (self._view[others] != self._view[mine]) | self._any_cut[
            others
        ]  # NMS has judged a view's whole boxes
        return rows[rivals], others[rivals]

    def _cells_of(self, boxes: np.ndarray) -> np.ndarray:
        return np.minimum(np.maximum(boxes / self._cell_size, 0), 255).astype(np.uint8)


def _collect(lists: dict[int, list[int]], keys: np.ndarray, values: np.ndarray) -> None:
    for key, value in zip(keys.tolist(), values.tolist(), strict=True):
        lists[key].append(value)


def _sizes(boxes: np.ndarray) -> np.ndarray:
    return boxes[1] - boxes[0]


def _within(boxes: np.ndarray, bounds: np.ndarray) -> np.ndarray:
    return np.minimum(np.maximum(boxes, bounds[0]), bounds[1])


def _area(boxes: np.ndarray) -> np.ndarray:
    sizes = _sizes(boxes)
    return sizes[0] * sizes[1]
