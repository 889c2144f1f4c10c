"""Against a real RTSP server."""

import base64
import gc
import hashlib
import json
import shutil
import signal
import subprocess
import threading
import time
from contextlib import ExitStack, closing

import av
import psutil
import pytest

from benchmarks.camera_rig import Publisher, RtspServer
from darkserve import ImageError
from darkserve.media.video import camera as live
from darkserve.media.video import connection
from darkserve.media.video.status import SourceStatus
from darkserve.system.heap import trim_heap
from tests.cameras.streams import until, wait_for
from tests.cli.running import COMMAND, labels

pytestmark = pytest.mark.skipif(not shutil.which("mediamtx"), reason="mediamtx is not on PATH")


def shows(colour):
    return lambda frame: frame.detections.labels == [colour]


@pytest.mark.parametrize("protocol", ["tcp", "udp", "rtmp"])
def test_a_camera_gives_its_boxes(model, clip, protocol):
    with RtspServer("udp" if protocol == "udp" else "tcp", rtmp=protocol == "rtmp") as server:
        url = f"rtmp://127.0.0.1:{server.rtmp_port}/yard" if protocol == "rtmp" else server.url("yard")
        with Publisher(server, "yard", clip()), closing(model.stream(url, track=True)) as frames:
            start = time.time()
            seen = [next(frames) for _ in range(5)]
    for frame in seen:
        (box,) = frame.detections
        assert (frame.source, box.label, box.track_id) == (url, "red", 1)
        assert box.box == pytest.approx((16, 32, 32, 48), abs=0.01)
        assert start < frame.timestamp < time.time()
    assert [frame.number for frame in seen] == sorted({frame.number for frame in seen})
    assert [frame.time for frame in seen] == sorted(frame.time for frame in seen)


@pytest.mark.parametrize("protocol", ["tcp", "udp", "rtmp"])
def test_a_silent_camera_is_given_up_by_its_socket(clip, monkeypatch, protocol):
    monkeypatch.setattr(connection, "SILENCE_SECONDS", 1)
    with RtspServer("udp" if protocol == "udp" else "tcp", rtmp=protocol == "rtmp") as server:
        url = f"rtmp://127.0.0.1:{server.rtmp_port}/yard" if protocol == "rtmp" else server.url("yard")
        with Publisher(server, "yard", clip(), rate=100), closing(live.Camera(url, SourceStatus(url))) as camera:
            while camera.status.state != "live":
                camera.next_frame()
            server.process.send_signal(signal.SIGSTOP)
            wait_for(lambda: camera.status.state == "connecting" and camera.status.error)
            server.process.kill()
    assert camera.status.state == "ended"


def test_a_late_camera_joins_and_disturbs_no_other(model, clip, caplog):
    with RtspServer() as server, Publisher(server, "early", clip("red")):
        with closing(model.stream(server.url("late"), server.url("early"))) as frames:
            before = until(frames, lambda frame: frame.number > 15 and "404" in caplog.text)
            with Publisher(server, "late", clip("blue")):
                late = until(frames, shows("blue"))[-1]
                until(frames, shows("red"))
        assert {frame.source for frame in before} == {server.url("early")}
        assert late.source == server.url("late")
    assert "early" not in caplog.text


def test_a_lone_camera_may_be_late_too(model, clip, caplog):
    server, red = RtspServer(), clip()
    with ExitStack() as stack:

        def switch_on():
            wait_for(lambda: "Connection refused" in caplog.text)
            stack.enter_context(Publisher(stack.enter_context(server), "yard", red))

        (thread := threading.Thread(target=switch_on)).start()
        with closing(model.stream(server.url("yard"))) as frames:
            assert next(frames).detections.labels == ["red"]
        thread.join()


def test_a_change_of_size_is_followed(model, clip):
    with (
        RtspServer() as server,
        Publisher(server, "gate", clip("red")) as changing,
        Publisher(server, "yard", clip("green")),
        closing(model.stream(server.url("gate"), server.url("yard"))) as frames,
    ):
        seen = until(frames, shows("red"))
        changing.play(clip("blue", (256, 128)))
        seen += until(frames, shows("blue"))
        large = seen[-1]
        seen += until(frames, shows("green"))
    assert large.image.shape == (128, 256, 3)
    assert large.detections[0].box == pytest.approx((64, 64, 128, 96), abs=0.01)
    assert {frame.image.shape for frame in seen if frame.source.endswith("yard")} == {(64, 64, 3)}


@pytest.mark.parametrize(("password", "typed"), [("a#b@c/d?e 100%", "a#b@c/d?e 100%"), ("a#b@c", "a%23b%40c")])
def test_a_password_works_as_it_is_or_escaped(model, clip, caplog, password, typed):
    digest = "sha256:" + base64.b64encode(hashlib.sha256(password.encode()).digest()).decode()
    with RtspServer(login=("me", digest)) as server, Publisher(server, "yard", clip()):
        url = server.url("yard")
        with closing(model.stream(url.replace("//", f"//me:{typed}@"))) as frames:
            assert next(frames).source == url
        with pytest.raises(ImageError, match=r"401 Unauthorized.*check the user name and the password") as error:
            next(model.stream(url.replace("//", "//me:wr#ng@")))
    assert "wr#" not in str(error.value) + caplog.text


def test_the_command_outlives_a_restart_and_its_files_are_whole_after_a_stop(detect, clip, tmp_path):
    server, lines = RtspServer(), []
    url = server.url("yard/main").replace("//", "//me:secret@")
    command = [*COMMAND, *map(str, [*detect, url, "--json", "--out", tmp_path / "result.json", "--save", tmp_path])]
    with ExitStack() as stack:
        process = None
        for colour, size in ("red", (64, 64)), ("blue", (128, 96)):
            with server, Publisher(server, "yard/main", clip(colour, size)):
                if not process:
                    process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
                    stack.callback(process.kill)
                while sum(labels(line) == [colour] for line in lines) < 3:
                    lines.append(json.loads(process.stdout.readline()))
        process.send_signal(signal.SIGTERM)
        _, log = process.communicate(timeout=60)
    assert [line["frame"] for line in lines] == sorted({line["frame"] for line in lines})
    assert lines[0]["timestamp"] < lines[-1]["timestamp"] < time.time()
    assert process.returncode == 130
    assert "connecting again" in log
    assert "Traceback" not in log
    results = (tmp_path / "result.json").read_text()
    assert "secret" not in log + results + str(lines)
    assert len(json.loads(results)) >= len(lines)
    (path,) = tmp_path.glob(f"127.0.0.1-{server.port}-yard-main_*.mp4")
    with av.open(path) as recording:
        assert len(list(recording.decode(video=0))) >= len(lines)


def test_memory_is_flat_over_200_reconnections(model, clip):
    clips, process, used = {colour: clip(colour, (320, 240)) for colour in ("red", "blue")}, psutil.Process(), []
    with RtspServer() as server, closing(model.stream(server.url("yard"))) as frames:
        for count, colour in enumerate(["red", "blue"] * 110):
            with Publisher(server, "yard", clips[colour], rate=200):
                until(frames, shows(colour))
                if count in (19, 219):
                    gc.collect()
                    trim_heap()
                    used.append((process.memory_info().rss, process.num_fds(), process.num_threads()))
    (memory, files, threads), (memory_after, files_after, threads_after) = used
    assert memory_after - memory < 10e6  # one frame kept for each connection would be 23 MB
    assert files_after <= files + 2
    assert threads_after <= threads + 2
