"""What passes from the streams' threads to their viewers. A stream never waits, and does no work that nobody sees."""

import threading
import time
from collections import deque
from collections.abc import AsyncGenerator, Callable
from typing import Any, NamedTuple

from darkserve.media.video.status import SourceStatus
from darkserve.streams.snapshot import Snapshot
from darkserve.system.terminal import printable
from darkserve.system.wakeup import Wakeup

MOST_WAITING_BYTES = 8 << 20  # of lines, for one reader; past that it loses the oldest
RATE_SECONDS = 3.0
NEXT_FRAME_SECONDS = 0.5  # that a viewer waits for one, before it looks at the stream's state again


class StreamState(NamedTuple):
    """A stream at one moment."""

    source: str
    model: str | None = None
    state: str = "connecting"
    decoder: str = "cpu"
    fps: float = 0.0
    frames: int = 0
    dropped: int = 0
    error: str | None = None
    is_reconnecting: bool = False
    last_frame_at: float | None = None  # time.monotonic(), which all processes share
    counts: dict[str, Any] | None = None

    @property
    def age(self) -> float | None:
        return None if self.last_frame_at is None else round(time.monotonic() - self.last_frame_at, 3)

    def row(self, id: int, name: str | None) -> dict[str, Any]:
        """Its entry in /streams."""
        return {
            "id": id,
            "name": name,
            "source": printable(self.source),
            "model": self.model and printable(self.model),
            "state": self.state,
            "decoder": self.decoder,
            "fps": self.fps,
            "frames": self.frames,
            "dropped": self.dropped,
            "error": self.error and printable(self.error),
            "age": self.age,
            "counts": self.counts or {"zones": {}, "lines": {}},
        }


class NextJpeg(NamedTuple):
    """What a viewer gets who asks for the frame after the last that it had."""

    serial: int  # to ask with next time
    data: bytes | None = None  # None if there is no newer one yet
    ended: bool = False  # there will be none


class Feed:
    """One stream's newest frame, and its rate."""

    def __init__(self) -> None:
        self.newest: Snapshot | None = None
        self._serial = 0
        self._changed = Wakeup()
        self._times: deque[float] = deque(maxlen=256)

    def put(self, snapshot: Snapshot, now: float) -> None:
        self.newest = snapshot
        self._serial += 1
        self._times.append(now)
        self._changed.notify()

    def fps(self, now: float) -> float:
        """Over the last seconds, or the last two frames if they are further apart. It falls once a frame is late."""
        times = list(self._times)
        if len(times) < 2:
            return 0.0
        times = [each for each in times[:-2] if each > now - RATE_SECONDS] + times[-2:]
        mean_interval = (times[-1] - times[0]) / (len(times) - 1)
        return round(1 / max(mean_interval, (now - times[0]) / len(times), 1e-6), 1)

    def state(self, status: SourceStatus) -> StreamState:
        newest = self.newest
        return StreamState(
            source=status.source,
            model=newest.found.model if newest else None,
            state=status.state,
            decoder=status.decoder,
            fps=self.fps(time.monotonic()) if status.state == "live" else 0.0,
            frames=status.frames,
            dropped=status.dropped,
            error=status.error,
            is_reconnecting=status.is_reconnecting,
            last_frame_at=self._times[-1] if self._times else None,
        )

    async def next_jpeg(self, width: int | None, after: int, ended: bool = False) -> NextJpeg:
        """The newest frame, unless its serial is `after`. Then it waits briefly, if the stream has not `ended`."""

        def has_news() -> bool:
            return self._serial not in (0, after)

        if not ended:
            await self._changed.wait_for(has_news, NEXT_FRAME_SECONDS)
        if not has_news():
            return NextJpeg(after, ended=ended)
        assert self.newest
        return NextJpeg(self._serial, await self.newest.jpeg(width))


class Backlog:
    """The lines that one reader has yet to take."""

    def __init__(self) -> None:
        self.lines: deque[str] = deque()
        self._size = 0
        self._lock = threading.Lock()

    def add(self, line: str) -> None:
        with self._lock:
            self.lines.append(line)
            self._size += len(line)
            while self._size > MOST_WAITING_BYTES and len(self.lines) > 1:
                self._size -= len(self.lines.popleft())

    def take(self) -> str:
        with self._lock:
            text = "".join(self.lines)
            self.lines.clear()
            self._size = 0
        return text


class LineFeed:
    """The lines of /events. `on_readers` is told when the first reader comes, and when the last leaves."""

    def __init__(self, on_readers: Callable[[bool], None] = lambda _: None) -> None:
        self._on_readers = on_readers
        self._backlogs: set[Backlog] = set()
        self._changed = Wakeup()
        self._closed = False

    @property
    def has_readers(self) -> bool:
        return bool(self._backlogs)

    def put(self, lines: str) -> None:
        """Whole lines, each with its end."""
        for backlog in self._backlogs.copy():
            backlog.add(lines)
        self._changed.notify()

    def close(self) -> None:
        """Each reader gets what is left for it, and then ends."""
        self._closed = True
        self._changed.notify()

    async def read(self) -> AsyncGenerator[str]:
        """Several lines at a time."""
        backlog = Backlog()
        self._backlogs.add(backlog)
        if len(self._backlogs) == 1:
            self._on_readers(True)
        try:
            while backlog.lines or not self._closed:
                await self._changed.wait_for(lambda: backlog.lines or self._closed)
                yield backlog.take()
        finally:
            self._backlogs.remove(backlog)
            if not self._backlogs:
                self._on_readers(False)
