"""`darkserve serve --cameras`, on a real RTSP server."""

import os
import signal
import threading
import time
from itertools import islice, pairwise

import av
import psutil
import pytest
from fastapi.testclient import TestClient

import darkserve
from darkserve.serve.engine import served_camera
from tests import networks
from tests.cameras.streams import http_server, mjpeg_camera
from tests.networks import encoded, scene
from tests.serve.running import alive, labels, refusal, until
from tests.site.running import Site, seen, toml_of
from tests.view.rig import next_jpeg, open_stream, opened

PRIVATE = "/live", "/streams", "/streams/gate.jpg", "/streams/gate.mjpg", "/events", "/alerts", "/alerts/1.jpg"
ON_A_CARD = {"DARKSERVE_DEVICE": "cuda:0", "RIG_CAMERAS": "1", "RIG_PATIENCE": "2"}
EVERYWHERE = {"all": [[0, 0], [1, 0], [1, 1], [0, 1]]}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    networks.write_detector(folder / "colours")
    networks.write_classifier(folder / "hues")
    return folder


@pytest.fixture(scope="module")
def running(tmp_path_factory, models, rtsp):
    flags = "--models", models, "--default-model", "colours", "--watch"
    one_heap = {"MALLOC_ARENA_MAX": "1"}  # each further heap keeps a free end of a few MB, which would hide a leak
    with Site(tmp_path_factory.mktemp("site"), {"gate": rtsp("red")}, *flags, env=one_heap) as site:
        yield site
        assert "Traceback" not in site.log
        assert "secret" not in site.log


@pytest.fixture
def site(running, rtsp):
    """With one camera, which runs on from test to test."""
    running.write({"gate": rtsp("red")})
    running.wait_until_live("gate")
    until(lambda: not running.overview()["file_error"])
    return running


def test_the_routes_show_a_camera_by_its_name_or_id(site, rtsp):
    gate = site.streams()["gate"]
    assert (gate["id"], gate["model"], gate["error"]) == (0, "colours", None)
    assert gate["source"] == rtsp("red").replace("me:secret@", "").replace("/red", "/***")
    assert 0 <= gate["age"] < 30
    for stream in "gate", "0":
        assert opened(site.get(f"/streams/{stream}.jpg?width=32").content).size == (32, 32)
    with open_stream(site.url, "/streams/gate.mjpg") as reply:
        assert [opened(next_jpeg(reply)).size for _ in range(3)] == [(64, 64)] * 3
    event = site.next_event("gate")
    assert (event["source"], seen(event), event["detections"][0]["track_id"]) == (gate["source"], ["red"], 1)
    assert site.metric("stream_frames_total", camera="gate") >= gate["frames"] > 0
    assert "live view" in site.get("/live").text
    assert labels(site.detect()) == ["red"]
    assert {"/streams", "/alerts"} <= site.get("/openapi.json").json()["paths"].keys()


def test_slips_and_other_hosts_are_refused(site):
    for path in "/streams/nobody.jpg", "/streams/77.mjpg", "/alerts/1.jpg", "/alerts/x.jpg":
        assert refusal(site.get(path)) == (404, "not_found")
    for path in "/streams/gate.jpg?width=0", "/alerts?after=x", "/alerts?after=-1":
        assert refusal(site.get(path)) == (400, "bad_option")
    for path in PRIVATE:
        assert refusal(site.get(path, headers={"Host": "example.test"})) == (403, "forbidden")
        assert refusal(site.post(path)) == (405, "method_not_allowed")
    assert "gate" in site.get("/metrics").text
    assert "gate" not in site.get("/metrics", headers={"Host": "example.test"}).text


