"""The kernels in NumPy. Each sees only its launch's arguments, its module's constants and the card's memory."""

from ctypes import c_float, c_int, c_int64, c_uint64, sizeof
from types import SimpleNamespace

import numpy as np

from darkserve.engines.box_table import box_table
from darkserve.engines.cuda import arguments
from darkserve.engines.cuda.arguments import (
    BlockWeights,
    Chroma,
    Divisor,
    Gemm,
    Job,
    Map,
    Output,
    Patches,
    Pointer,
    Window,
)
from darkserve.engines.cuda.pre_post import RESIZE_RULES
from darkserve.engines.engine import MAX_CANDIDATES, Frame, Placement, Selection
from darkserve.engines.postprocess import postprocess
from darkserve.engines.resize import resize as resized
from darkserve.engines.resize import rows_read
from darkserve.graph import columns, ops
from darkserve.graph.activations import activate
from darkserve.graph.heads import AnchorHead, Detector, DistanceHead, GridHead, WordTree
from darkserve.graph.preprocessing import Preprocessing

TensorMap = c_uint64  # its first word, in which the mock driver puts a number
SUMMARY_BYTES = 32
POINTWISE = Window(1, 1, 1, 1, 0, 0, 1)
KERNELS = {}  # for each name: the function, and the types of its arguments


def kernel(*types, names=None):
    """A type may be a function of the module's constants."""

    def register(function):
        KERNELS.update(dict.fromkeys(names or [function.__name__], (function, types)))
        return function

    return register


class Kernel:
    """One launch. Maps are (images, height, width, channels)."""

    def __init__(self, card, name, constants, grid, tensor_maps):
        self.card, self.name, self.constants, self.grid, self.early = card, name, constants, grid, False
        self.tensor_maps, self.images = tensor_maps, grid[1]
        self.element = np.dtype(np.float16 if constants["HALF"] else np.float32)

    def stored_as(self, int8_constant):
        return np.dtype(np.int8) if self.constants.get(int8_constant) else self.element

    def array(self, address, dtype, *shape):
        return self.card.bytes(address, int(np.prod(shape)) * np.dtype(dtype).itemsize).view(dtype).reshape(shape)

    def pixels(self, address, stride, shape, dtype=None):
        """`stride` counts elements, which in an int8 map are two channels each."""
        dtype, step, (images, height, width, channels) = np.dtype(dtype or self.element), stride, shape
        step *= self.element.itemsize
        data = self.card.bytes(address, (images * height * width - 1) * step + channels * dtype.itemsize)
        return np.ndarray(shape, dtype, data, 0, (height * width * step, width * step, step, dtype.itemsize))

    def map(self, at, dtype=None, images=None):
        channels = at.padded_channels.value * self.element.itemsize // np.dtype(dtype or self.element).itemsize
        return self.pixels(
            at.data, at.stride, (images or self.images, at.height.value, at.width.value, channels), dtype
        )

    def planes(self, at, images=None):
        return self.map(at, images=images)[..., : at.channels].transpose(0, 3, 1, 2).astype(np.float32)

    def jobs(self, address, images=None):
        images = images or self.images
        jobs = (Job * images).from_buffer_copy(self.card.bytes(address, images * sizeof(Job)))
        return [(image, job) for image, job in enumerate(jobs) if job.input]

    def flag(self, overflow, values):
        self.array(overflow, np.int32, len(values))[~np.isfinite(values).reshape(len(values), -1).all(axis=1)] = 1

    def store(self, target, values, overflow=0, inverse_scale=1):
        """Channels that `values` lacks become zeros."""
        if target.dtype == np.int8:
            values = np.rint(np.nan_to_num(values * np.float32(inverse_scale))).clip(-128, 127)
        target[...] = _with_channels(values, target.shape[-1])
        if overflow and target.dtype == np.float16:
            self.flag(overflow, target)


def _with_channels(x, count):
    result = np.zeros((*x.shape[:-1], count), x.dtype)
    result[..., : x.shape[-1]] = x[..., :count]
    return result


def _upsampled(x, factor):
    return x.repeat(factor, 1).repeat(factor, 2)


