"""Many RTSP cameras on loopback, from one clip and with no other program: H.264 over TCP, without a login."""

import base64
import http.client
import itertools
import math
import multiprocessing
import re
import socketserver
import struct
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import av

RATE = 30
PHASES = 16  # so that the cameras' frames and key frames do not all come at once
_PAYLOAD_BYTES = 1400
_FRAGMENT = 28  # RFC 6184's FU-A
_PARAMETER_SETS = (7, 8)


def _payloads(unit: bytes) -> list[bytes]:
    """Of the RTP packets for one NAL unit."""
    if len(unit) <= _PAYLOAD_BYTES + 1:  # a fragmented unit loses its first byte, and must have two pieces
        return [unit]
    pieces = [unit[start : start + _PAYLOAD_BYTES] for start in range(1, len(unit), _PAYLOAD_BYTES)]
    marks = [0x80, *[0] * (len(pieces) - 2), 0x40]
    indicator = unit[0] & 0xE0 | _FRAGMENT
    return [bytes([indicator, unit[0] & 0x1F | mark]) + piece for mark, piece in zip(marks, pieces, strict=True)]


class _Server(socketserver.ThreadingTCPServer):
    daemon_threads = True
    request_queue_size = 1024

    def __init__(self, clip: Path) -> None:
        super().__init__(("127.0.0.1", 0), _Camera)
        with av.open(clip) as source:
            packets = [bytes(packet) for packet in source.demux(video=0) if packet.size]
        units = [re.split(b"\0?\0\0\1", packet)[1:] for packet in packets]
        self.frames = [[payload for unit in frame for payload in _payloads(unit)] for frame in units]
        sets = ",".join(base64.b64encode(unit).decode() for unit in units[0] if unit[0] & 0x1F in _PARAMETER_SETS)
        self.description = (
            "v=0\r\no=- 0 0 IN IP4 127.0.0.1\r\ns=camera\r\nt=0 0\r\nm=video 0 RTP/AVP 96\r\na=control:video\r\n"
            f"a=rtpmap:96 H264/90000\r\na=fmtp:96 packetization-mode=1;sprop-parameter-sets={sets}\r\n"
        )


class _Camera(socketserver.StreamRequestHandler):
    server: _Server
    disable_nagle_algorithm = True

    def handle(self) -> None:
        with suppress(OSError):
            while request := self.rfile.readline().decode():
                method = request.split()[0]
                body = self.server.description if method == "DESCRIBE" else ""
                self.wfile.write(
                    f"RTSP/1.0 200 OK\r\nCSeq: {http.client.parse_headers(self.rfile)['CSeq']}\r\n"
                    "Session: 1;timeout=86400\r\nTransport: RTP/AVP/TCP;unicast;interleaved=0-1\r\n"
                    f"Content-Length: {len(body)}\r\n\r\n{body}".encode()
                )
                if method == "PLAY":
                    self._play(int(re.findall(r"camera=(\d+)", request)[0]) % PHASES)

    def _play(self, phase: int) -> None:
        """From wherever the clip has come to by the clock, as a camera does."""
        offset = phase * (2 + 1 / RATE) / PHASES
        sequence = itertools.count()
        for number in itertools.count(math.ceil((time.monotonic() - offset) * RATE)):
            time.sleep(max(0, offset + number / RATE - time.monotonic()))
            payloads = self.server.frames[number % len(self.server.frames)]
            stamp = number * 90000 // RATE % 2**32
            parts = []
            for place, payload in enumerate(payloads, 1):
                kind = 96 | 0x80 * (place == len(payloads))
                size = 12 + len(payload)
                parts += [
                    struct.pack("!cBHBBHII", b"$", 0, size, 0x80, kind, next(sequence) % 2**16, stamp, 1),
                    payload,
                ]
            self.wfile.write(b"".join(parts))


@contextmanager
def cameras(clip: Path, count: int) -> Iterator[list[str]]:
    """Their addresses. They have a process of their own, so that they share no GIL with the measuring."""
    with _Server(clip) as server:
        process = multiprocessing.get_context("fork").Process(target=server.serve_forever, daemon=True)
        process.start()
        try:
            yield [f"rtsp://127.0.0.1:{server.server_address[1]}/live?camera={k}" for k in range(count)]
        finally:
            process.kill()
            process.join()
