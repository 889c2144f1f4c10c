"""The thread that keeps a camera connected and queues its packets, so that none waits in a socket at an unknown age."""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

from darkserve.errors import ImageError
from darkserve.media.video.addresses import is_ambiguous, scheme_of
from darkserve.media.video.connection import Connection
from darkserve.media.video.decoder import Decoder
from darkserve.media.video.faults import RefusedError, in_plain_words
from darkserve.media.video.ffmpeg import av, explain
from darkserve.media.video.settings import ConnectionSettings
from darkserve.media.video.status import SourceStatus

log = logging.getLogger(__name__)

FIRST_PAUSE_SECONDS = 0.25
LONGEST_PAUSE_SECONDS = 10.0
STALE_SECONDS = 0.07  # a frame that has waited longer gives way to a newer one. Less is only jitter.
MOST_PACKETS = 1000  # that wait, where key frames are rare
KEY_FRAME_SECONDS = 120  # for a connection's first. In a still scene, cameras send them up to a minute apart.
_WATCH_SECONDS = 0.25
_FIRST_PACKET_SECONDS = 1.0  # after opening, which has waited for one already
_AMBIGUITY_HINT = "if the @ in this address ends a password, write each / in the password as %2F"


@dataclass
class Session:
    """An open connection, with its decoder and how its frames are coming. Times are those of `time.monotonic`."""

    connection: Connection
    decoder: Decoder
    last_packet_at: float
    frameless_since: float | None = None  # the arrival of the first packet that was decoded after the last frame
    has_packet: bool = False
    has_key_frame: bool = False
    has_frame: bool = False
    decoding_error: str | None = None


class Arrival(NamedTuple):
    packet: av.Packet
    session: Session
    at: float  # time.monotonic()
    timestamp: float  # time.time()


