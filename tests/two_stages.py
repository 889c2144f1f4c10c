"""What a user without `then` does: crop each box, and call the second model."""

import math

import numpy as np

from tests.networks import scene

SIZE = (320, 256)


def patchwork(seed=0, size=SIZE):
    """Cells in the corners and the middle, with noise, so that a crop that is one pixel off gives other scores."""
    cells = scene({(0, 0): "red", (3, 3): "green", (1, 2): "blue", (3, 0): "red"}, size)
    noise = np.random.default_rng(seed).integers(0, 90, (size[1] // 4, size[0] // 4, 3), np.uint8)
    return cells ^ noise.repeat(4, axis=0).repeat(4, axis=1)


def widened(box, size, margin=0.1):
    x1, y1, x2, y2 = (round(value, 2) for value in box)
    across = margin * (x2 - x1)
    down = margin * (y2 - y1)
    start = max(0, math.floor(x1 - across)), max(0, math.floor(y1 - down))
    return *start, min(size[0], math.ceil(x2 + across)), min(size[1], math.ceil(y2 + down))


def assert_as_by_hand(found, second, pixels, window_of=widened, tolerance=1e-5, **options):
    """Every row must have gone on, and some must have children."""
    assert sum(len(one.children) for one in found)
    for one in found:
        left, top, right, bottom = window_of(one.box, found.image_size)
        crop = pixels[top:bottom, left:right]
        if second.task == "classify":
            expected = second.classify(crop)
        else:
            expected = second.detect(crop, letterbox=True, **options)
            np.testing.assert_allclose(one.children.boxes, expected.boxes + np.array([left, top] * 2), atol=0.01)
        assert (type(one.children), one.children.labels) == (type(expected), expected.labels)
        assert (one.children.model, one.children.image_size) == (second.name, found.image_size)
        np.testing.assert_allclose(one.children.scores, expected.scores, atol=tolerance)
