"""An HTTP worker's way to the models: admit a request, decode its image, and wait for an engine's result."""

import asyncio
import itertools
import logging
import os
import random
import reprlib
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple, TypeVar

from prometheus_client import generate_latest
from prometheus_client.core import GaugeMetricFamily

from darkserve.engines.engine import Pixels
from darkserve.errors import OptionError, WrongTaskError
from darkserve.media.decode import for_device
from darkserve.options import ClassifyOptions, DetectOptions, suggestion
from darkserve.results import Result
from darkserve.serve.errors import DeadlineError, NotReadyError, OverloadedError, QuarantinedError, UnknownModelError
from darkserve.serve.ipc.memory import Progress
from darkserve.serve.ipc.messages import InferenceRequest, ModelStatus, Version
from darkserve.serve.ipc.state import SharedState
from darkserve.serve.metrics import Scrape
from darkserve.serve.worker.client import EngineClient
from darkserve.serve.worker.lease import RequestLease, accounts
from darkserve.system.heap import trim_heap
from darkserve.system.resources import usable_cores

log = logging.getLogger(__name__)

T = TypeVar("T")
Disconnect = Callable[[], Awaitable[object]]  # returns when the client leaves

REST_SECONDS = 2  # with no request for this long, a worker gives back the memory of the last rush
UNWATCHED_SECONDS = 0.05  # how long a request waits before anyone looks whether its client has left


class Reply(NamedTuple):
    result: Result
    pixels: Pixels  # good while the lease is held
    timing_ms: dict[str, float]


