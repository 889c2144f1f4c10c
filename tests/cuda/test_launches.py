"""What the CUDA engine decides before it touches a GPU."""

from functools import partial
from itertools import combinations, product, starmap
from pathlib import Path

import numpy as np
import pytest

from darkserve.engines.cuda import cache
from darkserve.engines.cuda.arguments import Divisor
from darkserve.engines.cuda.chaining import with_chains
from darkserve.engines.cuda.convolutions import variants
from darkserve.engines.cuda.launch import Module
from darkserve.engines.cuda.layout import filter_blocks
from darkserve.engines.cuda.schedule import graph_nodes, make_plans, plan_launches, problems
from darkserve.engines.cuda.source import module_source
from darkserve.formats.darknet.network import read_network
from darkserve.graph.dtype import DType
from tests.cuda.convolutions import CONVOLUTIONS, every_launch, imagined_context
from tests.cuda.quantized import QUANTIZED
from tests.graph import cases
from tests.graph.cases import with_every_chain

CFG = Path(__file__).parents[2] / "cfg"
CARDS = [
    (61, DType.FP32),
    *((capability, dtype) for capability in (75, 86, 90, 120) for dtype in (DType.FP32, DType.FP16)),
]


@pytest.mark.parametrize(("architecture", "dtype"), CARDS)
def test_every_launch_fits_the_card(architecture, dtype):
    shipped = [read_network(CFG / f"{name}.cfg", None).graph for name in ("yolov4", "yolov7-tiny", "conv-relu-pool")]
    for graph in [
        *shipped,
        *(make() for make in (*CONVOLUTIONS.values(), *cases.CASES, *[*QUANTIZED.values()] * (dtype is DType.FP16))),
    ]:
        context = imagined_context(architecture, dtype, batch=5)
        plan = make_plans(graph)[dtype]
        launches = plan_launches(plan, context, lambda problem: variants(problem)[0])
        for launch in launches + [launch for _, launch in every_launch(plan, context)]:
            assert launch.shared_bytes <= context.device.arch.shared_bytes
            assert 0 < launch.threads <= 1024
            assert min(launch.grid) > 0
            assert launch.grid[0] % launch.cluster == 0
            assert architecture == 90 or launch.function != "conv_hopper"


def clash(first, second):
    """Whether two views have bytes in common."""
    if first.buffer == second.buffer:
        return first.overlaps(second)
    ends = [
        view.offset + view.stride * view.shape.height * view.shape.width * view.dtype.bytes for view in (first, second)
    ]
    return first.offset < ends[1] and second.offset < ends[0]


@pytest.mark.parametrize(
    "make",
    [cases.newer_yolo, cases.two_heads, cases.resampling, *(partial(cases.random_graph, seed) for seed in range(20))],
)
def test_steps_that_may_run_at_once_write_nothing_that_the_other_uses(make):
    plain = make_plans(make())[DType.FP16]
    for plan in plain, with_every_chain(plain):
        earlier = []  # for each node, all that it waits for, however indirectly
        for node in graph_nodes(plan, ["resize"], plan.steps, ["suppress"]):
            earlier.append({number for source in node.after for number in (source, *earlier[source])})
        assert earlier[-1] == set(range(len(plan.steps) + 1))
        assert all(0 in waits for waits in earlier[1:])
        for (first, one), (second, other) in combinations(enumerate(plan.steps, 1), 2):
            pairs = [*product(one.outputs, other.inputs + other.outputs), *product(one.inputs, other.outputs)]
            assert first in earlier[second] or not (one.branch == other.branch or any(starmap(clash, pairs)))


@pytest.mark.parametrize("architecture", [75, 86, 90])
@pytest.mark.parametrize("batch", [1, 32])
def test_a_chosen_chain_fits_the_card(architecture, batch):
    context = imagined_context(architecture, DType.FP16, batch)
    plan = with_chains(make_plans(cases.newer_yolo())[DType.FP16], context)
    chains = [launch for _, launch in every_launch(plan, context) if launch.function == "conv_chain"]
    assert chains
    assert max(launch.shared_bytes for launch in chains) <= context.device.arch.shared_bytes


def test_both_precisions_share_one_layout_of_the_weights():
    for make in (*CONVOLUTIONS.values(), *cases.CASES):
        plans = make_plans(make())
        full, half = ({block.owner: block.make().tobytes() for block in filter_blocks(plan)} for plan in plans.values())
        assert full == half


def test_a_small_map_gets_smaller_tiles_than_a_large_batch():
    graph = read_network(CFG / "conv-relu-pool.cfg", None).graph
    areas = []
    for batch in 1, 32:
        context = imagined_context(90, DType.FP16, batch)
        (problem,) = problems(make_plans(graph)[DType.FP16], context)
        areas.append(variants(problem)[0].rows * variants(problem)[0].columns / variants(problem)[0].split)
    assert areas[0] < areas[1]


def test_division_by_multiplication_is_exact():
    random = np.random.default_rng(0)
    for value in [1, 2, 3, 7, 19, 608, 2**16, 2**30 + 1, *random.integers(1, 10**6, 50).tolist()]:
        divisor = Divisor.of(value)
        last_multiple = (2**31 - 1) // value * value
        for n in 0, value - 1, value, last_multiple - 1, last_multiple, 2**31 - 1:
            assert ((n * divisor.multiplier >> 32) + n) % 2**32 >> divisor.shift == n // value


def test_the_source_holds_its_headers_once():
    source = module_source(Module("conv_mma", (("HALF", True), ("activation", "mish"))))
    assert "#include" not in source
    assert source.count("struct Divisor") == source.count("struct Accumulator") == 1


@pytest.mark.parametrize("damage", [lambda data: data[:-1], lambda data: data[:-1] + b"!", lambda data: b""])
def test_a_damaged_cache_entry_counts_as_missing(damage, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    cache.store("key", b"machine code")
    assert (cache.fetch("key"), cache.fetch("another key")) == (b"machine code", None)
    (path,) = tmp_path.glob("darkserve/kernels/*")
    path.write_bytes(damage(path.read_bytes()))
    assert cache.fetch("key") is None


def test_a_cache_that_cannot_be_written_is_a_warning(tmp_path, monkeypatch, caplog):
    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "file"))
    cache.store("key", b"machine code")
    assert "compile the kernels again" in caplog.text
