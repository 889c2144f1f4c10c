"""Average precision: COCO's, from pycocotools, and that of Darknet's `detector map`."""

import io
from contextlib import redirect_stdout
from typing import NamedTuple

import numpy as np
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from darkserve.evaluation.dataset import Kind
from darkserve.evaluation.matching import Boxes, Matches


class ClassScore(NamedTuple):
    class_id: int
    objects: int
    ap: float
    ap50: float
    darknet_ap: float
    curve: np.ndarray  # the precision at IoU 0.5, at 101 recalls from 0 to 1


class Scores(NamedTuple):
    ap: float
    ap50: float
    darknet_map: float
    classes: list[ClassScore]  # those that have objects


def score(matches: Matches, classes: int, points: int = 0) -> Scores:
    """The data set must be labelled. `points` is as for Darknet's -points."""
    # A class at a time, since pycocotools needs about a kilobyte for each box.
    present = np.unique(matches.truth.class_ids[matches.truth.tags == Kind.PLAIN]).tolist()
    rated = [_score_class(class_id, matches, points) for class_id in present]
    return Scores(
        sum(row.ap for row in rated) / len(rated),
        sum(row.ap50 for row in rated) / len(rated),
        sum(row.darknet_ap for row in rated) / classes,  # Darknet counts a class with no objects as 0
        rated,
    )


def _score_class(class_id: int, matches: Matches, points: int) -> ClassScore:
    own = matches.found.class_ids == class_id
    truth = matches.truth.where(matches.truth.class_ids == class_id)
    precision = _coco_precision(truth, matches.found.where(own))
    objects = int((truth.tags == Kind.PLAIN).sum())
    own &= matches.counted
    true = matches.objects[own][np.argsort(-matches.found.tags[own], kind="stable")] >= 0
    darknet_ap = _darknet_ap(true, objects, points)
    return ClassScore(class_id, objects, float(precision.mean()), float(precision[0].mean()), darknet_ap, precision[0])


def _coco_precision(truth: Boxes, found: Boxes) -> np.ndarray:
    """(10 overlaps from 0.5 to 0.95, 101 recalls)."""
    images = [{"id": number} for number in np.union1d(truth.images, found.images).tolist()]

    def as_coco(boxes: Boxes, key: str, tags: np.ndarray) -> COCO:
        rows = zip(boxes.images.tolist(), tags.tolist(), boxes.pixels.tolist(), strict=True)
        annotations = [
            {"id": id, "image_id": image, "category_id": 1, "bbox": [x1, y1, x2 - x1, y2 - y1], "area": 1, key: tag}
            for id, (image, tag, (x1, y1, x2, y2)) in enumerate(rows, 1)
        ]
        coco = COCO()
        coco.dataset = {"images": images, "categories": [{"id": 1}], "annotations": annotations}
        coco.createIndex()
        return coco

    with redirect_stdout(io.StringIO()):
        crowd = (truth.tags != Kind.PLAIN).astype(int)
        scorer = COCOeval(as_coco(truth, "iscrowd", crowd), as_coco(found, "score", found.tags), "bbox")
        scorer.params.areaRng = scorer.params.areaRng[:1]
        scorer.params.maxDets = [100]  # all sizes together
        scorer.evaluate()
        scorer.accumulate()
    return scorer.eval["precision"][:, :, 0, 0, 0]


def _darknet_ap(true: np.ndarray, objects: int, points: int) -> float:
    """`true` says of each detection, best first, whether it found an object."""
    ranks = np.flatnonzero(true) + 1
    hits = np.arange(1, len(ranks) + 1)
    precision = np.maximum.accumulate((hits / ranks)[::-1])[::-1]  # the best at each recall or beyond
    if not points:
        return float(precision.sum() / objects)
    return float(np.append(precision, 0)[np.searchsorted(hits * (points - 1), np.arange(points) * objects)].mean())
