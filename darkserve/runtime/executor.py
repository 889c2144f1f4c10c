"""The one executor, for Python, the commands and the server: it runs the scheduler's batches.

A thread that waits for its requests runs batches itself, so a lone call changes no threads. The executor's own threads
run the rest. They start when they are needed, and one at a time waits at the inbox for work.
"""

import math
import threading
import time
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from itertools import groupby
from typing import Protocol

from darkserve.runtime.batch import Batch
from darkserve.runtime.request import OnDone, Request, follow_up
from darkserve.runtime.scheduler import Models, Scheduler

IDLE_SECONDS = 0.1  # then a thread ends, so that it keeps neither the model nor the program alive
MOST_THREADS = 4  # of its own, since each batch that runs on the CPU takes memory for its activations


class Inbox(Protocol):
    """Where an idle thread waits, and where requests from other processes come in."""

    def receive(self, timeout: float | None) -> Sequence[Request]:
        """The requests that have come. It waits for some, for `wake` or for the timeout, whichever is first."""

    def wake(self) -> None:
        """Ends the `receive` that is waiting, or else the next one."""


class Monitor(Protocol):
    """Watches an executor whose process is restarted if it fails."""

    def running(self, batch: Batch) -> AbstractContextManager[object]:
        """Is entered for as long as the batch runs."""

    def fail(self, error: Exception) -> None:
        """The executor has stopped, and leaves its requests unanswered."""


