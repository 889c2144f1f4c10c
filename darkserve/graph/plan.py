"""Where each value lies in one arena, channels last, and the steps that fill it. Plain data, for any batch size."""

from bisect import insort
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import count
from typing import NamedTuple

from darkserve.graph.dtype import VECTOR, DType
from darkserve.graph.fused import AlignedConcat, FusedConv, PoolPyramid, convolutions, is_depthwise, round_up
from darkserve.graph.graph import Graph
from darkserve.graph.ops import Concat, Op, Shape, Slice

ALIGNMENT = 256  # bytes: buffers start on a cache line
NARROW = 4  # the channel stride of an image that only small dense convolutions read
NARROW_TAPS = 128
BRANCHES = 3  # that may run at once: the main one, and one for each of the two parts of a head


class View(NamedTuple):
    """Channel c of the batch's pixel p is value `p * stride + start + c`, counted from byte `offset * batch`.

    Whoever writes a view fills all its `padded_channels`, the padding with any finite value, so that a reader may
    take whole vectors and give the padding no weight.
    """

    offset: int
    stride: int
    start: int
    padded_channels: int
    shape: Shape
    dtype: DType
    buffer: int  # its number; buffers at one offset take turns

    @property
    def stop(self) -> int:
        return self.start + self.padded_channels

    def overlaps(self, other: "View") -> bool:
        return self.buffer == other.buffer and self.start < other.stop and other.start < self.stop


class Step(NamedTuple):
    """One kernel. With several outputs, each takes the next `padded_channels` of the result."""

    op: Op
    inputs: tuple[View, ...]
    outputs: tuple[View, ...]
    layer: int
    branch: int = 0  # the steps of one run in order. The main one, 0, needs no step of another.


class Plan(NamedTuple):
    input: View
    steps: tuple[Step, ...]
    outputs: tuple[View, ...]
    size: int  # bytes for each image
    dtype: DType  # of its floats


class Life(NamedTuple):
    """Some bytes, and the first and the last step that need them."""

    size: int
    first: int
    last: int


def input_channels(graph: Graph) -> int:
    """Padding three channels to eight would double the bytes that the first layer reads."""

    def reads_narrow(index: int) -> bool:
        node = graph.nodes[index] if index < len(graph.nodes) else None
        if node is None or not convolutions(node.op) or 0 in node.inputs[1:]:
            return False
        conv = convolutions(node.op)[0]
        return conv.groups == 1 and conv.size[0] * conv.size[1] <= NARROW_TAPS

    channels = graph.input_shape.channels
    return NARROW if channels <= NARROW and all(map(reads_narrow, graph.readers[0])) else round_up(channels)


class _Planner:
    def __init__(self, graph: Graph, floats: DType) -> None:
        self.graph, self.floats = graph, floats
        self.inside: dict[int, tuple[int, int]] = {}  # value: the value that it is a view of, and from which channel
        self.shared_out = {index for index in range(len(graph.nodes)) if self._is_shared_out(index)}
        for index, node in enumerate(graph.nodes):
            if isinstance(node.op, Slice) and node.inputs[0] not in self.shared_out and node.op.start % VECTOR == 0:
                self.inside[index] = node.inputs[0], node.op.start
            for value, start, padded in self._parts(index):
                if value and value not in self.inside and start % VECTOR == padded % VECTOR == 0:
                    self.inside[value] = index, start

    def _readers(self, index: int) -> list[int]:
        """With slices in the order of their channels."""
        nodes = self.graph.nodes
        return sorted(self.graph.readers[index], key=lambda reader: getattr(nodes[reader].op, "start", 0))

    def _is_shared_out(self, index: int) -> bool:
        """Whether a kernel can write this value as the slices that are all that anyone reads of it."""
        node = self.graph.nodes[index]
        if isinstance(node.op, PoolPyramid):
            return True
        if not isinstance(node.op, FusedConv) or is_depthwise(node.op.conv) or index in self.graph.outputs:
            return False
        match [self.graph.nodes[reader].op for reader in self._readers(index)]:
            case [Slice(start=0, stop=middle), Slice(start=start, stop=node.shape.channels)]:
                return start == round_up(middle, node.dtype.vector)
        return False

    def _parts(self, index: int) -> list[tuple[int, int, int]]:
        """Each input of a concatenation, with its first channel there and the channels that it must fill."""
        node, starts = self.graph.nodes[index], [0]
        if not isinstance(node.op, Concat | AlignedConcat):
            return []
        for value in node.inputs[:-1]:
            channels = self.graph.nodes[value].shape.channels
            starts.append(starts[-1] + (round_up(channels) if isinstance(node.op, AlignedConcat) else channels))
        stops = [*starts[1:], round_up(node.shape.channels, node.dtype.vector)]
        return [(value, start, stop - start) for value, start, stop in zip(node.inputs, starts, stops, strict=True)]

    def view(self, value: int) -> View:
        shape, dtype = self.graph.nodes[value].shape, self.graph.nodes[value].dtype
        dtype = self.floats if dtype is DType.FP32 else dtype
        padded = round_up(shape.channels, dtype.vector) if value else input_channels(self.graph)
        if value in self.inside:
            outer, start = self.inside[value]
            around = self.view(outer)
            return around._replace(start=around.start + start, padded_channels=padded, shape=shape)
        return View(0, padded, 0, padded, shape, dtype, buffer=value)

    def steps(self, index: int) -> list[Step]:
        """What must run for one node: nothing for a view, and a copy for each part of a route that lies elsewhere."""
        node = self.graph.nodes[index]
        if isinstance(node.op, Slice) and (node.op.start % VECTOR == 0 or node.inputs[0] in self.shared_out):
            return []
        if parts := self._parts(index):
            whole = self.view(index)
            copies = []
            for value, start, padded in parts:
                if self.inside.get(value) != (index, start):
                    part = self.view(value)
                    target = whole._replace(start=whole.start + start, padded_channels=padded, shape=part.shape)
                    copies.append(Step(Slice(0, part.shape.channels), (part,), (target,), node.layer))
            return copies
        outputs = self._readers(index) if index in self.shared_out else (index,)
        return [Step(node.op, tuple(map(self.view, node.inputs)), tuple(map(self.view, outputs)), node.layer)]