def test_a_camera_is_added_changed_and_removed_while_another_runs_on(site, rtsp):
    gate = {"gate": rtsp("red")}
    with site.events() as events:
        first = next(events)
        site.write(gate | {"yard": rtsp("green")})
        id = site.wait_until_live("gate", "yard")["yard"]["id"]
        assert seen(site.next_event("yard")) == ["green"]

        site.write(gate | {"yard": {"url": rtsp("red"), "then": "hues", "zones": EVERYWHERE}})
        changed = site.next_event("yard", lambda event: seen(event) == ["red"])
        assert changed["detections"][0]["children"][0]["label"] == "red"
        until(lambda: site.streams()["yard"]["counts"]["zones"].get("all", {}).get("inside") == 1)
        assert site.streams()["yard"]["id"] == id

        with open_stream(site.url, "/streams/yard.mjpg") as viewer:
            site.write(gate)
            assert viewer.read().endswith(b"--frame--")
        site.wait_until_live("gate")
        end = time.time()
        numbers = [first["frame"]]
        for event in events:
            numbers += [event["frame"]] * (event["camera"] == "gate")
            if event["timestamp"] > end:
                break
    assert all(earlier < later for earlier, later in pairwise(numbers))
    assert refusal(site.get("/streams/yard.jpg")) == (404, "not_found")


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"fps": "fast"}, "fps must be a number"),
        ({"model": "colors"}, "Did you mean 'colours'"),
        ({"model": "hues"}, "hues"),
        ({"classes": ["rde"]}, "Did you mean 'red'"),
        ({"then": "colours"}, "cannot follow itself"),
        ({"then_margin": 0.2}, None),
        ({"decode": "gpu"}, "needs a model on a GPU"),
        ({"record": "site.toml"}, "is a file"),
    ],
)
def test_a_bad_file_changes_nothing_and_gives_its_line(site, rtsp, keys, message):
    before = site.streams()["gate"]["frames"]
    site.write({"new": rtsp("green"), "gate": {"url": rtsp("green"), **keys}})
    error = until(lambda: site.overview()["file_error"])
    assert f"site.toml, line {5 if message else 3}: " in error
    assert (message or "Name one with then") in error
    assert site.log.count(error) == 1
    assert site.streams().keys() == {"gate"}
    assert seen(site.next_event("gate")) == ["red"]
    assert site.streams()["gate"]["frames"] >= before
    assert site.metric("cameras_file_refused") == 1


def test_an_emptied_file_stops_no_camera(site):
    site.file.write_text("")
    assert "the file is empty" in until(lambda: site.overview()["file_error"])
    site.wait_until_live("gate")


def test_sighup_reads_the_file_and_ends_no_process(site, rtsp, tmp_path):
    site.write({"gate": rtsp("red"), "yard": {"url": rtsp("green"), "record": str(tmp_path / "out")}})
    site.wait_until_live("gate", "yard")
    (recording,) = until(lambda: list((tmp_path / "out").iterdir()))
    assert recording.name.startswith("yard_")
    children = site.children
    (tmp_path / "out").rename(tmp_path / "moved")
    os.killpg(site.process.pid, signal.SIGHUP)
    until((tmp_path / "out").is_dir)  # each reading makes the folders
    assert all(map(alive, children))


def test_a_camera_that_is_down_has_no_picture(site, rtsp):
    sending = threading.Event()
    sending.set()

    def snapshot_camera(request):
        request.send_response(200 if sending.is_set() else 500)
        request.end_headers()
        request.wfile.write(encoded(scene(), "JPEG"))

    with http_server(snapshot_camera) as url:
        site.write({"gate": rtsp("red"), "yard": {"url": url, "fps": 20}})
        site.wait_until_live("gate", "yard")
        assert site.get("/streams/yard.jpg").status_code == 200
        sending.clear()
        until(lambda: site.streams()["yard"]["error"])
        reply = site.get("/streams/yard.jpg")
    assert (refusal(reply), "Its last frame came" in reply.text) == ((503, "not_ready"), True)


