"""kernels/depthwise.cu and depthwise_block.cu: a depthwise convolution alone, or between two 1x1 convolutions."""

from collections.abc import Iterator
from math import hypot
from typing import NamedTuple

from darkserve.engines.cuda.arguments import BlockWeights, Divisor, Pointer
from darkserve.engines.cuda.convolutions.problem import Neighbours, Problem, final_conv, inverse_scales, output_argument
from darkserve.engines.cuda.launch import Launch, LaunchContext, blocks
from darkserve.engines.cuda.layout import CHUNK, filter_layout
from darkserve.graph.dtype import VECTOR, DType
from darkserve.graph.fused import DepthwiseBlock, round_up
from darkserve.graph.plan import Step

THREADS = 128
PATCH_WIDTH = 8


class Depthwise(NamedTuple):
    run: int

    def _threads(self, problem: Problem) -> int:
        return problem.padded_channels // VECTOR * blocks(problem.output.width, self.run) * problem.output.height

    def cost(self, problem: Problem) -> float:
        span = (self.run - 1) * problem.stride[1] + problem.size[1]
        instructions = 8 * problem.taps * (self.run + 1) + 14 * problem.size[0] * span + 60
        waves = blocks(problem.batch * self._threads(problem), THREADS * problem.device.multiprocessors)
        return hypot((waves + 3) * instructions, problem.memory_clocks) + 2500

    def launch(self, problem: Problem, step: Step, context: LaunchContext, neighbours: Neighbours) -> Launch:
        conv = final_conv(step).conv
        shape = {"SIZE_Y": conv.size[0], "SIZE_X": conv.size[1], "STRIDE_X": conv.stride[1], "DILATION": conv.dilation}
        module = context.module(
            "depthwise",
            **shape,
            RUN=self.run,
            INT8_OUTPUT=problem.output_dtype is DType.INT8,
            RESIDUAL=problem.residual_activation is not None,
            activation=conv.activation,
            residual_activation=problem.residual_activation or "linear",
        )
        maps = context.map(step.inputs[0]), context.map(step.outputs[0])
        weights = Pointer(context.filters[conv].address), context.table(conv)
        runs = Divisor.of(blocks(problem.output.width, self.run))
        grid = blocks(self._threads(problem), THREADS), context.batch
        epilogue = Pointer(context.overflow), inverse_scales(step)[0], context.map(step.inputs[-1])
        return Launch(module, "depthwise", grid, THREADS, (*maps, *weights, problem.window(), runs, *epilogue))


class Block(NamedTuple):
    row_tiles: int
    warps: int

    def _grid(self, problem: Problem) -> tuple[int, int, int]:
        return (
            blocks(problem.output.width, PATCH_WIDTH),
            blocks(problem.output.height, 2 * self.row_tiles),
            problem.batch,
        )

    def _halo_tiles(self, problem: Problem) -> int:
        size, stride = problem.size[0], problem.stride[0]
        return blocks(((PATCH_WIDTH - 1) * stride + size) * ((2 * self.row_tiles - 1) * stride + size), 16)

    def shared_bytes(self, problem: Problem) -> int:
        sums = self.row_tiles * 16 * round_up(problem.output.channels, CHUNK) * 4
        return self.warps * max(self._halo_tiles(problem) * 16 * 80, sums)

    def cost(self, problem: Problem) -> float:
        columns, lines, images = self._grid(problem)
        wide, steps, chunks = (
            blocks(n, CHUNK) for n in (problem.groups, problem.padded_channels, problem.output.channels)
        )
        per_chunk = self._halo_tiles(problem) * (70 + 25 * steps) + self.row_tiles * (
            10 * problem.taps + 50 + 20 * chunks
        )
        per_chunk += 40 * (steps + chunks) + 8 * problem.taps
        per_warp = blocks(wide, self.warps) * per_chunk + 150 + 50 * self.row_tiles * chunks
        per_multiprocessor = blocks(columns * lines * images, problem.device.multiprocessors) * self.warps
        return per_warp * (3 + per_multiprocessor / 3)

    def launch(self, problem: Problem, step: Step, context: LaunchContext, neighbours: Neighbours) -> Launch:
        assert isinstance(step.op, DepthwiseBlock)
        expand, depthwise, project = step.op.expand, step.op.depthwise, step.op.last.conv
        wide_channels = round_up(problem.groups)
        weights = BlockWeights(
            *(context.filters[conv].address for conv in (expand, depthwise, project)),
            *map(context.table, (expand, depthwise)),
            filter_layout(expand, problem.padded_channels).pitch,
            filter_layout(project, wide_channels).pitch,
            wide_channels,
        )
        module = context.module(
            "depthwise_block",
            CHANNELS=problem.padded_channels,
            SIZE=problem.size[0],
            STRIDE=problem.stride[0],
            expand_activation=expand.activation,
            depthwise_activation=depthwise.activation,
            **problem.epilogue_constants(self.row_tiles, blocks(problem.output.channels, CHUNK)),
        )
        arguments = context.map(step.inputs[0]), weights, problem.window(), output_argument(problem, step, context)
        return Launch(
            module, "depthwise_block", self._grid(problem), 32 * self.warps, arguments, self.shared_bytes(problem)
        )


def variants(problem: Problem) -> Iterator[Depthwise | Block]:
    if not problem.block:
        yield from map(Depthwise, (1, 2, 4) if problem.size[1] * problem.dilation <= 7 else (1,))
        return
    wide = blocks(problem.groups, CHUNK)
    even_shares = {blocks(wide, turns) for turns in range(1, wide + 1)}
    for row_tiles in (1, 2, 4):
        for warps in sorted(even_shares & set(range(1, 9))):
            block = Block(row_tiles, warps)
            few_sums = row_tiles * blocks(problem.output.channels, CHUNK) * problem.stride[0] <= 4 or row_tiles == 1
            if few_sums and block.shared_bytes(problem) <= problem.device.arch.shared_bytes:
                yield block
