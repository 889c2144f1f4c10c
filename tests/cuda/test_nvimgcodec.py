"""The binding to nvImageCodec, with the library's CPU decoder in the place of the card's."""

from importlib.metadata import distributions

import numpy as np
import pytest
from PIL import Image

from darkserve.engines.cuda.nvimgcodec import Decoder, Target
from darkserve.image import read_pixels
from tests import networks

INSTALLED = any(found.name.startswith("nvidia-nvimgcodec") for found in distributions())
pytestmark = pytest.mark.skipif(not INSTALLED, reason="needs nvImageCodec")
NO_DEVICE = -99999


class HostDecoder(Decoder):
    EXTENSION, BACKEND, MEMORY = "libjpeg_turbo_ext", 1, 2


def noise(width, height, mode="RGB"):
    pixels = np.random.default_rng(width).integers(0, 256, (height, width, 3), np.uint8)
    return networks.encoded(Image.fromarray(pixels).convert(mode), "JPEG", subsampling=0)


def decode(files, sizes):
    outputs = [np.full((height, width, 3), 7, np.uint8) for width, height in sizes]
    targets = [Target(output.ctypes.data, *output.shape[:2]) for output in outputs]
    return HostDecoder(NO_DEVICE).decode([np.frombuffer(data, np.uint8) for data in files], targets, 0), outputs


def test_each_file_fills_its_own_target():
    files = [noise(40, 24), noise(17, 33, "L"), noise(24, 40)]
    taken, outputs = decode(files, [(40, 24), (17, 33), (24, 40)])
    assert taken == [True] * 3
    for data, output in zip(files, outputs, strict=True):
        np.testing.assert_allclose(output, read_pixels(data), atol=1)


@pytest.mark.parametrize("bad", [noise(40, 25), noise(24, 40), noise(40, 24)[:100], b"not an image at all"], ids=len)
def test_a_file_that_does_not_parse_or_fit_is_refused_alone_and_writes_nothing(bad):
    good = noise(40, 24)
    taken, (untouched, output) = decode([bad, good], [(40, 24)] * 2)
    assert taken == [False, True]
    assert (untouched == 7).all()
    np.testing.assert_allclose(output, read_pixels(good), atol=1)
    assert decode([bad], [(40, 24)])[0] == [False]