class Gateway:
    def __init__(self, shared: SharedState, worker: int) -> None:
        self.settings, self.metrics = shared.settings, shared.metrics["worker", worker]
        self._shared, self._worker = shared, worker
        self._engines = [EngineClient(shared, worker, engine) for engine in range(len(shared.channels))]
        self._threads = ThreadPoolExecutor(max(2, usable_cores() // len(shared.arenas)), "decode")
        self._request_ids = itertools.count()
        self._busy = asyncio.Event()

    @asynccontextmanager
    async def connected(self) -> AsyncIterator[None]:
        jobs = [self._trim_at_rest, *(engine.stay_connected for engine in self._engines)]
        tasks = [asyncio.create_task(_vital(job)) for job in jobs]
        # A worker that joins engines that are up should not begin by saying that they are not.
        with suppress(TimeoutError):
            async with asyncio.timeout(5):
                for engine in self._engines:
                    await engine.heard.wait()
        yield
        for task in tasks:
            task.cancel()

    async def _trim_at_rest(self) -> None:
        while await self._busy.wait():
            while self._busy.is_set():
                self._busy.clear()
                await asyncio.sleep(REST_SECONDS)
            with accounts:
                self._shared.arenas[self._worker].trim()
            trim_heap()

    def check_live(self) -> None:
        """With workers, the supervisor restarts a hung engine. Without, only a restart from outside helps."""
        if not self.settings.workers and self._engines[0].heartbeat.hung:
            raise NotReadyError("The engine hangs. Restart the server")

    def check_ready(self) -> None:
        for engine in self._engines:
            _check_engine(engine)
            for status in engine.models.values():
                if not status.version and (status.required or status.name == engine.status.default):
                    raise _not_loaded(status)
            if not any(status.version for status in engine.models.values()):
                raise NotReadyError("No model is loaded")

    @property
    def device(self) -> str:
        return ",".join(engine.status.device for engine in self._engines)

    @property
    def default_model(self) -> str | None:
        return self._best_engine().status.default

    @property
    def models(self) -> Mapping[str, ModelStatus]:
        return self._best_engine().models

    def _best_engine(self) -> EngineClient:
        for engine in self._engines:  # quicker than a generator, and each request asks several times
            if engine.ready:
                return engine
        return self._engines[0]

    def lease(self) -> RequestLease:
        return RequestLease(self._shared, self._worker)

    def find(self, model: str | None) -> tuple[ModelStatus, Version]:
        """The model that a request means."""
        engine = self._best_engine()
        name = model or engine.status.default
        if (status := engine.models.get(name or "")) and not engine.heartbeat.hung:
            if status.version:
                return status, status.version
            raise _not_loaded(status)
        _check_engine(engine)
        if not engine.models:
            raise NotReadyError("No model is loaded")
        known = ", ".join(sorted(engine.models)[:50])
        if not name:
            raise OptionError(f"This server has no default model, so name one with model=. It has {known}")
        hint = suggestion(name, engine.models) or f" This server has {known}"
        raise UnknownModelError(f"There is no model {reprlib.repr(name)}.{hint}")

    def admit(self, model: ModelStatus, lease: RequestLease | None = None) -> None:
        """The admission check. With no lease it takes no place: a request holds none while its body arrives."""
        queue, size = model.queue, self.settings.queue_size
        if not (lease.join_queue(queue) if lease else self._shared.queues.total(queue) < size):
            raise OverloadedError("This model's queue (--queue-size) is full. Try again soon")

    async def infer(
        self, task: str, model: str | None, image: bytes, given: Mapping, lease: RequestLease, left: Disconnect
    ) -> Reply:
        """What every wire format calls. `given` holds the options as the client wrote them."""
        self._busy.set()
        status, version = self.find(model)
        if version.task != task:
            raise WrongTaskError(f"{status.name} cannot {task}. Use /{version.task}")
        options = version.defaults.updated(given)
        self.admit(status, lease)
        try:
            async with asyncio.timeout(self.settings.deadline) as deadline:
                with _expiring_on_disconnect(left, deadline):
                    return await self._run(status.name, version, image, options, lease)
        except TimeoutError:
            raise DeadlineError(f"There was no answer within --deadline, {self.settings.deadline:g} s") from None

    async def _run(
        self, name: str, version: Version, image: bytes, options: DetectOptions | ClassifyOptions, lease: RequestLease
    ) -> Reply:
        quarantine = self._shared.quarantine
        fingerprint = partial(quarantine.fingerprint, image, (name, version.id, options))
        record = quarantine.record(fingerprint()) if quarantine else Progress.WAITING
        if record == Progress.ALONE:
            raise QuarantinedError("This request has made the engine fail twice, so it is not tried again")

        begun = time.monotonic()
        pixels, jpeg = await self._lay_out(image, version, bool(getattr(options, "tile", None)), lease)
        decoded = time.monotonic()
        number, alone = next(self._request_ids), record == Progress.IN_BATCH
        request = InferenceRequest(number, name, lease.offset, pixels.shape, options, alone, jpeg)
        _, result, started, finished = await self._least_busy_engine(name).infer(request, lease, fingerprint)
        if isinstance(result, Exception):
            raise result

        if record:
            quarantine.acquit(fingerprint())
        if result.precision != version.precision and result.model_version == version.id:
            self.metrics.record("fp16_overflows", name)
        seconds = {"decode": decoded - begun, "queue": started - decoded, "infer": finished - started}
        for stage, taken in seconds.items():
            self.metrics.record("stage_seconds", name, stage, value=taken)
        return Reply(result, pixels, {stage: round(1000 * taken, 3) for stage, taken in seconds.items()})

    async def _lay_out(
        self, image: bytes, version: Version, tiled: bool, lease: RequestLease
    ) -> tuple[Pixels, tuple[int, int] | None]:
        """Puts the pixels in the lease's block or, for a GPU that will decode it, the file."""
        if version.takes_jpeg and not tiled and (jpeg := for_device(image, self.settings.max_pixels)):
            lease.block(jpeg.data.shape)[...] = jpeg.data
            return jpeg, (len(image), jpeg.orientation)
        return await self.in_thread(lease, lease.decode, image, version.input[0]), None

    def _least_busy_engine(self, name: str) -> EngineClient:
        engines = [e for e in self._engines if name in e.models and e.models[name].version and not e.heartbeat.hung]
        if not engines:
            raise NotReadyError(f"{name} is not loaded just now")
        random.shuffle(engines)  # so that a light load is spread too
        return min(engines, key=lambda engine: len(engine.pending))

    async def in_thread(self, lease: RequestLease, work: Callable[..., T], *arguments: object) -> T:
        lease.hold()
        future = self._threads.submit(work, *arguments)
        future.add_done_callback(lambda _: lease.release())
        return await asyncio.wrap_future(future)

    async def scrape(self) -> bytes:
        """The text of /metrics."""

        def gauge(name: str, text: str, *labels: str) -> GaugeMetricFamily:
            gauges.append(GaugeMetricFamily(f"darkserve_{name}", text, labels=labels))
            return gauges[-1]

        gauges: list[GaugeMetricFamily] = []
        gauge("request_bytes", "Bodies and decoded images in flight").add_metric([], self._shared.memory.total())
        depth = gauge("queue_depth", "Requests admitted and not yet answered", "model")
        for name, status in self.models.items():
            depth.add_metric([name], self._shared.queues.total(status.queue))
        ready = gauge("ready", "1 while a device's engine is ready", "device")
        memory = gauge("memory_bytes", "Weights and workspace on a device, and its shadow buffers", "device", "use")
        for engine in self._engines:
            device, models = engine.status.device, engine.models.values()
            ready.add_metric([device], engine.ready)
            memory.add_metric([device, "weights"], sum(status.weight_bytes for status in models))
            memory.add_metric([device, "workspace"], engine.status.workspace_bytes)
            memory.add_metric([device, "shadow"], sum(status.shadow_bytes for status in models))
            memory.add_metric([device, "standby"], engine.status.standby_bytes)
        scrape = Scrape(self._shared.metrics.values(), gauges)
        return await asyncio.wrap_future(self._threads.submit(generate_latest, scrape))


def _check_engine(engine: EngineClient) -> None:
    if not engine.ready:
        state = "hangs" if engine.heartbeat.hung else "is starting or restarting"
        raise NotReadyError(f"The engine for device {engine.status.device} {state}")


def _not_loaded(status: ModelStatus) -> NotReadyError:
    return NotReadyError(f"{status.name} {f'could not be loaded: {status.error}' if status.error else 'is loading'}")


async def _vital(job: Callable[[], Awaitable[None]]) -> None:
    """The worker cannot serve without this task, so its failure ends the process, which is then restarted."""
    try:
        await job()
    except Exception:
        log.exception("A background task failed, so this process ends")
        os._exit(1)


@contextmanager
def _expiring_on_disconnect(left: Disconnect, deadline: asyncio.Timeout) -> Iterator[None]:
    """Most requests are answered before this needs a task."""

    async def watch() -> None:
        await left()
        if not deadline.expired():
            deadline.reschedule(0)

    loop = asyncio.get_running_loop()
    pending: list[Any] = [loop.call_later(UNWATCHED_SECONDS, lambda: pending.append(loop.create_task(watch())))]
    try:
        yield
    finally:
        pending[-1].cancel()
