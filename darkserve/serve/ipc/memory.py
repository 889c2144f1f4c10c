"""Memory that the server's processes share.

All of it is anonymous and inherited by fork, so it has no name to leave behind. None of it is locked, so a process
may be killed at any moment without holding up the others.
"""

import bisect
import hashlib
import mmap
import pickle
import time
from contextlib import suppress
from enum import IntEnum
from typing import Any

import numpy as np


class Progress(IntEnum):
    """How far the engine had come with a request: what its worker can still learn after the engine has died."""

    WAITING = 0
    IN_BATCH = 1
    ALONE = 2


def _whole_pages(size: int) -> int:
    return -(-size // mmap.PAGESIZE) * mmap.PAGESIZE


class Arena:
    """Where one HTTP worker lays images for the engines to read. Only that worker allocates."""

    def __init__(self, size: int, kept: int = 0) -> None:
        """Free pages stay ready for use in the first `kept` bytes, until `trim`. The rest go back to the system."""
        size = _whole_pages(size)
        self._kept = _whole_pages(kept)
        self.memory = mmap.mmap(-1, size)
        # One for each page, and apart from the images: an engine may still mark the block of a worker that has died.
        self._progress = mmap.mmap(-1, size // mmap.PAGESIZE)
        self._gaps = [(0, size)]  # (start, end), in order
        self._ends: dict[int, int] = {}

    def allocate(self, size: int) -> int | None:
        """The offset of a block of `size` bytes: the lowest, so that the same few pages are used again and again."""
        size = _whole_pages(max(size, 1))
        for index, (start, end) in enumerate(self._gaps):
            if end - start >= size:
                self._gaps[index : index + 1] = [(start + size, end)] if start + size < end else []
                self._ends[start] = start + size
                self.mark(start, Progress.WAITING)
                return start
        return None

    def free(self, start: int) -> None:
        end = self._ends.pop(start)
        self._return_pages(max(start, self._kept), end)
        index = bisect.bisect(self._gaps, (start, end))
        if index < len(self._gaps) and self._gaps[index][0] == end:
            end = self._gaps.pop(index)[1]
        if index and self._gaps[index - 1][1] == start:
            index -= 1
            start = self._gaps.pop(index)[0]
        self._gaps.insert(index, (start, end))

    def trim(self) -> None:
        for start, end in self._gaps:
            self._return_pages(start, min(end, self._kept))

    def _return_pages(self, start: int, end: int) -> None:
        if start < end and hasattr(mmap, "MADV_REMOVE"):
            with suppress(OSError):  # some sandboxes, such as gVisor, do not offer it
                self.memory.madvise(mmap.MADV_REMOVE, start, end - start)

    def array(self, offset: int, shape: tuple[int, ...]) -> np.ndarray:
        return np.ndarray(shape, np.uint8, self.memory, offset)

    def mark(self, offset: int, progress: Progress) -> None:
        self._progress[offset // mmap.PAGESIZE] = progress

    def progress(self, offset: int) -> Progress:
        return Progress(self._progress[offset // mmap.PAGESIZE])


class SharedCounters:
    """Totals over all workers. Each worker writes its own share of a total, and reads everyone's."""

    def __init__(self, workers: int, totals: int = 1) -> None:
        self._workers = workers
        self._shares = memoryview(mmap.mmap(-1, 8 * workers * totals)).cast("q")

    def total(self, which: int = 0) -> int:
        return sum(self._shares[which * self._workers : (which + 1) * self._workers])

    def take(self, worker: int, amount: int, limit: int, which: int = 0) -> bool:
        """Add to a total, unless that would pass the limit. Writing first makes two racing workers see each other."""
        self._shares[which * self._workers + worker] += amount
        if self.total(which) <= limit:
            return True
        self.give_back(worker, amount, which)
        return False

    def give_back(self, worker: int, amount: int, which: int = 0) -> None:
        self._shares[which * self._workers + worker] -= amount

    def clear(self, worker: int) -> None:
        """Forget what a dead worker held."""
        for index in range(worker, len(self._shares), self._workers):
            self._shares[index] = 0


class SharedRecord:
    """One value, which a process leaves for the one that replaces it. A write that is cut short changes nothing."""

    def __init__(self, most_bytes: int) -> None:
        self._copies = [mmap.mmap(-1, most_bytes) for _ in range(2)]
        self._writes = memoryview(mmap.mmap(-1, 8)).cast("q")

    def read(self) -> Any:
        """None before the first write."""
        return pickle.loads(self._copies[self._writes[0] % 2]) if self._writes[0] else None

    def write(self, value: object) -> None:
        data = pickle.dumps(value)
        self._copies[(self._writes[0] + 1) % 2][: len(data)] = data
        self._writes[0] += 1


class CrashQuarantine:
    """The requests that were running when an engine died, by fingerprint.

    Such a suspect that comes again runs alone. If the engine dies then too, the request is the cause, and is refused.
    """

    SLOTS = 4096
    SECONDS = 3600  # how long a death is remembered

    def __init__(self) -> None:
        row = np.dtype([("fingerprint", np.uint64), ("progress", np.int64), ("until", np.float64)])
        self._rows = np.ndarray(self.SLOTS, row, mmap.mmap(-1, self.SLOTS * row.itemsize))
        self._latest = memoryview(mmap.mmap(-1, 8)).cast("d")

    @staticmethod
    def fingerprint(image: bytes, rest: object) -> int:
        digest = hashlib.sha256(image)
        digest.update(repr(rest).encode())
        return int.from_bytes(digest.digest()[:8])

    def __bool__(self) -> bool:
        """Whether there may be any, so that a healthy server computes no fingerprints."""
        return time.monotonic() < self._latest[0]

    def note(self, fingerprint: int, progress: Progress) -> None:
        until = time.monotonic() + self.SECONDS
        self._latest[0] = until
        self._rows[fingerprint % self.SLOTS] = fingerprint, progress, until

    def record(self, fingerprint: int) -> Progress:
        """How the request was running at its last death; WAITING if it has a clean record."""
        known, progress, until = self._rows[fingerprint % self.SLOTS].item()
        return Progress(progress) if known == fingerprint and time.monotonic() < until else Progress.WAITING

    def acquit(self, fingerprint: int) -> None:
        self._rows[fingerprint % self.SLOTS] = 0, 0, 0
