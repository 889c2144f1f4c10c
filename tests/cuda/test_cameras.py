"""Cameras that are decoded on the GPU, and their moves to the CPU and back."""

import queue
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import islice

import numpy as np
import pytest
from fastapi.testclient import TestClient

import darkserve
from benchmarks.camera_rig import write_clip
from darkserve.engines.engine import DevicePixels, decoded
from darkserve.media.video import camera as live
from darkserve.media.video import gpu_decoding, lag, receiver
from darkserve.media.video.status import SourceStatus
from tests.cameras.streams import http_server, mjpeg_camera, until, wait_for
from tests.cuda import video_rig
from tests.cuda.mock import nvdec
from tests.cuda.video_rig import CELLS, GROUND, HEIGHT, WIDTH, mock_only, pixels_of
from tests.site.running import toml_of

pytestmark = pytest.mark.filterwarnings("ignore:.*did not use these options")
card = video_rig.card
seen = video_rig.seen
model = video_rig.model


def sending(clip):
    """A camera that sends it round and round."""

    def reply(request):
        request.wfile.write(b"HTTP/1.0 200 OK\r\n\r\n")
        while True:
            request.wfile.write(clip.read_bytes())
            time.sleep(0.05)

    return http_server(reply)


def test_a_camera_that_changes_to_a_size_that_the_card_lacks_and_back(seen, tmp_path, monkeypatch):
    monkeypatch.setattr(receiver, "STALE_SECONDS", 1000)
    monkeypatch.setattr(live, "LONGEST_LAG_SECONDS", 1000)
    monkeypatch.setattr(lag, "WINDOW_SECONDS", 1000)  # on a busy machine it would lag, and go to the CPU for good
    clips = [write_clip(tmp_path / f"{k}.ts", [pixels] * 9) for k, pixels in enumerate([GROUND, GROUND[:32, :32]])]
    replies, status = (
        [b"HTTP/1.0 200 OK\r\n\r\n" + 2 * b"".join(clip.read_bytes() for clip in clips)],
        SourceStatus("a"),
    )
    with (
        http_server(lambda request: request.wfile.write(replies.pop() if replies else b"")) as url,
        closing(live.Camera(url, status, gpu=gpu_decoding.GpuDecoding(0))) as camera,
    ):
        wait_for(lambda: status.error)
        found = [(decoded(camera.next_frame().pixels).shape[0], status.decoder) for _ in range(27)]
    assert found == [(HEIGHT, "gpu")] * 9 + [(32, "cpu")] * 9 + [(HEIGHT, "gpu")] * 9


@mock_only
def test_a_camera_whose_decoder_fails_goes_on_on_the_cpu(seen, card, tmp_path, caplog):
    with (
        sending(path := write_clip(tmp_path / "a.ts", [GROUND] * 30, g="3")) as url,
        closing(live.Camera(url, status := SourceStatus(url), gpu=gpu_decoding.GpuDecoding(0))) as camera,
    ):
        frames = iter(camera.next_frame, None)
        until(frames, lambda frame: isinstance(frame.pixels, DevicePixels))
        card.failing = card.allocations + 1
        last = until(frames, lambda frame: isinstance(frame.pixels, np.ndarray))[-1]
    assert any(np.array_equal(last.pixels, pixels) for pixels in pixels_of(path))
    assert status.decoder == "cpu"
    assert "the GPU's decoder failed" in caplog.text


