"""Runs of convolutions on maps of one size, as one step. The maps between them need not reach memory."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import pairwise

from darkserve.graph.dtype import VECTOR, DType
from darkserve.graph.fused import Chain, FusedConv, Link, is_depthwise
from darkserve.graph.ops import Shape
from darkserve.graph.plan import Plan, Step, View, allocate


def can_link(step: Step) -> bool:
    """Whether the step is an fp16 convolution that keeps its map's size, and writes it as it is."""
    if not isinstance(step.op, FusedConv) or step.op.resample:
        return False
    conv = step.op.conv
    reach = conv.padding[0]
    centred = conv.size == (2 * reach + 1, 2 * reach + 1) and conv.padding[1] == reach
    plain = conv.stride == (1, 1) and conv.dilation == 1 and (conv.groups == 1 or is_depthwise(conv))
    views = step.inputs + step.outputs
    return centred and plain and all(view.dtype is DType.FP16 and not view.padded_channels % VECTOR for view in views)


class Linker:
    """Makes chains of a plan's steps."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self._reads: dict[int, list[tuple[int, View]]] = defaultdict(list)  # of each buffer, and by which step
        for number, views in enumerate([*(step.inputs for step in plan.steps), plan.outputs]):
            for view in views:
                self._reads[view.buffer].append((number, view))

    def step(self, span: range) -> Step:
        """One step in place of these, which all `can_link`, and have one branch and one size of map."""
        steps = self.plan.steps[span.start : span.stop]
        bounds: dict[int, set[int]] = defaultdict(set)
        for view in (view for step in steps for view in step.inputs + step.outputs):
            bounds[view.buffer] |= {view.start, view.stop}

        def segments(views: Iterable[View]) -> list[View]:
            return [
                _part(view, start, stop)
                for view in views
                for start, stop in pairwise(sorted(n for n in bounds[view.buffer] if view.start <= n <= view.stop))
            ]

        written = segments(view for step in steps for view in step.outputs)
        read = dict.fromkeys(segments(view for step in steps for view in step.inputs))
        inputs = [segment for segment in read if segment not in written]
        outputs = [segment for segment in written if self._is_read_after(segment, span)]
        numbers = {segment: number for number, segment in enumerate(inputs + written)}

        def numbered(views: Iterable[View]) -> tuple[int, ...]:
            return tuple(numbers[segment] for segment in segments(views))

        links = []
        for step in steps:
            assert isinstance(step.op, FusedConv)
            links.append(Link(step.op, numbered(step.inputs[:1]), numbered(step.inputs[1:]), numbered(step.outputs)))
        chain = Chain(tuple(links), tuple(segment.padded_channels for segment in numbers), numbered(outputs))
        return Step(chain, tuple(inputs), tuple(outputs), steps[0].layer, steps[0].branch)

    def _is_read_after(self, segment: View, span: range) -> bool:
        return any(number >= span.stop and view.overlaps(segment) for number, view in self._reads[segment.buffer])

    def linked(self, spans: Sequence[range]) -> Plan:
        """The plan with a chain for each span. They are in order, and do not overlap."""
        steps = list(self.plan.steps)
        for span in reversed(spans):
            steps[span.start : span.stop] = [self.step(span)]
        return allocate(self.plan._replace(steps=tuple(steps)))


def _part(view: View, start: int, stop: int) -> View:
    shape = Shape(stop - start, view.shape.height, view.shape.width)
    return View(view.offset, view.stride, start, stop - start, shape, view.dtype, view.buffer)
