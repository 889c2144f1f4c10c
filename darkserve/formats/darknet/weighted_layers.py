"""The sections that multiply by trained kernels, and batch normalisation."""

import numpy as np

from darkserve.formats.darknet.cfg import Section
from darkserve.formats.darknet.lowering import Lowering
from darkserve.formats.network import MAX_WINDOW
from darkserve.graph.ops import Add, Conv, Local, Pair, Shape

Statistics = tuple[np.ndarray, np.ndarray, np.ndarray]  # scale, mean, variance


def read_strides(section: Section) -> Pair:
    both = section.integer("stride", 1, most=MAX_WINDOW)
    vertical, horizontal = (section.integer(key, 0, -MAX_WINDOW, MAX_WINDOW) for key in ("stride_y", "stride_x"))
    return vertical if vertical > 0 else both, horizontal if horizontal > 0 else both


def describe_window(size: int, stride: Pair) -> str:
    return f"{size}x{size}/{stride[0]}" if stride[0] == stride[1] else f"{size}x{size}/{stride[1]}x{stride[0]}"


def blur(net: Lowering, value: int, stride: Pair) -> int:
    """Antialiasing: the layer has run at stride 1, and this fixed filter does its striding."""
    box = net.section.integer("antialiasing", 0, least=-1) == 2
    taps = np.array([1, 1] if box else [1, 2, 1], np.float32)
    channels = net.shape(value).channels
    kernel = np.tile(np.outer(taps, taps) / taps.sum() ** 2, (channels, 1, 1, 1))
    net.description += " antialiased"
    return net.add(Conv(kernel, np.zeros(channels, np.float32), stride, (0, 0) if box else (1, 1), 1, channels), value)


def _read_padding(section: Section, size: int) -> int:
    padding = section.integer("padding", 0, 0, MAX_WINDOW)
    return size // 2 if section.flag("pad") else padding


def _take_statistics(net: Lowering, count: int) -> Statistics | None:
    if not (net.section.flag("batch_normalize") | net.section.flag("cbn")):
        return None
    if net.section.flag("dontloadscales"):
        return np.ones(count, np.float32), np.zeros(count, np.float32), np.zeros(count, np.float32)
    return net.take("scale", count), net.take("mean", count), net.take("variance", count)


def _fold(
    net: Lowering, kernel: np.ndarray, bias: np.ndarray, statistics: Statistics | None
) -> tuple[np.ndarray, np.ndarray]:
    """Batch normalisation moved into the filters, in double precision as Darknet does it."""
    if statistics is None or net.arrays is None:
        return kernel, bias
    scale, mean, variance = statistics
    gain = scale / np.sqrt(variance.astype(np.float64) + 1e-5)
    folded = np.multiply(kernel, gain[:, None, None, None], out=np.empty(kernel.shape, np.float32))
    return folded, (bias - gain * mean).astype(np.float32)


def _own_kernel(net: Lowering, shape: tuple[int, int, int, int]) -> tuple[np.ndarray, np.ndarray]:
    bias, statistics = net.take("bias", shape[0]), _take_statistics(net, shape[0])
    return _fold(net, net.take("kernel", *shape, flipped=net.section.flag("flipped")), bias, statistics)


def _shared_kernel(net: Lowering, shape: tuple[int, int, int, int]) -> tuple[np.ndarray, np.ndarray]:
    owner = net.references("share_index")[0]
    if owner not in net.kernels or net.kernels[owner][0].shape != shape:
        raise net.section.error(
            f"layer {owner} is no convolution of this one's size, channels and filters, so it cannot share its weights",
            "share_index",
        )
    return net.kernels[owner]


