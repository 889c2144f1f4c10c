"""A server that says what is wrong with it, and comes back."""

import http.client
import os
import resource
import shutil
import signal
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, closing

import psutil
import pytest

from tests import networks
from tests.networks import detector_arrays, write_weights
from tests.serve.rigged import image_that
from tests.serve.running import RED, ROOT, Server, labels, refusal, until

PATIENCE = 2
IMPATIENT = {"RIG_PATIENCE": str(PATIENCE)}


def worker_of(server):
    (worker,) = [child for child in server.children if child.pid not in server.engines]
    return worker


def test_a_frozen_engine_is_restarted(detector_cfg):
    with Server(detector_cfg, workers=1, rigged=True, env=IMPATIENT) as server:
        os.kill(server.engines[0], signal.SIGSTOP)
        assert refusal(server.detect()) == (503, "not_ready")
        assert "has made no progress" in server.log
        assert server.get("/healthz").status_code == 200
        server.wait_for_engine(2)
        assert labels(server.detect()) == ["red"]


@pytest.mark.parametrize(("device", "cue"), [("reference", "stalls"), ("cuda:0", "computes")])  # CUDA spins as it waits
def test_a_batch_that_never_ends_restarts_the_engine(detector_cfg, device, cue):
    with Server(detector_cfg, "--device", device, workers=1, rigged=True, env=IMPATIENT) as server:
        (server.folder / cue).touch()
        assert refusal(server.detect(image_that(cue))) == (503, "not_ready")
        server.wait_for_engine(2)
        assert labels(server.detect()) == ["red"]
        assert server.metric("restarts_total", process="engine") == server.metric("batch_size_count") == 1


def test_one_stuck_batch_is_a_hang_though_others_end(detector_cfg):
    with Server(detector_cfg, workers=1, rigged=True, env=IMPATIENT) as server, server.under_load(2):
        (server.folder / "stalls").touch()
        assert refusal(server.detect(image_that("stalls"))) == (503, "not_ready")
        assert "has made no progress" in server.log


def test_one_process_fails_its_probes_while_its_engine_hangs(detector_cfg):
    with Server(detector_cfg, rigged=True, env=IMPATIENT) as server:
        with server.stalled(executors=1) as (late,):
            until(lambda: server.get("/healthz").status_code == 503)
            assert refusal(server.get("/readyz")) == refusal(server.detect()) == (503, "not_ready")
            assert [server.get(f"/v2/health/{probe}").status_code for probe in ("live", "ready")] == [503, 503]
            assert server.metric("ready") == 0
        assert labels(late.result()) == ["red"]
        until(lambda: server.get("/healthz").status_code == server.get("/readyz").status_code == 200)


def test_a_slow_load_a_long_batch_a_rest_and_a_pause_of_the_whole_server_are_no_hangs(detector_cfg):
    slow = {**IMPATIENT, "RIG_SLOW_WARM": "1"}
    with Server(detector_cfg, workers=1, rigged=True, env=slow, wait=False) as server:
        server.wait_for_log("colours: model")
        time.sleep(1.5 * PATIENCE)
        (server.folder / "warm").touch()
        server.wait_until_ready()
        time.sleep(1.5 * PATIENCE)

        (server.folder / "computes").touch()
        long = server.detect_soon(image_that("computes"))
        time.sleep(2 * PATIENCE)
        os.killpg(server.process.pid, signal.SIGSTOP)
        time.sleep(1.5 * PATIENCE)
        (server.folder / "computes").unlink()
        os.killpg(server.process.pid, signal.SIGCONT)
        assert labels(long.result()) == ["red"]
        assert "no progress" not in server.log


def test_metrics_need_no_temporary_folder_and_outlive_every_child(detector_cfg):
    with Server(detector_cfg, workers=1) as server:
        assert labels(server.detect()) == ["red"]
        assert [path.name for path in server.folder.iterdir()] == ["log"]
        until(lambda: server.metric("requests_total", route="/detect") == 1)
        for child in server.children:
            child.kill()
        server.wait_for_engine(2)
        assert labels(server.detect()) == ["red"]
        assert server.metric("requests_total", route="/detect", status="200") == 2
        assert server.metric("batch_size_bucket", le="1.0") == server.metric("restarts_total") == 2


