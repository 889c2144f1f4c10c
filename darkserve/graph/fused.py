"""The operations that passes make. Each is defined by the plain operations that it stands for."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from darkserve.graph.activations import activate
from darkserve.graph.dtype import VECTOR, DType
from darkserve.graph.ops import Conv, Op, Pair, Pool, Quantize, Shape, Upsample


def round_up(count: int, multiple: int = VECTOR) -> int:
    return -(-count // multiple) * multiple


def is_depthwise(conv: Conv) -> bool:
    return conv.groups == len(conv.weights) > 1 and conv.weights.shape[1] == 1


def is_pointwise(conv: Conv) -> bool:
    return (conv.size, conv.stride, conv.padding, conv.groups) == ((1, 1), (1, 1), (0, 0), 1)


def is_thin_3x3(size: Pair, stride: Pair, channels: int, filters: int, most: int = 64) -> bool:
    """Whether a dense convolution's filters can all stay in shared memory, beside some patches of its input."""
    return size == (3, 3) and stride in ((1, 1), (2, 2)) and channels % 16 == 0 and max(channels, filters) <= most


@dataclass(frozen=True, eq=False)
class FusedConv(Op):
    """A convolution; then, each if present, a second input added and activated, resampling, and quantizing."""

    conv: Conv
    residual_activation: str | None = None
    resample: Pool | Upsample | None = None  # a Pool is a 2x2 maximum of stride 2
    quantize: Quantize | None = None
    residual_scale: float = 0  # if the second input is int8
    residual_upsample: int = 1  # the second input is a map this many times as small on each side

    @property
    def is_bare(self) -> bool:
        return self.residual_activation is None and self.resample is None

    def shape(self, *inputs: Shape) -> Shape:
        shape = self.conv.shape(inputs[0])
        return self.resample.shape(shape) if self.resample else shape

    def run(self, *inputs: np.ndarray) -> np.ndarray:
        x = self.conv.run(inputs[0])
        if self.residual_activation:
            x = activate(self.residual_activation, x + Upsample(self.residual_upsample).run(inputs[1]))
        x = self.resample.run(x) if self.resample else x
        return self.quantize.run(x) if self.quantize else x

    def dtype(self, source: DType) -> DType:
        return DType.INT8 if self.quantize else DType.FP32


@dataclass(frozen=True, eq=False)
class DepthwiseBlock(Op):
    """A 1x1 convolution that widens, a depthwise one, and a 1x1 that narrows and may add a second input."""

    expand: Conv
    depthwise: Conv
    last: FusedConv

    def shape(self, *inputs: Shape) -> Shape:
        return self.last.shape(self.depthwise.shape(self.expand.shape(inputs[0])))

    def run(self, *inputs: np.ndarray) -> np.ndarray:
        return self.last.run(self.depthwise.run(self.expand.run(inputs[0])), *inputs[1:])

    def dtype(self, source: DType) -> DType:
        return self.last.dtype(source)


@dataclass(frozen=True, eq=False)
class ConvPair(Op):
    """A convolution with short filters and the thin 3x3 that it feeds, which may add a second input."""

    first: Conv
    last: FusedConv

    def shape(self, *inputs: Shape) -> Shape:
        return self.last.shape(self.first.shape(inputs[0]))

    def run(self, *inputs: np.ndarray) -> np.ndarray:
        return self.last.run(self.first.run(inputs[0]), *inputs[1:])

    def dtype(self, source: DType) -> DType:
        return self.last.dtype(source)


class Link(NamedTuple):
    """One convolution of a chain. Its maps are runs of the chain's segments, by number."""

    op: FusedConv
    sources: tuple[int, ...]
    residual: tuple[int, ...]
    targets: tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Chain(Op):
    """A segment is whole vectors of channels that are always read and written together. The inputs are the first."""

    links: tuple[Link, ...]
    widths: tuple[int, ...]  # of each segment
    results: tuple[int, ...]  # the segments that it gives, one after another

    def shape(self, *inputs: Shape) -> Shape:
        return inputs[0]._replace(channels=sum(self.widths[segment] for segment in self.results))

    def run(self, *inputs: np.ndarray) -> np.ndarray:
        segments = dict(enumerate(inputs))

        def joined(numbers: Iterable[int]) -> np.ndarray:
            return np.concatenate([segments[number] for number in numbers], axis=1)

        for op, sources, residual, targets in self.links:
            filters, channels = op.conv.weights.shape[:2]
            others = [joined(residual)[:, :filters]] if residual else []
            result = op.run(joined(sources)[:, : channels * op.conv.groups], *others)
            padded = np.pad(result, ((0, 0), (0, -filters % VECTOR), (0, 0), (0, 0)))
            ends = np.cumsum([self.widths[target] for target in targets])
            segments.update(zip(targets, np.split(padded, ends[:-1], axis=1), strict=True))
        return joined(self.results)


def convolutions(op: Op) -> tuple[Conv, ...]:
    """The convolutions in an operation, in order. Except in a chain, each feeds the next."""
    if isinstance(op, Chain):
        return tuple(link.op.conv for link in op.links)
    if isinstance(op, DepthwiseBlock):
        return op.expand, op.depthwise, op.last.conv
    if isinstance(op, ConvPair):
        return op.first, op.last.conv
    return (op.conv,) if isinstance(op, FusedConv) else ()


@dataclass(frozen=True, eq=False)
class PoolPyramid(Op):
    """Centred max-pools of one map, which keep its size, concatenated: the SPP block."""

    sizes: tuple[int, ...]  # odd and ascending

    def shape(self, *inputs: Shape) -> Shape:
        return inputs[0]._replace(channels=inputs[0].channels * len(self.sizes))

    def run(self, *inputs: np.ndarray) -> np.ndarray:
        pools = (Pool("max", (size, size), padding=(size - 1, size - 1)) for size in self.sizes)
        return np.concatenate([pool.run(inputs[0]) for pool in pools], axis=1)


@dataclass(frozen=True, eq=False)
class AlignedConcat(Op):
    """A concatenation whose parts each fill whole vectors. Its readers give the gaps no weight."""

    def shape(self, *inputs: Shape) -> Shape:
        return inputs[0]._replace(channels=sum(round_up(shape.channels) for shape in inputs))

    def run(self, *inputs: np.ndarray) -> np.ndarray:
        return np.concatenate([np.pad(x, ((0, 0), (0, -x.shape[1] % VECTOR), (0, 0), (0, 0))) for x in inputs], axis=1)
