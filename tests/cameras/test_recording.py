"""What a camera gave cannot be made again: it outlasts a kill, a restart, a full disk and a reader that stalls."""

import errno
import io
import json
import os
import re
import signal
import subprocess
import time
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, contextmanager
from fractions import Fraction

import av
import numpy as np
import pytest

from darkserve.cli import live_output
from darkserve.cli.live_output import QueuedStream
from darkserve.media.video.encoding import VideoWriter, to_yuv
from darkserve.streams.sinks import files
from darkserve.streams.sinks.files import LiveFile
from darkserve.streams.sinks.videos import EncoderThread, FrameTime, Recording
from tests.cameras.streams import cycle, mjpeg_camera, wait_for
from tests.cli.running import COMMAND, disk_of, write_video
from tests.networks import scene


def times_in(path):
    with av.open(path) as container:
        return [frame.time for frame in container.decode(video=0)]


def recorded(folder):
    return [times_in(path) for path in sorted(folder.glob("*.mp4"))]


@contextmanager
def started(*arguments, **settings):
    settings = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True} | settings
    with subprocess.Popen([*COMMAND, *map(str, arguments)], **settings) as process:
        try:
            yield process
        finally:
            process.kill()


def record(recording, times):
    for seconds in times:
        recording.write(to_yuv(scene()), FrameTime(seconds, 1.8e9 + seconds))


def test_kill_9_loses_under_two_seconds_and_a_restart_replaces_nothing(detect, tmp_path):
    outputs = "--json", "--save", tmp_path, "--save-crops", tmp_path, "--out", tmp_path / "result.json"
    with mjpeg_camera(rate=10) as url:  # a quiet scene, which needs no second key frame
        with started(*detect, url, *outputs) as process:
            times = [json.loads(process.stdout.readline())["time"]]
            while times[-1] - times[0] < 2.5:
                times.append(json.loads(process.stdout.readline())["time"])
            process.kill()
        (kept,) = recorded(tmp_path)
        assert kept[-1] > times[-1] - times[0] - 2
        assert len(json.loads((tmp_path / "result.json").read_text())) >= len(times)
        before = {path: path.read_bytes() for path in tmp_path.rglob("*.*")}

        with started(*detect, url, *outputs) as process:
            process.stdout.readline()
            process.terminate()
            assert process.wait() == 130
    (older,) = tmp_path.glob("result_*.json")
    assert older.read_bytes() == before.pop(tmp_path / "result.json")
    assert json.loads((tmp_path / "result.json").read_text())[0]["frame_id"] == 1
    assert all(path.read_bytes() == data for path, data in before.items())
    assert len(recorded(tmp_path)) == 2
    assert len({path.name.partition("@")[0] for path in tmp_path.glob("red/*.jpg")}) == 2


def test_video_in_a_pipe_outlasts_a_kill(detect, tmp_path):
    data = write_video(tmp_path / "a.mkv", cycle(400)).read_bytes()
    out = tmp_path / "out"
    with started(*detect, "-", "--json", "--save", out, "--out", out / "a.json", stdin=subprocess.PIPE) as process:
        process.stdin.buffer.write(data[:-500])
        process.stdin.flush()
        for _ in range(100):
            process.stdout.readline()
    assert len(json.loads((out / "a.json").read_text())) >= 100
    assert len(times_in(out / "stdin.mp4")) >= 50


def test_the_last_frame_is_written_though_no_other_follows(tmp_path):
    """As with --fps 0.1, or a camera that is down."""
    encoder = EncoderThread(Recording(tmp_path / "yard.mp4", Fraction(1), 1), 1)
    for count, seconds in enumerate([0, 10], 1):
        frame = Future()
        frame.set_result(to_yuv(scene()))
        encoder.write(frame, seconds, time.time())
        wait_for(lambda: sum(path.read_bytes().count(b"mdat") for path in tmp_path.iterdir()) == count)  # noqa: B023
    assert recorded(tmp_path) == [[0, 10]]
    encoder.close(failed=True)
    assert recorded(tmp_path) == [[0, 10]]


def test_each_hour_has_a_file_and_two_runs_share_none(tmp_path):
    runs = [Recording(tmp_path / "yard.mp4", Fraction(1), 1) for _ in range(2)]
    for recording in runs:
        record(recording, [5, 6, 3604, 3605, 3607, 40000, 40001])
    for recording in runs:
        recording.close(failed=False)
    assert recorded(tmp_path) == [[0, 1, 3599]] * 2 + [[0, 2]] * 2 + [[0, 1]] * 2
    assert all(re.fullmatch(r"yard_2027-01-1\d_\d\d-\d\d-\d\d(-2)?", path.stem) for path in tmp_path.iterdir())


@pytest.mark.parametrize("live", [False, True])
def test_frames_after_a_long_gap_keep_their_pace(live):
    times = [start + k / 10 for start in (0, 7 * 3600, 100 * 3600) for k in range(15)]
    file = io.BytesIO()
    with closing(VideoWriter(file, live=live)) as writer:
        for seconds in times:
            writer.write(to_yuv(scene()), seconds)
    assert times_in(io.BytesIO(file.getvalue())) == pytest.approx(times, abs=1e-4)


