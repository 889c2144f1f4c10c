"""The scheduler inside a program: the threads that ask are its executors."""

import threading
import time
from collections.abc import Sequence

from darkserve.engines.engine import DevicePixels
from darkserve.media.decode import ImageSource, decode
from darkserve.options import ClassifyOptions, DetectOptions
from darkserve.runtime.runner import Runner
from darkserve.runtime.scheduler import GPU_EXECUTORS, Batch, ModelLease, Request, Scheduler
from darkserve.system.resources import usable_cores


class LocalScheduler:
    """For one model. A lone call runs on its caller's thread, and calls that overlap share batches."""

    def __init__(self, runner: Runner) -> None:
        self._runner, self._scheduler = runner, Scheduler(_Resident(runner))
        self._executors = GPU_EXECUTORS if runner.engine.device.startswith("cuda") else max(2, usable_cores())
        self._lock = threading.RLock()
        self._waiting: dict[threading.Condition, Sequence[Request]] = {}
        self._last_start = 0.0  # of a batch
        self._timing = False  # a waiting thread will wake by itself when the next batch is due

    def request(
        self,
        image: ImageSource | DevicePixels,
        options: DetectOptions | ClassifyOptions,
        *,
        bgr: bool = False,
        on_host: bool = False,
    ) -> Request:
        """Decodes on the caller's thread, or leaves a JPEG to the GPU. Tiles are cut from pixels on the host."""
        engine = None if on_host or getattr(options, "tile", None) else self._runner.engine
        warnings: list[str] = []
        pixels = decode(image, self._runner.channels, bgr=bgr, engine=engine, warnings=warnings)
        return Request(pixels, options, warnings=warnings)

    def run(self, requests: Sequence[Request], batch_interval: float = 0) -> None:
        """Returns once each has its `outcome`: a result, or the error that it alone met.

        batch_interval: start a batch that is not full no sooner than this many seconds after the last one.
        """
        with self._runner.in_use():
            try:
                with self._lock:
                    for request in requests:
                        self._scheduler.submit(request)
                while batch := self._wait_for_batch(requests, batch_interval):
                    try:
                        self._scheduler.execute(batch)
                    finally:  # after Ctrl-C too: other threads' requests in it go back to the queue
                        with self._lock:
                            self._scheduler.finish(batch)
                            self._wake()
            except BaseException:
                with self._lock:
                    for request in requests:
                        self._scheduler.cancel(request)
                    self._wake()  # this thread may have been the next executor
                raise

    def _wait_for_batch(self, requests: Sequence[Request], batch_interval: float) -> Batch | None:
        woken = None
        with self._lock:
            while not _answered(requests):
                delay = None
                if self._scheduler.running < self._executors and (queued := self._scheduler.queued):
                    delay = self._last_start + batch_interval - time.monotonic()
                    if (delay <= 0 or queued >= self._runner.max_batch) and (batch := self._scheduler.next_batch()):
                        self._last_start = time.monotonic()
                        return batch
                woken = woken or threading.Condition(self._lock)
                self._wait(woken, requests, None if self._timing else delay)
            if woken:
                self._wake_executor()  # in case this thread was to be it
        return None

    def _wait(self, woken: threading.Condition, requests: Sequence[Request], seconds: float | None) -> None:
        self._waiting[woken] = requests
        self._timing |= seconds is not None
        try:
            woken.wait(seconds)
        finally:
            self._waiting.pop(woken, None)
            self._timing &= seconds is None

    def _wake(self) -> None:
        """Only the threads that can go on. Waking a hundred cameras for each batch would take longer than the batch."""
        for woken in [woken for woken, requests in self._waiting.items() if _answered(requests)]:
            del self._waiting[woken]
            woken.notify()
        self._wake_executor()

    def _wake_executor(self) -> None:
        if self._waiting and self._scheduler.running < self._executors and self._scheduler.queued and not self._timing:
            del self._waiting[woken := next(iter(self._waiting))]
            woken.notify()


def _answered(requests: Sequence[Request]) -> bool:
    return all(request.outcome is not None for request in requests)


class _Resident:
    """A model that never leaves its device."""

    def __init__(self, runner: Runner) -> None:
        self._lease = ModelLease(runner, lambda: None)

    def lease(self, name: str) -> ModelLease:
        return self._lease

    def evict_idle(self) -> bool:
        return False
