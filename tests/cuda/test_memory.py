"""The engine on a mock card that is short of memory."""

import logging
from dataclasses import replace
from itertools import count
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import darkserve
from darkserve.engines.cuda import diagnose, open_engine
from darkserve.engines.engine import Frame, Placement, Selection
from darkserve.errors import DeviceMemoryError
from darkserve.formats.darknet.network import read_network
from darkserve.formats.loader import open_runner, runner_of_graph
from darkserve.graph import columns, ops
from darkserve.graph.dtype import DType
from darkserve.graph.graph import GraphBuilder
from darkserve.graph.int8 import calibrated_by_peaks
from darkserve.media.decode import for_device
from darkserve.options import DetectOptions
from darkserve.quantization.ranges import int8_levels
from darkserve.system import resources
from tests import networks
from tests.cuda.mock.card import GIB, MIB
from tests.graph import cases

CFG = Path(__file__).parents[2] / "cfg"
T4 = "Tesla T4", 75
LIMITS = {"fp32": 1e-5, "fp16": 3e-3, "int8": 5e-2}
FULL_HD = networks.scene(size=(1920, 1080))
FULL_HD_JPEG = for_device(networks.encoded(FULL_HD, "JPEG"), 10**8)


def packed(graph):
    """As a packed file gives it."""
    nodes, kernels = list(graph.nodes), {}
    for index, node in enumerate(graph.nodes):
        if isinstance(node.op, ops.Conv):
            levels = int8_levels(values := node.op.weights.reshape(len(node.op.weights), -1))
            quantized = levels.quantize(values)
            op = replace(node.op, weights=levels.dequantize(quantized).reshape(node.op.weights.shape))
            nodes[index] = replace(node, op=op)
            kernels[op] = columns.PackedKernel(columns.pack(quantized, levels.bits), levels)
    return replace(GraphBuilder(nodes).finish(*graph.outputs), packed=kernels)


def two_outputs():
    """The first output is made on the side stream."""
    net = cases.Net(3, 6, 5)
    x = net.conv(0, 32, 3)
    return net.finish(net.conv(x, 8, 3), net.conv(net.conv(x, 32, 3), 5))


def fail_each_allocation(mock_card, life, **fields):
    """Runs `life` once for each allocation that it makes, with that one failing. Gives the number of errors.

    `life` does everything through `attempt`, which tries once more after an error: that time must succeed.
    """
    errors = []

    def attempt(action, *arguments):
        try:
            return action(*arguments)
        except DeviceMemoryError as error:
            errors.append(str(error))
            return action(*arguments)  # while the traceback still holds what the first try took, as callers do

    for failing in count(1):
        card = mock_card(failing=failing, **fields)
        life(attempt)
        if card.allocations < failing:
            assert all("out of memory" in error for error in errors)
            return len(errors)


def assert_right(outputs, expected, limit):
    for got, want in zip(outputs, expected, strict=True):
        for image, wanted in zip(got, want, strict=True):
            np.testing.assert_allclose(image, wanted, atol=limit * np.abs(wanted).max())


@pytest.mark.parametrize(("precision", "virtual_memory"), [("fp16", True), ("fp32", False), ("int8", True)])
def test_a_packed_model_survives_each_failed_allocation(precision, virtual_memory, mock_card):
    graph = packed(two_outputs())
    x = cases.some_input(graph, 2)
    graph = calibrated_by_peaks(graph, x)
    x[1] *= 1e6  # past fp16, so the master must come back after parking
    expected = graph.run(x)

    def life(attempt):
        engine = attempt(open_engine, graph, precision, 0)
        for _ in range(2):
            outputs = attempt(engine.forward, x)
            assert_right([output[:1] for output in outputs], [output[:1] for output in expected], LIMITS[precision])
            assert_right([output[1:] for output in outputs], [output[1:] for output in expected], LIMITS["fp32"])
            attempt(engine.park)
            attempt(engine.unpark)
        engine.close()

    assert fail_each_allocation(mock_card, life, virtual_memory=virtual_memory) > 20


def test_warming_and_closing_survive_each_failed_allocation(mock_card, detector_cfg):
    graph, pixels = read_network(detector_cfg, detector_cfg.with_suffix(".weights")).graph, networks.scene()

    def check(runner):
        assert detect(runner, [pixels]) == [["0"]]

    def life(attempt):
        small, large = (attempt(lambda: runner_of_graph(graph, "colours", device="cuda")) for _ in range(2))
        for runner, max_batch in (small, 1), (large, 2):
            attempt(runner.warm, max_batch)
            attempt(check, runner)
        large.close()  # which must not fail, though it makes a smaller workspace
        attempt(check, small)

    assert fail_each_allocation(mock_card, life, name="Tesla T4", capability=75) > 20


def batches(card):
    """The size of each that has run, since the last call."""
    sizes = [kernel.images for kernel in card.ran if kernel.name == "resize"]
    card.ran.clear()
    return sizes


