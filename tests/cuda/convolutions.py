"""Single convolutions with awkward shapes, and their launches for a card that need not be there."""

from collections import defaultdict

from darkserve.engines.cuda.arch import DeviceProperties, arch_spec
from darkserve.engines.cuda.convolutions import variants
from darkserve.engines.cuda.convolutions.problem import Neighbours
from darkserve.engines.cuda.launch import LaunchContext, Span, SplitScratch
from darkserve.engines.cuda.schedule import problems
from darkserve.graph import ops
from darkserve.graph.plan import BRANCHES
from tests.graph.cases import Net


def fenced(channels, height, width, build):
    """`build`'s layer reads a slice of a wider map, and writes between two values that it must leave alone."""
    net = Net(channels + 8, height, width)
    x = net.add(ops.Slice(8, channels + 8), 0)
    shape = net.nodes[build(net, x)].shape
    before, after = (net.add(ops.Constant(net.normal(8, *shape[1:])), 0) for _ in range(2))
    return net.finish(net.concat(before, build(net, x), after))


def with_residual(net, x, make, activation="linear"):
    other = net.add(ops.Constant(net.normal(*net.nodes[make()].shape)), 0)
    return net.shortcut(make(), other, activation=activation)


def siblings():
    net = Net(200, 13, 11)
    return net.finish(net.conv(0, 44, activation="swish"), net.conv(0, 255, activation="swish"))


def first_layer(channels, size, stride, pooled=False):
    net = Net(channels, 37, 29)
    x = net.conv(0, 40, size, stride, "mish")
    return net.finish(net.pool(x) if pooled else x)


def first_pair(middle, first_stride, stride):
    net = Net(3, 97 * first_stride * stride + 1, 99 * first_stride * stride)
    return net.finish(net.conv(net.conv(0, middle, 3, first_stride, "mish"), 57, 3, stride))


def residual_pair(net, x, middle):
    return net.shortcut(net.conv(net.conv(x, middle), net.nodes[x].shape.channels, 3), x)


def small_residual():
    """The first of its two convolutions sums the small map. That map is an output too, so it cannot upsample itself."""
    net = Net(72, 14, 22)
    small = net.pool(0)
    return net.finish(net.conv(net.concat(net.add(ops.Upsample(2), small), 0), 136, activation="swish"), small)


CONVOLUTIONS = {
    "thin": lambda: fenced(61, 21, 19, lambda net, x: with_residual(net, x, lambda: net.conv(x, 50, 3))),
    "thin, strided": lambda: fenced(32, 37, 22, lambda net, x: net.conv(x, 64, 3, 2, padding=(0, 1))),
    "thin, pooled": lambda: fenced(16, 19, 21, lambda net, x: net.pool(net.conv(x, 27, 3))),
    "pair, first layers": lambda: first_pair(32, 1, 2),
    "pair, first layers strided": lambda: first_pair(16, 2, 1),
    "pair, residual": lambda: fenced(64, 97, 99, lambda net, x: residual_pair(net, x, 32)),
    "pair, pruned": lambda: fenced(21, 97, 99, lambda net, x: residual_pair(net, x, 27)),
    "3x3": lambda: fenced(123, 17, 19, lambda net, x: net.conv(x, 264, 3)),
    "1x1": lambda: fenced(440, 23, 9, lambda net, x: net.conv(x, 141)),
    "strided and dilated": lambda: fenced(64, 21, 30, lambda net, x: net.conv(x, 136, (3, 2), (2, 3), dilation=2)),
    "covering the map": lambda: fenced(56, 5, 4, lambda net, x: net.conv(x, 130, (5, 4), padding=(0, 0))),
    "32 channels, residual": lambda: fenced(
        29, 25, 14, lambda net, x: with_residual(net, x, lambda: net.conv(x, 136, 3, activation="mish"), "leaky")
    ),
    "16 channels, pooled": lambda: fenced(13, 27, 21, lambda net, x: net.pool(net.conv(x, 72, 3, activation="relu"))),
    "upsampled": lambda: fenced(128, 9, 7, lambda net, x: net.add(ops.Upsample(2), net.conv(x, 40))),
    "siblings": siblings,
    "pair, small residual": small_residual,
    "80 filters": lambda: fenced(80, 19, 23, lambda net, x: net.conv(x, 80, 3, activation="swish")),
    "grouped": lambda: fenced(60, 9, 11, lambda net, x: net.conv(x, 100, 3, groups=5)),
    "first layer": lambda: first_layer(3, 3, 1),
    "first layer, grey, pooled": lambda: first_layer(1, 7, 2, pooled=True),
    "depthwise": lambda: fenced(21, 11, 13, lambda net, x: net.conv(x, 21, 3, groups=21)),
    "depthwise, residual": lambda: fenced(
        21, 11, 13, lambda net, x: with_residual(net, x, lambda: net.conv(x, 21, 3, groups=21), "relu")
    ),
    "depthwise, strided": lambda: fenced(40, 11, 13, lambda net, x: net.conv(x, 40, 5, 2, groups=40, dilation=1)),
    "block": lambda: fenced(20, 11, 13, lambda net, x: with_residual(net, x, lambda: net.block(x, 132, 20))),
    "block, strided": lambda: fenced(48, 13, 19, lambda net, x: net.block(x, 272, 44, stride=2)),
    "block, 5x5": lambda: fenced(64, 9, 10, lambda net, x: net.block(x, 96, 64, size=5)),
}


