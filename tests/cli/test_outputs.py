"""A command replaces only its own output; any other file needs --overwrite, and an input is never replaced."""

import importlib
import io
import json
import os
import signal
import stat
import subprocess
from functools import partial

import av
import numpy as np
import onnx
import pytest
from PIL import Image

from darkserve.errors import OptionError
from darkserve.formats.darknet.output import result_entry
from darkserve.media.signature import DRAWING, IMAGE_SETTINGS, PLOT, is_drawing, is_plot, signed_image
from darkserve.system.atomic import atomic_write
from darkserve.system.outputs import Outputs
from tests.cli.running import COMMAND, darkserve, disk_of, on_cpu, refusal, write_scene, write_video
from tests.networks import scene, write_detector


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_an_atomic_write_keeps_links_and_modes(tmp_path):
    (real := tmp_path / "real").write_text("old")
    real.chmod(0o640)
    (tmp_path / "link").symlink_to(real)
    with atomic_write(tmp_path / "link") as file:
        file.write(b"new")
        file.flush()
        assert real.read_text() == "old"
    assert (tmp_path / "link").is_symlink()
    assert (real.read_text(), stat.S_IMODE(real.stat().st_mode)) == ("new", 0o640)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["link", "real"]


def test_a_file_that_comes_during_the_work_is_kept(tmp_path):
    output = Outputs(False).claim("--out", tmp_path / "a")
    (tmp_path / "a").write_text("mine")
    with pytest.raises(OptionError, match="--overwrite"):
        output.write(b"ours")
    assert contents(tmp_path) == {tmp_path / "a": b"mine"}


def test_an_input_is_protected_under_any_name_and_however_late_it_is_found(tmp_path):
    (tmp_path / "a").write_text("mine")
    (tmp_path / "b").hardlink_to(tmp_path / "a")
    outputs = Outputs(True)
    outputs.claim("--out", tmp_path / "b")
    with pytest.raises(OptionError, match="would overwrite the input"):
        outputs.protect([tmp_path / "a"])


@pytest.mark.parametrize("suffix", IMAGE_SETTINGS)
def test_an_image_is_ours_until_someone_saves_it_again(tmp_path, suffix):
    (path := tmp_path / f"a{suffix}").write_bytes(signed_image(Image.fromarray(scene()), suffix, DRAWING))
    assert (is_drawing(path), is_plot(path)) == (True, False)
    Image.open(path).verify()
    image = Image.open(io.BytesIO(path.read_bytes()))  # a TIFF's tags are read only as they are saved
    image.rotate(180).save(path, exif=image.getexif())  # as photo editors keep the tags
    assert not is_drawing(path)


def test_the_names_file_that_fits_is_an_input_though_it_is_not_the_first_guess(tmp_path):
    cfg = write_detector(tmp_path, labels=None)
    (tmp_path / "classes.txt").write_text("cat\n")
    (names := tmp_path / "labels.txt").write_text("red\ngreen\nblue\n")
    image = write_scene(tmp_path / "a.png")
    assert "would overwrite the input" in refusal(*on_cpu("detect", cfg), image, "--out", names, "--overwrite")


def test_a_plot_is_no_drawing(tmp_path):
    (path := tmp_path / "a.png").write_bytes(signed_image(Image.fromarray(scene()), ".png", PLOT))
    assert (is_drawing(path), is_plot(path)) == (False, True)


@pytest.mark.parametrize(("command", "name"), [("export", "a.onnx"), ("quantize", "a.safetensors")])
def test_a_model_replaces_only_its_own_kind(detector_cfg, tmp_path, command, name):
    target = tmp_path / name
    arguments = [command, detector_cfg, "-o", target]
    onnx.save(onnx.helper.make_model(onnx.helper.make_graph([], "g", [], []), producer_name="pytorch"), target)
    before = contents(tmp_path)
    assert "--overwrite" in refusal(*arguments)
    assert "File too large" in refusal(*arguments, "--overwrite", **disk_of(1000))
    assert contents(tmp_path) == before
    darkserve(*arguments, "--overwrite")
    darkserve(*arguments)
    assert target.read_bytes() != before[target]

    target.unlink()
    target.symlink_to(detector_cfg.with_suffix(".weights"))
    assert "would overwrite the input" in refusal(*arguments, "--overwrite")


@pytest.fixture
def detect(detector_cfg):
    return on_cpu("detect", detector_cfg)


def test_save_replaces_no_original_in_the_input_folder(detect, tmp_path):
    for day in "day1", "day2":
        write_scene(tmp_path / "photos" / day / "1.jpg")
    before = contents(tmp_path)
    for flags in [], ["--overwrite"]:
        assert "the input" in refusal(*detect, tmp_path / "photos", "--save", tmp_path / "photos/day2", *flags)
    assert contents(tmp_path) == before


