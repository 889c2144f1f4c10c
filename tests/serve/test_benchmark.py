"""The server's benchmark runs, and stops by itself. Its figures mean nothing here."""

import json
import shutil
import subprocess
import sys

import pytest

from tests.networks import encoded, scene, section
from tests.serve.running import ROOT

pytestmark = pytest.mark.skipif(not shutil.which("wrk") or sys.platform != "linux", reason="needs wrk and Linux")


@pytest.fixture
def cfg(tmp_path):
    cfg = tmp_path / "small.cfg"
    cfg.write_text(
        section("net", width=64, height=64, channels=3)
        + section("convolutional", filters=8, size=8, stride=8, activation="linear")
        + section("yolo", mask=0, anchors="8,8", classes=3, num=1)
    )
    return cfg


def test_two_checkouts_in_turn(cfg, tmp_path):
    (tmp_path / "a.jpg").write_bytes(encoded(scene(), "JPEG"))
    flags = ["--device", "cpu", "--small", cfg, "--baseline", ROOT, "--parts", "single", "--repeats", "1"]
    command = [sys.executable, "-m", "benchmarks.server_versus", *flags, tmp_path / "a.jpg"]
    ours, baseline, ratio, _ = subprocess.check_output(command, cwd=ROOT, text=True).splitlines()
    assert float(ratio[40:]) == pytest.approx(float(ours[40:].split()[0]) / float(baseline[40:].split()[0]), abs=0.01)


def test_rows_with_and_without_wrk(cfg):
    flags = ["--device", "cpu", "--small", cfg, "--large", cfg, "--seconds", "1", "--connections", "4"]
    flags += ["--rows", "rate,overload,sink,return,many", "--overloads", "1"]
    output = subprocess.check_output([sys.executable, "-m", "benchmarks.server", *flags], cwd=ROOT)
    rate, overload, sink, returned, many = map(json.loads, output.splitlines())
    (run,) = rate["runs"]
    assert 5 <= rate["boxes"] <= 50
    assert 0 < run["replies"] <= run["statuses"]["200"]
    assert set(overload["rounds"][0]["statuses"]) <= {"200", "429"}
    assert sink["share_of_best"] > 0  # on a slow machine, the excess is still pausing when the load ends
    assert (returned["same_bits"], returned["distinct_answers"]) == (True, 1)
    assert (many["distinct_answers"], many["wrong"]) == (20, 0)
    assert many["peak_counted_bytes"] <= many["budget_bytes"]
