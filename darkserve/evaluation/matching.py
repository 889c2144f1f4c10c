"""Which detection found which object, by the rules of `darknet detector map`."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from darkserve.engines.nms import corners
from darkserve.evaluation.darknet_order import Listed
from darkserve.evaluation.dataset import Dataset, Kind


class Boxes(NamedTuple):
    """Of all images together, in the order of the images."""

    images: np.ndarray
    class_ids: np.ndarray
    tags: np.ndarray  # a detection's score, or a true box's Kind
    pixels: np.ndarray  # corners, as COCO scores them
    whole: np.ndarray  # corners that are not clipped, as Darknet does

    def where(self, chosen: np.ndarray) -> "Boxes":
        return Boxes(*(part[chosen] for part in self))

    def in_image(self, image: int) -> np.ndarray:
        return np.arange(*np.searchsorted(self.images, [image, image + 1]))


class Matches(NamedTuple):
    """They are made once, from all detections, and hold at every threshold."""

    truth: Boxes
    found: Boxes
    objects: np.ndarray  # for each detection, the row of `truth` that it found; -1 if none
    overlaps: np.ndarray  # its IoU with that
    counted: np.ndarray  # False where it found a difficult box, and so is neither true nor false


def iou(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """(len(a), len(b)), from corners."""
    shared = (np.minimum(a[:, None, 2:], b[:, 2:]) - np.maximum(a[:, None, :2], b[:, :2])).clip(0).prod(axis=2)
    union = (a[:, None, 2:] - a[:, None, :2]).prod(axis=2) + (b[:, 2:] - b[:, :2]).prod(axis=1) - shared
    return shared / np.where(union > 0, union, 1)


def match(dataset: Dataset, results: Sequence[Listed], least_iou: float) -> tuple[Matches, Matches]:
    """Each detection claims the box of its class that it overlaps most, and has no second choice.

    A box goes to the claim with the best score in the first result, as for Darknet's mAP. In the second it goes to the
    one that Darknet lists first, however low its score, as for Darknet's counts.
    """
    truth, found = _gather(dataset, results)
    count = len(found.images)
    claims = np.full(count, -1)
    best = np.zeros(count)
    counted = np.ones(count, bool)
    for image in np.intersect1d(truth.images, found.images).tolist():
        here = found.in_image(image)
        there = truth.in_image(image)
        overlaps = iou(found.whole[here], truth.whole[there]) * (found.class_ids[here, None] == truth.class_ids[there])
        plain, difficult = (overlaps * (truth.tags[there] == kind) for kind in (Kind.PLAIN, Kind.DIFFICULT))
        best[here] = plain.max(axis=1)
        claims[here] = np.where(best[here] > least_iou, there[plain.argmax(axis=1)], -1)
        counted[here] = (best[here] > least_iou) | (difficult.max(axis=1) <= least_iou)

    def first_come(ranks: np.ndarray) -> Matches:
        order = np.argsort(ranks, kind="stable")
        objects = np.full(count, -1)
        claimed, first = np.unique(claims[order], return_index=True)
        objects[order[first]] = claimed
        return Matches(truth, found, objects, np.where(objects >= 0, best, 0), counted)

    return first_come(-found.tags), first_come(np.concatenate([result.places for result in results]))


def _gather(dataset: Dataset, results: Sequence[Listed]) -> tuple[Boxes, Boxes]:
    true_parts = []
    found_parts = []
    for number, (sample, result) in enumerate(zip(dataset.samples, results, strict=True)):
        rows = sample.truth
        size = np.array(result.image_size * 2)
        whole = rows[:, 2:] * size if dataset.relative else rows[:, 2:]
        pixels = whole.clip(0, size) if dataset.relative else whole
        true_parts.append((np.full(len(rows), number), rows[:, 0].astype(int), rows[:, 1], pixels, whole))
        unclipped = corners(result.relative_boxes) * size
        found_parts.append((np.full(len(result), number), result.class_ids, result.scores, result.boxes, unclipped))
    truth, found = (Boxes(*map(np.concatenate, zip(*parts, strict=True))) for parts in (true_parts, found_parts))
    return truth, found
