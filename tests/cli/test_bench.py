import json

import numpy as np
import pytest
import typer

import darkserve as api
from darkserve.bench.checking import compare, compare_int8
from darkserve.bench.subject import prepare
from darkserve.cli.bench import bench
from darkserve.engines.reference import ReferenceEngine
from darkserve.formats.locate import locate
from tests.cli.running import darkserve, json_lines, refusal
from tests.networks import section

QUICK = ("--device", "cpu", "--seconds", 0.02)
ANCHORS = "10,14, 23,27, 37,58"
HEADS = {
    "yolo": (3 * 25, "linear", section("yolo", mask="0,1,2", anchors=ANCHORS, classes=20, num=3)),
    "new_coords": (3 * 25, "logistic", section("yolo", mask="0,1,2", anchors=ANCHORS, classes=20, num=3, new_coords=1)),
    "gaussian": (3 * 29, "linear", section("Gaussian_yolo", mask="0,1,2", anchors=ANCHORS, classes=20, num=3)),
    "region": (2 * 25, "linear", section("region", anchors="1,1, 3,2", classes=20, num=2, coords=4, softmax=1)),
    "grid": (
        2,
        "leaky",
        section("connected", output=49 * 30, activation="linear")
        + section("detection", classes=20, coords=4, side=7, num=2, sqrt=1),
    ),
}


def write_cfg(folder, filters=8, activation="leaky", ending=""):
    body = section("convolutional", filters=16, size=3, stride=2, pad=1, batch_normalize=1, activation="leaky") * 3
    last = section("convolutional", filters=filters, size=1, activation=activation)
    (folder / "net.cfg").write_text(section("net", width=160, height=128, channels=3) + body + last + ending)
    return folder / "net.cfg"


@pytest.mark.parametrize("head", [*HEADS, "yolov4-tiny", "yolov7-tiny"])
def test_seeded_weights_give_a_realistic_number_of_boxes(head, tmp_path):
    model, size = (write_cfg(tmp_path, *HEADS[head]), None) if head in HEADS else (head, (192, 192))
    subject = prepare(locate(model), None, None, size, None, "cpu", "fp32")
    subject.seeded.write(tmp_path / "seeded")
    found = api.load(model, tmp_path / "seeded", device="cpu", size=size).detect(subject.pixels)
    assert subject.pixels.shape == (480, 640, 3)
    assert 5 <= len(found) <= 50


def test_half_times_both_precisions_at_each_batch(tmp_path):
    lines = json_lines("bench", write_cfg(tmp_path, *HEADS["yolo"]), "--half", "--batch", "4,1", "--check", *QUICK)
    assert [(line["batch"], line["precision"]) for line in lines] == [
        (1, "fp32"),
        (1, "fp16"),
        (4, "fp32"),
        (4, "fp16"),
    ]
    for line in lines:
        assert (line["model"], line["device"], line["seeded"], line["check"]["passed"]) == ("net", "cpu", True, True)
        assert min(line["forward_ms"], line["from_file_ms"], line["end_to_end_ms"], line["images_per_s"]) > 0
        assert 5 <= line["boxes"] <= 50
    full, half = lines[:2]
    assert half["speed_up"] == pytest.approx(full["forward_ms"] / half["forward_ms"], rel=1e-3)
    assert half["check"]["largest_error"] > 10 * full["check"]["largest_error"]


def test_int8_is_timed_beside_fp16_and_checked_against_its_simulation(tmp_path):
    command = "bench", write_cfg(tmp_path, *HEADS["yolo"]), "--precision", "int8", "--batch", 4, "--check", *QUICK
    half, int8 = json_lines(*command)
    assert [(line["precision"], line["check"]["passed"]) for line in (half, int8)] == [("fp16", True), ("int8", True)]
    assert int8["speed_up"] == pytest.approx(half["forward_ms"] / int8["forward_ms"], rel=1e-3)
    first, others = 16 * 27 * 80 * 64, 16 * 144 * (40 * 32 + 20 * 16) + 75 * 16 * 20 * 16
    assert (half["int8_share"], int8["int8_share"]) == (None, pytest.approx(others / (first + others), rel=1e-4))
    assert 5 <= int8["boxes"] <= 50


def test_int8_may_differ_from_its_simulation_as_another_rounding_would_and_no_more():
    exact, one, other = np.random.default_rng(0).standard_normal((3, 10_000))
    simulated = [exact + 0.05 * one]
    assert compare_int8([exact + 0.05 * other], simulated, [exact]).passed
    assert not compare_int8([exact + 0.1 * other], simulated, [exact]).passed
    for wrong in (exact[7] + 1, np.nan):
        assert not compare_int8([np.where(exact == exact[7], wrong, exact)], simulated, [exact]).passed


def test_a_network_with_no_head_has_no_end_to_end_time(tmp_path):
    (line,) = json_lines("bench", write_cfg(tmp_path), "--layers", "--device", "reference", "--seconds", 0.02)
    assert (line["from_file_ms"], line["end_to_end_ms"], line["boxes"]) == (None, None, None)
    assert [kernel["layer"] for kernel in line["layers"]] == [0, 1, 2, 3]
    assert all(kernel["tflops"] > 0 and kernel["gb_per_s"] > 0 for kernel in line["layers"])


def test_the_table_of_a_classifier_with_its_own_weights(classifier_cfg):
    done = darkserve("bench", classifier_cfg, "--check", "--layers", *QUICK)
    assert "seeded" not in done.stderr
    assert all(text in done.stdout for text in ("hues, 32x32", "End to end ms", "GB/s", "PASS  fp32, batch 1"))


@pytest.mark.parametrize(("precision", "verdicts"), [("fp32", [True, False]), ("int8", [True, True, False, False])])
def test_check_fails_an_engine_that_mixes_up_its_batch(tmp_path, monkeypatch, capsys, precision, verdicts):
    forward = ReferenceEngine.forward
    monkeypatch.setattr(ReferenceEngine, "forward", lambda self, x: forward(self, x[::-1]))
    with pytest.raises(typer.Exit) as stop:
        bench(
            str(write_cfg(tmp_path)),
            batch="1,2",
            check=True,
            seconds=0.01,
            as_json=True,
            device="reference",
            precision=precision,
        )
    assert stop.value.exit_code == 1
    assert [json.loads(line)["check"]["passed"] for line in capsys.readouterr().out.splitlines()] == verdicts


def test_one_nan_fails_the_check():
    expected = np.arange(100.0)
    assert compare([expected], [expected], "fp16").passed
    assert not compare([expected, np.where(expected == 7, np.nan, expected)], [expected] * 2, "fp16").passed


def test_saved_weights_are_the_seeded_ones_and_replace_nothing(tmp_path):
    cfg, target = write_cfg(tmp_path, *HEADS["yolo"]), tmp_path / "net.weights"
    darkserve("bench", cfg, "--save-weights", target, *QUICK)
    (line,) = json_lines("bench", cfg, *QUICK)
    assert not line["seeded"]
    assert 5 <= line["boxes"] <= 50
    assert "would overwrite" in refusal("bench", cfg, "--save-weights", target)


@pytest.mark.parametrize(("flags", "cause"), [(["--batch", "1,x"], "whole number"), (["--batch", 10**6], "at most")])
def test_bad_flags(flags, cause):
    assert cause in refusal("bench", *flags)
