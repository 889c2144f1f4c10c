"""A stream over HTTP: MJPEG, another endless body, a live HLS playlist, or one JPEG that is polled.

Python fetches the bytes and FFmpeg reads them. FFmpeg's own HTTP would check no certificate for a playlist's segments.
"""

import io
import re
import threading
import time
import weakref
from codecs import BOM_UTF8
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain
from typing import Any

import requests

from darkserve.errors import ImageError
from darkserve.media.video.faults import RefusedError, not_live
from darkserve.media.video.ffmpeg import av, open_input
from darkserve.media.video.http_client import NETWORK_ERRORS, HttpClient, network_fault
from darkserve.media.video.settings import ConnectionSettings

MOST_FRAME_BYTES = 64 << 20  # that may come with no frame in them
HLS_PATIENCE = 3  # times that for other streams: a segment can be 10 s long
_CHUNK_BYTES = 32768  # PyAV's buffer
_HEAD_BYTES = 256  # they hold the headers of a first part
_SEAM_BYTES = 16
_START_OF_JPEG = b"\xff\xd8\xff"
_USUAL_PART = re.compile(rb"--.*\n(?:.+\n)*?(?i:content-type): *image/jpeg\r?\n")
_JPEG_SEAM = re.compile(rb"\xff\xd9[\0\r\n]*\xff\xd8\xff")
_MOST_JPEGS_IN_ONE = 4  # a photo may have previews and depth maps after it
_PART_HEAD = b"--frame\r\nContent-Type: image/jpeg\r\nContent-Length: %d\r\n\r\n"
_OPTIONS = {"protocol_whitelist": "none"}  # FFmpeg itself opens nothing that a body names
_HLS_OPTIONS = {"http_persistent": "0", "http_multiple": "0"}  # both need FFmpeg's own HTTP


