"""Reading the cameras file, and dealing its cameras to engines."""

from collections import Counter

import pytest

from darkserve.errors import OptionError
from darkserve.serve.cameras.file_watch import FileWatch
from darkserve.serve.cameras.plan import Plan
from darkserve.serve.ipc.memory import SharedRecord
from darkserve.streams.cameras_file import CamerasFile
from tests.site.running import toml_of

SAMPLE = """\
[cameras.gate]  # its name
url = "rtsp://me:${GATE_PASSWORD}@192.0.2.5/main"
model = "people"
fps = 5
classes = ["person"]
max-detections = 7
record = "recordings/"
zones = {drive = [[0.1, 0.5], [0.9, 0.5], [0.9, 1], [0.1, 1]]}

[cameras."Front door"]
url = 'http://192.0.2.6/video.mjpg'
lines.door = [
    [0.5, 0],
    [0.5, 1],
]
rtsp_transport = "udp"

[alerts]
webhook = "http://127.0.0.1:8123/api/webhook/door"
snapshots = "snapshots/"
"""


@pytest.fixture
def read(tmp_path, monkeypatch):
    monkeypatch.setenv("GATE_PASSWORD", "se/cret")

    def read(text):
        (tmp_path / "site.toml").write_bytes(text if isinstance(text, bytes) else text.encode())
        return CamerasFile(tmp_path / "site.toml")

    return read


def test_a_file_gives_its_cameras_and_paths_start_at_its_folder(read, tmp_path):
    file = read(SAMPLE)
    gate, door = file.cameras.values()
    assert (gate.url, gate.source) == ("rtsp://me:se%2Fcret@192.0.2.5/main", "rtsp://192.0.2.5/main")
    assert (gate.model, gate.fps, gate.options) == ("people", 5, {"classes": ["person"], "max_detections": 7})
    assert (gate.record, file.alerts.snapshots) == (tmp_path / "recordings", tmp_path / "snapshots")
    assert (door.name, door.model, door.connection.rtsp_transport) == ("Front door", None, "udp")
    assert door.layout.lines == {"door": ((0.5, 0), (0.5, 1))}
    assert "cret" not in repr(gate)


def test_each_folder_may_come_from_the_environment(read, tmp_path, monkeypatch):
    monkeypatch.setenv("DATA", str(tmp_path / "data"))
    file = read(SAMPLE.replace("recordings/", "${DATA}/a").replace("snapshots/", "${DATA}/b"))
    assert (file.cameras["gate"].record, file.alerts.snapshots) == (tmp_path / "data/a", tmp_path / "data/b")


@pytest.mark.parametrize("saved", ["\ufeff" + SAMPLE, SAMPLE.replace("\n", "\r\n"), SAMPLE.replace("\n", " \n\t")])
def test_a_file_as_editors_save_it_restarts_no_camera(read, saved):
    assert read(saved).cameras == read(SAMPLE).cameras