@pytest.mark.parametrize("as_cfg", [False, True])
def test_a_model_that_was_half_copied_during_a_restart_comes_back(tmp_path, as_cfg):
    first, second = (networks.write_detector(tmp_path / name, name) for name in "ab")
    weights = first.with_suffix(".weights")
    whole = weights.read_bytes()
    with Server(first if as_cfg else first.parent, second, workers=1) as server:
        weights.write_bytes(whole[:100])
        os.kill(server.engines[0], signal.SIGKILL)
        server.wait_for_log("Ready at", 2)
        until(lambda: "a.weights" in server.get("/readyz").text)
        assert refusal(server.get("/readyz")) == refusal(server.detect()) == (503, "not_ready")
        assert labels(server.detect(model="b")) == ["red"]
        weights.write_bytes(whole)
        until(lambda: server.get("/readyz").status_code == 200)
        assert labels(server.detect()) == ["red"]


def test_a_restart_keeps_the_default_model_though_its_folder_is_away(tmp_path):
    folder = tmp_path / "models"
    networks.write_detector(folder / "a")
    (folder / "b").mkdir()
    with Server("--models", folder, workers=1) as server:
        networks.write_detector(folder / "b", order=(1, 0, 2))
        until(lambda: server.states() == {"a": "ready", "b": "ready"})
        (folder / "a").rename(tmp_path / "away")
        os.kill(server.engines[0], signal.SIGKILL)
        until(lambda: server.states() == {"a": "failed", "b": "ready"})
        assert refusal(server.detect()) == refusal(server.get("/readyz")) == (503, "not_ready")
        (tmp_path / "away").rename(folder / "a")
        until(lambda: server.get("/readyz").status_code == 200)
        assert labels(server.detect()) == ["red"]


def test_a_worker_with_no_free_descriptor_reconnects_once_it_has_one(detector_cfg):
    with Server(detector_cfg, workers=1) as server:
        worker = worker_of(server)
        limits = worker.rlimit(resource.RLIMIT_NOFILE)
        worker.rlimit(resource.RLIMIT_NOFILE, (3, limits[1]))
        os.kill(server.engines[0], signal.SIGKILL)
        server.wait_for_log("Cannot connect to the engine")
        worker.rlimit(resource.RLIMIT_NOFILE, limits)
        server.wait_for_engine(2)
        assert labels(server.detect()) == ["red"]
        assert worker_of(server) == worker


def test_idle_connections_give_way_before_the_descriptors_run_out(detector_cfg):
    with Server(detector_cfg, workers=1, rigged=True) as server, ExitStack() as stack:
        worker = worker_of(server)
        worker.rlimit(resource.RLIMIT_NOFILE, (120, 120))
        used = stack.enter_context(closing(http.client.HTTPConnection("127.0.0.1", server.port, timeout=60)))
        used.request("POST", "/detect", RED)
        assert used.getresponse().read()
        with server.stalled(executors=1) as (busy,):
            for _ in range(30):
                for _ in range(10):
                    stack.enter_context(socket.create_connection(("127.0.0.1", server.port)))
                assert labels(server.detect()) == ["red"]
            assert worker.num_fds() < 80
            assert used.sock.recv(1) == b""
        assert labels(busy.result()) == ["red"]
        os.kill(server.engines[0], signal.SIGKILL)
        server.wait_for_engine(2)
        assert "Cannot connect" not in server.log


def test_a_background_task_that_fails_is_logged_and_its_worker_restarts(detector_cfg):
    with Server(detector_cfg, workers=1, rigged=True) as server:
        (server.folder / "broken task").touch()
        assert labels(server.detect()) == ["red"]
        server.wait_for_log(r"(?s)the task's cause.*The worker process \d+ ended")
        (server.folder / "broken task").unlink()
        assert labels(server.detect()) == ["red"]


