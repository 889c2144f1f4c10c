"""The launch of kernels/attention.cu."""

import math

from darkserve.engines.cuda import arguments
from darkserve.engines.cuda.arguments import Divisor
from darkserve.engines.cuda.launch import Launch, LaunchContext, blocks
from darkserve.graph.dtype import DType
from darkserve.graph.ops import Attention
from darkserve.graph.plan import Step

PARTS = (16, 32, 64)  # how many of a head's value channels a block may sum
BUSY_WARPS = 12  # on each multiprocessor. With fewer, more warps share the keys of a tile of queries.


def attention_launch(op: Attention, step: Step, context: LaunchContext) -> Launch:
    key, _, value = (view.shape.channels // op.heads for view in step.inputs)
    _, height, width = step.outputs[0].shape
    tokens = height * width // op.areas
    part = next((size for size in PARTS if size >= value), PARTS[-1])
    parts = blocks(value, part)
    layers = op.heads * op.areas * parts
    wanted = BUSY_WARPS * context.device.multiprocessors

    if context.dtype is DType.FP16:  # two tiles halve the loads, where there are blocks to spare
        row_tiles = 2 if 4 * blocks(tokens, 32) * layers * context.batch >= wanted else 1
    else:
        row_tiles = int(context.device.arch.bf16)
    grid = blocks(tokens, 16 * row_tiles or 32), context.batch, layers
    lane_words = 2 * row_tiles * (part // 4 + 2) if row_tiles else part + 2
    most_warps = 8 if row_tiles == 1 else 4  # whose sums fit any card's shared memory
    warps = min(blocks(wanted, math.prod(grid)), blocks(tokens, 32), most_warps)

    module = context.module("attention", KEY=key, VALUE=value, PART=part, ROW_TILES=row_tiles)
    argument = arguments.Attention(
        *map(context.map, step.inputs + step.outputs),
        context.overflow,
        Divisor.of(parts),
        Divisor.of(op.areas),
        tokens,
        op.scale * math.log2(math.e),
    )
    return Launch(module, "attention", grid, 32 * warps, (argument,), (warps - 1) * 32 * 4 * lane_words)
