"""The fused plan, run in NumPy through a real arena that starts as NaN, gives what the plain graph gives."""

from pathlib import Path

import numpy as np
import pytest

from darkserve.formats.darknet.network import read_network
from darkserve.graph import ops
from darkserve.graph.dtype import DType
from darkserve.graph.fused import DepthwiseBlock, FusedConv, PoolPyramid
from darkserve.graph.passes import optimise, optimise_for_tensor_cores
from darkserve.graph.plan import make_plan
from tests.graph import cases
from tests.graph.cases import with_every_chain

CFG = Path(__file__).parents[2] / "cfg"


def run_plan(plan, x, steps):
    arena = np.full(plan.size * len(x), np.nan, x.dtype)  # each byte of a value holds all of it

    def padded(view):
        _, height, width = view.shape
        start, size = view.offset * len(x), len(x) * height * width * view.stride * view.dtype.bytes
        pixels = arena[start : start + size].reshape(len(x), height, width, view.stride, view.dtype.bytes)
        return pixels[:, :, :, view.start : view.start + view.padded_channels].transpose(0, 3, 1, 2, 4)

    def read(view):
        assert np.isfinite(padded(view)).all(), "a reader takes whole vectors"
        return padded(view)[:, : view.shape.channels, :, :, 0]

    def write(view, values):
        padded(view)[...] = 7  # what a kernel leaves past the channels is finite, but need not be zero
        padded(view)[:, : view.shape.channels] = values[:, : view.shape.channels, :, :, None]

    write(plan.input, x)
    for step in steps:
        for view in step.outputs:  # a kernel writes while it still reads
            padded(view)[...] = np.nan
        result = step.op.run(*map(read, step.inputs))
        for view in step.outputs:
            write(view, result)
            result = result[:, view.padded_channels :]
    np.testing.assert_array_equal(read(plan.input), x)
    return [read(view) for view in plan.outputs]


def lagging(plan):
    """The steps, with the side branches as late as can be."""
    return sorted(plan.steps, key=lambda step: step.branch > 0)


def end_to_end(outputs):
    return np.hstack([output.reshape(len(output), -1) for output in outputs])


def check_plan(plan, x, want):
    for steps in plan.steps, lagging(plan):
        np.testing.assert_allclose(end_to_end(run_plan(plan, x, steps)), end_to_end(want), rtol=1e-4, atol=1e-4)


def check(graph, kind=np.float32):
    x = cases.some_input(graph, 2).astype(kind)
    want = graph.run(x)
    optimised = optimise(graph)
    for plan in make_plan(graph), make_plan(optimised), make_plan(optimise_for_tensor_cores(optimised), DType.FP16):
        check_plan(plan, x, want)
    check_plan(with_every_chain(plan), x, want)


@pytest.mark.parametrize("case", cases.CASES)
def test_plan_gives_the_graphs_result(case):
    check(case())


@pytest.mark.parametrize("seed", range(60))
def test_plan_of_a_random_graph(seed):
    check(cases.random_graph(seed))


def planned_ops(graph):
    return [step.op for step in make_plan(optimise_for_tensor_cores(optimise(graph))).steps]


def test_a_csp_block_is_convolutions_alone():
    steps = make_plan(optimise(cases.csp())).steps
    assert [type(step.op) for step in steps] == [FusedConv] * 7
    assert [len(step.outputs) for step in steps] == [1, 1, 2, 1, 1, 1, 1]
    assert [len(step.inputs) for step in steps] == [1, 1, 1, 1, 2, 1, 1]


def test_pools_and_upsampling_are_fused():
    found = planned_ops(cases.two_heads())
    assert [op.sizes for op in found if isinstance(op, PoolPyramid)] == [(5, 9, 13)]
    assert {type(op) for op in found} == {FusedConv, PoolPyramid}
    assert sum(isinstance(op, DepthwiseBlock) for op in planned_ops(cases.mobile())) == 4


@pytest.mark.parametrize("bins", [1, 16])
def test_a_newer_yolo_needs_no_copy_upsample_or_addition_of_its_own(bins):
    found = planned_ops(cases.newer_yolo(bins))
    assert [type(op) for op in found if not isinstance(op, FusedConv)] == [ops.Pool, PoolPyramid, ops.Attention]
    assert [op.sizes for op in found if isinstance(op, PoolPyramid)] == [(5, 9, 13)]


def test_the_two_branches_of_each_head_run_side_by_side():
    plan = make_plan(optimise(cases.newer_yolo()))
    writers = [next(step for step in plan.steps if step.outputs == (view,)) for view in plan.outputs]
    assert [step.branch for step in writers] == [1, 2, 1, 0]
    assert sum(step.branch > 0 for step in plan.steps) == 9


def test_a_chain_reads_and_writes_only_what_crosses_its_ends():
    net = cases.Net(32, 8, 8)
    (step,) = with_every_chain(make_plan(optimise(net.finish(net.c2f(0, 32, 2))), DType.FP16)).steps
    assert [view.shape.channels for view in step.inputs + step.outputs] == [32, 32]
    assert len(step.op.links) == 6


def test_a_map_that_a_route_reads_is_not_pooled_away():
    net = cases.Net(8, 8, 8)
    x = net.conv(0, 8)
    assert [type(op) for op in planned_ops(net.finish(net.pool(x), x))] == [FusedConv, ops.Pool]


def test_conv_relu_pool_is_one_step():
    (op,) = planned_ops(read_network(CFG / "conv-relu-pool.cfg", None).graph)
    assert (op.conv.activation, op.resample.kind) == ("relu", "max")


def test_the_arena_is_reused():
    plan = make_plan(optimise(read_network(CFG / "yolov4.cfg", None, size=(608, 608)).graph))
    first_two_layers = 4 * (608 * 608 * (4 + 32) + 304 * 304 * 64)
    assert first_two_layers <= plan.size < 1.5 * first_two_layers
    assert not [step for step in plan.steps if isinstance(step.op, ops.Slice)]
