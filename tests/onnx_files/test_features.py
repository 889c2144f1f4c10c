"""An ONNX file goes wherever a Darknet model does."""

import json
import shutil

import numpy as np
import pytest
from PIL import Image
from safetensors import safe_open

import darkserve
from darkserve.graph.ops import Attention
from tests.cli.running import darkserve as command
from tests.cli.running import json_lines, labels, write_video
from tests.networks import encoded, graph_of
from tests.onnx_files import exports
from tests.onnx_files.exports import Export, picture
from tests.serve import running as serving

CPU = ("--device", "cpu")


@pytest.fixture
def path(tmp_path):
    return exports.write_detector(tmp_path / "best.onnx", license="Some \x1b[31mLicence")


def version_of(packed):
    with safe_open(packed, "np") as file:
        return json.loads(file.metadata()["darkserve"])["version"]


def test_its_own_names_come_before_those_beside_it_and_after_a_flag(path, tmp_path):
    (names := tmp_path / "best.names").write_text("a\nb\nc\n")
    assert darkserve.load(tmp_path, device="reference").labels == ["cat", "dog", "fox"]
    assert darkserve.load(path, names=names, device="reference").labels == ["a", "b", "c"]
    assert darkserve.load(exports.write_detector(path, names=None), device="reference").labels == ["a", "b", "c"]


def test_inspect_shows_its_layers_and_its_licence(path):
    text = command("inspect", path).stdout
    assert "attention" in text
    assert "Licence: Some" in text
    assert "\x1b" not in text
    (summary,) = json_lines("inspect", path, "--size", 128)
    assert (summary["input"], summary["license"]) == ([3, 128, 128], "Some \x1b[31mLicence")


def test_bench_checks_it_against_numpy(path):
    (row,) = json_lines("bench", path, *CPU, "--seconds", 0.01, "--check", "--layers")
    assert row["check"]["passed"]


def test_eval_scores_every_class_of_a_box(path, tmp_path):
    (folder := tmp_path / "set").mkdir()
    Image.fromarray(picture()).save(folder / "a.png")
    (folder / "a.txt").write_text("1 0.5 0.5 0.5 0.5\n")
    command("eval", path, folder, *CPU, "--nms", 0, "--out", tmp_path / "out.json")
    assert len(json.loads((tmp_path / "out.json").read_text())) > 120  # the number of cells


def test_tiles_and_tracking(path, tmp_path):
    model = darkserve.load(path, device="cpu")
    image = picture((192, 64))
    tiled = model.detect(image, tile="auto", nms=0, max_detections=10_000)
    assert np.isclose(tiled.scores, model.detect(image[:, :96]).scores[:, None], atol=1e-5).any()
    video = write_video(tmp_path / "a.mkv", [picture()] * 4)
    frames = json_lines("detect", "-m", path, video, *CPU, "--track")
    assert len(frames) == 4
    assert labels(frames[-1])[0] == model.detect(picture()).labels[0]
    assert frames[-1]["detections"][0]["track_id"] == frames[-2]["detections"][0]["track_id"] is not None


def test_other_weights_must_be_of_the_same_network(path, tmp_path):
    model = darkserve.load(path, device="cpu")
    later = exports.write_detector(tmp_path / "later.onnx", seed=1)
    model.load_weights(later)
    np.testing.assert_array_equal(
        model.detect(picture()).scores, darkserve.load(later, device="cpu").detect(picture()).scores
    )
    with pytest.raises(darkserve.ModelError, match="holds another network"):
        model.load_weights(exports.write_detector(tmp_path / "other.onnx", block=None))


def test_export_writes_the_same_network(path, tmp_path):
    command("export", path, "-o", tmp_path / "again.onnx", "--layout", "ultralytics")
    again, first = (exports.run_file(file, picture() / 255) for file in (tmp_path / "again.onnx", path))
    np.testing.assert_allclose(again, first, rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize("family", ["distances", "anchors", "offsets"])
def test_quantize_keeps_the_heads_and_the_input_rules(tmp_path, family):
    net = Export()
    stem = net.conv("images", 8, 3, 2, gain=2 / 255 if family == "offsets" else 2)
    outputs = getattr(exports, family)(net, exports.features(net, exports.area_attention, stem))
    path = net.save(tmp_path / "best.onnx", outputs, names=["a", "b", "c"], license="Mine")
    (folder := tmp_path / "photos").mkdir()
    Image.fromarray(picture()).save(folder / "a.png")
    packed = tmp_path / "small.safetensors"
    (report,) = json_lines("quantize", path, "-o", packed, *CPU, "--calibrate", folder, "--fp16-layers", "none")
    assert 0 < report["output_error"] < 0.02
    assert report["output_error"] < report["int8"]["output_error"] < 0.15
    exact = graph_of(path)
    rounded = graph_of(packed)
    assert (rounded.preprocessing, rounded.detector.defaults) == (exact.preprocessing, exact.detector.defaults)
    assert (version_of(packed), json_lines("inspect", packed)[0]["license"]) == (2, "Mine")
    model = darkserve.load(packed, device="cpu", precision="int8", size=(128, 64))
    assert model.labels == ["a", "b", "c"]
    assert len(model.detect(picture()))
    assert any(isinstance(node.op, Attention) for node in rounded.nodes)


def test_a_cfg_is_packed_as_version_1_unless_it_has_input_rules(detector_cfg, tmp_path):
    packed = tmp_path / "a.safetensors"
    command("quantize", detector_cfg, "-o", packed, *CPU)
    assert version_of(packed) == 1
    detector_cfg.with_name("darkserve.toml").write_text("channel_order = 'bgr'")
    command("quantize", detector_cfg, "-o", packed, *CPU)
    assert version_of(packed) == 2
    assert darkserve.load(packed, device="reference").detect(serving.RED).labels == ["blue"]


def test_a_server_serves_them_takes_new_ones_and_names_what_it_skips(path, tmp_path):
    (folder := tmp_path / "models").mkdir()
    shutil.copy(path, folder / "a.onnx")
    (folder / "a.pt").write_bytes(b"PK\3\4")
    (folder / "b").mkdir()
    shutil.copy(path, folder / "b")
    shutil.copy(path, folder / "b.onnx")
    (folder / "cut.onnx").write_bytes(path.read_bytes()[:9000])
    (folder / "loose.cfg").touch()
    image = encoded(picture())
    want = darkserve.load(path, device="reference").detect(image).labels
    with serving.Server(path, "--models", folder, "--watch") as server:
        for name in "best", "a", "b":
            assert serving.labels(server.detect(image, model=name)) == want
        for word in "a.pt is not served", "cut.onnx is cut short", "b.onnx have the same name", "loose.cfg is not":
            server.wait_for_log(word)
        exports.write_detector(folder / "a.onnx", names=["x", "y", "z"])
        serving.until(lambda: server.models()["a"]["labels"] == ["x", "y", "z"])
        assert set(serving.labels(server.detect(image, model="a"))) <= {"x", "y", "z"}
