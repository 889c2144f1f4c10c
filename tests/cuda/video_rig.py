"""A card with a video decoder, real or mock, and the pictures that its tests encode."""

import logging
from contextlib import closing
from functools import partial

import av
import numpy as np
import pytest
from PIL import Image

import darkserve
from darkserve.engines.cuda import open_engine
from darkserve.engines.engine import Frame, Placement
from darkserve.media.video import gpu_decoding
from darkserve.media.video.files import read_frames
from tests.cuda.mock import nvdec
from tests.graph.cases import Net
from tests.networks import scene

WIDTH, HEIGHT, SIDE = 208, 152, 96  # above every card's least size, and not whole blocks
GROUND = np.asarray(
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (19, 26, 3), np.uint8)).resize((WIDTH, HEIGHT))
)
FRAMES = [np.roll(GROUND, 7 * k, axis=k % 2) for k in range(23)]
CELLS = [scene({(k % 4, 2): "red"}, (WIDTH, HEIGHT)) for k in range(23)]
WHOLE, LETTERBOX = Placement(SIDE, SIDE), Placement(SIDE, 70, 0, 13)

mock_only = pytest.mark.parametrize("either_card", ["mock"], indirect=True)


@pytest.fixture
def card(either_card, monkeypatch, caplog):
    caplog.set_level(logging.INFO, "darkserve")
    if either_card:
        either_card.tunes = False
        monkeypatch.setattr(gpu_decoding, "_create", partial(nvdec.Decoder, either_card))
        monkeypatch.setattr(gpu_decoding, "CDLL", lambda name: None)
        monkeypatch.setattr(av.codec.hwaccel, "hwdevices_available", lambda: ["cuda"])
    return either_card


@pytest.fixture
def seen(card):
    """Gives the network's input for each picture, from 0 to 255."""
    net = Net(3, SIDE, SIDE)
    graph = net.finish(net.pool(0, size=1, stride=1))
    with closing(open_engine(graph, "fp32", 0)) as engine:
        yield lambda pictures, placement=WHOLE: [
            255 * scores.values for scores in engine.classify([Frame(pixels, placement) for pixels in pictures])
        ]


@pytest.fixture
def model(card, detector_cfg):
    with darkserve.load(detector_cfg, device="cuda") as model:
        yield model


def pixels_of(path, **settings):
    return [frame.pixels for frame in read_frames(str(path), **settings)]
