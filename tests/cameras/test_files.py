"""Video files and pipes, through the command and `model.stream`."""

import json
import os
import re
import signal
import subprocess
import threading
from pathlib import Path

import av
import numpy as np
import pytest
from PIL import Image

from benchmarks.camera_rig import write_clip
from darkserve import ImageError, OptionError, load
from darkserve.media.drawing import class_colour
from darkserve.streams import read_ahead
from darkserve.streams.read_ahead import one_after_another
from tests.cameras.streams import cycle, wait_for
from tests.cli.running import COMMAND, darkserve, json_lines, labels, refusal, write_scene, write_video
from tests.networks import LABELS, scene


def test_files_side_by_side_keep_their_order_and_their_own_tracks(detect, model, tmp_path):
    files = [write_video(tmp_path / f"{k}.mp4", [scene()] * count) for k, count in enumerate((60, 3, 25, 1, 9))]
    files.insert(3, write_scene(tmp_path / "still.png"))
    lines = json_lines(*detect, *files, "--track", "--save", tmp_path / "out")
    counts = [60, 3, 25, 1, 1, 9]
    places = [(str(file), k) for file, count in zip(files, counts, strict=True) for k in range(count)]
    assert [(line["source"], line.get("frame", 0)) for line in lines] == places
    assert [line["detections"][0].get("track_id") for line in lines] == [1] * 88 + [None] + [1] * 10
    with av.open(tmp_path / "out/2.mp4") as saved:
        assert len(list(saved.decode(video=0))) == 25
    frames = list(model.stream(*files, track=True))
    assert [(frame.source, frame.number) for frame in frames] == places
    assert [frame.detections.to_dict()["detections"] for frame in frames] == [line["detections"] for line in lines]
    assert {frame.timestamp for frame in frames} == {None}
    for frame in frames:
        np.testing.assert_array_equal(frame.image, scene())


def test_a_later_file_runs_to_its_end_while_the_first_waits():
    second_done = threading.Event()

    def first(stop):
        second_done.wait()
        yield ["first"]

    def second(stop):
        yield from ([k] for k in range(1000))
        second_done.set()
        raise KeyError

    items = (item for batch in one_after_another([first, second], 2) for item in batch)
    assert [next(items) for _ in range(1001)] == ["first", *range(1000)]
    with pytest.raises(KeyError):
        next(items)


@pytest.mark.parametrize(("fps", "numbers"), [(10, range(0, 60, 3)), (0.5, [0]), (30, range(60)), (99, range(60))])
def test_fps_goes_by_the_frames_times(detect, model, tmp_path, fps, numbers):
    video = write_video(tmp_path / "a.mkv", cycle(60), rate=30)
    assert [line["frame"] for line in json_lines(*detect, video, "--fps", fps)] == list(numbers)
    assert [frame.detections.labels for frame in model.stream(video, fps=fps)] == [[LABELS[k % 3]] for k in numbers]


def test_bad_arguments_are_refused_at_once(detect, model, tmp_path):
    image = write_scene(tmp_path / "a.png")
    for fps in "0", "-1", "nan", "inf":
        assert "--fps must be a number above 0" in refusal(*detect, image, "--fps", fps)
    assert "--track is for videos" in refusal(*detect, image, "--track")
    assert "--view is for videos" in refusal(*detect, image, "--view", 0)
    for sources, options in ([], {}), ([[image]], {}), ([image], {"track": True}), ([image], {"classes": "cat"}):
        with pytest.raises(OptionError):
            model.stream(*sources, **options)
    with pytest.raises(ImageError, match=r"b\.mp4: no such file"):
        model.stream(image, tmp_path / "b.mp4")


def test_a_bad_file_raises_after_the_frames_before_it(model, tmp_path):
    (tmp_path / "b.mp4").write_text("no video")
    frames = model.stream(write_scene(tmp_path / "a.png"), tmp_path / "b.mp4")
    assert next(frames).detections.labels == ["red"]
    with pytest.raises(ImageError, match=r"b\.mp4: cannot read this video"):
        next(frames)


def test_track_ids_are_printed_and_drawn(detect, tmp_path):
    video = write_video(tmp_path / "a.mp4", [scene(size=(400, 400))] * 2)
    assert "  red #1 " in darkserve(*detect, video, "--track", "--save", tmp_path / "tracked").stdout
    darkserve(*detect, video, "--save", tmp_path / "plain")
    widths = []
    for folder in "plain", "tracked":
        with av.open(tmp_path / folder / "a.mp4") as saved:
            pixels = next(saved.decode(video=0)).to_ndarray(format="rgb24").astype(int)
        assert np.abs(pixels[250, 150] - (255, 0, 0)).max() < 8  # colours survive the encoding
        widths.append((np.abs(pixels[186] - class_colour(0)).max(axis=1) < 50).sum())
    assert widths[1] > widths[0] + 10


