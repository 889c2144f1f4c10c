import os
import shutil

import numpy as np
import pytest
from PIL import Image

from darkserve import load
from darkserve.errors import ModelError
from darkserve.formats.packed import PackedFile
from tests.cli.running import darkserve, json_lines, labels, refusal, write_scene
from tests.darknet.samples import DETECTOR, cfg_text, save
from tests.networks import graph_of, scene
from tests.serve import running as serving

CONV = "[convolutional] size=3 pad=1 activation=leaky batch_normalize=1 filters=8"
DEEP = cfg_text(
    f"{CONV} {CONV} {CONV} groups=8 {CONV} stride=2 {CONV} dilation=2 groups=2 {CONV} "
    "[convolutional] size=1 filters=7 activation=linear [yolo] classes=2 num=1 mask=0 anchors=4,4",
    (3, 24, 24),
)
ODD_LAYERS = {
    "flipped": f"{CONV} flipped=1",
    "shared": f"{CONV} {CONV} share_index=1",
    "antialiased": f"{CONV} stride=2 antialiasing=1",
    "scales not loaded": f"{CONV} dontloadscales=1",
    "binary": f"{CONV} binary=1",
    "deconvolutional": "[deconvolutional] filters=8 size=3 stride=2 batch_normalize=1 activation=leaky",
    "local": "[local] filters=4 size=3 stride=2 pad=1 activation=leaky",
    "batchnorm and weighted shortcut": f"{CONV} [batchnorm] [shortcut] from=0 weights_type=per_channel",
    "unused": f"{CONV} [route] layers=0",
}


def quantize(model, target, *flags):
    (report,) = json_lines("quantize", model, "-o", target, "--device", "reference", *flags)
    return report


def photos(folder, count, seed=0):
    """Smooth, and correlated between the channels, as photos are."""
    folder.mkdir()
    rng = np.random.default_rng(seed)
    for number in range(count):
        pixels = rng.integers(0, 180, (5, 5, 1)) + rng.integers(0, 70, (5, 5, 3))
        Image.fromarray(pixels.astype(np.uint8)).resize((24, 24)).save(folder / f"{number:02}.png")
    return folder


def error_on(folder, cfg, packed):
    original, rounded = graph_of(cfg), graph_of(packed)
    images = [Image.open(path).resize(original.input_shape[:0:-1]) for path in folder.iterdir()]
    x = np.float32(images).transpose(0, 3, 1, 2) / 255
    exact = original.run(x)[-1]
    return np.linalg.norm(rounded.run(x)[-1] - exact) / np.linalg.norm(exact)


@pytest.fixture
def packed(detector_cfg, tmp_path):
    quantize(detector_cfg, tmp_path / "small.safetensors")
    shutil.rmtree(detector_cfg.parent)
    return tmp_path / "small.safetensors"


def test_a_packed_file_goes_wherever_a_model_does(packed, tmp_path):
    image = write_scene(tmp_path / "data" / "a.png")
    image.with_suffix(".txt").write_text("0 0.375 0.625 0.25 0.25")
    (found,) = json_lines("detect", "-m", packed, image, "--device", "cpu")
    assert (found["model"], labels(found)) == ("small", ["red"])
    assert found["detections"][0]["confidence"] == pytest.approx(0.9644, abs=1e-3)
    assert json_lines("inspect", packed)[0]["input"] == [3, 64, 64]
    assert json_lines("eval", packed, image.parent, "--device", "cpu")[0]["ap"] == pytest.approx(1)
    timed = darkserve("bench", packed, "--device", "cpu", "--seconds", 0.01, "--image", image, "--json")
    assert '"model": "small"' in timed.stdout
    assert "seeded" not in timed.stderr
    darkserve("export", packed, "-o", tmp_path / "small.onnx")
    assert load(tmp_path, device="reference").labels == ["red", "green", "blue"]  # a folder that holds one


