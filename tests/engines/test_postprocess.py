"""Box decoding and NMS, against values worked out by hand and against the plainest loops."""

import numpy as np
import pytest

from darkserve.engines.boxes import descend, path_probabilities
from darkserve.engines.engine import MAX_CANDIDATES, Placement, Selection
from darkserve.engines.nms import overlap, suppress
from darkserve.engines.postprocess import postprocess
from darkserve.graph.graph import GraphBuilder
from darkserve.graph.heads import AnchorHead, Detector, DistanceHead, GridHead, WordTree
from darkserve.graph.ops import Input, Shape
from darkserve.graph.preprocessing import DARKNET, Preprocessing

ANCHOR = np.array([[0.2, 0.1]], np.float32)
WHOLE = Placement(100, 100)


def logit(p):
    return np.log(p / (1 - p))


def detect(heads, outputs, placement=WHOLE, preprocessing=DARKNET, **selection):
    builder = GraphBuilder()
    values = [builder.add(Input(Shape(3, 100, 100)))] * len(heads)
    graph = builder.finish(*values, detector=Detector(tuple(heads)), preprocessing=preprocessing)
    return postprocess(graph, [np.asarray(x, np.float32) for x in outputs], placement, Selection(**selection))


def rows(found):
    return np.column_stack([found.boxes, found.scores, found.class_ids])


def one_cell(entries):
    """A grid of 4 columns and 2 rows that is silent but for column 3 of row 1."""
    output = np.full((len(entries), 2, 4), -30.0)
    output[:, 1, 3] = entries
    return output


XYWH = [logit(0.75), 0, np.log(2), 0]
BOX = [3.75 / 4, 1.5 / 2, 0.4, 0.1]
CASES = {
    "yolo": ({}, [*XYWH, logit(0.8), logit(0.5), logit(0.75)], [[*BOX, 0.6, 1], [*BOX, 0.4, 0]]),
    "scale_xy": ({"scale_xy": 2}, [*XYWH, 30, 0, -30], [[1, 0.75, 0.4, 0.1, 0.5, 0]]),
    "new_coords": ({"activated": True}, [0.75, 0.5, 1, 0.25, 0.8, 0.1, 0.5], [[*BOX[:2], 0.8, 0.025, 0.4, 1]]),
    "gaussian": (
        {"gaussian": True, "centre_shift": -0.5},
        [XYWH[0], 0, 0, -30, np.log(2), -30, 0, 0, logit(0.8), 30, -30],
        [[BOX[0] - 0.2, 0.7, 0.4, 0.1, 0.6, 0]],
    ),
    "softmax": ({"scoring": "softmax"}, [*XYWH, logit(0.8), 0, np.log(3)], [[*BOX, 0.6, 1]]),
    "extra_coords": ({"extra_coords": 1}, [*XYWH, -30, logit(0.8), 30, -30], [[*BOX, 0.8, 0]]),
    "least_objectness": ({"least_objectness": 0.5}, [*XYWH, logit(0.45), 30, 30], []),
    "linear_xy": ({"linear_xy": True}, [-1.5, 0.25, np.log(2), 0, 30, 0, -30], [[1.5 / 4, 1.25 / 2, 0.4, 0.1, 0.5, 0]]),
    "the threshold is strict": ({"activated": True}, [0, 0, 1, 1, 0.5, 0.5, 0.5], []),
}


@pytest.mark.parametrize("case", CASES)
def test_anchor_heads(case):
    keys, entries, expected = CASES[case]
    found = detect([AnchorHead(2, ANCHOR, **keys)], [one_cell(entries)])
    np.testing.assert_allclose(rows(found), np.reshape(expected, (-1, 6)), atol=1e-6)
    assert (found.boxes.dtype, found.scores.dtype) == (np.float32, np.float32)


def test_a_background_entry_joins_the_softmax():
    output = np.reshape([0, 0, 0, 0, *np.log([3, 1, 6])], (7, 1, 1))
    found = detect([AnchorHead(2, ANCHOR, scoring="softmax", background=True)], [output])
    np.testing.assert_allclose(rows(found), [[0.5, 0.5, 0.2, 0.1, 0.6, 1]], atol=1e-6)


@pytest.mark.parametrize(("plain", "size", "score"), [(True, [0.5, 0.2], 0.8 * np.log(3)), (False, [0.25, 0.04], 0.6)])
def test_the_grid_head(plain, size, score):
    classes, confidence, boxes = np.zeros((4, 2)), np.zeros((4, 2)), np.zeros((4, 2, 4))
    classes[1, 1], confidence[1, 1], boxes[1, 1] = np.log(3), 0.8, [0.5, 0.25, 0.5, 0.2]
    output = np.concatenate([classes, confidence, boxes], axis=None)[:, None, None]
    found = detect([GridHead(2, side=2, boxes=2, squared=not plain, softmax=not plain)], [output])
    np.testing.assert_allclose(rows(found), [[0.75, 0.125, *size, score, 1]], atol=1e-6)


def test_an_odd_letterbox_margin_is_halved_exactly():
    found = detect([AnchorHead(1, ANCHOR)], [one_cell([*XYWH, 30, 30])], Placement(100, 51, 0, 24))
    np.testing.assert_allclose(found.boxes, [[BOX[0], (75 - 24.5) / 51, 0.4, 10 / 51]], atol=1e-6)


TREE = WordTree(np.array([-1, -1, 0, 0, 1, 1, 2, 2], np.int32), tuple("abcdefgh"))
AMONG_SIBLINGS = np.array([0.9, 0.1, 0.8, 0.2, 0.5, 0.5, 0.25, 0.75], np.float32)


