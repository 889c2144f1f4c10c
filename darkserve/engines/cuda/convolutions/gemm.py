"""kernels/conv_mma.cu and conv_fma.cu: any dense or grouped convolution, on any card."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from math import hypot
from typing import NamedTuple

from darkserve.engines.cuda import arguments
from darkserve.engines.cuda.arguments import Divisor
from darkserve.engines.cuda.convolutions.problem import Neighbours, Problem, final_conv, output_argument
from darkserve.engines.cuda.launch import RESERVED_SHARED_BYTES, Launch, LaunchContext, SplitScratch, blocks
from darkserve.engines.cuda.layout import CHUNK, filter_layout
from darkserve.graph.dtype import DType
from darkserve.graph.plan import Step

SPLITS = (2, 3, 4, 6, 8, 12, 16)


class Costs(NamedTuple):
    """Clocks, fitted to what benchmarks/variants.py measures. The card's own rates carry them to other cards."""

    product: float  # for each clock of products at the full rate
    fragment: float  # for 128 bytes from shared memory
    load: float  # for 128 bytes into it
    warp: float  # for each warp's share of a step's addresses and barrier
    activation: float  # times `Problem.epilogue_clocks`
    value: float  # for each result
    latency: float  # of a step's loads
    start: float
    lone_warp: float  # how much a warp waits with no other on its scheduler


ASYNC_COSTS = Costs(0.89, 0, 0.73, 32, 0.84, 0.17, 540, 2700, 0.4)
STAGED_COSTS = Costs(0.9, 0.79, 1.25, 26, 0.68, 0.16, 0, 3100, 0.78)
BF16X3_COSTS = Costs(1.35, 0, 0, 36, 0.57, 0.3, 0, 1400, 1.57)
FMA_COSTS = Costs(1.26, 0, 0, 42, 0.28, 0.36, 180, 900, 0.58)