def test_a_server_finds_packed_files_and_takes_new_ones(detector_cfg, tmp_path):
    (folder := tmp_path / "models").mkdir()
    quantize(detector_cfg, folder / "a.safetensors")
    quantize(detector_cfg, named := tmp_path / "named.bin")
    (folder / "cut.safetensors").write_bytes(named.read_bytes()[:-9])
    (folder / "notes.txt").write_text("not a model")
    with serving.Server(named, "--models", folder, "--watch") as server:
        assert serving.labels(server.detect(model="a")) == serving.labels(server.detect()) == ["red"]
        server.wait_for_log("cut.safetensors is cut short")
        assert "notes" not in server.models()
        detector_cfg.with_suffix(".names").write_text("rot\ngrün\nblau\n", encoding="utf-8")
        for name in ("a", "cut"):
            quantize(detector_cfg, folder / f"{name}.safetensors")
        serving.until(lambda: all(server.models()[name]["labels"][:1] == ["rot"] for name in ("a", "cut")))
        assert serving.labels(server.detect(model="cut")) == ["rot"]


def test_it_carries_the_models_settings_and_flags_still_win(detector_cfg, tmp_path):
    detector_cfg.with_name("darkserve.toml").write_text('size = "32x48"\nclasses = ["blue"]\n')
    quantize(detector_cfg, packed := tmp_path / "a.safetensors")
    (tmp_path / "darkserve.toml").write_text('weights = "another-models.weights"')
    model = load(packed, device="reference")
    assert model.input_size == (32, 48)
    assert set(model.detect(np.full((48, 32, 3), 255, np.uint8)).labels) == {"blue"}
    (names := tmp_path / "other.names").write_text("blue\nb\nc\n")
    other = load(packed, names=names, size=(64, 64), device="reference")
    assert (other.input_size, other.detect(scene()).labels) == ((64, 64), ["blue"])


def test_packed_weights_can_be_swapped_in_only_for_their_own_cfg(packed, tmp_path):
    model = load(save(tmp_path / "other")[0], device="reference")
    before = model.version
    with pytest.raises(ModelError, match="packed for another cfg"):
        model.load_weights(packed)
    quantize(tmp_path / "other", own := tmp_path / "own.safetensors")
    model.load_weights(own)
    assert model.version == load(own, device="reference").version != before


@pytest.mark.parametrize("calibrated", [False, True])
@pytest.mark.parametrize("name", ODD_LAYERS)
def test_every_kind_of_weights_survives(tmp_path, name, calibrated):
    end = "[connected] output=6 batch_normalize=1 activation=linear"
    cfg, _ = save(tmp_path / "net", cfg_text(f"{CONV} {ODD_LAYERS[name]} {end}"))
    images = photos(tmp_path / "photos", 4)
    quantize(cfg, packed := tmp_path / "a.safetensors", *["--calibrate", images] * calibrated)
    assert 0 < error_on(photos(tmp_path / "others", 4, seed=1), cfg, packed) < 0.02


def test_an_xnor_layer_is_kept_exactly_in_one_bit(tmp_path):
    cfg, _ = save(tmp_path, cfg_text(f"{CONV} xnor=1"))
    report = quantize(cfg, packed := tmp_path / "a.safetensors")
    assert report["mean_bits"] == 1
    exact, kept = (graph_of(model).nodes[-1].op for model in (cfg, packed))
    np.testing.assert_allclose(kept.weights, exact.weights, rtol=1e-6)
    np.testing.assert_allclose(kept.bias, exact.bias, atol=1e-6)


def test_sensitive_layers_keep_more_bits_and_the_mean_says_so(tmp_path):
    cfg, weights = save(tmp_path, DEEP)
    report = quantize(cfg, packed := tmp_path / "a.safetensors", "--bits", 2)
    assert list(PackedFile(packed).description.bits.values()) == [8, 2, 8, 2, 2, 2, 8]
    sensitive, others = 216 + 72 + 56, 3 * 576 + 288
    assert report["mean_bits"] == pytest.approx((8 * sensitive + 2 * others) / (sensitive + others))
    assert (report["bytes"], report["weights_bytes"]) == (packed.stat().st_size, weights.stat().st_size)
    assert quantize(cfg, packed, "--bits", 1, "--sensitive-bits", 1, "--range", "sides")["mean_bits"] == 1


