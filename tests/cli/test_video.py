import json
import struct

import av
import numpy as np
import pytest

import darkserve as api
from darkserve.media.video.files import read_frames
from tests.cli.running import darkserve, json_lines, labels, on_cpu, write_scene, write_video
from tests.networks import LABELS, scene


@pytest.fixture
def detect(detector_cfg):
    return on_cpu("detect", detector_cfg)


def moving(count, size=(128, 64)):
    return [scene({(k % 4, k // 4 % 4): LABELS[k % 3]}, size) for k in range(count)]


def decoded(path):
    with av.open(path) as container:
        return [(frame.time, frame.to_ndarray(format="rgb24")) for frame in container.decode(video=0)]


def test_a_video_gives_the_boxes_of_its_frames_one_by_one(detect, detector_cfg, tmp_path):
    video, model = write_video(tmp_path / "clip:1.mp4", moving(23), rate=10), api.load(detector_cfg, device="cpu")
    lines = json_lines(*detect, video.name, cwd=tmp_path)
    assert [(line["frame"], line["time"], labels(line)) for line in lines] == [
        (k, k / 10, [LABELS[k % 3]]) for k in range(23)
    ]
    one_by_one = [model.detect(pixels).to_dict()["detections"] for _, pixels in decoded(video)]
    assert [line["detections"] for line in lines] == one_by_one


@pytest.mark.parametrize("degrees", [90, -90, 180])
def test_a_phone_video_comes_out_upright(tmp_path, degrees):
    upright = scene({(0, 0): "red"}, size=(64, 128))
    video = write_video(tmp_path / "phone.mov", [np.rot90(upright, -degrees // 90)] * 2, turn_left=degrees)
    for frame in read_frames(str(video)):
        assert np.abs(frame.pixels.astype(int) - upright).mean() < 2


def test_a_trimmed_video_is_not_taken_for_a_cut_one(tmp_path):
    video = write_video(tmp_path / "a.mp4", moving(600), rate=10)
    data = bytearray(video.read_bytes())
    struct.pack_into(">I", data, data.rindex(b"elst") + 12, 1000)  # as a phone trims: show only the first second
    video.write_bytes(data)
    assert [frame.number for frame in read_frames(str(video))] == list(range(10))


def test_saved_videos_keep_their_frames_and_times(detect, tmp_path):
    write_video(tmp_path / "in/a.mkv", moving(7, size=(129, 65)), rate=5)
    write_video(tmp_path / "in/a.mp4", moving(3), rate=5)
    darkserve(*detect, tmp_path / "in", "--save", tmp_path / "out")
    first, second = decoded(tmp_path / "out/a.mp4"), decoded(tmp_path / "out/a-2.mp4")
    assert [seconds for seconds, _ in first] == pytest.approx([k / 5 for k in range(7)])
    assert len(second) == 3
    assert np.abs(second[0][1].astype(int) - moving(1)[0]).max() > 100  # something is drawn


def test_bad_videos_are_reported_and_the_rest_is_done(detect, tmp_path):
    noise = list(np.random.default_rng(0).integers(0, 256, (20, 64, 64, 3), np.uint8))
    whole = write_video(tmp_path / "whole.mp4", noise, movflags="faststart").read_bytes()
    (tmp_path / "cut.mp4").write_bytes(whole[: len(whole) // 2])
    (tmp_path / "text.mp4").write_text("no video")
    image = write_scene(tmp_path / "a.png")
    done = darkserve(*detect, tmp_path / "cut.mp4", tmp_path / "text.mp4", image, "--json", status=2)
    sources = [json.loads(line)["source"] for line in done.stdout.splitlines()]
    assert 5 < sources.count(str(tmp_path / "cut.mp4")) < 15
    assert sources[-1] == str(image)
    assert f"darkserve: {tmp_path}/cut.mp4: " in done.stderr
    assert "text.mp4: cannot read this video" in done.stderr


def test_any_fault_in_reading_a_file_is_reported(detect, tmp_path, monkeypatch):
    monkeypatch.setattr("darkserve.media.video.files.open_input", lambda *_: 1 / 0)
    done = darkserve(*detect, write_video(tmp_path / "a.mp4", moving(1)), write_scene(tmp_path / "a.png"), status=2)
    assert "a.mp4: cannot read this video: ZeroDivisionError" in done.stderr
    assert "a.png: 1 object" in done.stdout
