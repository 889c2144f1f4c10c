"""`detect --processes`: the same results as from one process, and no process left behind."""

import json
import os
import signal
import subprocess
import sys
from contextlib import ExitStack, contextmanager, suppress
from functools import partial

import av
import psutil
import pytest

from darkserve.errors import DarkserveError
from darkserve.media.inputs import find_inputs
from darkserve.serve.ipc import heartbeat
from darkserve.serve.pool import pipeline
from darkserve.serve.pool.pipeline import PooledPipeline, engine_pool
from tests.cameras.streams import cycle, http_server, mjpeg_camera, until, wait_for
from tests.cli.running import COMMAND, darkserve, json_lines, refusal, write_scene, write_video
from tests.networks import LABELS, scene


def test_files_give_the_same_lines_drawings_crops_and_faults(detect, tmp_path):
    files = [write_video(tmp_path / f"{k}.mkv", cycle(count)) for k, count in enumerate((40, 3, 25, 1, *[2] * 16))]
    files[2].write_bytes(files[2].read_bytes()[:-600])
    files.insert(3, write_scene(tmp_path / "still.png"))

    def run(processes):
        out = tmp_path / f"out{processes}"
        flags = "--json", "--track", "--save", out, "--save-crops", out / "crops", "--processes", processes
        done = darkserve(*detect, *files, "-", *flags, status=2, stdin=stack.enter_context(files[1].open("rb")))
        lines = [json.loads(line) | {"timing_ms": None} for line in done.stdout.splitlines()]
        faults = [line for line in done.stderr.splitlines() if line.startswith("darkserve: ")]
        return lines, faults, {file.relative_to(out): file.read_bytes() for file in out.rglob("*.*")}

    with ExitStack() as stack:
        lines, (fault,), saved = alone = run(1)
        assert run(2) == alone
    assert len(lines) > 80
    assert "2.mkv: the video is cut off" in fault
    assert len(saved) > len(lines)


@contextmanager
def started(*arguments):
    words, pipes = [*COMMAND, *map(str, arguments)], dict.fromkeys(("stdout", "stderr"), subprocess.PIPE)
    default = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)  # the tests may run in the background
    with psutil.Popen(words, **pipes, start_new_session=True, preexec_fn=default) as process:
        try:
            yield process
        finally:
            if process.poll() is None:
                process.kill()


@contextmanager
def two_cameras(detect, *flags):
    """The command once both have given frames, and its other processes."""
    with (
        mjpeg_camera(cycle(1)) as red,
        mjpeg_camera(cycle(2)[1:]) as green,
        started(*detect, red, green, "--json", "--processes", 2, *flags) as process,
    ):
        found = {}
        for line in map(json.loads, process.stdout):
            found[line["source"]] = line["detections"][0]["label"]
            if len(found) == 2:
                break
        assert found == {red: LABELS[0], green: LABELS[1]}
        yield process, process.children()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_to_all_the_processes_completes_the_recordings(detect, tmp_path, number):
    with two_cameras(detect, "--save", tmp_path / "out") as (process, engines):
        os.killpg(process.pid, number)  # as a terminal does
        for engine in engines * (number == signal.SIGTERM):  # as systemd does
            with suppress(psutil.NoSuchProcess):
                engine.send_signal(number)
        log = process.communicate()[1].decode()
        assert (process.returncode, len(engines)) == (130, 2)
        assert not any(map(psutil.Process.is_running, engines))
    assert "Traceback" not in log
    assert "darkserve:" not in log
    recordings = [*(tmp_path / "out").iterdir()]
    assert len(recordings) == 2
    for path in recordings:
        with av.open(path) as recording:
            assert next(recording.decode(video=0)).width == 64


def test_ctrl_c_while_the_processes_start_ends_the_run(detect):
    with mjpeg_camera() as url, started(*detect, *[url] * 4, "--processes", 4) as process:
        wait_for(process.children)
        os.killpg(process.pid, signal.SIGINT)
        assert b"Traceback" not in process.communicate()[1]
    assert process.returncode == 130


def test_no_file_in_the_working_folder_is_run(detect, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*filter(None, sys.path)])
    for name in "signal", "numpy", "darkserve":
        (tmp_path / f"{name}.py").write_text("raise SystemExit(1)")
    assert len(json_lines(*detect, write_video(tmp_path / "a.mkv", cycle(2)), "--processes", 2)) == 2


