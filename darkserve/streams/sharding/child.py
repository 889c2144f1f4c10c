"""What runs in a shard's own process."""

import logging
import math
import os
import queue
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from itertools import count
from logging.handlers import QueueHandler
from multiprocessing.connection import Connection
from typing import Any

import numpy as np

from darkserve.engines.choose import open_engine
from darkserve.errors import DarkserveError
from darkserve.results import Detections
from darkserve.runtime.runner import Runner
from darkserve.streams.pictures import PictureResult
from darkserve.streams.pipeline import Pipeline
from darkserve.streams.sharding.messages import Job, Report, Setup

_STATUS_SECONDS = 0.05


def serve(control: Connection, *channels: Connection) -> None:
    """Until the parent ends it or is gone."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # systemd sends it to all, and the parent may still need pixels
    with suppress(OSError, EOFError):
        setup = control.recv()
        try:
            child = _Child(setup)
        except Exception as error:
            for channel in channels:
                channel.send(_portable(error))
            control.poll(None)
        else:
            child.serve(control, channels)
    os._exit(0)  # without waiting for the sources' threads


class _Child:
    def __init__(self, setup: Setup) -> None:
        logging.disable(logging.WARNING)  # the parent has opened the same engine, and said the same
        engine = open_engine(setup.graph, setup.device, setup.precision)
        logging.disable(logging.NOTSET)
        self._records: queue.SimpleQueue[logging.LogRecord] = queue.SimpleQueue()
        logging.getLogger().addHandler(QueueHandler(self._records))
        logging.getLogger("darkserve").setLevel(setup.log_level)
        runner = Runner(setup.name, setup.version, setup.graph, engine, setup.labels, setup.options)
        self._pipeline = Pipeline(runner, setup.options, self._hold, 0, setup.fps, setup.track, setup.decode)
        self._inputs, self._serials = setup.inputs, count()
        self._held: dict[int, Callable[[], np.ndarray]] = {}
        self._pipeline.prepare(setup.inputs, setup.shards)

    def serve(self, control: Connection, channels: tuple[Connection, ...]) -> None:
        for channel in channels:
            threading.Thread(target=self._take_jobs, args=(channel,), daemon=True, name="video").start()
        while True:
            serial = control.recv()
            try:
                control.send(self._held[serial]())
            except Exception as error:
                control.send(_portable(error))

    def _hold(self, answer: PictureResult[Detections]) -> tuple[Any, ...]:
        self._held[serial := next(self._serials)] = answer.rgb
        return serial, answer.picture._replace(pixels=None), answer.result, answer.timing_ms

    def _take_jobs(self, channel: Connection) -> None:
        with suppress(OSError, EOFError):
            try:
                while True:
                    self._do(channel.recv(), channel)
            except Exception as error:
                channel.send(_portable(error))

    def _do(self, job: Job, channel: Connection) -> None:
        def report(answers: list[Any], statuses: dict, last: bool = False) -> None:
            channel.send(Report(answers, statuses, [*self._new_records()], last))
            for serial in channel.recv():
                del self._held[serial]

        statuses, told = {index: self._pipeline.statuses[index] for index in job.indices}, -math.inf
        if job.indices[0] < len(self._inputs.files):
            batches = self._pipeline.video(self._inputs, job.indices[0], job.side_by_side, threading.Event())
        else:
            batches = self._pipeline.cameras(self._inputs, job.indices)
        with closing(batches):
            for answers in batches:
                due = time.monotonic() > told + _STATUS_SECONDS
                told = time.monotonic() if due else told
                report(answers, statuses if due else {})
        report([], statuses, last=True)

    def _new_records(self) -> Iterator[logging.LogRecord]:
        with suppress(queue.Empty):
            while True:
                yield self._records.get_nowait()


def _portable(error: Exception) -> Exception:
    """Another library's error may not take pickling, and none keeps its traceback."""
    return error if isinstance(error, DarkserveError) else RuntimeError("".join(traceback.format_exception(error)))


if __name__ == "__main__":
    serve(*(Connection(int(descriptor)) for descriptor in sys.argv[1:]))
