"""The operations. Each one's `run`, on (N, C, H, W) float32 arrays, is the specification for every engine.

Pairs are (vertical, horizontal). "Flat" order is Darknet's: index (c * H + y) * W + x.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from darkserve.graph.activations import activate
from darkserve.graph.dtype import DType

Pair = tuple[int, int]
INT8_MAX = 127


class Shape(NamedTuple):
    channels: int
    height: int
    width: int

    @property
    def size(self) -> int:
        return self.channels * self.height * self.width


class Op(ABC):
    @abstractmethod
    def shape(self, *inputs: Shape) -> Shape: ...

    @abstractmethod
    def run(self, *inputs: np.ndarray) -> np.ndarray: ...

    def flops(self, output: Shape) -> int:
        """Multiplications and additions for one image; counted only where weights are multiplied."""
        return 0

    def dtype(self, source: DType) -> DType:
        """The result's type, from the first input's. To `run`, an int8 value is still floats, already scaled."""
        return source


def _shape_of(x: np.ndarray) -> Shape:
    return Shape(*x.shape[1:])


def _per_channel(values: np.ndarray) -> np.ndarray:
    return values[:, None, None]


def _taps(padded: np.ndarray, size: Pair, stride: Pair, out: Shape, dilation: int = 1) -> Iterator[np.ndarray]:
    """For each position in a window, row by row, the cells that it meets as the window slides."""
    for u, v in np.ndindex(*size):
        rows = padded[..., u * dilation :: stride[0], v * dilation :: stride[1]]
        yield rows[..., : out.height, : out.width]


def _pad(x: np.ndarray, before: Pair, after: Pair, value: float = 0) -> np.ndarray:
    return np.pad(x, ((0, 0), (0, 0), (before[0], after[0]), (before[1], after[1])), constant_values=value)


@dataclass(frozen=True, eq=False)
class Input(Op):
    """The image. Always node 0; it reads no other node, and `run` takes the network's input."""

    size: Shape

    def shape(self, *inputs: Shape) -> Shape:
        return self.size

    def run(self, *inputs: np.ndarray) -> np.ndarray:
        return inputs[0]


@dataclass(frozen=True, eq=False)
class Constant(Op):
    """The same values for every image. It reads node 0, for the batch size alone."""

    values: np.ndarray  # (C, H, W)

    def shape(self, *inputs: Shape) -> Shape:
        return Shape(*self.values.shape)

    def run(self, *inputs: np.ndarray) -> np.ndarray:
        return np.broadcast_to(self.values, (len(inputs[0]), *self.values.shape))


@dataclass(frozen=True, eq=False)
class Scales:
    """The int8 scales of a convolution: its input's, and each filter's."""

    input: float
    filters: np.ndarray


