"""RTSP cameras with the quirks of real ones, which no well-made server has."""

import base64
import http.client
import itertools
import re
import select
import socket
import socketserver
import struct
import threading
from contextlib import contextmanager, suppress
from fractions import Fraction
from functools import cache
from itertools import islice

import av
import pytest

from darkserve import ImageError
from darkserve.media.video import connection, receiver, rtsp
from tests.cameras.streams import until, wait_for
from tests.networks import scene

GOP = 10
SENDER_REPORT = struct.pack(">BBHI20x", 128, 200, 6, 1)


@cache
def encoded_frames(codec):
    """Each as its NAL units, which are small enough for one packet each."""
    encoder = av.CodecContext.create(codec, "w")
    encoder.width, encoder.height, encoder.pix_fmt, encoder.time_base = 64, 64, "yuv420p", Fraction(1, 100)
    settings = f"keyint={GOP}:bframes=0:repeat-headers=1:qp=5"
    more = ":open-gop=0:info=0:log-level=none" if codec == "libx265" else ""
    encoder.options = {f"{codec.removeprefix('lib')}-params": settings + more}
    frames = [av.VideoFrame.from_ndarray(scene(), format="rgb24") for _ in range(GOP)]
    packets = [packet for frame in [*frames, None] for packet in encoder.encode(frame)]
    return [[unit.rstrip(b"\0") for unit in bytes(packet).split(b"\0\0\1")[1:]] for packet in packets]


class Camera(socketserver.StreamRequestHandler):
    codec = "libx264"
    parameters = "packetization-mode=1"
    tcp_refusal = None  # the status and the headers of its answer
    challenges = ()

    def frames(self):
        """None sends a report and no video."""
        return itertools.cycle(encoded_frames(self.codec))

    def handle(self):
        with suppress(OSError, ValueError), socket.socket(type=socket.SOCK_DGRAM) as self.udp:
            self.udp.bind(("127.0.0.1", 0))
            while self.answer() != "PLAY":
                pass
            with suppress(OSError):
                self.play()
            self.server.hang_ups += 1

    def answer(self):
        method, _, _ = self.rfile.readline().decode().split()
        headers = http.client.parse_headers(self.rfile)
        status, fields, body = "200 OK", [], ""
        if method == "DESCRIBE" and self.challenges:
            status = "401 Unauthorized"
            fields = [f'WWW-Authenticate: Digest realm="a", nonce="b", algorithm={name}' for name in self.challenges]
        elif method == "DESCRIBE":
            body = f"v=0\nm=video 0 RTP/AVP 96\na=rtpmap:96 H{self.codec[-3:]}/90000\na=fmtp:96 {self.parameters}\n"
        elif method == "SETUP":
            self.port = int(found[1]) if (found := re.search(r"client_port=(\d+)", headers["Transport"])) else None
            self.server.transports.append("udp" if self.port else "tcp")
            fields = [f"Transport: {headers['Transport']};server_port={self.udp.getsockname()[1]}"]
            if self.tcp_refusal and not self.port:
                status, *fields = self.tcp_refusal
        head = [f"RTSP/1.0 {status}", f"CSeq: {headers['CSeq']}", "Session: 1", f"Content-Length: {len(body)}", *fields]
        self.wfile.write("\r\n".join([*head, "", body]).encode())
        return method

    def play(self):
        serials = itertools.count()
        for number, units in enumerate(self.frames()):
            if units is None:
                self.send(SENDER_REPORT, channel=1)
            for unit in units or ():
                marker = 128 * (unit is units[-1])
                self.send(struct.pack(">BBHII", 128, 96 + marker, next(serials), 900 * number, 1) + unit)
            if select.select([self.connection], [], [], 0.01)[0] and not self.connection.recv(4096):
                return

    def send(self, packet, channel=0):
        if self.port:
            self.udp.sendto(packet, ("127.0.0.1", self.port + channel))
        else:
            self.wfile.write(struct.pack(">cBH", b"$", channel, len(packet)) + packet)


@contextmanager
def camera(**quirks):
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), type("Odd", (Camera,), quirks)) as server:
        server.daemon_threads, server.hang_ups, server.transports = True, 0, []
        server.url = f"rtsp://me:secret@127.0.0.1:{server.server_address[1]}/live"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def is_red(frames):
    return [frame.detections.labels for frame in islice(frames, 3)] == [["red"]] * 3


