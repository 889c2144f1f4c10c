"""Cameras over HTTP: MJPEG in its many forms, snapshots, HLS and logins."""

import base64
import hashlib
import itertools
import time
from itertools import islice
from urllib.request import parse_http_list, parse_keqv_list

import numpy as np
import pytest

from darkserve import ImageError
from darkserve.media.video import connection
from tests.cameras.streams import PART, cycle, hls_camera, http_server, mjpeg_camera, send_file
from tests.cli.running import darkserve
from tests.networks import LABELS, encoded, scene

JPEG = encoded(scene(), "JPEG", quality=95)


@pytest.mark.parametrize(
    "camera",
    [
        {},
        {"part": b"\r\n" + PART[:-2]},  # as an ESP32 sends it
        {"part": PART.removeprefix(b"--frame\r\n") + b"--frame\r\n"},  # and as many others do
        {"part": PART.removeprefix(b"--")},
        {"part": PART.replace(b"jpeg\r", b"jpg\r")},
        {"part": b"--frame\n\n%(jpeg)b\n"},
        {"part": b"--frame\r\nContent-Type: image/jpeg\r\n\r\n%(jpeg)b\r\n"},
        {"headers": [("Content-Length", "2147483647")]},
    ],
)
def test_mjpeg(model, camera, caplog):
    with mjpeg_camera(**camera) as url, model.stream(url) as frames:
        assert [frame.detections.labels for frame in islice(frames, 5)] == [["red"]] * 5
    assert not caplog.text


def test_chunked_mjpeg_gives_a_frame_as_soon_as_it_is_whole(model):
    def reply(request):
        part = PART % {b"length": len(JPEG), b"jpeg": JPEG}
        request.wfile.write(b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n")
        for chunk in part[:9], part[9:60], part[60:]:
            request.wfile.write(b"%x\r\n%b\r\n" % (len(chunk), chunk))
        request.rfile.read()  # until the client hangs up

    with http_server(reply) as url, model.stream(url) as frames:
        assert next(frames).time < connection.SILENCE_SECONDS / 2


def test_jpegs_in_a_row_are_a_stream(model):
    def reply(request):
        requests.append(request.path)
        request.wfile.write(b"HTTP/1.0 200 OK\r\n--a line that is no header\r\n\r\n")
        while True:
            request.wfile.write(JPEG)
            time.sleep(0.01)

    requests = []
    with http_server(reply) as url, model.stream(url) as frames:
        assert [frame.detections.labels for frame in islice(frames, 8)] == [["red"]] * 8
    assert len(requests) == 1


@pytest.mark.parametrize("length", [True, False])
def test_one_jpeg_is_polled_at_the_rate(model, caplog, length):
    jpegs = itertools.cycle(encoded(pixels, "JPEG", quality=95) for pixels in cycle(3))
    asked = []

    def reply(request):
        asked.append(time.monotonic())
        request.wfile.write(b"HTTP/1.0 200 OK\r\n\r\n" + next(jpegs)) if not length else send_file(request, next(jpegs))

    with http_server(reply) as url, model.stream(url, fps=20) as frames:
        seen = list(islice(frames, 6))
    assert [frame.detections.labels for frame in seen] == [[LABELS[frame.number % 3]] for frame in seen]
    assert asked[5] - asked[0] > 0.23
    assert not caplog.text


def test_the_first_snapshot_does_not_wait_for_the_second(model):
    with http_server(lambda request: send_file(request, JPEG)) as url, model.stream(url, fps=0.001) as frames:
        assert next(frames).detections.labels == ["red"]


@pytest.mark.parametrize("options", [{}, {"hls_segment_type": "fmp4"}, {"hls_flags": "omit_endlist+single_file"}])
def test_live_hls_runs_at_its_own_pace(model, tmp_path, options):
    with hls_camera(tmp_path, **options) as url, model.stream(url) as frames:
        seen = list(islice(frames, 12))
    assert [frame.detections.labels for frame in seen] == [[LABELS[frame.number % 3]] for frame in seen]
    assert np.diff([frame.time for frame in seen]).min() > 0
    assert seen[-1].timestamp - seen[0].timestamp > 0.15  # a segment's frames were all sent at once


def test_a_playlist_names_no_file(model, tmp_path, clip, impatient):
    playlist = f"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\nfile://{clip()}\n".encode()
    with http_server(lambda request: send_file(request, playlist)) as url, pytest.raises(ImageError):
        next(model.stream(url))


def test_what_is_no_live_stream_is_refused_with_the_cause(detect, clip, tmp_path):
    with (
        http_server(lambda request: send_file(request, clip().read_bytes())) as video,
        http_server(lambda request: send_file(request, b"<html>A camera</html>", "text/html")) as page,
        hls_camera(tmp_path, hls_flags="0") as ended,
    ):
        log = darkserve(*detect, video, page, ended, status=2).stderr
    assert f"{video}: cannot read this stream: this is a file, not a live stream" in log
    assert f"{page}: cannot read this stream: this is a web page" in log
    assert f"{ended}: cannot read this stream: this HLS playlist has ended" in log


def is_logged_in(authorization, algorithm, password):
    if algorithm == "Basic":
        return authorization == "Basic " + base64.b64encode(f"me:{password}".encode()).decode()

    def digest(text):
        return hashlib.new(algorithm.replace("-", ""), text.encode()).hexdigest()

    fields = parse_keqv_list(parse_http_list(authorization.removeprefix("Digest ")))
    return fields.get("response") == digest(f"{digest(f'me:cam:{password}')}:n:{digest('GET:/video.mjpg')}")


@pytest.mark.parametrize("algorithm", ["Basic", "MD5", "SHA-256"])
def test_a_login(model, algorithm):
    def reply(request):
        if is_logged_in(request.headers.get("Authorization", ""), algorithm, password):
            return send_file(request, JPEG)
        challenge = "Basic" if algorithm == "Basic" else f'Digest nonce="n", algorithm={algorithm},'
        request.wfile.write(f'HTTP/1.0 401 No\r\nWWW-Authenticate: {challenge} realm="cam"\r\n\r\n'.encode())

    password = "p\u00e4ss;#@/[ 100%"
    with http_server(reply) as url:
        with model.stream(url.replace("//", f"//me:{password}@"), fps=50) as frames:
            assert [frame.source for frame in islice(frames, 3)] == [url] * 3
        with pytest.raises(ImageError, match="check the user name and the password"):
            next(model.stream(url.replace("//", "//me:wrong@")))


def test_the_login_does_not_follow_a_redirection_to_another_host(model):
    def ask(request):
        logins.append(request.headers.get("Authorization"))
        request.wfile.write(b'HTTP/1.0 401 No\r\nWWW-Authenticate: Digest realm="cam", nonce="n"\r\n\r\n')

    def redirect(request):
        if "Authorization" not in request.headers:
            return ask(request)
        request.wfile.write(
            f"HTTP/1.0 302 Found\r\nLocation: {other.replace('127.0.0.1', 'localhost')}\r\n\r\n".encode()
        )

    logins = []
    with http_server(ask) as other, http_server(redirect) as url, pytest.raises(ImageError, match="401"):
        next(model.stream(url.replace("//", "//me:secret@")))
    assert set(logins) == {None}