def chain_of(channels, build, height=23, width=37):
    net = Net(channels, height, width)
    return net.finish(*build(net))


def after_upsample(net):
    small = net.pool(0)
    return small, net.c2f(net.concat(net.add(ops.Upsample(2), small), 0), 32)


def with_results_on_the_way(net):
    first = net.conv(0, 13, 3, activation="mish")
    second = net.shortcut(net.conv(first, 13, 5), first, activation="relu")
    return first, net.conv(net.concat(second, 0, first), 21, 3, activation="linear")


def depthwise_chain(net):
    x = net.swish(net.swish(0, 40, 3, groups=40), 80)
    return (net.conv(net.shortcut(net.swish(x, 80, 3, groups=80), x), 11, activation="linear"),)


CHAINS = {
    "C2f": lambda: chain_of(32, lambda net: [net.c2f(0, 32, 2)]),
    "odd planes": lambda: chain_of(24, lambda net: [net.c2f(0, 48, middle=8)]),
    "small residual": lambda: chain_of(16, after_upsample, 22, 38),
    "results on the way": lambda: chain_of(8, with_results_on_the_way),
    "depthwise": lambda: chain_of(40, depthwise_chain),
    "one link": lambda: chain_of(64, lambda net: [net.conv(0, 16, 3)]),
}


def attention(heads, key, value, height, width, areas=1):
    """Its logits spread over tens, so that the greatest so far changes often and by much."""
    net = Net(heads * (2 * key + value), height, width)
    inputs = net.split(0, heads * key, heads * key, heads * value)
    return net.finish(net.add(ops.Attention(heads, 3 * key**-0.5, areas), *inputs))


ATTENTIONS = {
    "YOLO11": lambda: attention(2, 32, 64, 20, 20),
    "YOLO12": lambda: attention(3, 32, 32, 12, 15, areas=4),
    "YOLOv10m": lambda: attention(4, 36, 72, 7, 11),
    "odd sizes": lambda: attention(3, 5, 7, 9, 13, areas=3),
    "one token": lambda: attention(1, 16, 16, 1, 1),
}


def imagined_context(capability, dtype, batch, multiprocessors=132):
    arch, nowhere = arch_spec(capability), defaultdict(lambda: Span(0, 0))
    device = DeviceProperties("imagined", arch, multiprocessors, arch.shared_bytes + 1024, 6 << 20, 12)
    return LaunchContext(device, dtype, batch, 0, 0, (SplitScratch(0, 0),) * BRANCHES, nowhere, nowhere)


def every_launch(plan, context):
    """Each variant of each of the plan's convolutions."""
    for problem, step in problems(plan, context).items():
        for variant in variants(problem):
            yield variant, variant.launch(problem, step, context, Neighbours())