def test_a_recording_goes_on_in_a_new_file_once_the_disk_has_room(tmp_path, monkeypatch, caplog):
    def fill_up(file, offset, data):
        file.write(data[:10])
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    recording = Recording(tmp_path / "yard.mp4", Fraction(1), 1)
    record(recording, [0, 1, 2])
    with monkeypatch.context() as full:
        full.setattr(files, "_write_at", fill_up)
        record(recording, [3, 4, 63, 64])
    record(recording, [65, 123, 124])
    recording.close(failed=False)
    assert recorded(tmp_path) == [[0, 1], [0, 1]]
    assert caplog.text.count("No space left on device. This recording has stopped") == 2


def test_a_full_disk_stops_the_files_loudly_and_not_the_detection(detect, tmp_path):
    noise = list(np.random.default_rng(0).integers(0, 256, (4, 64, 64, 3), np.uint8))
    outputs = "--json", "--max-detections", 5, "--save", tmp_path, "--out", tmp_path / "result.json"
    with mjpeg_camera(noise) as url, started(*detect, url, *outputs, **disk_of(3000)) as process:
        for _ in range(80):
            assert process.stdout.readline()
        process.terminate()
        log = process.communicate()[1]
    assert process.returncode == 130
    assert log.count(".mp4: File too large. This recording has stopped") == 1
    assert log.count("result.json: File too large") == 1
    lost = int(re.search(r"lacks (\d+) results", log)[1])
    assert len(json.loads((tmp_path / "result.json").read_text())) + lost >= 80


def test_a_file_that_got_nothing_is_not_left_behind(tmp_path):
    with closing(LiveFile(tmp_path / "removed/a")) as file:
        file.write(b"")
    assert not list((tmp_path / "removed").iterdir())


def test_a_reader_that_stalls_holds_up_neither_the_recording_nor_a_stop(detect, tmp_path):
    """Each line is longer than a kilobyte, so 200 overfill the pipe. The log goes to the same reader."""
    outputs = "--json", "--threshold", 0, "--nms", 0, "--save", tmp_path
    with mjpeg_camera(rate=200) as url, started(*detect, url, *outputs, stderr=subprocess.STDOUT) as process:
        while not process.stdout.readline().startswith("{"):
            pass
        assert len(process.stdout.readline()) > 1000
        wait_for(lambda: time.sleep(0.2) or (sum(map(os.path.getsize, tmp_path.iterdir())) > 3000))
        wait_for(lambda: time.sleep(0.2) or len(recorded(tmp_path)[0]) > 200)
        process.send_signal(signal.SIGTERM)
        assert process.wait() == 130


def test_a_pipe_as_out_holds_up_no_camera(detect, tmp_path):
    """It has no reader at first, and then one that stalls."""
    os.mkfifo(fifo := tmp_path / "a.json")
    with mjpeg_camera(rate=200) as url, started(*detect, url, "--json", "--threshold", 0, "--out", fifo) as process:
        assert all(process.stdout.readline() for _ in range(5))
        with fifo.open() as reader:
            assert all(process.stdout.readline() for _ in range(200))
            process.send_signal(signal.SIGTERM)
            with ThreadPoolExecutor(1) as pool:
                pool.submit(process.stdout.read)
                text = reader.read()
        assert process.wait() == 130
    assert len(text) > 100_000  # more than a pipe holds
    assert len(json.loads(text)) >= 205


def test_a_pipe_that_stays_full_refuses_whole_writes_and_lets_the_run_end(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(files, "MOST_QUEUED_BYTES", 1000)
    monkeypatch.setattr(files, "_LAST_SECONDS", 0.01)
    os.mkfifo(tmp_path / "a")
    with closing(files.LivePipe(tmp_path / "a", b"]")) as pipe:
        pipe.write(bytes(2000))
        with pytest.raises(OSError, match="its reader is too slow"):
            pipe.write(bytes(5))
    assert "did not take the last 2001 bytes" in caplog.text


def test_the_oldest_lines_are_dropped_whole_and_counted(monkeypatch, caplog):
    monkeypatch.setattr(live_output, "MOST_QUEUED_CHARACTERS", 10_000)
    reading, writing = os.pipe()
    with os.fdopen(reading) as reader, os.fdopen(writing, "w") as writer:
        stream = QueuedStream(writer, "standard output")
        for number in range(3000):
            print(f"{number:099}", file=stream)
        stream.check()
        numbers = [int(reader.readline())]
        while numbers[-1] != 2999:
            numbers.append(int(reader.readline()))
        stream.close()
        stream.report_loss()
    assert numbers == sorted(set(numbers))
    assert 0 < stream.lost == 3000 - len(numbers)
    assert f"Lines of standard output lost so far: {stream.lost} (its reader is too slow)" in caplog.text


def test_a_camera_run_ends_when_its_reader_has_gone_and_keeps_its_files(detect, tmp_path):
    with mjpeg_camera() as url, started(*detect, url, "--save", tmp_path, "--out", tmp_path / "a.json") as process:
        process.stdout.readline()
        process.stdout.close()
        assert process.stderr.read().endswith("standard output cannot be written: its reader has gone\n")
        assert process.wait() == 2
    assert len(recorded(tmp_path)[0]) >= len(json.loads((tmp_path / "a.json").read_text())) > 0
