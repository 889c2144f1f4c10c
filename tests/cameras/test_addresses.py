"""What is shown of an address, wherever it is given, and lists of addresses."""

import traceback

import numpy as np
import pytest

import darkserve as library
from darkserve.media.inputs import find_inputs
from darkserve.media.video.addresses import file_stem, is_ambiguous, source_names, standard_url
from darkserve.redaction import redact, redact_address
from tests.cameras.streams import mjpeg_camera, until
from tests.cli.running import darkserve

SECRET = "rtsp://me:hunter22@10.0.0.5/live?psw=hunter23"


@pytest.mark.parametrize(
    ("typed", "opened", "shown", "stem"),
    [
        ("RTSP://cam:554/a/b", "rtsp://cam:554/a/b", "RTSP://cam:554/a/b", "cam-554-a-b"),
        ("rtsp://me:p@s#s/w?@cam/1", "rtsp://me:p%40s%23s%2Fw%3F@cam/1", "rtsp://cam/1", "cam-1"),
        ("rtsp://me:12#34@10.0.0.5", "rtsp://me:12%2334@10.0.0.5", "rtsp://10.0.0.5", "10.0.0.5"),
        ("rtsp://me:%23%@[::1]:554/", "rtsp://me:%23%25@[::1]:554/", "rtsp://[::1]:554/", "1-554"),
        ("rtsp://me:x?pw=y@cam/1", "rtsp://me:x%3Fpw=y@cam/1", "rtsp://cam/1", "cam-1"),
        ("http://cam/v?pwd=p@ss&ch=2", None, "http://cam/v?***&ch=2", "cam-v-ch-2"),
        ("http://cam?pwd=p@ss", None, "http://cam?***", "cam"),
        ("http://me:x@cam/v?psw=a;b/live", None, "http://cam/v?***", "cam-v"),
        ("rtsp://cam/user=me_password=x_channel=1", None, "rtsp://cam/***_channel=1", "cam-_channel-1"),
        ("rtsps://cam:7441/aBcD3fGh?enableSrtp", None, "rtsps://cam:7441/***?***", "cam-7441"),
        ("rtmp://cam/live/opensesame", None, "rtmp://cam/live/***", "cam-live"),
        ("rtsp://cam/4711/main", None, "rtsp://cam/***/main", "cam-main"),
        ("rtsp://me:12/34@cam/../1", None, "rtsp://***", "stream"),
        ("rtsp://me:secret/live", None, "rtsp://***", "stream"),
    ],
)
def test_an_address_is_opened_with_its_secrets_and_shown_without(typed, opened, shown, stem):
    assert standard_url(typed) == (opened or typed)
    assert redact_address(typed) == shown
    assert redact(f"Not {typed!r}: no. Nor {shown}, no") == f"Not {shown!r}: no. Nor {shown}, no"
    assert file_stem(shown) == stem
    assert is_ambiguous(typed) == ("12/34" in typed)


@pytest.mark.parametrize(
    "path",
    [
        "Streaming/Channels/1601",
        "cam/realmonitor?channel=1&subtype=0",
        "h264Preview_01_main",
        "axis-media/media.amp?videocodec=h264&resolution=640x480",
        "?action=stream",
        "front_door/index.m3u8",
    ],
)
def test_the_usual_paths_of_cameras_are_shown(path):
    assert redact_address(f"rtsp://me:secret@cam/{path}") == f"rtsp://cam/{path}"


@pytest.mark.parametrize(
    "form", ["rtsp://me:{}@cam/1", "http://cam/v?anyName={}&ch=1", "rtsp://cam/user=me_password={}_channel=1"]
)
def test_no_part_of_any_password_is_shown(form):
    rng = np.random.default_rng(0)
    pieces = [*"#@/?:%&=_;. ", "12", "XX", "XX", "pw="]
    for _ in range(2000):
        address = form.format("".join(rng.choice(pieces, rng.integers(1, 8))) + "XX")
        assert "XX" not in redact_address(address), address
        if " " not in address or ("me:" in address and not is_ambiguous(address)):  # in a text, a space may end it
            assert "XX" not in redact(f"{address}: not found"), address


def test_cameras_that_would_look_alike_are_numbered(model):
    assert source_names(["0", "rtsp://a:b@cam", "rtsp://c:d@cam", "0"]) == [
        "0",
        "rtsp://cam",
        "rtsp://cam (2)",
        "0 (2)",
    ]
    sources = set()
    with mjpeg_camera() as url, model.stream(f"{url}?token=a", f"{url}?token=b") as frames:
        until(frames, lambda frame: sources.add(frame.source) or len(sources) == 2)
    assert sources == {f"{url}?***", f"{url}?*** (2)"}