def detect(runner, images, **options):
    found = runner.run(images, DetectOptions().updated(options))
    return [image.labels for image in found]


def test_warming_for_cameras_leaves_the_upload_buffers_until_an_image_comes(mock_card, detector_cfg):
    card, runner = mock_card(*T4), open_runner(detector_cfg, device="cuda")
    runner.warm(2, uploads=False)
    without = card.used
    assert detect(runner, [networks.scene()]) == [["red"]]
    assert card.used > without


def test_tiles_keep_to_the_largest_batch(mock_card, detector_cfg):
    card, runner = mock_card(*T4), open_runner(detector_cfg, device="cuda")
    runner.warm(2)
    size, pixels = runner.engine.workspace_bytes, networks.scene(size=(320, 256), grid=(20, 16))
    tiles = len(runner.layout(pixels.shape, DetectOptions(tile=64)).windows)
    (expected,) = detect(open_runner(detector_cfg, device="reference"), [pixels], tile=64)
    assert tiles > 20 and expected
    for labels in darkserve.Model(runner).detect(pixels, tile=64).labels, *detect(runner, [pixels], tile=64):
        assert labels == expected
    sizes = batches(card)
    assert (max(sizes), sum(sizes), runner.engine.workspace_bytes) == (2, 2 * tiles, size)


@pytest.mark.parametrize(
    ("pixels", "options"), [(networks.scene(size=(640, 480)), {"max_detections": 10_000}), (FULL_HD, {})]
)
def test_large_results_and_large_images_run_in_full_batches(pixels, options, mock_card, detector_cfg):
    card, runner = mock_card(*T4, memory=4 * GIB), open_runner(detector_cfg, device="cuda")
    assert detect(runner, [pixels] * 32, **options) == [["red"]] * 32
    assert batches(card) == [32]


@pytest.mark.parametrize(
    ("free", "pages", "sizes"), [(0, False, [6, 6]), (150 * MIB, True, [6, 6]), (300 * MIB, True, [12])]
)
def test_large_images_run_in_smaller_batches_on_a_full_card(free, pages, sizes, mock_card, detector_cfg):
    """A staging buffer starts with room to decode six."""
    card, runner = mock_card(*T4, pages=pages, tunes=False), open_runner(detector_cfg, device="cuda")
    runner.warm(12)
    card.taken = card.free - free
    assert detect(runner, [FULL_HD_JPEG] * 12) == [["red"]] * 12
    assert (batches(card), card.paged) == (sizes, False)


def test_staging_takes_only_a_share_of_a_small_card(mock_card, detector_cfg):
    card, runner = mock_card(*T4, memory=GIB), open_runner(detector_cfg, device="cuda")
    assert detect(runner, [FULL_HD_JPEG] * 12) == [["red"]] * 12
    assert batches(card) == [6, 6]


@pytest.mark.parametrize("tile", [None, 2000])
def test_a_jpeg_with_no_room_on_the_card_is_decoded_on_the_host(tile, mock_card, detector_cfg):
    card, runner = mock_card(*T4, tunes=False), open_runner(detector_cfg, device="cuda")
    photo = for_device(networks.encoded(networks.scene(size=(4800, 3200)), "JPEG"), 10**8)
    expected = detect(open_runner(detector_cfg, device="reference"), [photo], tile=tile)
    runner.warm()
    card.taken = card.free
    assert detect(runner, [photo], tile=tile) == expected != [[]]
    assert not any(kernel.name.startswith("jpeg") for kernel in card.ran)


def test_a_workspace_that_cannot_grow_keeps_what_it_has(mock_card, detector_cfg):
    card, runner = mock_card(*T4, tunes=False), open_runner(detector_cfg, device="cuda")
    runner.warm(32)
    card.taken = card.free - 8 * MIB  # the kernels have used the room that was left for them
    size, other = runner.engine.workspace_bytes, open_runner(detector_cfg, device="cuda", size=(256, 256))
    with pytest.raises(DeviceMemoryError):
        other.warm(32)
    allocations = card.allocations
    assert detect(runner, [networks.scene()]) == [["red"]]
    assert (runner.engine.workspace_bytes, card.allocations) == (size, allocations)


def test_a_workspace_that_failed_to_move_is_taken_again_on_a_full_card(mock_card, detector_cfg):
    card, runner = mock_card(*T4, tunes=False), open_runner(detector_cfg, device="cuda")
    runner.warm(32)
    card.taken = card.free - 8 * MIB
    card.failing = card.allocations + 1
    with pytest.raises(DeviceMemoryError), runner.engine.network.workspace.gpu.current():
        runner.engine.network.context(DType.FP32, 33)
    assert runner.engine.workspace_bytes == 0
    assert detect(runner, [networks.scene()]) == [["red"]]


