"""The parts that need no process of their own."""

import io
import logging
import mmap
import socket
import tracemalloc
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import ExifTags, Image

from darkserve.cli import serve_logs
from darkserve.engines.engine import Boxes
from darkserve.errors import ImageError, ImageTooLargeError, OptionError
from darkserve.media.image import image_pixels
from darkserve.media.jpeg import plain_jpeg_size
from darkserve.options import ClassifyOptions, DetectOptions
from darkserve.runtime.result_builder import Ranking
from darkserve.serve import setting_values as parsing
from darkserve.serve.engine.peer import Peer
from darkserve.serve.engine.shadows import Shadows
from darkserve.serve.errors import OverloadedError, TooLargeError
from darkserve.serve.ipc.memory import Arena, Progress, SharedCounters
from darkserve.serve.ipc.messages import Cancel, Done, EngineStatus, Submit, Unpacker, pack
from darkserve.serve.launch import warn_if_open
from darkserve.serve.worker.lease import RequestLease
from tests.networks import encoded

seeded = settings(derandomize=True, deadline=None, max_examples=50, database=None)
NOISE = np.random.default_rng(0).integers(0, 256, (37, 53, 3), np.uint8)


@seeded
@given(st.lists(st.tuples(st.integers(1, 5 * mmap.PAGESIZE), st.none() | st.integers(0, 100)), max_size=60))
def test_blocks_never_overlap_and_all_the_room_comes_back(steps):
    size = 32 * mmap.PAGESIZE
    arena, blocks = Arena(size), []
    for number, (length, to_free) in enumerate(steps, 1):
        if (offset := arena.allocate(length)) is not None:
            arena.array(offset, (length,))[:] = number
            blocks.append((offset, length, number))
        if blocks and to_free is not None:
            arena.free(blocks.pop(to_free % len(blocks))[0])
    for offset, length, number in blocks:
        assert (arena.array(offset, (length,)) == number).all()
        arena.free(offset)
    assert arena.allocate(size) is not None


@pytest.mark.skipif(not hasattr(mmap, "MADV_REMOVE"), reason="needs Linux")
def test_free_pages_go_back_to_the_system():
    arena = Arena(2 << 20, kept=1 << 20)
    offset = arena.allocate((1 << 20) + 100)
    block = arena.array(offset, ((1 << 20) + 100,))
    block[0] = block[-1] = 7
    arena.free(offset)
    assert (block[0], block[-1]) == (7, 0)

    in_use, freed = arena.allocate(100), arena.allocate(100)
    arena.memory[in_use] = arena.memory[freed] = 7
    arena.free(freed)
    arena.trim()
    assert (arena.memory[in_use], arena.memory[freed]) == (7, 0)


def test_an_arena_works_where_pages_cannot_be_given_back(monkeypatch):
    monkeypatch.setattr(mmap, "MADV_REMOVE", -1, raising=False)  # which the system refuses
    arena = Arena(2 * mmap.PAGESIZE, kept=mmap.PAGESIZE)
    arena.free(arena.allocate(2 * mmap.PAGESIZE))
    arena.trim()
    assert arena.allocate(2 * mmap.PAGESIZE) == 0


def test_a_late_mark_leaves_the_next_image_whole():
    arena = Arena(4 * mmap.PAGESIZE)
    old = [arena.allocate(10) for _ in range(3)]
    for offset in old:
        arena.free(offset)
    image = arena.array(arena.allocate(3 * mmap.PAGESIZE), (3 * mmap.PAGESIZE,))
    image[...] = 7
    for offset, progress in zip(old, Progress, strict=True):
        arena.mark(offset, progress)
    assert (image == 7).all()
    assert list(map(arena.progress, old)) == list(Progress)


def shared_state(memory=10**6, max_pixels=10**6):
    return SimpleNamespace(
        settings=SimpleNamespace(request_memory=memory, queue_size=1, max_pixels=max_pixels),
        arenas=[Arena(memory), Arena(memory)],
        memory=SharedCounters(2),
        queues=SharedCounters(2, 2),
    )


def test_workers_share_the_limits_and_the_last_holder_gives_all_back():
    shared = shared_state()
    with RequestLease(shared, 0) as first, RequestLease(shared, 1) as second:
        first.block((600_000,))
        first.join_queue(1)
        with pytest.raises(OverloadedError):
            second.take(500_000)
        with pytest.raises(TooLargeError):
            second.take(1_000_001)
        assert (second.join_queue(1), second.join_queue(0)) == (False, True)
        first.hold()
    assert (shared.memory.total(), shared.queues.total(0), shared.queues.total(1)) == (600_000, 0, 1)
    first.release()
    assert (shared.memory.total(), shared.queues.total(1)) == (0, 0)


