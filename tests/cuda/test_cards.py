"""What each kind of card and driver is given, on a mock card."""

import logging
import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import darkserve
from darkserve.engines.cuda import open_engine
from darkserve.engines.cuda.arch import SPECS
from darkserve.engines.engine import Frame, Placement, Selection
from darkserve.engines.postprocess import postprocess
from darkserve.engines.reference import ReferenceEngine
from darkserve.errors import DarkserveError, DeviceError, DeviceMemoryError, ImageError, ModelError, OptionError
from darkserve.graph import ops
from darkserve.graph.heads import AnchorHead, Detector, GridHead
from darkserve.graph.int8 import as_int8, calibrated_by_peaks
from darkserve.graph.preprocessing import Preprocessing
from tests import networks
from tests.cuda.convolutions import CONVOLUTIONS
from tests.cuda.mock.card import CudaError
from tests.graph import cases

PASCAL, T4, AMPERE = ("NVIDIA GeForce GTX 1080", 61), ("Tesla T4", 75), ("NVIDIA GeForce RTX 3060", 86)
H100, BLACKWELL = ("NVIDIA H100 80GB HBM3", 90), ("NVIDIA GeForce RTX 5090", 120)
TENSOR_CORE_KERNELS = {"conv_mma", "conv_direct", "conv_patch", "conv_hopper", "depthwise_block", "conv_chain"}


def assert_right(graph, precision, limit=None):
    engine, x = open_engine(graph, precision, 0), cases.some_input(graph, 2)
    limit = limit or (1e-4 if engine.precision == "fp32" else 1e-2)
    for got, want in zip(engine.forward(x), (as_int8(graph) if precision == "int8" else graph).run(x), strict=True):
        np.testing.assert_allclose(got, want, rtol=limit, atol=limit * want.std())
    return engine


def two_layers():
    net = cases.Net(128, 5, 5)
    return net.finish(net.conv(net.conv(0, 128, 3), 8))


def names(card):
    return {kernel.name for kernel in card.ran}


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("kind", [T4, AMPERE, H100, BLACKWELL], ids=lambda kind: kind[0])
def test_each_card_is_given_launches_that_make_the_right_answer(kind, precision, mock_card, no_fallback):
    mock_card(*kind)
    for make in cases.tiny, cases.two_heads, cases.pruned, cases.mobile, cases.grouped, cases.newer_yolo:
        assert_right(make(), precision)
    for name in "strided and dilated", "siblings", *["pair, first layers strided"] * (precision == "fp16"):
        assert_right(CONVOLUTIONS[name](), precision)


@pytest.mark.parametrize("kind", [T4, H100], ids=lambda kind: kind[0])
def test_int8_is_given_its_filters_and_scales(kind, mock_card, no_fallback):
    card, graph = mock_card(*kind), cases.int8_pools()
    engine = assert_right(calibrated_by_peaks(graph, cases.some_input(graph, 2)), "int8", limit=5e-2)
    assert engine.precision == "int8"
    assert any(kernel.constants.get("INT8") for kernel in card.ran)


@pytest.mark.parametrize(
    ("name", "capability", "precision"),
    [
        (*PASCAL, "fp32"),
        *((f"NVIDIA GeForce {name}", 75, "fp32") for name in ("GTX 1650", "GTX 1660 SUPER", "MX450", "MX550")),
        *((f"NVIDIA {name}", 75, "fp32") for name in ("T400 4GB", "T400E", "T600", "T1000 8GB")),
        *((name, 75, "fp16") for name in ("Tesla T4", "NVIDIA T4G", "NVIDIA GeForce RTX 2060", "Quadro RTX 4000")),
    ],
)
def test_half_runs_as_fp32_where_there_are_no_tensor_cores(name, capability, precision, mock_card, caplog):
    card = mock_card(name, capability)
    assert assert_right(cases.csp(), "fp16").precision == precision
    assert bool(names(card) & TENSOR_CORE_KERNELS) == (precision == "fp16")
    assert (f"{name} runs in fp32" in caplog.text) == (precision == "fp32")


@pytest.mark.parametrize(
    ("kind", "driver", "early"),
    [(H100, 12020, False), (H100, 12030, True), (BLACKWELL, 13000, True), (AMPERE, 13000, False)],
)
def test_dependent_launch_needs_hopper_and_cuda_12_3(kind, driver, early, mock_card):
    card = mock_card(*kind, driver)
    assert_right(two_layers(), "fp16").warm(1)
    assert any(kernel.early for kernel in card.ran) == early


