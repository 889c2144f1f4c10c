"""Streams that need no RTSP server: webcams, faults, overload and stopping."""

import itertools
import select
import statistics
import threading
import time
from collections import Counter
from contextlib import ExitStack, closing, suppress
from itertools import islice
from types import SimpleNamespace
from unittest.mock import Mock

import av
import numpy as np
import pytest

from benchmarks.camera_rig import write_clip
from darkserve import ImageError
from darkserve.media.inputs import find_inputs
from darkserve.media.video import camera as live
from darkserve.media.video import connection, decoder, http_source, receiver
from darkserve.media.video.status import SourceStatus
from darkserve.runtime.executor import Executor
from darkserve.runtime.request_builder import RequestBuilder
from darkserve.streams import pipeline
from tests.cameras.streams import PART, http_server, mjpeg_camera, until, wait_for
from tests.cli.running import darkserve
from tests.networks import encoded, scene


def test_a_number_is_a_webcam_unless_a_folder_has_that_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "1").mkdir()
    (tmp_path / "1/a.png").touch()
    inputs = find_inputs(["0", "1", "/dev/video2"])
    assert (inputs.files, inputs.streams) == (["1/a.png"], ["0", "/dev/video2"])
    assert inputs.stems() == ["a", "video0", "video2"]


def test_a_webcam_is_opened_through_v4l2(model, monkeypatch):
    opened = []

    def test_pattern(device, options, timeout, format):
        opened.append((device, format))
        return av.open("color=red:64x64:30,format=yuyv422,realtime", format="lavfi")

    monkeypatch.setattr(connection, "open_input", test_pattern)
    with closing(model.stream(7)) as frames:
        assert set(next(frames).detections.labels) == {"red"}
    assert opened == [("/dev/video7", "v4l2")]


def test_a_run_with_no_frame_at_all_ends_with_each_reason(detect, unheard, impatient):
    with http_server(lambda request: request.send_error(404)) as missing:
        log = darkserve(*detect, unheard, missing, status=2).stderr
    assert "live: cannot read this stream: nothing listens at its address" in log
    assert f"{missing}: cannot read this stream: it has no such stream" in log
    assert "secret" not in log


def test_a_camera_that_stays_down_is_logged_once_and_ends_nothing(model, unheard, caplog):
    with mjpeg_camera() as url, closing(model.stream(unheard, url)) as frames:
        until(frames, lambda frame: frame.time > 1 and caplog.text)
    assert caplog.text.count("Connection refused") == 1


@pytest.mark.parametrize("broken", ["http_source.open_input", "decoder.host_pixels"])
def test_any_fault_in_reading_a_stream_is_reported(model, monkeypatch, caplog, impatient, broken):
    def fail(*_):
        raise TypeError(f"no luck with {url}")

    monkeypatch.setattr(f"darkserve.media.video.{broken}", fail)
    with mjpeg_camera() as url, pytest.raises(ImageError, match="cannot read this stream: TypeError: no luck") as error:
        next(model.stream(url := url.replace("//", "//me:secret@")))
    assert "secret" not in str(error.value) + caplog.text


@pytest.mark.parametrize(
    "filler",
    [b"", bytes(100), b"\r\n" + PART % {b"length": 50, b"jpeg": b"x" * 50}],
    ids=["silent", "trickling", "garbage"],
)
def test_a_camera_that_stops_sending_pictures_is_connected_again(model, monkeypatch, caplog, filler):
    monkeypatch.setattr(connection, "SILENCE_SECONDS", 0.4)
    colours = itertools.chain(["red", "green"], itertools.repeat("blue"))

    def reply(request):
        jpeg = encoded(scene({(1, 2): next(colours)}), "JPEG")
        request.wfile.write(b"HTTP/1.0 200 OK\r\n\r\n" + PART % {b"length": len(jpeg), b"jpeg": jpeg} * 50)
        request.wfile.write(b"--frame\r\nContent-Type: image/jpeg\r\n\r\n")
        with suppress(OSError):
            while not select.select([request.connection], [], [], 0.05)[0]:  # until the client hangs up
                request.wfile.write(filler)
        let_go.append(True)

    let_go = []
    with http_server(reply) as url, closing(model.stream(url)) as frames:
        seen = until(frames, lambda frame: frame.detections.labels == ["blue"])
        wait_for(lambda: len(let_go) >= 2)
    wait_for(lambda: len(let_go) == 3)
    assert seen[-1].number >= 100  # each of the two connections before it sent 50
    assert caplog.text.count("connecting again") == 2
    assert all(earlier.time < later.time for earlier, later in itertools.pairwise(seen))


