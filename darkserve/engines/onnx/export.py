"""A self-contained ONNX model: the network, and its heads decoded to boxes and scores."""

import json
from collections.abc import Sequence
from typing import Literal

import numpy as np
import onnx

from darkserve.engines.onnx.builder import Builder, Value
from darkserve.engines.onnx.network import add_network, softmax_of_runs
from darkserve.errors import OptionError
from darkserve.graph.graph import Graph
from darkserve.graph.heads import AnchorHead, Detector, DistanceHead, GridHead, WordTree
from darkserve.graph.ops import Shape

Layout = Literal["darkserve", "ultralytics", "darknet2onnx"]
Outputs = dict[str, tuple[Value, Sequence[int]]]


def export_onnx(graph: Graph, labels: Sequence[str] = (), layout: Layout = "darkserve") -> onnx.ModelProto:
    """The input, `images`, is (batch, C, H, W) float32 from 0 to 1. Resizing, thresholds and NMS are the caller's.

    A detector gives `boxes`, (batch, n, 4) as x1, y1, x2, y2 in fractions of the input, and `scores`, (batch, n,
    classes). A classifier gives `scores`, (batch, classes); any other network, `output`. With a WordTree every node
    is scored by its path probability. The other layouts give a detector's results as those exporters do.
    """
    if layout != "darkserve" and not graph.detector:
        raise OptionError(f"The layout {layout} is for detectors, and this network has no detection head")
    builder = Builder("input" if layout == "darknet2onnx" else "images", graph.input_shape, batch="batch")
    values, shape = add_network(builder, graph), graph.output_shapes[-1]
    builder.scope = "decode"
    properties = {"labels": json.dumps(list(labels))}
    if graph.detector:
        outputs = _detections(graph, graph.detector, values, layout)
        properties["letterbox"] = json.dumps(graph.detector.letterbox)
        properties["nms_distance_power"] = json.dumps(graph.detector.distance_power)
    elif shape[1:] == (1, 1):
        scores = values[-1].reshape(shape.size)
        outputs = {"scores": (_path_probabilities(graph.tree, scores, 1) if graph.tree else scores, [shape.size])}
    else:
        outputs = {"output": (values[-1], shape)}
    model = builder.finish(outputs)
    onnx.helper.set_model_props(model, properties)
    return model


def _detections(graph: Graph, detector: Detector, values: Sequence[Value], layout: Layout) -> Outputs:
    builder, parts, count = values[0].builder, [], 0
    for head, value, shape in zip(detector.heads, values, graph.output_shapes, strict=True):
        if isinstance(head, GridHead):
            centre, size, score = _grid_head(head, value)
            count += head.side**2 * head.boxes
        elif isinstance(head, DistanceHead):
            centre, size, score = _distance_head(head, value, shape)
            count += shape.height * shape.width
        else:
            centre, size, score = _anchor_head(head, value, shape, graph.tree)
            count += shape.size // head.entries
        parts.append((centre, size, score if detector.class_map is None else score.take(detector.class_map, axis=2)))
    centres, sizes, scores = map(builder.concat, zip(*parts, strict=True))
    if layout == "ultralytics":
        pixels = np.array(graph.input_shape[:0:-1], np.float32)
        rows = builder.concat([centres * pixels, sizes * pixels, scores], axis=2)
        return {"output0": (rows.then("Transpose", perm=(0, 2, 1)), [4 + detector.classes, count])}
    half = sizes * 0.5
    boxes = builder.concat([centres - half, centres + half], axis=2)
    if layout == "darknet2onnx":
        return {"boxes": (boxes.reshape(count, 1, 4), [count, 1, 4]), "confs": (scores, [count, detector.classes])}
    return {"boxes": (boxes, [count, 4]), "scores": (scores, [count, detector.classes])}


def _cells(height: int, width: int, boxes: int) -> np.ndarray:
    """The column and row of each box."""
    return np.indices((height, width), np.float32)[::-1].reshape(2, -1).T.repeat(boxes, axis=0)


