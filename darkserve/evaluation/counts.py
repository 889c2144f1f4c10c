"""What a detector gets right and wrong at one threshold."""

from collections import Counter
from typing import NamedTuple

import numpy as np

from darkserve.evaluation.dataset import Kind
from darkserve.evaluation.matching import Boxes, Matches, iou


class Outcome(NamedTuple):
    """The boxes of all images at one threshold."""

    true: Boxes
    false: Boxes
    missed: Boxes
    overlaps: np.ndarray  # of the true ones with their objects


class Counts(NamedTuple):
    tp: int
    fp: int
    fn: int
    precision: float
    recall: float
    f1: float
    mean_iou: float  # Darknet's: a false detection counts as 0


def outcome_at(matches: Matches, threshold: float) -> Outcome:
    kept = matches.counted & (matches.found.tags > threshold)
    true = kept & (matches.objects >= 0)
    missed = matches.truth.tags == Kind.PLAIN
    missed[matches.objects[true]] = False
    found = matches.found
    return Outcome(found.where(true), found.where(kept & ~true), matches.truth.where(missed), matches.overlaps[true])


def count(outcome: Outcome, class_id: int | None = None) -> Counts:
    """Of one class, or of all. A ratio of nothing to nothing is 0."""
    true, false, missed = (
        np.ones(len(boxes.images), bool) if class_id is None else boxes.class_ids == class_id
        for boxes in (outcome.true, outcome.false, outcome.missed)
    )
    tp = int(true.sum())
    fp = int(false.sum())
    fn = int(missed.sum())
    overlap = float(outcome.overlaps[true].sum())
    found = max(tp + fp, 1)
    return Counts(tp, fp, fn, tp / found, tp / max(tp + fn, 1), 2 * tp / max(2 * tp + fp + fn, 1), overlap / found)


def best_threshold(matches: Matches, least: float) -> tuple[float | None, float]:
    """The threshold with the highest F1 over all classes, and that F1. None if no object is found at any."""
    scores = matches.found.tags[matches.counted]
    true = matches.objects[matches.counted] >= 0
    if not true.any():
        return None, 0.0
    ranked = np.argsort(-scores, kind="stable")
    scores = np.append(scores[ranked], np.float32(least))
    f1 = 2 * true[ranked].cumsum() / (np.arange(1, len(ranked) + 1) + (matches.truth.tags == Kind.PLAIN).sum())
    f1[scores[:-1] == scores[1:]] = 0  # no threshold parts equal scores
    last = int(f1.argmax())
    return _short_number(float(scores[last + 1]), float(scores[last])), float(f1[last])


def _short_number(low: float, high: float) -> float:
    """The number of fewest decimals between the two, since someone will type it."""
    middles = (round((low + high) / 2, decimals) for decimals in range(1, 9))
    return next((number for number in middles if low < number and np.float32(number) < high), low)


def mistakes_by_image(outcome: Outcome) -> list[tuple[int, int, int]]:
    """Each image's number, FP and FN, for those that have any; the worst first."""
    false, missed = (Counter(boxes.images.tolist()) for boxes in (outcome.false, outcome.missed))
    rows = [(image, false[image], missed[image]) for image in sorted(false | missed)]
    return sorted(rows, key=lambda row: -row[1] - row[2])


def confusion(outcome: Outcome, least_iou: float) -> Counter[tuple[int | None, int | None]]:
    """How often each true class was found as each class. None is the background.

    True positives are the diagonal. False detections then pair off with missed objects of other classes, by overlap.
    """
    cells: Counter[tuple[int | None, int | None]] = Counter((k, k) for k in outcome.true.class_ids.tolist())
    false = outcome.false
    missed = outcome.missed
    lone_false = np.ones(len(false.images), bool)
    lone_missed = np.ones(len(missed.images), bool)
    for image in np.intersect1d(false.images, missed.images).tolist():
        here = false.in_image(image)
        there = missed.in_image(image)
        overlaps = iou(false.whole[here], missed.whole[there]) * (
            false.class_ids[here, None] != missed.class_ids[there]
        )
        for row, column in sorted(np.argwhere(overlaps > least_iou).tolist(), key=lambda cell: -overlaps[*cell]):
            detection = here[row]
            target = there[column]
            if lone_false[detection] and lone_missed[target]:
                lone_false[detection] = lone_missed[target] = False
                cells[int(missed.class_ids[target]), int(false.class_ids[detection])] += 1
    cells.update((None, k) for k in false.class_ids[lone_false].tolist())
    cells.update((k, None) for k in missed.class_ids[lone_missed].tolist())
    return cells
