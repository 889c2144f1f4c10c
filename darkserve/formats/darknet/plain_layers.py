"""The sections that pool, rearrange or normalise the layer before them."""

from typing import Literal

import numpy as np

from darkserve.formats.darknet.lowering import Deferred, Lowering
from darkserve.formats.darknet.weighted_layers import blur, describe_window, read_strides
from darkserve.formats.network import MAX_WINDOW, dimensions
from darkserve.graph.ops import Add, ChannelNorm, Concat, Constant, Pool, ResponseNorm, Shape, Slice, Softmax, Upsample


def _pool(net: Lowering, kind: Literal["max", "mean"], antialiased: bool = False) -> int:
    section, x, stride = net.section, net.previous(), read_strides(net.section)
    size = section.integer("size", section.integer("stride", 1), most=MAX_WINDOW)
    padding = section.integer("padding", size - 1, 0)
    net.description = describe_window(size, stride)
    pool = Pool(kind, (size, size), (1, 1) if antialiased else stride, (padding, padding))
    y = net.add(pool, x)
    for side, windows, step in zip(net.shape(x)[1:], net.shape(y)[1:], pool.stride, strict=True):
        if padding // 2 >= size or (windows - 1) * step - padding // 2 >= side:
            raise section.error(f"padding={padding} puts whole windows outside the map", "padding")
    return blur(net, y, stride) if antialiased else y