def _taps(x, window, height, width, outside=0):
    """(images, height, width, taps, channels)"""

    def positions(count, stride, before, size, length):
        found = np.arange(count)[:, None] * stride - before + np.arange(size) * window.dilation
        return np.where((found >= 0) & (found < length), found, length)

    padded = np.full(np.add(x.shape, (0, 1, 1, 0)), outside, np.float32)
    padded[:, :-1, :-1] = x
    ys = positions(height, window.stride_y, window.before_y, window.size_y, x.shape[1])
    xs = positions(width, window.stride_x, window.before_x, window.size_x, x.shape[2])
    return padded[:, ys[:, None, :, None], xs[:, None]].reshape(len(x), height, width, -1, x.shape[-1])


# Weights


def _shadow(k, shadow, overflow, places, weights):
    if shadow:
        k.array(shadow, k.element, places.max() + 1)[places] = weights
    if not np.isfinite(weights.astype(k.element)).all() and k.constants["HALF"]:
        k.array(overflow, np.int32, 1)[:] = 1


@kernel(Pointer, Pointer, Pointer, c_int64)
def make_shadow(k, master, shadow, overflow, count):
    _shadow(k, shadow, overflow, np.arange(count), k.array(master, np.float32, count))


@kernel(Pointer, Pointer, Pointer, arguments.Packed)
def unpack(k, master, shadow, overflow, packed):
    levels = columns.Levels(packed.bits, *np.hsplit(k.array(packed.levels, np.float32, packed.columns, 2), 2))
    words = k.array(packed.words, np.uint32, packed.columns, packed.words_per_column.value)
    weights = columns.unpack(words, levels, np.empty((packed.columns, packed.rows), np.float32))
    channel, tap = np.divmod(np.arange(packed.rows), packed.taps.value)
    places = k.array(packed.starts, np.int32, packed.columns, 1) + tap * packed.tap_step + channel
    k.array(master, np.float32, places.max() + 1)[places] = weights
    _shadow(k, shadow, overflow, places, weights)


@kernel(Pointer, c_int64)
def split_filters(k, filters, slices):
    """High halves, then low ones. They keep all their bits here, and their order."""
    halves = k.array(filters, np.uint16, slices, 32)
    halves[:] = np.hstack([halves[:, 1::2], halves[:, ::2]])


def _joined(filters):
    halves = filters.view(np.uint16).reshape(-1, 2, 16)[:, ::-1].transpose(0, 2, 1)
    return np.ascontiguousarray(halves).view(np.float32).reshape(filters.shape)


# Convolutions