@pytest.mark.parametrize(
    "arguments",
    [
        [SECRET],
        ["serve", SECRET],
        ["inspect", "codes", SECRET],
        ["detect", "-m", SECRET, __file__],
        ["detect", "--decode", SECRET],
        ["detect", "--weights", SECRET, __file__],
        ["detect", SECRET.replace("//", "/"), SECRET.replace("rtsp", "srt"), SECRET.removeprefix("rtsp://")],
        ["detect", SECRET.partition("@")[2]],
        ["eval", "codes", SECRET],
        ["serve", SECRET.removeprefix("rtsp://")],
        [SECRET.removeprefix("rtsp://")],
        ["detect", SECRET.removeprefix("rtsp:"), "gate.local:554/hunter22"],
        ["detect", "10.0.0.5/hunter22/live", "gate.local/hunter22", "//cams.example.com/live/hunter22"],
    ],
    ids=lambda arguments: " ".join(arguments)[:16],
)
def test_an_address_in_the_wrong_place_is_refused_without_its_secrets(arguments):
    refusal = darkserve(*arguments, status=2).stderr
    assert "***" in refusal
    assert "hunter" not in refusal


@pytest.mark.parametrize(
    "text", ["mAP@0.5: 3", "shots/12:30@2x.png: it is empty", "me@example.org: a@b", "C:\\a@b.jpg"]
)
def test_text_that_holds_no_login_is_left_alone(text):
    assert str(library.ImageError(text)) == text


def test_a_missing_file_is_named_if_its_folder_is_named_after_a_camera(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "10.0.0.5").mkdir()
    names = ["10.0.0.5/absent.jpg", "my.photos/absent.jpg"]
    assert find_inputs(names).problems == [f"{name}: no such file or folder" for name in names]


def test_no_traceback_shows_a_secret(model):
    for call in model.detect, library.load, lambda address: model.detect_batch([address]):
        with pytest.raises(library.DarkserveError, match="5/live") as error:
            call(SECRET)
        assert "hunter" not in "".join(traceback.format_exception(error.value))


@pytest.mark.parametrize("scheme", ["rtsps", "https"])
def test_a_password_with_no_host_after_it_is_not_shown(model, scheme):
    with pytest.raises(library.ImageError, match="no valid host and port") as error:
        next(model.stream(f"{scheme}://me:hunter22/live"))
    assert "hunter" not in str(error.value)


def test_no_librarys_log_shows_a_secret(model, caplog):
    caplog.set_level("DEBUG")
    with mjpeg_camera() as url, model.stream(f"{url}?psw=hunter22") as frames:
        next(frames)
    assert "hunter" not in caplog.text


def test_a_list_holds_addresses_with_variables(tmp_path, monkeypatch):
    monkeypatch.setenv("WORD", "12/3#4&@")
    monkeypatch.setenv("GATE", "rtsp://me:secret@gate/main")
    monkeypatch.delenv("ABSENT", raising=False)
    (tmp_path / "${WORD}.jpg").touch()
    (path := tmp_path / "cameras.txt").write_text(
        "\ufeffrtsp://me:${WORD}@cam/1\r\n"
        "  'http://cam/v?pwd=${WORD}&ch=2'  # the yard\r\n"
        "\r\n"
        "# rtsp://me:secret@old/1\r\n"
        "${GATE}\r\n"
        "rtsp://me:${ABSENT}@cam/2\r\n"
        "gate: rtsp://me:secret@cam/3\r\n"
        "me:secret@cam/4\r\n"
        "${WORD}.jpg\r\n",
        "utf-8",
    )
    inputs = find_inputs([str(path)])
    assert inputs.streams == [
        "rtsp://me:12%2F3%234&%40@cam/1",
        "http://cam/v?pwd=12/3%234%26@&ch=2",
        "rtsp://me:secret@gate/main",
    ]
    assert inputs.files == [str(tmp_path / "${WORD}.jpg")]
    unset, *faulty = inputs.problems
    assert unset == f"{path}, line 6: the environment variable ABSENT is not set"
    assert [problem.partition(" one of")[0] for problem in faulty] == [
        f"{path}, line {number}: an address must start with" for number in (7, 8)
    ]
