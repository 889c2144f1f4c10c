"""Streams that need no RTSP server: addresses, MJPEG over HTTP, faults and overload."""

import itertools
import threading
import time
from collections import Counter
from contextlib import ExitStack, closing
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
from darkserve.media.video import decoder
from darkserve.media.video.addresses import camera_name, for_ffmpeg, is_ambiguous, without_password
from darkserve.media.video.status import SourceStatus
from tests.cameras.streams import PART, http_server, mjpeg_camera, until, wait_for
from tests.cli.running import darkserve
from tests.networks import encoded, scene


@pytest.mark.parametrize(
    ("typed", "opened", "shown", "name"),
    [
        ("RTSP://cam:554/a/b", "rtsp://cam:554/a/b", "RTSP://cam:554/a/b", "cam-554-a-b"),
        ("rtsp://me:p@s#s/w?@cam/1", "rtsp://me:p%40s%23s%2Fw%3F@cam/1", "rtsp://cam/1", "cam-1"),
        ("rtsp://me:12#34@10.0.0.5", "rtsp://me:12%2334@10.0.0.5", "rtsp://10.0.0.5", "10.0.0.5"),
        ("rtsp://me:%23%@[::1]:554/", "rtsp://me:%23%25@[::1]:554/", "rtsp://[::1]:554/", "1-554"),
        ("rtsp://me:x?pw=y@cam/1", "rtsp://me:x%3Fpw=y@cam/1", "rtsp://cam/1", "cam-1"),
        ("http://cam/v?pwd=p@ss&ch=2", None, "http://cam/v?pwd=***&ch=2", "cam-v-ch-2"),
        ("http://me:x@cam/v?pwd=p@ss", None, "http://cam/v?pwd=***", "cam-v"),
        ("rtsp://cam/user=me_password=x&ch=1", None, "rtsp://cam/user=me_password=***&ch=1", "cam-user-me_-ch-1"),
        ("rtsp://me:12/34@cam/../1", None, "rtsp://cam/../1", "cam-1"),
    ],
)
def test_an_address_is_opened_with_its_password_and_shown_without(typed, opened, shown, name):
    assert (for_ffmpeg(typed), without_password(typed), camera_name(typed)) == (opened or typed, shown, name)
    assert is_ambiguous(typed) == ("12/34" in typed)


def test_no_part_of_any_password_is_shown():
    rng, pieces = np.random.default_rng(0), [*"#@/?:%&=_;. ", "12", "XX", "XX", "pw="]
    for _ in range(5000):
        password = "".join(rng.choice(pieces, rng.integers(1, 8))) + "XX"
        assert "XX" not in without_password(f"rtsp://me:{password}@cam/1"), password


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

    monkeypatch.setattr(live, "open_input", test_pattern)
    with closing(model.stream(7)) as frames:
        assert set(next(frames).detections.labels) == {"red"}
    assert opened == [("/dev/video7", "v4l2")]


@pytest.mark.parametrize(
    "camera",
    [
        {},
        {"part": b"\r\n" + PART[:-2]},  # as an ESP32 sends it
        {"part": b"--frame\r\nContent-Type: image/jpeg\r\n\r\n%(jpeg)b\r\n"},
        {"headers": [("Content-Length", "2147483647")]},
    ],
)
def test_mjpeg_over_http(model, camera, caplog):
    with mjpeg_camera(**camera) as url, closing(model.stream(url)) as frames:
        assert [frame.detections.labels for frame in islice(frames, 5)] == [["red"]] * 5
    assert not caplog.text


@pytest.mark.parametrize("kind", ["video", "image"])
def test_a_file_on_a_web_server_is_refused(detect, clip, kind):
    data = clip().read_bytes() if kind == "video" else encoded(scene(), "JPEG")

    def reply(request):
        request.wfile.write(b"HTTP/1.0 200 OK\r\nContent-Length: %d\r\n\r\n%b" % (len(data), data))

    with http_server(reply) as url:
        assert "not a live stream; download it first" in darkserve(*detect, url, status=2).stderr


