"""A graph's heads, as the argument that the kernels of kernels/detect.cu take."""

from ctypes import Structure

from darkserve.engines.cuda import arguments
from darkserve.engines.cuda.arguments import Divisor
from darkserve.engines.cuda.launch import LaunchContext
from darkserve.graph.graph import Graph
from darkserve.graph.heads import AnchorHead, GridHead, Head
from darkserve.graph.plan import Plan, View

SCORINGS = ("logistic", "softmax", "tree", "raw")
TREE_TABLES = ("class_map", "parents", "groups", "child_groups", "group_starts")


def _head(head: Head, view: View, context: LaunchContext, first_box: int) -> arguments.Head:
    common = arguments.Head(context.map(view), first_box=first_box, classes=head.classes)
    if isinstance(head, GridHead):
        common.slots, common.side, common.lines = Divisor.of(head.boxes), Divisor.of(head.side), head.side
        common.flat, common.activated, common.squared, common.scale_xy = True, True, head.squared, 1
        common.scoring = SCORINGS.index("softmax" if head.softmax else "raw")
        return common
    assert isinstance(head, AnchorHead)
    common.anchors, common.lines = context.table(head), view.shape.height
    common.slots, common.side = Divisor.of(len(head.anchors)), Divisor.of(view.shape.width)
    common.scoring = SCORINGS.index("raw" if head.activated and head.scoring == "logistic" else head.scoring)
    for name in ("entries", "objectness_entry", "activated", "gaussian", "background"):
        setattr(common, name, int(getattr(head, name)))
    common.scale_xy, common.centre_shift, common.least_objectness = (
        head.scale_xy,
        head.centre_shift,
        head.least_objectness,
    )
    return common


def detector_argument(graph: Graph, plan: Plan, context: LaunchContext) -> Structure:
    assert graph.detector
    heads, boxes = [], 0
    for head, view in zip(graph.detector.heads, plan.outputs, strict=True):
        heads.append(_head(head, view, context, boxes))
        boxes += heads[-1].slots.value * heads[-1].side.value * heads[-1].lines
    power = graph.detector.distance_power
    return arguments.detector_type(len(heads))(
        *(context.tables[name].address if name in context.tables else 0 for name in TREE_TABLES),
        *(boxes, graph.detector.classes, graph.input_shape.width, graph.input_shape.height),
        -1 if power is None else power,
        tuple(heads),
    )
