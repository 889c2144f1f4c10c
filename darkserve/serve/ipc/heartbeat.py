"""How a hung engine is noticed."""

import mmap
import time
from collections.abc import Iterator
from contextlib import contextmanager

# An engine is hung after --deadline with no progress, but within these bounds.
LEAST_SECONDS = 10
MOST_SECONDS = 60
LOADING_FACTOR = 10  # a load can hold the GIL or the device, and so stop the beats for a while
_BEATS, _LOADS, _HUNG = range(3)


class Heartbeat:
    """An engine beats while it is idle or makes progress. One thread checks that, and every worker sees the verdict."""

    def __init__(self, deadline: float) -> None:
        self.limit = min(max(deadline, LEAST_SECONDS), MOST_SECONDS)
        self._words = memoryview(mmap.mmap(-1, 3 * 8)).cast("q")
        self.reset()

    def reset(self) -> None:
        self._words[_LOADS] = 0
        self._words[_HUNG] = False
        self._seen = self._words[_BEATS]
        self._silence = 0.0
        self._checked = time.monotonic()

    def beat(self) -> None:
        self._words[_BEATS] += 1

    @contextmanager
    def loading(self) -> Iterator[None]:
        self._words[_LOADS] += 1
        try:
            yield
        finally:
            self._words[_LOADS] -= 1

    @property
    def hung(self) -> bool:
        return bool(self._words[_HUNG])

    def check(self) -> bool:
        """True at the moment when the engine is found hung. Call it a few times a second."""
        now = time.monotonic()
        beats = self._words[_BEATS]
        was_hung = self.hung
        step = min(now - self._checked, 1)  # a longer gap means that the whole server was paused
        self._silence += step / LOADING_FACTOR if self._words[_LOADS] else step
        if beats != self._seen:
            self._silence = 0
        self._seen = beats
        self._checked = now
        self._words[_HUNG] = self._silence > self.limit
        return self.hung and not was_hung
