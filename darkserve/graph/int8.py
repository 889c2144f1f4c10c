"""From a calibrated graph to one that computes in int8. Running that graph in NumPy is the simulation."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from darkserve.graph.dtype import DType
from darkserve.graph.graph import Graph, GraphBuilder
from darkserve.graph.ops import INT8_MAX, Add, Concat, Conv, Dequantize, Pool, Quantize, Scales, Slice, Upsample

LONGEST_FILTER = (1 << 31) // (128 * 128) - 1  # whose sum of products cannot overflow 32 bits
THIN_CHANNELS, THIN_PIXELS = 32, 96 * 96


def candidates(graph: Graph) -> list[int]:
    """The convolutions that int8 can speed up: dense ones, but for the first and those on either side of a thin map.

    The choice goes into files, so it depends on the graph alone, and not on what a card fuses.
    """
    thin = [value for value in range(len(graph.nodes)) if _is_thin(graph, value)]
    beside = {index for value in thin for index in (value, *graph.readers[value])}
    return [index for index in range(len(graph.nodes)) if can_be_int8(graph, index) and index not in beside]


def _is_thin(graph: Graph, value: int) -> bool:
    """A large map of few channels between two convolutions. Their time goes on activations, and not on products."""
    node, readers = graph.nodes[value], graph.readers[value]
    if not isinstance(node.op, Conv) or value in graph.outputs or len(readers) > 1:
        return False
    reader = graph.nodes[readers[0]]
    large = reader.shape.height * reader.shape.width >= THIN_PIXELS
    return large and node.shape.channels <= THIN_CHANNELS and isinstance(reader.op, Conv) and reader.op.size == (3, 3)


def can_be_int8(graph: Graph, index: int) -> bool:
    node = graph.nodes[index]
    op = node.op
    return isinstance(op, Conv) and op.groups == 1 and op.weights[0].size <= LONGEST_FILTER and node.inputs != (0,)


def _keeps_scale(graph: Graph, index: int) -> bool:
    """Whether the node only moves or picks values, in whole vectors, so that it can work in int8."""
    node = graph.nodes[index]
    match node.op:
        case Concat():
            return not any(graph.nodes[value].shape.channels % DType.INT8.vector for value in node.inputs[:-1])
        case Slice(start=start):
            return start % DType.INT8.vector == 0
        case Pool(kind="max", size=size, padding=padding):
            return max(padding) < min(size)  # no window is empty
    return isinstance(node.op, Upsample)


def sharing(graph: Graph) -> list[int]:
    """For each value, the first of those that routes and pools join it to. With one scale, they need no conversion."""
    group = list(range(len(graph.nodes)))
    for index, node in enumerate(graph.nodes):
        if _keeps_scale(graph, index):
            joined = {group[value] for value in (index, *node.inputs)}
            group = [min(joined) if member in joined else member for member in group]
    return group


def _is_shortcut(graph: Graph, index: int) -> bool:
    return isinstance(graph.nodes[index].op, Add) and len(graph.nodes[index].inputs) > 1


def _stored_scales(graph: Graph, calibration: Mapping[int, Scales]) -> dict[int, float]:
    """The values that are kept in int8 alone, since all their readers take one scale. A shortcut takes any."""
    stored: dict[int, float] = {}
    for value in reversed(range(1, len(graph.nodes))):
        if value in graph.outputs:
            continue
        wanted = {
            calibration[reader].input if reader in calibration else stored.get(reader, 0) * _keeps_scale(graph, reader)
            for reader in graph.readers[value]
            if not _is_shortcut(graph, reader)
        }
        if len(wanted) == 1 and (scale := wanted.pop()):
            stored[value] = scale
    return stored


def as_int8(graph: Graph) -> Graph:
    calibration, stored = graph.calibration, _stored_scales(graph, graph.calibration)
    builder = GraphBuilder()
    forms: dict[tuple[int, float], int] = {}  # an old value, in int8 at a scale or (0) as floats: the new value

    def form(value: int, scale: float = 0) -> int:
        if (value, scale) not in forms:
            op, source = (
                (Quantize(scale), form(value)) if scale else (Dequantize(stored[value]), form(value, stored[value]))
            )
            forms[value, scale] = builder.add(op, source, layer=graph.nodes[value].layer, line=graph.nodes[value].line)
        return forms[value, scale]

    for index, node in enumerate(graph.nodes):
        op, reads, gives = node.op, 0.0, 0.0
        if scales := calibration.get(index):
            assert isinstance(op, Conv)
            weights = quantize_filters(op.weights, scales) * scales.filters[:, None, None, None]
            op, reads = replace(op, weights=weights, int8=replace(scales)), scales.input
        elif _keeps_scale(graph, index):
            reads = gives = stored.get(index, 0)
        inputs = [form(value, reads) for value in node.inputs]
        forms[index, gives] = builder.add(op, *inputs, layer=node.layer, line=node.line)
        if index in stored and not gives:
            form(index, stored[index])
            del forms[index, 0]
    outputs = map(form, graph.outputs)
    return builder.finish(*outputs, detector=graph.detector, tree=graph.tree, preprocessing=graph.preprocessing)


def quantize_filters(weights: np.ndarray, scales: Scales) -> np.ndarray:
    return np.rint(weights / scales.filters[:, None, None, None]).clip(-INT8_MAX - 1, INT8_MAX)


def int8_share(graph: Graph) -> float:
    """Of a calibrated graph's FLOPs."""
    nodes = (graph.nodes[index] for index in graph.calibration)
    return sum(node.op.flops(node.shape) for node in nodes) / max(graph.flops, 1)


def calibrated_by_peaks(graph: Graph, x: np.ndarray, chosen: list[int] | None = None) -> Graph:
    """With ranges that just hold what the input `x` gives: good enough for timing and for testing kernels."""
    peaks: list[float] = []

    def note(value: np.ndarray) -> np.ndarray:
        peaks.append(float(np.abs(value).max()))
        return value

    graph.run(x, note)
    group, calibration = np.array(sharing(graph)), {}
    for index in candidates(graph) if chosen is None else chosen:
        op, (source,) = graph.nodes[index].op, graph.nodes[index].inputs
        assert isinstance(op, Conv)
        peak, filters = np.array(peaks)[group == group[source]].max(), np.abs(op.weights).max(axis=(1, 2, 3))
        per_filter = np.where(filters > 0, filters / INT8_MAX, 1).astype(np.float32)
        calibration[index] = Scales(float(np.float32(peak / INT8_MAX)) or 1, per_filter)
    return replace(graph, calibration=calibration)