@pytest.mark.parametrize(("source", "saved"), [("a.gif", "a.jpg"), ("a.mov", "a.mp4")])
def test_save_replaces_only_its_own_drawings(detect, tmp_path, source, saved):
    for name in source, saved:
        write_scene(tmp_path / name) if saved == "a.jpg" else write_video(tmp_path / name, [scene()] * 2)
    before, arguments = contents(tmp_path), [*detect, tmp_path / source, "--save", tmp_path]
    assert f"would replace {tmp_path / saved}" in refusal(*arguments)
    assert contents(tmp_path) == before
    darkserve(*arguments, "--overwrite")
    darkserve(*arguments)
    assert [path.name for path, data in contents(tmp_path).items() if before.get(path) != data] == [saved]
    assert "the input" in refusal(*detect, tmp_path / saved, "--save", tmp_path)


@pytest.mark.parametrize(
    "text",
    [
        '{"images": [], "annotations": []}',
        '[{"id": 1, "annotations": []}]',
        '[\n{\n "frame_id":1, \n "filename":"a.jpg", \n "objects": [ \n ] \n}\n]',  # Darknet's own
    ],
)
def test_out_replaces_only_its_own_results(detect, tmp_path, text):
    (out := tmp_path / "a.json").write_text(text)
    arguments = [*detect, write_scene(tmp_path / "a.png"), "--out", out]
    assert "--overwrite" in refusal(*arguments)
    assert out.read_text() == text
    darkserve(*arguments, "--overwrite")
    darkserve(*arguments, tmp_path / "a.png")
    assert len(json.loads(out.read_text())) == 2


def test_overwrite_spares_the_model_and_the_list(detect, detector_cfg, tmp_path):
    image = write_scene(tmp_path / "classes.png")
    (listed := tmp_path / "list").write_text(str(image))
    (names := tmp_path / "classes.txt").write_text("a\nb\nc\n")
    before = contents(tmp_path)
    for path in detector_cfg.parent.iterdir():
        assert "the input" in refusal(*detect, image, "--out", path, "--overwrite")
    with listed.open() as file:
        assert "the input" in refusal(*detect, "--out", listed, "--overwrite", stdin=file)
    assert "no labels" in darkserve(*detect, image, "--names", names, "--save-labels", "--overwrite", status=2).stderr
    assert "both write" in refusal(*detect, image, "--save", tmp_path / "o", "--out", tmp_path / "o/classes.png")
    assert contents(tmp_path) == before


@pytest.mark.parametrize("frames", [1, 150])  # the write fails at the end, or on the way
@pytest.mark.parametrize("flag", ["--out", "--save"])
def test_a_full_disk_leaves_the_old_file(detect, tmp_path, flag, frames):
    noise = np.random.default_rng(0).integers(0, 256, (frames, 64, 64, 3), np.uint8)
    arguments = [*detect, write_video(tmp_path / "a.mkv", noise), "--max-detections", 2, flag, tmp_path / "o"]
    darkserve(*arguments)
    before = contents(tmp_path)
    assert f"File too large: '{tmp_path}/o" in darkserve(*arguments, status=2, **disk_of(100)).stderr
    assert contents(tmp_path) == before


def test_a_full_disk_leaves_no_empty_label_file(detect, tmp_path):
    images = [write_scene(tmp_path / name) for name in ("new.png", "old.png")]
    (tmp_path / "old.txt").write_text("mine")
    before = contents(tmp_path)
    log = darkserve(*detect, *images, "--save-labels", "--overwrite", status=2, **disk_of(0)).stderr
    assert log.count(".txt: File too large") == 2
    assert contents(tmp_path) == before


@pytest.mark.parametrize("flag", ["--save", "--save-crops", "--out"])
@pytest.mark.parametrize("scheme", ["rtsp", "ftp"])
def test_an_address_becomes_no_folder(detect, tmp_path, flag, scheme):
    text = refusal(*detect, write_scene(tmp_path / "a.png"), flag, f"{tmp_path}/{scheme}://me:hunter22@127.0.0.1/a")
    assert "not an address" in text
    assert "hunter" not in text
    assert not list(tmp_path.glob("*:"))


def test_a_run_needs_no_standard_output(detect, tmp_path):
    command = [*COMMAND, *map(str, [*detect, write_scene(tmp_path / "a.png"), "--out", tmp_path / "a.json"])]
    subprocess.run(command, check=True, preexec_fn=partial(os.close, 1))
    assert len(json.loads((tmp_path / "a.json").read_text())) == 1


def test_results_can_go_to_a_pipe(detect, tmp_path):
    done = darkserve(*detect, write_scene(tmp_path / "a.png"), "--out", "/dev/stdout", cwd=tmp_path)
    assert json.loads(done.stdout[done.stdout.index("[\n") :])[0]["objects"][0]["name"] == "red"


