"""Small graphs with awkward shapes, which between them reach every operation, pass and kernel."""

from itertools import accumulate, groupby, pairwise

import numpy as np

from darkserve.graph import ops
from darkserve.graph.activations import ACTIVATIONS
from darkserve.graph.chains import Linker, can_link
from darkserve.graph.graph import GraphBuilder
from darkserve.graph.heads import Detector, DistanceHead
from darkserve.graph.ops import Shape


class Net(GraphBuilder):
    """Builds graphs with seeded weights that fp16 holds exactly."""

    def __init__(self, channels, height, width, seed=0):
        super().__init__()
        self.random = np.random.default_rng(seed)
        self.add(ops.Input(Shape(channels, height, width)))

    def normal(self, *shape, scale=1.0):
        return (self.random.standard_normal(shape) * scale).astype(np.float16).astype(np.float32)

    def conv(self, x, filters, size=1, stride=1, activation="leaky", groups=1, dilation=1, padding=None):
        size, stride = (np.broadcast_to(pair, 2).tolist() for pair in (size, stride))
        channels = self.nodes[x].shape.channels // groups
        weights = self.normal(filters, channels, *size, scale=(channels * size[0] * size[1]) ** -0.5)
        padding = padding or tuple(side // 2 * dilation for side in size)
        conv = ops.Conv(weights, self.normal(filters, scale=0.3), tuple(stride), padding, dilation, groups, activation)
        return self.add(conv, x)

    def pool(self, x, size=2, stride=2, padding=None, kind="max"):
        return self.add(
            ops.Pool(kind, (size, size), (stride, stride), (size - 1 if padding is None else padding,) * 2), x
        )

    def concat(self, *parts):
        return self.add(ops.Concat(), *parts)

    def shortcut(self, *terms, activation="linear"):
        return self.add(ops.Add(activation=activation), *terms)

    def block(self, x, wide, narrow, size=3, stride=1):
        """MobileNet's expand, depthwise and project."""
        inner = self.conv(self.conv(x, wide), wide, size, stride, groups=wide)
        return self.conv(inner, narrow, activation="linear")

    def swish(self, x, filters, size=1, stride=1, groups=1):
        return self.conv(x, filters, size, stride, "swish", groups)

    def split(self, x, *widths):
        """The last part is made first, as when it is the first to be read."""
        runs = list(pairwise(accumulate(widths, initial=0)))
        return [self.add(ops.Slice(*run), x) for run in runs[::-1]][::-1]

    def c2f(self, x, filters, bottlenecks=1, middle=None):
        half = filters // 2
        parts = self.split(self.swish(x, filters), half, half)
        for _ in range(bottlenecks):
            parts.append(self.shortcut(parts[-1], self.swish(self.swish(parts[-1], middle or half, 3), half, 3)))
        return self.swish(self.concat(*parts), filters)

    def attention(self, x, heads, key, value, areas=1):
        """With the positional convolution of its values."""
        inputs = self.split(
            self.conv(x, heads * (2 * key + value), activation="linear"), *[heads * key] * 2, heads * value
        )
        mixed = self.add(ops.Attention(heads, key**-0.5, areas), *inputs)
        return self.shortcut(mixed, self.conv(inputs[2], heads * value, 3, activation="linear", groups=heads * value))

    def distance_head(self, x, classes, bins):
        channels = self.nodes[x].shape.channels
        boxes = self.conv(self.swish(self.swish(x, 16, 3), 16, 3, groups=4), 4 * bins, activation="linear")
        logits = self.conv(self.swish(self.swish(x, channels, 3, groups=channels), 24), classes, activation="linear")
        return self.concat(boxes, logits)


def some_input(graph, batch, seed=1):
    return (
        np.random.default_rng(seed).standard_normal((batch, *graph.input_shape)).astype(np.float16).astype(np.float32)
    )


def csp():
    net = Net(3, 18, 22)
    x = net.conv(net.conv(0, 16, 3, activation="mish"), 32, 3, 2, activation="mish")
    bypass, y = net.conv(x, 16, activation="mish"), net.conv(x, 24, activation="mish")
    y = net.shortcut(net.conv(net.conv(y, 8), 24, 3), y)
    return net.finish(net.conv(net.concat(net.conv(y, 16), bypass), 21, activation="linear"))


def tiny():
    net = Net(3, 26, 30)
    x = net.conv(net.pool(net.conv(0, 16, 3)), 32, 3)
    a = net.conv(net.add(ops.Slice(16, 32), x), 16, 3)
    side = net.conv(net.concat(net.conv(a, 16, 3), a), 32)
    return net.finish(net.conv(net.pool(net.concat(x, side)), 8, 3))


def two_heads():
    net = Net(3, 16, 24)
    fine = net.conv(0, 16, 3, 2)
    x = net.conv(fine, 16, 3, 2)
    x = net.conv(net.concat(net.pool(x, 13, 1), net.pool(x, 5, 1), net.pool(x, 9, 1), x), 24)
    coarse = net.conv(net.conv(x, 32, 3), 18, activation="linear")
    y = net.concat(net.add(ops.Upsample(2), net.conv(x, 8)), fine)
    return net.finish(coarse, net.conv(net.conv(y, 16, 3), 18, activation="logistic"))


def pruned():
    net = Net(1, 11, 9)
    x = net.conv(0, 13, 3)
    a, b = net.conv(x, 5), net.conv(x, 37)
    y = net.conv(net.concat(a, b, x), 19, 3)
    z = net.concat(y, a, a, net.add(ops.Slice(3, 10), b), net.add(ops.Slice(8, 11), b))
    return net.finish(net.shortcut(net.pool(z, 3, 1), x, b, activation="relu"), y)


def mobile():
    net = Net(3, 22, 19)
    x = net.conv(0, 8, 3)
    x = net.block(net.shortcut(net.block(x, 24, 8), x), 76, 20, stride=2)
    x = net.block(net.shortcut(net.block(x, 136, 20), x), 40, 44, size=5)
    x = net.conv(x, 44, 5, groups=44, activation="swish")
    gate = net.conv(net.add(ops.Pool("mean", net.nodes[x].shape[1:]), x), 44, activation="logistic")
    x = net.add(ops.Multiply(), net.add(ops.Multiply("leaky"), x, gate), net.conv(x, 1, activation="logistic"))
    return net.finish(net.add(ops.Multiply(), x, x))


def grouped():
    net = Net(6, 9, 10)
    x = net.conv(net.conv(0, 72, 3, groups=2), 72, 3, (1, 2), groups=18)
    return net.finish(net.conv(net.conv(x, 144, 3, groups=72), 40, 3, dilation=2, groups=4))


def reused_values():
    net = Net(8, 7, 7)
    x = net.conv(0, 8, 3)
    twice = net.shortcut(x, x)
    nested = net.concat(net.concat(x, twice), 0, x)
    scaled = net.add(ops.Add(net.normal(1, 8), net.normal(8), "relu"), net.conv(nested, 8, activation="linear"))
    return net.finish(net.concat(twice, scaled, net.add(ops.Slice(8, 16), nested)), x, 0)


def resampling():
    net = Net(4, 7, 9)
    x = net.conv(0, 24, 3)
    fused = net.pool(net.shortcut(net.conv(x, 24, 3), x, activation="leaky"))
    floor = net.pool(net.conv(x, 9, 2), padding=0)
    plain = net.pool(net.add(ops.Upsample(3), x), 3, 2, kind="mean")
    return net.finish(fused, floor, plain, net.pool(x), net.pool(x, 2, 1), net.add(ops.Upsample(3), net.conv(x, 5)))


def classifier():
    net = Net(3, 12, 10)
    x = net.add(ops.ResponseNorm(5, 1e-2, 0.75, 1.0), net.conv(0, 11, 5, 2))
    x = net.add(ops.Local(net.normal(30, 6, 11, 3, 3, scale=0.1), net.normal(6, 6, 5), 1, 1, "leaky"), x)
    x = net.conv(x, 70, (6, 5), padding=(0, 0), activation="linear")
    return net.finish(net.add(ops.Softmax(np.array([0, 1, 4, 50], np.int32), 0.7), x))


def rearranging():
    net = Net(5, 6, 4)
    index = net.random.integers(-1, 120, (11, 3, 5)).astype(np.int32)
    x = net.add(ops.Gather(index, -1.0), 0)
    weighted = net.add(ops.Add(net.normal(2, 11)), x, net.add(ops.Constant(net.normal(14, 3, 5)), 0))
    norms = (net.add(ops.ChannelNorm(kind, 1e-4), weighted) for kind in ("relu", "exp", "softmax", "l2"))
    return net.finish(net.concat(*norms))


def activations():
    net = Net(8, 16, 16)
    return net.finish(
        net.concat(*(net.add(ops.Add(np.full((1, 8), 4, np.float32), None, name), 0) for name in ACTIVATIONS))
    )


def newer_yolo(bins=1):
    """C2f, SPPF, attention, an upsample of a map with two readers, and heads of distances."""
    net = Net(3, 24, 40)
    fine = net.c2f(net.swish(0, 32, 3, 2), 32, 2)
    pools = [net.swish(net.swish(net.pool(fine, 2, 1, 0, "mean"), 32, 3, 2), 16)]
    for _ in range(3):
        pools.append(net.pool(pools[-1], 5, 1))
    x = net.swish(net.concat(*pools), 32)
    coarse = net.shortcut(x, net.conv(net.attention(x, 2, 8, 16), 32, activation="linear"))
    fine = net.c2f(net.concat(net.add(ops.Upsample(2), coarse), fine), 32, middle=8)
    coarse = net.c2f(net.concat(net.swish(fine, 16, 3, 2), coarse), 48)
    heads = [net.distance_head(level, 11, bins) for level in (fine, coarse)]
    return net.finish(*heads, detector=Detector((DistanceHead(11, bins), DistanceHead(11, bins))))


def int8_pools():
    """Pools, upsampling and a copy, each between two convolutions that can be int8."""
    net = Net(8, 9, 11)
    x = net.conv(0, 32)
    moved = net.pool(x), net.pool(x, 3, 2), net.add(ops.Upsample(2), x), net.concat(x, x, net.conv(x, 5))
    return net.finish(*(net.conv(value, 7) for value in moved))


CASES = (
    csp,
    tiny,
    two_heads,
    pruned,
    mobile,
    grouped,
    reused_values,
    resampling,
    classifier,
    rearranging,
    activations,
    newer_yolo,
)
INT8_CASES = (csp, tiny, two_heads, pruned, mobile, reused_values, resampling, int8_pools, newer_yolo)


def random_graph(seed):
    """Convolutions, routes and shortcuts that reach back at random."""
    net = Net(3, 8, 6, seed)
    pick = net.random.choice
    for _ in range(16):
        last = len(net.nodes) - 1
        channels, *size = net.nodes[last].shape
        peers = [k for k, node in enumerate(net.nodes) if list(node.shape[1:]) == size]
        match pick(["conv", "conv", "sibling", "route", "shortcut", "slice", "resample", "block"]):
            case "conv":
                net.conv(last, int(pick([5, 8, 16, 19])), int(pick([1, 3])))
            case "sibling":
                net.conv(int(pick(peers)), int(pick([8, 13])))
            case "route":
                net.concat(last, *map(int, pick(peers, pick([1, 2]))))
            case "shortcut":
                net.shortcut(last, int(pick(peers)))
            case "slice":
                net.add(ops.Slice(int(pick([0, channels // 2])), channels), last)
            case "resample":
                net.pool(last) if size[0] > 4 else net.add(ops.Upsample(2), last)
            case "block":
                net.block(last, 24, 8)
    return net.finish(int(net.random.integers(len(net.nodes))), len(net.nodes) - 1)


def with_every_chain(plan):
    """Each chain is as long as it can be, whatever that costs."""

    def kind(number):
        step = plan.steps[number]
        return can_link(step) and (step.branch, step.inputs[0].shape[1:])

    runs = [list(numbers) for linked, numbers in groupby(range(len(plan.steps)), kind) if linked]
    return Linker(plan).linked([range(run[0], run[-1] + 1) for run in runs])
