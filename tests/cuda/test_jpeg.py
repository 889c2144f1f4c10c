"""JPEGs decoded on the GPU give the pixels that Pillow gives."""

import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image, ImageOps

from darkserve.engines.cuda import open_engine
from darkserve.engines.engine import Frame, Jpeg, Placement
from darkserve.engines.resize import resize
from darkserve.errors import ImageError
from darkserve.graph import ops
from darkserve.media.decode import decode, for_device
from tests import networks
from tests.graph.cases import Net

pytestmark = pytest.mark.gpu
SIDE = 96


@pytest.fixture
def engine():
    """It classifies an image as its own resized pixels."""
    net = Net(3, SIDE, SIDE)
    graph = net.finish(net.add(ops.Gather(np.arange(3 * SIDE * SIDE, dtype=np.int32).reshape(-1, 1, 1)), 0))
    engine = open_engine(graph, "fp32", 0)
    if not engine.decodes_jpeg():
        pytest.skip("needs nvJPEG and a card with a JPEG unit")
    return engine


def photo(width=150, height=101, mode="RGB", orientation=1, **settings):
    coarse = np.random.default_rng(width).integers(0, 256, (5, 7, 3), np.uint8)
    exif = Image.Exif()
    exif[0x0112] = orientation
    image = Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC).convert(mode)
    return networks.encoded(image, "JPEG", exif=exif, quality=90, **settings)


def on_device_only(data):
    return for_device(data, 10**8)._replace(decode=lambda: pytest.fail("decoded on the host"))


def check(engine, files, given):
    found = engine.classify([Frame(pixels, Placement(SIDE, SIDE)) for pixels in given])
    for data, scores in zip(files, found, strict=True):
        want = resize(Frame(decode(data), Placement(SIDE, SIDE)), engine.network.graph.input_shape)
        np.testing.assert_allclose(255 * scores.values, 255 * want.ravel(), atol=1.001)


def test_every_orientation(engine):
    files = [photo(orientation=orientation) for orientation in range(1, 9)]
    check(engine, files, map(on_device_only, files))


def test_sizes_and_subsamplings_beside_plain_pixels(engine):
    files = [photo(640, 480), photo(333, 517, subsampling=0), photo(97, 64, subsampling=1), photo(mode="L"), photo(200)]
    check(engine, files, [decode(files[0]), *map(on_device_only, files[1:4]), decode(files[4])])


def test_files_that_one_check_cannot_hold_still_go_to_the_device(engine):
    files = [photo(100 + k) + bytes(3 << 20) for k in range(12)]
    check(engine, files, map(on_device_only, files))


def test_what_the_device_refuses_is_decoded_on_the_host(engine):
    files = [photo(), photo(151, progressive=True), photo(16, 17)]
    given = [for_device(data, 10**8) for data in (files[0], photo(151), files[2])]
    given[1] = given[1]._replace(data=np.frombuffer(files[1], np.uint8), decode=lambda: decode(files[1]))
    check(engine, files, given)


def test_a_damaged_file_is_an_error_and_harms_no_later_call(engine):
    good = photo()
    tables = good.index(b"\xff\xc4")
    bad = good[: tables + 5] + b"\xfe" * 16 + good[tables + 21 :]  # a Huffman table with impossible counts
    jpeg = for_device(good, 10**8)._replace(data=np.frombuffer(bad, np.uint8), decode=lambda: decode(bad))
    with pytest.raises(ImageError):
        engine.classify([Frame(jpeg, Placement(SIDE, SIDE))])
    check(engine, [good], [on_device_only(good)])


KINDS = {
    "4:2:0": {},
    "4:4:4, own tables": {"subsampling": 0, "optimize": True},
    "4:2:2": {"subsampling": 1},
    "grey": {"mode": "L"},
    "restarts": {"restart_marker_rows": 1},
    "many restarts": {"restart_marker_blocks": 3},
}


def ended_at(data, length):
    return data[:length] + b"\xff\xd9"


