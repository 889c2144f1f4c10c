"""Detections with the order in which Darknet lists them, on which the counts of `detector map` depend.

Darknet's NMS sorts all boxes by each class in turn, and leaves them so. That order shows the scores that NMS then
removes. So the engine is asked for the boxes before NMS, which is done here.
"""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

import numpy as np

from darkserve.engines.engine import MAX_CANDIDATES
from darkserve.engines.nms import suppress
from darkserve.results import Detections
from darkserve.runtime.runner import Runner

LEAST_SCORE = 0.005  # Darknet's: AP is taken from here up, whatever the threshold


@dataclass(frozen=True, eq=False, kw_only=True)
class Listed(Detections):
    places: np.ndarray  # of each row's box, in Darknet's list


class Lister:
    """Run the model with `options`, and give each result to `finish`."""

    def __init__(self, runner: Runner, chosen: Mapping[str, Any]) -> None:
        """The model's own options apply, with the `chosen` ones, but for all classes and down to the lowest scores."""
        runner.require("detect")
        assert runner.graph.detector
        everything = {"classes": None, "best_class": False, "threshold": LEAST_SCORE, "max_detections": MAX_CANDIDATES}
        options = runner.defaults.updated(chosen).model_copy(update={**everything, "then": None})
        self._as_darknet = options.nms > 0 and options.tile is None and not options.agnostic
        self._nms = options.nms
        self._distance_power = runner.graph.detector.distance_power
        self.options = options.updated({"nms": 0}) if self._as_darknet else options

    @np.errstate(over="ignore", invalid="ignore")  # an untrained network's boxes can be huge
    def finish(self, found: Detections) -> Listed:
        kept = places = np.arange(len(found))
        if self._as_darknet and len(found):
            kept = suppress(found.relative_boxes, found.class_ids, self._nms, self._distance_power, len(found))
            places = _places(found)
        values = {field.name: getattr(found, field.name) for field in fields(Detections)}
        for name, value in values.items():
            if isinstance(value, np.ndarray | list):
                values[name] = value[kept] if isinstance(value, np.ndarray) else [value[row] for row in kept.tolist()]
        return Listed(**values, places=places[kept])


def _places(found: Detections) -> np.ndarray:
    """Boxes are in the order of their scores for the last class, then for the one before it, and so on."""
    boxes, box_of = np.unique(found.relative_boxes, axis=0, return_inverse=True)
    classes, class_of = np.unique(found.class_ids, return_inverse=True)
    scores = np.zeros((len(classes), len(boxes)), np.float32)
    np.maximum.at(scores, (class_of, box_of.ravel()), found.scores)
    return np.lexsort(-scores).argsort()[box_of.ravel()]