def test_a_flood_with_no_frame_in_it_is_not_kept(model, monkeypatch, impatient):
    monkeypatch.setattr(http_source, "MOST_FRAME_BYTES", 1 << 20)

    def reply(request):
        request.wfile.write(b"HTTP/1.0 200 OK\r\n\r\n--frame\r\nContent-Type: image/jpeg\r\n\r\n")
        for _ in range(64):
            request.wfile.write(bytes(1 << 20))

    with http_server(reply) as url, pytest.raises(ImageError, match="it sends no frames"):
        next(model.stream(url))


def test_damaged_frames_are_left_out(model):
    whole = encoded(np.random.default_rng(0).integers(0, 256, (64, 64, 3), np.uint8), "JPEG")
    with mjpeg_camera([scene(), whole[:1000], scene()]) as url, closing(model.stream(url)) as frames:
        assert [frame.detections.labels for frame in islice(frames, 10)] == [["red"]] * 10


def test_a_flaw_in_every_jpeg_is_the_cameras_habit(model):
    short = encoded(scene(), "JPEG", quality=95)[:-6]
    with mjpeg_camera([short]) as url, model.stream(url) as frames:
        assert next(frames).detections.labels == ["red"]


def test_cameras_take_turns_at_a_slow_model_and_only_frames_that_run_are_converted(model, monkeypatch):
    engine, converted, sizes = model._runner.engine, [], []
    detect, convert = engine.detect, decoder.host_pixels

    def slow(frames, selections):
        sizes.append(len(frames))
        time.sleep(0.03 * len(frames))
        return detect(frames, selections)

    monkeypatch.setattr(engine, "detect", slow)
    monkeypatch.setattr(decoder, "host_pixels", lambda *given: converted.append(1) or convert(*given))
    with ExitStack() as stack:
        urls = [stack.enter_context(mjpeg_camera(rate=rate)) for rate in [*[50] * 15, 200]]
        frames, started, ran = stack.enter_context(closing(model.stream(*urls))), set(), 160
        ran += len(until(frames, lambda frame: started.add(frame.source) or len(started) == len(urls)))
        counts = Counter(frame.source for frame in islice(frames, 160))
    assert min(counts[url] for url in urls) >= 0.7 * max(counts.values())
    assert max(sizes) <= 4  # on a CPU, the cameras of a larger batch would wait while others run again
    assert len(converted) <= ran + 2 * len(urls)


@pytest.mark.parametrize("keys", ["10", "1000"])
def test_a_slow_reader_gets_the_newest_frame_and_it_is_whole(tmp_path, monkeypatch, keys):
    monkeypatch.setattr(receiver, "STALE_SECONDS", 0)
    ground = np.random.default_rng(0).integers(0, 256, (64, 64, 3), np.uint8)
    clip = write_clip(tmp_path / "a.ts", [np.roll(ground, k, 1) for k in range(95)], g=keys, sc_threshold="0")
    with av.open(clip) as container:
        last = list(container.decode(video=0))[-1].to_ndarray(format="rgb24")
    replies = [b"HTTP/1.0 200 OK\r\n\r\n" + clip.read_bytes()]
    with http_server(lambda request: request.wfile.write(replies.pop() if replies else b"")) as url:
        with closing(live.Camera(url, status := SourceStatus(url))) as camera:
            wait_for(lambda: status.error)
            frame = camera.next_frame()
        assert (frame.number, status.dropped) == (94, 94)
    np.testing.assert_array_equal(frame.pixels, last)


