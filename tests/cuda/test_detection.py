"""Resize, box decoding and NMS on the GPU against their NumPy definitions."""

from dataclasses import replace
from unittest import mock

import numpy as np
import pytest

from darkserve.engines.box_table import box_table
from darkserve.engines.cuda import open_engine
from darkserve.engines.engine import MAX_CANDIDATES, Frame, Placement, Selection
from darkserve.engines.postprocess import postprocess
from darkserve.engines.resize import resize
from darkserve.graph import ops
from darkserve.graph.heads import AnchorHead, Detector, DistanceHead, GridHead, WordTree
from darkserve.graph.preprocessing import Preprocessing
from tests.graph.cases import Net

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("no_fallback")]

ANCHORS = np.array([[0.2, 0.3], [0.4, 0.25], [0.1, 0.1]], np.float32)
TREE = WordTree(np.array([-1, -1, 0, 0, 0, 1, 1, 2, 2, *[4] * 40], np.int32), tuple(map(str, range(49))))
HEADS = {
    "yolo": Detector((AnchorHead(5, ANCHORS, 1.1), AnchorHead(5, ANCHORS[:2])), distance_power=0.6),
    "new coordinates": Detector((AnchorHead(40, ANCHORS, 2.0, activated=True),)),
    "gaussian": Detector((AnchorHead(3, ANCHORS, gaussian=True, centre_shift=0.5),)),
    "region": Detector((AnchorHead(37, ANCHORS, scoring="softmax", least_objectness=0.5, extra_coords=2),)),
    "background": Detector((AnchorHead(4, ANCHORS, scoring="softmax", background=True),)),
    "tree": Detector((AnchorHead(49, ANCHORS, scoring="tree"),)),
    "tree with a map": Detector(
        (AnchorHead(49, ANCHORS, scoring="tree"),), class_map=np.array([8, 1, 30, 3], np.int32)
    ),
    "linear centres": Detector((AnchorHead(5, ANCHORS[:1], linear_xy=True),)),
    "distances": Detector((DistanceHead(80), DistanceHead(80))),
    "plain distances": Detector((DistanceHead(3, bins=1),)),
    "grid": Detector((GridHead(4, 5, 2, squared=True),)),
    "grid with softmax": Detector((GridHead(4, 5, 2, softmax=True),)),
}


def fixed_outputs(detector, side=9, levels=None):
    """A graph whose heads get the same values, exact in fp16, whatever the image; and those values."""
    net, values = Net(3, 32, 48), []
    for k, head in enumerate(detector.heads):
        if isinstance(head, GridHead):
            x = np.abs(net.normal(head.side**2 * (head.classes + 5 * head.boxes), 1, 1, scale=0.6))
        elif isinstance(head, DistanceHead):
            x = net.normal(head.entries, side - k, side + 2 * k + 1, scale=1.5)
            x[: 4 * head.bins] = np.abs(x[: 4 * head.bins])
            x[4 * head.bins :, ::2] = -np.abs(x[4 * head.bins :, ::2]).round() - 3  # rows where no class passes
        else:
            x = net.normal(len(head.anchors) * head.entries, side - k, side + 2 * k + 1, scale=1.5)
            x = np.abs(x / 4) if head.activated else x
        values.append(x if levels is None else np.round(x * levels) / levels)
    outputs = [net.add(ops.Constant(x), 0) for x in values]
    return net.finish(*outputs, detector=detector, tree=TREE if detector.heads[0].classes == 49 else None), values


def check(graph, values, precision, selections):
    frames = [Frame(np.zeros((20, 20, 3), np.uint8), Placement(31, 32, 8, 0))] * len(selections)
    found = open_engine(graph, precision, 0).detect(frames, selections)
    for got, frame, selection in zip(found, frames, selections, strict=True):
        want = postprocess(graph, values, frame.placement, selection, precision)
        assert (len(got.scores), got.truncated, got.precision) == (len(want.scores), want.truncated, precision)
        np.testing.assert_allclose(got.scores, want.scores, rtol=1e-5)
        rows, expected = (np.column_stack([boxes.class_ids, boxes.boxes]) for boxes in (got, want))
        for k in np.flatnonzero(~np.isclose(rows, expected, rtol=1e-4, atol=1e-5).all(axis=1)):
            tied = np.isclose(want.scores, want.scores[k], rtol=1e-6, atol=0)  # the last bit may order them
            assert np.isclose(rows[k], expected[tied], rtol=1e-4, atol=1e-5).all(axis=1).any()
    return found


@pytest.mark.parametrize("name", HEADS)
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_each_image_has_its_own_options(name, precision):
    detector = HEADS[name]
    selections = [
        Selection(threshold=0.1),
        Selection(threshold=0.02, nms=0),
        Selection(threshold=0.1, nms=0.2, agnostic=True, allowed=np.arange(detector.classes) % 2 == 1),
        Selection(threshold=0.05, max_detections=3, hier_thresh=0.1),
        Selection(threshold=0.05, hier_thresh=0.01, allowed=np.arange(detector.classes) != 1),
        Selection(threshold=0.1, best_class=True),
        Selection(threshold=0.05, hier_thresh=0.01, best_class=True, allowed=np.arange(detector.classes) != 1),
        Selection(threshold=1e6),
    ]
    found = check(*fixed_outputs(detector), precision, selections)
    assert [len(boxes.scores) > 0 for boxes in found] == [True] * 7 + [False]