@dataclass(frozen=True, eq=False)
class Conv(Op):
    """Cross-correlation, bias, activation. A fully connected layer is one whose kernel covers the map."""

    weights: np.ndarray  # (filters, C / groups, kernel height, kernel width)
    bias: np.ndarray
    stride: Pair = (1, 1)
    padding: Pair = (0, 0)  # the real zero border on each side
    dilation: int = 1
    groups: int = 1
    activation: str = "linear"
    int8: Scales | None = None  # the input and the weights are whole multiples of these scales

    @property
    def size(self) -> Pair:
        return self.weights.shape[2], self.weights.shape[3]

    def shape(self, *inputs: Shape) -> Shape:
        height, width = (
            (length + 2 * pad - self.dilation * (size - 1) - 1) // stride + 1
            for length, pad, size, stride in zip(inputs[0][1:], self.padding, self.size, self.stride, strict=True)
        )
        return Shape(len(self.weights), height, width)

    def run(self, *inputs: np.ndarray) -> np.ndarray:
        out = self.shape(_shape_of(inputs[0]))
        kernel = self.weights.reshape(self.groups, out.channels // self.groups, -1)
        result = np.empty((len(inputs[0]), *out), np.result_type(inputs[0], kernel))
        for k, image in enumerate(_pad(inputs[0], self.padding, self.padding)):
            columns = np.stack(list(_taps(image, self.size, self.stride, out, self.dilation)), axis=1)
            result[k] = (kernel @ columns.reshape(self.groups, kernel.shape[2], -1)).reshape(out)
        return activate(self.activation, result + _per_channel(self.bias))

    def flops(self, output: Shape) -> int:
        return 2 * self.weights.size * output.height * output.width

    def dtype(self, source: DType) -> DType:
        return DType.FP32


@dataclass(frozen=True, eq=False)
class Quantize(Op):
    """To the nearest of int8's 256 multiples of a scale."""

    scale: float | np.ndarray  # or one for each channel, as (C, 1, 1)

    def shape(self, *inputs: Shape) -> Shape:
        return inputs[0]

    def run(self, *inputs: np.ndarray) -> np.ndarray:
        return np.rint(inputs[0] / self.scale).clip(-INT8_MAX - 1, INT8_MAX) * self.scale

    def dtype(self, source: DType) -> DType:
        return DType.INT8


@dataclass(frozen=True, eq=False)
class Dequantize(Op):
    """The same values, no longer stored as int8."""

    scale: float

    def shape(self, *inputs: Shape) -> Shape:
        return inputs[0]

    def run(self, *inputs: np.ndarray) -> np.ndarray:
        return inputs[0]

    def dtype(self, source: DType) -> DType:
        return DType.FP32


@dataclass(frozen=True, eq=False)
class Local(Op):
    """A convolution with its own kernel and bias at each output position."""

    weights: np.ndarray  # (output height * width, filters, C, size, size)
    bias: np.ndarray  # (filters, output height, output width)
    stride: int
    padding: int
    activation: str = "linear"

    def shape(self, *inputs: Shape) -> Shape:
        return Shape(*self.bias.shape)

    def run(self, *inputs: np.ndarray) -> np.ndarray:
        out, size, border = self.shape(), self.weights.shape[-1], (self.padding, self.padding)
        taps = _taps(_pad(inputs[0], border, border), (size, size), (self.stride, self.stride), out)
        columns = np.stack(list(taps), axis=2).reshape(len(inputs[0]), -1, out.height * out.width)
        products = self.weights.reshape(*self.weights.shape[:2], -1) @ columns.T
        return activate(self.activation, products.T.reshape(-1, *out) + self.bias)

    def flops(self, output: Shape) -> int:
        return 2 * self.weights.size


@dataclass(frozen=True, eq=False)
class Pool(Op):
    """The greatest or the mean of the cells of a window that lie inside the map."""

    kind: Literal["max", "mean"]
    size: Pair
    stride: Pair = (1, 1)
    padding: Pair = (0, 0)  # the total of both sides; the smaller half comes first

    @property
    def before(self) -> Pair:
        return self.padding[0] // 2, self.padding[1] // 2

    def shape(self, *inputs: Shape) -> Shape:
        height, width = (
            (length + pad - size) // stride + 1
            for length, pad, size, stride in zip(inputs[0][1:], self.padding, self.size, self.stride, strict=True)
        )
        return Shape(inputs[0].channels, height, width)

    def run(self, *inputs: np.ndarray) -> np.ndarray:
        (x,) = inputs
        if self.kind == "max":
            return self._reduce(np.maximum, x, -np.inf)
        return self._reduce(np.add, x, 0) / self._reduce(np.add, np.ones_like(x[:1, :1]), 0)

    def _reduce(self, combine: np.ufunc, x: np.ndarray, outside: float) -> np.ndarray:
        taps = _taps(_pad(x, self.before, self.padding, outside), self.size, self.stride, self.shape(_shape_of(x)))
        result = next(taps).copy()
        for tap in taps:
            combine(result, tap, out=result)
        return result


@dataclass(frozen=True, eq=False)
class Concat(Op):
    """The inputs' channels, one after another."""

    def shape(self, *inputs: Shape) -> Shape:
        return inputs[0]._replace(channels=sum(shape.channels for shape in inputs))

    def run(self, *inputs: np.ndarray) -> np.ndarray:
        return np.concatenate(inputs, axis=1)


@dataclass(frozen=True, eq=False)
class Slice(Op):
    """A run of channels."""

    start: int
    stop: int

    def shape(self, *inputs: Shape) -> Shape:
        return inputs[0]._replace(channels=self.stop - self.start)

    def run(self, *inputs: np.ndarray) -> np.ndarray:
        return inputs[0][:, self.start : self.stop]


@dataclass(frozen=True, eq=False)
class Add(Op):
    """A weighted sum of maps of one size, plus a bias, activated. With one input, a per-channel affine map.

    The result has the first input's channels; another input adds to as many of them as it has.
    """

    weights: np.ndarray | None = None  # (inputs, C); None means all ones
    bias: np.ndarray | None = None  # (C,)
    activation: str = "linear"

    def shape(self, *inputs: Shape) -> Shape:
        return inputs[0]

    def run(self, *inputs: np.ndarray) -> np.ndarray:
        total = np.zeros_like(inputs[0])
        for k, x in enumerate(inputs):
            shared = min(x.shape[1], total.shape[1])
            weight = 1 if self.weights is None else _per_channel(self.weights[k, :shared])
            total[:, :shared] += weight * x[:, :shared]
        return activate(self.activation, total if self.bias is None else total + _per_channel(self.bias))


@dataclass(frozen=True, eq=False)
class Multiply(Op):
    """A map times a gate, activated. The gate, the second input, has the map's shape, Cx1x1 or 1xHxW."""

    activation: str = "linear"

    def shape(self, *inputs: Shape) -> Shape:
        return inputs[0]

    def run(self, *inputs: np.ndarray) -> np.ndarray:
        return activate(self.activation, inputs[0] * inputs[1])


@dataclass(frozen=True, eq=False)
class Upsample(Op):
    """Nearest neighbour."""

    factor: int

    def shape(self, *inputs: Shape) -> Shape:
        channels, height, width = inputs[0]
        return Shape(channels, height * self.factor, width * self.factor)

    def run(self, *inputs: np.ndarray) -> np.ndarray:
        return inputs[0].repeat(self.factor, axis=2).repeat(self.factor, axis=3)


@dataclass(frozen=True, eq=False)
class Gather(Op):
    """Any rearrangement: reorg, crop, reshape, subsampling, padding."""

    index: np.ndarray  # (C, H, W) int32: the flat input index of each output, or -1 for `fill`
    fill: float = 0.0

    def shape(self, *inputs: Shape) -> Shape:
        return Shape(*self.index.shape)

    def run(self, *inputs: np.ndarray) -> np.ndarray:
        flat = inputs[0].reshape(len(inputs[0]), -1)
        return np.where(self.index < 0, self.fill, flat[:, self.index])


@dataclass(frozen=True, eq=False)
class ChannelNorm(Op):
    """Each pixel's channels, divided by a measure of them all.

    relu: max(x, 0) over its sum; exp: e^x over its sum; softmax: the same after taking off the greatest x;
    l2: x over its Euclidean length. `epsilon` is added to the divisor.
    """

    kind: Literal["relu", "exp", "softmax", "l2"]
    epsilon: float = 0.0

    def shape(self, *inputs: Shape) -> Shape:
        return inputs[0]

    def run(self, *inputs: np.ndarray) -> np.ndarray:
        (x,) = inputs
        if self.kind == "l2":
            return x / (np.sqrt((x * x).sum(axis=1, keepdims=True)) + self.epsilon)
        if self.kind == "softmax":
            x = x - x.max(axis=1, keepdims=True)
        terms = np.maximum(x, 0) if self.kind == "relu" else np.exp(x)
        return terms / (terms.sum(axis=1, keepdims=True) + self.epsilon)


@dataclass(frozen=True, eq=False)
class ResponseNorm(Op):
    """Local response normalisation across channels, as Darknet trained it: every window lacks one fixed square."""

    size: int
    alpha: float
    beta: float
    kappa: float

    def shape(self, *inputs: Shape) -> Shape:
        return inputs[0]

    def run(self, *inputs: np.ndarray) -> np.ndarray:
        (x,) = inputs
        squares, below, above = x * x, (self.size - 1) // 2, self.size // 2
        sums = np.stack([squares[:, max(c - below, 0) : c + above + 1].sum(axis=1) for c in range(x.shape[1])], axis=1)
        sums -= squares[:, above : above + 1].sum(axis=1, keepdims=True)
        return x * (self.kappa + self.alpha * sums) ** -self.beta


@dataclass(frozen=True, eq=False)
class Softmax(Op):
    """Softmax over each run of the flat input. The result is flat."""

    starts: np.ndarray  # int32, ascending from 0: where each run begins
    temperature: float = 1.0

    def shape(self, *inputs: Shape) -> Shape:
        return Shape(inputs[0].size, 1, 1)

    def run(self, *inputs: np.ndarray) -> np.ndarray:
        flat = inputs[0].reshape(len(inputs[0]), -1)
        return softmax_of_runs(flat / self.temperature, self.starts)[:, :, None, None]


@dataclass(frozen=True, eq=False)
class Attention(Op):
    """softmax(scale * Q K^T) V, with pixels as tokens. The inputs are the queries, the keys and the values.

    Each input's channels are shared equally among the heads, in order. The pixels, row by row, are cut into `areas`
    equal runs, and each attends only to its own run.
    """

    heads: int
    scale: float
    areas: int = 1

    def shape(self, *inputs: Shape) -> Shape:
        return inputs[2]

    def run(self, *inputs: np.ndarray) -> np.ndarray:
        queries, keys, values = map(self._tokens, inputs)
        logits = self.scale * queries @ keys.swapaxes(-1, -2)
        terms = np.exp(logits - logits.max(axis=-1, keepdims=True))
        mixed = terms @ values / terms.sum(axis=-1, keepdims=True)
        return mixed.transpose(0, 1, 4, 2, 3).reshape(inputs[2].shape)

    def _tokens(self, x: np.ndarray) -> np.ndarray:
        """As (N, heads, areas, tokens, channels)."""
        return x.reshape(len(x), self.heads, x.shape[1] // self.heads, self.areas, -1).transpose(0, 1, 3, 4, 2)


def softmax_of_runs(rows: np.ndarray, starts: np.ndarray) -> np.ndarray:
    """Softmax over the runs of each row that begin at `starts`."""
    lengths = np.diff(starts, append=rows.shape[1])
    terms = np.exp(rows - np.maximum.reduceat(rows, starts, axis=1).repeat(lengths, axis=1))
    return terms / np.add.reduceat(terms, starts, axis=1).repeat(lengths, axis=1)
