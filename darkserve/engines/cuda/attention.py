"""The launch of kernels/attention.cu."""

import math
from typing import NamedTuple

from darkserve.engines.cuda import arguments
from darkserve.engines.cuda.arguments import Divisor
from darkserve.engines.cuda.launch import Launch, LaunchContext, blocks
from darkserve.graph.dtype import DType
from darkserve.graph.ops import Attention
from darkserve.graph.plan import Step

PARTS = (16, 32, 64)  # how many of a head's value channels a block may sum
BUSY_WARPS = 8  # on each multiprocessor


class Block(NamedTuple):
    row_tiles: int  # of 16 queries in a warp's tile; 0 for 32 queries on multiply-adds
    tiles: int
    shares: int  # warps that share the keys of a tile


def choose_block(tokens: int, layers: int, context: LaunchContext) -> Block:
    """The largest tiles and the fewest shares that keep the card busy. `layers` counts an image's sets of tiles."""
    wanted = BUSY_WARPS * context.device.multiprocessors
    row_tiles = int(context.dtype is DType.FP16 or context.device.arch.bf16)
    if context.dtype is DType.FP16 and 2 * blocks(tokens, 32) * layers * context.batch >= wanted:
        row_tiles = 2
    tiles = blocks(tokens, 16 * row_tiles or 32) * layers * context.batch
    most_shares = 8 if row_tiles == 1 else 4  # whose sums fit any card's shared memory
    shares = min(max(wanted // tiles, 1), blocks(tokens, 32), most_shares)
    return Block(row_tiles, max(4 // shares, 1), shares)


def attention_launch(op: Attention, step: Step, context: LaunchContext) -> Launch:
    key, _, value = (view.shape.channels // op.heads for view in step.inputs)
    _, height, width = step.outputs[0].shape
    tokens = height * width // op.areas
    part = next((size for size in PARTS if size >= value), PARTS[-1])
    parts = blocks(value, part)
    layers = op.heads * op.areas * parts
    row_tiles, tiles, shares = choose_block(tokens, layers, context)

    module = context.module("attention", KEY=key, VALUE=value, PART=part, ROW_TILES=row_tiles)
    argument = arguments.Attention(
        *map(context.map, step.inputs + step.outputs),
        context.overflow,
        *map(Divisor.of, (parts, op.areas, shares)),
        tokens,
        op.scale * math.log2(math.e),
    )
    grid = blocks(tokens, tiles * (16 * row_tiles or 32)), context.batch, layers
    lane_words = 2 * row_tiles * (part // 4 + 2) if row_tiles else part + 2
    return Launch(
        module, "attention", grid, 32 * tiles * shares, (argument,), tiles * (shares - 1) * 32 * 4 * lane_words
    )
