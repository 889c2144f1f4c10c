"""How far two runs over the same images agree. It needs no labels."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from darkserve.evaluation.matching import iou
from darkserve.results import Detections

LEAST_IOU = 0.5
CONFIDENT = 0.25
NEARLY = 0.2  # a box that only just slips under the threshold is no disagreement


class Agreement(NamedTuple):
    share: float | None  # of the confident boxes of both runs, those that the other run has too; None without any
    boxes: int
    score_change: float | None  # the mean difference between such a box's score and its twin's


def agreement(first: Sequence[Detections], second: Sequence[Detections]) -> Agreement:
    boxes = 0
    changes = []
    for pair in zip(first, second, strict=True):
        for own, other in (pair, pair[::-1]):
            sure = own.scores >= CONFIDENT
            near = other.scores >= NEARLY
            boxes += int(sure.sum())
            if sure.any() and near.any():
                same_class = own.class_ids[sure, None] == other.class_ids[near]
                overlaps = iou(own.boxes[sure], other.boxes[near]) * same_class
                change = np.abs(own.scores[sure] - other.scores[near][overlaps.argmax(axis=1)])
                changes += change[overlaps.max(axis=1) >= LEAST_IOU].tolist()
    return Agreement(len(changes) / boxes if boxes else None, boxes, sum(changes) / len(changes) if changes else None)
