"""From a camera's pixels to the receivers, through a real server."""

import os
import signal
from pathlib import Path

import pytest

from darkserve.streams.layout_drawing import LINE_COLOUR
from tests.alerts.gate import GateSite
from tests.serve.running import until
from tests.view.rig import opened


def kinds(alerts):
    return [alert.get("direction", alert["type"]) for alert in alerts]


def test_a_day_at_the_gate(tmp_path, hook, broker):
    alerts = f"webhook = '{hook.url}'\nmqtt = '{broker.url}'\nsnapshots = 'shots'\n"
    with GateSite(tmp_path, alerts) as site:
        # The receivers are down while it walks in.
        hook.stop()
        broker.stop()
        site.walk(*range(5, 13))
        until(lambda: len(site.alerts()) == 2)
        cross, enter = site.alerts()
        assert (cross["line"], cross["direction"], enter["zone"], enter["label"]) == ("door", "in", "yard", "red")
        assert enter["children"][0]["label"] == "red"
        assert site.alerts(after=cross["id"]) == [enter]
        assert [each["waiting"] for each in site.get("/streams").json()["receivers"]] == [2, 2]
        jpeg = site.get(f"/alerts/{enter['id']}.jpg").content
        assert Path(enter["snapshot"]).parent == tmp_path / "shots" and Path(enter["snapshot"]).read_bytes() == jpeg
        assert opened(jpeg).getpixel((255, 60))[:2] == pytest.approx(LINE_COLOUR[:2], abs=50)  # JPEG blurs the blue
        hook.start()
        broker.start()

        # It stays in the yard through a restart of its engine, and an outage of its camera.
        counts = until(lambda: site.gate()["counts"]["zones"]["yard"]["inside"] and site.gate()["counts"])
        os.kill(site.engines[-1], signal.SIGKILL)
        until(lambda: site.gate()["state"] != "live")
        site.wait_frames(30)
        site.stage.is_on = False
        until(lambda: len(site.alerts()) > 2)
        site.stage.is_on = True
        site.wait_frames(30)
        assert site.gate()["counts"] == counts

        site.walk(*range(12, 4, -1))
        until(lambda: len(hook.alerts) >= 6 and len(broker.alerts) >= 6)
        assert kinds(site.alerts()) == ["in", "enter", "camera_down", "camera_up", "leave", "out"]
        assert hook.alerts == broker.alerts == site.alerts()
        assert "404" in hook.alerts[2]["error"]
        shown = site.log + "".join(site.get(path).text for path in ("/streams", "/alerts", "/metrics"))
        assert "k3Jd92xQ" not in shown and "s3cr" not in shown
