"""A live stream's newest frame. The thread that asks for one decodes the packets, and converts only that frame."""

import math
import time
import weakref
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import NamedTuple

from darkserve.media.video import receiver
from darkserve.media.video.decoder import Decoder
from darkserve.media.video.ffmpeg import av, thread_share
from darkserve.media.video.frames import VideoFrame
from darkserve.media.video.gpu_decoding import GpuDecoding
from darkserve.media.video.lag import DecoderLag
from darkserve.media.video.receiver import Arrival, Receiver, Session
from darkserve.media.video.settings import ConnectionSettings
from darkserve.media.video.status import SourceStatus
from darkserve.media.video.timing import CameraClock, RateLimit, stamp_of

LATE_SECONDS = 0.1  # from a packet's arrival to its frame
LONGEST_LAG_SECONDS = 1.0  # past this, a camera catches up however long that takes


class _TimedFrame(NamedTuple):
    frame: av.VideoFrame
    number: int
    seconds: float
    arrival: Arrival


class Camera:
    """Frames are numbered and timed from the start of reading, dropped ones included, across reconnections."""

    def __init__(
        self,
        address: str,
        status: SourceStatus,
        fps: float | None = None,
        side_by_side: int = 1,
        gpu: GpuDecoding | None = None,
        settings: ConnectionSettings | None = None,
    ) -> None:
        self.status = status
        self._threads = thread_share(side_by_side)
        self._limit = RateLimit(fps)
        self._clock = CameraClock(time.monotonic())
        self._timed_session: weakref.ref[Session] | None = None  # it must not hold a dead decoder's memory
        self._lag = DecoderLag()
        self._next_number = 0
        self._last_seconds = 0.0
        self._last_frame_at = -math.inf
        # Threads that each take a frame would delay every frame by their number.
        new_decoder = partial(Decoder, thread_type="SLICE", threads=self._threads, status=status, gpu=gpu)
        self._receiver = Receiver(address, settings or ConnectionSettings(), fps, status, new_decoder)
        self._receiver.start()

    def close(self) -> None:
        self._receiver.close()

    def wait_for_packets(self) -> bool:
        """False once it is closed."""
        return self._receiver.wait_for_packets()

    def next_frame(self, turn: AbstractContextManager | None = None) -> VideoFrame | None:
        """Waits for one, through any fault, and holds `turn` while it decodes. None once it is closed."""
        run_seconds = time.monotonic() - self._last_frame_at
        while self.wait_for_packets():
            asked_at = time.monotonic()
            try:
                with turn or nullcontext():
                    frame = self._newest_frame(self._packets_to_decode(asked_at, run_seconds), asked_at)
            except Exception as error:
                self._receiver.report(error, "its frames are dropped")
                continue
            if frame:
                self._last_frame_at = time.monotonic()
                return frame
        return None

    def _packets_to_decode(self, asked_at: float, run_seconds: float) -> Iterator[Arrival]:
        """The packets up to the first that is not stale, unless catching up is not worth it.

        Passing over a frame saves the `run_seconds` that the last one took, and takes decoding time from the other
        cameras. Where decoding is the larger cost, a camera runs every frame instead, and loses those before the next
        key frame.
        """
        start = time.monotonic()
        count = 0
        while arrival := self._pop():
            yield arrival
            count += 1
            now = time.monotonic()
            decode_seconds = (now - asked_at) / count
            with_one_more = decode_seconds * (count + 1)
            frame_interval = (now - arrival.at) / (len(self._receiver) + 0.5)
            if self.status.decoder == "gpu":  # a frame can be quick even where the card's decoders have no time left
                worth_it = with_one_more <= run_seconds / 2
            else:
                worth_it = with_one_more <= run_seconds or decode_seconds < frame_interval / 2
            if start - arrival.at <= (receiver.STALE_SECONDS if worth_it else LONGEST_LAG_SECONDS):
                return

    def _pop(self) -> Arrival | None:
        popped = self._receiver.pop()
        if not popped:
            return None
        arrival, skipped = popped
        if skipped:
            arrival.session.decoder.flush()
            self._next_number += skipped
        return arrival

    def _newest_frame(self, arrivals: Iterable[Arrival], asked_at: float) -> VideoFrame | None:
        first_number = self._next_number
        newest = None
        for arrival in arrivals:
            for frame in self._decode(arrival):
                newest = _TimedFrame(frame, self._next_number, self._time_of(frame, arrival), arrival)
                self._next_number += 1
        self.status.dropped += self._next_number - first_number
        if newest is None:
            return None
        session = newest.arrival.session
        self._receiver.note_decoded(session)
        now = time.monotonic()
        if self._lag.note_frame(now, now - asked_at, is_late=now > newest.arrival.at + LATE_SECONDS):
            session.decoder.note_lag()
        if not session.connection.is_polled and not self._limit.allows(newest.seconds):
            return None
        shown = session.decoder.as_shown(newest.frame, newest.number, newest.seconds, self._threads)
        self.status.dropped -= 1
        if self.status.state == "connecting":
            self._receiver.note_live(session)
        return shown._replace(timestamp=newest.arrival.timestamp)

    def _decode(self, arrival: Arrival) -> list[av.VideoFrame]:
        try:
            frames = arrival.session.decoder.decode(arrival.packet)
        except av.FFmpegError as error:  # the next key frame may mend it
            self._receiver.note_frameless(arrival, error)
            return []
        if frames:
            self._receiver.note_decoded(arrival.session)
        else:
            self._receiver.note_frameless(arrival, None)
        return frames

    def _time_of(self, frame: av.VideoFrame, arrival: Arrival) -> float:
        session = arrival.session
        if not self._timed_session or self._timed_session() is not session:
            self._timed_session = weakref.ref(session)
            self._clock.forget_stamp()
        seconds = self._clock.time_of(stamp_of(frame, session.connection.tick), arrival.at)
        self.status.frame_interval = seconds - self._last_seconds
        self._last_seconds = seconds
        return seconds
