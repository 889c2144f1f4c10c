"""What a network's outputs mean: detection heads, the overlap measure and the WordTree. Plain data."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

import numpy as np


@dataclass(frozen=True, eq=False)
class WordTree:
    """A hierarchy of classes. Parents precede their children, and roots come first."""

    parents: np.ndarray  # int32; -1 for a root
    names: tuple[str, ...]

    @cached_property
    def group_starts(self) -> np.ndarray:
        """Where each run of siblings, one softmax, begins."""
        return np.flatnonzero(np.diff(self.parents, prepend=-2)).astype(np.int32)

    @cached_property
    def child_groups(self) -> np.ndarray:
        """The run that holds each node's children (its last, should it have several), or -1 for a leaf."""
        groups = np.full(len(self.parents), -1, np.int32)
        for group, parent in enumerate(self.parents[self.group_starts]):
            if parent >= 0:
                groups[parent] = group
        return groups


@dataclass(frozen=True, eq=False)
class AnchorHead:
    """Boxes from anchors on a grid: YOLOv2 and later. Channel `a * entries + e` is entry `e` of anchor `a`.

    The entries are x, y, w, h (each followed by its uncertainty if `gaussian`), `extra_coords` unused ones,
    the objectness, and the classes.
    """

    classes: int
    anchors: np.ndarray  # (anchors, 2) float32: width and height as fractions of the network's input
    scale_xy: float = 1.0
    activated: bool = False  # the logistic is already applied, and a size is 4 t^2 rather than e^t
    gaussian: bool = False
    centre_shift: float = 0.0  # this share of a box's size is added to its centre
    scoring: Literal["logistic", "softmax", "tree"] = "logistic"
    least_objectness: float = 0.0  # any less counts as 0
    background: bool = False  # the objectness is 1, and its entry joins the classes' softmax
    extra_coords: int = 0
    linear_xy: bool = False  # x and y are offsets in cells as they stand, with no logistic: YOLOX

    @property
    def objectness_entry(self) -> int:
        return (8 if self.gaussian else 4) + self.extra_coords

    @property
    def entries(self) -> int:
        return self.objectness_entry + 1 + self.classes


@dataclass(frozen=True, eq=False)
class GridHead:
    """YOLOv1. Its input is flat, (n, 1, 1): classes [cell][class], confidences [cell][box], boxes [cell][box][4]."""

    classes: int
    side: int
    boxes: int
    squared: bool = False  # the network gives the square roots of the sizes
    softmax: bool = False


@dataclass(frozen=True, eq=False)
class DistanceHead:
    """One box for each cell, with no anchors and no objectness: YOLOv8 and later.

    Channel `side * bins + bin` is for the distance, in cells, from the cell's centre to the left, top, right or bottom
    side. One bin is the distance itself; with more, it is the mean bin under their softmax. The classes' logits follow.
    """

    classes: int
    bins: int = 16

    @property
    def entries(self) -> int:
        return 4 * self.bins + self.classes


Head = AnchorHead | GridHead | DistanceHead


@dataclass(frozen=True, eq=False)
class Detector:
    """One head for each of a graph's outputs, and what they share."""

    heads: tuple[Head, ...]
    letterbox: bool = False
    distance_power: float | None = None  # NMS measures IoU - rho ** this; None for plain IoU
    class_map: np.ndarray | None = None  # int32: the tree node of each class that is reported
    defaults: Mapping[str, float] = field(default_factory=dict)  # the detection options that its makers use, by name

    @property
    def classes(self) -> int:
        """How many class ids the results use."""
        return self.heads[0].classes if self.class_map is None else len(self.class_map)
