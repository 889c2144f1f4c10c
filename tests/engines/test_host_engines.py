"""Choosing an engine, half precision, and leaving the device."""

import weakref

import numpy as np
import pytest

import darkserve
from darkserve.engines import choose
from darkserve.engines.choose import choose_device, choose_precision, open_engine
from darkserve.engines.cpu import split_convolutions
from darkserve.graph.graph import GraphBuilder
from darkserve.graph.ops import Conv, Input, Shape, Slice
from tests.networks import detector_arrays, scene, write_weights

both_devices = pytest.mark.parametrize("device", ["cpu", "reference"])


def chain(*layers):
    """Layers of one weight each, as (weight, activation), on one number."""
    builder = GraphBuilder()
    x = builder.add(Input(Shape(1, 1, 1)))
    for layer, (weight, activation) in enumerate(layers):
        conv = Conv(np.full((1, 1, 1, 1), weight, np.float32), np.zeros(1, np.float32), activation=activation)
        x = builder.add(conv, x, layer=layer)
    return builder.finish(x)


def outputs(engine, *numbers):
    return engine.forward(np.float32(numbers).reshape(-1, 1, 1, 1))[0].ravel().tolist()


def test_precision_is_the_argument_then_cudnn_half_then_the_models(monkeypatch):
    assert [choose_precision(None), choose_precision(None, "fp16"), choose_precision("FP16")] == [
        "fp32",
        "fp16",
        "fp16",
    ]
    monkeypatch.setenv("CUDNN_HALF", "1")
    assert [choose_precision(None, "fp32"), choose_precision("fp32")] == ["fp16", "fp32"]
    monkeypatch.setenv("CUDNN_HALF", "0")
    assert choose_precision(None) == "fp32"
    assert choose_precision(None, "int8") == "int8"
    for precision in "int4", "half":
        with pytest.raises(darkserve.OptionError, match=precision):
            choose_precision(precision)


def machine(monkeypatch, driver, reason):
    monkeypatch.setattr(choose, "_has_nvidia_driver", lambda: driver)
    monkeypatch.setattr(choose, "_unavailable_reason", lambda index: reason)


@pytest.mark.parametrize(
    ("driver", "reason", "device", "warns"),
    [(False, "No driver", "cpu", False), (True, "Install CuPy", "cpu", True), (True, None, "cuda:0", False)],
)
def test_auto_warns_only_of_a_gpu_that_goes_unused(monkeypatch, caplog, driver, reason, device, warns):
    machine(monkeypatch, driver, reason)
    assert choose_device("auto") == device
    assert [reason in message for message in caplog.messages] == [True] * warns


def test_cuda_is_never_silently_the_cpu(monkeypatch):
    machine(monkeypatch, True, None)
    assert [choose_device("cuda"), choose_device("CUDA:3")] == ["cuda:0", "cuda:3"]
    machine(monkeypatch, True, "Install CuPy")
    with pytest.raises(darkserve.DeviceError, match="Install CuPy"):
        choose_device("cuda")
    for device in "gpu", "cuda:", "cuda:-1", "cuda:0,1":
        with pytest.raises(darkserve.OptionError, match="cuda:N"):
            choose_device(device)


def test_fp16_rounds_the_weights_and_on_reference_the_activations(caplog):
    graph, half = chain((0.1, "linear")), np.float16(0.1)
    assert outputs(open_engine(graph, "cpu", "fp32"), 3) == [np.float32(0.1) * 3]
    assert not caplog.text
    assert outputs(open_engine(graph, "cpu", "fp16"), 3) == [np.float32(half) * 3]
    assert outputs(open_engine(graph, "reference", "fp16"), 3) == [float(half * 3)] != [float(half) * 3]
    assert "no speed" in caplog.text


@pytest.mark.filterwarnings("error")
def test_an_overflow_that_a_later_layer_hides_is_still_run_again(caplog):
    engine = open_engine(chain((1024, "linear"), (2**-16, "logistic")), "reference", "fp16")
    small, large = outputs(engine, 1, 128)
    assert small == float(np.float16(1 / (1 + np.exp(-1 / 64))))
    assert large == pytest.approx(1 / (1 + np.exp(-2)), abs=1e-6)
    assert caplog.text.count("overflowed") == 1


@both_devices
def test_weights_beyond_fp16_give_the_fp32_answer(device, caplog):
    assert outputs(open_engine(chain((2**20, "linear"), (2**-20, "relu")), device, "fp16"), 3) == [3]
    assert "in fp32" in caplog.text


def test_each_image_names_its_own_precision(detector_cfg, tmp_path):
    weights = write_weights(tmp_path / "loud.weights", *detector_arrays(gain=60_000))
    model = darkserve.load(detector_cfg, weights, device="reference", precision="fp16")
    found = model.detect_batch([scene(), scene({(0, 0): "white"})])
    assert [(result.precision, len(result)) for result in found] == [("fp16", 1), ("fp32", 3)]


@both_devices
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_an_engine_comes_back_from_parking_as_it_left(device, precision):
    engine = open_engine(chain((0.1, "leaky")), device, precision)
    before = outputs(engine, 3, -3)
    assert engine.weight_bytes == 8
    engine.park()
    assert (engine.weight_bytes, engine.shadow_bytes) == (0, 8)
    with pytest.raises(darkserve.DeviceError, match="parked"):
        outputs(engine, 3)
    engine.unpark()
    assert (outputs(engine, 3, -3), engine.weight_bytes) == (before, 8)
    engine.park()
    engine.set_weights(chain((2, "leaky")))
    engine.unpark()
    assert outputs(engine, 3) == [6]


def test_parking_frees_the_session():
    engine = open_engine(chain((1, "linear")), "cpu", "fp32")
    session = weakref.ref(engine._loaded.session)
    engine.park()
    assert session() is None


@both_devices
def test_timings_account_for_every_layer(device):
    engine, x = open_engine(chain((1, "mish"), (2, "leaky"), (3, "linear")), device, "fp32"), np.ones((5, 1, 1, 1), "f")
    rows = engine.time_kernels(x)
    assert [(row.layer, row.flops, row.bytes) for row in rows] == [(layer, 10, 48) for layer in range(3)]
    assert all("Conv" in row.name and row.milliseconds > 0 for row in rows)
    assert engine.time_forward(x) > 0
    assert engine.workspace_bytes == 8


@pytest.mark.parametrize(("whole_is_read", "slices"), [(False, 0), (True, 2)])
def test_the_cpu_splits_a_convolution_that_is_read_only_in_slices(whole_is_read, slices):
    rng = np.random.default_rng(0)
    builder = GraphBuilder()
    conv = Conv(rng.random((5, 2, 3, 3), np.float32), rng.random(5, np.float32), activation="swish")
    whole = builder.add(conv, builder.add(Input(Shape(2, 4, 4))))
    graph = builder.finish(builder.add(Slice(2, 5), whole), builder.add(Slice(0, 2), whole), *[whole] * whole_is_read)
    assert sum(isinstance(node.op, Slice) for node in split_convolutions(graph).nodes) == slices
    x = rng.random((1, 2, 4, 4), np.float32)
    for got, want in zip(open_engine(graph, "cpu", "fp32").forward(x), graph.run(x), strict=True):
        np.testing.assert_allclose(got, want, rtol=1e-5)