def test_drawing_does_not_spoil_the_frames_that_a_decoder_builds_on(detect, tmp_path):
    with av.open(video := tmp_path / "a.mov", "w") as container:
        stream = container.add_stream("qtrle", 25, width=64, height=64, pix_fmt="rgb24")
        for _ in range(40):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(scene(), format="rgb24")))
    lines = json_lines(*detect, video, "--save", tmp_path / "out")
    assert [line["detections"] for line in lines] == [lines[0]["detections"]] * 40


@pytest.mark.parametrize("ending", ["ts", "mkv", "h264", "y4m"])
def test_video_in_a_pipe_gives_every_frame(detect, tmp_path, ending):
    codec = "rawvideo" if ending == "y4m" else "libx264"
    with av.open(video := tmp_path / f"a.{ending}", "w") as container:
        stream = container.add_stream(codec, 25, width=64, height=64)
        for frame in [*(av.VideoFrame.from_ndarray(pixels, format="rgb24") for pixels in cycle(30)), None]:
            container.mux(stream.encode(frame))
    with subprocess.Popen(["cat", video], stdout=subprocess.PIPE) as cat:
        lines = json_lines(*detect, "--save", tmp_path / "out", stdin=cat.stdout)
    assert [(line["source"], labels(line)) for line in lines] == [("-", [LABELS[k % 3]]) for k in range(30)]
    assert (tmp_path / "out/stdin.mp4").exists()


def test_an_mp4_can_be_redirected_but_not_piped(detect, tmp_path):
    video = write_video(tmp_path / "a.mp4", np.random.default_rng(0).integers(0, 256, (30, 64, 64, 3), np.uint8))
    with video.open("rb") as file:
        assert len(json_lines(*detect, "-", "--max-detections", 1, stdin=file)) == 30
    with subprocess.Popen(["cat", video], stdout=subprocess.PIPE) as cat:
        assert "cannot be read from a pipe; name the file" in refusal(*detect, "-", stdin=cat.stdout)


def test_a_silent_pipe_does_not_hold_up_a_stop(detect, tmp_path):
    data = write_clip(tmp_path / "a.mkv", cycle(400)).read_bytes()
    command = [*COMMAND, *map(str, [*detect, "-", "--json", "--out", tmp_path / "a.json"])]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=(log := tmp_path / "log").open("w")) as process:
        process.stdin.write(data[:-500])
        process.stdin.flush()
        wait_for(lambda: log.read_text().count("\n") > 100)
        process.send_signal(signal.SIGTERM)
        assert process.wait(60) == 130
    assert len(json.loads((tmp_path / "a.json").read_text())) > 100


def test_another_thread_stops_a_stream_whose_pipe_is_silent(model, tmp_path, monkeypatch):
    monkeypatch.setattr(read_ahead, "_JOIN_SECONDS", 0)
    os.mkfifo(pipe := tmp_path / "a.ts")
    with pipe.open("r+b", buffering=0), model.stream(pipe) as frames:
        threading.Timer(0.1, frames.close).start()
        assert list(frames) == []


def test_the_recipe_in_the_docs_counts_crossings_and_saves_a_snapshot(detector_cfg, tmp_path, monkeypatch, capsys):
    pytest.importorskip("supervision")
    page = (Path(__file__).parents[2] / "docs/cameras.md").read_text()
    (recipe,) = [code for code in re.findall(r"```python\n(.*?)```", page, re.DOTALL) if "LineZone" in code]
    monkeypatch.chdir(tmp_path)
    write_video(tmp_path / "a.mp4", [scene({(1, row): "red"}, (1280, 720)) for row in (1, 1, 1, 2, 2, 2)])
    detector_cfg.write_text(detector_cfg.read_text().replace("16,16", "48,48"))  # so that a step's boxes overlap
    model = load(detector_cfg, device="cpu")
    assert re.findall(r"load\((.*?)\)", recipe) == ['"yolov4-tiny"']
    monkeypatch.setattr("darkserve.load", lambda _: model)
    exec(re.sub(r'"rtsp://.*?"', '"a.mp4"', recipe).replace('"person"', '"red"'), {})
    assert capsys.readouterr().out == "0 in, 1 out\n"
    (snapshot,) = tmp_path.glob("crossing-*.jpg")
    assert Image.open(snapshot).size == (1280, 720)