def test_a_camera_whose_frames_stop_running_is_not_live(tmp_path, detector_cfg, rtsp, monkeypatch):
    monkeypatch.setattr(served_camera, "STUCK_SECONDS", 0)
    disk = threading.Event()
    monkeypatch.setattr(served_camera.Recorder, "write", lambda *_: disk.wait())
    (tmp_path / "site.toml").write_text(toml_of({"gate": {"url": rtsp("red"), "record": "out", "fps": 5}}))
    app = darkserve.create_app(detector_cfg, device="reference", cameras=tmp_path / "site.toml")
    with TestClient(app, base_url="http://localhost") as client:
        until(lambda: "its frames have stopped running" in client.get("/streams").text)
        assert refusal(client.get("/streams/gate.jpg")) == (503, "not_ready")
        disk.set()
        until(lambda: client.get("/streams/gate.jpg").is_success)
        client._transport.client = ("192.0.2.1", 1)  # as if the program around it listened on the network
        assert refusal(client.get("/streams")) == (403, "forbidden")


def test_new_weights_reach_a_camera_and_its_objects_keep_their_ids(site, models):
    old = site.next_event("gate")
    networks.write_detector(models / "colours", gain=7)
    new = site.next_event("gate", lambda event: event["model_version"] != old["model_version"])
    assert new["detections"][0]["confidence"] < old["detections"][0]["confidence"]
    assert new["detections"][0]["track_id"] == old["detections"][0]["track_id"]
    assert new["frame"] > old["frame"]


def test_memory_is_flat_over_200_changes_of_the_file(site, rtsp):
    """Each change adds a camera, and removes the one that came four changes before."""

    def change(numbers, urls):
        for number in numbers:
            count = site.log.count(" 1 added, ")
            cameras[f"camera{number}"] = {"url": urls[number % 2], "zones": EVERYWHERE, "fps": 5}
            cameras.pop(f"camera{number - 4}", None)
            site.write(cameras)
            until(lambda count=count: site.log.count(" 1 added, ") > count)
        site.wait_until_live(*cameras)

    def used():
        time.sleep(0.5)
        family = site.children
        return [sum(map(measure, family)) for measure in (rss, psutil.Process.num_threads, psutil.Process.num_fds)]

    def rss(process):
        return process.memory_info().rss

    cameras = {"gate": rtsp("red")}
    with mjpeg_camera(rate=10) as quick:  # it gives frames within its short life, which one on RTSP may not
        change(range(20), [quick, rtsp("green")])
        memory, threads, files = used()
        change(range(20, 220), [quick, rtsp("green")])
        memory_after, threads_after, files_after = used()
    assert memory_after - memory < 5e6
    assert threads_after <= threads + 4  # those of a camera that is still stopping, or of a pool
    assert files_after <= files + 4


def test_engines_and_the_coordinator_restart_while_the_others_run_on(tmp_path, detector_cfg, rtsp):
    cameras = {name: {"url": rtsp("red"), "decode": "cpu", "zones": EVERYWHERE} for name in ("gate", "yard")}
    with Site(tmp_path, cameras, detector_cfg, "--watch", env=ON_A_CARD) as site, site.events() as events:
        site.wait_until_live("gate", "yard")
        assert (len(site.engines), site.journal.count("warmed 32")) == (3, 3)
        version = site.next_event("yard")["model_version"]
        networks.write_detector(detector_cfg.parent, gain=7)
        site.next_event("yard", lambda event: event["model_version"] != version)
        for number in signal.SIGKILL, signal.SIGSTOP:
            gate_engine = site.engines[1 if number == signal.SIGKILL else -1]
            count = len(site.engines)
            frames = site.streams()["gate"]["frames"]
            os.kill(gate_engine, number)
            assert labels(site.detect()) == ["red"]
            until(lambda count=count: len(site.engines) > count)
            assert site.wait_until_live("gate", "yard")["gate"]["frames"] > frames
        end = time.time()
        numbers = []
        for event in events:
            numbers += [event["frame"]] * (event["camera"] == "yard")
            if event["timestamp"] > end:
                break
        assert all(earlier < later for earlier, later in pairwise(numbers))
        assert site.metric("restarts_total", process="engine") == 2
        assert site.alerts() == []

        site.file.write_text("[cameras")  # the next coordinator has only the last one's plan to go by
        until(lambda: site.overview()["file_error"])
        frame = site.next_event("yard")["frame"]
        os.kill(int(site.wait_for_log(r"Coordinator process (\d+)")), signal.SIGKILL)
        site.wait_for_log("Coordinator process", 2)
        until(lambda: site.overview()["file_error"])
        site.wait_until_live("gate", "yard")
        assert site.next_event("yard")["frame"] > frame

        site.write({"yard": cameras["yard"]})
        until(lambda: not psutil.pid_exists(site.engines[-1]))  # it has no camera left
        site.wait_until_live("yard")
        assert "Traceback" not in site.log