def test_boxes_are_mapped_back_from_where_the_image_lies():
    graph, values = fixed_outputs(HEADS["distances"])
    check(replace(graph, preprocessing=Preprocessing(placement="centre")), values, "fp16", [Selection()])


@pytest.mark.parametrize("classes", [20, 80])
def test_too_many_candidates_keep_the_best(classes):
    graph, values = fixed_outputs(Detector((AnchorHead(classes, ANCHORS),)), side=19)
    assert 3 * 19 * 20 * classes > MAX_CANDIDATES
    found = check(graph, values, "fp16", [Selection(threshold=0, max_detections=100), Selection(threshold=0.7)])
    assert found[0].truncated


@pytest.mark.parametrize("name", HEADS)
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_the_table_of_every_box(name, precision):
    graph, values = fixed_outputs(HEADS[name])
    engine, want = open_engine(graph, precision, 0), box_table(graph, values, 0.05)
    frame = Frame(np.zeros((20, 20, 3), np.uint8), Placement(48, 32))
    for got in *engine.box_tables(np.zeros((2, 3, 32, 48), np.float32), 0.05), *engine.box_tables([frame], 0.05):
        np.testing.assert_allclose(got, want, rtol=1e-4, atol=1e-6)


def test_equal_scores_rank_by_position():
    graph, values = fixed_outputs(Detector((AnchorHead(80, ANCHORS),)), side=19, levels=1e-3)
    frame, selection = Frame(np.zeros((8, 8, 3), np.uint8), Placement(48, 32)), Selection(0, nms=0, max_detections=300)
    (got,) = open_engine(graph, "fp32", 0).detect([frame], [selection])
    want = postprocess(graph, values, frame.placement, selection)
    np.testing.assert_array_equal(got.class_ids, want.class_ids)
    np.testing.assert_allclose(got.boxes, want.boxes, rtol=1e-5)


def unrounded_levels(frame, shape, rules):
    with mock.patch.object(np, "rint"):
        return 255 * resize(frame, shape, rules).ravel()


@pytest.mark.parametrize("channels", [1, 3, 4, 11])
@pytest.mark.parametrize(("rule", "padding"), [("align_corners", 0.5), ("half_pixel", 114 / 255), ("opencv", 0)])
def test_resize(channels, rule, padding):
    rules = Preprocessing(rule, padding=padding)
    net, random = Net(channels, 26, 34), np.random.default_rng(0)
    graph = net.finish(net.add(ops.Gather(np.arange(channels * 26 * 34, dtype=np.int32).reshape(-1, 1, 1)), 0))
    graph = replace(graph, preprocessing=rules)
    placements = [Placement(34, 26), Placement(34, 15, 0, 5), Placement(41, 25, -3, 0, True), Placement(1, 26, 16, 0)]
    sizes = [(240, 320), (26, 34), (1, 7), (1100, 900)]
    frames = [
        Frame(random.integers(0, 256, (height, width + 3, channels), np.uint8)[:, 3:], placement)
        for height, width in sizes
        for placement in placements
    ]
    for got, frame in zip(open_engine(graph, "fp32", 0).classify(frames), frames, strict=True):
        want = resize(frame, graph.input_shape, rules).ravel()
        if rule == "half_pixel":  # a value that lies halfway between two levels may round either way
            unrounded = unrounded_levels(frame, graph.input_shape, rules)
            want = np.where(np.abs(unrounded % 1 - 0.5) < 1e-3, got.values, want)
            np.testing.assert_allclose(255 * got.values, unrounded, atol=0.501)
        np.testing.assert_allclose(got.values, want, atol=1e-6)


@pytest.mark.parametrize("form", ["plain", "planar", "cropped", "reversed"])
def test_pixels_on_the_device_are_read_where_they_lie(form):
    import cupy

    from darkserve.engines.cuda.dlpack import device_pixels

    net = Net(3, 16, 24)
    graph = net.finish(net.add(ops.Gather(np.arange(1152, dtype=np.int32).reshape(-1, 1, 1), 0.0), 0))
    pixels = np.random.default_rng(0).integers(0, 256, (3, 40, 50) if form == "planar" else (40, 50, 3), np.uint8)
    view = {"planar": lambda x: x.transpose(1, 2, 0), "cropped": lambda x: x[3:31:2, 7:]}.get(form, lambda x: x)
    there = device_pixels(view(cupy.asarray(pixels)), reverse_channels=form == "reversed")
    here = pixels[..., ::-1] if form == "reversed" else view(pixels)
    np.testing.assert_array_equal(there.decode(), here)
    frames = [Frame(each, Placement(24, 16)) for each in (here, there._replace(decode=None), there._replace(device=1))]
    for scores in open_engine(graph, "fp32", 0).classify(frames):
        np.testing.assert_allclose(scores.values, resize(frames[0], graph.input_shape).ravel(), atol=1e-6)
