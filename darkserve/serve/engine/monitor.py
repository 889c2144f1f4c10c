"""Watches an engine's batches, so that a hang is noticed and a crash can be traced to its requests."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from darkserve.runtime.batch import Batch
from darkserve.serve.engine.peer import PeerRequest
from darkserve.serve.ipc.memory import Progress
from darkserve.serve.metrics import Metrics

PROGRESS_CPU_SECONDS = 0.2
LONGEST_BATCH_SECONDS = 1800  # after this, using the CPU is an endless loop and no longer progress


class _Work(NamedTuple):
    """One thread's batch or reply."""

    cpu_clock: int
    started: float
    computes: bool  # its CPU time counts as progress. A wait for a GPU spins, so it does not.


class EngineMonitor:
    def __init__(self, metrics: Metrics, fail: Callable[[Exception], None]) -> None:
        self.fail = fail
        self._metrics = metrics
        self._under_way: set[_Work] = set()
        self._cpu_seconds: dict[_Work, float] = {}  # as of the last progress

    @contextmanager
    def running(self, batch: Batch) -> Iterator[None]:
        """If the batch fails, its requests stay marked as running."""
        requests = [request for request in batch.requests if isinstance(request, PeerRequest)]
        for request in requests:
            request.arena.mark(request.offset, Progress.ALONE if request.alone else Progress.IN_BATCH)
        on_host = batch.lease is not None and batch.lease.runner.engine.gpu_index is None
        with self.watching(computes=on_host):
            yield
        for request in requests:  # a crash from here on may lose their results, but is not their doing
            request.arena.mark(request.offset, Progress.WAITING)
        if batch.lease and batch.frames:
            self._metrics.record("batch_size", batch.lease.runner.name, value=len(batch.frames))

    @contextmanager
    def watching(self, computes: bool = False) -> Iterator[None]:
        """The engine is hung if this block does not end."""
        work = _Work(_own_cpu_clock(), time.monotonic(), computes)
        self._under_way.add(work)
        try:
            yield
        finally:
            self._under_way.discard(work)

    def has_progressed(self) -> bool:
        """Whether all the work that was under way at the last True has since ended or computed."""
        cpu_seconds = {work: _read(work.cpu_clock) for work in self._under_way.copy()}
        for work in cpu_seconds.keys() & self._cpu_seconds.keys():
            computing = work.computes and cpu_seconds[work] > self._cpu_seconds[work] + PROGRESS_CPU_SECONDS
            if not computing or time.monotonic() > work.started + LONGEST_BATCH_SECONDS:
                return False
        self._cpu_seconds = cpu_seconds
        return True


def _own_cpu_clock() -> int:
    if hasattr(time, "pthread_getcpuclockid"):
        return time.pthread_getcpuclockid(threading.get_ident())
    return time.CLOCK_PROCESS_CPUTIME_ID  # macOS has only the process's


def _read(clock: int) -> float:
    try:
        return time.clock_gettime(clock)
    except OSError:  # its thread has just ended
        return 0.0
