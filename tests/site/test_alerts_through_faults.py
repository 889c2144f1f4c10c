"""The real server's alerts, while a camera connects again or the coordinator fails. A fault is reported at once."""

import os
import signal
import time
from types import SimpleNamespace

import pytest

from tests.cameras.streams import PART, http_server
from tests.networks import encoded, scene
from tests.serve.running import until
from tests.site.running import Site

EMPTY = encoded(scene({}), "JPEG", quality=95)
RED = encoded(scene({(1, 2): "red"}), "JPEG", quality=95)


@pytest.fixture
def camera():
    """It shows `jpeg` to its newest connection, after `delay` seconds. With no `jpeg` it hangs up."""
    state = SimpleNamespace(jpeg=EMPTY, delay=0, connections=0)

    def reply(request):
        state.connections += 1
        number = state.connections
        time.sleep(state.delay)
        request.wfile.write(b"HTTP/1.0 200 OK\r\nContent-Type: multipart/x-mixed-replace; boundary=frame\r\n\r\n")
        while (jpeg := state.jpeg) and number == state.connections:
            request.wfile.write(PART % {b"length": len(jpeg), b"jpeg": jpeg})
            time.sleep(0.04)

    with http_server(reply) as state.url:
        yield state


@pytest.fixture
def site(tmp_path, detector_cfg, camera):
    gate = {"url": camera.url, "zones": {"all": [[0, 0], [1, 0], [1, 1], [0, 1]]}}
    with Site(tmp_path, {"gate": gate}, detector_cfg, env={"RIG_PATIENCE": "2"}) as site:
        site.wait_until_live("gate")
        yield site
        assert "Traceback" not in site.log


def types(site):
    site.overview()
    return [alert["type"] for alert in site.alerts()]


def interrupt_coordinator(site, number, meanwhile=lambda: None):
    count = site.log.count("Coordinator process")
    os.kill(int(site.wait_for_log(r"Coordinator process (\d+)", count)), number)
    meanwhile()
    site.wait_for_log("Coordinator process", count + 1)


def test_the_next_coordinator_gets_just_the_alerts_that_a_frozen_one_did_not_take(site, camera):
    site.next_event("gate", lambda event: event["time"] > 2)  # or the object would have been there from the start
    interrupt_coordinator(site, signal.SIGSTOP, lambda: setattr(camera, "jpeg", RED))
    assert until(lambda: types(site)) == ["enter"]
    interrupt_coordinator(site, signal.SIGKILL)
    camera.jpeg = EMPTY
    assert until(lambda: types(site)) == ["leave"]


def test_the_next_coordinator_says_when_a_camera_is_back(site, camera):
    camera.jpeg = None
    assert until(lambda: types(site)) == ["camera_down"]
    interrupt_coordinator(site, signal.SIGKILL)
    until(lambda: site.streams()["gate"]["error"])
    time.sleep(1)
    camera.jpeg = EMPTY
    assert until(lambda: types(site)) == ["camera_up"]


def test_a_reconnection_that_waits_for_its_first_frame_gives_no_alert(site, camera):
    camera.delay = 2
    camera.connections += 1
    until(lambda: site.streams()["gate"]["error"])
    site.wait_until_live("gate")
    assert types(site) == []
