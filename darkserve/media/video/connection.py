"""One connection to a camera, from opening it to its last packet."""

import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from urllib.parse import urlsplit

from darkserve.errors import ImageError
from darkserve.media.video.addresses import standard_url, webcam_device
from darkserve.media.video.faults import RefusedError
from darkserve.media.video.ffmpeg import av, interrupt, open_input
from darkserve.media.video.http_source import HttpSource
from darkserve.media.video.rtsp import open_stream
from darkserve.media.video.settings import ConnectionSettings

SILENCE_SECONDS = 10  # a camera that gives no frame for this long is taken to be gone
POLL_SECONDS = 1.0  # between two snapshots, with no limit on the rate
_UNTIMED_FORMATS = ("mpjpeg", "mjpeg", "jpeg_pipe", "h264", "hevc")  # FFmpeg makes up their times
_MOST_JUMP_SECONDS = 2.0  # in a playlist's times, beyond a frame's length. More is a seam.
_OPTIONS = {
    "fpsprobesize": "0",  # the frame rate is not needed
    "analyzeduration": "5000000",  # for RTMP, FFmpeg would wait 90 s for a key frame
}


class Connection:
    """One thread opens and reads it, and any may abort it."""

    def __init__(self, address: str, settings: ConnectionSettings, fps: float | None) -> None:
        self._address = address
        self._settings = settings
        self._poll_seconds = 1 / fps if fps else POLL_SECONDS
        self._container: av.container.InputContainer | None = None
        self._http: HttpSource | None = None
        self._aborted = threading.Event()
        self._abort_reason = ""
        self.tick = 0.0  # the seconds in a unit of its stamps, if it has times of its own

    @property
    def is_polled(self) -> bool:
        return bool(self._http and self._http.is_polled)

    @property
    def patience(self) -> float:
        """The seconds that may pass between two frames."""
        return self._http.patience if self._http else SILENCE_SECONDS

    @contextmanager
    def open(self) -> Iterator[av.VideoStream]:
        """Whatever ends the connection, it raises the first cause."""
        try:
            with ExitStack() as stack:
                container = self._container = stack.enter_context(self._open_container(stack))
                stream = container.streams.best("video")
                if not isinstance(stream, av.VideoStream):
                    raise ImageError("it sends no video")
                if container.format.name not in _UNTIMED_FORMATS:
                    self.tick = float(stream.time_base or 0)
                yield stream
        except Exception:
            self._raise_first_cause()
            raise
        finally:
            self._container = None
        self._raise_first_cause()

    def packets(self, stream: av.VideoStream) -> Iterator[av.Packet]:
        assert self._container
        packets = self._read(self._container, stream)
        return self._paced(packets) if self._container.format.name == "hls" else packets

    def abort(self, reason: str) -> None:
        """Ends a read at once, and an opening at its timeout."""
        self._abort_reason = self._abort_reason or reason
        self._aborted.set()
        container = self._container
        if container:
            interrupt(container)
        if self._http:
            self._http.stop()

    def _open_container(self, stack: ExitStack) -> av.container.InputContainer:
        device = webcam_device(self._address)
        if device:
            if "video4linux2,v4l2" not in av.formats_available:
                raise RefusedError("webcams are read on Linux only")
            return open_input(device, {}, SILENCE_SECONDS, "v4l2")
        url = standard_url(self._address)
        _check_host(url)
        if not url.startswith("http"):
            return open_stream(url, _OPTIONS, self._settings, SILENCE_SECONDS)
        self._http = HttpSource(url, self._settings, SILENCE_SECONDS, self._poll_seconds)
        stack.enter_context(closing(self._http))
        return self._http.open(_OPTIONS)

    def _raise_first_cause(self) -> None:
        if self._aborted.is_set():
            raise ImageError(self._abort_reason) from None
        if self._http and self._http.fault:
            fault = self._http.fault
            raise type(fault)(str(fault)) from None

    def _read(self, container: av.container.InputContainer, stream: av.VideoStream) -> Iterator[av.Packet]:
        if container.format.name == "hls":  # or FFmpeg would fetch every size of the picture, and the sound
            for other in container.streams:
                if other is not stream:
                    other.discard = av.stream.Discard.all
        if self._aborted.is_set():
            return
        for packet in container.demux(stream):
            if self._aborted.is_set() or (self._http and self._http.fault):  # the packet is cut off
                return
            if self._http:
                self._http.note_packet()
            if packet.size:
                yield packet

    def _paced(self, packets: Iterator[av.Packet]) -> Iterator[av.Packet]:
        """As a player shows them. A segment's frames come all at once, and all but the last would be dropped."""
        due = time.monotonic()
        last_stamp = None
        for packet in packets:
            stamp = (packet.dts or 0) * self.tick
            step = 0 if last_stamp is None else stamp - last_stamp
            last_stamp = stamp
            if 0 < step < (packet.duration or 0) * self.tick + _MOST_JUMP_SECONDS:
                due += step
            due = max(due, time.monotonic() - _MOST_JUMP_SECONDS)
            if self._aborted.wait(due - time.monotonic()):
                return
            yield packet


def _check_host(url: str) -> None:
    with suppress(ValueError):  # its text would repeat what may be a password
        parts = urlsplit(url)
        if parts.hostname and parts.port != 0:
            return
    raise RefusedError("this address has no valid host and port; write it as SCHEME://USER:PASSWORD@HOST:PORT/PATH")