@pytest.mark.parametrize("asked", [spec.capability for spec in SPECS])
def test_a_card_stands_in_for_another(asked, mock_card, monkeypatch):
    card = mock_card(*H100)
    monkeypatch.setenv("DARKSERVE_CUDA_ARCH", f" {asked} ")
    engine = assert_right(two_layers(), "fp16")
    arch = engine.network.workspace.gpu.properties.arch
    shared_kib = {50: 48, 61: 48, 70: 96, 75: 64, 80: 163, 86: 99, 89: 99, 90: 227, 100: 227, 120: 99}[asked]
    assert (arch.capability, arch.shared_bytes) == (min(asked, 90), shared_kib << 10)
    assert engine.precision == ("fp16" if asked >= 75 else "fp32")
    assert ("conv_hopper" in names(card)) == (asked == 90)
    assert any(kernel.early for kernel in card.ran) == (asked >= 90)


def test_a_card_stands_in_only_as_far_as_it_can(mock_card, monkeypatch):
    card = mock_card(*T4)
    monkeypatch.setenv("DARKSERVE_CUDA_ARCH", "90")
    for precision in "fp16", "fp32":
        assert_right(two_layers(), precision)
    assert not names(card) & {"conv_hopper", "split_filters"}


@pytest.mark.parametrize("text", ["sm_86", "8.6", "85"])
def test_an_unknown_stand_in_is_refused(text, mock_card, monkeypatch, detector_cfg):
    mock_card()
    monkeypatch.setenv("DARKSERVE_CUDA_ARCH", text)
    with pytest.raises(OptionError, match=f"DARKSERVE_CUDA_ARCH must be one of .*86.*, not '{text}'"):
        darkserve.load(detector_cfg)


@pytest.mark.parametrize("kind", [AMPERE, BLACKWELL, ("NVIDIA L4", 89)], ids=lambda kind: kind[0])
def test_fp32_is_timed_both_on_tensor_cores_and_on_multiply_adds(kind, mock_card):
    card, net = mock_card(*kind), cases.Net(256, 38, 38)
    engine = open_engine(net.finish(net.conv(0, 256, 3)), "fp32", 0)
    card.computes = False
    with engine.network.workspace.gpu.current():
        engine.network.tune([32])
    assert names(card) >= {"conv_mma", "conv_fma"}


def test_tuning_stops_in_time_reports_progress_and_goes_on_at_the_next_start(mock_card, caplog):
    net = cases.Net(64, 8, 8)
    for k in range(18):
        net.conv(k, 72 + 8 * k, 3)

    def start():
        card = mock_card(*T4, computes=False)
        from darkserve.engines.cuda.tuning import SECONDS, Tuner

        def slowly(*arguments, measure=Tuner.measure):
            card.clock += SECONDS / 100
            measure(*arguments)

        Tuner.measure = slowly  # of this card's own copy
        caplog.clear()
        open_engine(net.finish(18), "fp32", 0).warm(32)
        assert SECONDS < card.clock < 1.25 * SECONDS
        assert caplog.text.count("Tuning kernels for at most") >= 3
        return tuple(map(int, re.search(r"Tuned (\d+) of (\d+)", caplog.text).groups()))

    caplog.set_level(logging.INFO)
    done, total = start()
    assert 0 < done < total
    assert start()[1] == total - done


def write_overflowing(folder, tail):
    """Its weights are finite, but a white image's sums are not."""
    conv = networks.section("convolutional", filters=1, size=1, activation="linear")
    conv += networks.section("convolutional", filters=7, size=8, stride=8, activation="linear")
    cfg = networks.section("net", width=32, height=32, channels=3) + conv + tail
    return networks.write_model(folder, "m", cfg, [[0], [3e38] * 3, np.zeros(7), np.resize([1, -1], 7 * 64)])


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("device", ["cuda", "cpu", "reference"])
@pytest.mark.parametrize("task", ["detect", "classify"])
def test_an_output_that_is_not_finite_is_an_error(task, device, precision, mock_card, tmp_path):
    mock_card(*AMPERE)
    yolo = networks.section("yolo", mask=0, anchors="12,12", num=1, classes=2)
    cfg = write_overflowing(tmp_path, yolo if task == "detect" else "[avgpool]\n[softmax]\n")
    ask = getattr(darkserve.load(cfg, device=device, precision=precision), task)
    with pytest.raises(ModelError, match="not finite"):
        ask(np.full((32, 32, 3), 255, np.uint8))
    assert ask(np.zeros((32, 32, 3), np.uint8)).precision == "fp32"


