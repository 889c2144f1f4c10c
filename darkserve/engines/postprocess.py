"""From one image's head inputs to its detections. This is the specification for every engine."""

from collections.abc import Sequence

import numpy as np

from darkserve.engines.boxes import decode_head
from darkserve.engines.engine import MAX_CANDIDATES, Boxes, Placement, Precision, Selection
from darkserve.engines.nms import suppress
from darkserve.errors import WrongTaskError
from darkserve.graph.graph import Graph


@np.errstate(over="ignore", invalid="ignore")  # an untrained network's e^t can be infinite
def postprocess(
    graph: Graph,
    outputs: Sequence[np.ndarray],
    placement: Placement,
    selection: Selection,
    precision: Precision = "fp32",
) -> Boxes:
    """`outputs` holds a (C, H, W) array for each head."""
    if graph.detector is None:
        raise WrongTaskError("This network has no detection head")
    parts = []
    for head, output in zip(graph.detector.heads, outputs, strict=True):
        boxes, table = decode_head(graph, head, output, selection.threshold, selection.hier_thresh)
        rows, class_ids = _candidates(table, selection)
        scores = table[rows, class_ids]
        best = _best(scores, MAX_CANDIDATES + 1)  # one over, to tell whether the bound drops any
        parts.append((boxes[rows[best]], scores[best], class_ids[best]))
    boxes, scores, class_ids = (np.concatenate(part) for part in zip(*parts, strict=True))
    too_many, best = len(scores) > MAX_CANDIDATES, _best(scores, MAX_CANDIDATES)
    boxes, scores, class_ids = to_image(boxes[best], placement, graph), scores[best], class_ids[best]

    kept = np.arange(len(scores))
    if selection.nms:
        groups = np.zeros_like(class_ids) if selection.agnostic else class_ids
        kept = suppress(boxes, groups, selection.nms, graph.detector.distance_power, selection.max_detections + 1)
    truncated, kept = too_many or len(kept) > selection.max_detections, kept[: selection.max_detections]
    return Boxes(boxes[kept], scores[kept], class_ids[kept].astype(np.int32), truncated, precision)


def _candidates(scores: np.ndarray, selection: Selection) -> tuple[np.ndarray, np.ndarray]:
    """The row and class of each pair that the selection lets through."""
    passing = scores > selection.threshold
    if selection.allowed is not None:
        passing &= selection.allowed
    if selection.best_class:
        rows = np.flatnonzero(passing.any(axis=1))
        class_ids = scores[rows].argmax(axis=1)
        wanted = passing[rows, class_ids]
        return rows[wanted], class_ids[wanted]
    if not selection.agnostic:
        return np.divmod(np.flatnonzero(passing), scores.shape[1])
    rows = np.flatnonzero(passing.any(axis=1))
    return rows, np.where(passing[rows], scores[rows], -np.inf).argmax(axis=1)


def _best(scores: np.ndarray, count: int) -> np.ndarray:
    """The indices of the `count` best, best first; of equal scores, the earlier."""
    if len(scores) <= count:
        return np.argsort(-scores, kind="stable")
    contenders = np.flatnonzero(scores >= np.partition(scores, -count)[-count])
    return contenders[np.argsort(-scores[contenders], kind="stable")[:count]]


def to_image(boxes: np.ndarray, placement: Placement, graph: Graph) -> np.ndarray:
    """Fractions of the input to fractions of the image."""
    outer = np.array([graph.input_shape.width, graph.input_shape.height], np.float32)
    inner = np.array([placement.width, placement.height], np.float32)
    zoom = outer / inner
    margin = np.array([placement.left, placement.top], np.float32)
    if graph.preprocessing.placement == "darknet":
        margin = (outer - inner) / 2
    return np.hstack([boxes[:, :2] * zoom - margin / inner, boxes[:, 2:] * zoom])