class HttpSource:
    """A failure ends the bytes, and is kept in `fault`: PyAV prints what a callback raises, address and all."""

    def __init__(self, url: str, settings: ConnectionSettings, timeout: float, poll_seconds: float) -> None:
        self.fault: ImageError | None = None
        self.is_polled = False
        self.patience = timeout  # seconds that may pass between two packets
        self._client = HttpClient(url, settings, timeout)
        self._timeout = timeout
        self._poll_seconds = poll_seconds
        self._stopped = threading.Event()
        self._replies: weakref.WeakSet[requests.Response] = weakref.WeakSet()
        self._lock = threading.Lock()  # for `_replies`
        self.note_packet()

    def open(self, options: dict[str, str]) -> av.container.InputContainer:
        try:
            reply = self._get(self._client.url)
            head, body = _peek(self._body(reply))
        except NETWORK_ERRORS as error:
            raise network_fault(error) from None
        content_type = reply.headers.get("Content-Type", "").lower()
        options = options | _OPTIONS
        if head.startswith(b"#EXTM3U"):
            return self._open_playlist(reply.url, body, options)
        if _USUAL_PART.match(head):
            return self._open(body, "mpjpeg", options)
        # Many ESP32 cameras send no first boundary. The reader of raw MJPEG, a frame later, takes any such flaw.
        if content_type.startswith("multipart/") or head.lower().startswith((b"--", b"content-")):
            return self._open(body, "mjpeg", options)
        if head.startswith(_START_OF_JPEG):
            return self._open_jpegs(body, options)
        if content_type.startswith("text/html"):
            raise RefusedError("this is a web page; give the address of the camera's stream or snapshot")
        if head and "Content-Length" in reply.headers:
            raise not_live()
        return self._open(body, None, options)

    def note_packet(self) -> None:
        """FFmpeg has made a packet of the bytes so far."""
        self._unused_bytes = 0
        self._last_packet_at = time.monotonic()

    def stop(self) -> None:
        """Ends the bytes, also for a thread that waits for them."""
        self._stopped.set()
        with self._lock:
            for reply in self._replies:
                with suppress(ValueError, RuntimeError, OSError):  # it has ended
                    reply.raw.shutdown()

    def close(self) -> None:
        with self._lock:
            for reply in self._replies:
                reply.close()
        self._client.close()

    def _open(
        self, body: Iterator[bytes], format: str | None, options: dict[str, str], name: str = "", **more: Any
    ) -> av.container.InputContainer:
        return open_input(_ChunkFile(self._until_fault(body), name), options, self.patience, format, **more)

    def _open_playlist(self, url: str, body: Iterator[bytes], options: dict[str, str]) -> av.container.InputContainer:
        self.patience = HLS_PATIENCE * self._timeout
        container = self._open(body, "hls", options | _HLS_OPTIONS, url, io_open=self._open_playlist_entry)
        if container.duration:
            container.close()
            raise RefusedError("this HLS playlist has ended, so it is no live stream; save it as a video file first")
        return container

    def _open_playlist_entry(self, url: str, flags: int, options: dict[str, str]) -> "_ChunkFile":
        return _ChunkFile(self._until_fault(self._playlist_entry(url, options)), url)

    def _playlist_entry(self, url: str, options: dict[str, str]) -> Iterator[bytes]:
        if url.startswith("crypto"):
            raise RefusedError("encrypted HLS cannot be read")
        headers = {}
        if "end_offset" in options:
            headers["Range"] = f"bytes={options.get('offset', 0)}-{int(options['end_offset']) - 1}"
        yield from self._body(self._get(url, headers))

    def _open_jpegs(self, body: Iterator[bytes], options: dict[str, str]) -> av.container.InputContainer:
        """One JPEG is polled. A body in which JPEGs follow one another is raw MJPEG."""
        chunks: list[bytes] = []
        seams = 0
        for chunk in self._until_fault(body):
            before = chunks[-1][-_SEAM_BYTES:] if chunks else b""
            for seam in _JPEG_SEAM.finditer(before + chunk):
                if seam.end() > len(before):
                    seams += 1
                    self.note_packet()
            chunks.append(chunk)
            if seams >= _MOST_JPEGS_IN_ONE:
                return self._open(chain(chunks, body), "mjpeg", options)
        self.is_polled = True
        self.patience = self._timeout + self._poll_seconds
        return self._open(self._polled_parts(b"".join(chunks)), "mpjpeg", options)

    def _polled_parts(self, jpeg: bytes) -> Iterator[bytes]:
        """The snapshots, as the parts of an MJPEG stream."""
        asked_at = time.monotonic()
        while True:
            yield _PART_HEAD % len(jpeg) + jpeg + b"\r\n"
            if self._stopped.wait(asked_at + self._poll_seconds - time.monotonic()):
                return
            asked_at = time.monotonic()
            jpeg = b"".join(self._body(self._get(self._client.url)))

    def _get(self, url: str, headers: dict[str, str] | None = None) -> requests.Response:
        reply = self._client.get(url, headers)
        with self._lock:
            self._replies.add(reply)
        return reply

    def _body(self, reply: requests.Response) -> Iterator[bytes]:
        """As it arrives. A trickle or a flood with no frame in it is a fault."""
        while not self._stopped.is_set():
            chunk = reply.raw.read1(_CHUNK_BYTES, decode_content=True)
            if not chunk:
                return
            self._unused_bytes += len(chunk)
            if self._unused_bytes > MOST_FRAME_BYTES or time.monotonic() > self._last_packet_at + self.patience:
                raise ImageError("it sends no frames")
            yield chunk

    def _until_fault(self, chunks: Iterator[bytes]) -> Iterator[bytes]:
        if self.fault or self._stopped.is_set():
            return
        try:
            yield from chunks
        except ImageError as error:
            self.fault = type(error)(str(error))  # its traceback would hold this connection
        except NETWORK_ERRORS as error:
            self.fault = network_fault(error)


class _ChunkFile:
    """What PyAV reads. A read gives what has arrived, and does not wait to fill the buffer."""

    def __init__(self, chunks: Iterator[bytes], name: str) -> None:
        self.name = name  # FFmpeg finds a playlist's entries from it
        self._chunks = chunks
        self._chunk = io.BytesIO()

    def read(self, count: int) -> bytes:
        data = self._chunk.read(count)
        if data:
            return data
        self._chunk = io.BytesIO(next(self._chunks, b""))
        return self._chunk.read(count)


def _peek(body: Iterator[bytes]) -> tuple[bytes, Iterator[bytes]]:
    """Its first bytes, after any blank lines, and the whole body from there on."""
    head = b""
    for chunk in body:
        head = (head + chunk).removeprefix(BOM_UTF8).lstrip(b"\r\n")
        if len(head) >= _HEAD_BYTES:
            break
    return head, chain([head], body)
