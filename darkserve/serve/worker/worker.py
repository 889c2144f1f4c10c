"""One HTTP worker's parts, and the background tasks that keep them running."""

import asyncio
import logging
import os
from collections.abc import AsyncIterator, Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, suppress
from typing import Self

from prometheus_client import Metric, generate_latest
from prometheus_client.core import GaugeMetricFamily

from darkserve.serve.errors import NotReadyError
from darkserve.serve.ipc.messages import ModelStatus
from darkserve.serve.ipc.state import SharedState
from darkserve.serve.live_streams import stream_metrics
from darkserve.serve.metrics import Scrape
from darkserve.serve.worker.cameras import CameraClient
from darkserve.serve.worker.engines import Engines
from darkserve.serve.worker.gateway import Gateway
from darkserve.serve.worker.lease import RequestLease, accounts
from darkserve.system.heap import keep_freed_blocks, trim_heap
from darkserve.system.resources import usable_cores
from darkserve.system.version import VERSION

log = logging.getLogger(__name__)

IDLE_SECONDS = 2  # with no request for this long, a worker gives its free memory back to the system


def exit_process() -> None:
    """For a process that something else restarts."""
    os._exit(1)


class Worker:
    def __init__(self, shared: SharedState, index: int, on_failure: Callable[[], object] = exit_process) -> None:
        self._shared = shared
        self._index = index
        self._on_failure = on_failure
        self._failed = False
        self._busy = asyncio.Event()
        self.settings = shared.settings
        self.metrics = shared.metrics["worker", index]
        self.engines = Engines(shared, index)
        self.cameras = CameraClient(shared.coordinator_channel)
        self.threads = ThreadPoolExecutor(max(2, usable_cores() // len(shared.arenas)), "decode")
        self.gateway = Gateway(shared, self.engines, self.threads, self.metrics)

    @asynccontextmanager
    async def running(self) -> AsyncIterator[Self]:
        if self.settings.workers:  # the process is its own
            keep_freed_blocks()
        jobs = [self._trim_when_idle, *(engine.stay_connected for engine in self.engines.clients)]
        if self.settings.cameras:
            jobs.append(self.cameras.stay_connected)
        tasks = [asyncio.create_task(self._run_vital(job)) for job in jobs]
        try:
            await self.engines.wait_for_status()
            yield self
        finally:
            for task in tasks:
                task.cancel()
            self.threads.shutdown(wait=False)

    def fail(self) -> None:
        """Says that only a restart of the process can help. Any thread may call it."""
        self._failed = True
        self._on_failure()

    def check_live(self) -> None:
        if self._failed:
            raise NotReadyError("The server has failed, and its log says why. Restart its process")
        self.engines.check_live()

    def lease(self) -> RequestLease:
        self._busy.set()
        return RequestLease(self._shared, self._index)

    def queue_depth(self, model: ModelStatus) -> int:
        """The requests under way for a model, over all workers."""
        return self._shared.queues.total(model.queue)

    async def scrape(self, with_cameras: bool) -> bytes:
        """The text of /metrics."""
        cameras: list[Metric] = []
        if with_cameras and self.settings.cameras:
            with suppress(NotReadyError):
                cameras += stream_metrics(await self.cameras.overview())
        memory = GaugeMetricFamily("darkserve_request_bytes", "Bodies and decoded images in flight")
        memory.add_metric([], self._shared.memory.total())
        depth = GaugeMetricFamily("darkserve_queue_depth", "Requests admitted and not yet answered", labels=["model"])
        for name, model in self.engines.models.items():
            depth.add_metric([name], self.queue_depth(model))
        info = GaugeMetricFamily("darkserve_info", "Always 1. Its label is darkserve's version.", labels=["version"])
        info.add_metric([VERSION], 1)
        scrape = Scrape(self._shared.metrics.values(), [info, memory, depth, *self.engines.gauges(), *cameras])
        return await asyncio.wrap_future(self.threads.submit(generate_latest, scrape))

    async def _trim_when_idle(self) -> None:
        while await self._busy.wait():
            while self._busy.is_set():
                self._busy.clear()
                await asyncio.sleep(IDLE_SECONDS)
            with accounts:
                self._shared.arenas[self._index].trim()
            trim_heap()

    async def _run_vital(self, job: Callable[[], Awaitable[None]]) -> None:
        try:
            await job()
        except Exception:
            log.exception("A background task that the worker cannot serve without has failed")
            self.fail()
