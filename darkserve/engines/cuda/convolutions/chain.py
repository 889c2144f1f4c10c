"""kernels/conv_chain.cu: a run of thin convolutions in one kernel."""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import pairwise
from math import hypot
from typing import NamedTuple

from darkserve.engines.cuda import arguments
from darkserve.engines.cuda.arch import DeviceProperties
from darkserve.engines.cuda.arguments import Divisor
from darkserve.engines.cuda.convolutions.problem import Neighbours, epilogue_clocks
from darkserve.engines.cuda.launch import RESERVED_SHARED_BYTES, Launch, LaunchContext, blocks, claimed_bytes
from darkserve.engines.cuda.layout import filter_layout
from darkserve.graph.dtype import VECTOR
from darkserve.graph.fused import Chain, is_depthwise, round_up
from darkserve.graph.ops import Pair
from darkserve.graph.plan import Life, Step, pack

PIECE_BYTES = 16  # one pixel of a plane
RESIDENT_WARPS = 16  # that a multiprocessor's registers hold
MOST_SUMS = 20  # tiles of 16 pixels by one plane, in a warp's registers
TILES = ((4, 4), (4, 8), (5, 10), (8, 8), (10, 10), (8, 16), (10, 20), (16, 16), (20, 20), (16, 32), (20, 40))


class LinkShape(NamedTuple):
    size: int
    depthwise: bool
    activation: str
    residual_activation: str | None
    sources: tuple[int, ...]
    residual: tuple[int, ...]
    targets: tuple[int, ...]


