"""The one scheduler: it queues requests, forms their batches, and recovers from a batch that fails.

It has no threads. An executor is any thread that calls `next_batch`, `execute` and `finish` in turn.
"""

import itertools
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError, Future
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Protocol, TypeVar

from darkserve.engines.engine import Pixels
from darkserve.errors import DarkserveError, DeviceError, DeviceMemoryError
from darkserve.options import ClassifyOptions, DetectOptions
from darkserve.results import Result
from darkserve.runtime.runner import Job, Runner

T = TypeVar("T")
R = TypeVar("R")
_QueueKey = tuple[str, bool]  # the model, and whether its requests are tiled

GPU_EXECUTORS = 3  # one batch is being staged, one runs, and one is being read


@dataclass(eq=False, slots=True)
class Request:
    """One image for one model. The scheduler fills in the fields from `outcome` on."""

    pixels: Pixels
    options: DetectOptions | ClassifyOptions
    model: str = ""
    alone: bool = False  # no other batch may run beside it
    warnings: Sequence[str] = ()  # from decoding; they go into the result
    outcome: Result | Exception | None = None
    started: float = 0.0  # time.monotonic(), as its first batch began
    finished: float = 0.0
    cancelled: bool = False
    outputs: list[Any] = field(default_factory=list)  # of the frames that have run
    weights: object = None  # what gave those

    @property
    def queue(self) -> _QueueKey:
        return self.model, isinstance(self.options, DetectOptions) and self.options.tile is not None


class ModelLease(NamedTuple):
    """Keeps a model on its device."""

    runner: Runner
    release: Callable[[], None]


class Models(Protocol):
    def lease(self, name: str) -> ModelLease | Future[ModelLease]:
        """Never waits. A model that has to come to the device first gives a future."""

    def evict_idle(self) -> bool:
        """Free some device memory, if that needs no waiting."""


@dataclass
class Batch:
    lease: ModelLease | None  # None if its model could not be loaded
    requests: list[Request] = field(default_factory=list)  # those that failed as it was formed too
    parts: list[tuple[Request, Job, range]] = field(default_factory=list)  # each with the frames that run now
    size: int = 0  # in frames


