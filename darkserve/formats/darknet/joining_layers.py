"""The sections that read other layers than the one before them."""

import numpy as np

from darkserve.formats.darknet.lowering import Lowering
from darkserve.formats.network import dimensions
from darkserve.graph.ops import Add, Concat, Multiply, Shape, Slice


def route(net: Lowering) -> int:
    section, layers = net.section, net.references("layers")
    groups = section.integer("groups", 1)
    group = section.integer("group_id", 0, 0, groups - 1)
    net.description = ", ".join(map(str, layers)) + (f" part {group + 1}/{groups}" if groups > 1 else "")
    parts = [net.output_of(layer, flat=True) for layer in layers]
    complaint = next((net.shapeless[part] for part in parts if part in net.shapeless), None)
    if len({net.shape(part)[1:] for part in parts}) > 1:
        sizes = ", ".join(f"{dimensions(net.shape(net.values[layer]))} (layer {layer})" for layer in layers[:8])
        complaint = complaint or net.misfit(f"the maps to join differ in size: {sizes}")
        parts = [net.flatten(part) for part in parts]
    if groups > 1:
        parts = [_one_group(net, part, group, groups) for part in parts]
    joined = net.add(Concat(), *parts) if len(parts) > 1 else parts[0]
    if complaint:  # Darknet makes a flat vector of it, which only some layers can use
        net.shapeless[joined] = complaint
    return joined


def _one_group(net: Lowering, value: int, group: int, groups: int) -> int:
    width, rest = divmod(net.shape(value).channels, groups)
    if rest:
        raise net.section.error(f"groups={groups} does not divide {net.shape(value).channels} channels", "groups")
    return net.add(Slice(group * width, (group + 1) * width), value)


def shortcut(net: Lowering) -> int:
    section, x, layers = net.section, net.previous(), net.references("from")
    shape, sources = net.shape(x), [net.output_of(layer) for layer in layers]
    inputs = [x, *(_resampled(net, source, net.shape(source), shape) for source in sources)]
    weights = _take_mix(net, len(inputs), shape.channels)
    alpha, beta = section.real("alpha", 1), section.real("beta", 1)
    if (alpha, beta) != (1, 1):
        if weights is not None or len(sources) > 1:
            raise section.error("alpha and beta go with one source and no weights_type")
        # alpha applies only to the cells that the source reaches.
        inputs.append(_reached(net, x, net.shape(sources[0])))
        weights = np.array([[1], [beta], [alpha - 1]], np.float32).repeat(shape.channels, axis=1)
    net.description = ", ".join(map(str, layers))
    return net.add_activated(net.activation("linear"), Add(weights), *inputs)


def _overlap(net: Lowering, source: Shape, target: Shape) -> tuple[tuple[slice, ...], tuple[slice, ...]]:
    """The cells of a source and the cells of the target that they add to, by pjreddie's rule."""
    skip, spread = max(1, source.width // target.width), max(1, target.width // source.width)
    if (skip, spread) != (max(1, source.height // target.height), max(1, target.height // source.height)):
        raise net.misfit(f"a map of {dimensions(source)} cannot be added to one of {dimensions(target)}")
    channels, height, width = map(min, source, target)
    taken, given = ((slice(channels), slice(0, height * n, n), slice(0, width * n, n)) for n in (skip, spread))
    return taken, given


def _placed(net: Lowering, value: int, taken: tuple[slice, ...], given: tuple[slice, ...], target: Shape) -> int:
    shape = target._replace(channels=given[0].stop)

    def place(index: np.ndarray) -> np.ndarray:
        result = np.full(shape, -1, np.int32)
        result[given] = index[taken]
        return result

    return net.rearrange(value, shape, place)


def _resampled(net: Lowering, value: int, source: Shape, target: Shape) -> int:
    return value if source[1:] == target[1:] else _placed(net, value, *_overlap(net, source, target), target)


def _reached(net: Lowering, x: int, source: Shape) -> int:
    target = net.shape(x)
    if source[1:] == target[1:]:
        return x if source.channels >= target.channels else net.add(Slice(0, source.channels), x)
    _, given = _overlap(net, source, target)
    return _placed(net, x, given, given, target)


def _take_mix(net: Lowering, inputs: int, channels: int) -> np.ndarray | None:
    kind = net.section.choice("weights_type", "none", ("none", "per_feature", "per_layer", "per_channel"))
    norm = net.section.choice("weights_normalization", "none", ("none", "relu", "avg_relu", "softmax"))
    if kind == "none":
        return None
    mix = net.take("mix", inputs, channels if kind == "per_channel" else 1)
    if net.arrays is None:
        return np.broadcast_to(mix, (inputs, channels))
    if norm != "none":
        mix = np.exp(mix - mix.max(axis=0)) if norm == "softmax" else np.maximum(mix, 0.001)
        mix = mix / (1e-4 + mix.sum(axis=0))
    return np.broadcast_to(mix, (inputs, channels)).copy()


def _source(net: Lowering) -> int:
    layer = net.references("from")[0]
    net.description = str(layer)
    return net.output_of(layer)


def _gated(net: Lowering, source: int, needed: Shape) -> int:
    gate = net.previous()
    if net.shape(gate) != needed:
        raise net.misfit(f"the layer before must give {dimensions(needed)}, not {dimensions(net.shape(gate))}")
    return net.add_activated(net.activation("linear"), Multiply(), source, gate)


def scale_channels(net: Lowering) -> int:
    source = _source(net)
    channels, height, width = net.shape(source)
    return _gated(net, source, Shape(1, height, width) if net.section.flag("scale_wh") else Shape(channels, 1, 1))


def sam(net: Lowering) -> int:
    source = _source(net)
    return _gated(net, source, net.shape(source))
