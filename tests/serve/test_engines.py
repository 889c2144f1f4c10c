"""Several engines on one device."""

import os
import signal
from types import SimpleNamespace

import pytest

from darkserve.formats.loader import open_runner
from darkserve.serve import sizing
from darkserve.serve.engine import capacity
from darkserve.serve.ipc.messages import EngineStatus, ModelStatus, Unpacker, Version, pack
from darkserve.serve.ipc.state import SharedState
from darkserve.serve.settings import Settings
from darkserve.serve.worker.client import LATE_SECONDS
from darkserve.serve.worker.engines import Engines
from tests.networks import detector_arrays, write_weights
from tests.serve.running import Server, labels, until
from tests.serve.test_faults import last_words
from tests.serve.test_models import WEIGHT_BYTES, WORKSPACE_BYTES, budget_for, version_of, write_models

GB = 10**9


def test_they_share_the_load_take_a_reload_and_serve_while_one_restarts(detector_cfg):
    weights = detector_cfg.with_suffix(".weights")
    slow = {"RIG_SLOW_WARM": "1"}
    with Server(detector_cfg, "--engines", 2, "--watch", workers=1, rigged=True, env=slow, wait=False) as server:
        (server.folder / "warm").touch()
        server.wait_until_ready()
        assert (len(server.engines), server.metric("engines")) == (2, 2)
        assert server.get("/readyz").json()["device"] == "reference"

        write_weights(weights, *detector_arrays(6, (1, 0, 2)))
        server.wait_for_log(f"version {version_of(weights)} is warm", 2)
        with server.stalled(executors=4) as futures:  # each engine runs two batches at a time
            pass
        assert [labels(future.result()) for future in futures] == [["green"]] * 4
        assert server.metric("reloads_total", outcome="taken") == 1

        (server.folder / "warm").unlink()
        os.kill(server.engines[0], signal.SIGKILL)
        until(lambda: server.metric("engines") == 1 and len(server.engines) == 3)
        assert server.get("/readyz").status_code == 200
        assert server.states() == {"colours": "ready"}
        assert [labels(server.detect()) for _ in range(4)] == [["green"]] * 4
        (server.folder / "warm").touch()
        until(lambda: server.metric("engines") == 2)


def test_they_share_the_memory_budget(tmp_path):
    write_models(tmp_path, 2)
    flags = "--models", tmp_path, "--engines", 2, "--gpu-memory"
    with Server(*flags, 2 * budget_for(1), workers=1) as server:
        assert server.metric("memory_bytes", use="weights") == 2 * WEIGHT_BYTES
        assert server.metric("memory_bytes", use="workspace") == 2 * WORKSPACE_BYTES
        assert server.metric("memory_bytes", use="shadow") == 2 * WEIGHT_BYTES
    assert "shared by 2 engines" in last_words(tmp_path / "m0", *flags[2:], budget_for(1), workers=1)


def test_by_default_a_small_network_gets_more_engines_and_one_that_cannot_start_is_done_without(detector_cfg):
    variables = {"RIG_MOST_ENGINES": "3", "RIG_BROKEN_ENGINE": "2"}
    with Server(detector_cfg, "--device", "cuda:0", workers=1, rigged=True, env=variables) as server:
        assert len(server.engines) == 3
        assert "goes on without it" in server.log
        until(lambda: server.metric("engines", device="cuda:0") == 2)
        assert labels(server.detect()) == ["red"]


@pytest.mark.parametrize(
    ("gpu", "seconds", "free", "budget", "engines"),
    [
        (0, 40e-6, 70 * GB, None, 3),
        (0, 300e-6, 70 * GB, None, 1),
        (None, 40e-6, 70 * GB, None, 1),
        (0, 40e-6, 7 * GB, None, 2),
        (0, 40e-6, 3 * GB, None, 1),
        (0, 40e-6, 70 * GB, 2 * budget_for(2), 2),
        (0, 40e-6, 70 * GB, budget_for(1), 1),
    ],
)
def test_an_engine_is_added_only_where_it_helps_and_fits(
    detector_cfg, monkeypatch, gpu, seconds, free, budget, engines
):
    runner = open_runner(detector_cfg, device="reference")
    runner.engine.gpu_index = gpu
    runner.max_batch = 2
    runner.engine.time_batch = lambda size: size * seconds
    monkeypatch.setattr(capacity, "free_gpu_bytes", lambda index: free)
    assert capacity.useful_engines([runner], 3, budget) == engines


@pytest.mark.parametrize(
    ("cores", "ram", "devices", "workers", "engines"),
    [
        (2, 64, 1, 0, 1),
        (4, 64, 1, 1, 1),
        (8, 64, 1, 5, 1),
        (16, 64, 1, 11, 2),
        (16, 6, 1, 11, 1),
        (16, 64, 4, 7, 1),
        (128, 512, 2, 32, 4),
    ],
)
def test_processes_are_sized_from_the_machine(monkeypatch, cores, ram, devices, workers, engines):
    monkeypatch.setattr(sizing, "usable_cores", lambda: cores)
    monkeypatch.setattr(sizing, "usable_memory", lambda: ram * GB)
    monkeypatch.setattr(sizing.sys, "platform", "linux")
    assert sizing.default_workers(devices, None) == workers
    assert sizing.most_engines(devices, workers) == engines


def test_answers_change_version_once_and_come_from_engines_that_have_it():
    engines = Engines(SharedState(Settings.parse({"engines": 3, "workers": 1, "request_memory": "1MB"})), 0)

    def loads(rank, version):
        model = ModelStatus("m", 0, True, "ready", Version(version, "detect", (3, 8, 8), ("a",), "fp32", None))
        client = engines.clients[rank]
        client._unpacker = Unpacker()
        client.data_received(pack(EngineStatus("cpu", True, "m", models=(model,))))
        return engines.find(None)[1].id, engines.choose("m").slot.rank

    assert [loads(rank, "old") for rank in range(3)] == [("old", 0)] * 3
    assert [loads(rank, "new") for rank in (0, 2, 1)] == [("old", 1), ("new", 0), ("new", 0)]


@pytest.mark.parametrize(("worker", "own"), [(0, 0), (1, 1), (2, 0), (3, 1)])
def test_under_load_a_worker_keeps_to_its_own_engine_until_that_is_late(worker, own):
    shared = SharedState(Settings.parse({"engines": 2, "workers": 4, "request_memory": "1MB"}))
    engines = Engines(shared, worker)
    model = ModelStatus("m", 0, True, "ready", Version("1", "detect", (3, 8, 8), ("a",), "fp32", None))
    clock = SimpleNamespace(time=lambda: 0.0)
    for client in engines.clients:
        client._loop = clock
        client._unpacker = Unpacker()
        client.data_received(pack(EngineStatus("cpu", True, "m", models=(model,))))
    assert engines.choose("m").slot.rank == 0

    engines.clients[own].pending = {number: SimpleNamespace(sent=0.0) for number in range(20)}
    assert engines.choose("m").slot.rank == 1 - own
    assert engines.choose("m", under_load=True).slot.rank == own
    clock.time = lambda: 2 * LATE_SECONDS
    assert engines.choose("m", under_load=True).slot.rank == 1 - own