class Scheduler:
    """Each model has a first-come, first-served queue, and a second one for tiled requests.

    The queue that has waited longest for a turn gives the next batch. So a tiled request, which needs many turns,
    holds up other requests for one batch at most.
    """

    def __init__(self, models: Models, wake: Callable[[], object] = lambda: None) -> None:
        """`wake` is called when `next_batch` may have work again though nothing was submitted."""
        self._models, self._wake = models, wake
        self._lock = threading.RLock()
        self._queues: dict[_QueueKey, OrderedDict[Request, None]] = {}  # none is empty
        self._last_turn: dict[_QueueKey, int] = {}
        self._turns = itertools.count()
        self._arriving: dict[str, Future[ModelLease]] = {}
        self._exclusive = False  # a request runs alone
        self._held_back = False  # `next_batch` has refused work for the sake of such a request
        self.running = 0  # batches

    @property
    def queued(self) -> int:
        """Requests."""
        with self._lock:
            return sum(map(len, self._queues.values()))

    def submit(self, request: Request) -> None:
        with self._lock:
            if (key := request.queue) not in self._queues:
                self._queues[key] = OrderedDict()
            self._queues[key][request] = None

    def cancel(self, request: Request) -> bool:
        """True if that has ended it. A request that is running ends with its batch."""
        with self._lock:
            request.cancelled = True
            if request not in (queue := self._queues.get(request.queue, OrderedDict())):
                return False
            del queue[request]
            if not queue:
                del self._queues[request.queue]
            request.outcome = CancelledError()
            return True

    def next_batch(self) -> Batch | None:
        """Never waits, and makes no call to a device."""
        with self._lock:
            self._release_unwanted()
            for key in sorted(self._queues, key=lambda key: self._last_turn.get(key, -1)):
                alone = next(iter(self._queues[key])).alone
                if self._exclusive or (alone and self.running):
                    self._held_back = True
                    return None
                if batch := self._form(key):
                    self._last_turn[key], self._exclusive = next(self._turns), alone
                    self.running += 1
                    return batch
            return None

    def execute(self, batch: Batch) -> None:
        """Gives each request its outcome, unless it has tiles left. Raises only if the device has failed."""
        if batch.lease is None:
            return
        runner, started = batch.lease.runner, time.monotonic()
        frames = [(job, k) for _, job, span in batch.parts for k in span]
        outputs, complete = self._halving(runner.infer, frames), []
        position, failed = 0, any(isinstance(output, Exception) for output in outputs)
        for request, job, span in batch.parts:
            own = outputs[position : (position := position + len(span))]
            request.started = request.started or started
            if failed and (failures := [output for output in own if isinstance(output, Exception)]):
                request.outcome = failures[0]
            elif span.stop == len(job.frames):
                complete.append((request, (job, request.outputs + own)))
            else:
                request.outputs += own
        results, finished = self._halving(runner.results, [done for _, done in complete]), time.monotonic()
        for (request, _), result in zip(complete, results, strict=True):
            if request.warnings and isinstance(result, Result):
                result = replace(result, warnings=tuple(request.warnings))
            request.finished = finished
            request.outcome = result

    def finish(self, batch: Batch) -> list[Request]:
        """Ends a batch, and gives its requests that have an outcome. The others go back to the head of their queue."""
        with self._lock:
            wake, self._held_back, self._exclusive = self._held_back, False, False
            self.running -= 1
            for request in reversed(batch.requests):
                if request.outcome is None and request.cancelled:
                    request.outcome = CancelledError()
                elif request.outcome is None:
                    self.submit(request)
                    self._queues[request.queue].move_to_end(request, last=False)
                    wake = True
            ended = [request for request in batch.requests if request.outcome is not None]
        if batch.lease:
            batch.lease.release()
        if wake:
            self._wake()
        return ended

    def _release_unwanted(self) -> None:
        """The leases on models that have arrived after all their requests were cancelled."""
        for name, future in list(self._arriving.items()):
            if future.done() and (name, False) not in self._queues and (name, True) not in self._queues:
                del self._arriving[name]
                if isinstance(lease := _lease_or_refusal(future), ModelLease):
                    lease.release()

    def _form(self, key: _QueueKey) -> Batch | None:
        """None while the model is on its way to the device."""
        name = key[0]
        if name not in self._arriving:
            if isinstance(lease := self._models.lease(name), ModelLease):
                return self._fill(lease, key)
            self._arriving[name] = lease
            lease.add_done_callback(lambda _: self._wake())
        if not self._arriving[name].done():
            return None
        if isinstance(arrived := _lease_or_refusal(self._arriving.pop(name)), ModelLease):
            return self._fill(arrived, key)
        refused = Batch(None, list(self._queues.pop(key)))
        for request in refused.requests:
            request.outcome = arrived
        return refused

    def _fill(self, lease: ModelLease, key: _QueueKey) -> Batch:
        batch, queue, runner = Batch(lease), self._queues[key], lease.runner
        weights = runner.version, runner.input_size, runner.labels.names
        while queue and batch.size < runner.max_batch:
            if batch.requests and (batch.requests[0].alone or next(iter(queue)).alone):
                break
            request, _ = queue.popitem(last=False)
            batch.requests.append(request)
            try:
                job = runner.job(request.pixels, request.options)
            except Exception as error:
                request.outcome = error
                continue
            if request.weights != weights:  # one version gives the whole answer, so after a reload it starts again
                request.weights, request.outputs = weights, []
            first = len(request.outputs)
            span = range(first, min(len(job.frames), first + runner.max_batch - batch.size))
            batch.parts.append((request, job, span))
            batch.size += len(span)
        if not queue:
            del self._queues[key]
        return batch

    def _halving(self, run: Callable[[Sequence[T]], Sequence[R]], items: Sequence[T]) -> list[R | Exception]:
        """Work that fails is halved, until it fits in memory or the item at fault fails alone."""
        failure: Exception
        try:
            return list(run(items)) if items else []
        except Exception as error:
            if is_fatal(error):
                raise
            failure = error
        if isinstance(failure, DeviceMemoryError) and self._models.evict_idle():
            return self._halving(run, items)
        if len(items) == 1:
            return [failure]
        del failure  # its traceback holds what the failed call had allocated
        half = len(items) // 2
        return self._halving(run, items[:half]) + self._halving(run, items[half:])


def is_fatal(error: Exception) -> bool:
    """Whether the device is lost, so that no later call can work."""
    return isinstance(error, DeviceError) and not isinstance(error, DeviceMemoryError)


def _lease_or_refusal(future: Future[ModelLease]) -> ModelLease | DarkserveError:
    try:
        return future.result()
    except DarkserveError as error:
        if is_fatal(error):
            raise
        return error