@pytest.mark.parametrize("number", [signal.SIGHUP, signal.SIGTERM, signal.SIGINT])
def test_a_signal_completes_the_outputs(detect, tmp_path, number):
    video = write_video(tmp_path / "a.mkv", [scene()] * 1500)  # its lines overfill the pipe, so the run cannot end
    command = [*COMMAND, *map(str, [*detect, video, "--json", "--out", tmp_path / "a.json", "--save", tmp_path])]
    default = partial(signal.signal, number, signal.SIG_DFL)  # the tests may run under nohup
    with subprocess.Popen(command, stdout=subprocess.PIPE, preexec_fn=default) as process:
        process.stdout.readline()
        process.send_signal(number)
        process.communicate(timeout=60)
    assert process.returncode == 130
    results = json.loads((tmp_path / "a.json").read_text())
    with av.open(tmp_path / "a.mp4") as saved:
        assert 0 < len(results) <= len(list(saved.decode())) + 1 < 1500
    assert not list(tmp_path.glob(".*"))


def test_a_run_that_is_stopped_early_keeps_the_whole_files_of_the_run_before(detect, tmp_path, monkeypatch):
    inputs = write_scene(tmp_path / "in/a.png"), write_video(tmp_path / "in/b.mkv", [scene()] * 200)
    outputs = "--out", tmp_path / "a.json", "--out-coco", tmp_path / "coco.json", "--save", tmp_path
    darkserve(*detect, *inputs, *outputs)
    (tmp_path / "a.json").chmod(0o600)
    before = contents(tmp_path)

    def entry(found, source, number):
        if number == 3:
            signal.raise_signal(signal.SIGTERM)
        return result_entry(found, source, number)

    monkeypatch.setattr("darkserve.streams.sinks.result_file.result_entry", entry)
    log = darkserve(*detect, *inputs, *outputs, status=130).stderr
    assert len(json.loads((tmp_path / "a.json").read_text())) < 200
    assert (tmp_path / "a.json").stat().st_mode & 0o777 == 0o600
    for name in "a.json", "coco.json", "b.mp4":
        (kept,) = tmp_path.glob(name.replace(".", "_*."))
        assert kept.read_bytes() == before[tmp_path / name]
        assert f"is kept as {kept.name}" in log


def test_a_run_whose_reader_has_gone_says_so_and_leaves_the_old_files(detect, tmp_path):
    inputs = write_scene(tmp_path / "in/a.png"), write_video(tmp_path / "in/b.mkv", [scene()] * 400)
    outputs = "--out", tmp_path / "a.json", "--out-coco", tmp_path / "coco.json", "--save", tmp_path
    darkserve(*detect, *inputs, *outputs)
    before = contents(tmp_path)
    command = [*COMMAND, *map(str, [*detect, *inputs, *outputs, "--json", "--threshold", 0, "--nms", 0])]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        for _ in range(3):
            process.stdout.readline()
        process.stdout.close()
        assert process.stderr.read().endswith("standard output cannot be written: its reader has gone\n")
    assert process.returncode == 2
    assert contents(tmp_path) | {tmp_path / "a.png": b""} == before | {tmp_path / "a.png": b""}  # that one was complete


@pytest.mark.parametrize(
    "step", ["result_file.ResultFile.write", "videos.SavedVideo.close", "files.PendingFile.commit"]
)
def test_ctrl_c_again_and_again_loses_no_file(detect, tmp_path, monkeypatch, step):
    """The first comes with the third result, and more come at `step`."""
    module, kind, name = step.split(".")
    owner = getattr(importlib.import_module(f"darkserve.streams.sinks.{module}"), kind)
    original = getattr(owner, name)
    results = []

    def entry(*arguments):
        results.append(result_entry(*arguments))
        if len(results) == 3:
            signal.raise_signal(signal.SIGINT)
        return results[-1]

    def interrupted(*arguments):
        if len(results) >= 3:
            signal.raise_signal(signal.SIGINT)
        return original(*arguments)

    monkeypatch.setattr("darkserve.streams.sinks.result_file.result_entry", entry)
    monkeypatch.setattr(owner, name, interrupted)
    video = write_video(tmp_path / "a.mkv", [scene()] * 200)
    darkserve(*detect, video, "--out", tmp_path / "a.json", "--save", tmp_path, status=130)
    assert len(json.loads((tmp_path / "a.json").read_text())) == len(results)
    with av.open(tmp_path / "a.mp4") as saved:
        assert len(results) <= len(list(saved.decode())) < 200


@pytest.mark.parametrize(
    "repeated",
    [["-m", "codes"], ["-mcodes"], ["--model=codes"], ["--classes", "red"] * 2, ["--out", "a", "--out", "b"]],
)
def test_a_repeated_flag_is_not_dropped_in_silence(detect, tmp_path, repeated):
    assert "is given 2 times" in refusal(*detect, write_scene(tmp_path / "a.png"), *repeated)


def test_the_variable_names_the_model_unless_the_flag_does(detector_cfg, tmp_path, monkeypatch):
    image = write_scene(tmp_path / "a.png")
    spaced = write_detector(tmp_path / "my model")
    monkeypatch.setenv("DARKSERVE_MODEL", str(spaced))
    assert "  red " in darkserve("detect", image).stdout
    assert darkserve("inspect").stdout == darkserve("inspect", spaced).stdout
    monkeypatch.setenv("DARKSERVE_MODEL", "codes yolov4-tiny")
    assert "not one model" in refusal("detect", image)
    assert "  red " in darkserve("detect", image, "-m", detector_cfg).stdout