@pytest.mark.parametrize(
    "refusal",
    [["461 Unsupported Transport"], ["406 Not Acceptable"], ["500 Error"], ["200 OK", "Transport: RTP/AVP;unicast"]],
    ids=str,
)
def test_udp_is_tried_however_tcp_is_refused(model, caplog, refusal):
    with camera(tcp_refusal=refusal) as server, model.stream(server.url) as frames:
        assert is_red(frames)
    assert server.transports == ["tcp", "udp"]
    assert not caplog.text


def test_a_chosen_transport_is_the_only_one(model, impatient):
    with camera() as server, model.stream(server.url, rtsp_transport="udp") as frames:
        assert is_red(frames)
    assert server.transports == ["udp"]
    with camera(tcp_refusal=["461 No"]) as server, pytest.raises(ImageError, match="use --rtsp-transport auto"):
        next(model.stream(server.url, rtsp_transport="tcp"))
    assert set(server.transports) == {"tcp"}


def test_h265_whose_description_lacks_the_vps(model):
    _, sps, pps, *_ = (base64.b64encode(unit).decode() for unit in encoded_frames("libx265")[0])
    sets = f"sprop-sps={sps};sprop-pps={pps}"
    with camera(codec="libx265", parameters=sets) as server, model.stream(server.url) as frames:
        assert is_red(frames)


@pytest.fixture
def hasty(monkeypatch):
    monkeypatch.setattr(connection, "SILENCE_SECONDS", 0.5)
    monkeypatch.setattr(receiver, "_FIRST_PACKET_SECONDS", 0.3)
    monkeypatch.setitem(connection._OPTIONS, "analyzeduration", "50000")


def test_udp_is_tried_where_tcp_is_agreed_to_and_stays_silent(model, hasty):
    def frames(self):
        return Camera.frames(self) if self.port else itertools.repeat([])

    with camera(frames=frames) as server, model.stream(server.url) as stream:
        assert is_red(stream)
    assert server.transports == ["tcp", "udp"]


@pytest.mark.parametrize("codec", ["libx264", "libx265"])
def test_a_late_key_frame_is_waited_for(model, hasty, impatient, caplog, codec):
    def frames(self):
        return itertools.chain(encoded_frames(codec)[1:] * 15, Camera.frames(self))

    with camera(codec=codec, frames=frames) as server, model.stream(server.url) as stream:
        assert is_red(stream)
    assert server.transports == ["tcp"]
    assert "no key frame yet" in caplog.text


def test_a_key_frame_that_never_comes_is_named(model, hasty, impatient, monkeypatch):
    monkeypatch.setattr(receiver, "KEY_FRAME_SECONDS", 0.2)
    no_key = encoded_frames("libx264")[1:]
    with camera(frames=lambda _: itertools.cycle(no_key)) as server, pytest.raises(ImageError, match="no key frame"):
        next(model.stream(server.url))


@pytest.mark.parametrize("then", [None, [b"\x41" + b"\0\x80" * 20]], ids=["reports", "garbage"])
@pytest.mark.parametrize("transport", ["tcp", "udp"])
def test_a_connection_that_stays_open_with_no_frames_is_ended(model, hasty, caplog, then, transport):
    def frames(_):
        return itertools.chain(encoded_frames("libx264") * 2, itertools.repeat(then))

    with camera(frames=frames) as server, model.stream(server.url, rtsp_transport=transport) as stream:
        until(stream, lambda _: len(server.transports) > 1 and caplog.text)
        wait_for(lambda: server.hang_ups)
    assert re.search("(no frames|cannot be decoded).*; connecting again", caplog.text)


@pytest.mark.parametrize("challenges", [["MD5"], ["SHA-256", "MD5"], ["MD5", "SHA-256"], ["SHA-256"]], ids=str)
def test_a_refused_login_is_blamed_on_its_cause(model, challenges):
    cannot_try = challenges[-1] == "SHA-256" and not rtsp._KNOWS_SHA_DIGESTS
    cause = "asks for a SHA-256 login" if cannot_try else "check the user name and the password"
    with camera(challenges=challenges) as server, pytest.raises(ImageError, match=cause):
        next(model.stream(server.url))
