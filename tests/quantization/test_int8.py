"""From `quantize --calibrate` to a model that runs in int8, as the host's engines simulate it."""

import json

import numpy as np
import pytest
import safetensors.numpy
from safetensors import safe_open

from darkserve import load
from darkserve.engines.choose import open_engine
from darkserve.engines.host import round_weights
from darkserve.errors import ModelError
from darkserve.formats.packed import sealed
from darkserve.graph.columns import unpack
from darkserve.graph.int8 import as_int8
from darkserve.graph.ops import Conv, Quantize
from darkserve.quantization import int8
from tests import networks
from tests.cli.running import darkserve, json_lines, refusal, write_scene
from tests.darknet.samples import cfg_text, save
from tests.networks import graph_of
from tests.quantization.test_quantize import CONV, DEEP, ODD_LAYERS, photos, quantize
from tests.serve import running as serving

ADVICE = "darkserve quantize MODEL --calibrate DIR"
END = "[connected] output=6 batch_normalize=1 activation=linear"


def write_colours(folder, gains=(1,)):
    """The colour detector, after 1x1 layers that pass the colours on beside a constant, unused channel of each gain."""
    cfg, arrays, channels = networks.section("net", width=64, height=64, channels=3), [], 3
    for gain in gains:
        cfg += networks.section("convolutional", filters=4, size=1, activation="linear")
        arrays += [[0, 0, 0, gain], np.eye(4, channels) * [[1], [1], [1], [0]]]
        channels = 4
    cfg += networks.section("convolutional", filters=8, size=16, stride=16, activation="linear")
    cfg += networks.section("yolo", mask=0, anchors="16,16", classes=3, num=1)
    bias, kernel = networks.detector_arrays()
    arrays += [bias, np.pad(kernel, ((0, 0), (0, 1), (0, 0), (0, 0)))]
    return networks.write_model(folder, "colours", cfg, arrays, networks.LABELS)


def int8_layers(packed):
    graph = graph_of(packed)
    return sorted(graph.nodes[index].layer for index in graph.calibration)


@pytest.fixture
def scenes(tmp_path):
    for number, colour in enumerate(networks.LABELS):
        image = write_scene(tmp_path / "scenes" / f"{colour}.png", {(1, 2): colour})
        image.with_suffix(".txt").write_text(f"{number} 0.375 0.625 0.25 0.25")
    return tmp_path / "scenes"


@pytest.fixture
def calibrated(tmp_path, scenes):
    quantize(write_colours(tmp_path / "colours"), packed := tmp_path / "small.safetensors", "--calibrate", scenes)
    return packed


@pytest.mark.parametrize("device", ["cpu", "reference"])
def test_a_calibrated_file_detects_in_int8_whole_or_in_tiles(calibrated, device, caplog):
    model = load(calibrated, device=device, precision="int8")
    assert "int8 shows the effect of rounding but brings no speed" in caplog.text
    found = model.detect(networks.scene())
    assert (model.precision, found.precision, found.labels) == ("int8", "int8", ["red"])
    assert found.scores[0] == pytest.approx(0.9644, abs=2e-3)
    assert model.detect(networks.scene(size=(128, 128)), tile="auto").precision == "int8"


def test_eval_sets_all_three_precisions_side_by_side(calibrated, scenes):
    lines = json_lines("eval", calibrated, scenes, "--compare", "fp32,fp16,int8", "--device", "cpu")
    assert [(line["precision"], line["agreement"]) for line in lines] == [("fp32", 1), ("fp16", 1), ("int8", 1)]
    assert lines[2]["ap"] == pytest.approx(1)
    assert lines[2]["score_change"] > 0


def test_a_server_answers_in_int8_and_keeps_to_it_when_the_file_loses_its_scales(calibrated, tmp_path):
    with serving.Server(calibrated, "--precision", "int8", "--watch") as server:
        reply = server.detect()
        assert (reply.json()["precision"], serving.labels(reply)) == ("int8", ["red"])
        assert server.models()["small"]["precision"] == "int8"
        quantize(tmp_path / "colours", calibrated)
        server.wait_for_log(ADVICE)
        later = server.detect().json()
        assert (later["precision"], later["model_version"]) == ("int8", reply.json()["model_version"])


