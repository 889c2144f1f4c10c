"""Starting, dying and stopping."""

import http.client
import json
import os
import signal
import socket

import httpx
import pytest

from tests import networks
from tests.serve.rigged import image_that
from tests.serve.running import RED, Server, alive, labels, refusal, until


def test_not_ready_until_warm(detector_cfg):
    with Server(detector_cfg, "--max-batch", 7, rigged=True, env={"RIG_SLOW_WARM": "1"}, wait=False) as server:
        server.wait_until_listening()
        assert server.get("/healthz").status_code == 200
        until(lambda: server.states() == {"colours": "loading"})
        for reply in server.get("/readyz"), server.detect():
            assert refusal(reply) == (503, "not_ready")
            assert "Retry-After" in reply.headers
        (server.folder / "warm").touch()
        server.wait_until_ready()
        assert "warmed 7" in server.journal


def test_a_killed_engine_fails_its_requests_and_comes_back(detector_cfg):
    with Server(detector_cfg, workers=2, rigged=True, env={"RIG_SLOW_WARM": "1"}, wait=False) as server:
        (server.folder / "warm").touch()
        server.wait_until_ready()
        (server.folder / "warm").unlink()
        with server.stalled() as running:
            waiting = server.detect_soon()
            server.wait_until_queued(3)
            os.kill(server.engines[0], signal.SIGKILL)
            assert [refusal(future.result()) for future in (*running, waiting)] == [(503, "not_ready")] * 3
        server.wait_for_log("Engine process", 2)
        assert refusal(server.get("/readyz")) == refusal(server.detect()) == (503, "not_ready")
        assert server.get("/healthz").status_code == 200

        (server.folder / "warm").touch()
        server.wait_for_engine(2)
        assert labels(server.detect()) == labels(server.detect(image_that("stalls"))) == ["red"]
        assert server.metric("restarts_total", process="engine") == 1
        assert server.metric("request_bytes") == server.metric("queue_depth") == 0


@pytest.mark.parametrize("workers", [1, 2])  # only one keeps the order of the requests
@pytest.mark.parametrize("cue", ["crashes", "loses the device"])
def test_a_request_that_kills_the_engine_twice_is_not_tried_again(detector_cfg, cue, workers):
    with Server(detector_cfg, workers=workers, rigged=True) as server:
        sent = 0
        for life in 1, 2:
            with server.stalled():  # the bystander is next to it in the queue both times
                deadly = server.detect_soon(image_that(cue))
                server.wait_until_queued(sent + 3)
                bystander = server.detect_soon()
                server.wait_until_queued(sent := sent + 4)
            assert refusal(deadly.result()) == (503, "not_ready")
            assert bystander.result().status_code in ((503,) if life == 1 else (200, 503))
            server.wait_for_engine(life + 1)
            if life == 1:  # they may have been running at that death, and suspects cannot stall both executors
                assert labels(server.detect(image_that("stalls"))) == ["red"]
                sent += 1
        for _ in range(6):  # whichever worker takes it
            assert refusal(server.detect(image_that(cue))) == (500, "internal")
        assert labels(server.detect()) == ["red"]
        assert len(server.engines) == 3


def test_a_request_that_had_finished_is_not_blamed_for_a_death(detector_cfg):
    with Server(detector_cfg, workers=1, rigged=True) as server:
        (server.folder / "mute").touch()
        for life in 1, 2:
            assert refusal(server.detect()) == (503, "not_ready")
            server.wait_for_engine(life + 1)
        (server.folder / "mute").unlink()
        assert labels(server.detect()) == ["red"]


def test_one_process_starts_afresh_when_the_device_is_lost(detector_cfg):
    with Server(detector_cfg, rigged=True) as server:
        assert server.children == []
        assert refusal(server.detect(image_that("loses the device"))) == (503, "not_ready")
        server.wait_until_ready(2)
        assert labels(server.detect()) == ["red"]
        assert "illegal memory access" in server.log