@pytest.mark.parametrize("workers", [0, 1])
def test_sigterm_ends_the_viewers_and_completes_the_recordings(tmp_path, detector_cfg, rtsp, workers):
    with Site(tmp_path, {"gate": {"url": rtsp("red"), "record": "out"}}, detector_cfg, workers=workers) as site:
        with site.events() as events, open_stream(site.url, "/streams/gate.mjpg") as viewer:
            count = len(list(islice(events, 3)))
            os.killpg(site.process.pid, signal.SIGTERM)
            count += len(list(events))
            assert viewer.read().endswith(b"--frame--")
        assert site.process.wait() == 0
        assert "Traceback" not in site.log
    (path,) = (tmp_path / "out").iterdir()
    with av.open(path) as recording:
        assert len(list(recording.decode(video=0))) >= count


@pytest.mark.parametrize(
    ("keys", "flags", "message"),
    [
        ({"fps": 0}, [], "site.toml, line 3: fps must be"),
        ({"classes": "dog"}, [], "site.toml, line 3: "),
        ({"classes": "dog"}, ["--workers", 0], "site.toml, line 3: "),
        ({}, ["--host", "0.0.0.0"], "Set DARKSERVE_API_KEY"),
    ],
)
def test_a_bad_file_or_an_open_address_ends_the_start(tmp_path, detector_cfg, keys, flags, message):
    with Site(tmp_path, {"gate": {"url": "rtsp://127.0.0.1:1/", **keys}}, detector_cfg, *flags, wait=False) as site:
        assert site.process.wait() == 2
        assert message in site.log
        assert "Traceback" not in site.log


def test_create_app_runs_cameras_behind_its_key(tmp_path, detector_cfg, rtsp):
    (tmp_path / "site.toml").write_text(toml_of({"gate": rtsp("red")}))
    app = darkserve.create_app(detector_cfg, device="reference", cameras=tmp_path / "site.toml", api_key="key")
    with TestClient(app) as client:
        for path in PRIVATE[1:]:
            assert refusal(client.get(path)) == (401, "unauthorized")
        assert client.get("/live").status_code == 200
        until(lambda: client.get("/streams/gate.jpg", headers={"Authorization": "Bearer key"}).is_success)
    until(lambda: not {"camera", "cameras"} & {thread.name for thread in threading.enumerate()})


def test_create_app_frees_its_threads_if_the_models_refuse_the_file(tmp_path, detector_cfg):
    (tmp_path / "site.toml").write_text(toml_of({"gate": {"url": "rtsp://127.0.0.1:1/", "classes": "dog"}}))
    app = darkserve.create_app(detector_cfg, device="reference", cameras=tmp_path / "site.toml")
    before = set(threading.enumerate())
    with pytest.raises(darkserve.OptionError, match="line 3: "), TestClient(app):
        pass
    until(lambda: set(threading.enumerate()) <= before)
