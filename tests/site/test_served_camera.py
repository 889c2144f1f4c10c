"""One of the server's cameras, in this process, with a model that is late or fails."""

import itertools
import time
from concurrent.futures import Future
from contextlib import contextmanager
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from darkserve.formats.loader import open_runner
from darkserve.runtime.local import LocalModel
from darkserve.runtime.result_builder import ResultBuilder
from darkserve.serve.engine.served_camera import CameraContext, ServedCamera
from darkserve.streams import turns
from darkserve.streams.cameras_file import CamerasFile
from darkserve.streams.zones import ZoneMonitor
from tests.cameras.streams import PART, http_server, mjpeg_camera, wait_for
from tests.networks import encoded, scene
from tests.serve.running import until


@pytest.fixture
def model(detector_cfg):
    runner = open_runner(detector_cfg, device="reference")
    local = LocalModel(runner)
    local._executor.start()  # as an engine does
    yield SimpleNamespace(runner=runner, local=local, turn=turns.FairSemaphore(1))
    local._executor.stop(10)


@pytest.fixture
def served(model, tmp_path):
    @contextmanager
    def serve(url):
        (file := tmp_path / "site.toml").write_text(f"[cameras.c]\nurl = '{url}'\nlines.door = [[0.5, 0], [0.5, 1]]\n")
        models = Mock(runner=lambda name: model.runner, turn=lambda runner: model.turn)
        models.begin = lambda name, request, interval: model.local.begin(request, interval)
        camera = ServedCamera(CamerasFile(file).cameras["c"], CameraContext(models, Mock(), Mock()), None)
        try:
            yield camera
        finally:
            camera.stop()
            camera.join(10)

    return serve


def test_a_frame_that_runs_after_a_reconnection_keeps_its_own_connection(model, served, monkeypatch):
    monkeypatch.setattr(turns, "QUICK_FRAME_SECONDS", 1000)
    seen, connections, arriving, leases = [], itertools.count(), Future(), model.local._models
    lease = leases.lease("")

    def update(zones, found, seconds, timestamp, connection):
        seen.append((*found.labels, connection))
        return []

    def reply(request):
        is_first = next(connections) == 0
        jpeg = encoded(scene({(1, 2): "red" if is_first else "blue"}), "JPEG", quality=95)
        request.wfile.write(b"HTTP/1.0 200 OK\r\nContent-Type: multipart/x-mixed-replace; boundary=frame\r\n\r\n")
        while not (is_first and seen):
            request.wfile.write(PART % {b"length": len(jpeg), b"jpeg": jpeg})
            time.sleep(0.05)
        time.sleep(0.3)  # until all that it has sent has run
        leases.lease = lambda name: lease if arriving.done() else arriving  # as for an evicted model
        request.wfile.write(PART % {b"length": len(jpeg), b"jpeg": jpeg})

    monkeypatch.setattr(ZoneMonitor, "update", update)
    with http_server(reply) as url, served(url) as camera:
        wait_for(lambda: "lease" in vars(leases))
        give_up = time.monotonic() + 3  # on a slow machine a second frame may wait too, and none is decoded ahead
        wait_for(lambda: camera._status.connections == 2 or time.monotonic() > give_up)
        arriving.set_result(lease)
        wait_for(lambda: ("blue", 2) in seen)
    assert set(seen) == {("red", 1), ("blue", 2)}


def test_the_next_frame_is_decoded_while_one_waits_for_the_model(model, served, monkeypatch):
    monkeypatch.setattr(turns, "QUICK_FRAME_SECONDS", 1000)
    decoded, asked, arriving, leases = [], [], Future(), model.local._models
    lease, next_frame = leases.lease(""), turns.DecodingTurns.next_frame

    def noted(*arguments):
        decoded.append(next_frame(*arguments))
        return decoded[-1]

    monkeypatch.setattr(turns.DecodingTurns, "next_frame", noted)
    with mjpeg_camera() as url, served(url) as camera:
        wait_for(lambda: camera.state().frames)
        leases.lease = lambda name: lease if arriving.done() else asked.append(name) or arriving
        try:
            assert until(lambda: asked and len(decoded) == camera.state().frames + 2)
        finally:
            arriving.set_result(lease)


@pytest.mark.parametrize("step", ["lease", "build"])
def test_a_fault_outside_the_network_costs_one_frame(model, served, monkeypatch, caplog, step):
    owner = model.local._models if step == "lease" else ResultBuilder
    works, calls = getattr(owner, step), itertools.count()

    def fail_once(*arguments):
        if next(calls) == 0:
            raise MemoryError(step)
        return works(*arguments)

    monkeypatch.setattr(owner, step, fail_once)
    with mjpeg_camera(rate=50) as url, served(url) as camera:
        wait_for(lambda: camera.state().frames >= 3)
        assert not camera.has_stopped
    assert caplog.text.count(f"its frames are dropped: MemoryError('{step}')") == 1