def test_path_probabilities():
    np.testing.assert_allclose(
        path_probabilities(TREE, AMONG_SIBLINGS), [0.9, 0.1, 0.72, 0.18, 0.05, 0.05, 0.18, 0.54], rtol=1e-6
    )


@pytest.mark.parametrize(("hier_thresh", "node"), [(0.95, 0), (0.65, 0), (0.64, 2), (0.35, 2), (0.34, 7), (0, 7)])
def test_the_descent_multiplies_path_probabilities(hier_thresh, node):
    """Sureness on the way down: 0.9, then 0.9 * 0.72 = 0.648, then 0.648 * 0.54 = 0.34992."""
    assert descend(TREE, np.log(AMONG_SIBLINGS), hier_thresh) == node


def test_overlap_measures():
    a, b = np.array([[2.0, 1, 4, 2]]), np.array([[4.0, 1, 4, 2]])
    assert overlap(a, b) == pytest.approx([1 / 3])
    assert overlap(a, b, 0.6) == pytest.approx([1 / 3 - (4 / 40) ** 0.6])
    assert overlap(a * 0, a * 0, 0.6) == [0]


@pytest.mark.parametrize("power", [None, 0.6])
@pytest.mark.parametrize(("count", "classes"), [(0, 1), (1, 1), (257, 1), (900, 3)])
def test_nms_is_the_plain_greedy_loop(count, classes, power):
    rng = np.random.default_rng(count)
    boxes, groups = rng.random((count, 4), np.float32) * np.float32([1, 1, 0.4, 0.4]), rng.integers(0, classes, count)
    kept = []
    for k in range(count):
        if not ((overlap(boxes[kept], boxes[k], power) > 0.3) & (groups[kept] == groups[k])).any():
            kept.append(k)
    assert suppress(boxes, groups, 0.3, power, count).tolist() == kept
    assert suppress(boxes, groups, 0.3, power, 5).tolist() == kept[:5]


@pytest.mark.parametrize(
    ("bins", "distances"),
    [(1, [1.5, 1, 0, 0.75]), (3, [-30, 0, 0, 0, 0, 0, 30, 0, 0, 0, np.log(3), -30])],
)
def test_distance_heads(bins, distances):
    found = detect([DistanceHead(3, bins)], [one_cell([*distances, logit(0.4), logit(0.2), logit(0.9)])])
    box = [(2 + 3.5) / 2 / 4, (0.5 + 2.25) / 2 / 2, 1.5 / 4, 1.75 / 2]
    np.testing.assert_allclose(rows(found), [[*box, 0.9, 2], [*box, 0.4, 0]], atol=1e-6)


@pytest.mark.parametrize(("rule", "top"), [("centre", 24), ("top_left", 0)])
def test_only_darknet_halves_an_odd_margin(rule, top):
    outputs = [one_cell([*XYWH, 30, 30])]
    found = detect([AnchorHead(1, ANCHOR)], outputs, Placement(100, 51, 0, top), Preprocessing(placement=rule))
    np.testing.assert_allclose(found.boxes, [[BOX[0], (75 - top) / 51, 0.4, 10 / 51]], atol=1e-6)


def stacked(*scores):
    """A head of one cell, whose anchors all give the same box, with these class scores."""
    head = AnchorHead(len(scores[0]), ANCHOR.repeat(len(scores), axis=0), activated=True)
    return [head], [np.concatenate([[0.5, 0.5, 0.5, 0.5, 1, *row] for row in scores])[:, None, None]]


@pytest.mark.parametrize(
    ("selection", "expected"),
    [
        ({}, [(0.9, 0), (0.8, 1), (0.7, 2)]),
        ({"nms": 0}, [(0.9, 0), (0.8, 1), (0.7, 2), (0.6, 0)]),
        ({"agnostic": True}, [(0.9, 0)]),
        ({"agnostic": True, "nms": 0}, [(0.9, 0), (0.7, 2)]),
        ({"agnostic": True, "allowed": np.array([False, True, True])}, [(0.8, 1)]),
        ({"allowed": np.array([False, False, True])}, [(0.7, 2)]),
        ({"best_class": True}, [(0.9, 0), (0.7, 2)]),
        ({"best_class": True, "agnostic": True}, [(0.9, 0)]),
        ({"best_class": True, "allowed": np.array([False, True, True])}, [(0.7, 2)]),
    ],
)
def test_selection(selection, expected):
    found = detect(*stacked([0.9, 0.8, 0], [0.6, 0, 0.7]), **selection)
    np.testing.assert_allclose(rows(found)[:, 4:], expected, atol=1e-6)
    assert not found.truncated


def test_equal_scores_rank_by_head_row_column_anchor_and_class():
    heads = [AnchorHead(2, np.float32([[width, 1], [width + 1, 1]])) for width in (1, 3)]
    found = detect(heads, [np.zeros((14, 2, 2))] * 2, threshold=0.2, nms=0)
    ranks = [(width > 2, y, x, width, class_id) for x, y, width, _, _, class_id in rows(found).tolist()]
    assert ranks == sorted(set(ranks)) and len(ranks) == 32


@pytest.mark.parametrize("extra", [0, 1, 5000])
def test_only_the_best_candidates_count_and_dropping_any_is_reported(extra):
    scores = np.random.default_rng(0).permutation(np.linspace(0.3, 1, MAX_CANDIDATES + extra, dtype=np.float32))
    found = detect(*stacked(scores), nms=0, max_detections=10**6)
    np.testing.assert_array_equal(found.scores, np.sort(scores)[::-1][:MAX_CANDIDATES])
    assert found.truncated == (extra > 0)
