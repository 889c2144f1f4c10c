import socket

import pytest

import darkserve
from benchmarks.camera_rig import write_clip
from darkserve.media.video import receiver
from darkserve.streams import cameras
from tests.cli.running import on_cpu
from tests.networks import scene


@pytest.fixture
def model(detector_cfg):
    with darkserve.load(detector_cfg, device="cpu") as model:
        yield model


@pytest.fixture
def detect(detector_cfg):
    return on_cpu("detect", detector_cfg)


@pytest.fixture
def clip(tmp_path):
    """Gives a short clip of one coloured cell."""

    def write(colour="red", size=(64, 64)):
        return write_clip(tmp_path / f"{colour}{size[0]}.ts", [scene({(1, 2): colour}, size)] * 30, g="3", qp="5")

    return write


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(cameras, "PATIENCE_SECONDS", 0)


@pytest.fixture
def unheard():
    """An address at which nothing listens."""
    with socket.socket() as bound:
        bound.bind(("127.0.0.1", 0))
        yield f"rtsp://me:secret@127.0.0.1:{bound.getsockname()[1]}/live"


@pytest.fixture(autouse=True)
def _short_pauses(monkeypatch):
    monkeypatch.setattr(receiver, "FIRST_PAUSE_SECONDS", 0.01)
    monkeypatch.setattr(receiver, "LONGEST_PAUSE_SECONDS", 0.1)
