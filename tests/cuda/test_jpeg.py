"""The GPU's JPEG decoder gives libjpeg-turbo's pixels to the bit, or leaves the file to the host."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import simplejpeg
from PIL import Image

import darkserve
from darkserve.engines.cuda import open_engine
from darkserve.engines.cuda.arch import asked_arch
from darkserve.engines.engine import Frame, Placement
from darkserve.engines.resize import resize
from darkserve.errors import ImageError
from darkserve.graph import ops
from darkserve.media.decode import decode, for_device
from tests import networks
from tests.cuda.jpegs import SAMPLINGS, decode_on_device, mjpeg_frame, photo, segment
from tests.graph.cases import Net

SIDE = 96
SIZES = [(1, 1), (2, 9), (4, 3), (5, 2), (8, 8), (16, 16), (17, 15), (33, 47), (150, 101)]
KINDS = {
    "4:2:0": {},
    "4:4:4, own tables": {"subsampling": 0, "optimize": True},
    "4:2:2": {"subsampling": 1},
    "grey": {"mode": "L"},
    "restarts": {"restart_marker_rows": 1},
    "many restarts": {"restart_marker_blocks": 3},
}


@pytest.fixture
def workspace(new_workspace):
    return new_workspace(asked_arch())


def assert_exact(workspace, files):
    for number, (data, pixels) in enumerate(zip(files, decode_on_device(workspace, files), strict=True)):
        assert pixels is not None, f"file {number} was left to the host"
        np.testing.assert_array_equal(pixels, decode(data), f"file {number}")


@pytest.mark.parametrize("sampling", SAMPLINGS)
def test_every_sampling_size_and_restart_interval(either_card, workspace, sampling):
    sizes = SIZES if either_card is None else SIZES[-3:-1]
    files = [mjpeg_frame(*size, SAMPLINGS[sampling], interval) for size in sizes for interval in (0, 1, 2, 7, 999)]
    assert_exact(workspace, files)


def test_every_orientation(either_card, workspace):
    assert_exact(workspace, [photo(orientation=orientation) for orientation in range(1, 9)])


@pytest.mark.gpu
@pytest.mark.parametrize("kind", KINDS)
def test_every_quality(workspace, kind):
    assert_exact(workspace, [photo(333, 517, quality=quality, **KINDS[kind]) for quality in (1, 10, 50, 85, 95, 98)])
    assert_exact(workspace, [photo(97, 64, grain=255, quality=100, **KINDS[kind])])


@pytest.mark.gpu
@pytest.mark.parametrize("kind", KINDS)
def test_a_large_file_among_small_ones(workspace, kind):
    assert_exact(workspace, [photo(17, 16), photo(3001, 2003, **KINDS[kind]), photo(640, 480, **KINDS[kind])])


@pytest.mark.gpu
@pytest.mark.parametrize("optimize", [False, True])
@pytest.mark.parametrize("level", [0, 255])
def test_flat_margins(workspace, optimize, level):
    """Their codes repeat, so a wrong guess may stay wrong for as long as they last."""
    picture = Image.new("RGB", (1920, 1080), (level,) * 3)
    picture.paste(Image.fromarray(decode(photo(1500, 700))), (200, 190))
    assert_exact(workspace, [networks.encoded(picture, "JPEG", optimize=optimize)])


@pytest.mark.gpu
def test_padding_and_what_follows_the_picture_are_skipped(workspace):
    small, large = photo(96, 64, restart_marker_rows=1), photo(96, 128)
    padded = small.replace(b"\xff\xd1", b"\xff\xff\xff\xd1")[:-2] + b"\xff\xff\xd9"
    assert_exact(workspace, [padded, small + large, small + bytes(9000), small[:2] + segment(0xE5, large) + small[2:]])


def test_the_host_warns_of_more_frames(either_card, detector_cfg, tmp_path, caplog):
    (path := tmp_path / "frames.jpg").write_bytes(photo(96, 64) + photo(96, 64, quality=50))
    model = darkserve.load(detector_cfg, device="cuda")
    found = [model.detect(path), *model.detect_batch([path.read_bytes(), photo()]), model.detect(path, tile=64)]
    assert [len(each.warnings) for each in found] == [1, 1, 0, 1]
    assert f"{path}: The file has several pages or frames" in caplog.text


@pytest.mark.gpu
def test_zeros_that_no_flat_area_gives_are_left_to_the_host(workspace):
    """With the standard's tables they code blocks of -1, which may end just where the picture does."""
    header = photo(8, 8, mode="L")[: for_device(photo(8, 8, mode="L"), 64).scan_start]
    header = header.replace(b"\x08\x00\x08\x00\x08", b"\x08\x00\x08\x00\x40")  # eight blocks of 191 bits
    data = header + bytes(191) + b"\xff\xd9"
    assert simplejpeg.decode_jpeg(data).shape == (8, 64, 3)
    assert decode_on_device(workspace, [data]) == [None]


