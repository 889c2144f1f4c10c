"""A cfg and its weights, as a graph."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import accumulate
from pathlib import Path

import numpy as np

from darkserve.errors import ModelError, OptionError
from darkserve.formats.darknet.cfg import Cfg, read_cfg
from darkserve.formats.darknet.lowering import Lowering, MisfitError
from darkserve.formats.darknet.sections import SECTIONS, check_supported, warn_of_slips
from darkserve.formats.darknet.side_files import read_class_map
from darkserve.formats.darknet.weights import HEADER, read_weights
from darkserve.formats.network import MAX_CHANNELS, MAX_SIDE, Layer, Network, Size, Weights
from darkserve.formats.records import Arrays
from darkserve.graph.graph import Graph
from darkserve.graph.heads import AnchorHead, Detector, GridHead
from darkserve.graph.ops import Add, Shape, Upsample


def read_network(
    cfg: Path, weights: Path | None, *, size: Size | None = None, class_map: Path | None = None
) -> Network:
    """With no `weights`, the graph has the right shapes and weights of zero that take no memory."""
    parsed = read_cfg(cfg)
    network = build_network(parsed, None, size=size)
    if weights is not None:
        read = read_darknet_weights(weights, network, resized=size is not None)
        try:
            network = replace(build_network(parsed, read.arrays, size=size), version=read.version)
        except ModelError as error:
            raise ModelError(f"{weights}, for {error}") from None
    return network if class_map is None else with_class_map(network, class_map)


def read_darknet_weights(path: Path, layout: Network, resized: bool) -> Weights:
    """`layout` is the network with no arrays; `resized` says that it is not at the cfg's own size."""
    return read_weights(path, layout.records, partial(_explain_length, layout, resized))


def build_network(cfg: Cfg, arrays: Arrays | None, *, size: Size | None = None) -> Network:
    """The same from memory: `parse_cfg` gives the cfg, and `arrays` has one for each of `Network.records`."""
    for section in cfg.layers:
        check_supported(section)
    shape = _input_shape(cfg, size)
    try:
        return _lower(cfg, shape, arrays)
    except MisfitError as error:
        raise ModelError(f"{error}{_suggest_sizes(cfg, shape)}") from None


def with_class_map(network: Network, path: Path) -> Network:
    graph = network.graph
    if graph.detector is None or graph.tree is None:
        raise ModelError(f"{path}: a class map needs a detector with a WordTree, and this model is not one")
    detector = replace(graph.detector, class_map=read_class_map(path, len(graph.tree.parents)))
    return replace(network, graph=replace(graph, detector=detector))


def _input_shape(cfg: Cfg, size: Size | None) -> Shape:
    net = cfg.net
    if net.text("inputs") and not (net.text("width") or net.text("height") or size):
        return Shape(net.integer("inputs", 0, most=MAX_CHANNELS), 1, 1)
    for key in ("channels",) if size else ("width", "height", "channels"):
        if not net.text(key):
            raise net.missing(key)
    if size and not all(1 <= side <= MAX_SIDE for side in size):
        raise OptionError(f"size: each side must be from 1 to {MAX_SIDE}, not {size[0]}x{size[1]}")
    width, height = size or (net.integer("width", 0, most=MAX_SIDE), net.integer("height", 0, most=MAX_SIDE))
    return Shape(net.integer("channels", 0), height, width)


def _lower(cfg: Cfg, input_shape: Shape, arrays: Arrays | None) -> Network:
    net, layers = Lowering(cfg, input_shape, arrays), []
    for section in cfg.layers:
        net.section, net.description, first_node = section, "", len(net.builder.nodes)
        try:
            with np.errstate(all="raise", under="ignore"):
                value = net.values[section.layer] = SECTIONS[section.name](net)
        except FloatingPointError:
            raise section.error(
                "this layer's weights give NaN or infinity, as a negative variance does. They are damaged, "
                "or belong to another cfg."
            ) from None
        warn_of_slips(section)  # at once, since a slip here may be why a later layer is refused
        source = net.references("layers")[0] if section.name == "route" else section.layer - 1
        flops = sum(node.op.flops(node.shape) for node in net.builder.nodes[first_node:])
        shapes = net.shape(net.values[source]), net.shape(value)
        layers.append(Layer(section.layer, section.name, net.description, *shapes, flops))
    graph = _finish(net)
    net.values.clear()  # a deferred value refers back to `net`, and that cycle would keep the weights alive
    weights_bytes = len(HEADER) + sum(record.bytes for record in net.records)
    return Network(graph, tuple(layers), tuple(net.records), weights_bytes)