def test_a_warm_that_fails_late_gives_its_workspace_back(mock_card, detector_cfg):
    card, runner = mock_card(*T4, tunes=False), open_runner(detector_cfg, device="cuda")
    runner.warm(1)
    for_one, card.failing = runner.engine.workspace_bytes, card.allocations + 3  # past the workspace's own
    runner.warm()
    assert (runner.max_batch, runner.engine.workspace_bytes) == (28, 28 * for_one)


def test_new_weights_leave_room_for_the_kernels(mock_card):
    card = mock_card(*T4, computes=False, memory=128 * MIB)
    with pytest.raises(DeviceMemoryError):
        open_engine(of_32_mib(), "fp32", 0)
    card.memory += 64 * MIB
    assert open_engine(of_32_mib(), "fp32", 0).weight_bytes < 64 * MIB


def of_32_mib():
    net = cases.Net(2048, 1, 1)
    return net.finish(net.add(ops.Conv(np.zeros((4096, 2048, 1, 1), np.float32), np.zeros(4096, np.float32)), 0))


def test_parked_weights_come_back_to_a_full_card(mock_card):
    card, engine = mock_card(*T4, computes=False), open_engine(of_32_mib(), "fp32", 0)
    size, card.taken = engine.weight_bytes, card.free
    engine.park()
    engine.unpark()
    assert engine.weight_bytes == size > 32 * MIB


def test_new_weights_that_do_not_fit_leave_the_old(mock_card, detector_cfg, tmp_path):
    card, runner = mock_card(*T4), open_runner(detector_cfg, device="cuda")
    runner.warm(1)
    new = networks.write_weights(tmp_path / "new.weights", *networks.detector_arrays(order=(1, 2, 0)))
    card.taken = card.free
    with pytest.raises(DeviceMemoryError):
        runner.load_weights(new)
    assert detect(runner, [networks.scene()]) == [["red"]]
    card.taken = 0
    runner.load_weights(new)
    assert detect(runner, [networks.scene()]) == [["blue"]]


@pytest.fixture
def jetson(mock_card, monkeypatch):
    """The file cache has filled its 8 GB, and gives way to the GPU's first 4 GB."""

    def plug(**fields):
        card = mock_card("Orin", 87, memory=8 * GIB, taken=8 * GIB - MIB, integrated=True, pages=True, **fields)
        text = "MemFree:            1024 kB\nMemAvailable:    {} kB\n"
        meminfo = SimpleNamespace(read_bytes=lambda: text.format(max(0, 4 * GIB - card.used) >> 10).encode())
        monkeypatch.setattr(resources, "MEMINFO", meminfo)
        return card

    return plug


def test_an_integrated_gpu_counts_the_file_cache_as_free(jetson, detector_cfg):
    jetson()
    assert diagnose()[-1][:3] == ("Free memory", True, "4096 of 8192 MiB")
    assert detect(open_runner(detector_cfg, device="cuda"), [networks.scene()]) == [["red"]]


@pytest.fixture(scope="module")
def yolov4():
    return read_network(CFG / "yolov4.cfg", None).graph


def test_the_batch_of_an_integrated_gpu_leaves_memory_for_the_host(yolov4, jetson):
    card = jetson(computes=False, tunes=False)
    runner = runner_of_graph(yolov4, "yolov4", device="cuda")
    runner.warm()
    assert 1 < runner.max_batch < 32
    assert 2 * GIB < card.used <= 3 * GIB


@pytest.mark.parametrize("pages", [False, True])
def test_yolov4_starts_on_a_4_gb_card_with_no_flag(pages, yolov4, mock_card, caplog):
    card = mock_card("NVIDIA GeForce GTX 1650", 75, memory=4 * GIB, pages=pages, computes=False, kernel_seconds=0.05)
    card.taken = 400 * MIB  # the context and a desktop
    runner = runner_of_graph(yolov4, "yolov4", device="auto")
    with pytest.raises(DeviceMemoryError):
        runner.warm(32)
    assert not any(kernel.name.startswith("conv") for kernel in card.ran)  # it failed before tuning
    with caplog.at_level(logging.WARNING):
        runner.warm()
    assert f"the largest batch that fits on cuda:0 is {runner.max_batch}" in caplog.text
    assert (runner.engine.precision, card.paged) == ("fp32", False)
    for_four_more = 4 * runner.engine.workspace_bytes // runner.max_batch
    assert 64 * MIB < card.free < for_four_more + 128 * MIB
    assert card.clock < 60
    frames = [Frame(FULL_HD[:64, :64], Placement(608, 608))] * runner.max_batch
    network, allocations = runner.engine.network, card.allocations
    for result in network.workspace._slots.queue:
        result.reserve_jobs()[1].host[:] = 0  # no kernel writes it here
    runner.engine.detect(frames, [Selection()] * len(frames))
    assert (batches(card), card.allocations) == ([runner.max_batch], allocations)