def _depth_maxpool(net: Lowering) -> int:
    """The channels that compete are laid side by side, for an ordinary pool."""
    x = net.previous()
    channels, height, width = net.shape(x)
    kept = net.section.integer("out_channels", 1, most=channels)
    rivals = -(-channels // kept)

    def side_by_side(index: np.ndarray) -> np.ndarray:
        chosen = np.arange(rivals * kept).reshape(rivals, kept)
        return index[np.where(chosen < channels, chosen, chosen % kept)].transpose(1, 2, 3, 0)

    net.description = f"depth {kept}"
    wide = net.rearrange(x, Shape(kept, height, width * rivals), side_by_side)
    return net.add(Pool("max", (1, rivals), (1, rivals)), wide)


def maxpool(net: Lowering) -> int:
    antialiased = net.section.flag("antialiasing")
    if not net.section.flag("maxpool_depth"):
        return _pool(net, "max", antialiased)
    return blur(net, _depth_maxpool(net), read_strides(net.section)) if antialiased else _depth_maxpool(net)


def local_avgpool(net: Lowering) -> int:
    return _pool(net, "mean")


def avgpool(net: Lowering) -> int:
    x = net.previous()
    return net.add(Pool("mean", net.shape(x)[1:]), x)


def _require_blocks(net: Lowering, shape: Shape, stride: int) -> None:
    if shape.height % stride or shape.width % stride:
        raise net.misfit(f"the stride {stride} does not divide a map of {dimensions(shape)}")


def upsample(net: Lowering) -> int:
    x, stride = net.previous(), net.section.integer("stride", 2, -MAX_WINDOW, MAX_WINDOW)
    scale = net.section.real("scale", 1)
    net.description = f"x{stride}" if stride > 0 else f"/{-stride}"
    if stride == 0:
        raise net.section.error("stride must not be 0", "stride")
    if stride < 0:  # the sum of each block
        _require_blocks(net, net.shape(x), -stride)
        return net.affine(net.add(Pool("mean", (-stride, -stride), (-stride, -stride)), x), scale * stride**2)
    x = x if scale == 1 else net.affine(x, scale)
    return x if stride == 1 else net.add(Upsample(stride), x)


def reorg(net: Lowering) -> int:
    """[reorg3d] is space-to-depth, and [reorg] reversed is its inverse. The other two cases scramble the map."""
    section, x = net.section, net.previous()
    shape = channels, height, width = net.shape(x)
    s, reverse, old = section.integer("stride", 1, most=MAX_WINDOW), section.flag("reverse"), section.name == "reorg"
    if extra := section.integer("extra", 0, 0):
        longer = Shape(shape.size + extra, 1, 1)
        return net.rearrange(x, longer, lambda index: np.pad(index.ravel(), (0, extra), constant_values=-1))
    net.description = f"x{s}" if reverse else f"/{s}"
    if not reverse:
        _require_blocks(net, shape, s)
    view: tuple[int, ...]
    if section.flag("flatten"):
        divisor, view, order = s * s if reverse else 1, (-1, channels) if reverse else (channels, -1), [1, 0]
    elif reverse and old:
        divisor, view, order = s**2, (s, s, -1, height, width), [2, 3, 0, 4, 1]
    elif reverse:
        divisor, view, order = s**4, (s, s, -1, height * s, width * s), [2, 3, 0, 4, 1]
    elif old:
        divisor, view, order = s**2, (-1, height, s, width, s), [2, 4, 0, 1, 3]
    else:
        divisor, view, order = 1, (-1, height // s, s, width // s, s), [2, 4, 0, 1, 3]
    if channels % divisor:
        raise section.error(f"stride={s} needs a multiple of {divisor} channels, not {channels}", "stride")
    out = Shape(channels // s**2, height * s, width * s) if reverse else Shape(channels * s**2, height // s, width // s)
    return net.rearrange(x, out, lambda index: index.reshape(view).transpose(order))


def crop(net: Lowering) -> int:
    x = net.previous()
    shape = net.shape(x)
    height, width = net.section.integer("crop_height", 1), net.section.integer("crop_width", 1)
    top, left = (shape.height - height) // 2, (shape.width - width) // 2
    if min(top, left) < 0:
        raise net.misfit(f"{width}x{height} cannot be cut from a map of {dimensions(shape)}")
    if (height, width) != shape[1:]:
        out = Shape(shape.channels, height, width)
        x = net.rearrange(x, out, lambda index: index[:, top : top + height, left : left + width])
    return x if net.section.flag("noadjust") else net.affine(x, 2, -1)


def history(net: Lowering) -> int:
    """Every image is the first of its sequence, so the earlier frames are zeros."""
    x, frames = net.previous(), net.section.integer("history_size", 4)
    shape = net.shape(x)
    longer = shape._replace(channels=shape.channels * frames)
    return net.rearrange(x, longer, lambda i: np.pad(i.ravel(), (0, longer.size - shape.size), constant_values=-1))


def implicit(net: Lowering) -> int:
    values = net.take("constant", net.section.integer("filters", 128), net.section.integer("atoms", 1), 1)
    return net.add(Constant(values), 0)


def identity(net: Lowering) -> int | Deferred:
    return net.values[net.section.layer - 1]


def activation(net: Lowering) -> int:
    return net.add_activated(net.activation("linear"), Add(), net.previous())


def logistic(net: Lowering) -> int:
    return net.add(Add(activation="logistic"), net.previous())


def iseg(net: Lowering) -> int:
    x = net.previous()
    channels = net.shape(x).channels
    classes = net.section.integer("classes", 20, most=channels)
    scores = net.add(Add(activation="logistic"), net.add(Slice(0, classes), x))
    return scores if classes == channels else net.add(Concat(), scores, net.add(Slice(classes, channels), x))


def l2norm(net: Lowering) -> int:
    return net.add(ChannelNorm("l2"), net.previous())


def normalization(net: Lowering) -> int:
    section, size = net.section, net.section.integer("size", 5, most=MAX_WINDOW)
    norm = ResponseNorm(size, section.real("alpha", 1e-4), section.real("beta", 0.75), section.real("kappa", 1))
    return net.add(norm, net.previous())


def softmax(net: Lowering) -> int:
    section, tree = net.section, net.tree()
    groups, temperature = section.integer("groups", 1), section.real("temperature", 1)
    if section.flag("spatial") and not tree:
        return net.flatten(net.add(ChannelNorm("softmax"), net.previous()))
    if temperature < 1e-30:
        raise section.error("temperature must be above 0", "temperature")
    x = net.previous(flat=True)
    size = net.shape(x).size
    if tree and size not in (len(tree.parents), groups * len(tree.parents)):
        raise section.error(f"the tree has {len(tree.parents)} nodes, but {size} values come in", "tree")
    if not tree and size % groups:
        raise section.error(f"groups={groups} does not divide the {size} values that come in", "groups")
    starts = np.arange(0, size, len(tree.parents) if tree else size // groups, dtype=np.int32)
    y = net.add(Softmax((starts[:, None] + tree.group_starts).ravel() if tree else starts, temperature), x)
    if tree and size == len(tree.parents):
        net.trees[y], net.description = tree, "tree"
    return y
