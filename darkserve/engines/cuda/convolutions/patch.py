"""kernels/conv_patch.cu: a 3x3 convolution of few channels, alone or with the convolution before it."""

from collections.abc import Iterator
from typing import NamedTuple

from darkserve.engines.cuda.arguments import Divisor, Patches
from darkserve.engines.cuda.convolutions.problem import Neighbours, Problem, final_conv, output_argument
from darkserve.engines.cuda.launch import RESERVED_SHARED_BYTES, Launch, LaunchContext, blocks, claimed_bytes
from darkserve.engines.cuda.layout import CHUNK, filter_layout
from darkserve.graph.dtype import VECTOR, DType
from darkserve.graph.fused import ConvPair, is_thin_3x3, round_up
from darkserve.graph.plan import Step

PATCH_WIDTH = 8


class Patch(NamedTuple):
    groups: int
    row_tiles: int

    def _counts(self, problem: Problem) -> tuple[int, int, int]:
        """Patches across, down, and in all."""
        height, width = problem.row_space
        across, down = blocks(width, PATCH_WIDTH), blocks(height, 8 * self.row_tiles // problem.lines)
        return across, down, across * down * problem.batch

    def _halo(self, problem: Problem) -> tuple[int, int]:
        return (8 * self.row_tiles - 1) * problem.stride[0] + 3, (PATCH_WIDTH - 1) * problem.stride[0] + 3

    def shared_bytes(self, problem: Problem) -> int:
        (height, width), first = self._halo(problem), problem.first
        skew = 1 if problem.elements == 64 else 2
        elements = problem.elements * (round_up(height * width - skew) + skew)
        if first:
            height, width = ((side - 1) * first.stride + first.size for side in (height, width))
            elements += round_up(height * width * first.padded_channels, VECTOR)
        return 2 * (9 * problem.elements * round_up(problem.output.channels, CHUNK) + self.groups * elements)

    def _residents(self, problem: Problem) -> int:
        """Blocks on a multiprocessor, whose registers hold four warp groups."""
        room = problem.device.multiprocessor_shared_bytes // (self.shared_bytes(problem) + RESERVED_SHARED_BYTES)
        return (
            1 if problem.device.arch.wgmma else max(1, min(room, 4 // self.groups, 8 // self.groups // self.row_tiles))
        )

    def _claimed_bytes(self, problem: Problem) -> int:
        device, residents, needed = problem.device, self._residents(problem), self.shared_bytes(problem)
        long_lived = self._counts(problem)[2] > 2 * self.groups * residents * device.multiprocessors
        return claimed_bytes(device, needed, residents) if long_lived and self.groups * residents < 4 else needed

    def cost(self, problem: Problem) -> float:
        (height, width), columns = self._halo(problem), round_up(problem.output.channels, CHUNK)
        products = self.row_tiles * 9 * problem.elements * 3  # shared memory is the limit, whatever the columns
        if not (arch := problem.device.arch).wgmma:
            rate = min(arch.mma_rate, 2048 / (1 / self.row_tiles + 16 / columns) / 2)
            products = round(self.row_tiles * 9 * problem.elements * 64 * columns / rate)
        finish = 64 * self.row_tiles * columns * problem.epilogue_clocks
        finish += height * width * problem.elements * (0.12 if problem.first else 0.02)
        patches = blocks(self._counts(problem)[2], problem.device.multiprocessors)
        rounds = blocks(patches, self.groups * self._residents(problem))
        busy = max(patches * max(products, finish), rounds * (products + 2 * finish + 1000))
        return problem.cost_scale * (max(busy, problem.memory_clocks) + 0.15 * min(busy, problem.memory_clocks) + 5000)

    def launch(self, problem: Problem, step: Step, context: LaunchContext, neighbours: Neighbours) -> Launch:
        conv, first = final_conv(step).conv, problem.first
        layout, (across, down, count) = filter_layout(conv, problem.padded_channels), self._counts(problem)
        pitch = context.elements(step.inputs[0], layout.pitch)
        patches = Patches(context.filters[conv].address, filter_count=layout.rows, pitch=pitch, count=count)
        patches.height, patches.width = problem.input[1:]
        patches.backwards, patches.across, patches.down = neighbours.backwards, Divisor.of(across), Divisor.of(down)
        if isinstance(step.op, ConvPair):
            before = step.op.first
            patches.first_filters, patches.first_bias = context.filters[before].address, context.table(before)
            patches.first_pitch = filter_layout(before, step.inputs[0].padded_channels).pitch
            patches.first_before_y, patches.first_before_x = before.padding
        module = context.module(
            "conv_patch",
            GROUPS=self.groups,
            RESIDENTS=self._residents(problem),
            WGMMA_PRODUCTS=problem.device.arch.wgmma,
            CHANNELS=problem.elements,
            STRIDE=problem.stride[0],
            FIRST_SIZE=first.size if first else 0,
            FIRST_STRIDE=first.stride if first else 1,
            FIRST_CHANNELS=first.padded_channels if first else VECTOR,
            first_activation=first.activation if first else "linear",
            **problem.epilogue_constants(self.row_tiles, blocks(problem.output.channels, CHUNK)),
        )
        arguments = context.map(step.inputs[0]), patches, problem.window(), output_argument(problem, step, context)
        grid = (min(count, context.device.multiprocessors * self._residents(problem)),)
        return Launch(module, "conv_patch", grid, 128 * self.groups, arguments, self._claimed_bytes(problem))


SHAPES = (Patch(4, 2), Patch(4, 1), Patch(3, 2), Patch(2, 1))
MMA_SHAPES = (*SHAPES, Patch(2, 4), Patch(2, 2), Patch(1, 2), Patch(1, 1))  # for less shared memory


def variants(problem: Problem) -> Iterator[Patch]:
    if problem.dtype is not DType.FP16 or problem.groups > 1 or problem.dilation > 1:
        return
    wgmma = problem.device.arch.wgmma
    most = 96 if wgmma and problem.elements % 32 else 64  # TMA is slow to gather pixels of such a width
    if is_thin_3x3(problem.size, problem.stride, problem.elements, problem.output.channels, most):
        for shape in SHAPES if wgmma else MMA_SHAPES:
            if shape.row_tiles % problem.lines == 0 and shape.shared_bytes(problem) <= problem.device.arch.shared_bytes:
                yield shape
