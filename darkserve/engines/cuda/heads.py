"""A graph's heads, as the kernels of kernels/heads.cuh take them."""

from collections.abc import Iterator
from ctypes import Structure

from darkserve.engines.cuda import arguments
from darkserve.engines.cuda.arguments import Divisor
from darkserve.engines.cuda.launch import LaunchContext
from darkserve.graph.graph import Graph
from darkserve.graph.heads import DistanceHead, GridHead, Head
from darkserve.graph.plan import Plan, View

SCORINGS = ("logistic", "softmax", "tree", "raw")
TREE_TABLES = ("class_map", "parents", "groups", "child_groups", "group_starts")
ANCHOR_FLAGS = ("activated", "gaussian", "background", "linear_xy")
ANCHOR_NUMBERS = ("entries", "objectness_entry", "scale_xy", "centre_shift", "least_objectness")


def head_constants(graph: Graph) -> dict[str, int]:
    """Those of kernels/heads.cuh."""
    assert graph.detector
    heads = graph.detector.heads
    return {"HEADS": len(heads), "DISTANCES": any(isinstance(head, DistanceHead) for head in heads)}


def _head(head: Head, outputs: Iterator[View], context: LaunchContext, first_box: int) -> arguments.Head:
    """Takes the head's maps from `outputs`."""
    view = next(outputs)
    result = arguments.Head(context.map(view), first_box=first_box, classes=head.classes, lines=view.shape.height)
    result.side = Divisor.of(view.shape.width)
    if isinstance(head, DistanceHead):
        result.class_logits = context.map(next(outputs))
        result.slots = Divisor.of(1)
        result.bins = head.bins
        result.scoring = SCORINGS.index("logistic")
    elif isinstance(head, GridHead):
        result.slots = Divisor.of(head.boxes)
        result.side = Divisor.of(head.side)
        result.lines = head.side
        result.flat = result.activated = True
        result.squared = head.squared
        result.scale_xy = 1
        result.scoring = SCORINGS.index("softmax" if head.softmax else "raw")
    else:
        result.anchors = context.table(head)
        result.slots = Divisor.of(len(head.anchors))
        result.scoring = SCORINGS.index("raw" if head.activated and head.scoring == "logistic" else head.scoring)
        for name in ANCHOR_FLAGS + ANCHOR_NUMBERS:
            setattr(result, name, getattr(head, name))
    return result


def detector_argument(graph: Graph, plan: Plan, context: LaunchContext) -> Structure:
    assert graph.detector
    outputs = iter(plan.outputs)
    heads = []
    boxes = 0
    for head in graph.detector.heads:
        heads.append(_head(head, outputs, context, boxes))
        boxes += heads[-1].slots.value * heads[-1].side.value * heads[-1].lines
    power = graph.detector.distance_power
    return arguments.detector_type(len(heads))(
        *(context.tables[name].address if name in context.tables else 0 for name in TREE_TABLES),
        *(boxes, graph.detector.classes, graph.input_shape.width, graph.input_shape.height),
        graph.preprocessing.placement == "darknet",
        -1 if power is None else power,
        tuple(heads),
    )