@seeded
@given(st.integers(1, 300))
def test_messages_survive_being_cut_anywhere(step):
    rows = np.arange(24, dtype=np.float32).reshape(3, 8)
    results = [Boxes(part[:, :4], part[:, 4], part[:, 5].astype(np.int32), True, "fp16") for part in (rows, rows[:0])]
    results += [Ranking(rows[0, :1], np.int32([2]), "fp32")]
    others = [
        Submit(1, "m", 64, (3, 4, 3), DetectOptions(classes="a,b"), False, (9, 1)),
        Submit(2, "m", 64, (3, 4, 1), ClassifyOptions(), True),
        Cancel(1),
        EngineStatus("cpu"),
    ]
    answers = [Done(k, result, 1.5, 2.5, ("odd",)) for k, result in enumerate([*results, ImageError("cut off")])]
    stream, unpacker = b"".join(map(pack, [answers, *others])), Unpacker()
    (*answered, failed), *got = (
        message for start in range(0, len(stream), step) for message in unpacker.feed(stream[start : start + step])
    )
    assert [(type(message), message) for message in got] == [(type(message), message) for message in others]
    assert repr(failed) == repr(answers[-1])
    for k, (answer, sent) in enumerate(zip(answered, results, strict=True)):
        assert (type(answer.outcome), answer._replace(outcome=None)) == (type(sent), Done(k, None, 1.5, 2.5, ("odd",)))
        for got_field, sent_field in zip(answer.outcome, sent, strict=True):
            np.testing.assert_array_equal(got_field, sent_field, strict=True)


def test_no_cache_keeps_the_classes_that_a_client_names():
    tracemalloc.start()
    for k in range(8):
        job = Submit(k, "m", 64, (3, 4, 3), DetectOptions(classes=str(k) * 10**6), False)
        assert list(Unpacker().feed(pack(job))) == [job]
    del job
    kept, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert kept < 10**6
    assert (
        DetectOptions(classes="a,b," * 1000).classes == DetectOptions(classes=["a", "b"] * 1000).classes == ("a", "b")
    )


def test_an_engine_skips_a_dead_workers_jpeg_that_has_been_overwritten():
    arena = Arena(4 * mmap.PAGESIZE)
    data = jpeg()
    arena.memory[: len(data)] = data
    ours, theirs = socket.socketpair()
    with ours, theirs:
        for number, offset in enumerate([2 * mmap.PAGESIZE, 0]):
            theirs.sendall(pack(Submit(number, "m", offset, NOISE.shape, DetectOptions(), False, (len(data), 1))))
        (request,), _ = Peer(ours, arena, None).receive(print)
    assert (request.id, request.pixels.shape) == (1, NOISE.shape)


class _Runner:
    """All that `Shadows` sees of a model."""

    def __init__(self, size, host):
        self.host = host
        self.name, self.engine, self.shadow_bytes, self.pinned, self.away = "m", self, size, False, False

    def keep_shadow(self, keep):
        assert not self.away
        if keep and self.host.free < self.shadow_bytes:
            raise MemoryError
        self.host.free += -self.shadow_bytes if keep else self.shadow_bytes
        self.pinned = keep

    def park(self):
        assert self.pinned
        self.away = True

    def unpark(self):
        self.away = False


@seeded
@given(st.integers(0, 12), st.integers(0, 12), st.lists(st.tuples(st.integers(0, 3), st.booleans())))
def test_shadow_buffers_are_counted_exactly_and_standby_ones_take_no_needed_room(cap, ram, steps):
    host = SimpleNamespace(free=ram)
    shadows = Shadows(SimpleNamespace(shadow_memory=cap, devices=["cpu"]), SimpleNamespace(engines_on_device=1))
    runners = [_Runner(size, host) for size in (1, 2, 3, 4)]
    for index, settle in steps:
        runner, needed = runners[index], sum(runner.shadow_bytes for runner in runners if runner.away)
        if runner.away:
            shadows.unpark(runner)
        else:
            assert shadows.park(runner) == runner.away == (needed + runner.shadow_bytes <= min(cap, ram))
        if settle:
            shadows.settle(runner for runner in runners if not runner.away)
        assert shadows.parked | shadows.standby == {runner: runner.shadow_bytes for runner in runners if runner.pinned}
        assert sum(runner.shadow_bytes for runner in runners if runner.pinned) <= cap
    for runner in list(shadows.parked):
        shadows.unpark(runner)
    shadows.settle(runners)
    assert not (shadows.parked or shadows.standby or any(runner.pinned for runner in runners))


