"""Every operation in ONNX against its NumPy definition, and exported models in plain ONNX Runtime."""

import json

import numpy as np
import onnx
import onnxruntime
import pytest

import darkserve
from darkserve.engines.boxes import decode_head
from darkserve.engines.cpu import CpuEngine
from darkserve.engines.nms import corners
from darkserve.engines.onnx import builder, winograd
from darkserve.engines.onnx.export import export_onnx
from darkserve.formats.darknet.seeded import seeded_network
from darkserve.graph import ops
from darkserve.graph.activations import ACTIVATIONS
from darkserve.graph.graph import GraphBuilder
from darkserve.graph.heads import AnchorHead, Detector, DistanceHead, GridHead, WordTree
from darkserve.graph.ops import Shape

SHAPE = Shape(6, 7, 9)
RNG = np.random.default_rng(0)


def noise(*shape):
    return RNG.standard_normal(shape, np.float32)


def graph_of(op, *sides, shape=SHAPE, **meaning):
    """`op` of the input, and of what each of `sides` makes of it."""
    graph = GraphBuilder()
    x = graph.add(ops.Input(shape))
    return graph.finish(graph.add(op, x, *(graph.add(side, x) for side in sides)), **meaning)


def run_exported(graph, x):
    model = export_onnx(graph)
    onnx.checker.check_model(model, full_check=True)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, {"images": x})


def check(graph, x):
    (expected,) = graph.run(x)
    np.testing.assert_allclose(CpuEngine(graph, "fp32").forward(x)[0], expected, rtol=1e-5, atol=2e-5)
    np.testing.assert_allclose(run_exported(graph, x)[0].reshape(expected.shape), expected, rtol=1e-5, atol=2e-5)


OPERATIONS = {
    "conv": [ops.Conv(noise(5, 6, 3, 3), noise(5), (2, 1), (1, 1), activation="leaky")],
    "conv, mish": [ops.Conv(noise(8, 6, 1, 1), noise(8), activation="mish")],
    "conv, dilated groups": [ops.Conv(noise(4, 3, 3, 3), noise(4), padding=(2, 2), dilation=2, groups=2)],
    "conv, wide border": [ops.Conv(noise(6, 1, 1, 2), noise(6), padding=(3, 0), groups=6)],
    "connected": [ops.Conv(noise(5, 6, 7, 9) / 10, noise(5))],
    "local": [ops.Local(noise(20, 2, 6, 3, 3), noise(2, 4, 5), 2, 1, "relu")],
    "local, no border": [ops.Local(noise(48, 2, 6, 2, 2), noise(2, 6, 8), 1, 0)],
    "max pool": [ops.Pool("max", (2, 2), (2, 2), (1, 1))],
    "max pool, centred": [ops.Pool("max", (13, 13), (1, 1), (12, 12))],
    "max pool, border as wide as the window": [ops.Pool("max", (2, 2), (3, 3), (3, 3))],
    "mean pool": [ops.Pool("mean", (3, 4), (2, 3), (2, 3))],
    "global mean": [ops.Pool("mean", (7, 9))],
    "global max": [ops.Pool("max", (7, 9))],
    "concat": [ops.Concat(), ops.Slice(1, 3)],
    "constant": [ops.Concat(), ops.Constant(noise(2, 7, 9))],
    "add": [ops.Add(noise(3, 6), noise(6), "relu"), ops.Slice(2, 5), ops.Constant(noise(8, 7, 9))],
    "multiply by channel": [ops.Multiply("leaky"), ops.Pool("mean", (7, 9))],
    "multiply by pixel": [ops.Multiply(), ops.Slice(0, 1)],
    "upsample": [ops.Upsample(3)],
    "gather": [ops.Gather(RNG.integers(-9, SHAPE.size, (4, 5, 9), np.int32).clip(-1), fill=-1)],
    "reshape": [ops.Gather(np.arange(SHAPE.size, dtype=np.int32).reshape(9, 6, 7))],
    **{f"{kind} norm": [ops.ChannelNorm(kind, 1e-4)] for kind in ("relu", "exp", "softmax", "l2")},
    **{f"response norm {size}": [ops.ResponseNorm(size, 0.01, 0.75, 1)] for size in (4, 5, 15)},
    "softmax, equal runs": [ops.Softmax(np.arange(0, SHAPE.size, 63), 2)],
    "softmax, unequal runs": [ops.Softmax(np.array([0, 1, 4, 9, 12, 300]))],
    "quantize": [ops.Quantize(2**-6)],  # which clips at 2
    "quantize by channel": [ops.Quantize(np.float32(2 ** -np.arange(2.0, 8)).reshape(6, 1, 1))],
    "dequantize": [ops.Dequantize(0.1)],
    "attention": [ops.Attention(2, 0.6), ops.Constant(noise(*SHAPE)), ops.Slice(1, 5)],
    "attention in areas": [ops.Attention(3, 0.7, areas=3), ops.Constant(noise(*SHAPE)), ops.Constant(noise(12, 7, 9))],
}