def test_without_scales_int8_is_refused_with_the_command(detector_cfg, tmp_path):
    with pytest.raises(ModelError, match=ADVICE):
        load(detector_cfg, device="cpu", precision="int8")
    assert ADVICE in refusal("bench", detector_cfg, "--precision", "int8", "--device", "cpu")
    for flags in (("--precision", "int8"), ("--fp16-layers", "none")):
        assert "go with --calibrate" in refusal("quantize", detector_cfg, "-o", tmp_path / "a", *flags)
    done = darkserve("quantize", detector_cfg, "-o", tmp_path / "a", "--calibrate", photos(tmp_path / "photos", 1))
    assert "No layer is left for int8" in done.stdout


@pytest.mark.parametrize("device", ["cpu", "reference"])
def test_new_weights_bring_their_own_scales_and_need_some(calibrated, scenes, tmp_path, device):
    model, x = load(calibrated, device=device, precision="int8"), np.full((1, 3, 64, 64), 0.3, np.float32)
    version, before = model.version, model.forward(x)
    with pytest.raises(ModelError, match=ADVICE):
        model.load_weights(tmp_path / "colours" / "colours.weights")
    assert model.version == version
    assert np.array_equal(model.forward(x), before)
    quantize(write_colours(tmp_path / "coarse", [20]), other := tmp_path / "b.safetensors", "--calibrate", scenes)
    model.load_weights(other)
    assert np.array_equal(model.forward(x), load(other, device=device, precision="int8").forward(x))
    assert not np.allclose(model.forward(x), before, atol=0.05)


def test_the_layer_that_loses_too_much_stays_in_fp16_unless_a_flag_says_otherwise(scenes, tmp_path):
    cfg, packed = write_colours(tmp_path / "net", [1, 1, 1000, 1]), tmp_path / "a.safetensors"
    command = "quantize", cfg, "-o", packed, "--device", "cpu", "--calibrate", scenes
    report = json_lines(*command)[0]["int8"]
    assert (int8_layers(packed), report["fp16_layers"], report["poor"]) == ([1, 2, 4], [3], False)
    assert report["share"] == pytest.approx((16 + 16 + 32) / (12 + 3 * 16 + 32))

    forced = darkserve(*command, "--fp16-layers", "none")
    assert int8_layers(packed) == [1, 2, 3, 4]
    assert "int8 takes 87.0% of the FLOPs" in forced.stdout
    assert "int8 gives poor agreement" in forced.stderr

    named = darkserve(*command, "--fp16-layers", " 3, 1,0,")
    assert int8_layers(packed) == [2, 4]
    assert "with --fp16-layers 1,3" in named.stdout
    assert "poor" not in named.stderr
    assert json_lines(*command, "--fp16-layers", "ALL")[0]["int8"] is None
    assert "layer 5 is no convolution" in refusal(*command, "--fp16-layers", "1,5")
    assert "such as 3,7" in refusal(*command, "--fp16-layers", "1-3")


def test_a_deep_network_is_tried_in_runs_of_layers(scenes, tmp_path, monkeypatch):
    monkeypatch.setattr(int8, "_MOST_TRIALS", 3)
    cfg = write_colours(tmp_path / "net", [1, 1, 1000, 1, 1, 1])
    assert quantize(cfg, tmp_path / "a", "--calibrate", scenes)["int8"]["fp16_layers"] == [3, 4]


def test_the_step_clips_a_tail_where_that_lowers_the_error():
    def error(values, step):
        return np.square(Quantize(step).run(values) - values).mean()

    values = np.random.default_rng(0).laplace(size=1_000_000).astype(np.float32)
    step, by_peak = int8.least_error_scale(int8.histogram(values)), np.abs(values).max() / 127
    assert error(values, step) < 1.02 * min(error(values, by_peak * share) for share in np.linspace(0.3, 1, 36))
    assert error(values, step) < 0.8 * error(values, by_peak)
    for odd in ([0, 0], [np.inf, np.nan], [1e-44], [3e38]):
        assert 0 < int8.least_error_scale(int8.histogram(np.float32(odd))) < np.inf


def test_what_a_route_joins_has_one_step_and_is_quantized_once(tmp_path):
    wide = f"{CONV}0"  # 80 filters: whole vectors of codes
    cfg, _ = save(tmp_path / "net", cfg_text(f"{wide} {wide} [route] layers=0,1 {wide} {END}"))
    quantize(cfg, packed := tmp_path / "a", "--calibrate", photos(tmp_path / "photos", 3), "--fp16-layers", "none")
    graph = graph_of(packed)
    steps = {graph.nodes[index].layer: scales.input for index, scales in graph.calibration.items()}
    assert steps[1] == steps[3] != steps[4]
    assert [node.layer for node in as_int8(graph).nodes if isinstance(node.op, Quantize)] == [0, 1, 3]


