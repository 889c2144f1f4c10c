"""What the choice of a convolution kernel depends on, and the arguments that all those kernels share."""

from typing import Any, NamedTuple, Protocol

import numpy as np

from darkserve.engines.cuda.arch import DeviceProperties
from darkserve.engines.cuda.arguments import Divisor, Output, Window
from darkserve.engines.cuda.launch import Launch, LaunchContext, Span, blocks
from darkserve.graph.dtype import DType
from darkserve.graph.fused import ConvPair, DepthwiseBlock, FusedConv, is_depthwise, round_up
from darkserve.graph.ops import Pair, Pool, Shape, Upsample
from darkserve.graph.plan import Step

SPECIAL_FUNCTIONS = {"linear": 0, "relu": 0, "leaky": 0, "relu6": 0, "swish": 1}  # for each value; others take two


def epilogue_clocks(activation: str, residual_activation: str | None) -> float:
    """What one value's activations and store cost a multiprocessor."""
    functions = sum(SPECIAL_FUNCTIONS.get(name, 2) for name in (activation, residual_activation or "linear"))
    return max(functions / 16, 0.05)


class First(NamedTuple):
    """The first convolution of a pair."""

    padded_channels: int  # of its input
    size: int
    stride: int
    activation: str


class Problem(NamedTuple):
    """For a pair, the second's. For a depthwise block, the depthwise layer's geometry and the projection's epilogue."""

    device: DeviceProperties
    dtype: DType  # of the floats
    batch: int
    input: Shape
    padded_channels: int  # of the input
    output: Shape  # before any resampling
    size: Pair
    stride: Pair
    padding: Pair
    dilation: int
    groups: int
    depthwise: bool
    block: bool
    activation: str
    residual_activation: str | None
    residual_upsample: int
    pool: Pair | None  # the pooled height and width
    upsample: int
    first: First | None
    input_dtype: DType
    residual_dtype: DType
    output_dtype: DType

    @classmethod
    def of(cls, step: Step, context: LaunchContext) -> "Problem":
        block, fused = isinstance(step.op, DepthwiseBlock), final_conv(step)
        conv = step.op.depthwise if isinstance(step.op, DepthwiseBlock) else fused.conv
        shape, padded, first, resample = step.inputs[0].shape, step.inputs[0].padded_channels, None, fused.resample
        if isinstance(step.op, ConvPair):
            before = step.op.first
            first, shape = First(padded, before.size[0], before.stride[0], before.activation), before.shape(shape)
            padded = round_up(shape.channels)
        output = conv.shape(shape)._replace(channels=len(fused.conv.weights))
        geometry = conv.size, conv.stride, conv.padding, conv.dilation, conv.groups, is_depthwise(conv), block
        pool = step.outputs[0].shape[1:] if isinstance(resample, Pool) else None
        upsample = resample.factor if isinstance(resample, Upsample) else 1
        epilogue = fused.conv.activation, fused.residual_activation, fused.residual_upsample, pool, upsample
        dtypes = step.inputs[0].dtype, DType.INT8 if fused.residual_scale else context.dtype, step.outputs[0].dtype
        setting = context.device, context.dtype, context.batch
        return cls._make((*setting, shape, padded, output, *geometry, *epilogue, first, *dtypes))

    @property
    def pixel_bytes(self) -> int:
        return self.padded_channels * self.input_dtype.bytes

    @property
    def elements(self) -> int:
        """Of an input pixel, as kernels count; see `LaunchContext.elements`."""
        return self.pixel_bytes // self.dtype.bytes

    @property
    def bf16x3(self) -> bool:
        """Whether the filters are stored as kernels/bf16x3.cuh says."""
        return self.dtype is DType.FP32 and self.device.arch.bf16

    @property
    def taps(self) -> int:
        return self.size[0] * self.size[1]

    @property
    def pointwise(self) -> bool:
        """Whether the input, as it lies, is the product's left matrix."""
        return (self.size, self.stride, self.padding, self.pool) == ((1, 1), (1, 1), (0, 0), None)

    @property
    def lines(self) -> int:
        """How many of the map's lines each row of the product stands for; see kernels/epilogue.cuh."""
        return 2 if self.pool else 1

    @property
    def row_space(self) -> Pair:
        return (self.pool[0], 2 * self.pool[1]) if self.pool else self.output[1:]

    @property
    def rows(self) -> int:
        return self.batch * self.row_space[0] * self.row_space[1]

    @property
    def epilogue_clocks(self) -> float:
        return epilogue_clocks(self.activation, self.residual_activation)

    @property
    def residual_bytes(self) -> int:
        """For each sum."""
        return self.residual_dtype.bytes if self.residual_activation else 0

    @property
    def memory_clocks(self) -> float:
        """The time that moving the input and output once takes."""
        result_bytes = self.upsample**2 / self.lines**2 * self.output_dtype.bytes
        result_bytes += self.residual_bytes / self.residual_upsample**2
        moved = self.batch * (self.input.size * self.input_dtype.bytes + self.output.size * result_bytes)
        return moved / self.device.memory_bytes_per_clock / self.device.multiprocessors

    @property
    def cost_scale(self) -> float:
        """For the direct and patch kernels, whose estimates were fitted beside those of Hopper's."""
        return 1 if self.device.arch.wgmma else 1.9

    def tiles(self, rows: int, columns: int) -> int:
        """How many tiles of that size cover the product."""
        return blocks(self.rows, rows // self.lines) * blocks(self.output.channels, columns)

    def window(self) -> Window:
        return Window(*self.size, *self.stride, *self.padding, self.dilation)

    def epilogue_constants(self, row_tiles: int, chunks: int) -> dict[str, int | str]:
        return {
            "ROW_TILES": row_tiles,
            "CHUNKS": chunks,
            "RESIDUAL": self.residual_activation is not None,
            "RESIDUAL_UPSAMPLE": self.residual_upsample,
            "POOL": self.pool is not None,
            "UPSAMPLE": self.upsample,
            "INT8": self.input_dtype is DType.INT8,
            "INT8_RESIDUAL": self.residual_dtype is DType.INT8,
            "INT8_OUTPUT": self.output_dtype is DType.INT8,
            "activation": self.activation,
            "residual_activation": self.residual_activation or "linear",
        }


class Neighbours(NamedTuple):
    """How a launch can make the most of the L2 cache."""

    backwards: bool = False  # the step before ran forwards, so what it wrote last is still there
    next_filters: Span = Span(0, 0)


class Variant(Protocol):
    """One way to run a convolution. Its `repr` names it in the cache of measured choices."""

    def cost(self, problem: Any) -> float:
        """An estimate in clock cycles."""

    def launch(self, problem: Any, step: Step, context: LaunchContext, neighbours: Neighbours) -> Launch: ...


def final_conv(step: Step) -> FusedConv:
    fused = step.op.last if isinstance(step.op, DepthwiseBlock | ConvPair) else step.op
    assert isinstance(fused, FusedConv)
    return fused


def inverse_scales(step: Step) -> list[float]:
    """Of the first output and of the last."""
    quantize = final_conv(step).quantize
    return (1 / np.ravel(quantize.scale if quantize else 1)[[0, -1]]).tolist()


def output_argument(problem: Problem, step: Step, context: LaunchContext) -> Output:
    first, second, residual = step.outputs[0], step.outputs[-1], step.inputs[-1]
    views, (height, width) = (first, second, residual), problem.row_space
    fused, inverses = final_conv(step), inverse_scales(step)
    return Output(
        *map(context.address, views),
        context.table(fused.conv),
        context.table(fused.conv.int8 or fused.conv),
        context.overflow,
        *(context.elements(view, view.stride) for view in views),
        second_start=first.padded_channels,
        padded_channels=sum(view.padded_channels for view in step.outputs),
        rows=problem.rows,
        width=Divisor.of(width),
        height=Divisor.of(height),
        conv_width=problem.output.width,
        conv_height=problem.output.height,
        first_inverse_scale=inverses[0],
        second_inverse_scale=inverses[1],
        residual_scale=fused.residual_scale,
    )
