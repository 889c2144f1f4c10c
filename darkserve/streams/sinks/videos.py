"""Where drawn frames go: a saved video, or a camera's recording. Each is encoded on a thread of its own."""

import logging
import queue
import threading
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import closing, contextmanager, suppress
from fractions import Fraction
from pathlib import Path
from typing import NamedTuple, Protocol

from darkserve.media.video.encoding import VideoWriter
from darkserve.media.video.ffmpeg import av
from darkserve.streams.sinks.files import LiveFile, PendingFile, dated
from darkserve.system.outputs import Output, failure_text

log = logging.getLogger(__name__)

FILE_SECONDS = 3600.0  # of a recording
RETRY_SECONDS = 60.0  # after a recording's file could not be written
_IDLE_SECONDS = 0.5  # without a frame, after which those before it are written
_QUEUED_FRAMES = 16  # for all the videos together; each gets at least two


class FrameTime(NamedTuple):
    seconds: float  # from the source's start
    timestamp: float | None  # the Unix time at which a live frame arrived


class VideoSink(Protocol):
    def write(self, frame: av.VideoFrame, when: FrameTime) -> None: ...

    def flush(self) -> None:
        """No frame has come for a while."""

    def close(self, failed: bool) -> None: ...


class SavedVideo:
    """The drawn copy of a video file. It replaces an old one only if the run does not fail."""

    def __init__(self, output: Output, pixel_aspect: Fraction, side_by_side: int) -> None:
        self._pending = PendingFile(output)
        self._writer = VideoWriter(self._pending, pixel_aspect, side_by_side)

    def write(self, frame: av.VideoFrame, when: FrameTime) -> None:
        self._writer.write(frame, when.seconds)

    def flush(self) -> None:
        """Nobody can see the file yet."""

    def close(self, failed: bool) -> None:
        with closing(self._pending):
            if not failed:
                self._writer.close()
                self._pending.commit()


class LiveVideo:
    """One file that plays while it grows, and stays however the run ends."""

    def __init__(self, file: LiveFile, pixel_aspect: Fraction, side_by_side: int) -> None:
        self.file = file
        self._writer = VideoWriter(file, pixel_aspect, side_by_side, live=True)

    def write(self, frame: av.VideoFrame, when: FrameTime) -> None:
        self._writer.write(frame, when.seconds)

    def flush(self) -> None:
        self._writer.flush()

    def close(self, failed: bool) -> None:
        with closing(self.file):
            self._writer.close()


class Recording:
    """A camera's frames, in a file for each hour that is named after `path` and its first frame's time.

    A file that cannot be written ends there, with an error in the log, and a new one is tried later.
    """

    def __init__(self, path: Path, pixel_aspect: Fraction, side_by_side: int) -> None:
        self._path = path
        self._pixel_aspect = pixel_aspect
        self._side_by_side = side_by_side
        self._video: LiveVideo | None = None
        self._seconds = 0.0  # of the newest frame
        self._next_file_at = -float("inf")

    def write(self, frame: av.VideoFrame, when: FrameTime) -> None:
        self._seconds = when.seconds
        if when.seconds >= self._next_file_at:
            assert when.timestamp is not None
            self.close(failed=False)
            file = LiveFile(dated(self._path, when.timestamp))
            self._video = LiveVideo(file, self._pixel_aspect, self._side_by_side)
            self._next_file_at = when.seconds + FILE_SECONDS
        with self._stopping_on_failure():
            if self._video:
                self._video.write(frame, when)

    def flush(self) -> None:
        with self._stopping_on_failure():
            if self._video:
                self._video.flush()

    def close(self, failed: bool) -> None:
        with self._stopping_on_failure():
            if self._video:
                self._video.close(failed)
        self._video = None

    @contextmanager
    def _stopping_on_failure(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            assert self._video
            log.error(
                "%s. This recording has stopped, and a new file is tried in %g s. Detection goes on",
                failure_text(self._video.file.path, error),
                RETRY_SECONDS,
            )
            with suppress(OSError, ValueError):  # it may be closed already
                self._video.file.close()
            self._video = None
            self._next_file_at = self._seconds + RETRY_SECONDS


class EncoderThread:
    """Gives frames to a sink in their order, as they are drawn."""

    def __init__(self, sink: VideoSink, side_by_side: int) -> None:
        self._sink = sink
        self._frames: queue.Queue[tuple[Future[av.VideoFrame], FrameTime] | None]
        self._frames = queue.Queue(max(2, _QUEUED_FRAMES // side_by_side))
        self._error: Exception | None = None
        self._closing = threading.Lock()  # Ctrl-C may come while the video's own thread closes it
        self._is_closed = False
        self._thread = threading.Thread(target=self._encode, name="encode", daemon=True)
        self._thread.start()

    def write(self, frame: Future[av.VideoFrame], seconds: float, timestamp: float | None) -> None:
        """Waits if the encoder is far behind, and raises what it has failed with."""
        self._frames.put((frame, FrameTime(seconds, timestamp)))
        if self._error:
            raise self._error

    def close(self, failed: bool) -> None:
        with self._closing:
            if self._is_closed:
                return
            self._is_closed = True
            self._frames.put(None)
            self._thread.join()
            try:
                self._sink.close(failed or bool(self._error))
            finally:
                if self._error:  # the first is the one to report
                    raise self._error

    def _encode(self) -> None:
        try:
            for frame, when in iter(self._next_frame, None):
                self._sink.write(frame.result(), when)
        except Exception as error:
            self._error = error
            while self._frames.get():  # so that `write` and `close` never wait in vain
                pass

    def _next_frame(self) -> tuple[Future[av.VideoFrame], FrameTime] | None:
        with suppress(queue.Empty):
            return self._frames.get(timeout=_IDLE_SECONDS)
        self._sink.flush()
        return self._frames.get()
