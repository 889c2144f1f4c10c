"""Comparing a file's own results with those of darkserve's decoding, on the same values at the cut."""

from collections.abc import Iterator, Sequence
from itertools import permutations, product

import numpy as np

from darkserve.engines.boxes import decode_head
from darkserve.engines.engine import MAX_CANDIDATES, Placement, Selection
from darkserve.engines.nms import corners
from darkserve.engines.postprocess import postprocess
from darkserve.formats.architecture import Defaults
from darkserve.formats.onnx.heads import Reading
from darkserve.formats.onnx.tail import Tail
from darkserve.graph.activations import logistic
from darkserve.graph.graph import Graph

# How far a box's side may be off, as a share of the input. An 8-bit file may have rounded its grids and strides.
_FLOAT_ERROR = 3e-4
_EIGHT_BIT_ERROR = 1.5e-2
_SCORE_ERROR = 1e-3  # relative
_LEAST_SCORE = 1e-3  # under this, seeded scores are too close together to be ranked alike
_LEAST_AGREEMENT = 0.9  # of selected boxes: rounding may tip an overlap that lies at the limit
_MOST_COMPARED = 1000


def tables_of(value: np.ndarray, batch: int) -> Iterator[np.ndarray]:
    """A value as a table for the first image, each way round. Nothing if it has more axes than a table."""
    if value.ndim >= 3 and len(value) == batch:
        value = value[0]
    if value.ndim == 3 and value.shape[1] == 1:
        value = value[:, 0]
    if value.ndim == 2:
        yield value
        yield value.T


def as_rows(reading: Reading, levels: Sequence[np.ndarray]) -> np.ndarray:
    """The channels of each box, by level, anchor, row and column."""
    by_anchor = (level.reshape(reading.anchors, -1, level[0].size).swapaxes(1, 2) for level in levels)
    return np.concatenate([level.reshape(-1, level.shape[2]) for level in by_anchor])


class Proof:
    """`graph` has the heads of `reading`, and `levels` are the seeded values at the cut."""

    def __init__(self, graph: Graph, reading: Reading, levels: Sequence[np.ndarray], eight_bit: bool) -> None:
        self._graph = graph
        self._reading = reading
        self._levels = levels
        self._head_inputs = list(map(logistic, levels)) if reading.kind == "anchors" else levels
        _, height, width = graph.input_shape
        self._pixels = np.array([width, height] * 2, np.float32)
        self._error = (_EIGHT_BIT_ERROR if eight_bit else _FLOAT_ERROR) * max(width, height)

    def has_every_box(self, tables: Sequence[np.ndarray]) -> bool:
        """Whether a table, or two side by side, has a row for each box, as darkserve decodes it."""
        boxes, scores = self._decoded()
        tables = [table for table in tables if len(table) == len(boxes)][:4]
        tables += [np.hstack(pair) for pair in permutations(tables, 2) if pair[0].shape[1] == 4]
        forms = [(boxes, self._pixels), (corners(boxes), self._pixels)]
        if self._reading.kind == "offsets":  # such a file may leave its boxes undecoded
            forms.append((as_rows(self._reading, self._levels)[:, :4], np.ones(4, np.float32)))
        for table in tables:
            theirs = table[:, 4:]
            if theirs.shape[1] == scores.shape[1] + 1:
                theirs = theirs[:, :1] * theirs[:, 1:]
            if theirs.shape != scores.shape or not np.allclose(theirs, scores, _SCORE_ERROR, 0):
                continue
            for (ours, scale), in_pixels in product(forms, (True, False)):
                if self._same_boxes(table[:, :4] * (1 if in_pixels else scale), ours * scale).all():
                    return True
        return False

    def selection(self, table: np.ndarray, tail: Tail) -> Defaults | None:
        """The options with which darkserve gives the table's rows of corners, score and class; None if none do."""
        if table.shape[1] != 6 or not len(table):
            return None
        nms = tail.number("NonMaxSuppression", 3) or 0
        threshold = tail.number("Greater", 1) or tail.number("NonMaxSuppression", 4) or 0
        if not (0 <= nms <= 1 and 0 <= threshold <= 1):
            return None
        theirs = table[table[:, 4] > _LEAST_SCORE]
        choices = [(True, False), (True, True), (False, False)] if nms else [(False, False), (True, False)]
        best = None
        best_agreement = _LEAST_AGREEMENT
        for best_class, agnostic in choices:
            chosen = Selection(max(threshold, _LEAST_SCORE), nms, agnostic, None, MAX_CANDIDATES, best_class=best_class)
            ours = self._selected(chosen)
            agreement = self._agreement(theirs, ours[: len(table)])
            if agreement > best_agreement:
                best_agreement = agreement
                options = {"nms": nms, "agnostic": agnostic, "best_class": best_class}
                if threshold:
                    options["threshold"] = threshold
                if not (nms and len(table) == len(theirs) >= _LEAST_AGREEMENT * len(ours)):  # else it has no limit
                    options["max_detections"] = min(len(table), MAX_CANDIDATES)
                best = Defaults.model_validate(options)
        return best

    def _decoded(self) -> tuple[np.ndarray, np.ndarray]:
        """Every box, as fractions of the input, with its scores: by level, anchor, row and column."""
        assert self._graph.detector
        parts = []
        for head, values in zip(self._graph.detector.heads, self._head_inputs, strict=True):
            rows = np.hstack(decode_head(self._graph, head, values, 0, 0))
            by_cell = rows.reshape(-1, self._reading.anchors, rows.shape[1])
            parts.append(by_cell.swapaxes(0, 1).reshape(rows.shape))
        table = np.concatenate(parts)
        return table[:, :4], table[:, 4:]

    def _selected(self, selection: Selection) -> np.ndarray:
        _, height, width = self._graph.input_shape
        found = postprocess(self._graph, self._head_inputs, Placement(width, height), selection)
        return np.column_stack([corners(found.boxes) * self._pixels, found.scores, found.class_ids])

    def _same_boxes(self, theirs: np.ndarray, ours: np.ndarray) -> np.ndarray:
        return (np.abs(theirs - ours) <= self._error).all(axis=-1)

    def _agreement(self, theirs: np.ndarray, ours: np.ndarray) -> float:
        """The share of the rows that have a twin, on the side that has fewer such."""
        if not len(theirs) or not 0 < len(ours) <= _MOST_COMPARED >= len(theirs):
            return 0
        theirs = theirs[:, None]
        same_score = np.isclose(theirs[..., 4], ours[:, 4], _SCORE_ERROR, 0)
        twins = same_score & (theirs[..., 5] == ours[:, 5]) & self._same_boxes(theirs[..., :4], ours[:, :4])
        return float(min(twins.any(axis=0).mean(), twins.any(axis=1).mean()))
