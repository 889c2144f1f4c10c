"""Queues requests, and decides which of them make the next batch.

It has no threads and no lock, never waits, and makes no call to a device. The executor drives it.
"""

import itertools
import math
import time
from collections import OrderedDict
from collections.abc import Callable, Iterable
from concurrent.futures import CancelledError, Future
from typing import Protocol

from darkserve.errors import DarkserveError
from darkserve.options import DetectOptions
from darkserve.runtime.batch import Batch, ModelLease, is_fatal
from darkserve.runtime.request import Request

_QueueKey = tuple[str, bool]  # the model, and whether its requests are tiled


class Models(Protocol):
    """The models of one device."""

    @property
    def concurrency(self) -> int:
        """How many batches may run at once."""

    def lease(self, name: str) -> ModelLease | Future[ModelLease]:
        """Never waits. A model that has to come to the device first gives a future."""

    def evict_idle(self) -> bool:
        """Frees some device memory, if that needs no waiting."""


class _Queue(OrderedDict[Request, None]):
    due = math.inf  # time.monotonic(), from which a batch that is not full may start

    @property
    def head(self) -> Request:
        return next(iter(self))


class Scheduler:
    """Each model has a first-come, first-served queue, and a second one for tiled requests.

    The queue that has waited longest for a turn gives the next batch. So a tiled request, which needs many turns,
    holds up other requests for one batch at most.
    """

    def __init__(self, models: Models, on_arrival: Callable[[], object]) -> None:
        """`on_arrival` is called, from any thread, when a model that was away has come to the device."""
        self._models = models
        self._on_arrival = on_arrival
        self._queues: dict[_QueueKey, _Queue] = {}  # none is empty
        self._last_turn: dict[_QueueKey, int] = {}
        self._turns = itertools.count()
        self._last_start = 0.0  # of a batch
        self._arriving: dict[str, Future[ModelLease]] = {}
        self._exclusive = False  # a request runs alone
        self.running = 0  # batches
        self.next_due = math.inf  # after `next_batch` gave None: when it will give one with no new request

    @property
    def queued(self) -> int:
        """Requests."""
        return sum(map(len, self._queues.values()))

    def submit(self, requests: Iterable[Request], batch_interval: float = 0) -> None:
        """batch_interval: they may wait for a fuller batch, until this many seconds after the last one started."""
        due = self._last_start + batch_interval
        for key, group in itertools.groupby(requests, _key_of):
            queue = self._queue(key, due)
            for request in group:
                queue[request] = None

    def cancel(self, request: Request) -> bool:
        """True if that has ended it. A request that is running ends with its batch."""
        request.cancelled = True
        key = _key_of(request)
        if request not in self._queues.get(key, ()):
            return False
        del self._queues[key][request]
        if not self._queues[key]:
            del self._queues[key]
        request.outcome = CancelledError()
        return True

    def next_batch(self) -> Batch | None:
        self.next_due = math.inf
        self._release_unwanted()
        if self._exclusive or self.running >= self._models.concurrency:
            return None
        for key in sorted(self._queues, key=lambda key: self._last_turn.get(key, -1)):
            alone = self._queues[key].head.alone
            if alone and self.running:
                return None
            batch = self._form(key)
            if batch:
                self._last_turn[key] = next(self._turns)
                self._last_start = time.monotonic()
                self._exclusive = alone
                self.running += 1
                return batch
        return None

    def finish(self, batch: Batch) -> list[Request]:
        """Ends a batch, and gives its requests that have an outcome. The others go back to the head of their queue."""
        self._exclusive = False
        self.running -= 1
        for request in reversed(batch.requests):
            if request.outcome is None:
                self._put_back(request)
        if batch.lease:
            batch.lease.release()
        return [request for request in batch.requests if request.outcome is not None]

    def _put_back(self, request: Request) -> None:
        if request.cancelled:
            request.outcome = CancelledError()
            return
        queue = self._queue(_key_of(request), due=0)
        queue[request] = None
        queue.move_to_end(request, last=False)

    def _queue(self, key: _QueueKey, due: float) -> _Queue:
        if key not in self._queues:
            self._queues[key] = _Queue()
        queue = self._queues[key]
        queue.due = min(queue.due, due)
        return queue

    def _release_unwanted(self) -> None:
        """Releases the models that have arrived after all their requests were cancelled."""
        for name, future in list(self._arriving.items()):
            if future.done() and (name, False) not in self._queues and (name, True) not in self._queues:
                del self._arriving[name]
                lease = _lease_or_refusal(future)
                if isinstance(lease, ModelLease):
                    lease.release()

    def _form(self, key: _QueueKey) -> Batch | None:
        """None while the model is on its way to the device, or the queue may wait for more requests."""
        lease = self._lease(key[0])
        if lease is None:
            return None
        if isinstance(lease, DarkserveError):
            refused = Batch(None)
            refused.requests += self._queues.pop(key)
            refused.fail(lease)
            return refused
        queue = self._queues[key]
        if len(queue) < lease.runner.max_batch and time.monotonic() < queue.due:
            self.next_due = min(self.next_due, queue.due)
            lease.release()
            return None
        batch = _fill(lease, queue)
        if not queue:
            del self._queues[key]
        return batch

    def _lease(self, name: str) -> ModelLease | DarkserveError | None:
        """None while the model is on its way to the device."""
        if name not in self._arriving:
            lease = self._models.lease(name)
            if isinstance(lease, ModelLease):
                return lease
            self._arriving[name] = lease
            lease.add_done_callback(lambda _: self._on_arrival())
        if not self._arriving[name].done():
            return None
        return _lease_or_refusal(self._arriving.pop(name))


def _key_of(request: Request) -> _QueueKey:
    options = request.options
    return request.model, type(options) is DetectOptions and options.tile is not None


def _fill(lease: ModelLease, queue: _Queue) -> Batch:
    batch = Batch(lease)
    runner = lease.runner
    for request in queue:
        if request.alone and batch.requests:
            break
        if request.cancelled:
            request.outcome = CancelledError()
            batch.requests.append(request)
        else:
            batch.add(request, runner)
        if request.alone or len(batch.frames) >= runner.max_batch:
            break
    for request in batch.requests:
        del queue[request]
    return batch


def _lease_or_refusal(future: Future[ModelLease]) -> ModelLease | DarkserveError:
    try:
        return future.result()
    except DarkserveError as error:
        if is_fatal(error):
            raise
        return error