class ChainProblem(NamedTuple):
    device: DeviceProperties
    batch: int
    size: Pair  # of the map
    links: tuple[LinkShape, ...]
    planes: tuple[int, ...]  # of each segment
    upsamples: tuple[int, ...]  # of each input
    results: tuple[int, ...]

    @classmethod
    def of(cls, step: Step, context: LaunchContext) -> "ChainProblem":
        assert isinstance(step.op, Chain)
        _, height, width = step.outputs[0].shape
        links = tuple(
            LinkShape(op.conv.size[0], is_depthwise(op.conv), op.conv.activation, op.residual_activation, *segments)
            for op, *segments in step.op.links
        )
        planes = tuple(channels // VECTOR for channels in step.op.widths)
        upsamples = tuple(width // view.shape.width for view in step.inputs)
        return cls(context.device, context.batch, (height, width), links, planes, upsamples, step.op.results)

    def count(self, segments: Sequence[int]) -> int:
        """Their planes."""
        return sum(self.planes[segment] for segment in segments)

    @property
    def memory_clocks(self) -> float:
        planes = self.count(self.results) + sum(self.planes[k] / n**2 for k, n in enumerate(self.upsamples))
        moved = self.batch * self.size[0] * self.size[1] * planes * PIECE_BYTES
        return moved / self.device.memory_bytes_per_clock / self.device.multiprocessors


class Planes(NamedTuple):
    """This and the next two mirror the kernel's structures."""

    offset: int = 0
    step: int = 0
    planes: int = 0
    halo: int = 0

    def part(self, first: int, count: int) -> "Planes":
        return Planes(self.offset + first * self.step, self.step, count, self.halo)


class Link(NamedTuple):
    size: int
    depthwise: bool
    source_planes: int
    planes: int
    pitch: int
    filters: int
    bias: int


class Stage(NamedTuple):
    link: int
    first_plane: int
    first_source: int
    row_tiles: int
    columns: int
    first_warp: int
    target: Planes
    residual: Planes


class Part(NamedTuple):
    """Planes of a link's result that lie in one segment, and whose other operands, plane for plane, each do."""

    link: int
    first: int
    planes: int
    halo: int
    steps: int  # products of sixteen terms, for each result


class Outline(NamedTuple):
    """What a chain's layout needs, whatever the tile."""

    links: tuple[Link, ...]
    weight_bytes: int
    halos: tuple[int, ...]
    lives: tuple[tuple[int, int], ...]  # the first and the last link that need each segment
    parts: tuple[Part, ...]


@lru_cache(maxsize=4096)
def outline(problem: ChainProblem) -> Outline:
    links = []
    offset = 0
    for link in problem.links:
        depth = problem.count(link.sources)
        planes = problem.count(link.targets)
        pieces = link.size**2 * depth
        pitch = round_up(pieces, 2) + 1  # odd, so that eight rows fill all banks
        bias = offset + PIECE_BYTES * (pieces if link.depthwise else pitch * planes * VECTOR)
        links.append(Link(link.size, link.depthwise, depth, planes, pitch, offset, bias))
        offset = bias + 4 * planes * VECTOR

    halos = [0] * len(problem.planes)
    lives: dict[int, tuple[int, int]] = {}
    for number, link in reversed(list(enumerate(problem.links))):
        halo = max(halos[target] for target in link.targets)
        for segment in link.sources:
            halos[segment] = max(halos[segment], halo + link.size // 2)
        for segment in link.residual:
            halos[segment] = max(halos[segment], halo)
        for segment in link.sources + link.residual + link.targets:
            lives[segment] = number, lives.get(segment, (0, number))[1]
    end = len(links)
    lives |= {segment: (lives[segment][0], end) for segment in problem.results}
    lives |= dict.fromkeys(range(len(problem.upsamples)), (0, end))  # the next tile's arrive meanwhile

    parts = []
    for number, link in enumerate(problem.links):
        operands = link.targets, link.residual, link.sources if link.depthwise else ()
        bounds = sorted({problem.count(each[:k]) for each in operands for k in range(len(each) + 1)})
        steps = blocks(link.size**2 * (1 if link.depthwise else links[number].source_planes), 2)
        for first, stop in pairwise(bounds):
            parts.append(Part(number, first, stop - first, halos[_find(problem, link.targets, first)[0]], steps))
    return Outline(tuple(links), offset, tuple(halos), tuple(lives[k] for k in range(len(halos))), tuple(parts))


def _find(problem: ChainProblem, segments: Sequence[int], plane: int) -> tuple[int, int]:
    """Which of the segments has this plane of them all, and which of its own that is."""
    for segment in segments:
        if plane < problem.planes[segment]:
            return segment, plane
        plane -= problem.planes[segment]
    raise IndexError(plane)


class Share(NamedTuple):
    """How a stage is shared among the warps, and the clocks that this takes."""

    row_tiles: int
    columns: int
    works: int
    busy: float  # of the multiprocessor's units
    alone: float  # for a block that has them to itself


@lru_cache(maxsize=65536)
def _share(pixels: int, planes: int, steps: int, depthwise: bool, finish: float, warps: int, mma_rate: int) -> Share:
    """`finish` is the clocks that one result's epilogue takes."""

    def share(row_tiles: int, columns: int) -> Share:
        sums = row_tiles * columns
        works = blocks(pixels, 16 * row_tiles) * (planes // columns)
        loads = 4 * (sums + columns / 2 if depthwise else row_tiles + blocks(columns, 2))
        products = sums * 2048 / mma_rate
        epilogue = sums * 128 * (finish + 0.03) + 8 * row_tiles + 10
        busy = works * (steps * max(1.2 * loads, products) + epilogue)
        alone = blocks(works, warps) * (steps * max(24, 2 * loads, 4 * products) + 4 * epilogue + 150)
        return Share(row_tiles, columns, works, busy, alone)

    shapes = [(rows, n) for rows in (1, 2, 3, 4) for n in range(1, 11) if planes % n == 0 and rows * n <= MOST_SUMS]
    return min(
        (share(*shape) for shape in shapes), key=lambda each: hypot(each.busy * RESIDENT_WARPS / warps, each.alone)
    )


class Chained(NamedTuple):
    height: int
    width: int
    warps: int

    def _pixels(self, halo: int) -> int:
        return (self.height + 2 * halo) * (self.width + 2 * halo)

    def _counts(self, problem: ChainProblem) -> tuple[int, int, int]:
        """Tiles across, down, and in all."""
        across = blocks(problem.size[1], self.width)
        down = blocks(problem.size[0], self.height)
        return across, down, across * down * problem.batch

    def segments(self, problem: ChainProblem) -> tuple[list[Planes], int]:
        """Where each lies, and the bytes of shared memory in all."""
        return _segments(problem, self.height, self.width)

    def _residents(self, problem: ChainProblem) -> int:
        room = problem.device.multiprocessor_shared_bytes // (self.segments(problem)[1] + RESERVED_SHARED_BYTES)
        return max(1, min(room, RESIDENT_WARPS // self.warps))

    def _shares(self, problem: ChainProblem) -> Iterator[Share]:
        for part in outline(problem).parts:
            link = problem.links[part.link]
            work = part.planes, part.steps, link.depthwise, epilogue_clocks(link.activation, link.residual_activation)
            yield _share(self._pixels(part.halo), *work, self.warps, problem.device.arch.mma_rate)

    def cost(self, problem: ChainProblem) -> float:
        """The constants are fitted to whole networks, where a chain must first fetch its filters and its long code."""
        plan = outline(problem)
        shares = list(self._shares(problem))
        pieces = sum(problem.planes[k] * self._pixels(plan.halos[k]) for k in range(len(problem.upsamples)))
        pieces += problem.count(problem.results) * self._pixels(0)
        busy = 0.76 * sum(share.busy for share in shares) + 0.035 * pieces
        alone = 0.87 * sum(share.alone for share in shares) + 2 * pieces / self.warps
        tiles = blocks(self._counts(problem)[2], problem.device.multiprocessors)
        residents = min(tiles, self._residents(problem))
        work = tiles / residents * hypot(residents * busy, alone)
        start = plan.weight_bytes / 45 + 300 * len(problem.links) + 4000
        return hypot(work, 1.95 * problem.memory_clocks) + start

    def _tables(self, problem: ChainProblem) -> tuple[list[Planes], list[Stage]]:
        """The stages' sources, and the stages."""
        segments, _ = self.segments(problem)
        sources: list[Planes] = []
        stages = []
        works = 0

        def planes_of(operand: Sequence[int], part: Part) -> Planes:
            segment, first = _find(problem, operand, part.first)
            return segments[segment].part(first, part.planes)

        for part, share in zip(outline(problem).parts, self._shares(problem), strict=True):
            link = problem.links[part.link]
            maps = planes_of(link.targets, part), planes_of(link.residual, part) if link.residual else Planes()
            shape = share.row_tiles, share.columns, works % self.warps
            stages.append(Stage(part.link, part.first, len(sources), *shape, *maps))
            sources += [planes_of(link.sources, part)] if link.depthwise else [segments[k] for k in link.sources]
            works += share.works
        return sources, stages

    def launch(self, problem: ChainProblem, step: Step, context: LaunchContext, neighbours: Neighbours) -> Launch:
        assert isinstance(step.op, Chain)
        segments, shared_bytes = self.segments(problem)
        sources, stages = self._tables(problem)
        inputs = len(step.inputs)
        residents = self._residents(problem)
        readers = (k for k, link in enumerate(problem.links) if min(link.sources + link.residual) < inputs)
        module = context.module(
            "conv_chain",
            TILE_HEIGHT=self.height,
            TILE_WIDTH=self.width,
            WARPS=self.warps,
            RESIDENTS=residents,
            LAST_READER=max(readers),
            INPUTS=tuple(segments[:inputs]),
            UPSAMPLES=problem.upsamples,
            OUTPUTS=tuple(segments[k] for k in problem.results),
            LINKS=outline(problem).links,
            SOURCES=tuple(sources),
            STAGES=tuple(stages),
            activation=tuple(link.activation for link in problem.links),
            residual_activation=tuple(link.residual_activation or "linear" for link in problem.links),
        )
        weights = []
        for link in step.op.links:
            conv = link.op.conv
            pitch = 0 if is_depthwise(conv) else filter_layout(conv, VECTOR * problem.count(link.sources)).pitch
            weights.append(arguments.LinkWeights(context.filters[conv].address, context.table(conv), pitch))
        across, down, tiles = self._counts(problem)
        argument = arguments.chain_type(inputs, len(step.outputs), len(weights))(
            tuple(map(context.map, step.inputs)),
            tuple(map(context.map, step.outputs)),
            tuple(weights),
            context.overflow,
            tiles,
            neighbours.backwards,
            Divisor.of(across),
            Divisor.of(down),
        )
        device = context.device
        grid = min(tiles, residents * device.multiprocessors)
        if tiles > grid:
            shared_bytes = claimed_bytes(device, shared_bytes, residents)
        return Launch(module, "conv_chain", (grid,), 32 * self.warps, (argument,), shared_bytes)


@lru_cache(maxsize=16384)
def _segments(problem: ChainProblem, height: int, width: int) -> tuple[list[Planes], int]:
    plan = outline(problem)
    steps = []
    for planes, halo in zip(problem.planes, plan.halos, strict=True):
        skew = {2: 4, 4: 2}.get(planes, 1)  # so that the pieces of neighbouring pixels fill all banks
        steps.append(PIECE_BYTES * (round_up((height + 2 * halo) * (width + 2 * halo) - skew) + skew))
    offsets, total = pack({k: Life(step * problem.planes[k], *plan.lives[k]) for k, step in enumerate(steps)})
    found = [
        Planes(plan.weight_bytes + offsets[k], step, problem.planes[k], plan.halos[k]) for k, step in enumerate(steps)
    ]
    return found, plan.weight_bytes + total


def variants(problem: ChainProblem) -> Iterator[Chained]:
    for height, width in TILES:
        if Chained(height, width, 0).segments(problem)[1] > problem.device.arch.shared_bytes:
            return
        for warps in 8, 16:
            yield Chained(height, width, warps)
        if height >= problem.size[0] and width >= problem.size[1]:
            return
