"""What `benchmarks.cameras` measures with: the frames that come, and the cores and memory that they take."""

import re
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import suppress
from http.client import HTTPException
from typing import NamedTuple

import numpy as np
import psutil

from benchmarks.camera_source import RATE

# Parsing whole lines would not keep up.
_PLACE = re.compile(rb'"source":"([^"]*)".*?"frame":(\d+).*?"timestamp":([\d.]+)')


class Frame(NamedTuple):
    source: bytes
    number: int
    read_at: float  # time.time()
    delay: float  # since its arrival


class FrameLog:
    """Reads lines of `--json` or /events on a thread, until they end."""

    def __init__(self, lines: Iterable[bytes]) -> None:
        self.frames: list[Frame] = []
        self.newest: dict[bytes, Frame] = {}
        self._reader = threading.Thread(target=self._read, args=(lines,), daemon=True)
        self._reader.start()

    def _read(self, lines: Iterable[bytes]) -> None:
        with suppress(OSError, ValueError, HTTPException):  # the program has been ended
            for line in lines:
                now = time.time()
                source, number, arrived = _PLACE.search(line).groups()
                frame = Frame(source, int(number), now, now - float(arrived))
                self.frames.append(frame)
                self.newest[source] = frame

    def join(self) -> None:
        self._reader.join(10)

    def wait_for(self, condition: Callable[[], object]) -> None:
        """The row's time limit bounds this."""
        while not condition():
            if not self._reader.is_alive():
                raise RuntimeError(f"the results have ended, after frames of {len(self.newest)} cameras")
            time.sleep(0.05)

    def between(self, start: float, end: float) -> list[Frame]:
        return [frame for frame in self.frames if start <= frame.read_at < end]

    def summary(self, start: float, end: float) -> str:
        frames = self.between(start, end)
        if len(frames) < 10:
            return f"{len(frames)} frames ran"
        counts = Counter(frame.source for frame in frames)
        ms = 1000 * np.array([frame.delay for frame in frames])
        first, *_, last = map(np.median, np.array_split(ms, 5))
        slowest = min(counts[source] for source in self.newest) / max(counts.values())
        return (
            f"{len(frames) / (len(self.newest) * RATE * (end - start)):.1%} of frames run; "
            f"p99 {np.percentile(ms, 99):,.0f} ms; median {first:,.0f} ms in the first fifth, {last:,.0f} in the last; "
            f"the slowest camera gets {slowest:.0%} of the fastest"
        )


class Usage:
    """Of a process and its children, from now until `summary`."""

    def __init__(self, pid: int) -> None:
        parent = psutil.Process(pid)
        self._family = [parent, *parent.children(recursive=True)]
        self._rss = sum(process.memory_info().rss for process in self._family)
        self._busy = [_busy_seconds(process) for process in self._family]
        self.start = time.time()

    def summary(self, roles: dict[int, str]) -> str:
        """The totals, and then a line for each process. RSS counts a shared page in each process, and PSS once."""
        seconds = time.time() - self.start
        cores = [(_busy_seconds(each) - busy) / seconds for each, busy in zip(self._family, self._busy, strict=True)]
        maps = [process.memory_maps() for process in self._family]
        rss = sum(region.rss for regions in maps for region in regions)
        pss = sum(region.pss for regions in maps for region in regions)
        lines = [
            f"{sum(cores):.1f} cores; RSS {self._rss / 1e6:,.0f} MB, then {rss / 1e6:,.0f}; PSS {pss / 1e6:,.0f} MB"
        ]
        for process, used, regions in zip(self._family, cores, maps, strict=True):
            kinds: Counter[str] = Counter()
            for region in regions:
                kinds["libraries" if ".so" in region.path else region.path] += region.rss
            largest = ", ".join(f"{path} {size / 1e6:,.0f}" for path, size in kinds.most_common(5) if size > 5e6)
            role = roles.get(process.pid, "parent" if process is self._family[0] else "child")
            threads = process.num_threads()
            lines.append(f"    {role}: {used:.2f} cores, {threads} threads, {kinds.total() / 1e6:,.0f} MB: {largest}")
        return "\n".join(lines)


def _busy_seconds(process: psutil.Process) -> float:
    return sum(process.cpu_times()[:2])
