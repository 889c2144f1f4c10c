"""`darkserve detect --track --view` on cameras, as a user runs it."""

import json
import signal
import sys

import httpx
import pytest

from tests.serve.running import until
from tests.view.rig import boxed_column, next_jpeg, open_stream, opened, watching


@pytest.mark.parametrize("processes", ["1", "2"])
def test_ids_pictures_and_states_of_two_cameras(detector_cfg, processes):
    with watching(detector_cfg, "--processes", processes, cameras=2) as (url, process, printed):
        with open_stream(url, "/streams/1.mjpg?width=320") as reply:
            for column in 0, 1, 2, 3:
                until(lambda: boxed_column(next_jpeg(reply)) == column)  # noqa: B023
        with open_stream(url, "/events") as reply:
            events = [reply.readline().decode() for _ in range(20)]
            until(lambda: httpx.get(f"{url}/streams/0.jpg", trust_env=False).is_success)
            assert opened(httpx.get(f"{url}/streams/0.jpg", trust_env=False).content).size == (640, 360)
            streams = httpx.get(f"{url}/streams", trust_env=False)
            process.send_signal(signal.SIGTERM)
            events += reply.read().decode().splitlines(keepends=True)
        assert "Traceback" not in process.communicate()[1]
        printed.seek(0)
        lines = printed.readlines()
    assert [(row["id"], row["state"]) for row in streams.json()["streams"]] == [(0, "live"), (1, "live")]
    assert "secret" not in streams.text + "".join(events)
    assert set(events[:20]) <= set(lines)
    # The blue cell stands still and scores best, so it is each camera's first track from start to end.
    rows = [row for line in lines for row in json.loads(line)["detections"]]
    assert {(row["label"] == "blue", row["track_id"] == 1) for row in rows} == {(True, True), (False, False)}


# Libraries load first, as they are on this system. darkserve then finds none of what Windows lacks.
AS_ON_WINDOWS = """
import ctypes, os, signal, sys
import asyncio, multiprocessing.connection
import av, fastapi, onnx, onnxruntime, prometheus_client, rich.progress, typer, uvicorn
asyncio.new_event_loop().close()  # which chooses the kind of loop
for module in "fcntl", "pwd", "resource", "termios", "uvloop":
    sys.modules[module] = None
missing = {os: "fork register_at_fork sched_getaffinity sysconf", signal: "SIGHUP SIGKILL"}
for module, names in missing.items():
    for name in names.split():
        delattr(module, name)
class NamedLibrary(ctypes.CDLL):
    def __init__(self, name):
        super().__init__(os.fspath(name))
ctypes.CDLL = NamedLibrary
sys.platform = "win32"
from darkserve.cli import main
main()
"""


def test_the_view_needs_nothing_that_windows_lacks(detector_cfg, monkeypatch):
    monkeypatch.setattr("tests.view.rig.COMMAND", [sys.executable, "-c", AS_ON_WINDOWS])
    with watching(detector_cfg) as (url, _, _):
        until(lambda: httpx.get(f"{url}/streams/0.jpg", trust_env=False).is_success)
        assert httpx.get(f"{url}/streams", trust_env=False).json()["streams"][0]["state"] == "live"
