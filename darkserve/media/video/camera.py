"""A live stream: connecting to it again and again, and giving its newest frame.

A thread of its own receives the packets, so that none waits in a socket, where its age is unknown. The thread that
asks for a frame decodes them, and converts only the frame that it gets.
"""

import logging
import math
import threading
import time
import weakref
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

from darkserve.errors import ImageError
from darkserve.media.video.addresses import for_ffmpeg, is_ambiguous, webcam_device, without_password
from darkserve.media.video.decoder import Decoder
from darkserve.media.video.ffmpeg import av, explain, open_input, thread_share
from darkserve.media.video.files import RateLimit
from darkserve.media.video.frames import VideoFrame
from darkserve.media.video.gpu_decoding import GpuDecoding
from darkserve.media.video.status import SourceStatus

log = logging.getLogger(__name__)

SILENCE_SECONDS = 10  # a camera that says nothing for this long is taken to be gone
FIRST_PAUSE_SECONDS, LONGEST_PAUSE_SECONDS = 0.25, 10.0
STALE_SECONDS = 0.07  # a frame that has waited longer gives way to a newer one. Less is only jitter.
LONGEST_LAG_SECONDS = 1.0  # past this, a camera catches up however long that takes
MOST_PACKETS = 1000  # that wait, where key frames are rare
_MOST_DRIFT_SECONDS = 1.0  # between a camera's clock and ours
_UNTIMED_FORMATS = ("mpjpeg", "mjpeg", "jpeg_pipe", "h264", "hevc")  # FFmpeg makes up their times

_OPTIONS = {
    "protocol_whitelist": "http,https,httpproxy,rtmp,rtmps,rtp,srtp,tcp,tls,udp",  # a playlist must name no file
    "fpsprobesize": "0",  # the frame rate is not needed
    "rtsp_flags": "prefer_tcp",  # lost UDP packets smear the picture
    "allowed_media_types": "video",
}
_LOGIN_HINT = "check the user name and the password. In a password, write % as %25"
_AMBIGUITY_HINT = "if the @ in this address ends a password, write each / in the password as %2F"


class _NotLiveError(ImageError):
    pass


class _Connection(NamedTuple):
    decoder: Decoder
    time_base: float | None  # None where the stream has no times of its own


class _Arrival(NamedTuple):
    packet: av.Packet
    connection: _Connection
    at: float  # time.monotonic()
    timestamp: float


