"""A second model on each box: which boxes go on to it, and the windows in which it sees them."""

from typing import NamedTuple

import numpy as np

from darkserve.engines.engine import Boxes
from darkserve.media.image import Size
from darkserve.options import DetectOptions
from darkserve.results import windows_around
from darkserve.runtime.result_builder import ResultBuilder, corners_in_pixels

MOST_CROPS = 100  # of one image


class FirstStage(NamedTuple):
    """What the first model has found in an image."""

    boxes: Boxes
    builder: ResultBuilder  # of the version that found them
    parents: np.ndarray  # the rows that go on, best first
    truncated: bool  # more would have


def first_stage(boxes: Boxes, builder: ResultBuilder, options: DetectOptions, wanted: np.ndarray | None) -> FirstStage:
    """`wanted` has a bool for each class id, or is None for all."""
    goes_on = boxes.scores > options.reported_threshold
    if wanted is not None:
        goes_on &= wanted[boxes.class_ids]
    (rows,) = goes_on.nonzero()
    return FirstStage(boxes, builder, rows[:MOST_CROPS], len(rows) > MOST_CROPS)


def crop_windows(first: FirstStage, image: Size, network: Size, options: DetectOptions) -> np.ndarray:
    """The left, top, right and bottom of each parent's crop. All lie inside the image."""
    corners = corners_in_pixels(first.boxes.boxes[first.parents], np.array(image * 2, np.float32))
    if not options.then_window:
        return windows_around(corners, image, options.then_margin)
    size = np.minimum(network, image)
    centres = corners.astype(float).round(2).reshape(-1, 2, 2).mean(axis=1)  # as the reply gives them
    starts = np.floor(centres - size / 2 + 0.5).clip(0, image - size).astype(int)
    return np.concatenate([starts, starts + size], axis=1)