class Executor:
    def __init__(self, models: Models, inbox: Inbox | None = None, monitor: Monitor | None = None) -> None:
        """With an inbox, call `start`. With no monitor, a device's failure is the outcome of its batch's requests."""
        self._models = models
        self._inbox = inbox or _EmptyInbox()
        self._monitor = monitor
        self._scheduler = Scheduler(models, self._inbox.wake)
        self._at_inbox = threading.Lock()
        self._lock = threading.Lock()  # for the scheduler, and all below
        self._threads: set[threading.Thread] = set()
        self._idle_threads = 0
        self._listening = False  # a thread must always be at the inbox, unless all are busy
        self._last_busy = 0.0
        self._asleep_until: float | None = None  # while a thread waits at the inbox
        self._stopped = False

    def start(self) -> None:
        """Serves the inbox until `stop`."""
        with self._lock:
            self._listening = True
            self._add_thread()

    def stop(self, timeout: float) -> bool:
        """Starts no more batches, and waits for its threads to end. False if one is still busy after the timeout."""
        self._halt()
        threads = list(self._threads)
        for thread in threads:
            thread.join(timeout)
        return not any(thread.is_alive() for thread in threads)

    def submit(self, requests: Sequence[Request]) -> None:
        """Returns at once. Each request's `on_done` is called later, on the thread that ran its last batch."""
        with self._lock:
            self._scheduler.submit(requests)
            self._call_thread()

    def run(self, requests: Sequence[Request], batch_interval: float = 0) -> None:
        """Returns once each request has its outcome.

        batch_interval: start a batch that is not full no sooner than this many seconds after the last one.
        """
        if not requests:
            return
        countdown = _Countdown(len(requests))
        on_done = countdown.count
        for request in requests:
            request.on_done = on_done
        try:
            self._run_what_can_start(requests, batch_interval)
            countdown.wait()
        except BaseException as error:  # such as Ctrl-C
            self._abandon(requests, error)
            raise

    def begin(self, requests: Sequence[Request], batch_interval: float) -> None:
        """As `run`, but it returns where that would wait. Each request's `on_done` is called, even if this raises."""
        try:
            self._run_what_can_start(requests, batch_interval)
        except BaseException as error:
            self._abandon(requests, error)
            raise

    def _abandon(self, requests: Sequence[Request], error: BaseException) -> None:
        self.cancel(requests, error if isinstance(error, Exception) else None)
        self._hand_over()

    def _run_what_can_start(self, requests: Sequence[Request], batch_interval: float) -> None:
        with self._lock:
            self._scheduler.submit(requests, batch_interval)
        for request in requests:
            while request.outcome is None:
                batch = self._batch_for_caller()
                if batch is None:
                    return
                self._run_batch(batch)
        self._hand_over()

    def cancel(self, requests: Sequence[Request], error: Exception | None = None) -> None:
        """Those that are queued end now, with `error` or CancelledError. One that is running ends with its batch."""
        with self._lock:
            ended = [request for request in requests if self._scheduler.cancel(request)]
        for request in ended:
            request.outcome = error or request.outcome
        _report(ended)

    def _batch_for_caller(self) -> Batch | None:
        """None once the executor's own threads have been left with the caller's requests."""
        with self._lock:
            batch = self._scheduler.next_batch()
            # Waking a thread for each frame of a hundred cameras would take longer than their batch.
            wakes_in_time = self._asleep_until is not None and self._asleep_until <= self._scheduler.next_due < math.inf
            if batch is None and not wakes_in_time:
                self._call_thread()
            return batch

    def _hand_over(self) -> None:
        """Leaves what has queued meanwhile to the executor's own threads."""
        with self._lock:
            self._call_thread()

    def _run_batch(self, batch: Batch) -> None:
        try:
            with self._monitor.running(batch) if self._monitor else nullcontext():
                batch.run(self._models.evict_idle)
        except Exception as error:
            if self._monitor:
                self._fail(error)
            else:
                batch.fail(error)
        finally:  # after Ctrl-C too: other callers' requests go back to the queue
            with self._lock:
                ended = self._scheduler.finish(batch)
            _report(ended)

    def _call_thread(self) -> None:
        """Makes sure that a thread looks at the queue. While no batch can start, the next to end calls this again."""
        if not self._scheduler.queued or self._scheduler.running >= self._models.concurrency:
            return
        if self._asleep_until is None:
            self._add_thread()
        else:
            self._asleep_until = None
            self._inbox.wake()

    def _add_thread(self) -> None:
        """Starts a thread, unless one is idle or there are enough."""
        if self._idle_threads or self._stopped or len(self._threads) >= min(self._models.concurrency, MOST_THREADS):
            return
        thread = threading.Thread(target=self._work, name="darkserve-executor", daemon=self._listening)
        try:
            thread.start()
        except RuntimeError:  # the system allows no more, so those that there are must do
            if not self._threads:
                raise
            return
        self._threads.add(thread)
        self._idle_threads += 1

    def _work(self) -> None:
        try:
            while batch := self._wait_for_batch():
                try:
                    self._run_batch(batch)
                finally:
                    self._become_idle()
                del batch  # or its images would stay in memory while this thread waits
        except Exception as error:
            self._fail(error)

    def _become_idle(self) -> None:
        with self._lock:
            self._idle_threads += 1
            self._last_busy = time.monotonic()
            self._call_thread()

    def _wait_for_batch(self) -> Batch | None:
        """None when this thread should end."""
        with self._at_inbox:
            with self._lock:
                has_backlog = bool(self._scheduler.queued)
            arrived = self._inbox.receive(0) if has_backlog else ()  # to fill the next batch, and drop the cancelled
            while True:
                with self._lock:
                    self._asleep_until = None
                    self._scheduler.submit(arrived)
                    batch = None if self._stopped else self._scheduler.next_batch()
                    wake_at = None if batch else self._next_wake()
                    if wake_at is None:
                        self._leave_inbox(ending=batch is None)
                        return batch
                    self._asleep_until = wake_at
                arrived = self._inbox.receive(None if wake_at == math.inf else max(0, wake_at - time.monotonic()))

    def _next_wake(self) -> float | None:
        """Until when a thread with no batch waits. None if it should end."""
        if self._stopped:
            return None
        if self._listening or self._scheduler.next_due < math.inf:
            return self._scheduler.next_due
        end = self._last_busy + IDLE_SECONDS
        return end if time.monotonic() < end else None

    def _leave_inbox(self, ending: bool) -> None:
        self._idle_threads -= 1
        if ending:
            self._threads.remove(threading.current_thread())
        elif self._listening or self._scheduler.queued:
            self._add_thread()

    def _fail(self, error: Exception) -> None:
        self._halt()
        if not self._monitor:
            raise error
        self._monitor.fail(error)

    def _halt(self) -> None:
        with self._lock:
            self._stopped = True
        self._inbox.wake()


def _report(ended: list[Request]) -> None:
    for request in ended:
        request.image = None  # which frees its place on the device
    follow_up(ended)
    by_callback: dict[OnDone | None, list[Request]] = {}
    for on_done, group in groupby(ended, lambda request: request.on_done):
        by_callback.setdefault(on_done, []).extend(group)
    for on_done, requests in by_callback.items():
        if on_done:
            on_done(requests)


class _Countdown:
    """Lets one thread wait until a number of requests have ended."""

    def __init__(self, count: int) -> None:
        self._remaining = count
        self._counting = threading.Lock()
        self._unfinished = threading.Lock()  # an Event takes ten times as long to make
        self._unfinished.acquire()

    def count(self, requests: list[Request]) -> None:
        with self._counting:
            self._remaining -= len(requests)
            if not self._remaining:
                self._unfinished.release()

    def wait(self) -> None:
        self._unfinished.acquire()


class _EmptyInbox:
    """For an executor whose requests all come from its own process."""

    def __init__(self) -> None:
        self._woken = threading.Event()

    def receive(self, timeout: float | None) -> Sequence[Request]:
        self._woken.wait(timeout)
        self._woken.clear()
        return ()

    def wake(self) -> None:
        self._woken.set()