def ended_at(data, length):
    return data[:length] + b"\xff\xd9"


@pytest.mark.gpu
@pytest.mark.parametrize("kind", KINDS)
def test_a_file_with_a_part_missing_is_left_to_the_host(workspace, kind):
    whole = [photo(*size, **KINDS[kind]) for size in [(333, 517), (640, 480)]]
    cut = [ended_at(data, length) for data in whole for length in (len(data) // 8, len(data) // 2, len(data) - 4)]
    marker = whole[1].index(b"\xff\xd3" if "restarts" in kind else b"\xff\xd9")
    cut.append(whole[1][: marker - 4] + whole[1][marker:])  # every marker is left
    cut.append(ended_at(whole[0], for_device(whole[0], 10**8).scan_start))
    assert [pixels is not None for pixels in decode_on_device(workspace, whole + cut)] == [True] * 2 + [False] * 8


def mutated(data, rng):
    scan = for_device(data, 10**8).scan_start
    start = int(rng.integers(2, scan) if rng.random() < 0.3 else rng.integers(scan, len(data) - 2))
    length = int(rng.integers(1, 60))
    old, new = [
        (1, bytes([data[start] ^ 1 << int(rng.integers(8))])),
        (1, rng.bytes(1)),
        (length, rng.bytes(length)),
        (length, b""),
        (0, rng.bytes(length)),
        (3 * length, bytes(3 * length)),
        (0, bytes([0xFF, int(rng.choice([0, 1, 0xC4, 0xD0, 0xD1, 0xD2, 0xD8, 0xD9, 0xFF]))])),
    ][rng.choice(7, p=[0.4, *[0.1] * 6])]
    return data[:start] + new + data[min(start + old, len(data) - 2) :]


@pytest.mark.gpu
@pytest.mark.parametrize("kind", KINDS)
def test_a_damaged_file_gets_the_hosts_pixels_or_none_and_harms_no_other(workspace, kind):
    good, rng, passed = photo(160, 112, **KINDS[kind]), np.random.default_rng(0), 0
    for _ in range(10):
        damaged = [mutated(good, rng) for _ in range(30)]
        first, *found, last = decode_on_device(workspace, [good, *damaged, good])
        np.testing.assert_array_equal([first, last], [decode(good)] * 2)
        for data, pixels in zip(damaged, found, strict=True):
            if pixels is not None:
                np.testing.assert_array_equal(pixels, decode(data))
                passed += 1
    assert 30 < passed < 270


@pytest.fixture
def engine(either_card):
    """It classifies an image as its own resized pixels."""
    net = Net(3, SIDE, SIDE)
    graph = net.finish(net.add(ops.Gather(np.arange(3 * SIDE * SIDE, dtype=np.int32).reshape(-1, 1, 1)), 0))
    return open_engine(graph, "fp32", 0)


def on_device_only(data):
    return for_device(data, 10**8)._replace(decode=lambda: pytest.fail("decoded on the host"))


def check(engine, files, given):
    found = engine.classify([Frame(pixels, Placement(SIDE, SIDE)) for pixels in given])
    for data, scores in zip(files, found, strict=True):
        want = resize(Frame(decode(data), Placement(SIDE, SIDE)), engine.network.graph.input_shape)
        np.testing.assert_allclose(scores.values, want.ravel(), atol=1e-6)


def test_files_run_beside_plain_pixels(engine):
    files = [photo(640, 480), photo(333, 517, orientation=6), photo(97, 64, subsampling=1), photo(mode="L"), photo(200)]
    check(engine, files, [decode(files[0]), *map(on_device_only, files[1:4]), decode(files[4])])


def test_a_file_with_extra_bytes_is_decoded_on_the_host(engine):
    files = [photo(), photo(151)[:-2] + b"some more bytes in the scan\xff\xd9", photo(16, 17)]
    check(engine, files, [on_device_only(files[0]), for_device(files[1], 10**8), on_device_only(files[2])])


def test_a_damaged_file_is_an_error_and_harms_no_later_call(engine):
    good = photo(640, 480)
    given = [on_device_only(good), for_device(ended_at(good, len(good) // 2), 10**8)]
    with pytest.raises(ImageError, match="cut off"):
        engine.classify([Frame(jpeg, Placement(SIDE, SIDE)) for jpeg in given])
    check(engine, [good], [on_device_only(good)])


def test_threads_decode_side_by_side_without_mixing_their_images(engine):
    def work(thread):
        files = [photo(100 + 8 * thread + k, 60 + k) for k in range(8)]
        for _ in range(3):
            check(engine, files, map(on_device_only, files))

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(work, range(4)))