@pytest.mark.parametrize(
    ("decoder", "decoding", "running", "share", "lag"),
    [
        ("cpu", 0.010, 0.015, 1, 0.03),
        ("cpu", 0.014, 0.027, 0.7, 0.13),  # it catches up
        ("cpu", 0.003, 0.500, 0.05, 0.62),
        ("cpu", 0.025, 0.012, 0.88, 0.3),  # it runs all that it decodes, and loses the rest at each key frame
        ("cpu", 0.036, 0.005, 0.79, 0.45),
        ("gpu", 0.014, 0.027, 0.8, 0.45),  # as does one that waits this long for a card's decoders
        ("gpu", 0.004, 0.040, 0.72, 0.13),
        ("gpu", 0.003, 0.500, 0.05, 0.62),
    ],
)
def test_the_share_of_frames_that_run_and_their_lag(monkeypatch, decoder, decoding, running, share, lag):
    """On a clock of its own, at 30 frames a second, with a key frame every two seconds."""
    now, sent, lags = 0.0, 0, []

    def wait(seconds):
        nonlocal now, sent
        now += seconds
        while (at := sent / 30) <= now:
            camera._receiver.put(receiver.Arrival(SimpleNamespace(is_keyframe=sent % 60 == 0), session, at, at))
            sent += 1
        return [SimpleNamespace(best_effort_timestamp=None)]

    monkeypatch.setattr(live, "time", SimpleNamespace(monotonic=lambda: now))
    monkeypatch.setattr(receiver.Receiver, "start", lambda _: None)
    slow = Mock(decode=lambda _: wait(decoding), as_shown=lambda _, *place: live.VideoFrame(None, *place[:2]))
    camera = live.Camera("rtsp://camera", SourceStatus("camera", decoder=decoder))
    session = receiver.Session(Mock(tick=0, is_polled=False), slow, 0)
    while now < 20:
        while not len(camera._receiver):
            wait(0.001)
        frame = camera.next_frame()
        wait(running)
        lags.append(now - frame.timestamp)
        assert (frame.number, camera.status.dropped) == (round(30 * frame.timestamp), frame.number + 1 - len(lags))
    assert len(lags) / sent >= share - 0.01
    assert max(lags) <= lag


@pytest.mark.parametrize(("rate", "longest_wait"), [(10, 0.05), (60, 0.0125)])
def test_a_frame_stops_waiting_for_a_fuller_batch_before_its_cameras_next(
    model, tmp_path, monkeypatch, rate, longest_wait
):
    monkeypatch.setattr(pipeline, "batch_interval", lambda *arguments: 0.05)
    monkeypatch.setattr(receiver, "STALE_SECONDS", 1000)
    monkeypatch.setattr(live, "LONGEST_LAG_SECONDS", 1000)
    run = Mock(wraps=Executor.begin)
    monkeypatch.setattr(Executor, "begin", lambda *arguments: run(*arguments))
    packets = write_clip(tmp_path / "a.ts", [scene()] * 60, rate, g="3").read_bytes()

    def reply(request):
        request.wfile.write(b"HTTP/1.0 200 OK\r\n\r\n" + packets)

    with http_server(reply) as url, closing(model.stream(url, track=True)) as frames:
        until(frames, lambda frame: run.call_count > 4)
    assert statistics.median(call.args[2] for call in run.call_args_list) == pytest.approx(longest_wait)


def test_a_frame_that_is_refused_ends_no_camera(model, monkeypatch, caplog):
    build, refusals = RequestBuilder.build, [ImageError("refused")]

    def refuse_once(builder, pixels):
        with suppress(IndexError):
            raise refusals.pop()
        return build(builder, pixels)

    monkeypatch.setattr(RequestBuilder, "build", refuse_once)
    with mjpeg_camera() as first, mjpeg_camera() as second, closing(model.stream(first, second)) as frames:
        for url in first, second:
            until(frames, lambda frame, url=url: frame.source.startswith(url))
    assert caplog.text.count(": refused") == 1


def test_fps_caps_a_stream(model):
    with mjpeg_camera(rate=100) as url, closing(model.stream(url, fps=10)) as frames:
        times = [frame.time for frame in islice(frames, 8)]
    assert times[-1] - times[0] > 0.59  # eight slots of 0.1 s


def test_leaving_the_loop_ends_the_threads(model):
    before = set(threading.enumerate())
    with mjpeg_camera() as url:
        for _ in model.stream(url):
            break
    wait_for(lambda: set(threading.enumerate()) <= before)
    assert len(model.detect(scene())) == 1


def test_another_thread_stops_a_stream_whose_camera_is_down(model, unheard, caplog):
    before = set(threading.enumerate())
    with model.stream(unheard) as frames:
        threading.Thread(target=lambda: (wait_for(lambda: caplog.text), frames.close())).start()
        assert list(frames) == []
    wait_for(lambda: set(threading.enumerate()) <= before)


def test_a_closed_stream_gives_no_more_frames_and_hangs_up(model):
    before = set(threading.enumerate())
    with mjpeg_camera() as url, model.stream(url) as frames:
        next(frames)
        (closer := threading.Thread(target=frames.close)).start()
        closer.join()
        wait_for(lambda: len(set(threading.enumerate()) - before) == 1)  # the server's own
        assert list(frames) == []