class Camera:
    """Frames are numbered and timed from the start of reading, dropped ones included, across reconnections."""

    def __init__(
        self,
        address: str,
        status: SourceStatus,
        fps: float | None = None,
        side_by_side: int = 1,
        gpu: GpuDecoding | None = None,
    ) -> None:
        self._address, self.status, self._limit, self._gpu = address, status, RateLimit(fps), gpu
        self._threads = thread_share(side_by_side)
        self._closed, self._changed = threading.Event(), threading.Condition()
        self._waiting: deque[_Arrival] = deque()
        self._skipped = 0  # packets that were dropped just before those that wait
        self._number, self._start, self._seconds = 0, time.monotonic(), 0.0
        self._gave_at = -math.inf  # its last frame
        self._last_pts: tuple[weakref.ref[Decoder], int] | None = None  # it must not hold a dead decoder's memory
        self._connection: _Connection | None = None
        self._reported: str | None = None
        self._pause = FIRST_PAUSE_SECONDS
        self._has_stalled = False
        self._start_receiver()

    def close(self) -> None:
        """Does not wait for the connection, which ends with its next packet or its timeout."""
        with self._changed:
            self._closed.set()
            self._waiting.clear()
            self.status.state = "ended"
            self._changed.notify()

    def next_frame(self, turn: AbstractContextManager | None = None) -> VideoFrame | None:
        """Waits for one, through any fault, and holds `turn` while it decodes. None once it is closed."""
        away = time.monotonic() - self._gave_at
        while self.wait_for_packets():
            asked = time.monotonic()
            try:
                with turn or nullcontext():
                    if frame := self._newest_frame(self._take(asked, away)):
                        self._gave_at = time.monotonic()
                        return frame
            except Exception as error:
                self._report(error, "its frames are dropped")
        return None

    def wait_for_packets(self) -> bool:
        """False once it is closed."""
        with self._changed:
            watched = self._connection
            while not self._changed.wait_for(lambda: self._waiting or self._closed.is_set(), 1.5 * SILENCE_SECONDS):
                if watched and watched is self._connection and not self._has_stalled:
                    self._abandon_receiver()
                watched = self._connection
        return not self._closed.is_set()

    def _take(self, asked: float, away: float) -> Iterator[_Arrival]:
        """The packets up to the first that is not stale, unless catching up is not worth it.

        Passing over a frame saves the `away` seconds that the last one took to run, and takes decoding time from the
        other cameras. Where decoding is the larger cost, a camera runs every frame instead, and loses those before the
        next key frame.
        """
        start, taken = time.monotonic(), 0
        while arrival := self._pop():
            yield arrival
            taken, now = taken + 1, time.monotonic()
            each, interval = (now - asked) / taken, (now - arrival.at) / (len(self._waiting) + 0.5)
            if self.status.decoder == "gpu":  # a frame can be quick even where the card's decoders have no time left
                worth_it = each * (taken + 1) <= away / 2
            else:
                worth_it = each * (taken + 1) <= away or each < interval / 2
            if start - arrival.at <= (STALE_SECONDS if worth_it else LONGEST_LAG_SECONDS):
                return

    def _pop(self) -> _Arrival | None:
        with self._changed:
            if not self._waiting:
                return None
            arrival, skipped, self._skipped = self._waiting.popleft(), self._skipped, 0
        if skipped:
            arrival.connection.decoder.flush()
            self._number += skipped
        return arrival

    def _newest_frame(self, arrivals: Iterable[_Arrival]) -> VideoFrame | None:
        newest, first_number = None, self._number
        for arrival in arrivals:
            try:
                frames = arrival.connection.decoder.decode(arrival.packet)
            except av.FFmpegError as error:  # the next key frame mends it
                if self.status.state != "live":
                    self.status.error = f"its video cannot be decoded: {explain(error)}"
                continue
            for frame in frames:
                newest = frame, self._number, self._time_of(frame, arrival), arrival
                self._number += 1
        allowed = newest is not None and self._limit.allows(newest[2])
        self.status.dropped += self._number - first_number - allowed
        if newest is None or not allowed:
            return None
        frame, number, seconds, arrival = newest
        shown = arrival.connection.decoder.as_shown(frame, number, seconds, self._threads)
        if self.status.state == "connecting":
            self._note_live(arrival.connection)
        return shown._replace(timestamp=arrival.timestamp)

    def _time_of(self, frame: av.VideoFrame, arrival: _Arrival) -> float:
        """By the camera's clock, since frames arrive in bursts, for as long as that stays close to ours."""
        ours, connection, theirs = arrival.at - self._start, arrival.connection, None
        decoder = weakref.ref(connection.decoder)
        last, self._last_pts = self._last_pts, None if frame.pts is None else (decoder, frame.pts)
        if connection.time_base and last and last[0] == decoder and frame.pts is not None and frame.pts > last[1]:
            theirs = self._seconds + (frame.pts - last[1]) * connection.time_base
        if theirs is None or theirs < ours - _MOST_DRIFT_SECONDS:
            self._seconds = max(self._seconds, ours)
        else:
            self._seconds = min(theirs, ours + _MOST_DRIFT_SECONDS)
        return self._seconds

    def _note_live(self, connection: _Connection) -> None:
        with self._changed:
            if connection is not self._connection or self._closed.is_set():  # the frame outlived its connection
                return
            self.status.state, self.status.error, self.status.refused = "live", None, False
            reported, self._reported, self._pause = self._reported, None, FIRST_PAUSE_SECONDS
        if reported:
            log.info("%s: connected", self.status.source)

    def _report(self, error: Exception, consequence: str) -> None:
        """A camera that stays down fills no log."""
        why = explain(error).replace(self._address, self.status.source)
        if isinstance(error, av.HTTPUnauthorizedError):
            why += f" ({_LOGIN_HINT})"
        elif is_ambiguous(self._address):
            why += f" ({_AMBIGUITY_HINT})"
        self.status.error = why = without_password(why)
        if why != self._reported and not self._closed.is_set():
            self._reported = why
            log.warning("%s: %s; %s", self.status.source, why, consequence)

    def _start_receiver(self) -> None:
        self._receiver = threading.Thread(target=self._keep_connected, daemon=True, name="receive")
        self._receiver.start()

    def _abandon_receiver(self) -> None:
        """For a camera that sends reports but no video, which a socket's timeout misses. It happens once at most."""
        self._has_stalled, self._connection, self.status.state = True, None, "connecting"
        self._report(ImageError("no answer"), "connecting again")
        self._start_receiver()

    def _is_wanted(self) -> bool:
        return self._receiver is threading.current_thread() and not self._closed.is_set()

    def _keep_connected(self) -> None:
        while self._is_wanted():
            try:
                self._receive()
            except Exception as error:
                with self._changed:
                    if not self._is_wanted():
                        return
                    self._connection, self.status.state = None, "connecting"
                self._report(error, "connecting again")
                self.status.refused = isinstance(error, av.HTTPUnauthorizedError | _NotLiveError)
            # Cameras lock an account after a few quick tries with a wrong password.
            self._closed.wait(LONGEST_PAUSE_SECONDS if self.status.refused else self._pause)
            self._pause = min(2 * self._pause, LONGEST_PAUSE_SECONDS)

    def _receive(self) -> None:
        with _connect(self._address, self._has_stalled) as container:
            if not container.streams.video:
                raise ImageError("it sends no video")
            stream = container.streams.video[0]
            time_base = None if container.format.name in _UNTIMED_FORMATS else float(stream.time_base or 0)
            # Threads that each take a frame would delay every frame by their number.
            connection = _Connection(Decoder(stream, "SLICE", self._threads, self.status, self._gpu), time_base)
            self._connection = connection
            for packet in container.demux(stream):
                if not self._is_wanted():
                    return
                if packet.size:
                    self._put(_Arrival(packet, connection, time.monotonic(), time.time()))
        raise ImageError("the stream ended")

    def _put(self, arrival: _Arrival) -> None:
        """A key frame needs nothing before it, so even a decoder that is too slow catches up there."""
        with self._changed:
            behind = self._waiting and self._waiting[0].at < arrival.at - STALE_SECONDS
            if (behind and arrival.packet.is_keyframe) or len(self._waiting) >= MOST_PACKETS:
                self._skipped += len(self._waiting)
                self._waiting.clear()
            if not self._closed.is_set():
                self._waiting.append(arrival)
            self._changed.notify()


def _connect(address: str, may_stall: bool) -> av.container.InputContainer:
    """PyAV's timeout for reads takes the GIL for each piece of each packet, so the sockets' own comes first."""
    timeout, microseconds = (SILENCE_SECONDS, SILENCE_SECONDS if may_stall else None), str(round(1e6 * SILENCE_SECONDS))
    if device := webcam_device(address):
        if "video4linux2,v4l2" not in av.formats_available:
            raise _NotLiveError("webcams are read on Linux only")
        return open_input(device, {}, timeout, "v4l2")
    url = for_ffmpeg(address)
    option = "timeout" if url.startswith("rtsp") else "rw_timeout"  # RTMP's `timeout` would make it listen
    container = open_input(url, _OPTIONS | {option: microseconds}, timeout)
    # Some cameras give their endless MJPEG a made-up length.
    has_length = url.startswith("http") and container.size and container.format.name not in ("mpjpeg", "mjpeg")
    if has_length:
        container.close()
        raise _NotLiveError("this is a file, not a live stream; download it first")
    return container