@mock_only
@pytest.mark.parametrize(
    ("slow", "required", "expected"), [("decoder", False, 1), ("decoder", True, 0), ("model", False, 0)]
)
def test_cameras_go_to_the_cpu_one_at_a_time_if_their_decoder_lags(
    seen, tmp_path, monkeypatch, caplog, slow, required, expected
):
    monkeypatch.setattr(lag, "WINDOW_SECONDS", 0.2)
    monkeypatch.setattr(live, "LATE_SECONDS", 0.01)
    monkeypatch.setattr(gpu_decoding, "MOVE_SECONDS", 1000)
    decode = nvdec.Decoder.decode
    if slow == "decoder":
        monkeypatch.setattr(nvdec.Decoder, "decode", lambda *arguments: time.sleep(0.03) or decode(*arguments))
    gpu = gpu_decoding.GpuDecoding(0, required)

    def follow(url):
        with closing(live.Camera(url, SourceStatus(url), gpu=gpu)) as camera:
            until(iter(camera.next_frame, None), lambda frame: isinstance(frame.pixels, DevicePixels))
            for number in range(25):
                time.sleep(0.2 if slow == "model" and number < 5 else 0)
                last = camera.next_frame()
            return last.pixels

    with sending(path := write_clip(tmp_path / "a.ts", [GROUND] * 30, g="3")) as url, ThreadPoolExecutor(2) as pool:
        on_host = [pixels for pixels in pool.map(follow, [url] * 2) if isinstance(pixels, np.ndarray)]
    assert len(on_host) == caplog.text.count("the GPU's decoders cannot keep up") == expected
    assert all(any(np.array_equal(pixels, true) for true in pixels_of(path)) for pixels in on_host)


@mock_only
def test_a_camera_that_connects_again_has_the_memory_of_its_old_decoder(seen, card, tmp_path, monkeypatch):
    monkeypatch.setattr(receiver, "FIRST_PAUSE_SECONDS", 0.01)
    reply = b"HTTP/1.0 200 OK\r\n\r\n" + write_clip(tmp_path / "a.ts", [GROUND] * 3).read_bytes()
    replies = queue.SimpleQueue()
    card.taken = card.memory - card.used - 3 * 24 * WIDTH * HEIGHT * 3 // 2  # room for one
    with (
        http_server(lambda request: request.wfile.write(replies.get())) as url,
        closing(live.Camera(url, SourceStatus(url), gpu=gpu_decoding.GpuDecoding(0))) as camera,
    ):
        for count in 3, 6, 9:
            replies.put(reply)
            last = until(iter(camera.next_frame, None), lambda frame, count=count: frame.number == count - 1)[-1]
            assert isinstance(last.pixels, DevicePixels)
        replies.put(b"")


def test_cameras_of_both_kinds_run_together(model, tmp_path):
    with sending(write_clip(tmp_path / "a.ts", [CELLS[1]] * 30, g="3")) as first, mjpeg_camera() as second:
        with closing(model.stream(first, second, decode="auto")) as frames:
            found = {}
            until(frames, lambda frame: found.update({frame.source: frame.detections.labels}) or len(found) == 2)
        assert found == {first: ["red"], second: ["red"]}
        with closing(model.stream(first, second, decode="gpu")) as frames:
            assert {frame.source for frame in islice(frames, 10)} == {first}


@mock_only
def test_the_servers_frames_stay_on_the_card_until_somebody_looks(card, detector_cfg, tmp_path):
    with sending(write_clip(tmp_path / "a.ts", [CELLS[1]] * 30, g="3")) as url:
        (tmp_path / "site.toml").write_text(toml_of({"gate": url, "yard": {"url": url, "decode": "cpu"}}))
        app = darkserve.create_app(
            detector_cfg, device="cuda", max_batch=2, cameras=tmp_path / "site.toml", api_key="a"
        )
        with TestClient(app, headers={"Authorization": "Bearer a"}) as client:

            def states():
                return [(row["decoder"], row["frames"]) for row in client.get("/streams").json().get("streams", [])]

            wait_for(lambda: [(decoder, frames > 2) for decoder, frames in states()] == [("gpu", True), ("cpu", True)])
            downloads = card.downloads
            frames = states()[0][1]
            wait_for(lambda: states()[0][1] > frames + 3)
            assert card.downloads == downloads
            assert client.get("/streams/gate.jpg").status_code == 200
            assert card.downloads == downloads + 1