@pytest.mark.parametrize(
    ("old", "new", "line", "message"),
    [
        ("fps = 5", "fps = 5,", 4, "not valid TOML"),
        ("fps = 5", "fsp = 5", 4, "Did you mean 'fps'"),
        ("fps = 5", "fps = -1", 4, "above 0"),
        ("fps = 5", "track = false", 4, "always tracked"),
        ("fps = 5", "threshold = 50", 4, "from 0 to 1"),
        ("fps = 5", "max_detections = 5", 6, "given twice"),
        ("fps = 5", "tls_ca = 'absent.pem'", 4, "No such file"),
        ("GATE_PASSWORD", "UNSET_PASSWORD", 2, "UNSET_PASSWORD is not set"),
        ("rtsp://me:${GATE_PASSWORD}", "me:secret", 2, "url must be"),
        ("rtsp://me:${GATE_PASSWORD}@192.0.2.5/main", "film.mp4", 2, "url must be"),
        ("url = 'http://192.0.2.6/video.mjpg'", "", 10, "has no url"),
        ('"recordings/"', '"D:\\recordings"', 7, "single quotes"),
        ("[0.5, 1],", "[0.5, 720],", 12, "door"),
        ('rtsp_transport = "udp"', "lines.step = [[0, 0], [9, 9]]", 16, "lines.step"),
        ("recordings/", "${UNSET_FOLDER}/a", 7, "UNSET_FOLDER is not set"),
        ('"udp"', '"http"', 16, "auto, tcp or udp"),
        ('"Front door"', "7", 10, "not digits alone"),
        ('"Front door"', '"../up"', 10, "cannot be a camera's name"),
        ('"Front door"', "gate", 10, "twice"),
        ("[cameras.gate]", "[camera.gate]", 1, "[cameras.NAME]"),
        ("[cameras.gate]", "[cameras]", 2, "a table of its own"),
        ('snapshots = "snapshots/"', "snapshot = 'a'", 20, "Did you mean 'snapshots'"),
    ],
)
def test_a_slip_is_named_with_its_line(read, old, new, line, message):
    with pytest.raises(OptionError) as refusal:
        read(SAMPLE.replace(old, new))
    text = str(refusal.value)
    assert f"line {line}:" in text or f"line {line}," in text
    assert message in text
    assert "cret" not in text


def test_a_file_that_is_missing_not_utf8_or_too_long_is_refused(read, tmp_path):
    with pytest.raises(OptionError, match="does not exist"):
        CamerasFile(tmp_path / "absent.toml")
    with pytest.raises(OptionError, match="UTF-16"):
        read(SAMPLE.encode("utf-16"))
    with pytest.raises(OptionError, match="at most 1000 cameras"):
        read(toml_of({f"c{k}": "rtsp://cam/" for k in range(1001)}))


def test_a_changed_file_is_read_once_it_is_at_rest(tmp_path):
    path = tmp_path / "site.toml"
    path.write_text("")
    watch = FileWatch(path)
    assert [watch.is_due(), watch.is_due()] == [True, False]
    for text in "[cam", "[cameras]":
        path.write_text(text)
        assert not watch.is_due()
    assert [watch.is_due(), watch.is_due()] == [True, False]
    watch.read_now()
    assert [watch.is_due(), watch.is_due()] == [True, False]


def planned(read, plan, names, dedicated=range(1, 9)):
    file = read(toml_of({f"c{k}": "rtsp://cam/" for k in names}))
    return plan.updated(list(file.cameras.values()), file.alerts, [0], dedicated)


@pytest.mark.parametrize(
    ("count", "dedicated", "loads"),
    [
        (8, range(1, 9), {0: 8}),
        (9, range(1, 9), {1: 9}),
        (48, range(1, 9), {1: 12, 2: 12, 3: 12, 4: 12}),
        (128, range(1, 9), dict.fromkeys(range(1, 9), 16)),
        (60, [1, 2], {1: 30, 2: 30}),
        (60, [], {0: 60}),
    ],
)
def test_a_few_cameras_share_the_requests_engine_and_more_get_their_own(read, count, dedicated, loads):
    plan = planned(read, Plan({}), range(count), dedicated)
    assert Counter(camera.engine for camera in plan.cameras.values()) == loads


def test_a_camera_keeps_its_engine_and_an_id_is_never_used_again(read):
    before = planned(read, Plan({}), range(8))
    after = planned(read, before, range(1, 32))
    assert all(after.cameras[f"c{k}"] == before.cameras[f"c{k}"] for k in range(1, 8))
    assert Counter(camera.engine for camera in after.cameras.values()) == {0: 7, 1: 12, 2: 12}
    assert planned(read, after, range(32)).cameras["c0"].id == 32


def test_a_record_keeps_its_value_through_a_write_that_fails():
    record = SharedRecord(100)
    assert record.read() is None
    record.write("a long first value")
    record.write("short")
    with pytest.raises(IndexError):
        record.write("x" * 100)
    assert record.read() == "short"