def convolutional(net: Lowering) -> int:
    section, x = net.section, net.previous()
    channels, filters = net.shape(x).channels, section.integer("filters", 1)
    size, stride = section.integer("size", 1, most=MAX_WINDOW), read_strides(section)
    padding, activation = _read_padding(section, size), net.activation("logistic")
    xnor, groups, dilation = (
        section.flag("xnor"),
        section.integer("groups", 1, 0),
        section.integer("dilation", 1, 1, 256),
    )
    groups, dilation = 1 if xnor else max(groups, 1), 1 if size == 1 else dilation
    if channels % groups or filters % groups:
        raise section.error(f"groups={groups} must divide the {channels} channels and the {filters} filters", "groups")
    if dilation > 1 and 2 * padding != size - 1:
        raise section.error("dilation needs an odd size and pad=1; Darknet computes nonsense otherwise", "dilation")

    find_kernel = _shared_kernel if section.text("share_index") else _own_kernel
    kernel, bias = net.kernels[section.layer] = find_kernel(net, (filters, channels // groups, size, size))
    if (section.flag("binary") or xnor) and net.arrays is not None:
        magnitude = np.abs(kernel).mean(axis=(1, 2, 3), keepdims=True)
        kernel = np.where(kernel > 0, magnitude, -magnitude)
    if xnor:
        x = net.add(Add(activation="sign"), x)
        if padding:  # the border counts as -1: lift the signs to 0 and 2, and take the lift off the bias
            x = net.affine(x, 1, 1)
            bias = bias if net.arrays is None else bias - kernel.sum(axis=(1, 2, 3))
        if section.flag("bin_output") and section.layer not in net.joined_layers:
            activation = "linear"

    notes = {f"groups {groups}": groups > 1, f"dilation {dilation}": dilation > 1, "xnor": xnor}
    net.description = " ".join([f"{filters} {describe_window(size, stride)}", *filter(notes.get, notes)])
    antialiased, border = section.flag("antialiasing"), padding * dilation
    conv = Conv(kernel, bias, (1, 1) if antialiased else stride, (border, border), dilation, groups)
    y = net.add_activated(activation, conv, x)
    return blur(net, y, stride) if antialiased else y


def deconvolutional(net: Lowering) -> int:
    """A convolution with the mirrored kernel, over the input spread out with zeros."""
    section, x = net.section, net.previous()
    (channels, height, width), filters = net.shape(x), section.integer("filters", 1)
    size, stride = section.integer("size", 1, most=MAX_WINDOW), section.integer("stride", 1, most=MAX_WINDOW)
    border = size - 1 - _read_padding(section, size)
    bias, statistics = net.take("bias", filters), _take_statistics(net, filters)
    kernel = net.take("kernel", channels, filters, size, size, filter_axis=1).swapaxes(0, 1)[..., ::-1, ::-1]
    kernel, bias = _fold(net, kernel if net.arrays is None else kernel.copy(), bias, statistics)
    spread = Shape(channels, (height - 1) * stride + 1, (width - 1) * stride + 1)
    cut, border = max(-border, 0), max(border, 0)

    def insert_zeros(index: np.ndarray) -> np.ndarray:
        result = np.full(spread, -1, np.int32)
        result[:, ::stride, ::stride] = index
        return result[:, cut : spread.height - cut, cut : spread.width - cut]

    if stride > 1 or cut:
        x = net.rearrange(x, Shape(channels, spread.height - 2 * cut, spread.width - 2 * cut), insert_zeros)
    net.description = f"{filters} {describe_window(size, (stride, stride))}"
    return net.add_activated(net.activation("logistic"), Conv(kernel, bias, padding=(border, border)), x)


def connected(net: Lowering) -> int:
    x, outputs = net.previous(flat=True), net.section.integer("output", 1)
    bias, matrix = net.take("bias", outputs), net.take("matrix", outputs, *net.shape(x))
    net.description = str(outputs)
    conv = Conv(*_fold(net, matrix, bias, _take_statistics(net, outputs)))
    return net.add_activated(net.activation("logistic"), conv, x)


def local(net: Lowering) -> int:
    section, x = net.section, net.previous()
    (channels, *sides), filters = net.shape(x), section.integer("filters", 1)
    size, stride = section.integer("size", 1, most=MAX_WINDOW), section.integer("stride", 1, most=MAX_WINDOW)
    padding = section.integer("pad", 0, 0)
    if padding and size != 2 * padding + 1:
        raise section.error("pad counts pixels here, and must be 0 or (size - 1) / 2", "pad")
    out = Shape(filters, *((side + 2 * padding - size) // stride + 1 for side in sides))
    net.check(out)
    bias, kernel = net.take("bias", *out), net.take("kernel", out.height * out.width, filters, channels, size, size)
    net.description = f"{filters} {describe_window(size, (stride, stride))}"
    return net.add_activated(net.activation("logistic"), Local(kernel, bias, stride, padding), x)


def batchnorm(net: Lowering) -> int:
    x = net.previous()
    channels = net.shape(x).channels
    bias = net.take("bias", channels)
    statistics = net.take("scale", channels), net.take("mean", channels), net.take("variance", channels)
    gain, bias = _fold(net, np.broadcast_to(np.float32(1), (channels, 1, 1, 1)), bias, statistics)
    return net.add(Add(np.ascontiguousarray(gain.reshape(1, channels)), bias), x)