def make_plan(graph: Graph, floats: DType = DType.FP32) -> Plan:
    planner = _Planner(graph, floats)
    steps = [step for index in range(1, len(graph.nodes)) for step in planner.steps(index)]
    outputs = tuple(map(planner.view, graph.outputs))
    return allocate(Plan(planner.view(0), _in_branches(_needed(steps, outputs)), outputs, 0, floats))


def _needed(steps: Sequence[Step], outputs: Sequence[View]) -> list[Step]:
    """Without those whose results nothing reads, such as a part of a route that is sliced away."""
    read = list(outputs)
    kept = []
    for step in reversed(steps):
        if any(view.overlaps(other) for view in step.outputs for other in reversed(read)):
            kept.append(step)
            read += step.inputs
    return kept[::-1]


def dependencies(steps: Sequence[Step]) -> list[set[int]]:
    """For each step, the numbers of those that write what it reads."""
    writers: dict[int, list[tuple[int, View]]] = defaultdict(list)
    found = []
    for number, step in enumerate(steps):
        found.append({k for view in step.inputs for k, written in writers[view.buffer] if written.overlaps(view)})
        for view in step.outputs:
            writers[view.buffer].append((number, view))
    return found


def _in_branches(steps: Sequence[Step]) -> tuple[Step, ...]:
    """The main branch is all that the last step needs. The rest run beside it, as early as their inputs allow."""
    needs = dependencies(steps)
    serves: dict[int, int] = {}  # for each step, the last result that needs it; results are counted from the end
    results = count()
    for number in reversed(range(len(steps))):
        if number not in serves:
            serves[number] = next(results)
        for source in needs[number]:
            serves[source] = min(serves[number], serves.get(source, len(steps)))
    ready: list[int] = []  # the last main step that each needs
    for number in range(len(steps)):
        ready.append(max((ready[source] for source in needs[number]), default=-1) if serves[number] else number)
    order = sorted(range(len(steps)), key=lambda number: (ready[number], serves[number]))
    return tuple(steps[k]._replace(branch=1 + (serves[k] - 1) % (BRANCHES - 1) if serves[k] else 0) for k in order)


def allocate(plan: Plan) -> Plan:
    """Gives each buffer its offset. Buffers whose lives do not overlap share memory."""
    end = len(plan.steps)
    uses = [(plan.input, 0)]
    uses += [(view, end) for view in (plan.input, *plan.outputs)]  # the input stays, so that a plan can be replayed
    for number, step in enumerate(plan.steps):
        uses += [(view, number) for view in step.inputs + step.outputs]
        if step.branch:  # nothing says when such a step is over
            uses += [(view, end) for view in step.inputs + step.outputs]
    lives: dict[int, Life] = {}
    for view, number in uses:
        size = round_up(view.stride * view.shape.height * view.shape.width * view.dtype.bytes, ALIGNMENT)
        life = lives.get(view.buffer, Life(size, number, number))
        lives[view.buffer] = Life(size, min(life.first, number), max(life.last, number))
    offsets, total = pack(lives)

    def placed(views: Iterable[View]) -> tuple[View, ...]:
        return tuple(view._replace(offset=offsets[view.buffer]) for view in views)

    steps = tuple(step._replace(inputs=placed(step.inputs), outputs=placed(step.outputs)) for step in plan.steps)
    return Plan(placed([plan.input])[0], steps, placed(plan.outputs), total, plan.dtype)


def pack(lives: Mapping[int, Life]) -> tuple[dict[int, int], int]:
    """Largest first, each at the lowest offset that is free for its whole life. Returns the offsets and the total."""
    placed: list[tuple[int, Life]] = []
    offsets = {}
    for key, life in sorted(lives.items(), key=lambda item: -item[1].size):
        offset = 0
        for start, other in placed:
            if other.first <= life.last and life.first <= other.last and start < offset + life.size:
                offset = max(offset, start + other.size)
        insort(placed, (offset, life))
        offsets[key] = offset
    return offsets, max(start + life.size for start, life in placed)
