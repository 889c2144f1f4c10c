"""`detect --then`."""

import json

import numpy as np
import pytest
from PIL import Image

import darkserve as library
from tests.cli.running import darkserve, json_lines, on_cpu, refusal, write_scene, write_video
from tests.networks import scene, write_detector


@pytest.fixture
def photo(tmp_path):
    return write_scene(tmp_path / "photos" / "a.png", size=(256, 256))


def test_children_are_in_the_text_the_json_and_the_drawing(detector_cfg, classifier_cfg, photo, tmp_path):
    parts = write_detector(tmp_path / "parts", labels="rgb")
    detect = *on_cpu("detect", detector_cfg), photo
    lines = darkserve(*detect, "--then", classifier_cfg, "--then-margin", 0).stdout.splitlines()
    assert lines[1:3] == ["  red   96%  (64, 128) to (128, 192)", "     96.47%  red"]
    lines = darkserve(*detect, "--then", parts, "--then-window").stdout.splitlines()
    assert lines[2] == "    r   96%  (64, 128) to (80, 144)" and len(lines) == 2 + 16

    (line,) = json_lines(*detect, "--then", parts, "--save", tmp_path / "drawn")
    expected = library.load(detector_cfg, device="cpu").detect(photo, then=library.load(parts, device="cpu"))
    assert line["detections"] == expected.to_dict()["detections"]
    np.testing.assert_array_equal(Image.open(tmp_path / "drawn" / "a.png"), expected.draw(photo))


def test_darkserve_toml_applies_to_a_video_and_not_to_eval(detector_cfg, classifier_cfg, photo, tmp_path):
    detector_cfg.with_name("darkserve.toml").write_text("then = 'hues'")
    video = write_video(tmp_path / "a.mp4", [scene()] * 3)
    lines = json_lines(*on_cpu("detect", detector_cfg), video, "--track")
    assert [line["detections"][0]["children"][0]["label"] for line in lines] == ["red"] * 3
    (line,) = json_lines(*on_cpu("detect", detector_cfg), photo, "--then", "off")
    assert "children" not in line["detections"][0]
    photo.with_suffix(".txt").write_text("0 0.375 0.625 0.25 0.25\n")
    classifier_cfg.unlink()
    assert json.loads(darkserve("eval", detector_cfg, photo.parent, "--device", "cpu", "--json").stdout)["images"] == 1


def test_a_format_that_cannot_hold_children_says_so(detector_cfg, classifier_cfg, photo, tmp_path):
    flags = "--out", tmp_path / "a.json", "--out-coco", tmp_path / "b.json", "--save-crops", tmp_path / "crops"
    done = darkserve(
        *on_cpu("detect", detector_cfg), photo, "--then", classifier_cfg, *flags, "--save-labels", "--ext-output"
    )
    for flag in "--out", "--out-coco", "--save-crops", "--save-labels", "--ext-output":
        assert done.stderr.count(f"{flag} cannot hold a second model's results") == 1


def test_refusals(detector_cfg, classifier_cfg, photo):
    detect = *on_cpu("detect", detector_cfg), photo
    assert "cannot follow itself" in refusal(*detect, "--then", detector_cfg)
    assert "then: There is no model 'absent'" in refusal(*detect, "--then", "absent")
    assert "Name one with --then" in refusal(*detect, "--then-margin", 0.2)
    assert "then_classes: this model has no" in refusal(*detect, "--then", classifier_cfg, "--then-classes", "cat")
    weights = classifier_cfg.with_suffix(".weights")
    before = weights.read_bytes()
    assert str(weights) in refusal(*detect, "--then", classifier_cfg, "--out", weights, "--overwrite")
    assert weights.read_bytes() == before
