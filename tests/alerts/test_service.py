"""The log of alerts, their snapshots, cameras that go down, and the settings."""

import gc
import sys
import threading
from pathlib import Path

import pytest

from darkserve import OptionError
from darkserve.streams.alerts import Alert, AlertService, AlertSettings, snapshots
from darkserve.streams.alerts import service as service_module
from darkserve.streams.alerts.outages import Outages
from tests.alerts.receivers import free_port
from tests.serve.running import until

ALERT = Alert("cross", "gate", 1.5, line="door", direction="in", detection={"label": "person"})


def saved(service, *jpegs, alert=ALERT):
    before = len(service.after())
    for jpeg in jpegs:
        service.publish([alert], jpeg)
    until(lambda: len(service.after()) == before + len(jpegs))
    return service.after()[before:]


def test_the_log_has_the_newest_thousand_and_ids_rise_across_restarts(service):
    service.publish([ALERT] * 1005)
    ids = [alert["id"] for alert in service.after()]
    assert ids == list(range(ids[0], ids[0] + 1000)) and ids[-1] < 2**53
    fields = {"type": "cross", "camera": "gate", "timestamp": 1.5, "line": "door", "direction": "in", "label": "person"}
    assert service.after(ids[-2]) == [{"id": ids[-1], **fields}]
    restarted = AlertService()
    restarted.publish([ALERT])
    assert len(restarted.after(ids[-1])) == 1
    restarted.close()


def test_memory_is_flat_over_100_000_alerts_while_the_receivers_are_down(service):
    service.use(webhook=f"http://127.0.0.1:{free_port()}/", mqtt=f"mqtt://127.0.0.1:{free_port()}")
    blocks = []
    for count in 200, 1000:
        for _ in range(count):
            service.publish([ALERT] * 100)
        gc.collect()
        blocks.append(sys.getallocatedblocks())
    assert blocks[1] - blocks[0] < 2000
    assert [each["waiting"] + each["lost"] for each in service.status()] == [120_000] * 2


def test_snapshots_of_one_moment_are_all_kept_and_stay_in_their_folder(service, tmp_path):
    service.use(snapshots="new/shots")
    alerts = saved(service, b"one", None, b"two", alert=Alert("enter", "../up", 1.5))
    assert [service.snapshot(alert["id"]) for alert in alerts] == [b"one", None, b"two"]
    assert {Path(alerts[k]["snapshot"]) for k in (0, 2)} == set((tmp_path / "new/shots").iterdir())
    assert "snapshot" not in alerts[1]


def test_no_folder_means_no_snapshot(service):
    assert "snapshot" not in saved(service, b"one")[0]


@pytest.mark.parametrize(("limit", "value"), [("MOST_BYTES", 35), ("MOST_FILES", 3)])
def test_the_limit_deletes_only_the_oldest_snapshots(service, tmp_path, monkeypatch, limit, value):
    monkeypatch.setattr(snapshots, limit, value)
    (tmp_path / "holiday_2020-01-01_00-00-00_1.jpg").write_bytes(b"mine")
    for run in b"ab", b"cde":  # the second finds the files of the first
        service.use()
        service.use(snapshots=".")
        saved(service, *[bytes([letter]) * 10 for letter in run])
    assert sorted(path.read_bytes()[:4] for path in tmp_path.iterdir()) == [b"cccc", b"dddd", b"eeee", b"mine"]
    assert service.snapshot(service.after()[0]["id"]) is None


def test_alerts_go_on_when_the_disk_fails(service, tmp_path, caplog):
    service.use(snapshots="shots")
    (tmp_path / "shots").write_text("in the way")
    assert not any("snapshot" in alert for alert in saved(service, b"one", b"two"))
    assert caplog.text.count("alerts go out with no snapshot") == 1
    (tmp_path / "shots").unlink()
    assert "snapshot" in saved(service, b"three")[0]


def test_alerts_go_on_in_order_when_the_disk_hangs(service, monkeypatch, caplog):
    release = threading.Event()
    monkeypatch.setattr(snapshots, "_write_new", lambda *_: release.wait())
    monkeypatch.setattr(service_module, "DISK_SECONDS", 0.05)
    service.use(snapshots="shots")
    service.publish([ALERT], b"one")
    service.publish([Alert("camera_up", "gate", 2)])
    until(lambda: service.publish([]) or service.after())
    assert [alert["type"] for alert in service.after()] == ["cross", "camera_up"]
    assert "too slow for snapshots" in caplog.text
    release.set()


@pytest.mark.parametrize(
    ("seconds", "expected"),
    [
        ("..LLL", []),
        ("LLxxxxLLxxxxL", []),  # quick reconnections
        ("L" + "." * 45 + "L", []),  # its engine restarts
        ("Lxxxxxxxx..xxxxxxxLL", [(6, "camera_down"), (18, "camera_up")]),
        ("." * 62, [(60, "camera_down")]),
        ("xxxxxx  LL", [(5, "camera_down")]),  # removed, and added again
    ],
)
def test_a_camera_is_down_once_and_only_after_a_while(seconds, expected):
    states = {"L": {"gate": (True, None)}, "x": {"gate": (False, "no answer")}, ".": {"gate": (False, None)}, " ": {}}
    outages = Outages()
    alerts = [alert for now, state in enumerate(seconds) for alert in outages.update(states[state], now, now)]
    assert [(alert.timestamp, alert.type) for alert in alerts] == expected


def test_a_password_from_the_environment_may_hold_anything(monkeypatch, tmp_path):
    monkeypatch.setenv("SECRET", "12/a#b@c")
    settings = AlertSettings.from_table({"mqtt": " MQTT://me:${SECRET}@127.0.0.1/home"}, tmp_path)
    assert settings.mqtt == "mqtt://me:12%2Fa%23b%40c@127.0.0.1/home"
    assert "12" not in repr(settings)


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ({"snapshot": "x"}, "^snapshot is not a setting.*Did you mean 'snapshots'"),
        ({"webhook": ["http://127.0.0.1/hunter2"]}, "^webhook must be text"),
        ({"webhook": "127.0.0.1/hunter2"}, "^webhook must start with http"),
        ({"webhook": "http://me:hunter2@127.0.0.1:99999/"}, "^webhook must start with http"),
        ({"webhook": "http://me:12/hunter2@127.0.0.1/"}, "^webhook has an @"),
        ({"mqtt": "http://me:hunter2@127.0.0.1"}, "^mqtt must start with mqtt"),
        ({"mqtt": "mqtt://me:hunter2@127.0.0.1/home/#"}, "^mqtt .* cannot hold"),
        ({"mqtt": "mqtt://me:${NOT_SET_HERE}@127.0.0.1"}, "^mqtt: the environment variable NOT_SET_HERE is not set"),
        ({"snapshots": __file__}, "^snapshots must be a folder"),
        ({"snapshots": "ftp://me:secret@127.0.0.1/gate"}, "^snapshots takes a path on this machine"),
        ({"snapshots": "C:\temp"}, "^snapshots has a control character"),
    ],
)
def test_bad_settings_are_refused_without_their_secrets(table, message, tmp_path):
    with pytest.raises(OptionError, match=message) as refusal:
        AlertSettings.from_table(table, tmp_path)
    assert "hunter2" not in str(refusal.value)
