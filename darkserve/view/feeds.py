"""What passes from the sources' threads to the viewers. A source never waits, and does no work that nobody watches."""

import asyncio
import threading
import time
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Sequence
from contextlib import suppress
from functools import partial

from darkserve.media.video.status import SourceStatus
from darkserve.view.snapshot import Snapshot

MOST_WAITING_BYTES = 8 << 20  # of lines, for one reader; past that it loses the oldest
MOST_WHOLE_ENDED = 4
RATE_SECONDS = 3.0
_STATE_CHECK_SECONDS = 0.5


class Signal:
    """Lets any thread wake coroutines."""

    def __init__(self) -> None:
        self._wakers: set[Callable[[], object]] = set()

    def notify(self) -> None:
        for wake in self._wakers.copy():
            with suppress(RuntimeError):  # the loop has closed
                wake()

    async def wait_for(self, condition: Callable[[], object], timeout: float | None = None) -> None:
        event = asyncio.Event()
        self._wakers.add(wake := partial(asyncio.get_running_loop().call_soon_threadsafe, event.set))
        try:
            with suppress(TimeoutError):
                async with asyncio.timeout(timeout):
                    while not condition():
                        await event.wait()
                        event.clear()
        finally:
            self._wakers.remove(wake)


class Feed:
    """One source's newest frame, and its rate."""

    def __init__(self) -> None:
        self.newest: Snapshot | None = None
        self.changed = Signal()
        self._times: deque[float] = deque(maxlen=256)

    def put(self, snapshot: Snapshot, now: float) -> None:
        self.newest = snapshot
        self._times.append(now)
        self.changed.notify()

    def fps(self, now: float) -> float:
        """Over the last seconds, or the last two frames if they are further apart. It falls once a frame is late."""
        times = list(self._times)
        if len(times) < 2:
            return 0.0
        times = [each for each in times[:-2] if each > now - RATE_SECONDS] + times[-2:]
        mean_interval = (times[-1] - times[0]) / (len(times) - 1)
        return round(1 / max(mean_interval, (now - times[0]) / len(times), 1e-6), 1)


class _Backlog:
    """The lines that one reader has yet to take."""

    def __init__(self) -> None:
        self.lines: deque[str] = deque()
        self._size, self._lock = 0, threading.Lock()

    def add(self, line: str) -> None:
        with self._lock:
            self.lines.append(line)
            self._size += len(line)
            while self._size > MOST_WAITING_BYTES and len(self.lines) > 1:
                self._size -= len(self.lines.popleft())

    def take(self) -> str:
        with self._lock:
            lines, self.lines, self._size = self.lines, deque(), 0
        return "".join(lines)


class Feeds:
    def __init__(self, statuses: Callable[[], Sequence[SourceStatus]]) -> None:
        self.statuses, self.closed = statuses, False
        self._feeds: dict[int, Feed] = {}
        self._backlogs: set[_Backlog] = set()
        self._new_line = Signal()
        self._ended: deque[Feed] = deque()  # whose last frame is still whole
        self._ending = threading.Lock()

    def feed(self, stream: int) -> Feed:
        return self._feeds.get(stream) or self._feeds.setdefault(stream, Feed())

    def fps(self, stream: int) -> float:
        return self.feed(stream).fps(time.monotonic()) if self.statuses()[stream].state == "live" else 0.0

    def end(self, stream: int) -> None:
        """Of all but the sources that ended last, only a thumbnail is kept."""
        with self._ending:
            self._ended.append(self.feed(stream))
            oldest = self._ended.popleft() if len(self._ended) > MOST_WHOLE_ENDED else None
        if oldest and oldest.newest:
            oldest.newest = oldest.newest.thumbnail()

    def put_line(self, make_line: Callable[[], str]) -> None:
        if backlogs := self._backlogs.copy():
            line = make_line() + "\n"
            for backlog in backlogs:
                backlog.add(line)
            self._new_line.notify()

    def close(self) -> None:
        """Each viewer gets what is left for it, and then its reply ends."""
        self.closed = True
        for signal in self._new_line, *(feed.changed for feed in self._feeds.copy().values()):
            signal.notify()

    async def snapshots(self, stream: int) -> AsyncIterator[Snapshot]:
        """The newest each time that one is asked for, until the source ends."""
        feed, shown = self.feed(stream), None

        def has_news() -> bool:
            return self.closed or feed.newest is not shown

        while True:
            ended = self.closed or self.statuses()[stream].state == "ended"
            if feed.newest and feed.newest is not shown:
                yield (shown := feed.newest)
            elif ended:
                return
            else:
                await feed.changed.wait_for(has_news, _STATE_CHECK_SECONDS)

    async def lines(self) -> AsyncGenerator[str]:
        """Several at a time."""
        self._backlogs.add(backlog := _Backlog())
        try:
            while backlog.lines or not self.closed:
                await self._new_line.wait_for(lambda: backlog.lines or self.closed)
                yield backlog.take()
        finally:
            self._backlogs.remove(backlog)
