"""The live view over HTTP."""

import gc
import json
import socket
import weakref
from fractions import Fraction

import av
import httpx
import numpy as np
import pytest
from prometheus_client.parser import text_string_to_metric_families

from darkserve.api.live_view import LiveView
from darkserve.errors import OptionError
from darkserve.streams import feeds
from tests.networks import scene
from tests.serve.running import refusal, until
from tests.view.rig import SIZE, Rig, boxed_column, next_jpeg, open_stream, opened

PRIVATE = "/streams", "/streams/0.jpg", "/streams/0.mjpg", "/events", "/metrics"


@pytest.fixture
def rig(detector_cfg, request):
    with Rig(detector_cfg, key=getattr(request, "param", "")) as rig:
        yield rig


def test_streams_and_metrics_give_each_sources_state(rig):
    rig.show(0), rig.show(0)
    rig.statuses[0].dropped, rig.statuses[1].source, rig.statuses[1].error = 3, "caf\udce9\x1b.mp4", "no\nanswer"
    first, second = rig.get("/streams").json()["streams"]
    assert first.pop("fps") > 0
    assert 0 <= first.pop("age") < 60
    assert first.pop("counts") == second.pop("counts") == {"zones": {}, "lines": {}}
    assert list(first.values()) == [0, None, "rtsp://door/live", rig.model.name, "live", "cpu", 2, 3, None]
    assert second == {
        **{"id": 1, "source": r"caf\udce9\x1b.mp4", "state": "connecting", "decoder": "cpu"},
        **{"name": None, "model": None, "age": None},
        **{"fps": 0, "frames": 0, "dropped": 0, "error": r"no\nanswer"},
    }
    families = text_string_to_metric_families(rig.get("/metrics").text)
    values = {(s.name, s.labels.get("id")): s.value for family in families for s in family.samples}
    assert [values[f"darkserve_stream_{name}", "0"] for name in ("frames_total", "dropped_total", "live")] == [2, 3, 1]
    assert (values["darkserve_stream_live", "1"], values["darkserve_stage_seconds_sum", None]) == (0, 0.004)
    assert rig.get("/healthz").json() == {"status": "ok"}


@pytest.mark.parametrize(("rate", "late", "expected"), [(30, 0.01, 30), (0.2, 4, 0.2), (500, 0, 500), (30, 20, 0.1)])
def test_the_rate_is_that_of_the_last_frames_and_falls_when_they_stop(rate, late, expected):
    feed = feeds.Feed()
    for number in range(1000):
        feed.put(None, number / rate)
    assert feed.fps(999 / rate + late) == expected


def test_a_jpeg_is_the_newest_frame_drawn_once_and_only_when_asked_for(rig):
    assert refusal(rig.get("/streams/0.jpg")) == (503, "not_ready")
    pixels = scene({(3, 2): "red"}, SIZE)
    rig.show(0, 0), rig.show(0, pixels=pixels), rig.show(1, 1)
    assert rig.get("/streams").is_success
    assert (rig.conversions, rig.lines) == (0, 0)
    assert [boxed_column(rig.get(f"/streams/{id}.jpg").content) for id in (0, 0, 1)] == [3, 3, 1]
    assert (rig.conversions, rig.get("/streams/0.jpg").headers["cache-control"]) == (2, "no-store")
    assert np.array_equal(pixels, scene({(3, 2): "red"}, SIZE))


@pytest.mark.parametrize(
    ("query", "aspect", "size"),
    [("", 1, SIZE), ("?width=320", 1, (320, 180)), ("?width=9999", 1, SIZE), ("", Fraction(3, 2), (960, 360))],
)
def test_a_picture_keeps_its_shape_and_its_boxes_at_any_size(rig, query, aspect, size):
    rig.show(0, 2, pixel_aspect=aspect)
    jpeg = rig.get(f"/streams/0.jpg{query}").content
    assert (opened(jpeg).size, boxed_column(jpeg)) == (size, 2)


def test_slips_get_a_message(rig):
    for path in "/streams/2.jpg", "/streams/-1.mjpg", f"/streams/{'9' * 5000}.jpg", "/detect":
        reply = rig.get(path)
        assert (refusal(reply), "/streams" in reply.text) == ((404, "not_found"), True)
    assert refusal(rig.get("/streams/0.jpg?width=0")) == (400, "bad_option")
    assert refusal(httpx.post(rig.view.url, trust_env=False)) == (405, "method_not_allowed")


def test_mjpeg_gives_each_frame_and_ends_with_its_source(rig):
    with open_stream(rig.view.url, "/streams/1.mjpg") as reply:
        for column in range(4):
            rig.show(1, column), rig.show(0, 0)
            assert boxed_column(next_jpeg(reply)) == column
        rig.statuses[1].state = "ended"
        assert (next_jpeg(reply), reply.read(), rig.conversions) == (None, b"", 4)


def test_ffmpeg_plays_the_mjpeg(rig):
    rig.show(0, 1)
    rig.statuses[0].state = "ended"
    with av.open(f"{rig.view.url}/streams/0.mjpg") as container:
        assert [(frame.width, frame.height) for frame in container.decode(video=0)] == [SIZE]


