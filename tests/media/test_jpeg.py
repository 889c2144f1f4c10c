"""Which JPEGs are left for a GPU to decode, and how their orientation is told to it."""

import numpy as np
import pytest
from PIL import Image

import darkserve
from darkserve.media.decode import decode, for_device
from tests import networks

PIXELS = np.random.default_rng(0).integers(0, 256, (24, 40, 3), np.uint8)


def with_orientation(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return networks.encoded(PIXELS, "JPEG", exif=exif)


@pytest.mark.parametrize("orientation", range(10))
def test_the_steps_turn_the_stored_pixels_upright(orientation):
    data = with_orientation(orientation)
    jpeg, stored = for_device(data, 10**8), decode(with_orientation(1))
    start, down, across = jpeg.upright_steps(3 * 40)
    y, x, channel = np.indices(jpeg.shape)
    np.testing.assert_array_equal(stored.ravel()[start + y * down + x * across + channel], decode(data))
    np.testing.assert_array_equal(jpeg.decode(), decode(data))


def test_no_cut_off_file_is_left_for_the_device():
    thumbnail = networks.encoded(PIXELS[:8, :8], "JPEG")  # its end marker must not count
    data = networks.encoded(PIXELS, "JPEG", comment=thumbnail)
    assert for_device(data + b"a trailer", 10**8)
    assert not [length for length in range(len(data)) if for_device(data[:length], 10**8)]


def test_a_header_that_parsers_could_read_in_two_ways_is_not_left_for_the_device():
    """libjpeg gives a restart marker no length. A parser that does skips the small picture's size for the large's."""
    small, large = (networks.encoded(pixels, "JPEG") for pixels in (PIXELS, np.tile(PIXELS, (9, 9, 1))))
    data = small[:2] + b"\xff\xd0" + len(small).to_bytes(2) + small[2:] + large[2:]
    assert not for_device(data, 10**8)
    assert not for_device(small[:2] + b"\xff\xcc\x00\x02" + small[2:], 10**8)


def test_a_subsampling_that_the_decoders_widen_differently_is_not_left_for_the_device():
    data = networks.encoded(PIXELS, "JPEG")
    luma = data.index(b"\xff\xc0") + 11
    taken = [bool(for_device(data[:luma] + bytes([kind]) + data[luma + 1 :], 10**8)) for kind in (0x12, 0x41, 0x14)]
    assert taken == [True, False, False]


def test_other_files_are_not_left_for_the_device():
    assert not for_device(networks.encoded(PIXELS, "JPEG", progressive=True), 10**8)
    assert not for_device(networks.encoded(Image.fromarray(PIXELS).convert("CMYK"), "JPEG"), 10**8)
    assert not for_device(networks.encoded(PIXELS), 10**8)
    assert not for_device(networks.encoded(PIXELS, "JPEG"), 24 * 40 - 1)


@pytest.mark.parametrize("tile", [None, 64])
def test_a_host_engine_takes_an_undecoded_file_too(detector_cfg, tile):
    data = networks.encoded(networks.scene(size=(128, 128)), "JPEG", quality=95)
    model = darkserve.load(detector_cfg, device="reference")
    runner, want = model._runner, model.detect(data, tile=tile)
    (got,) = runner.run([for_device(data, 10**8)], runner.defaults.updated({"tile": tile}))
    assert len(want)
    np.testing.assert_array_equal(got.boxes, want.boxes)