def _anchor_head(head: AnchorHead, x: Value, shape: Shape, tree: WordTree | None) -> tuple[Value, Value, Value]:
    count, first_class, step = shape.size // head.entries, head.objectness_entry + 1, 2 if head.gaussian else 1
    rows = x.then("Transpose", perm=(0, 2, 3, 1)).reshape(count, head.entries)

    def entries(start: int, stop: int, step: int = 1) -> Value:
        return rows.slice(start, stop, axis=2, step=step)

    def squashed(value: Value) -> Value:
        return value if head.activated else value.then("Sigmoid")

    offset = entries(0, 2 * step, step)
    if not head.linear_xy:
        offset = squashed(offset) * head.scale_xy - (head.scale_xy - 1) / 2
    centre = (offset + _cells(shape.height, shape.width, len(head.anchors))) / np.array(shape[:0:-1], np.float32)
    growth = entries(2 * step, 4 * step, step)
    anchors = np.tile(head.anchors, (shape.height * shape.width, 1))
    size = (4 * growth * growth if head.activated else growth.then("Exp")) * anchors
    if head.centre_shift:
        centre += size * head.centre_shift

    logits = entries(first_class, head.entries)
    if head.scoring == "tree" and tree:
        scores = _path_probabilities(tree, softmax_of_runs(logits, tree.group_starts, head.classes, [count]), 2)
    elif head.scoring == "softmax" and head.background:
        scores = entries(first_class - 1, head.entries).then("Softmax", axis=-1).slice(1, head.classes + 1, axis=2)
    else:
        scores = logits.then("Softmax", axis=-1) if head.scoring == "softmax" else squashed(logits)
    if not head.background:
        objectness = squashed(entries(first_class - 1, first_class))
        if head.least_objectness:
            objectness = objectness.then("Less", head.least_objectness).then("Where", 0, objectness)
        scores *= objectness
    if head.gaussian:
        scores *= 1 - entries(1, 8, 2).then("Sigmoid").then("ReduceMean", axes=[2])
    return centre, size, scores


def _distance_head(head: DistanceHead, x: Value, shape: Shape) -> tuple[Value, Value, Value]:
    cells = shape.height * shape.width
    rows = x.then("Transpose", perm=(0, 2, 3, 1)).reshape(cells, head.entries)
    distances = rows.slice(0, 4 * head.bins, axis=2)
    if head.bins > 1:
        shares = distances.reshape(cells, 4, head.bins).then("Softmax", axis=-1)
        distances = (shares * np.arange(head.bins, dtype=np.float32)).then("ReduceSum", [3], keepdims=0)
    before = distances.slice(0, 2, axis=2)
    after = distances.slice(2, 4, axis=2)
    grid = np.array([shape.width, shape.height], np.float32)
    centre = ((after - before) * 0.5 + (_cells(shape.height, shape.width, 1) + 0.5)) / grid
    return centre, (before + after) / grid, rows.slice(4 * head.bins, head.entries, axis=2).then("Sigmoid")


def _grid_head(head: GridHead, x: Value) -> tuple[Value, Value, Value]:
    cells, flat = head.side**2, x.reshape(-1)
    confidences, coords = cells * head.classes, cells * (head.classes + head.boxes)
    classes = flat.slice(0, confidences).reshape(cells, 1, head.classes)
    confidence = flat.slice(confidences, coords).reshape(cells, head.boxes, 1)
    scores = confidence * (classes.then("Softmax", axis=-1) if head.softmax else classes)
    boxes = flat.slice(coords, coords + cells * head.boxes * 4).reshape(-1, 4)
    centre = (boxes.slice(0, 2, axis=2) + _cells(head.side, head.side, head.boxes)) / head.side
    size = boxes.slice(2, 4, axis=2)
    return centre, size * size if head.squared else size, scores.reshape(-1, head.classes)


def _path_probabilities(tree: WordTree, among_siblings: Value, axis: int) -> Value:
    """Each round doubles the length of path that a node's product covers. A last entry, 1, stands above the roots."""
    count = len(tree.parents)
    products = among_siblings.then("Pad", [0] * (2 * axis + 1) + [1], 1)
    above = np.append(np.where(tree.parents < 0, count, tree.parents), count)
    while (above < count).any():
        products *= products.take(above, axis)
        above = above[above]
    return products.slice(0, count, axis)