@dataclass(frozen=True)
class Gemm:
    """A tile of kernels/implicit_gemm.cuh."""

    warps_down: int
    warps_across: int
    row_tiles: int
    chunks: int
    row_bytes: int  # of a stage
    stages: int
    residents: int  # blocks that a multiprocessor's registers must hold
    split: int = 1

    @property
    def rows(self) -> int:
        return 16 * self.row_tiles * self.warps_down

    @property
    def columns(self) -> int:
        return CHUNK * self.chunks * self.warps_across

    @property
    def warps(self) -> int:
        return self.warps_down * self.warps_across

    def tiles(self, problem: Problem) -> int:
        return problem.tiles(self.rows, self.columns)

    def steps(self, problem: Problem) -> int:
        return blocks(problem.taps * problem.pixel_bytes // problem.groups, self.row_bytes)

    def shared_bytes(self, problem: Problem) -> int:
        raise NotImplementedError

    def _constants(self, problem: Problem) -> tuple[str, dict[str, int]]:
        raise NotImplementedError

    def _product_clocks(self, problem: Problem) -> float:
        """Of one step, at the card's full rate."""
        raise NotImplementedError

    def _costs(self, problem: Problem) -> Costs:
        raise NotImplementedError

    def _occupancy(self, problem: Problem) -> int:
        room = problem.device.multiprocessor_shared_bytes // (self.shared_bytes(problem) + RESERVED_SHARED_BYTES)
        return max(1, min(room, self.residents))

    def cost(self, problem: Problem) -> float:
        costs, area, steps = self._costs(problem), self.rows * self.columns, blocks(self.steps(problem), self.split)
        fragments = self.warps * (16 * self.row_tiles + CHUNK * self.chunks)
        traffic = (costs.fragment * fragments + costs.load * (self.rows + self.columns)) * self.row_bytes / 128
        step = costs.product * self._product_clocks(problem) + traffic + costs.warp * self.warps
        busy = steps * step + area * (costs.activation * problem.epilogue_clocks + costs.value)
        alone = steps * costs.latency / (self.stages - 1) + costs.start + costs.lone_warp * busy * 4 / self.warps
        occupancy, shares = self._occupancy(problem), blocks(self.steps(problem), steps)
        full, rest = divmod(blocks(self.tiles(problem) * shares, problem.device.multiprocessors), occupancy)
        waves = full * hypot(occupancy * busy, alone) + bool(rest) * hypot(rest * busy, alone)
        gather = 4200 + 0.1 * area * shares if shares > 1 else 0
        return (waves**3 + (0.85 * problem.memory_clocks) ** 3) ** (1 / 3) + gather + 3000

    def launch(self, problem: Problem, step: Step, context: LaunchContext, neighbours: Neighbours) -> Launch:
        conv = final_conv(step).conv
        layout, element = filter_layout(conv, step.inputs[0].padded_channels), step.inputs[0].dtype.bytes
        pieces = layout.channels * element // 16
        steps, scratch = blocks(problem.taps * pieces * 16, self.row_bytes), context.split_scratch[step.branch]
        taps, step_pieces = divmod(self.row_bytes // 16, pieces)
        counts = blocks(problem.output.channels, self.columns), pieces, conv.size[1], len(conv.weights) // conv.groups
        gemm = arguments.Gemm(
            *(context.filters[conv].address, neighbours.next_filters.address, scratch.partial_sums, scratch.arrivals),
            *(layout.rows, layout.pitch * element, neighbours.next_filters.bytes, steps, blocks(steps, self.split)),
            *(problem.pointwise, neighbours.backwards, conv.weights.shape[1]),
            *(step_pieces, taps % conv.size[1], taps // conv.size[1]),
            *map(Divisor.of, counts),
        )
        kernel, constants = self._constants(problem)
        module = context.module(
            kernel,
            WARPS_DOWN=self.warps_down,
            WARPS_ACROSS=self.warps_across,
            ROW_BYTES=self.row_bytes,
            RESIDENTS=self.residents,
            BF16X3=problem.bf16x3,
            **constants,
            **problem.epilogue_constants(self.row_tiles, self.chunks),
        )
        passed = context.map(step.inputs[0]), gemm, problem.window(), output_argument(problem, step, context)
        grid = self.tiles(problem), blocks(steps, gemm.steps_per_share)
        return Launch(module, kernel, grid, 32 * self.warps, passed, self.shared_bytes(problem))


class Mma(Gemm):
    def shared_bytes(self, problem: Problem) -> int:
        return (self.stages if problem.device.arch.async_copy else 2) * self.row_bytes * (self.rows + self.columns)

    def _constants(self, problem: Problem) -> tuple[str, dict[str, int]]:
        # L2 serves whole sectors of 32 bytes, and would serve each for two taps.
        return "conv_mma", {
            "STAGES": self.stages,
            "THROUGH_L1": problem.pixel_bytes < 32 and problem.taps > 1,
        }

    def _product_clocks(self, problem: Problem) -> float:
        products = self.rows * self.columns * self.row_bytes * (3 / 4 if problem.bf16x3 else 1 / 2)
        return products / problem.device.arch.mma_rate

    def _costs(self, problem: Problem) -> Costs:
        return BF16X3_COSTS if problem.bf16x3 else ASYNC_COSTS if problem.device.arch.async_copy else STAGED_COSTS


class Fma(Gemm):
    def shared_bytes(self, problem: Problem) -> int:
        return 2 * (self.row_bytes * (self.rows + self.columns) + 128)

    def _constants(self, problem: Problem) -> tuple[str, dict[str, int]]:
        return "conv_fma", {}

    def _product_clocks(self, problem: Problem) -> float:
        return self.rows * self.columns * self.row_bytes / 4 / problem.device.arch.fma_rate

    def _costs(self, problem: Problem) -> Costs:
        return FMA_COSTS


ASYNC_TILES = (
    Mma(4, 2, 4, 2, 64, 4, 1),
    Mma(2, 2, 4, 2, 64, 3, 2),
    Mma(2, 2, 4, 2, 64, 4, 2),
    Mma(2, 2, 3, 2, 128, 3, 2),
    Mma(4, 2, 2, 2, 128, 3, 1),  # where shared memory holds one block, that needs eight warps
    Mma(4, 1, 2, 2, 128, 3, 2),
    Mma(4, 1, 2, 2, 64, 3, 4),
    Mma(2, 2, 2, 2, 128, 3, 3),
    Mma(2, 2, 2, 2, 64, 3, 4),
    Mma(2, 4, 2, 1, 128, 4, 2),
    Mma(2, 2, 3, 1, 128, 4, 2),
    Mma(2, 2, 2, 1, 128, 4, 3),
    Mma(4, 1, 2, 1, 64, 4, 5),
    Mma(4, 1, 1, 1, 128, 5, 3),
    Mma(2, 2, 1, 1, 128, 6, 3),
)
STAGED_TILES = (
    Mma(2, 4, 4, 2, 64, 2, 1),
    Mma(4, 2, 3, 2, 64, 2, 1),
    Mma(2, 2, 4, 2, 64, 2, 2),
    Mma(4, 2, 2, 2, 128, 2, 1),
    Mma(2, 2, 3, 2, 64, 2, 2),
    Mma(4, 1, 3, 2, 64, 2, 2),
    Mma(4, 1, 2, 2, 64, 2, 3),
    Mma(4, 2, 2, 1, 128, 2, 2),
    Mma(2, 2, 3, 1, 128, 2, 2),
    Mma(2, 2, 2, 1, 128, 2, 3),
    Mma(2, 2, 2, 1, 128, 3, 2),
    Mma(4, 1, 2, 1, 64, 2, 4),
    Mma(4, 1, 1, 1, 128, 3, 3),
)
BF16X3_TILES = (
    Mma(4, 2, 2, 2, 128, 3, 1),
    Mma(4, 1, 2, 2, 64, 4, 3),
    Mma(4, 1, 1, 2, 128, 4, 3),
    Mma(4, 1, 2, 1, 64, 4, 5),
    Mma(4, 1, 1, 1, 128, 5, 3),
)
FMA_TILES = (
    Fma(2, 4, 4, 1, 64, 2, 1),  # a card with little bandwidth wants this largest one
    Fma(2, 2, 4, 1, 64, 2, 3),
    Fma(1, 4, 4, 1, 64, 2, 3),
    Fma(2, 2, 2, 1, 64, 2, 4),
    Fma(1, 4, 2, 1, 64, 2, 4),
    Fma(4, 1, 2, 1, 64, 2, 4),
    Fma(4, 1, 2, 1, 32, 2, 5),
)


def _tiles(problem: Problem) -> tuple[Gemm, ...]:
    if problem.dtype is DType.FP32:
        return FMA_TILES + BF16X3_TILES * problem.bf16x3
    return ASYNC_TILES if problem.device.arch.async_copy else STAGED_TILES


def variants(problem: Problem) -> Iterator[Gemm]:
    if problem.pixel_bytes % 16:
        return
    for tile in _tiles(problem):
        narrow_enough = tile.columns == CHUNK or (problem.groups == 1 and tile.columns < 2 * problem.output.channels)
        fits = tile.shared_bytes(problem) <= problem.device.arch.shared_bytes
        if not (narrow_enough and fits) or tile.row_tiles % problem.lines:
            continue
        yield tile
        for split in SPLITS:
            sums = tile.tiles(problem) * split * tile.rows * tile.columns
            room = tile.tiles(problem) * split <= tile.residents * problem.device.multiprocessors
            if (
                room
                and sums <= SplitScratch.capacity(problem.device)
                and tile.steps(problem) * tile.row_bytes >= 256 * split
            ):
                yield replace(tile, split=split)