@pytest.mark.parametrize("bits", [8, 4])
def test_weights_of_8_bits_are_not_rounded_again(tmp_path, bits):
    cfg, _ = save(tmp_path / "net", DEEP)
    images = photos(tmp_path / "photos", 4)
    quantize(cfg, packed := tmp_path / "a", "--bits", bits, "--calibrate", images, "--fp16-layers", "none")
    graph, moved = graph_of(packed), {}
    rounded = {node.layer: node.op for node in as_int8(graph).nodes if isinstance(node.op, Conv)}
    for index, scales in graph.calibration.items():
        node = graph.nodes[index]
        moved[node.layer] = np.abs((rounded[node.layer].weights - node.op.weights).T / scales.filters).max()
    assert [layer for layer, steps in sorted(moved.items()) if steps < 1e-4] == {8: [1, 3, 5, 6], 4: [6]}[bits]
    assert max(moved.values()) < 0.5001


@pytest.mark.parametrize("name", ODD_LAYERS)
def test_every_kind_of_weights_runs_in_int8_and_is_packed_only_if_it_unpacks_exactly(tmp_path, name):
    cfg, _ = save(tmp_path / "net", cfg_text(f"{CONV} {ODD_LAYERS[name]} {END}"))
    report = quantize(cfg, packed := tmp_path / "a", "--calibrate", photos(tmp_path / "p", 4), "--fp16-layers", "none")
    assert report["output_error"] < report["int8"]["output_error"] < 0.05
    graph = graph_of(packed)
    for op, kernel in graph.packed.items():
        columns = op.weights.reshape(len(op.weights), -1)
        assert np.array_equal(unpack(*kernel, np.empty_like(columns)), columns)
    unpackable = [node.layer for node in graph.nodes if isinstance(node.op, Conv) and node.op not in graph.packed]
    if name != "binary":  # whose mean size may or may not come out the same to the last bit
        assert unpackable == [1] * (name in ("antialiased", "scales not loaded", "deconvolutional"))


def test_the_cpu_engine_simulates_as_the_definition_does(tmp_path):
    wide = "[convolutional] size=3 pad=1 activation=leaky batch_normalize=1 filters=128"  # where Winograd would pay
    cfg, _ = save(tmp_path / "net", cfg_text(f"{wide} {wide} [avgpool]", (3, 24, 24)))
    quantize(cfg, packed := tmp_path / "a", "--calibrate", photos(tmp_path / "photos", 2))
    graph, x = graph_of(packed), np.random.default_rng(0).uniform(-1, 2, (1, 3, 24, 24)).astype(np.float32)
    (got,), (exact,) = open_engine(graph, "cpu", "int8").forward(x), graph.run(x)
    (simulated,) = round_weights(as_int8(graph)).run(x)
    assert np.linalg.norm(got - simulated) < 0.01 * np.linalg.norm(exact - simulated)


def parts_of(packed):
    with safe_open(packed, "np") as file:
        fields = json.loads(file.metadata()["darkserve"])
    del fields["sha256"]
    return fields, safetensors.numpy.load_file(packed)


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"int8.1.input": np.float32([0])}, "finite and above 0"),
        ({"int8.1.input": np.float32([np.inf])}, "finite and above 0"),
        ({"int8.1.filters": np.float32([1] * 7 + [np.nan])}, "finite and above 0"),
        ({"int8.1.filters": np.full(8, -1, np.float32)}, "finite and above 0"),
        ({"int8.1.input": np.ones(2, np.float32)}, "needs one float32 int8 scale"),
        ({"int8.1.filters": np.ones(8)}, "needs one float32 int8 scale"),
        ({"int8.0.input": np.ones(1, np.float32)}, "needs one float32 int8 scale"),
        ({"int8.1.filters": np.ones(7, np.float32)}, "do not fit layer 1"),
        ({"int8.0.input": np.ones(1, np.float32), "int8.0.filters": np.ones(4, np.float32)}, "do not fit layer 0"),
        ({"int8.9.input": np.ones(1, np.float32), "int8.9.filters": np.ones(3, np.float32)}, "do not fit layer 9"),
    ],
)
def test_scales_must_fit_even_with_a_right_checksum(calibrated, change, complaint):
    fields, tensors = parts_of(calibrated)
    calibrated.write_bytes(sealed(fields, tensors | change))
    with pytest.raises(ModelError, match=complaint):
        load(calibrated, device="reference")
