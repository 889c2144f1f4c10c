import json
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from benchmarks.peer_table import CARDS, Row, markdown, roofline_ms
from darkserve.formats.darknet.cfg import read_cfg
from darkserve.formats.darknet.network import read_network
from darkserve.formats.darknet.seeded import seeded_network
from darkserve.formats.locate import locate_model
from tests.graph.cases import newer_yolo
from tests.networks import section

ROOT = Path(__file__).parents[2]
EVERY_KIND = "".join(
    [
        section("net", width=18, height=14, channels=3),
        section("convolutional", filters=8, size=3, pad=1, batch_normalize=1, activation="mish"),
        section("convolutional", filters=8, size=3, pad=1, groups=8, activation="logistic"),
        section("sam", **{"from": -2}),
        section("route", layers=-1, groups=2, group_id=1),
        section("shortcut", **{"from": 0}, activation="leaky"),
        section("route", layers=0),
        section("shortcut", **{"from": 4}, activation="linear"),
        section("maxpool", size=2, stride=2),
        section("maxpool", size=2, stride=2),  # an odd map: padded on one side alone
        section("maxpool", size=2, stride=1),
        section("maxpool", size=5, stride=1),
        section("route", layers="-1,-3"),
        section("upsample", stride=2),
        section("convolutional", filters=5, size=3, stride=2, pad=1, activation="swish"),
    ]
)


@pytest.fixture
def cfg(tmp_path):
    path = tmp_path / "every-kind.cfg"
    path.write_text(EVERY_KIND)
    return path


@pytest.mark.parametrize("model", [None, "yolov3-tiny", "yolov4-tiny", "yolov7-tiny", newer_yolo])
def test_the_torch_module_computes_the_graph(model, cfg):
    torch = pytest.importorskip("torch")
    from benchmarks.torch_network import TorchNetwork

    if callable(model):
        graph = model()
    else:
        graph = seeded_network(read_cfg(locate_model(model or cfg)[1]), size=(96, 64) if model else None).graph
    x = np.random.default_rng(0).random((2, *graph.input_shape), np.float32)
    with torch.no_grad():
        outputs = TorchNetwork(graph).to(memory_format=torch.channels_last)(torch.tensor(x))
    for got, want in zip(outputs, graph.run(x), strict=True):
        np.testing.assert_allclose(got.numpy(), want, atol=2e-3 * want.std())


def test_the_roofline_is_the_longer_of_arithmetic_and_traffic():
    graph = read_network(locate_model("conv-relu-pool")[1], None).graph
    flops, values = 2 * 512 * 512 * 9 * 32 * 32, 2 * 512 * 32 * 32 + 512 * 512 * 9
    assert roofline_ms(graph, 1, CARDS["H200"]) == pytest.approx(flops / 798e9)
    assert roofline_ms(graph, 1, CARDS["H200"]._replace(terabytes=0.1)) == pytest.approx(2 * values / 0.1e9)


def test_the_table_summarises_only_complete_columns_of_networks():
    rows = [
        Row("a", 1, "a", milliseconds={"torch": 8, "compile": 3, "darkserve": 1}, roofline_ms=0.5),
        Row("b", 1, "b", milliseconds={"torch": 4, "darkserve": 2}, failures={"compile": "ran out of time"}),
        Row("conv-relu-pool", 1, "conv-relu-pool", milliseconds={"torch": 100, "compile": 100, "darkserve": 1}),
    ]
    lines = markdown(rows, ["torch", "compile", "darkserve"]).splitlines()
    assert "| a | 1 | 8.00 | 3.00 | 1.00 | 8.00x | 3.00x | 0.500 | 50% |" in lines
    assert "| Geometric mean of 2 network rows |  |  |  |  | 4.00x | - |  |  |" in lines
    assert "| Worst of 2 network rows |  |  |  |  | 2.00x | - |  |  |" in lines
    assert "- b, batch 1, compile: ran out of time" in lines


def peers(*arguments):
    command = [sys.executable, "-m", "benchmarks.peers", "--device", "reference", *map(str, arguments)]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True)


def test_the_other_precisions_and_cards_are_timed_beside_cutlass(cfg):
    line = json.dumps({"model": "every-kind", "batch": 2, "ms": 1e6})
    done = peers(cfg, "--batch", 2, "--peers", "sm86,sm75", "--cutlass", shlex.join(["sh", "-c", f"echo '{line}'"]))
    assert done.returncode == 0, done.stderr
    header, _, row, *_ = (line.split(" | ") for line in done.stdout.splitlines() if line.startswith("|"))
    cells = dict(zip(header, row, strict=True))
    assert (cells["CUTLASS, bare"], cells["fp16 as sm_86 / CUTLASS, bare"]) == ("1000000", "0.00")
    assert "fp16 as sm_75 / fp16 as sm_86 |" in cells


def test_the_peers_are_compared_on_the_photo_that_is_given(cfg, tmp_path):
    arguments = cfg, "--batch", 1, "--peers", "sm86", "--image", tmp_path / "photo.png"
    assert "photo.png" in peers(*arguments).stderr
    Image.new("L", (5, 7), 90).save(tmp_path / "photo.png")
    assert peers(*arguments).returncode == 0


def test_a_compilation_that_runs_out_of_time_costs_no_other_figure(cfg, tmp_path):
    pytest.importorskip("torch")
    done = peers(cfg, "--batch", 2, "--compile-seconds", 0, "--out", tmp_path / "rows.json")
    (row,) = json.loads((tmp_path / "rows.json").read_text())
    assert done.returncode == 1
    assert row["failures"] == {"compile": "ran out of time while getting ready"}
    assert set(row["milliseconds"]) == {"torch", "cudnn", "darkserve"}
    assert 0 < row["differences"]["darkserve"] < 2e-4
    assert "| every-kind, 18x14 | 2 |" in done.stdout


def test_a_network_with_no_layer_for_int8_is_timed_without_it():
    done = peers("conv-relu-pool", "--batch", 1, "--peers", "fp32,int8")
    assert done.returncode == 0, done.stderr
    assert "| Network | Batch | fp32 |\n" in done.stdout
