"""The fp16 mode's promises: shadows, the shared workspace, and overflow that is never silent."""

import gc
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace

import numpy as np
import pytest

import darkserve
from darkserve.engines.cuda import open_engine
from darkserve.errors import DeviceMemoryError
from darkserve.graph import ops
from darkserve.graph.dtype import DType
from darkserve.graph.graph import GraphBuilder
from tests import networks
from tests.graph import cases


@pytest.fixture(autouse=True)
def _fresh_workspace(either_card):
    if not either_card:
        gc.collect()


def assert_right(engine, graph, x, limit=1e-2):
    for got, want in zip(engine.forward(x), graph.run(x), strict=True):
        np.testing.assert_allclose(got, want, rtol=limit, atol=limit * want.std())


def test_batches_of_1_32_1_grow_the_workspace_once(no_fallback):
    graph = cases.two_heads()
    engine, sizes = open_engine(graph, "fp16", 0), []
    for batch in (1, 32, 1, 32):
        assert_right(engine, graph, cases.some_input(graph, batch, seed=len(sizes)))
        sizes.append((engine.workspace_bytes, engine.network.workspace.generation))
    assert sizes[0][0] < sizes[1][0]
    assert sizes[1] == sizes[2] == sizes[3] == (sizes[1][0], sizes[0][1] + 1)


def test_models_share_the_workspace_and_survive_its_growth(no_fallback):
    small, large = cases.pruned(), cases.tiny()
    first, second = open_engine(small, "fp16", 0), open_engine(large, "fp32", 0)
    for engine, graph, batch in (first, small, 2), (second, large, 40), (first, small, 2):
        assert_right(engine, graph, cases.some_input(graph, batch))
    grown = first.workspace_bytes
    assert second.workspace_bytes == grown
    second.close()
    assert first.workspace_bytes < grown / 10
    assert_right(first, small, cases.some_input(small, 2))


def test_a_batch_that_does_not_fit_harms_no_later_one(no_fallback):
    graph = cases.csp()
    engine, x = open_engine(graph, "fp16", 0), cases.some_input(graph, 2)
    assert_right(engine, graph, x)
    with pytest.raises(DeviceMemoryError), engine.network.workspace.gpu.current():
        engine.network.context(DType.FP16, 10**7)
    assert_right(engine, graph, x)


def test_warm_requests_allocate_nothing(detector_cfg, monkeypatch, either_card, no_fallback):
    import cupy

    from darkserve.engines.cuda import driver

    model = darkserve.load(detector_cfg, device="cuda", precision="fp16")
    model._runner.engine.warm(4)
    scenes = [networks.scene(size=(64 * k, 48 * k)) for k in range(1, 9)]
    for name in "Buffer.__init__", "Graph":
        monkeypatch.setattr(f"{driver.__name__}.{name}", lambda *_, **__: pytest.fail("allocated or built"))
    calls = range(100 if either_card else 1000)
    pooled = either_card or cupy.get_default_memory_pool().total_bytes()  # the mock has no pool
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda k: model.detect_batch(scenes[k % 8 :][: 1 + k % 4]), calls))
    assert {tuple(image.labels) for batch in found for image in batch} == {("red",)}
    assert either_card or cupy.get_default_memory_pool().total_bytes() == pooled


def test_load_weights_changes_the_fp16_result(detector_cfg, tmp_path, no_fallback):
    model = darkserve.load(detector_cfg, device="cuda", precision="fp16")
    assert model.detect(networks.scene()).labels == ["red"]
    model.load_weights(networks.write_weights(tmp_path / "new.weights", *networks.detector_arrays(order=(1, 2, 0))))
    found = model.detect(networks.scene())
    assert (found.labels, found.precision) == (["blue"], "fp16")


def scaled(graph, index, factor):
    node = graph.nodes[index]
    nodes = list(graph.nodes)
    nodes[index] = replace(node, op=replace(node.op, weights=node.op.weights * np.float32(factor)))
    return GraphBuilder(nodes).finish(*graph.outputs)


def hidden_overflow(middle):
    """An infinity in the middle of this graph would come out as a plain 0 or 1."""
    net = cases.Net(64, 9, 9)
    x = middle(net, net.add(ops.Add(np.full((1, 64), 1000, np.float32)), 0))
    return net.finish(net.add(ops.Add(activation="logistic"), net.pool(x, 3, 1)))


