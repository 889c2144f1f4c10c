import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import darkserve
from darkserve.engines.engine import MAX_CANDIDATES, Boxes, Selection
from darkserve.engines.nms import corners
from darkserve.runtime.merging import merge
from darkserve.runtime.tiling import MAX_TILES, OVERLAP, Window, windows
from tests.networks import scene


def seen_by(view, rows, precision="fp32"):
    """What a view reports, from rows of x1, y1, x2, y2 in the image's pixels, score and class."""
    table = np.array(rows, np.float32).reshape(-1, 6)
    low, high = ((corner - view[:2]) / np.subtract(view[2:], view[:2]) for corner in (table[:, :2], table[:, 2:4]))
    return Boxes(np.hstack([(low + high) / 2, high - low]), table[:, 4], table[:, 5].astype(np.int32), False, precision)


def merged(views, sightings, **selection):
    found = merge(
        [seen_by(view, rows) for view, rows in zip(views, sightings, strict=True)], views, Selection(**selection)
    )
    return (
        np.column_stack([corners(found.boxes) * (views[0][2:] * 2), found.scores, found.class_ids])
        .astype(float)
        .round(2)
        .tolist()
    )


@settings(derandomize=True, database=None, deadline=None)
@given(st.tuples(*[st.integers(1, 1500)] * 2), st.tuples(*[st.integers(128, 700)] * 2))
def test_tiles_cover_the_image_and_overlap(image, tile):
    whole, *tiles = windows(image, tile)
    assert whole == (0, 0, *image)
    assert bool(tiles) == (image[0] > tile[0] or image[1] > tile[1])
    for axis in (0, 1) if tiles else ():
        starts, ends = np.array(sorted({(view[axis], view[axis + 2]) for view in tiles})).T
        assert (starts[0], ends[-1]) == (0, image[axis])
        assert (ends - starts == min(image[axis], tile[axis])).all()
        assert (ends[:-1] - starts[1:] >= int(OVERLAP * tile[axis])).all()


def test_too_many_tiles_are_refused_with_a_side_that_works():
    with pytest.raises(darkserve.OptionError, match=f"limit is {MAX_TILES}") as refusal:
        windows((10_000, 9_000), (32, 32))
    side = int(re.search(r"tile=(\d+)", str(refusal.value))[1])
    assert 0.8 * MAX_TILES < len(windows((10_000, 9_000), (side, side))) - 1 <= MAX_TILES


VIEWS = [Window(0, 0, 700, 300), Window(0, 0, 300, 300), Window(200, 0, 500, 300), Window(400, 0, 700, 300)]


def test_an_object_in_two_tiles_is_reported_once_for_each_class():
    sightings = [], [[220, 50, 280, 90, 0.6, 0], [220, 50, 280, 90, 0.5, 1]], [[221, 50, 281, 91, 0.8, 0]], []
    assert merged(VIEWS, sightings) == [[221, 50, 281, 91, 0.8, 0], [220, 50, 280, 90, 0.5, 1]]
    assert merged(VIEWS, sightings, agnostic=True) == [[221, 50, 281, 91, 0.8, 0]]
    assert len(merged(VIEWS, sightings, nms=0)) == 3


def test_the_pieces_of_a_long_object_are_joined():
    pieces = [], [[100, 50, 299, 90, 0.9, 0]], [[201, 50, 505, 90, 0.5, 0]], [[400, 50, 650, 90, 0.7, 0]]
    assert merged(VIEWS, pieces) == [[100, 50, 650, 90, 0.9, 0]]


def test_a_detail_that_a_tile_takes_for_the_object_gives_way_to_the_whole_view():
    assert merged(VIEWS, [[[50, 20, 650, 280, 0.9, 0]], [[80, 50, 150, 120, 0.6, 0]], [], []]) == [
        [50, 20, 650, 280, 0.9, 0]
    ]


def test_a_sliver_that_the_next_tile_denies_is_dropped_but_not_one_at_the_images_edge():
    sightings = [], [[270, 50, 300, 90, 0.9, 0], [-10, 50, 30, 90, 0.8, 0], [100, 150, 300, 190, 0.7, 0]], [], []
    assert merged(VIEWS, sightings) == [[-10, 50, 30, 90, 0.8, 0], [100, 150, 300, 190, 0.7, 0]]


def test_the_count_is_bounded_and_says_so():
    apart = [[10 + 20 * k, 50, 20 + 20 * k, 60, 0.9, 0] for k in range(5)]
    found = [seen_by(view, rows, "fp16") for view, rows in zip(VIEWS, ([], apart, [], []), strict=True)]
    answers = [merge(found, VIEWS, Selection(max_detections=count)) for count in (4, 5)]
    assert [(len(a.scores), a.truncated, a.precision) for a in answers] == [(4, True, "fp16"), (5, False, "fp16")]
    found[0] = seen_by(VIEWS[0], apart[:1] * MAX_CANDIDATES, "fp32")
    answer = merge(found, VIEWS, Selection(nms=0, max_detections=10**6))
    assert (len(answer.scores), answer.truncated, answer.precision) == (MAX_CANDIDATES, True, "fp32")


def test_tiles_find_what_the_whole_view_misses(detector_cfg):
    model = darkserve.load(detector_cfg, device="cpu")
    image = scene({(1, 1): "red", (38, 28): "blue"}, size=(640, 480), grid=(40, 30))
    assert len(model.detect(image)) == 0
    found = model.detect(image, tile="auto")
    assert found.labels == ["red", "blue"]
    np.testing.assert_allclose(found.boxes, [[16, 16, 32, 32], [608, 448, 624, 464]], atol=1e-3)