def test_a_process_that_dies_ends_the_run_with_a_message(detect):
    with two_cameras(detect) as (process, engines):
        engines[0].kill()
        log = process.communicate()[1].decode()
    assert process.returncode == 2
    assert log.endswith(
        f"darkserve: The engine process {engines[0].pid} ended with status -9, so the run has stopped\n"
    )


def test_a_process_that_freezes_ends_the_run_too(model, monkeypatch, caplog):
    monkeypatch.setattr(heartbeat, "MOST_SECONDS", 1.5)
    runner = model._runner
    with ExitStack() as stack:
        inputs = find_inputs([stack.enter_context(mjpeg_camera())])
        engines = stack.enter_context(engine_pool(inputs, 2))
        batches = PooledPipeline(runner, runner.defaults, lambda answer: answer, engines=engines).run(inputs)
        until(batches, bool)
        os.kill(engines[0]._child.process.pid, signal.SIGSTOP)
        with pytest.raises(DarkserveError, match="ended with status -9"):
            list(batches)
    assert "has made no progress for 1.5 s" in caplog.text


def test_a_second_model_gives_the_same_lines(detect, classifier_cfg, tmp_path):
    files = [write_video(tmp_path / f"{k}.mkv", cycle(3)) for k in range(2)]

    def run(processes):
        lines = json_lines(*detect, *files, "--then", classifier_cfg, "--processes", processes)
        return [line["detections"] for line in lines]

    assert run(2) == run(1)
    assert run(2)[0][0]["children"][0]["label"] == "red"


def test_the_processes_end_when_their_parent_is_killed(detect):
    with two_cameras(detect) as (process, engines):
        process.kill()
        assert b"Traceback" not in process.communicate()[1]  # which returns once they have closed the pipes
    assert len(engines) == 2


def test_a_run_with_no_frame_in_any_process_ends_with_each_reason(detect, unheard, impatient):
    with http_server(lambda request: request.send_error(404)) as missing:
        log = darkserve(*detect, unheard, missing, "--processes", 2, status=2).stderr
    assert "the camera is on (Connection refused); connecting again" in log
    assert "live: cannot read this stream: nothing listens at its address" in log
    assert f"{missing}: cannot read this stream: it has no such stream" in log
    assert "secret" not in log


def test_frames_are_held_only_while_the_parent_keeps_them(model, unheard, impatient):
    """One process has nothing but a dead camera, which ends nothing."""
    runner = model._runner
    with ExitStack() as stack:
        inputs = find_inputs([unheard, stack.enter_context(mjpeg_camera())])
        engines = stack.enter_context(engine_pool(inputs, 2))
        pooled = PooledPipeline(runner, runner.defaults, lambda answer: answer, engines=engines)
        frames = (answer for batch in pooled.run(inputs) for answer in batch)
        kept, dropped = next(frames), next(frames).pixels.decode._serial
        while pooled.statuses[1].frames < 10 or not pooled.statuses[0].error:
            next(frames)
        assert abs(kept.rgb().astype(int) - scene()).mean() < 5
        with pytest.raises(RuntimeError, match="KeyError"):
            engines[1].pixels(dropped)
        assert [status.state for status in pooled.statuses.values()] == ["connecting", "live"]


def test_a_process_that_cannot_open_the_model_says_why(model, tmp_path, monkeypatch):
    runner, inputs = model._runner, find_inputs([str(write_video(tmp_path / "a.mkv", cycle(1)))])
    monkeypatch.setattr(runner.engine, "precision", "int8")
    with engine_pool(inputs, 2) as engines, pytest.raises(DarkserveError, match="int8 needs scales"):
        list(PooledPipeline(runner, runner.defaults, lambda answer: answer, engines=engines).run(inputs))


def test_a_bad_number_is_refused_and_images_need_no_process(detect, tmp_path, monkeypatch):
    image = write_scene(tmp_path / "a.png")
    assert "--processes must be a whole number, 1 or more" in refusal(*detect, image, "--processes", 0)
    monkeypatch.delattr(pipeline, "started_engines")
    assert len(json_lines(*detect, image, "--processes", 4)) == 1