def jpeg(image=NOISE, orientation=None, **options):
    if orientation:
        options["exif"] = Image.Exif()
        options["exif"][ExifTags.Base.Orientation] = orientation
    return encoded(image, "JPEG", **options)


FILES = {
    "4:2:0": (jpeg(), True),
    "4:2:2": (jpeg(subsampling=1), True),
    "4:4:4": (jpeg(subsampling=0), True),
    "progressive": (jpeg(progressive=True), True),
    "grey": (jpeg(NOISE[..., 0]), True),
    "upright": (jpeg(orientation=1), True),
    "trailing bytes": (jpeg() + b"more", True),
    "turned": (jpeg(orientation=6), False),
    "turned by XMP": (jpeg(xmp=b'<x tiff:Orientation="8"/>'), False),
    "turned, after padding": (b"\xff\xd8\xff" + jpeg(orientation=3)[2:], False),
    "CMYK": (jpeg(Image.fromarray(NOISE).convert("CMYK")), False),
    "PNG": (encoded(NOISE), False),
}


@pytest.mark.parametrize("channels", [1, 3, 4])
@pytest.mark.parametrize("name", FILES)
def test_the_fast_decoder_gives_the_pixels_of_the_plain_one(name, channels):
    (data, fast), shared = FILES[name], shared_state()
    assert bool(plain_jpeg_size(data)) == fast
    with RequestLease(shared, 0) as lease:
        pixels = lease.decode(data, channels)
        np.testing.assert_array_equal(
            shared.arenas[0].array(lease.offset, pixels.shape), image_pixels(io.BytesIO(data), channels, 10**6, print)
        )
        assert shared.memory.total() == pixels.nbytes


@pytest.mark.parametrize("progressive", [False, True])
def test_a_jpeg_that_is_cut_anywhere_is_refused(progressive):
    data = jpeg(progressive=progressive)
    for length in range(0, len(data) - 20, 41):
        with RequestLease(shared_state(), 0) as lease, pytest.raises(ImageError):
            lease.decode(data[:length], 3)


def test_a_jpeg_with_too_many_pixels_is_refused():
    with RequestLease(shared_state(max_pixels=37 * 53 - 1), 0) as lease, pytest.raises(ImageTooLargeError):
        lease.decode(jpeg(), 3)


@pytest.mark.parametrize(
    ("text", "size"), [("8GB", 8 * 10**9), (" 1.5 GiB", 3 << 29), ("512m", 512 * 10**6), ("4096", 4096), ("0", 0)]
)
def test_shadow_memory_as_a_size(text, size):
    assert parsing.parse_bytes_or_share("--shadow-memory", text) == size


@pytest.mark.parametrize("share", ["0.25", "1", "1.0", ".5"])
def test_shadow_memory_as_a_share(share):
    assert parsing.parse_bytes_or_share("--shadow-memory", share) == int(float(share) * parsing.usable_memory())


@pytest.mark.parametrize("text", ["1.5", "2", "50", "-0.1", "-1GB", "nan", "inf", "50%", "", "1,5GB", "8 lots", "1e9"])
def test_any_other_shadow_memory_is_refused(text):
    with pytest.raises(OptionError, match="--shadow-memory"):
        parsing.parse_bytes_or_share("--shadow-memory", text)


def test_device_lists():
    assert parsing.parse_devices("cuda:0,1") == parsing.parse_devices("CUDA:0, cuda:1") == ("cuda:0", "cuda:1")
    for text in ("cuda:0,0", "cuda:0,cpu", "cuda:0,"):
        with pytest.raises(OptionError):
            parsing.parse_devices(text)


@pytest.mark.parametrize(
    ("address", "key", "warned"),
    [
        ("0.0.0.0", None, True),
        ("::", None, True),
        ("0.0.0.0", "key", False),
        ("127.0.0.1", None, False),
        ("::1", None, False),
    ],
)
def test_an_open_server_warns(caplog, address, key, warned):
    warn_if_open(address, key)
    assert ("DARKSERVE_API_KEY" in caplog.text) == warned


def test_a_traceback_cannot_forge_a_line_of_the_log():
    error = ValueError("name\x1b[2J\n2026-01-01 INFO forged")
    record = logging.makeLogRecord({"msg": "%s failed", "args": ("a\rb",), "exc_info": (ValueError, error, None)})
    first, *rest = serve_logs._Text().format(record).splitlines()
    assert first.endswith("a\\rb failed")
    assert rest == ["  ValueError: name\\x1b[2J", "  2026-01-01 INFO forged"]
