"""Queues requests, and decides which of them make the next batch.

It has no threads and no lock, never waits, and makes no call to a device. The executor drives it.
"""

import itertools
import math
import time
from collections import OrderedDict
from collections.abc import Callable, Iterable
from concurrent.futures import CancelledError, Future
from typing import Literal, Protocol

from darkserve.errors import DarkserveError
from darkserve.options import ModelKey
from darkserve.runtime.batch import Batch, ModelLease, is_fatal
from darkserve.runtime.request import Request

_Kind = Literal["plain", "tiled", "first stage", "crops"]
_QueueKey = tuple[ModelKey, _Kind, bool]  # the last is `Request.live`

# Requests whose crops may wait for one model before their first model pauses. Each holds its image on the device.
MOST_WAITING = 32


class Models(Protocol):
    """The models of one device."""

    @property
    def concurrency(self) -> int:
        """How many batches may run at once."""

    def lease(self, name: ModelKey) -> ModelLease | Future[ModelLease]:
        """Never waits. A model that has to come to the device first gives a future."""

    def evict_idle(self) -> bool:
        """Frees some device memory, if that needs no waiting."""


class _Queue(OrderedDict[Request, None]):
    due = math.inf  # time.monotonic(), from which a batch that is not full may start

    @property
    def head(self) -> Request:
        return next(iter(self))


class Scheduler:
    """Each model has a first-come, first-served queue for each kind of request.

    The queue that has waited longest for a turn gives the next batch. So tiles or crops, which need many turns, hold up
    other requests for one batch at most. No lease is held between a request's two stages, so its two models need not
    be on the device together.
    """

    def __init__(self, models: Models, on_arrival: Callable[[], object]) -> None:
        """`on_arrival` is called, from any thread, when a model that was away has come to the device."""
        self._models = models
        self._on_arrival = on_arrival
        self._queues: dict[_QueueKey, _Queue] = {}  # none is empty
        self._last_turn: dict[_QueueKey, int] = {}
        self._turns = itertools.count()
        self._last_start = 0.0  # of a batch
        self._arriving: dict[ModelKey, Future[ModelLease]] = {}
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
            if key[1] == "first stage" and self._must_pause(key):
                continue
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

    def _must_pause(self, key: _QueueKey) -> bool:
        """A model that is arriving comes with a lease. Only a batch ends that, and the second model may wait for it."""
        head = self._queues[key].head
        waiting = self._queues.get((head.options.then, "crops", head.live), ())
        return len(waiting) >= MOST_WAITING and head.model not in self._arriving

    def finish(self, batch: Batch) -> list[Request]:
        """Ends a batch, and gives its requests that have an outcome.

        The others go back to the head of their queue, or on to the end of their second model's.
        """
        self._exclusive = False
        self.running -= 1
        for request in batch.went_on:
            request.model = request.options.then
        unfinished = [request for request in batch.requests if request.outcome is None]
        for request in unfinished:
            self._queue_again(request)
        for request in reversed(unfinished):
            if request.outcome is None and request not in batch.went_on:
                self._queues[_key_of(request)].move_to_end(request, last=False)
        if not self._queues:
            self._forget_second_models()
        if batch.lease:
            batch.lease.release()
        return [request for request in batch.requests if request.outcome is not None]

    def _queue_again(self, request: Request) -> None:
        if request.cancelled:
            request.outcome = CancelledError()
        else:
            self._queue(_key_of(request), due=0)[request] = None

    def _queue(self, key: _QueueKey, due: float) -> _Queue:
        if key not in self._queues:
            self._queues[key] = _Queue()
        queue = self._queues[key]
        queue.due = min(queue.due, due)
        return queue

    def _forget_second_models(self) -> None:
        """A program's are keys themselves, which would keep them alive. Named models keep their turns."""
        for key in [key for key in self._last_turn if not isinstance(key[0], str)]:
            del self._last_turn[key]

    def _release_unwanted(self) -> None:
        """Releases the models that have arrived after all their requests were cancelled."""
        for name, future in list(self._arriving.items()):
            if future.done() and not any(key[0] == name for key in self._queues):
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

    def _lease(self, name: ModelKey) -> ModelLease | DarkserveError | None:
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
    return request.model, _kind_of(request), request.live


def _kind_of(request: Request) -> _Kind:
    options = request.options
    if options.then:
        return "crops" if request.first else "first stage"
    return "plain" if options.tile is None else "tiled"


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