@pytest.mark.parametrize("kind", KINDS)
def test_the_check_tells_whole_files_from_cut_ones(kind):
    """It runs on any card, with or without a JPEG unit."""
    from darkserve.engines.cuda.driver import Gpu
    from darkserve.engines.cuda.jpeg_check import JpegChecker

    whole = [photo(*size, **KINDS[kind]) for size in [(17, 16), (333, 517), (640, 480), (3000, 2000)]]
    cut = [ended_at(data, length) for data in whole[1:] for length in (100, len(data) // 2, len(data) - 4)]
    marker = whole[2].index(b"\xff\xd3" if "restarts" in kind else b"\xff\xd9")
    cut.append(whole[2][: marker - 4] + whole[2][marker:])  # every marker is left
    files, gpu = [*whole, whole[1] + whole[2], *cut, b""], Gpu(0)
    with gpu.current():
        checker = JpegChecker(gpu)
        checker.start([np.frombuffer(data, np.uint8) for data in files])
        verdicts = checker.verdicts()
    assert verdicts == [True] * 5 + [False] * 11


@pytest.mark.parametrize("kind", KINDS)
def test_a_part_of_a_file_with_an_end_marker_is_an_error(engine, kind):
    good = photo(640, 480, **KINDS[kind])
    for length in np.linspace(len(good) // 4, len(good) - 4, 8).astype(int):
        given = [on_device_only(good), for_device(ended_at(good, length), 10**8)]
        with pytest.raises(ImageError, match="cut off"):
            engine.classify([Frame(jpeg, Placement(SIDE, SIDE)) for jpeg in given])
    check(engine, [good], [on_device_only(good)])


def decoded_by_the_unit(decoder, data, shape):
    """With as many bytes again after the pixels, which start as 7. None if the file is refused or is not whole."""
    from darkserve.engines.cuda import driver

    jpeg, stream = Jpeg(np.frombuffer(data, np.uint8), shape, 1, None), driver.new_stream()
    target = driver.Buffer(2 * math.prod(shape), pinned=True)
    target.host[:] = 7
    good = decoder.decode([jpeg], [target.address], stream) == decoder.checker.verdicts() == [True]
    stream.synchronize()
    assert (target.host[math.prod(shape) :] == 7).all()
    return target.host.copy() if good else None


@pytest.fixture
def decoder(engine):
    with (workspace := engine.network.workspace).gpu.current():
        yield workspace.jpeg_decoders.result()[0]


@pytest.mark.parametrize("kind", KINDS)
def test_no_damaged_file_that_passes_shows_an_earlier_files_pixels(decoder, kind):
    good, rng, passed = photo(160, 112, **KINDS[kind]), np.random.default_rng(0), 0
    plain = Image.new(KINDS[kind].get("mode", "RGB"), (160, 112))
    subsampling = {"subsampling": KINDS[kind].get("subsampling", -1)}
    earlier = [networks.encoded(image, "JPEG", **subsampling) for image in (plain, ImageOps.invert(plain))]
    for start in rng.integers(good.index(b"\xff\xda") + 14, len(good) - 2, 150):
        stop = min(start + rng.integers(0, 60), len(good) - 2)
        damaged, outcomes = good[:start] + rng.bytes(rng.integers(0, 60)) + good[stop:], []
        for data in earlier:
            assert decoded_by_the_unit(decoder, data, (112, 160, 3)) is not None
            outcomes.append(decoded_by_the_unit(decoder, damaged, (112, 160, 3)))
        assert np.array_equal(*outcomes)
        passed += outcomes[0] is not None
    assert 0 < passed < 150


def test_a_second_and_larger_picture_in_a_file_is_never_written(decoder):
    small, large = photo(96, 64), photo(96, 128)
    frame, expected = large[large.index(b"\xff\xc0") :], decoded_by_the_unit(decoder, small, (64, 96, 3))
    thumbnail = b"\xff\xe5" + (len(large) + 2).to_bytes(2) + large
    for data in small + large, small[:-2] + frame, small[:2] + thumbnail + small[2:]:
        found = decoded_by_the_unit(decoder, data, for_device(data, 10**8).shape)
        assert found is None or np.array_equal(found, expected)


def test_threads_decode_side_by_side_without_mixing_their_images(engine):
    def work(thread):
        files = [photo(100 + 8 * thread + k, 60 + k) for k in range(8)]
        for _ in range(10):
            check(engine, files, map(on_device_only, files))

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(work, range(4)))
