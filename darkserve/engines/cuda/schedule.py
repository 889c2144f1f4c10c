"""From a plan to its launches."""

from collections.abc import Callable

from darkserve.engines.cuda.convolutions import AnyProblem, problem_of
from darkserve.engines.cuda.convolutions.chain import Chained
from darkserve.engines.cuda.convolutions.gemm import Gemm
from darkserve.engines.cuda.convolutions.hopper import Hopper
from darkserve.engines.cuda.convolutions.patch import Patch
from darkserve.engines.cuda.convolutions.problem import Neighbours, Variant
from darkserve.engines.cuda.launch import Launch, LaunchContext, Node, Span
from darkserve.engines.cuda.layers import layer_launch
from darkserve.graph.dtype import DType
from darkserve.graph.fused import convolutions
from darkserve.graph.graph import Graph
from darkserve.graph.passes import optimise, optimise_for_tensor_cores
from darkserve.graph.plan import Plan, Step, dependencies, make_plan

PREFETCH_SHARE = 3  # more than a third of L2 would push the activations out


def make_plans(graph: Graph) -> dict[DType, Plan]:
    """They share their weights."""
    optimised = optimise(graph)
    further = optimise_for_tensor_cores(optimised)
    return {DType.FP32: make_plan(optimised), DType.FP16: make_plan(further, DType.FP16)}


def problems(plan: Plan, context: LaunchContext) -> dict[AnyProblem, Step]:
    return {problem_of(step, context): step for step in plan.steps if convolutions(step.op)}


def plan_launches(plan: Plan, context: LaunchContext, choose: Callable[[AnyProblem], Variant]) -> list[Launch]:
    upcoming = iter([context.filters[convs[0]] for step in plan.steps if (convs := convolutions(step.op))][1:])
    launches, went_backwards = [], False
    for step in plan.steps:
        if convolutions(step.op):
            problem, filters = problem_of(step, context), next(upcoming, Span(0, 0))
            variant = choose(problem)
            went_backwards = isinstance(variant, Gemm | Hopper | Patch | Chained) and not went_backwards
            prefetched = min(filters.bytes, context.device.l2_bytes // PREFETCH_SHARE)
            neighbours = Neighbours(went_backwards, Span(filters.address, prefetched))
            launches.append(variant.launch(problem, step, context, neighbours))
        else:
            went_backwards = False
            launches.append(layer_launch(step, context))
    return launches


def step_flops(step: Step) -> int:
    """For one image."""
    shape, total = step.inputs[0].shape, step.op.flops(step.outputs[0].shape)
    for conv in convolutions(step.op):
        shape = conv.shape(shape)
        total += conv.flops(shape)
    return total


def step_bytes(step: Step, context: LaunchContext) -> int:
    """The least that the step must move for a whole batch."""
    values = sum(view.shape.size * view.dtype.bytes for view in step.inputs + step.outputs) * context.batch
    weights = sum(conv.weights.size * (1 if conv.int8 else context.dtype.bytes) for conv in convolutions(step.op))
    return values + weights


def graph_nodes(plan: Plan, before: list[Launch], own: list[Launch], after: list[Launch]) -> list[Node]:
    """A run of nodes for each of the plan's branches. They join when the network is done."""
    nodes: list[Node] = []

    def add(launch: Launch, waits: tuple[int, ...], early: bool = False) -> tuple[int, ...]:
        nodes.append(Node(launch, waits, early))
        return (len(nodes) - 1,)

    start: tuple[int, ...] = ()
    for launch in before:
        start = add(launch, start)
    ends = {0: start}  # the last node of each branch
    awaited: dict[tuple[int, int], int] = {}  # for a branch and another: the other's last step that it has waited for
    for step, launch, needs in zip(plan.steps, own, dependencies(plan.steps), strict=True):
        forks = {}
        for source in sorted(needs):
            other = plan.steps[source].branch
            if other != step.branch and source > awaited.get((step.branch, other), -1):
                awaited[step.branch, other] = source
                forks[other] = len(before) + source
        previous = ends.get(step.branch, () if forks else start)
        ends[step.branch] = add(launch, (*previous, *forks.values()), early=step.branch in ends and not forks)
    last = tuple(node for end in ends.values() for node in end)
    for launch in after:
        last = add(launch, last)
    return nodes