def test_a_killed_worker_comes_back_and_holds_nothing(detector_cfg):
    with Server(detector_cfg, workers=1, rigged=True) as server:
        with server.stalled() as running:
            (worker,) = [child for child in server.children if child.pid not in server.engines]
            worker.kill()
            for future in running:
                assert isinstance(future.exception(), httpx.TransportError)
        assert labels(server.detect()) == ["red"]  # it waits at the port, which stays open
        assert server.metric("request_bytes") == server.metric("queue_depth") == 0
        assert len(server.engines) == 1


@pytest.mark.parametrize(
    ("workers", "kill", "number"),
    [(0, os.kill, signal.SIGTERM), (2, os.kill, signal.SIGTERM), (2, os.killpg, signal.SIGINT)],
)
def test_a_stop_under_load_finishes_what_was_accepted(detector_cfg, workers, kill, number):
    with Server(detector_cfg, workers=workers, rigged=True) as server:
        children = server.children

        def port_is_closed():
            with socket.socket() as probe:
                return probe.connect_ex(("127.0.0.1", server.port)) != 0

        with server.under_load() as replies, server.stalled() as accepted:
            accepted += [server.detect_soon() for _ in range(5)]
            until(lambda: server.metric("queue_depth") == 2 + 4 + 5)
            upload = server.begin_upload(f"Content-Length: {len(RED)}\r\nExpect: 100-continue")
            assert b" 100 " in upload.recv(4096)
            kill(server.process.pid, number)
            until(port_is_closed)
            upload.sendall(RED)
            (server.folder / "stalls").unlink()
            assert server.process.wait(60) == 0
        assert [labels(future.result()) for future in accepted] == [["red"]] * 7
        with upload, http.client.HTTPResponse(upload) as late:
            late.begin()
            assert json.load(late)["detections"][0]["label"] == "red"
        assert {reply.status_code for reply in replies if isinstance(reply, httpx.Response)} == {200}
        assert not any(map(alive, children))
        assert "Traceback" not in server.log


def test_sigkill_of_the_parent_leaves_nothing_behind(detector_cfg):
    with Server(detector_cfg, workers=2, rigged=True) as server:
        children = server.children
        assert len(children) == 3
        with server.stalled():
            mapped = {region.path for child in children for region in child.memory_maps()}
            assert not [path for path in mapped if path.startswith(("/dev/shm", str(server.folder)))]
            server.process.kill()
            until(lambda: not any(map(alive, children)))


def test_two_devices_share_the_load_and_one_outlives_the_other(detector_cfg):
    with Server(detector_cfg, "--device", "cuda:0,1", workers=1, rigged=True) as server:
        assert server.get("/readyz").json()["device"] == "cuda:0,cuda:1"
        with server.stalled(executors=4) as futures:
            server.wait_until_queued(4)
        assert sorted(future.result().json()["device"] for future in futures) == ["cuda:0"] * 2 + ["cuda:1"] * 2
        os.kill(server.engines[0], signal.SIGKILL)
        server.wait_for_log("starts again")
        assert [labels(server.detect()) for _ in range(5)] == [["red"]] * 5


def last_words(*arguments, **settings):
    with Server(*arguments, wait=False, **settings) as server:
        assert server.process.wait(60) == 2
        assert "Traceback" not in server.log
        return server.log.splitlines()[-1]


@pytest.mark.parametrize("workers", [0, 2])
def test_a_broken_model_ends_the_start_with_one_message(detector_cfg, workers):
    detector_cfg.with_suffix(".weights").write_bytes(bytes(100))
    assert "colours.weights" in last_words(detector_cfg, workers=workers)


def test_a_second_server_does_not_share_the_port(detector_cfg):
    with Server(detector_cfg, workers=2) as server:
        assert "Cannot listen" in last_words(detector_cfg, "--port", server.port, workers=2)


def test_slips_in_the_flags_are_named(tmp_path):
    first, second = (networks.write_detector(tmp_path / folder) for folder in "ab")
    assert "Two models are called colours" in last_words(first, second)
    assert "--default-model" in last_words("--models", tmp_path, env={"DARKSERVE_DEFAULT_MODEL": "c"})
