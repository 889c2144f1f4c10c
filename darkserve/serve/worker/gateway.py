"""Runs one admitted request: decodes its image into shared memory, sends it to an engine, and waits for the result."""

import itertools
import math
import time
from concurrent.futures import Executor
from functools import partial
from typing import NamedTuple

from darkserve.engines.engine import Pixels
from darkserve.media.decode import for_device
from darkserve.media.image import size_of
from darkserve.options import ClassifyOptions, DetectOptions
from darkserve.results import Result
from darkserve.runtime.runner import DEFAULT_BATCH
from darkserve.serve.errors import QuarantinedError
from darkserve.serve.ipc.memory import Progress
from darkserve.serve.ipc.messages import Submit, Version
from darkserve.serve.ipc.state import SharedState
from darkserve.serve.metrics import Metrics
from darkserve.serve.worker.engines import Engines
from darkserve.serve.worker.lease import RequestLease


class Reply(NamedTuple):
    result: Result
    pixels: Pixels  # valid while the lease is held
    timing_ms: dict[str, float]


class Gateway:
    def __init__(self, shared: SharedState, engines: Engines, threads: Executor, metrics: Metrics) -> None:
        self._quarantine = shared.quarantine
        self._max_pixels = shared.settings.max_pixels
        self._engines = engines
        self._threads = threads
        self._metrics = metrics
        self._request_ids = itertools.count()

    async def infer(
        self, name: str, version: Version, image: bytes, options: DetectOptions | ClassifyOptions, lease: RequestLease
    ) -> Reply:
        channels = version.input[0]
        versions = version.id
        if options.then:
            assert isinstance(options, DetectOptions)
            second = self._engines.find_second(name, options)
            channels = max(channels, second.input[0])
            versions += second.id
        quarantine = self._quarantine
        fingerprint = partial(quarantine.fingerprint, image, (name, versions, options))
        last_crash = quarantine.record(fingerprint()) if quarantine else Progress.WAITING
        if last_crash == Progress.ALONE:
            raise QuarantinedError("This request has made the engine fail twice, so it is not tried again")

        begun = time.monotonic()
        warnings: list[str] = []
        pixels, jpeg = await self._store_image(image, version, channels, lease, warnings)
        decoded = time.monotonic()
        alone = last_crash == Progress.IN_BATCH
        request = Submit(next(self._request_ids), name, lease.offset, pixels.shape, options, alone, jpeg)
        engine = self._engines.choose(name, options.then, _is_under_load(lease))
        result, started, finished = await engine.infer(request, tuple(warnings), lease, fingerprint)

        if last_crash:
            quarantine.acquit(fingerprint())
        if result.precision != version.precision and result.model_version == version.id:
            self._metrics.record("fp16_overflows", name)
        timing_ms = {}
        for stage, seconds in ("decode", decoded - begun), ("queue", started - decoded), ("infer", finished - started):
            self._metrics.record("stage_seconds", name, stage, value=seconds)
            timing_ms[stage] = round(1e6 * seconds) / 1000  # rounding to digits goes through text
        return Reply(result, pixels, timing_ms)

    async def _store_image(
        self,
        image: bytes,
        version: Version,
        channels: int,
        lease: RequestLease,
        warnings: list[str],
    ) -> tuple[Pixels, tuple[int, int] | None]:
        """Puts the pixels in the lease's block or, for a GPU that will decode it, the file."""
        jpeg = for_device(image, self._max_pixels) if version.takes_jpeg and channels == 3 else None
        if jpeg and not (math.prod(size_of(jpeg)) <= version.host_jpeg_pixels and _is_under_load(lease)):
            lease.block(jpeg.data.shape)[...] = jpeg.data
            return jpeg, (len(image), jpeg.orientation)
        pixels = await lease.run_in(self._threads, lease.decode, image, channels, warnings)
        return pixels, None


def _is_under_load(lease: RequestLease) -> bool:
    return lease.queue_depth > DEFAULT_BATCH