def _finish(net: Lowering) -> Graph:
    if not net.heads:
        # A network that does nothing still needs a value of its own to give out.
        output = net.output_of(net.section.layer, flat=True) or net.add(Add(), 0)
        return net.builder.finish(output, tree=net.trees.get(output))
    heads, outputs, _ = zip(*net.heads, strict=True)
    letterbox = net.cfg.net.flag("letter_box") and not isinstance(heads[0], GridHead)
    warn_of_slips(net.cfg.net)
    tree = next((net.trees[value] for head, value, _ in net.heads if getattr(head, "scoring", "") == "tree"), None)
    detector = Detector(heads, letterbox, net.distance_power)
    if net.cfg.class_map:
        if tree is None or max(net.cfg.class_map) >= len(tree.parents):
            raise ModelError(f"{net.cfg.source}: its class map does not fit its tree")
        detector = replace(detector, class_map=np.array(net.cfg.class_map, np.int32))
    graph = net.builder.finish(*outputs, detector=detector, tree=tree)
    if any(isinstance(node.op, Upsample) for node in graph.nodes):
        _require_whole_cells(net)
    return graph


def _require_whole_cells(net: Lowering) -> None:
    """A feature pyramid fits together at some sizes between its own, but its cells then drift off their pixels."""
    _, height, width = net.input_shape
    for head, value, section in net.heads:
        _, rows, columns = net.shape(value)
        if isinstance(head, AnchorHead) and (height % rows or width % columns):
            raise MisfitError(f"{section.place()}: a grid of {columns}x{rows} cells does not divide the input.")


def _suggest_sizes(cfg: Cfg, shape: Shape) -> str:
    def rounded(step: int) -> Iterator[Shape]:
        yield Shape(shape.channels, *(max(side // step, 1) * step for side in shape[1:]))
        yield Shape(shape.channels, *(-(-side // step) * step for side in shape[1:]))

    def works(candidate: Shape) -> bool:
        try:
            _lower(cfg, candidate, None)
        except ModelError:
            return False
        return True

    for step in (2, 4, 8, 16, 32, 64, 128):
        nearest = list(dict.fromkeys(rounded(step)))
        if shape not in nearest and all(map(works, nearest)):
            sizes = " and ".join(f"{width}x{height}" for _, height, width in nearest)
            return (
                f" The input size {shape.width}x{shape.height} does not suit this network. Make width and height "
                f"multiples of {step}; the nearest that work: {sizes}."
            )
    return ""


def _explain_length(network: Network, resized: bool, actual: int) -> str:
    """The likely reason why a weights file holds `actual` bytes after its header."""
    surplus = actual + len(HEADER) - network.weights_bytes
    if (detector := network.graph.detector) and (step := _bytes_per_class(network, detector)):
        has = detector.heads[0].classes
        if surplus % step == 0 and (fits := has + surplus // step) > 0:
            return f"The weights fit classes={fits}, and the cfg has classes={has}. Use the cfg they were trained with."
    totals = accumulate(record.bytes for record in network.records)
    ends = dict(zip((record.layer for record in network.records), totals, strict=True))
    for layer, end in ends.items():
        if end == actual:
            return (
                f"The weights stop after layer {layer}: they are a backbone alone, a starting point for training. "
                "Use the file that training wrote."
            )
    if resized and any(layer.section in ("connected", "local") for layer in network.layers):
        return "Connected and local layers tie the weights to one input size: leave the size as the cfg has it."
    if surplus < 0:
        return (
            "The file was cut short, or belongs to another cfg. Download it again, or use the cfg it was trained with."
        )
    return "The weights belong to another cfg. Use the one they were trained with."


def _bytes_per_class(network: Network, detector: Detector) -> int:
    graph, total = network.graph, 0
    for head, value in zip(detector.heads, graph.outputs, strict=True):
        node = graph.nodes[value]
        per_filter = (
            sum(record.bytes for record in network.records if record.layer == node.layer) // node.shape.channels
        )
        assert isinstance(head, AnchorHead | GridHead)
        total += per_filter * (head.side**2 if isinstance(head, GridHead) else len(head.anchors))
    return total
