"""The pipeline of a `detect` that has engine processes."""

import logging
import math
import pickle
import queue
import sys
import threading
from collections.abc import Generator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from multiprocessing.connection import Connection, wait
from typing import Any, TypeVar, cast

from darkserve.media.inputs import Inputs
from darkserve.options import DetectOptions
from darkserve.results import Detections
from darkserve.serve.pool.client import PooledEngine, started_engines
from darkserve.serve.pool.counts import video_bytes, videos_at_once
from darkserve.serve.pool.messages import Job, ModelCopy, Report, Setup
from darkserve.streams.pictures import Skipped
from darkserve.streams.pipeline import Pipeline

T = TypeVar("T")


def engine_pool(inputs: Inputs, processes: int) -> AbstractContextManager[list[PooledEngine]]:
    """No more than there are sources for. The results' pixels end with them. Forking is safe on Linux alone."""
    videos = videos_at_once(inputs)
    count = min(processes, max(videos, len(inputs.streams)))
    if processes <= 1 or not count or sys.platform != "linux":
        return nullcontext([])
    return started_engines(count, channels=max(1, math.ceil(videos / min(count, 2))))  # all but two may be dismissed


@dataclass
class PooledPipeline(Pipeline[Detections, T]):
    """Images stay in this process."""

    engines: Sequence[PooledEngine] = field(kw_only=True)

    def prepare(self, inputs: Inputs, processes: int = 1) -> None:
        self._idle: queue.SimpleQueue[tuple[PooledEngine, Connection]] = queue.SimpleQueue()
        for number in range(math.ceil(videos_at_once(inputs) / len(self.engines))):
            for engine in self.engines:
                self._idle.put((engine, engine.channels[number]))
        self._said: set[str] = set()
        options = cast(DetectOptions, self.options)
        setup = Setup(
            model=ModelCopy.of(self.runner),
            second=options.then and ModelCopy.of(options.then),
            options=options.model_copy(update={"then": None}),
            fps=self.fps,
            track=self.track,
            decode=self.decode,
            inputs=inputs,
            engines=len(self.engines),
        )
        pickled = pickle.dumps(setup)
        for engine in self.engines:
            engine.set_up(pickled)
        super().prepare(inputs, processes)

    def video(
        self, inputs: Inputs, index: int, side_by_side: int, stop: threading.Event
    ) -> Generator[list[T | Skipped], None, None]:
        if not video_bytes(inputs.files[index]):
            yield from super().video(inputs, index, side_by_side, stop)
            return
        engine, channel = self._idle.get()
        engine.start(channel, Job([index], side_by_side))
        while not (report := self._receive(engine, channel)).last:
            if stop.is_set():
                return
            yield cast(list[Any], report.frames)
        self._idle.put((engine, channel))
        self.end_video(index)

    def cameras(self, inputs: Inputs, indices: Sequence[int]) -> Generator[list[T | Skipped], None, None]:
        engines = {engine.channels[0]: engine for engine in self.engines[: len(indices)]}
        for number, (channel, engine) in enumerate(engines.items()):
            engine.start(channel, Job(indices[number :: len(engines)]))
        while True:
            answers: list[Any] = []
            for channel in cast(list[Connection], wait(list(engines))):
                answers += self._receive(engines[channel], channel).frames
            yield answers

    def _receive(self, engine: PooledEngine, channel: Connection) -> Report:
        report = engine.receive(channel, self.output)
        for index, status in report.statuses.items():
            vars(self.statuses[index]).update(vars(status))
        for record in report.records:
            once = getattr(record, "once", None)
            if once not in self._said:
                logging.getLogger(record.name).handle(record)
            if once:
                self._said.add(once)
        return report