def loud_conv(net, x, size=1, groups=1):
    weights = np.full((64, 64 // groups, size, size), 30, np.float32)
    return net.add(ops.Conv(weights, net.normal(64), padding=(size // 2,) * 2, groups=groups), x)


OVERFLOWS = {
    "convolution": lambda net, x: loud_conv(net, x, 3),
    "pooled convolution": lambda net, x: net.pool(loud_conv(net, x)),
    "depthwise": lambda net, x: loud_conv(net, x, 3, groups=64),
    "inside a block": lambda net, x: net.conv(loud_conv(net, net.conv(x, 64), 3, 64), 8, activation="logistic"),
    "product": lambda net, x: net.add(ops.Multiply(), x, x),
}


@pytest.mark.parametrize("name", OVERFLOWS)
def test_only_the_image_that_overflows_runs_again(name, caplog):
    graph = hidden_overflow(OVERFLOWS[name])
    x = cases.some_input(graph, 3) * np.array([1e-5, 3, 1e-5], np.float32)[:, None, None, None]
    (got,), (exact,) = (open_engine(graph, precision, 0).forward(x) for precision in ("fp16", "fp32"))
    assert "overflowed on 1 of 3" in caplog.text
    np.testing.assert_allclose(got[1], exact[1], atol=1e-6)
    assert not np.array_equal(got[0], exact[0])


def test_weights_that_overflow_fp16_give_the_fp32_answer(caplog):
    graph = scaled(scaled(cases.csp(), 1, 1e6), 2, 1e-6)
    engine = open_engine(graph, "fp16", 0)
    assert_right(engine, graph, cases.some_input(graph, 2), limit=1e-4)
    assert engine.precision == "fp32"
    assert "too large for fp16" in caplog.text


def test_a_reply_names_the_precision_of_its_own_image(tmp_path):
    bias, kernel = networks.detector_arrays()
    kernel[2, 2] = -1000  # blue drives the box's width entry past fp16's range
    cfg = networks.write_detector(tmp_path)
    networks.write_weights(cfg.with_suffix(".weights"), bias, kernel)
    model = darkserve.load(cfg, device="cuda", precision="fp16")
    images = [networks.scene(), networks.scene({(0, 0): "blue"})]
    for _ in range(2):  # the second time, the master must first come back from the host
        found = model.detect_batch(images)
        assert [(image.labels, image.precision) for image in found] == [(["red"], "fp16"), (["blue"], "fp32")]
        model._runner.engine.park()
        model._runner.engine.unpark()


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_parked_weights_come_back_bit_for_bit(precision, no_fallback):
    graph = cases.mobile()
    engine, x = open_engine(graph, precision, 0), cases.some_input(graph, 2)
    (before,) = engine.forward(x)
    for ahead in False, True, True, False:  # with the last return's buffer, and with a new one
        engine.keep_shadow(ahead)
        engine.park()
        assert engine.weight_bytes == 0
        engine.unpark()
        assert engine.weight_bytes > 0
        np.testing.assert_array_equal(engine.forward(x)[0], before)


def test_a_slot_is_idle_after_an_error(new_workspace):
    from darkserve.engines.cuda import driver

    workspace = new_workspace()
    with workspace.gpu.current():
        with suppress(MemoryError), workspace.slot() as slot:
            outgoing, staged = slot.reserve_images()
            for _ in range(20):
                driver.copy(staged.address, outgoing.address, outgoing.size, slot.stream)
            raise MemoryError
        assert slot.stream.done


def test_another_thread_may_wait_for_the_whole_device(no_fallback):
    """As a video decoder does when it starts, and PyTorch when it is asked to."""
    from cupy.cuda import runtime

    graph = cases.mobile()
    engine, x = open_engine(graph, "fp32", 0), cases.some_input(graph, 8)
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(lambda: [engine.forward(x[:count])[0] for count in range(1, 9)])
        while not running.done():
            runtime.deviceSynchronize()
    for found in running.result():
        np.testing.assert_allclose(found, graph.run(x[: len(found)])[0], rtol=1e-3, atol=1e-3)


def test_returning_weights_keep_their_cuda_graphs(monkeypatch, no_fallback):
    from darkserve.engines.cuda import driver

    graph = cases.mobile()
    engine, x = open_engine(graph, "fp16", 0), cases.some_input(graph, 2)
    (before,) = engine.forward(x)
    engine.park()
    other = open_engine(scaled(graph, 1, 0.5), "fp16", 0)  # which would take the place that a plain allocation left
    other.forward(x)
    engine.unpark()
    monkeypatch.setattr(driver, "Graph", lambda *_: pytest.fail("built again"))
    np.testing.assert_array_equal(engine.forward(x)[0], before)


@pytest.mark.parametrize("virtual", [True, False])
def test_a_reservation_gives_its_memory_back(virtual, monkeypatch):
    from cupy.cuda import runtime

    from darkserve.engines.cuda import driver, reservation

    if not virtual:
        monkeypatch.setattr(reservation, "attribute", lambda device, name: 0)
    with driver.Gpu(0).current():
        place, stream = reservation.Reservation(0, runtime.memGetInfo()[1] // 50), driver.new_stream()
        assert bool(place.address) == virtual
        for _ in range(60):  # more than the card holds
            memory = place.take()
            driver.clear(memory.address + memory.size - 4, 4, stream)
            stream.synchronize()
            del memory


def test_tuned_choices_are_stored_and_stay_right(new_workspace, no_fallback):
    from darkserve.engines.cuda.engine import CudaEngine
    from darkserve.engines.cuda.schedule import problems

    graph, workspace = cases.csp(), new_workspace()
    engine, x = CudaEngine(graph, "fp16", workspace), cases.some_input(graph, 2)
    assert engine.time_forward(x) > 0
    assert_right(engine, graph, x)
    found = list(problems(engine.network.plan(DType.FP16, 2), engine.network.context(DType.FP16, 2)))
    measured = [workspace.tuner.measured(problem) for problem in found]
    assert any(measured)
    assert [new_workspace().tuner.measured(problem) for problem in found] == measured
    assert len(engine.time_kernels(x)) == len(engine.network.plan(DType.FP16, 2).steps)


def test_closing_the_last_model_frees_the_workspace():
    from darkserve.engines.cuda.workspace import _workspaces

    graph = cases.csp()
    engine = open_engine(graph, "fp16", 0)
    engine.forward(cases.some_input(graph, 1))
    engine.close()
    assert not _workspaces
