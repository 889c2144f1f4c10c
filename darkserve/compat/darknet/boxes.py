"""Darknet's list of candidate boxes, and its two kinds of NMS."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from darkserve.compat.rows import suppressed
from darkserve.engines.box_table import OBJECTNESS, SCORES
from darkserve.errors import OptionError

Box = tuple[float, float, float, float]  # centre x, y, width, height
Prediction = tuple[Any, Any, Box]  # the label, the confidence, the box


@dataclass
class BOX:
    x: float
    y: float
    w: float
    h: float


@dataclass
class DETECTION:
    bbox: BOX
    classes: int
    best_class_idx: int  # -1 if no class passes the threshold
    prob: list[float]
    objectness: float


class DETNUMPAIR(NamedTuple):
    num: int
    dets: list[DETECTION]


def detections_of(rows: np.ndarray) -> list[DETECTION]:
    scores = rows[:, SCORES]
    best = np.where(scores.any(axis=1), scores.argmax(axis=1), -1).tolist()
    return [
        DETECTION(BOX(*row[:4]), scores.shape[1], class_id, row[SCORES], row[OBJECTNESS])
        for row, class_id in zip(rows.tolist(), best, strict=True)
    ]


def do_nms_sort(dets: list[DETECTION], total: int, classes: int, thresh: float) -> None:
    """Within each class, zero the score of a box that a better one overlaps by more than `thresh`."""
    some = _first(dets, total, classes)
    if some:
        scores = np.array([one.prob[:classes] for one in some], np.float32)
        for row, class_id in zip(*suppressed(_boxes(some), scores, thresh), strict=True):
            some[row].prob[class_id] = 0.0
        dets[:total] = [some[row] for row in np.lexsort(-scores.T)]  # as a sort for each class in turn leaves them


def do_nms_obj(dets: list[DETECTION], total: int, classes: int, thresh: float) -> None:
    """Sort by objectness, and zero all the scores of a box that an earlier one overlaps by more than `thresh`."""
    some = sorted(_first(dets, total, classes), key=lambda one: -one.objectness)
    if some:
        for row in suppressed(_boxes(some), np.array([[one.objectness] for one in some]), thresh)[0]:
            some[row].objectness = 0.0
            some[row].prob[:classes] = [0.0] * classes
        dets[:total] = some


def non_max_suppression_fast(detections: Sequence[Any], overlap_thresh: float) -> list[Any]:
    """From the bottom of the image up, keep each box of which no kept one covers more than `overlap_thresh`.

    Classes and scores play no part. Each detection ends with its box.
    """
    boxes = np.array([detection[-1] for detection in detections], float).reshape(-1, 4)
    starts = boxes[:, :2] - boxes[:, 2:] / 2
    stops = boxes[:, :2] + boxes[:, 2:] / 2 + 1  # the last pixel counts too
    kept: list[int] = []
    for row in np.argsort(stops[:, 1], kind="stable")[::-1].tolist():
        shared = (np.minimum(stops[kept], stops[row]) - np.maximum(starts[kept], starts[row])).clip(0).prod(axis=1)
        if not (shared > overlap_thresh * (stops[row] - starts[row]).prod()).any():
            kept.append(row)
    return [detections[row] for row in kept]


def remove_negatives(detections: list[DETECTION], class_names: Sequence[Any], num: int) -> list[Prediction]:
    """A prediction for each box and class whose score is above 0."""
    return [
        (name, score, _box(one))
        for one in _first(detections, num, len(class_names))
        for name, score in zip(class_names, one.prob, strict=False)
        if score > 0
    ]


def remove_negatives_faster(detections: list[DETECTION], class_names: Sequence[Any], num: int) -> list[Prediction]:
    """The same for each box's best class alone."""
    return [
        (class_names[one.best_class_idx], one.prob[one.best_class_idx], _box(one))
        for one in _first(detections, num, len(class_names))
        if one.best_class_idx >= 0 and one.prob[one.best_class_idx] > 0
    ]


def free_detections(dets: list[DETECTION], n: int) -> None:
    dets.clear()


def free_batch_detections(det_num_pairs: list[DETNUMPAIR], n: int) -> None:
    det_num_pairs.clear()


def check_names(count: int, classes: int) -> None:
    """Darknet leaves out the classes that have no name, and reads past its arrays for names that have no class."""
    if not 0 < count <= classes:
        raise OptionError(f"{count} class names are given, but the network has {classes} classes")


def _first(dets: list[DETECTION], count: int, classes: int) -> list[DETECTION]:
    if not 0 <= count <= len(dets):
        raise OptionError(f"{count} detections are asked for, but there are {len(dets)}. Were they freed?")
    if dets:
        check_names(classes, dets[0].classes)
    return dets[:count]


def _box(one: DETECTION) -> Box:
    return one.bbox.x, one.bbox.y, one.bbox.w, one.bbox.h


def _boxes(dets: list[DETECTION]) -> np.ndarray:
    return np.array(list(map(_box, dets)), np.float32)
