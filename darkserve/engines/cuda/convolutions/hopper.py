"""kernels/conv_hopper.cu: dense convolutions on wgmma and TMA."""

from collections.abc import Iterator
from typing import NamedTuple

from darkserve.engines.cuda.arguments import Divisor, Schedule
from darkserve.engines.cuda.convolutions.problem import Neighbours, Problem, final_conv, output_argument
from darkserve.engines.cuda.launch import RESERVED_SHARED_BYTES, Launch, LaunchContext, TensorMap, blocks
from darkserve.engines.cuda.layout import CHUNK, filter_layout
from darkserve.graph.plan import Step

MAX_STAGES = 16
BARRIER_BYTES = 512
CONSUMER_REGISTERS = {2: 232, 3: 160, 4: 112}  # by the number of consumer warp groups, if the producers give theirs up
PRODUCTS_PER_CLOCK = 2048
NARROWEST_PRODUCT = 80  # columns; with fewer, reading the pixels from shared memory takes as long
L2_BYTES_PER_CLOCK = 80


class Hopper(NamedTuple):
    groups: int  # warp groups in a consumer, each with 64 rows of every row tile
    row_tiles: int
    columns: int
    consumers: int = 1
    residents: int = 1  # blocks on a multiprocessor; with two, the next kernel can start beside this one
    split: int = 1

    @property
    def rows(self) -> int:
        return 64 * self.groups * self.row_tiles

    def registers(self, problem: Problem) -> int:
        """What a consumer claims from the producers, or 0 where it needs no more than two residents leave it."""
        wide = self.columns * self.row_tiles > 64 if problem.bf16x3 else self.columns > 128
        claims = self.consumers > 1 or self.groups > 2 or (wide and self.groups > 1)
        return CONSUMER_REGISTERS[self.groups * self.consumers] if claims else 0

    def _tiles(self, problem: Problem) -> int:
        return problem.tiles(self.rows, self.columns)

    def _clusters(self, problem: Problem) -> int:
        room = problem.device.multiprocessors * self.residents
        return self._tiles(problem) if self.split > 1 else min(self._tiles(problem), room)

    def _ring(self, problem: Problem) -> tuple[int, int]:
        """The number of stages, and the bytes of each."""
        stage, room = 2 * _depth(problem) * (self.rows + self.columns), problem.device.arch.shared_bytes
        room = (room + RESERVED_SHARED_BYTES) // self.residents - RESERVED_SHARED_BYTES
        steps = blocks(_steps(problem), self.split) * blocks(self._tiles(problem), self._clusters(problem))
        for_shares = blocks(4 * self.rows * self.columns, stage) if self.split > 1 else 2
        return max(min((room - BARRIER_BYTES) // stage, MAX_STAGES, steps), for_shares), stage

    def accepts(self, problem: Problem) -> bool:
        sums = self.row_tiles * self.columns // 2 * (1 + problem.residual_bytes / 4)
        if problem.bf16x3:  # the partial sums, and two stages of pixels
            sums = self.row_tiles * (self.columns + _depth(problem) // 2) - 12
        registers = self.registers(problem) or (168, 96)[self.groups - 1]
        narrow_enough = self.columns == CHUNK or self.columns < 2 * problem.output.channels
        if self.registers(problem) and self.residents > 1:
            return False
        if self.row_tiles % problem.lines or sums + 32 > registers or not narrow_enough:
            return False
        one_wave = self._tiles(problem) * self.split <= self.residents * problem.device.multiprocessors
        return self.split == 1 or (one_wave and _steps(problem) >= 2 * self.split)

    def cost(self, problem: Problem) -> float:
        """The constants are fitted to what benchmarks/variants.py measures."""
        depth, area, room = _depth(problem), self.rows * self.columns, problem.device.multiprocessors
        products = self.rows * max(self.columns, NARROWEST_PRODUCT) * depth / PRODUCTS_PER_CLOCK
        products *= 1.5 if problem.bf16x3 else 1  # three products for two bf16 elements
        loads = 2 * depth * (self.rows + self.columns) / L2_BYTES_PER_CLOCK
        multiply = blocks(_steps(problem), self.split) * max(products, loads, 190)
        finish = 0.7 * area * problem.epilogue_clocks / self.split
        count = self._tiles(problem) * self.split
        turns: float = blocks(count, room if self.split <= 2 else room * 4 // 5)  # large clusters leave gaps
        if self.residents > 1 and 2 * count > room:
            turns = max(turns, 1.4)  # some blocks land side by side
        each = max(multiply, finish, (multiply + finish + 500) / (self.residents * self.consumers))
        busy = (turns - 1) * each + multiply + finish + 500 + (2100 + 0.23 * area if self.split > 1 else 0)
        memory = 0.6 * problem.memory_clocks
        return (max(busy, memory) + 0.65 * min(busy, memory) + 2900) * (1.45 if problem.bf16x3 else 1)

    def launch(self, problem: Problem, step: Step, context: LaunchContext, neighbours: Neighbours) -> Launch:
        conv, depth = final_conv(step).conv, _depth(problem)
        layout, (stages, stage_bytes) = filter_layout(conv, problem.padded_channels), self._ring(problem)
        pixels = _pixel_map(problem, step, context, (depth, self.rows // problem.lines))
        box = depth, self.columns
        pitch = layout.pitch * problem.input_dtype.bytes
        filters = TensorMap(context.filters[conv].address, (pitch // 2, layout.rows), (pitch,), box)
        counts = (
            self.split,
            blocks(problem.output.channels, self.columns),
            blocks(_tap_depth(problem), depth),
            conv.size[1],
        )
        schedule = Schedule(
            *neighbours.next_filters,
            *(
                stages,
                self._tiles(problem),
                _steps(problem),
                _tap_depth(problem),
                problem.pointwise,
                neighbours.backwards,
            ),
            *map(Divisor.of, counts),
        )
        module = context.module(
            "conv_hopper",
            GROUPS=self.groups,
            CONSUMERS=self.consumers,
            ROW_BYTES=2 * depth,
            BF16X3=problem.bf16x3,
            SPLIT_K=self.split > 1,
            REGISTERS=self.registers(problem),
            **problem.epilogue_constants(self.row_tiles, self.columns // CHUNK),
        )
        arguments = pixels, filters, schedule, problem.window(), output_argument(problem, step, context)
        grid, threads = (
            (self._clusters(problem) * self.split,),
            128 * self.groups * self.consumers + (128 if self.registers(problem) else 64),
        )
        return Launch(module, "conv_hopper", grid, threads, arguments, stages * stage_bytes + BARRIER_BYTES, self.split)


def _tap_depth(problem: Problem) -> int:
    """Depths count the fp16 elements that TMA takes any tensor for."""
    return problem.pixel_bytes // 2


def _depth(problem: Problem) -> int:
    """Of a stage: the most that leaves little of the last stage of a tap empty."""
    return min(
        (64, 32) if problem.bf16x3 else (64, 32, 16),
        key=lambda depth: blocks(_tap_depth(problem), depth) * (depth + 16),
    )


def _steps(problem: Problem) -> int:
    return problem.taps * blocks(_tap_depth(problem), _depth(problem))


def _window_stride(problem: Problem) -> tuple[int, int]:
    return problem.stride[1], problem.stride[0] * problem.lines


def _corners(problem: Problem) -> tuple[tuple[int, int], tuple[int, int]]:
    (height, width), (step_x, step_y), (pad_y, pad_x) = problem.row_space, _window_stride(problem), problem.padding
    last_x, last_y = (width - 1) * step_x - pad_x, (height - 1) * step_y - pad_y
    return (-pad_x, -pad_y), (last_x - (problem.input.width - 1), last_y - (problem.input.height - 1))


def _pixel_map(problem: Problem, step: Step, context: LaunchContext, box: tuple[int, int]) -> TensorMap:
    source = step.inputs[0]
    (channels, height, width), address, pixel = (
        source.shape,
        context.address(source),
        source.stride * source.dtype.bytes,
    )
    channels = blocks(channels * source.dtype.bytes, 2)
    if problem.pointwise:
        return TensorMap(address, (channels, problem.rows), (pixel,), box)
    sizes, strides = (channels, width, height, context.batch), (pixel, pixel * width, pixel * width * height)
    return TensorMap(address, sizes, strides, box, _corners(problem), _window_stride(problem))


LARGE_TILES = (
    Hopper(1, 2, 128, consumers=2),
    Hopper(1, 2, 128, consumers=3),
    Hopper(1, 3, 128, consumers=2),
    Hopper(2, 1, 128, consumers=2),
    Hopper(1, 1, 128, consumers=4),
    Hopper(2, 1, 256),
    Hopper(1, 4, 64, consumers=2),
    Hopper(1, 2, 64, consumers=3),
    Hopper(1, 2, 32, consumers=4),
)
# For layers of 65 to 96 filters, such as the classes' branch of a head.
TILES_OF_96 = (
    Hopper(1, 2, 96, consumers=3),
    Hopper(1, 3, 96, consumers=2),
    Hopper(1, 1, 96, consumers=4),
    Hopper(1, 1, 96, residents=2),
)
BF16X3_TILES = (
    Hopper(2, 1, 128),
    Hopper(3, 1, 128),
    Hopper(2, 2, 64),
    Hopper(4, 1, 64),
    Hopper(1, 1, 128, consumers=2),
    Hopper(1, 2, 64, consumers=2),
    Hopper(2, 1, 64, consumers=2),
    Hopper(1, 1, 64, consumers=4),
    Hopper(2, 1, 32, consumers=2),
    Hopper(1, 2, 32, consumers=3),
)
SMALL_TILES = tuple(
    Hopper(groups, row_tiles, columns, residents=residents, split=split)
    for groups, row_tiles, columns in ((1, 1, 32), (1, 1, 64), (1, 1, 128), (2, 1, 64), (2, 1, 128), (1, 2, 64))
    for residents in (1, 2)
    for split in (1, 2, 3, 4, 6)
)


def variants(problem: Problem) -> Iterator[Hopper]:
    if not problem.device.arch.wgmma or problem.groups > 1 or problem.pixel_bytes % 16:
        return
    if problem.bf16x3 and problem.taps > 1 and problem.pixel_bytes % 64:  # a tap must start a slice of split weights
        return
    # The limits of TMA's im2col mode.
    reach = max(problem.size) * problem.dilation + problem.stride[0]
    if (
        max(_window_stride(problem)) <= 8
        and reach < 128
        and all(abs(n) < 128 for corner in _corners(problem) for n in corner)
    ):
        large: tuple[Hopper, ...] = BF16X3_TILES if problem.bf16x3 else LARGE_TILES
        if 64 < problem.output.channels <= 96 and not problem.bf16x3:
            large += TILES_OF_96
        yield from (tile for tile in dict.fromkeys(large + SMALL_TILES) if tile.accepts(problem))