def test_watch_takes_the_files_that_the_toml_names(detector_cfg):
    folder, toml = detector_cfg.parent, detector_cfg.with_name("darkserve.toml")
    with Server(folder, "--watch") as server:
        toml.write_text("weights = 'next/v2.bin'")
        until(lambda: "v2.bin" in (server.models()["colours"]["error"] or ""))
        assert labels(server.detect()) == ["red"]
        (folder / "next").mkdir()
        write_weights(folder / "next/v2.bin", *detector_arrays(order=(1, 0, 2)))
        until(lambda: labels(server.detect()) == ["green"])

        (folder / "german.txt").write_text("rot\ngrün\nblau\n", encoding="utf-8")
        toml.write_text("weights = 'next/v2.bin'\nnames = 'german.txt'\nthreshold = 0.5")
        until(lambda: labels(server.detect()) == ["grün"])
        assert server.models()["colours"]["threshold"] == 0.5
        toml.unlink()
        until(lambda: labels(server.detect()) == ["red"])


def test_watch_unloads_a_model_whose_folder_stays_away(tmp_path):
    folder, named = tmp_path / "models", networks.write_detector(tmp_path / "named").parent
    for name in "a", "b":
        networks.write_detector(folder / name)
    with Server(named, "--models", folder, "--watch", workers=1, rigged=True, env=IMPATIENT) as server:
        one_model = server.metric("memory_bytes", use="weights") / 3
        shutil.rmtree(folder / "a")
        named.rename(tmp_path / "away")
        assert labels(server.detect(model="a")) == labels(server.detect()) == ["red"]
        until(lambda: server.states() == {"named": "failed", "b": "ready"})
        assert refusal(server.detect(model="a")) == (404, "unknown_model")
        assert refusal(server.detect()) == refusal(server.get("/readyz")) == (503, "not_ready")
        until(lambda: server.metric("memory_bytes", use="weights") == one_model)

        networks.write_detector(folder / "a", "other", order=(1, 0, 2))
        (tmp_path / "away").rename(named)
        until(lambda: set(server.states().values()) == {"ready"} and "a" in server.states())
        assert (labels(server.detect(model="a")), labels(server.detect())) == (["green"], ["red"])


@pytest.mark.skipif(not psutil.LINUX, reason="other systems refuse such names")
def test_odd_folder_names_stay_text_everywhere(tmp_path):
    for name in b"caf\xe9", b"cut\xff\x1b[2J\nforged":
        cfg = networks.write_detector(tmp_path / os.fsdecode(name))
    cfg.with_suffix(".weights").write_bytes(bytes(100))
    with Server("--models", tmp_path) as server:
        assert server.states() == {"caf\\xe9": "ready", "cut\\xff\x1b[2J\nforged": "failed"}
        assert server.detect(model="caf\\xe9").json()["model"] == "caf\\xe9"
        assert refusal(server.detect(model="cut\\xff\x1b[2J\nforged")) == (503, "not_ready")
        assert server.post("/v2/repository/index").status_code == 200
        assert server.metric("batch_size_count", model="caf\\xe9") == 1
        assert "\x1b" not in server.log
        assert "\nforged" not in server.log


def test_on_windows_serve_says_what_to_use():
    program = """
import sys, darkserve.cli.serve
del sys.modules["darkserve.cli.serve"]
for name in [name for name in sys.modules if name.startswith("darkserve.serve")]:
    del sys.modules[name]
sys.modules.update(fcntl=None, resource=None)
sys.platform = "win32"
darkserve.cli.main()
"""
    done = subprocess.run(
        [sys.executable, "-c", program, "serve", "--port", "0"], capture_output=True, text=True, cwd=ROOT, timeout=60
    )
    assert (done.returncode, len(done.stderr.splitlines())) == (2, 1)
    assert "WSL2 or Docker" in done.stderr