def test_a_viewer_who_does_not_read_loses_frames_and_holds_up_nothing(rig):
    noise = np.random.default_rng(0).integers(0, 120, (720, 1280, 3), np.uint8)  # a third of a megabyte as a JPEG
    with open_stream(rig.view.url, "/streams/0.mjpg") as slow, open_stream(rig.view.url, "/streams/0.mjpg") as quick:
        for _ in range(20):
            rig.show(0, pixels=noise)
            next_jpeg(quick)
        rig.show(0, 2)
        rig.statuses[0].state = "ended"
        got = list(iter(lambda: next_jpeg(slow), None))
    assert len(got) < 10
    assert (boxed_column(got[-1]), rig.conversions) == (2, 21)


def subscribe(rig):
    reply = open_stream(rig.view.url, "/events")
    until(lambda: rig.show(1) or rig.lines)
    reply.readline()
    return reply


def test_events_are_every_line_to_the_last(rig):
    with subscribe(rig) as reply:
        for _ in range(50):
            rig.show(0)
        rig.close()
        assert [json.loads(line)["frame"] for line in reply.read().splitlines()] == list(range(1, 51))


def test_a_slow_reader_of_events_loses_whole_lines_and_one_who_left_costs_nothing(rig, monkeypatch):
    monkeypatch.setattr(feeds, "MOST_WAITING_BYTES", 300_000)
    with subscribe(rig) as reply:
        for _ in range(100):
            rig.show(0, padding="x" * 100_000)
        numbers = list(iter(lambda: json.loads(reply.readline())["frame"], 100))
    assert (numbers == sorted(numbers), len(numbers) < 50) == (True, True)
    until(lambda: (rig.lines, rig.show(0)) == (rig.lines, None))


def test_the_view_closes_quietly_past_a_viewer_who_is_stuck(rig, monkeypatch, caplog):
    monkeypatch.setattr("darkserve.api.live_view._LAST_SECONDS", 0.2)
    with subscribe(rig):
        for _ in range(3):
            rig.show(0, padding="x" * 5_000_000)
        rig.close()
    assert not [record for record in caplog.records if record.levelname != "INFO"]
    with pytest.raises(httpx.ConnectError):
        httpx.get(rig.view.url, trust_env=False)


def test_with_no_key_only_a_loopback_host_is_answered(rig):
    for host in "localhost", "LOCALHOST:9", "127.0.0.1:80", "[::1]:80":
        assert rig.get("/streams", headers={"Host": host}).status_code == 200
    for host in "example.test", "127.0.0.1.example.test", "localhost.test:80", "192.168.1.2", "0.0.0.0", "[::1", "":
        for path in "/", *PRIVATE:
            assert refusal(rig.get(path, headers={"Host": host})) == (403, "forbidden")


@pytest.mark.parametrize("rig", ["open sesame"], indirect=True)
def test_with_a_key_all_but_the_page_needs_it(rig):
    rig.show(0)
    for path in PRIVATE:
        for headers in {}, {"Authorization": "Bearer open"}:
            assert refusal(rig.get(path, headers=headers)) == (401, "unauthorized")
    assert all(rig.get(path).is_success for path in ("/", "/healthz", "/static/live/main.js"))
    assert rig.get("/streams/0.jpg", headers={"Authorization": "Bearer open sesame", "Host": "nvr.test"}).is_success


@pytest.mark.parametrize(
    ("address", "message"),
    [
        *((open_address, "Set DARKSERVE_API_KEY") for open_address in ("0.0.0.0:0", "[::]:0", "0:0")),
        *((slip, "a host and a port") for slip in ("", "localhost", "70000", "http://localhost:80", "::1:80", "a.mp4")),
    ],
)
def test_a_bad_or_open_address_is_refused(address, message, monkeypatch):
    monkeypatch.setenv("DARKSERVE_API_KEY", " ")
    with pytest.raises(OptionError, match=message):
        LiveView(address, list)


def test_the_default_host_is_loopback_and_a_taken_port_is_named():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        with pytest.raises(OptionError, match=f"Cannot listen on {port} .--view.*in use"):
            LiveView(str(port), list)
    with LiveView(":0", list) as view:
        assert view.url.startswith("http://127.0.0.1:")


def test_a_file_that_ended_a_while_ago_keeps_only_a_thumbnail(detector_cfg):
    with Rig(detector_cfg, [f"{k}.mp4" for k in range(7)]) as rig:
        frames = []
        for stream in range(7):
            pixels = scene({(1, 2): "red"}, (640, 360))
            frames.append(weakref.ref(pixels))
            rig.show(stream, pixels=pixels)
            rig.view.end_stream(stream)
        gc.collect()
        assert [frame() is not None for frame in frames] == [False] * 3 + [True] * 4
        assert opened(rig.get("/streams/0.jpg").content).size == (480, 270)
        assert boxed_column(rig.get("/streams/0.jpg?width=320").content) == 1
        assert opened(rig.get("/streams/6.jpg").content).size == (640, 360)
