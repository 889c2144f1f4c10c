"""All the figures of one model on one data set."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from darkserve.evaluation.counts import Outcome, best_threshold, count, mistakes_by_image, outcome_at
from darkserve.evaluation.darknet_order import LEAST_SCORE, Listed
from darkserve.evaluation.dataset import Dataset
from darkserve.evaluation.matching import match
from darkserve.evaluation.scores import Scores, score
from darkserve.options import parse_count, parse_fraction, refusal

WORST_IMAGES = 20

_FIGURES = ("ap", "ap50", "darknet_map", "counts", "darknet_counts", "best_threshold", "best_f1")
_LISTS = ("classes", "absent_classes", "worst_images")


@dataclass(frozen=True)
class Criteria:
    """The -thresh, -iou_thresh and -points of `darknet detector map`."""

    threshold: float = 0.25
    iou: float = 0.5
    points: int = 0

    def __post_init__(self) -> None:
        for name in ("threshold", "iou"):
            object.__setattr__(self, name, parse_fraction(name, getattr(self, name)))
        object.__setattr__(self, "points", parse_count("points", self.points, least=0))
        if self.points == 1 or self.points > 10_001:
            raise refusal("points", "0 for the whole curve, or from 2 to 10,001, such as 11 or 101", self.points)


class Evaluation:
    """A detector's scores on a data set. Each key of `to_dict()` is also an attribute."""

    def __init__(
        self, dataset: Dataset, found: Sequence[Listed], labels: Sequence[str], precision: str, criteria: Criteria
    ) -> None:
        self._dataset = dataset
        self._labels = labels
        self._criteria = criteria
        self.model = found[0].model
        self.model_version = found[0].model_version
        self.device = found[0].device
        self.precision = precision
        self.images = len(found)
        matches, as_listed = match(dataset, found, criteria.iou)
        self.outcome: Outcome = outcome_at(matches, criteria.threshold)
        self._darknet_outcome = outcome_at(as_listed, criteria.threshold)
        self.scores: Scores = score(matches, len(labels), criteria.points)
        self.ap, self.ap50, self.darknet_map = self.scores[:3]
        self.best_threshold, self.best_f1 = best_threshold(matches, LEAST_SCORE)

    @property
    def counts(self) -> dict[str, Any]:
        """Each object is matched to its best detection."""
        return self._counts(self.outcome)

    @property
    def darknet_counts(self) -> dict[str, Any]:
        """As `darknet detector map` counts, where a weak duplicate can take an object from a better detection."""
        return self._counts(self._darknet_outcome)

    @property
    def classes(self) -> list[dict[str, Any]]:
        """Those that have objects."""
        return [
            self._class_row(k, objects=objects, ap=ap, ap50=ap50, darknet_ap=darknet_ap)
            for k, objects, ap, ap50, darknet_ap, _ in self.scores.classes
        ]

    @property
    def absent_classes(self) -> list[dict[str, Any]]:
        """Those that have false detections but no objects, and so no AP."""
        absent = np.setdiff1d(self.outcome.false.class_ids, [row.class_id for row in self.scores.classes])
        return [self._class_row(k, objects=0) for k in absent.tolist()]

    @property
    def worst_images(self) -> list[dict[str, Any]]:
        return [
            {"image": str(self._dataset.samples[image].image), "fp": fp, "fn": fn}
            for image, fp, fn in mistakes_by_image(self.outcome)[:WORST_IMAGES]
        ]

    def to_dict(self) -> dict[str, Any]:
        """What `darkserve eval --json` prints."""
        keys = ("model", "model_version", "device", "precision", "images", *_FIGURES, *_LISTS)
        return {key: getattr(self, key) for key in keys}

    def __repr__(self) -> str:
        return (
            f"<darkserve.Evaluation of {self.model!r} on {self.images} images: AP {self.ap:.4f}, "
            f"AP50 {self.ap50:.4f}, Darknet mAP {self.darknet_map:.4f}, F1 {self.counts['f1']:.4f}>"
        )

    def _counts(self, outcome: Outcome, class_id: int | None = None) -> dict[str, Any]:
        criteria = self._criteria
        counts = count(outcome, class_id)
        undercount = count(self.outcome, class_id).tp - counts.tp
        return {"threshold": criteria.threshold, "iou": criteria.iou, **counts._asdict(), "undercount": undercount}

    def _class_row(self, class_id: int, **figures: float) -> dict[str, Any]:
        return {
            "class_id": class_id,
            "label": self._labels[class_id],
            **figures,
            "counts": self._counts(self.outcome, class_id),
            "darknet_counts": self._counts(self._darknet_outcome, class_id),
        }


def unscored(found: Sequence[Listed], precision: str) -> dict[str, Any]:
    """What stands for `Evaluation.to_dict()` where the images have no labels."""
    origin = {key: getattr(found[0], key) for key in ("model", "model_version", "device")}
    return {**origin, "precision": precision, "images": len(found), **dict.fromkeys(_FIGURES + _LISTS)}