class Receiver:
    """It writes the camera's state and error, and logs each new reason once."""

    def __init__(
        self,
        address: str,
        settings: ConnectionSettings,
        fps: float | None,
        status: SourceStatus,
        new_decoder: Callable[[av.VideoStream], Decoder],
    ) -> None:
        self._address = address
        self._settings = settings
        self._fps = fps
        self._status = status
        self._new_decoder = new_decoder
        self._closed = threading.Event()
        self._changed = threading.Condition()
        self._queue: deque[Arrival] = deque()
        self._skipped = 0  # packets that were dropped just before those in the queue
        self._connection: Connection | None = None
        self._session: Session | None = None
        self._reported: str | None = None
        self._pause = FIRST_PAUSE_SECONDS
        self._tcp_has_worked = False

    def start(self) -> None:
        threading.Thread(target=self._keep_connected, daemon=True, name="receive").start()

    def close(self) -> None:
        """Does not wait for the thread, which may be opening a connection."""
        with self._changed:
            self._closed.set()
            self._queue.clear()
            self._status.state = "ended"
            if self._connection:
                self._connection.abort("closed")
            self._changed.notify()

    def __len__(self) -> int:
        return len(self._queue)

    def wait_for_packets(self) -> bool:
        """False once it is closed. Meanwhile it ends a connection that stays open and sends no video."""
        with self._changed:
            while not self._changed.wait_for(lambda: self._queue or self._closed.is_set(), _WATCH_SECONDS):
                self._abort_if_silent()
        return not self._closed.is_set()

    def pop(self) -> tuple[Arrival, int] | None:
        """The oldest packet, and the number that were dropped just before it."""
        with self._changed:
            if not self._queue:
                return None
            skipped = self._skipped
            self._skipped = 0
            return self._queue.popleft(), skipped

    def put(self, arrival: Arrival) -> None:
        """A key frame needs nothing before it, so even a decoder that is too slow catches up there."""
        with self._changed:
            arrival.session.last_packet_at = arrival.at
            arrival.session.has_packet = True
            behind = self._queue and self._queue[0].at < arrival.at - STALE_SECONDS
            if (behind and arrival.packet.is_keyframe) or len(self._queue) >= MOST_PACKETS:
                self._skipped += len(self._queue)
                self._queue.clear()
            if not self._closed.is_set():
                self._queue.append(arrival)
            self._changed.notify()

    def note_decoded(self, session: Session) -> None:
        session.frameless_since = None
        session.decoding_error = None
        session.has_frame = True

    def note_frameless(self, arrival: Arrival, error: av.FFmpegError | None) -> None:
        """Of a packet that gave no frame. Until the first key frame has come, that is no fault."""
        session = arrival.session
        if session.frameless_since is None or (arrival.packet.is_keyframe and not session.has_key_frame):
            session.frameless_since = arrival.at
        session.has_key_frame |= arrival.packet.is_keyframe
        waited = arrival.at - session.frameless_since
        if not session.has_key_frame and not session.has_frame:
            self._await_key_frame(session, waited)
            return
        if error:
            session.decoding_error = f"its video cannot be decoded: {explain(error)}"
        if error and arrival.packet.is_keyframe and self._status.state == "connecting":
            self._status.error = session.decoding_error
        if waited > session.connection.patience:
            session.connection.abort(session.decoding_error or "its video gives no frames")

    def note_live(self, session: Session) -> None:
        with self._changed:
            if session is not self._session or self._closed.is_set():  # the frame outlived its connection
                return
            self._status.state = "live"
            self._status.connections += 1
            self._status.error = None
            self._status.is_reconnecting = False
            self._pause = FIRST_PAUSE_SECONDS
            was_reported = self._reported is not None
            self._reported = None
        if was_reported:
            log.info("%s: connected", self._status.title)

    def report(self, error: Exception, consequence: str) -> None:
        """A camera that stays down fills no log."""
        why = in_plain_words(explain(error))
        if is_ambiguous(self._address):
            why += f" ({_AMBIGUITY_HINT})"
        self._status.error = why
        self._log_once(why, consequence)

    def _log_once(self, why: str, consequence: str) -> None:
        if why != self._reported and not self._closed.is_set():
            self._reported = why
            log.warning("%s: %s; %s", self._status.title, why, consequence)

    def _await_key_frame(self, session: Session, waited: float) -> None:
        if waited > KEY_FRAME_SECONDS:
            session.connection.abort(f"it sent no key frame in {KEY_FRAME_SECONDS} s")
        elif waited > session.connection.patience:
            self._log_once("it has sent no key frame yet", "waiting for one")

    def _abort_if_silent(self) -> None:
        """A socket's timeout misses a camera that sends reports or padding."""
        session = self._session
        if session and time.monotonic() > session.last_packet_at + session.connection.patience:
            session.connection.abort("it sends no frames")

    def _keep_connected(self) -> None:
        while not self._closed.is_set():
            try:
                self._receive_by_any_transport()
            except Exception as error:
                self._note_down(error)
            # Cameras lock an account after a few quick tries with a wrong password.
            self._closed.wait(LONGEST_PAUSE_SECONDS if self._status.refused else self._pause)
            self._pause = min(2 * self._pause, LONGEST_PAUSE_SECONDS)

    def _note_down(self, error: Exception) -> None:
        with self._changed:
            self._connection = None
            self._session = None
            if self._closed.is_set():
                return
            self._status.is_reconnecting = self._status.state == "live"
            self._status.state = "connecting"
        self.report(error, "connecting again")
        self._status.refused = isinstance(error, RefusedError)

    def _receive_by_any_transport(self) -> None:
        """Some RTSP cameras agree to TCP, and then send nothing over it."""
        try:
            self._receive(self._settings)
        except Exception:
            self._tcp_has_worked |= bool(self._session and self._session.has_packet)
            has_choice = scheme_of(self._address) == "rtsp" and self._settings.rtsp_transport == "auto"
            if not has_choice or not self._session or self._tcp_has_worked:
                raise
        self._session = None
        self._receive(replace(self._settings, rtsp_transport="udp"))

    def _receive(self, settings: ConnectionSettings) -> None:
        with self._changed:
            if self._closed.is_set():
                return
            connection = self._connection = Connection(self._address, settings, self._fps)
        opening_at = time.monotonic()
        with connection.open() as stream:
            silent_since = max(opening_at, time.monotonic() + _FIRST_PACKET_SECONDS - connection.patience)
            session = self._session = Session(connection, self._new_decoder(stream), silent_since)
            self._status.refused = False
            for packet in connection.packets(stream):
                self.put(Arrival(packet, session, time.monotonic(), time.time()))
        raise ImageError("the stream ended")