@pytest.mark.parametrize("name", OPERATIONS)
def test_operation(name):
    check(graph_of(*OPERATIONS[name]), noise(3, *SHAPE))


def test_no_operation_is_left_out():
    tested = {type(op) for case in OPERATIONS.values() for op in case}
    assert {op for op in ops.Op.__subclasses__() if op.__module__ == ops.__name__} - tested == {ops.Input}


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activation(activation):
    x = np.concatenate([np.linspace(-25, 25, 1001), [-1e4, -100, 0, 100, 1e4]], dtype=np.float32).reshape(1, 1, 2, -1)
    check(graph_of(ops.Add(activation=activation), shape=Shape(*x.shape[1:])), x)


@pytest.mark.parametrize(("size", "activation"), [((24, 24), "leaky"), ((19, 33), "mish"), ((2, 290), "linear")])
def test_winograd_tiles_on_maps_that_they_do_not_divide(size, activation):
    conv, shape = (
        ops.Conv(noise(136, 129, 3, 3) / 100, noise(136), padding=(1, 1), activation=activation),
        Shape(129, *size),
    )
    assert winograd.pays(conv, shape)
    check(graph_of(conv, shape=shape), noise(2, *shape))


def test_a_model_too_large_for_onnx_is_refused(monkeypatch):
    monkeypatch.setattr(builder, "_MOST_BYTES", 1000)
    with pytest.raises(darkserve.ModelError, match="2 GB"):
        export_onnx(graph_of(*OPERATIONS["conv"]))


ANCHORS = np.abs(noise(2, 2))
TREE = WordTree(np.array([-1, -1, 0, 0, 0, 2, 5, 5], np.int32), tuple("abcdefgh"))
HEADS = {
    "yolo": AnchorHead(8, ANCHORS, scale_xy=1.1),
    "new_coords": AnchorHead(8, ANCHORS, scale_xy=2, activated=True),
    "gaussian": AnchorHead(8, ANCHORS, gaussian=True, centre_shift=0.5),
    "region": AnchorHead(8, ANCHORS, scoring="softmax", least_objectness=0.6, extra_coords=2),
    "background": AnchorHead(8, ANCHORS, scoring="softmax", background=True),
    "tree": AnchorHead(8, ANCHORS, scoring="tree"),
    "linear centres": AnchorHead(8, ANCHORS, linear_xy=True),
    "distances": DistanceHead(8),
    "plain distances": DistanceHead(8, bins=1),
    "grid": GridHead(8, 3, 2),
    "squared grid": GridHead(8, 3, 2, squared=True, softmax=True),
}


def check_decoded(graph, x):
    boxes, scores = run_exported(graph, x)
    for k, outputs in enumerate(zip(*graph.run(x), strict=True)):
        heads = [decode_head(graph, *pair, -1, 0) for pair in zip(graph.detector.heads, outputs, strict=True)]
        np.testing.assert_allclose(boxes[k], corners(np.concatenate([h.boxes for h in heads])), rtol=1e-4, atol=1e-5)
        np.testing.assert_allclose(scores[k], np.concatenate([h.scores for h in heads]), atol=1e-5)


@pytest.mark.parametrize("name", HEADS)
def test_exported_heads_decode_as_darkserve_does(name):
    head, class_map = HEADS[name], np.array([7, 0, 3, 5], np.int32) if name == "tree" else None
    slots = 2 if isinstance(head, AnchorHead) else 1
    shape = Shape(9 * 18, 1, 1) if isinstance(head, GridHead) else Shape(slots * head.entries, 3, 4)
    graph = graph_of(ops.Add(), shape=shape, detector=Detector((head,), class_map=class_map), tree=TREE)
    check_decoded(graph, RNG.random((3, *shape), np.float32))


@pytest.mark.parametrize("batch", [1, 3])
def test_a_whole_network_exports_with_a_free_batch(batch):
    graph = seeded_network(darkserve.formats.locate.shipped_cfgs()["yolov4-tiny"], size=(96, 64)).graph
    check_decoded(graph, RNG.random((batch, 3, 64, 96), np.float32))


def test_an_exported_tree_classifier_gives_path_probabilities_and_its_labels():
    graph = graph_of(ops.Softmax(TREE.group_starts), shape=Shape(8, 1, 1), tree=TREE)
    (scores,) = run_exported(graph, np.zeros((1, 8, 1, 1), np.float32))
    np.testing.assert_allclose(1 / scores, [[2, 2, 6, 6, 6, 6, 12, 12]], rtol=1e-5)
    (labels,) = export_onnx(graph, ["café", '"']).metadata_props
    assert (labels.key, json.loads(labels.value)) == ("labels", ["café", '"'])