def test_an_image_that_overflows_fp16_and_then_fp32_is_an_error(mock_card):
    net = cases.Net(3, 4, 4)
    for _ in range(10):
        last = len(net.nodes) - 1
        net.add(ops.Conv(np.full((6, net.nodes[last].shape.channels, 1, 1), 6e4, np.float32), np.zeros(6, "f4")), last)
    graph = net.finish(10, detector=Detector((AnchorHead(1, np.ones((1, 2), np.float32)),)))
    mock_card(*T4)
    engine, frame = open_engine(graph, "fp16", 0), Frame(np.full((4, 4, 3), 255, np.uint8), Placement(4, 4))
    with pytest.raises(ModelError, match="not finite"):
        engine.detect([frame], [Selection()])
    assert engine.precision == "fp16"


def assert_same(got, want):
    assert (got.labels, got.paths) == (want.labels, want.paths)
    assert len(want.labels)
    np.testing.assert_allclose(got.scores, want.scores, atol=1e-5)


def test_options_trees_and_classifiers_reach_the_card(mock_card, detector_cfg, classifier_cfg):
    mock_card(*AMPERE)
    pixels = networks.scene({(0, 0): "white", (2, 1): "green", (3, 1): "blue"}, (128, 64), (4, 2))
    packed = Path(__file__).parents[1] / "quantization" / "version1.safetensors"
    for path, options in (detector_cfg, {"classes": "red,blue", "letterbox": True}), (packed, {"threshold": 0.05}):
        got, want = (darkserve.load(path, device=device).detect(pixels, **options) for device in ("cuda", "reference"))
        assert_same(got, want)
        np.testing.assert_allclose(got.boxes, want.boxes, atol=1e-3)
    assert_same(*(darkserve.load(classifier_cfg, device=device).classify(pixels) for device in ("cuda", "reference")))


def test_a_grid_head_reaches_the_card(mock_card):
    mock_card(*T4)
    net = cases.Net(3, 8, 8)
    values = np.abs(net.normal(9 * (4 + 5 * 2), 1, 1))
    graph = net.finish(net.add(ops.Constant(values), 0), detector=Detector((GridHead(4, 3, 2, True, True),)))
    (got,) = open_engine(graph, "fp32", 0).detect([Frame(networks.scene(), Placement(8, 8))], [Selection()])
    want = postprocess(graph, [values], Placement(8, 8), Selection())
    assert len(want.boxes)
    np.testing.assert_allclose(got.boxes, want.boxes)


@pytest.mark.parametrize("kind", [PASCAL, H100], ids=lambda kind: kind[0])
def test_heads_of_distances_the_best_class_and_whole_margins_reach_the_card(kind, mock_card):
    mock_card(*kind)
    graph = replace(cases.newer_yolo(bins=16), preprocessing=Preprocessing(placement="top_left"))
    frame = Frame(networks.scene(), Placement(31, 24))
    selection = Selection(0.5, best_class=True)
    (got,) = open_engine(graph, "fp32", 0).detect([frame], [selection])
    (want,) = ReferenceEngine(graph, "fp32").detect([frame], [selection])
    assert len(want.boxes)
    np.testing.assert_array_equal(got.class_ids, want.class_ids)
    np.testing.assert_allclose(got.boxes, want.boxes, atol=1e-4)


def test_a_placement_past_32_bits_is_refused(mock_card, detector_cfg):
    mock_card()
    engine, line = darkserve.load(detector_cfg)._runner.engine, np.zeros((1, 9, 3), np.uint8)
    with pytest.raises(ImageError, match="too long"):
        engine.detect([Frame(line, Placement(1 << 31, 64))], [Selection()])


def test_a_failed_device_is_not_taken_for_a_full_one(mock_card):
    def illegal_address():
        raise CudaError(700)

    mock_card()
    engine = assert_right(two_layers(), "fp32")
    engine.network.workspace.stream.put(illegal_address)
    with pytest.raises(DeviceError, match=r"cuda:0 failed.*700") as raised:
        engine.forward(cases.some_input(two_layers(), 2))
    assert not isinstance(raised.value, DeviceMemoryError)


def test_a_closed_engine_holds_no_memory_and_says_so(mock_card):
    card, graph = mock_card(), cases.csp()
    engine = assert_right(graph, "fp16")
    assert card.used > engine.weight_bytes + engine.workspace_bytes and engine.shadow_bytes > 0
    engine.close()
    assert (card.used, engine.weight_bytes, engine.workspace_bytes, engine.shadow_bytes) == (0, 0, 0, 0)
    with pytest.raises(DarkserveError, match="closed"):
        engine.forward(cases.some_input(graph, 1))