def test_more_bits_feedback_and_calibration_each_lower_the_error(tmp_path):
    cfg, _ = save(tmp_path / "net", DEEP)
    calibrate, others = ("--calibrate", photos(tmp_path / "photos", 12)), photos(tmp_path / "others", 8, seed=1)

    def error(*flags):
        quantize(cfg, packed := tmp_path / "a.safetensors", *flags)
        return error_on(others, cfg, packed)

    assert error("--bits", 8) < error("--bits", 4) < error("--bits", 2) < error("--bits", 1)
    plain, biases_corrected = (error("--bits", 4, "--no-feedback", *flags) for flags in ((), calibrate))
    assert error("--bits", 4) < plain
    assert error("--bits", 4, *calibrate) < biases_corrected / 2 < plain / 4


def test_it_ends_with_the_agreement_and_warns_only_when_that_is_poor(tmp_path):
    cfg, _ = save(tmp_path / "net", DEEP)
    command = "quantize", cfg, "-o", tmp_path / "a.safetensors", "--device", "reference"
    good, bad = darkserve(*command, "--calibrate", photos(tmp_path / "photos", 24)), darkserve(*command, "--bits", 1)
    assert "Calibrating on 18 images" in good.stderr
    assert "Against fp32 on 6 images kept out of calibration" in good.stdout
    assert "poor" not in good.stderr
    assert "poor agreement" in bad.stderr


def test_the_same_input_gives_the_same_file_and_the_source_is_untouched(tmp_path):
    files = save(tmp_path / "net", DETECTOR)
    before, images = [path.read_bytes() for path in files], photos(tmp_path / "photos", 3)
    for name in "ab":
        quantize(files[0], tmp_path / name, "--calibrate", images)
    assert (tmp_path / "a").read_bytes() == (tmp_path / "b").read_bytes()
    assert [path.read_bytes() for path in files] == before


def test_a_failed_write_leaves_the_old_file_and_nothing_else(detector_cfg, tmp_path, monkeypatch):
    def disk_full(_):
        raise OSError(28, "No space left on device")

    quantize(detector_cfg, packed := tmp_path / "a.safetensors")
    before = packed.read_bytes()
    monkeypatch.setattr(os, "fsync", disk_full)
    assert "No space" in refusal("quantize", detector_cfg, "-o", packed, "--size", 32, "--device", "reference")
    assert packed.read_bytes() == before
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a.safetensors", "colours"]


def test_bad_requests_are_refused_and_lose_nothing(detector_cfg, tmp_path):
    def refused(*flags, model=detector_cfg, output=tmp_path / "new.safetensors"):
        return refusal("quantize", model, "-o", output, "--device", "reference", *flags)

    (empty := tmp_path / "empty").mkdir()
    (link := tmp_path / "link.safetensors").symlink_to(detector_cfg.with_suffix(".weights"))
    quantize(detector_cfg, packed := tmp_path / "a.safetensors")
    assert "1, 2, 4 or 8" in refused("--bits", 3)
    assert "for 1 bit" in refused("--range", "sides")
    assert "a number above 0" in refused("--range", "nan")
    assert "no image" in refused("--calibrate", empty)
    (empty / "bad.jpg").write_text("no image")
    assert "bad.jpg" in refused("--calibrate", empty)
    assert "name of a new file" in refused(output=detector_cfg.with_suffix(".weights"))
    assert "overwrite" in refused(output=link)
    assert "packed already" in refused(model=packed, output=packed)
    assert not (tmp_path / "new.safetensors").exists()


def test_a_toml_beside_a_packed_file_is_used_or_named(detector_cfg, tmp_path, caplog):
    detector_cfg.with_name("darkserve.toml").write_text("size = 32\nmax_detections = 1\n")
    (folder := tmp_path / "alone").mkdir()
    quantize(detector_cfg, packed := folder / "a.safetensors")
    white = np.full((32, 32, 3), 255, np.uint8)
    (folder / "darkserve.toml").write_text("max_detections = 2")
    model = load(packed, device="reference")
    assert (model.input_size, len(model.detect(white))) == ((32, 32), 2)
    (folder / "other.cfg").touch()
    assert len(load(packed, device="reference").detect(white)) == 1
    assert "darkserve.toml is not used for a.safetensors: it belongs to other.cfg" in caplog.text
