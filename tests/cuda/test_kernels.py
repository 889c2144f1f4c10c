"""Every kernel variant against NumPy, element by element, in an arena that starts as NaN."""

from itertools import product

import numpy as np
import pytest

from darkserve.engines.cuda.convolutions import variants
from darkserve.engines.cuda.schedule import problems
from darkserve.graph.dtype import DType
from tests.cuda.convolutions import ATTENTIONS, CHAINS, CONVOLUTIONS, every_launch
from tests.graph import cases
from tests.graph.cases import with_every_chain

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("no_fallback")]
BATCH = 3


def start(graph, precision, workspace):
    from darkserve.engines.cuda.engine import CudaEngine

    return CudaEngine(graph, precision, workspace)


def forward_on_nan(engine, workspace, x):
    from cupy.cuda import runtime

    engine.network.context(engine.network.dtype, len(x))
    runtime.memsetAsync(workspace.arena, 0xFF, workspace.arena_bytes, workspace.stream.ptr)
    return engine.forward(x)


def outputs_of_variants(graph, precision, workspace, chained=False):
    """Each variant, with each output that it gives beside the right one. The plan has every chain, or none."""
    dtype = DType(precision)
    engine, x = start(graph, precision, workspace), cases.some_input(graph, BATCH)
    plan = engine.network.plans[dtype]
    plan = with_every_chain(plan) if chained else plan
    engine.network.plan = lambda *_: plan
    context = engine.network.context(dtype, BATCH)
    workspace.gpu.load(launch.module for _, launch in every_launch(plan, context))
    expected = graph.run(x.astype(np.float64))
    for problem in problems(plan, context):
        for variant in variants(problem):
            workspace.tuner._measured[problem] = variant
            workspace.generation += 1
            yield variant, zip(forward_on_nan(engine, workspace, x), expected, strict=True)


def check_variants(name, precision, workspace):
    # One rounding to fp16; a block or a pair also rounds inside.
    limit, wrong = 2e-5 if precision == "fp32" else 4e-3 if name.startswith(("block", "pair")) else 1e-3, {}
    for variant, pairs in outputs_of_variants(CONVOLUTIONS[name](), precision, workspace):
        error = np.max([(np.abs(got - want) / (1 + np.abs(want))).max() for got, want in pairs])
        if not error <= limit:
            wrong[variant] = error
    assert not wrong


@pytest.mark.parametrize("name", CONVOLUTIONS)
@pytest.mark.parametrize(
    ("architecture", "precision"), [(None, "fp32"), (75, "fp32"), *product((None, 86, 75), ["fp16"])]
)
def test_every_variant(name, precision, architecture, new_workspace):
    check_variants(name, precision, new_workspace(architecture))


@pytest.mark.parametrize(
    "name", ["3x3", "1x1", "thin", "pair, pruned", "32 channels, residual", "16 channels, pooled", "first layer"]
)
@pytest.mark.parametrize(("architecture", "precision"), [(None, "fp16"), (None, "fp32"), (86, "fp16"), (75, "fp16")])
def test_persistent_blocks_with_many_tiles(name, architecture, precision, new_workspace):
    check_variants(name, precision, new_workspace(architecture, multiprocessors=2))


@pytest.mark.parametrize("name", CHAINS)
@pytest.mark.parametrize(("architecture", "multiprocessors"), [(None, 2), (86, None), (75, 2)])
def test_every_tile_of_a_chain(name, architecture, multiprocessors, new_workspace):
    errors = {}
    for variant, pairs in outputs_of_variants(
        CHAINS[name](), "fp16", new_workspace(architecture, multiprocessors), True
    ):
        errors[variant] = np.max([(np.abs(got - want) / (1 + np.abs(want))).max() for got, want in pairs])
    assert errors
    assert not {variant: error for variant, error in errors.items() if not error <= 4e-3}  # as for a block or a pair


@pytest.mark.parametrize("name", ATTENTIONS)
@pytest.mark.parametrize("multiprocessors", [None, 2])
@pytest.mark.parametrize(("architecture", "precision"), [*product((None, 86, 75), ("fp32", "fp16")), (61, "fp32")])
def test_attention(name, multiprocessors, architecture, precision, new_workspace):
    graph = ATTENTIONS[name]()
    workspace = new_workspace(architecture, multiprocessors)
    x = cases.some_input(graph, BATCH)
    (got,) = forward_on_nan(start(graph, precision, workspace), workspace, x)
    (want,) = graph.run(x.astype(np.float64))
    # A product in bf16x3 is good to 2^-17 of its size, and these logits reach 12 before they are raised to a power.
    assert (np.abs(got - want) / (1 + np.abs(want))).max() <= (1e-4 if precision == "fp32" else 1e-3)


def check_graph(graph, precision, workspace):
    x = cases.some_input(graph, BATCH)
    found = forward_on_nan(start(graph, precision, workspace), workspace, x)
    limit = 1e-2 if precision == "fp16" else 1e-4
    for got, want in zip(found, graph.run(x), strict=True):
        np.testing.assert_allclose(got, want, rtol=limit, atol=limit * want.std())


@pytest.mark.parametrize("case", cases.CASES)
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_every_operation(case, precision, new_workspace):
    check_graph(case(), precision, new_workspace())


@pytest.mark.parametrize("seed", range(8))
def test_random_graphs(seed, new_workspace):
    check_graph(cases.random_graph(seed), "fp16", new_workspace())