def _products(k, x, address, count, pitch_bytes, window, size):
    """Each pixel's sum for each of `count` filters, which is whole chunks."""
    filters = k.array(address, x.dtype, count, pitch_bytes // x.itemsize)
    filters = _joined(filters) if k.constants.get("BF16X3") else filters.astype(np.float32)
    in_order = filters.reshape(-1, 4, 4, 2, filters.shape[1]).swapaxes(1, 2).reshape(filters.shape)
    taps = _taps(x, window, *size).reshape(len(x), *size, -1)
    return taps @ in_order[:, : taps.shape[-1]].T


def _rows(out):
    """The number of images, and the size of the map before any resampling."""
    return out.rows // (out.width.value * out.height.value), (out.conv_height, out.conv_width)


def _epilogue(k, sums, out):
    constants, count, x = k.constants, out.padded_channels, sums[..., : out.padded_channels]
    if constants["INT8"]:
        x = x * k.array(out.sum_scales, np.float32, count)
    x = activate(constants["activation"], x + k.array(out.bias, np.float32, count))
    if constants["RESIDUAL"]:
        factor = constants["RESIDUAL_UPSAMPLE"]
        shape = len(x), x.shape[1] // factor, x.shape[2] // factor, count
        residual = _upsampled(k.pixels(out.residual, out.residual_stride, shape, k.stored_as("INT8_RESIDUAL")), factor)
        scale = np.float32(out.residual_scale if constants["INT8_RESIDUAL"] else 1)
        x = activate(constants["residual_activation"], x + residual.astype(np.float32) * scale)
    if constants["POOL"]:
        x = _taps(x, Window(2, 2, 2, 2, 0, 0, 1), out.height.value, out.width.value // 2, -np.inf).max(axis=3)
    x = _upsampled(x, constants["UPSAMPLE"])
    for address, stride, part, inverse_scale in (
        (out.first, out.first_stride, x[..., : out.second_start], out.first_inverse_scale),
        (out.second, out.second_stride, x[..., out.second_start :], out.second_inverse_scale),
    ):
        if part.size:
            k.store(
                k.pixels(address, stride, part.shape, k.stored_as("INT8_OUTPUT")), part, out.overflow, inverse_scale
            )


def _between(k, sums, bias, activation, channels, out):
    """A map inside a fused kernel."""
    x = activate(k.constants[activation], sums[..., :channels] + k.array(bias, np.float32, channels))
    k.flag(out.overflow, x := x.astype(k.element))
    return x


@kernel(Map, Gemm, Window, Output, names=["conv_mma", "conv_fma"])
def gemm(k, source, gemm, window, out):
    (images, size), sums = _rows(out), []
    x = k.map(source, k.stored_as("INT8"), images)
    for first in range(0, gemm.filter_count, 32):
        start = first // gemm.per_group.value * gemm.channels_per_group // 8 * 8
        group = _with_channels(x[..., start:], gemm.pieces_per_tap.value * 16 // x.itemsize)
        sums.append(_products(k, group, gemm.filters + first * gemm.pitch_bytes, 32, gemm.pitch_bytes, window, size))
    _epilogue(k, np.concatenate(sums, axis=-1), out)


@kernel(Map, Pointer, c_int, c_int, Window, Output)
def conv_direct(k, source, filters, count, pitch, window, out):
    images, size = _rows(out)
    _epilogue(k, _products(k, k.map(source, k.stored_as("INT8"), images), filters, count, 2 * pitch, window, size), out)


@kernel(TensorMap, TensorMap, arguments.Schedule, Window, Output)
def conv_hopper(k, pixels, filters, schedule, window, out):
    (images, size), pixels, filters = _rows(out), k.tensor_maps[pixels], k.tensor_maps[filters]
    dtype, shape = k.stored_as("INT8"), (images, *size) if schedule.pointwise else pixels.sizes[:0:-1]
    channels = 2 * pixels.sizes[0] // dtype.itemsize
    x = k.pixels(pixels.address, pixels.strides[0] // k.element.itemsize, (*shape, channels), dtype)
    x = _with_channels(x, 2 * schedule.tap_depth // dtype.itemsize)
    _epilogue(k, _products(k, x, filters.address, filters.sizes[1], filters.strides[0], window, size), out)


@kernel(Map, Patches, Window, Output)
def conv_patch(k, source, patches, window, out):
    images, size = _rows(out)
    x = k.map(source, k.stored_as("INT8"), images)
    if side := k.constants["FIRST_SIZE"]:
        stride = k.constants["FIRST_STRIDE"]
        first = Window(side, side, stride, stride, patches.first_before_y, patches.first_before_x, 1)
        sums = _products(
            k, x, patches.first_filters, 32, 2 * patches.first_pitch, first, (patches.height, patches.width)
        )
        x = _between(k, sums, patches.first_bias, "first_activation", k.constants["CHANNELS"], out)
    _epilogue(k, _products(k, x, patches.filters, patches.filter_count, 2 * patches.pitch, window, size), out)


def _depthwise_sums(k, x, weights, window, size):
    taps = _taps(x, window, *size)
    return (taps * k.array(weights, k.element, *taps.shape[3:])).sum(axis=3)


@kernel(Map, Map, Pointer, Pointer, Window, Divisor, Pointer, c_float, Map)
def depthwise(k, source, out, weights, bias, window, _runs, overflow, inverse_scale, residual):
    sums = _depthwise_sums(k, k.map(source), weights, window, (out.height.value, out.width.value))
    values = activate(k.constants["activation"], sums + k.array(bias, np.float32, sums.shape[-1]))
    if k.constants["RESIDUAL"]:
        values = activate(k.constants["residual_activation"], values + k.map(residual))
    k.store(k.map(out, k.stored_as("INT8_OUTPUT")), values, overflow, inverse_scale)


@kernel(Map, BlockWeights, Window, Output)
def depthwise_block(k, source, weights, window, out):
    (images, size), wide = _rows(out), weights.wide_channels
    x, counts = k.map(source, images=images), [-(-channels // 32) * 32 for channels in (wide, out.padded_channels)]
    sums = _products(k, x, weights.expand, counts[0], 2 * weights.expand_pitch, POINTWISE, x.shape[1:3])
    x = _between(k, sums, weights.expand_bias, "expand_activation", wide, out)
    sums = _depthwise_sums(k, x, weights.depthwise, window, size)
    x = _between(k, sums, weights.depthwise_bias, "depthwise_activation", wide, out)
    _epilogue(k, _products(k, x, weights.project, counts[1], 2 * weights.project_pitch, POINTWISE, size), out)


@kernel(lambda constants: arguments.chain_type(*(len(constants[name]) for name in ("INPUTS", "OUTPUTS", "LINKS"))))
def conv_chain(k, chain):
    """Shared memory holds a whole map for each plane, by its offset."""
    constants = k.constants
    images = chain.tiles // (chain.across.value * chain.down.value)
    size = chain.outputs[0].height.value, chain.outputs[0].width.value
    shared = {}

    def read(planes):
        return np.concatenate([shared[planes.offset + n * planes.step] for n in range(planes.planes)], axis=-1)

    def write(planes, x):
        shared.update({planes.offset + n * planes.step: x[..., 8 * n : 8 * n + 8] for n in range(planes.planes)})

    for source, planes, factor in zip(chain.inputs, constants["INPUTS"], constants["UPSAMPLES"], strict=True):
        write(planes, _upsampled(k.map(source, images=images), factor))
    ends = [stage.first_source for stage in constants["STAGES"][1:]] + [None]
    for stage, end in zip(constants["STAGES"], ends, strict=True):
        link = constants["LINKS"][stage.link]
        weights = chain.weights[stage.link]
        window = Window(link.size, link.size, 1, 1, link.size // 2, link.size // 2, 1)
        x = np.concatenate([read(planes) for planes in constants["SOURCES"][stage.first_source : end]], axis=-1)
        own = slice(8 * stage.first_plane, 8 * (stage.first_plane + stage.target.planes))
        if link.depthwise:
            taps = k.array(weights.filters, k.element, link.size**2, 8 * link.planes)[:, own]
            sums = (_taps(x, window, *size) * taps).sum(axis=3)
        else:
            sums = _products(k, x, weights.filters, -(-link.planes // 4) * 32, 2 * weights.pitch, window, size)[
                ..., own
            ]
        x = activate(constants["activation"][stage.link], sums + k.array(weights.bias, np.float32, own.stop)[own])
        if stage.residual.planes:
            x = activate(constants["residual_activation"][stage.link], x + read(stage.residual))
        write(stage.target, x.astype(k.element))
        k.flag(chain.overflow, read(stage.target))
    for out, planes in zip(chain.outputs, constants["OUTPUTS"], strict=True):
        k.store(k.map(out, images=images), read(planes))


# Other layers


@kernel(arguments.Attention)
def attention(k, given):
    heads = k.grid[2] // (given.areas.value * given.parts.value)
    op = ops.Attention(heads, given.scale * float(np.log(2)), given.areas.value)
    mixed = op.run(*map(k.planes, (given.queries, given.keys, given.values)))
    k.store(k.map(given.out), mixed.transpose(0, 2, 3, 1), given.overflow)


@kernel(lambda constants: Map * constants["TERMS"], Map, Pointer, Pointer)
def add(k, terms, out, overflow, factors):
    *factors, total = k.array(factors, np.float32, len(terms) + 1, out.padded_channels.value)
    for term, factor in zip(terms, factors, strict=True):
        total = total + _with_channels(k.map(term), len(factor)) * factor
    k.store(k.map(out), activate(k.constants["activation"], total), overflow)


@kernel(Map, Map, Map, Pointer)
def multiply(k, source, gate, out, overflow):
    factors = k.map(gate)[..., : 1 if gate.channels == 1 else None].astype(np.float32)
    k.store(k.map(out), activate(k.constants["activation"], k.map(source) * factors), overflow)


@kernel(Map, Map, Pointer, Divisor)
def upsample(k, source, out, _overflow, factor):
    k.store(k.map(out), _upsampled(k.map(source), factor.value))


@kernel(Map, Map, Pointer, c_int)
def copy_channels(k, source, out, overflow, first):
    k.store(k.map(out), k.map(source)[..., first : first + out.channels], overflow)


@kernel(Map, Map, Pointer, Pointer, c_float)
def gather(k, source, out, overflow, sources, fill):
    index = k.array(sources, np.int32, out.channels, out.height.value, out.width.value)
    planes = np.where(index < 0, fill, k.planes(source).reshape(k.images, -1)[:, index])
    k.store(k.map(out), planes.transpose(0, 2, 3, 1), overflow)


@kernel(Map, Pointer, Pointer)
def constant(k, out, overflow, planes):
    values = k.array(planes, np.float32, out.channels, out.height.value, out.width.value)
    k.store(k.map(out), values.transpose(1, 2, 0), overflow)


@kernel(Map, Map, Pointer, Window)
def max_pool(k, source, out, _overflow, window):
    target = k.map(out, k.stored_as("INT8"))
    k.store(target, _taps(k.map(source, target.dtype), window, *target.shape[1:3], -np.inf).max(axis=3))


@kernel(Map, Map)
def halving_pool(k, source, out):
    max_pool(k, source, out, 0, Window(2, 2, 2, 2, 0, 0, 1))


@kernel(Map, arguments.Pyramid)
def pool_pyramid(k, source, pyramid):
    for out, reach in zip(pyramid.outputs, np.cumsum(pyramid.reaches[: pyramid.levels]), strict=False):
        max_pool(k, source, out, 0, Window(2 * reach + 1, 2 * reach + 1, 1, 1, reach, reach, 1))


@kernel(Map, Map)
def smoothing_pool(k, source, out):
    target = k.map(out)
    k.store(target, _taps(k.map(source), Window(2, 2, 1, 1, 0, 0, 1), *target.shape[1:3]).mean(axis=3))


@kernel(Map, Map)
def global_mean(k, source, out):
    k.store(k.map(out), k.map(source).mean(axis=(1, 2), keepdims=True, dtype=np.float32))


@kernel(Map, Map, Pointer, c_int, c_float)
def softmax(k, source, out, starts, runs, temperature):
    shares = ops.Softmax(k.array(starts, np.int32, runs), temperature).run(k.planes(source))
    k.store(k.map(out), shares.reshape(k.images, 1, 1, -1))


@kernel(Map, Map, c_float)
def quantize(k, floats, quantized, inverse_scale):
    k.store(k.map(quantized, np.int8), k.map(floats).astype(np.float32), 0, inverse_scale)


@kernel(Map, Map, Pointer, c_float)
def dequantize(k, quantized, floats, overflow, scale):
    k.store(k.map(floats), k.map(quantized, np.int8) * np.float32(scale), overflow)


# Before and after the network


@kernel(Pointer, Map, Pointer)
def from_planes(k, jobs, out, overflow):
    for image, job in k.jobs(jobs):
        planes = k.array(job.input, np.float32, 1, out.channels, out.height.value, out.width.value)
        k.store(k.map(out)[image : image + 1], planes.transpose(0, 2, 3, 1), overflow + 4 * image)


@kernel(Pointer, Map, Pointer, c_int)
def to_planes(k, jobs, source, overflow, start):
    planes = k.planes(source).reshape(k.images, -1)
    for image, job in k.jobs(jobs):
        k.array(job.summary + SUMMARY_BYTES + 4 * start, np.float32, planes.shape[1])[:] = planes[image]
        k.array(job.summary, np.int32, 1)[:] = k.array(overflow, np.int32, k.images)[image]


@kernel(Map, Pointer)
def flag_not_finite(k, source, overflow):
    k.flag(overflow, k.planes(source))


def _placement(job):
    return Placement(job.placed_width, job.placed_height, job.left, job.top, bool(job.repeat_edges))


def _strided(k, address, size, steps):
    reaches = [(length - 1) * step for length, step in zip(size, steps, strict=True)]
    before = -sum(min(reach, 0) for reach in reaches)
    return np.ndarray(size, np.uint8, k.card.bytes(address - before, sum(map(abs, reaches)) + 1), before, steps)


def _from_yuv(k, job, c):
    luma = _strided(k, job.input, (job.height, job.width), (job.line_step, job.pixel_step))
    size = 2, (c.top + job.height + 1) // 2, (c.left + job.width + 1) // 2
    pairs = _strided(k, c.data, size, (c.v_step, c.line_step, c.pixel_step)).astype(int).repeat(2, 1).repeat(2, 2)
    y, (u, v) = (
        (luma.astype(int) - c.black) * c.y >> 13,
        pairs[:, c.top :, c.left :][:, : job.height, : job.width] - 128,
    )
    colours = v * c.red_v >> 13, (u * c.green_u >> 13) + (v * c.green_v >> 13), u * c.blue_u >> 13
    return np.stack([y + colour for colour in colours], -1).clip(0, 255).astype(np.uint8)


def _from_bytes(k, job, rule):
    size, steps = (job.width, k.constants["CHANNELS"]), (job.line_step, job.pixel_step, job.channel_step)
    if not job.paired_lines:
        return _strided(k, job.input, (job.height, *size), steps)
    pixels = np.zeros((job.height, *size), np.uint8)
    pixels[rows_read(job.height, job.placed_height, rule)] = _strided(
        k, job.input, (2 * job.placed_height, *size), steps
    )
    return pixels


@kernel(Pointer, Map, c_float)
def resize(k, jobs, out, padding):
    shape, target = ops.Shape(k.constants["CHANNELS"], out.height.value, out.width.value), k.map(out)
    rules = Preprocessing(RESIZE_RULES[k.constants["RULE"]], padding=padding)
    after_jobs = k.card.bytes(jobs + k.images * sizeof(Job), k.images * sizeof(Chroma))
    chromas = (Chroma * k.images).from_buffer_copy(after_jobs)
    for image, job in k.jobs(jobs):
        yuv = k.constants["YUV"] and chromas[image].data
        pixels = _from_yuv(k, job, chromas[image]) if yuv else _from_bytes(k, job, rules.resize)
        k.store(target[image], resized(Frame(pixels, _placement(job)), shape, rules).transpose(1, 2, 0))


def _detector(constants):
    return arguments.detector_type(constants["HEADS"])


@kernel(_detector, Pointer, Pointer, Pointer)
def find_candidates(k, _detector, _jobs, counts, scratch):
    """`suppress` does its work. This one checks that its memory is ready."""
    k.card.require(not k.array(counts, np.int32, k.images).any(), "the counts of candidates were not cleared")
    k.card.bytes(scratch, k.images * MAX_CANDIDATES * 36)


def _head(k, head):
    scoring = ("logistic", "softmax", "tree", "logistic")[head.scoring]
    if head.bins:
        return DistanceHead(head.classes, head.bins)
    if head.flat:
        return GridHead(head.classes, head.side.value, head.slots.value, bool(head.squared), scoring == "softmax")
    names = "scale_xy", "activated", "gaussian", "centre_shift", "least_objectness", "background", "linear_xy"
    return AnchorHead(
        head.classes,
        k.array(head.anchors, np.float32, head.slots.value, 2),
        scoring=scoring,
        extra_coords=head.objectness_entry - (8 if head.gaussian else 4),
        **{name: getattr(head, name) for name in names},
    )


def _graph_and_outputs(k, detector, images):
    heads, power = tuple(_head(k, head) for head in detector.heads), detector.distance_power
    class_map = k.array(detector.class_map, np.int32, detector.classes) if detector.class_map else None
    graph = SimpleNamespace(
        detector=Detector(heads, distance_power=None if power < 0 else power, class_map=class_map),
        tree=WordTree(k.array(detector.parents, np.int32, heads[0].classes), ()) if detector.parents else None,
        input_shape=ops.Shape(0, detector.input_height, detector.input_width),
        preprocessing=Preprocessing(placement="darknet" if detector.halves_margins else "centre"),
    )
    maps = [(head.map, head.class_logits) if head.bins else (head.map,) for head in detector.heads]
    return graph, [np.concatenate([k.planes(part, images) for part in parts], axis=1) for parts in maps]


@kernel(_detector, Pointer, Pointer, names=["box_table"])
def _box_table(k, detector, jobs, overflow):
    graph, outputs = _graph_and_outputs(k, detector, k.images)
    for image, job in k.jobs(jobs):
        k.array(job.summary, np.int32, 1)[0] = failed = k.array(overflow, np.int32, k.images)[image]
        if not failed:
            table = box_table(graph, [output[image] for output in outputs], job.threshold, job.hier_thresh)
            k.array(job.summary + SUMMARY_BYTES, np.float32, *table.shape)[:] = table


@kernel(_detector, Pointer, Pointer, Pointer, Pointer)
def suppress(k, detector, jobs, _counts, _scratch, overflow):
    images = k.grid[0]
    graph, outputs = _graph_and_outputs(k, detector, images)
    for image, job in k.jobs(jobs, images):
        allowed = k.array(job.allowed, bool, detector.classes) if job.allowed else None
        limits = job.max_detections, job.hier_thresh, bool(job.best_class)
        chosen = Selection(job.threshold, job.nms, bool(job.agnostic), allowed, *limits)
        found = postprocess(graph, [output[image] for output in outputs], _placement(job), chosen)
        rows = k.array(job.summary, np.float32, 1 + job.max_detections, 8)
        rows[1 : 1 + len(found.scores), :6] = np.column_stack(found[:3])
        rows.view(np.int32)[0, :3] = k.array(overflow, np.int32, images)[image], len(found.scores), found.truncated