def test_a_run_with_no_frame_at_all_ends_with_each_reason(detect, unheard, impatient):
    with http_server(lambda request: request.send_error(404)) as missing:
        log = darkserve(*detect, unheard, missing, status=2).stderr
    assert "live: cannot read this stream: Connection refused" in log
    assert f"{missing}: cannot read this stream: Server returned 404" in log
    assert "secret" not in log


def test_a_camera_that_stays_down_is_logged_once_and_ends_nothing(model, unheard, caplog):
    with mjpeg_camera() as url, closing(model.stream(unheard, url)) as frames:
        until(frames, lambda frame: frame.time > 1 and caplog.text)
    assert caplog.text.count("Connection refused") == 1


@pytest.mark.parametrize("broken", ["live.open_input", "decoder.host_pixels"])
def test_any_fault_in_reading_a_stream_is_reported(model, monkeypatch, caplog, impatient, broken):
    def fail(*_):
        raise TypeError(f"no luck with {url}")

    monkeypatch.setattr(f"darkserve.media.{broken}", fail)
    with mjpeg_camera() as url, pytest.raises(ImageError, match="cannot read this stream: TypeError: no luck") as error:
        next(model.stream(url := url.replace("//", "//me:secret@")))
    assert "secret" not in str(error.value) + caplog.text


@pytest.mark.parametrize("filler", [b"", b"\0" * 100], ids=["silent", "trickling"])
def test_a_camera_that_stops_sending_pictures_is_connected_again(model, monkeypatch, filler):
    monkeypatch.setattr(live, "SILENCE_SECONDS", 0.5)
    colours = itertools.chain(["red", "green"], itertools.repeat("blue"))

    def reply(request):
        jpeg = encoded(scene({(1, 2): next(colours)}), "JPEG")
        request.wfile.write(b"HTTP/1.0 200 OK\r\n\r\n" + PART % {b"length": len(jpeg), b"jpeg": jpeg} * 50)
        request.wfile.write(b"--frame\r\nContent-Type: image/jpeg\r\n\r\n")
        while not done.wait(0.05):
            request.wfile.write(filler)

    done = threading.Event()
    with http_server(reply) as url, closing(model.stream(url)) as frames:
        seen = until(frames, lambda frame: frame.detections.labels == ["blue"])
        done.set()
    assert seen[-1].number >= 100  # each of the two connections before it sent 50


def test_damaged_frames_are_left_out(model):
    whole = encoded(np.random.default_rng(0).integers(0, 256, (64, 64, 3), np.uint8), "JPEG")
    with mjpeg_camera([scene(), whole[:1000], scene()]) as url, closing(model.stream(url)) as frames:
        assert [frame.detections.labels for frame in islice(frames, 10)] == [["red"]] * 10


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
    monkeypatch.setattr(live, "STALE_SECONDS", 0)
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
            camera._put(live._Arrival(SimpleNamespace(is_keyframe=sent % 60 == 0), connection, at, at))
            sent += 1
        return [SimpleNamespace(pts=None)]

    monkeypatch.setattr(live, "time", SimpleNamespace(monotonic=lambda: now))
    monkeypatch.setattr(live.Camera, "_start_receiver", lambda _: None)
    slow = Mock(decode=lambda _: wait(decoding), as_shown=lambda _, *place: live.VideoFrame(None, *place[:2]))
    camera = live.Camera("rtsp://camera", SourceStatus("camera", decoder=decoder))
    connection = live._Connection(slow, None)
    while now < 20:
        while not camera._waiting:
            wait(0.001)
        frame = camera.next_frame()
        wait(running)
        lags.append(now - frame.timestamp)
        assert (frame.number, camera.status.dropped) == (round(30 * frame.timestamp), frame.number + 1 - len(lags))
    assert len(lags) / sent >= share - 0.01
    assert max(lags) <= lag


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
