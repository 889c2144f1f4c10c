"""Rewrites that leave a graph's results as they are, with fewer kernels and fewer bytes moved.

A pass fuses only through a value that has one reader, and decides by shapes alone, so that graphs which differ only
in their weights come out alike.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from darkserve.graph.dtype import VECTOR
from darkserve.graph.fused import (
    AlignedConcat,
    ConvPair,
    DepthwiseBlock,
    FusedConv,
    PoolPyramid,
    is_depthwise,
    is_pointwise,
    is_thin_3x3,
    round_up,
)
from darkserve.graph.graph import Graph, GraphBuilder, Node
from darkserve.graph.heads import DistanceHead
from darkserve.graph.ops import Add, Concat, Conv, Dequantize, Op, Pool, Quantize, Scales, Slice, Upsample
from darkserve.graph.plan import NARROW, input_channels

BLOCK_CHANNELS = 64  # in and out of a depthwise block; wider ones were measured to run faster unfused
PAIR_CHANNELS = 32  # between the two of a pair; with more, it was likewise slower
PAIR_PIXELS = 96 * 96  # a smaller map has too few patches to fill a card
UNGROUPED_CHANNELS = 64  # up to here, the dense kernels are so much better that zeros cost less than groups
PYRAMID_LEVELS = 3
PYRAMID_PIXELS = 1536  # two copies of one vector of the map must fit a block's shared memory


class Rewrite:
    """A graph being copied node by node. `new[value]` is the copy of an old value."""

    def __init__(self, graph: Graph) -> None:
        self.old = graph
        self.new: dict[int, int] = {}
        self.builder = GraphBuilder()

    def add(self, origin: Node, op: Op, *inputs: int) -> int:
        return self.builder.add(op, *inputs, layer=origin.layer, line=origin.line)

    def inputs(self, node: Node) -> list[int]:
        return [self.new[value] for value in node.inputs]

    def private_conv(self, value: int, or_depthwise: bool = False) -> FusedConv | None:
        """The convolution that makes `value`, if it has one reader and its epilogue can take more work."""
        op = self.old.nodes[value].op
        if not isinstance(op, FusedConv) or len(self.old.readers[value]) > 1 or op.resample:
            return None
        return op if or_depthwise or not is_depthwise(op.conv) else None

    def readers(self, value: int) -> dict[int, Node]:
        return {index: self.old.nodes[index] for index in self.old.readers[value] if index < len(self.old.nodes)}


# A rule sets `rewrite.new` for the node that it is shown, and any later ones that it stands in for, or does nothing.
Rule = Callable[[Rewrite, int, Node], None]


def apply(rule: Rule, graph: Graph) -> Graph:
    rewrite = Rewrite(graph)
    for index, node in enumerate(graph.nodes):
        if index not in rewrite.new:
            rule(rewrite, index, node)
        if index not in rewrite.new:
            rewrite.new[index] = rewrite.add(node, node.op, *rewrite.inputs(node))
    outputs = (rewrite.new[value] for value in graph.outputs)
    return rewrite.builder.finish(*outputs, detector=graph.detector, tree=graph.tree, preprocessing=graph.preprocessing)


def fold_affine(rewrite: Rewrite, index: int, node: Node) -> None:
    """A scale, bias or activation goes into the linear convolution before it."""
    if not isinstance(node.op, Add) or len(node.inputs) > 1 or len(rewrite.old.readers[node.inputs[0]]) > 1:
        return
    source = rewrite.old.nodes[node.inputs[0]]
    if not isinstance(source.op, Conv) or source.op.activation != "linear" or source.op.int8:
        return
    weights, bias = source.op.weights, source.op.bias
    if node.op.weights is not None:
        weights, bias = weights * node.op.weights[0][:, None, None, None], bias * node.op.weights[0]
    if node.op.bias is not None:
        bias = bias + node.op.bias
    conv = replace(source.op, weights=weights, bias=bias, activation=node.op.activation)
    rewrite.new[index] = rewrite.add(source, conv, *rewrite.inputs(source))


def ungroup(rewrite: Rewrite, index: int, node: Node) -> None:
    """A thin grouped convolution becomes a dense one, with zeros for the other groups' channels."""
    conv = node.op
    if not isinstance(conv, Conv) or conv.groups == 1 or is_depthwise(conv):
        return
    filters, channels = conv.weights.shape[:2]
    if max(filters, channels * conv.groups) > UNGROUPED_CHANNELS:
        return
    dense = np.zeros((filters, conv.groups, channels, *conv.size), np.float32)
    dense[np.arange(filters), np.arange(filters) // (filters // conv.groups)] = conv.weights
    conv = replace(conv, weights=dense.reshape(filters, -1, *conv.size), groups=1)
    rewrite.new[index] = rewrite.add(node, conv, *rewrite.inputs(node))


def give_epilogues(rewrite: Rewrite, index: int, node: Node) -> None:
    if isinstance(node.op, Conv):
        rewrite.new[index] = rewrite.add(node, FusedConv(node.op), *rewrite.inputs(node))


def fuse_residual(rewrite: Rewrite, index: int, node: Node) -> None:
    op = node.op
    if not isinstance(op, Add) or len(node.inputs) != 2 or op.weights is not None or op.bias is not None:
        return
    if any(rewrite.old.nodes[value].shape != node.shape for value in node.inputs):
        return
    for value, other in (node.inputs, node.inputs[::-1]):
        fused = rewrite.private_conv(value, or_depthwise=not isinstance(rewrite.old.nodes[other].op, Dequantize))
        if fused and fused.is_bare:
            source, fused = rewrite.old.nodes[value], replace(fused, residual_activation=op.activation)
            if isinstance(reading := rewrite.old.nodes[other].op, Dequantize):
                fused, other = replace(fused, residual_scale=reading.scale), rewrite.old.nodes[other].inputs[0]
            rewrite.new[index] = rewrite.add(source, fused, *rewrite.inputs(source), rewrite.new[other])
            return


def fuse_quantize(rewrite: Rewrite, index: int, node: Node) -> None:
    if isinstance(node.op, Quantize) and len(rewrite.old.readers[node.inputs[0]]) == 1:
        source = rewrite.old.nodes[node.inputs[0]]
        if isinstance(source.op, FusedConv):
            rewrite.new[index] = rewrite.add(source, replace(source.op, quantize=node.op), *rewrite.inputs(source))


def _is_halving(op: Op) -> bool:
    return isinstance(op, Pool) and (op.kind, op.size, op.stride, op.before) == ("max", (2, 2), (2, 2), (0, 0))


def pool_before_concat(rewrite: Rewrite, index: int, node: Node) -> None:
    """Pool the parts and not the whole, where that lets a convolution pool its own output."""
    if not _is_halving(node.op) or len(rewrite.old.readers[node.inputs[0]]) > 1:
        return
    source = rewrite.old.nodes[node.inputs[0]]
    if isinstance(source.op, Concat) and any(map(rewrite.private_conv, source.inputs)):
        parts = [rewrite.add(node, node.op, part) for part in rewrite.inputs(source)]
        rewrite.new[index] = rewrite.add(source, source.op, *parts)


def fuse_resample(rewrite: Rewrite, index: int, node: Node) -> None:
    op = node.op
    if not isinstance(op, Pool | Upsample) or not (fused := rewrite.private_conv(node.inputs[0])):
        return
    if _is_halving(op) or (isinstance(op, Upsample) and op.factor <= 4):
        source = rewrite.old.nodes[node.inputs[0]]
        rewrite.new[index] = rewrite.add(source, replace(fused, resample=op), *rewrite.inputs(source))


def _share_out(rewrite: Rewrite, merged: int, parts: dict[int, Node]) -> None:
    """Each of the old `parts` becomes its run of the channels of `merged`."""
    start = 0
    for index, part in parts.items():
        rewrite.new[index] = rewrite.add(part, Slice(start, start + part.shape.channels), merged)
        start += part.shape.channels


def _joined(first: FusedConv, second: FusedConv, gap: int) -> FusedConv:
    """The filters of both, with `gap` idle ones between them."""

    def join(head: np.ndarray, tail: np.ndarray, filler: float) -> np.ndarray:
        return np.concatenate([head, np.full((gap, *head.shape[1:]), filler, np.float32), tail])

    a, b = first.conv, second.conv
    scales = Scales(a.int8.input, join(a.int8.filters, b.int8.filters, 1)) if a.int8 and b.int8 else None
    conv = replace(a, weights=join(a.weights, b.weights, 0), bias=join(a.bias, b.bias, 0), int8=scales)
    if not (first.quantize and second.quantize):
        return FusedConv(conv)
    head = np.full((len(a.bias), 1, 1), first.quantize.scale, np.float32)
    tail = np.full((len(b.bias), 1, 1), second.quantize.scale, np.float32)
    return FusedConv(conv, quantize=Quantize(join(head, tail, 1)))


def merge_siblings(rewrite: Rewrite, index: int, node: Node) -> None:
    """Two 1x1 convolutions of one input become one, which reads it once."""
    if not isinstance(node.op, FusedConv) or not node.op.is_bare or not is_pointwise(node.op.conv):
        return
    first = node.op.conv
    for later, sibling in rewrite.readers(node.inputs[0]).items():
        if later <= index or later in rewrite.new or not isinstance(sibling.op, FusedConv):
            continue
        second = sibling.op.conv
        alike = second.activation == first.activation and sibling.dtype is node.dtype
        if sibling.op.is_bare and is_pointwise(second) and alike:
            start = round_up(node.shape.channels, node.dtype.vector)  # of the second half
            both = _joined(node.op, sibling.op, start - node.shape.channels)
            merged = rewrite.add(node, both, *rewrite.inputs(node))
            rewrite.new[index] = rewrite.add(node, Slice(0, node.shape.channels), merged)
            rewrite.new[later] = rewrite.add(sibling, Slice(start, start + sibling.shape.channels), merged)
            return


def convolve_before_upsampling(rewrite: Rewrite, index: int, node: Node) -> None:
    """A 1x1 convolution of a route sums an upsampled part on the small map, and adds that to the other parts' sum."""
    fused = node.op
    if not isinstance(fused, FusedConv) or not fused.is_bare or not is_pointwise(fused.conv) or fused.conv.int8:
        return
    old = rewrite.old
    route = old.nodes[node.inputs[0]]
    if not isinstance(route.op, Concat) or len(route.inputs) < 2 or len(old.readers[node.inputs[0]]) > 1:
        return
    widths = [old.nodes[part].shape.channels for part in route.inputs]
    for k, part in enumerate(route.inputs):
        upsampled = old.nodes[part]
        if isinstance(upsampled.op, Upsample) and len(old.readers[part]) == 1:
            weights = np.split(fused.conv.weights, np.cumsum(widths[:-1]), axis=1)
            small = Conv(weights.pop(k), np.zeros_like(fused.conv.bias))
            sums = rewrite.add(upsampled, FusedConv(small), *rewrite.inputs(upsampled))
            others = [rewrite.new[value] for value in route.inputs if value != part]
            rest = others[0] if len(others) == 1 else rewrite.add(route, route.op, *others)
            large = Conv(np.concatenate(weights, axis=1), fused.conv.bias)
            joined = replace(
                fused, conv=large, residual_activation=fused.conv.activation, residual_upsample=upsampled.op.factor
            )
            rewrite.new[index] = rewrite.add(node, joined, rest, sums)
            return


def _pyramid_size(op: Op) -> int:
    """The window of a centred max-pool that keeps the map's size; 0 for any other operation."""
    if not isinstance(op, Pool) or op.kind != "max" or op.stride != (1, 1):
        return 0
    size = op.size[0]
    return size if size % 2 and op.size == (size, size) and op.padding == (size - 1, size - 1) else 0


def _fits_pyramid(node: Node) -> bool:
    channels, height, width = node.shape
    return _pyramid_size(node.op) > 0 and channels % node.dtype.vector == 0 and height * width <= PYRAMID_PIXELS


def unchain_pools(rewrite: Rewrite, index: int, node: Node) -> None:
    """A pool of a pool is a wider pool of the first one's input. So SPPF becomes SPP, which is one kernel."""
    if not _fits_pyramid(node):
        return
    source = rewrite.builder.nodes[rewrite.new[node.inputs[0]]]
    if _pyramid_size(source.op):
        size = _pyramid_size(source.op) + _pyramid_size(node.op) - 1
        rewrite.new[index] = rewrite.add(node, Pool("max", (size, size), padding=(size - 1, size - 1)), *source.inputs)


def merge_pyramid(rewrite: Rewrite, index: int, node: Node) -> None:
    if not _fits_pyramid(node):
        return
    siblings = rewrite.readers(node.inputs[0]).items()
    pools = [(later, pool) for later, pool in siblings if _pyramid_size(pool.op) and later not in rewrite.new]
    levels = dict(sorted(pools[:PYRAMID_LEVELS], key=lambda item: _pyramid_size(item[1].op)))
    pyramid = PoolPyramid(tuple(_pyramid_size(pool.op) for pool in levels.values()))
    _share_out(rewrite, rewrite.add(node, pyramid, *rewrite.inputs(node)), levels)


def align_concat(rewrite: Rewrite, index: int, node: Node) -> None:
    """A convolution reads a route of pruned layers with gaps between them, so that the route can still be a view."""
    if not isinstance(node.op, FusedConv) or node.op.conv.groups > 1:
        return
    source = rewrite.old.nodes[node.inputs[0]]
    widths = [rewrite.old.nodes[part].shape.channels for part in source.inputs]
    if not isinstance(source.op, Concat) or not any(width % VECTOR for width in widths[:-1]):
        return
    parts = np.split(node.op.conv.weights, np.cumsum(widths[:-1]), axis=1)
    aligned = AlignedConcat()
    fused = replace(node.op, conv=replace(node.op.conv, weights=aligned.run(*parts)))
    route = rewrite.add(source, aligned, *rewrite.inputs(source))
    rewrite.new[index] = rewrite.add(node, fused, route, *rewrite.inputs(node)[1:])


def fuse_depthwise_block(rewrite: Rewrite, index: int, node: Node) -> None:
    """The wide maps inside a MobileNet block never reach memory."""
    project = node.op
    if not isinstance(project, FusedConv) or project.resample or not is_pointwise(project.conv):
        return
    middle = rewrite.old.nodes[node.inputs[0]]
    if not isinstance(middle.op, FusedConv) or len(rewrite.old.readers[node.inputs[0]]) > 1:
        return
    depthwise, first = middle.op.conv, rewrite.old.nodes[middle.inputs[0]]
    expand = rewrite.private_conv(middle.inputs[0])
    if not (expand and expand.is_bare and is_pointwise(expand.conv) and is_depthwise(depthwise)):
        return
    simple = depthwise.size in ((3, 3), (5, 5)) and depthwise.stride in ((1, 1), (2, 2)) and depthwise.dilation == 1
    thin = max(expand.conv.weights.shape[1], node.shape.channels) <= BLOCK_CHANNELS
    in_fp16 = not expand.conv.int8 and not project.conv.int8
    if simple and thin and in_fp16 and middle.op.is_bare and first.inputs[0] != 0:  # the image may be stored narrow
        block = DepthwiseBlock(expand.conv, depthwise, project)
        rewrite.new[index] = rewrite.add(first, block, *rewrite.inputs(first), *rewrite.inputs(node)[1:])


def fuse_conv_pair(rewrite: Rewrite, index: int, node: Node) -> None:
    """On the early, large maps, what a 3x3 reads is computed patch by patch and never reaches memory."""
    last = node.op
    if not isinstance(last, FusedConv) or last.resample or last.conv.groups > 1 or last.conv.dilation > 1:
        return
    source, fused = rewrite.old.nodes[node.inputs[0]], rewrite.private_conv(node.inputs[0])
    if not fused or not fused.is_bare or node.shape.height * node.shape.width < PAIR_PIXELS:
        return
    if fused.conv.int8 or last.conv.int8:
        return
    first, channels = fused.conv, round_up(source.shape.channels)
    if source.inputs[0] == 0:
        plain = (first.size, first.dilation, first.groups) == ((3, 3), 1, 1) and first.stride in ((1, 1), (2, 2))
        short = plain and input_channels(rewrite.old) == NARROW
    else:
        short = is_pointwise(first) and first.weights.shape[1] <= 64 and last.conv.stride == (1, 1)
    if (
        short
        and channels <= PAIR_CHANNELS
        and is_thin_3x3(last.conv.size, last.conv.stride, channels, node.shape.channels)
    ):
        inputs = *rewrite.inputs(source), *rewrite.inputs(node)[1:]
        rewrite.new[index] = rewrite.add(source, ConvPair(first, last), *inputs)


RULES: tuple[Rule, ...] = (
    fold_affine,
    ungroup,
    give_epilogues,
    fuse_residual,
    fuse_quantize,
    pool_before_concat,
    fuse_resample,
    merge_siblings,
    merge_siblings,  # a third joins the first two: queries, keys and values
    convolve_before_upsampling,
    unchain_pools,
    merge_pyramid,
    align_concat,
)


def split_heads(graph: Graph) -> Graph:
    """A head of distances gets two outputs, its box map and its class map. Then neither waits for the other."""
    if not graph.detector:
        return graph
    builder = GraphBuilder(graph.nodes)
    outputs: list[int] = []
    for head, value in zip(graph.detector.heads, graph.outputs, strict=True):
        node = graph.nodes[value]
        widths = [graph.nodes[part].shape.channels for part in node.inputs]
        if not isinstance(head, DistanceHead):
            outputs.append(value)
        elif isinstance(node.op, Concat) and widths == [4 * head.bins, head.classes]:
            outputs += node.inputs
        else:
            parts = Slice(0, 4 * head.bins), Slice(4 * head.bins, head.entries)
            outputs += [builder.add(part, value, layer=node.layer, line=node.line) for part in parts]
    return builder.finish(*outputs, detector=graph.detector, tree=graph.tree, preprocessing=graph.preprocessing)


def optimise(graph: Graph) -> Graph:
    """Its outputs, laid end to end, are the graph's."""
    graph = split_heads(graph)
    for rule in RULES:
        graph = apply(rule, graph)
    return graph


def optimise_for_tensor_cores(optimised: Graph) -> Graph:
    """The further fusions that only fp16 kernels offer. The convolutions stay the very same objects."""
    return apply(fuse_conv_pair, apply(fuse_depthwise_block, optimised))
