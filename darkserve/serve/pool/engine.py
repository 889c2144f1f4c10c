"""What runs in one of `detect`'s engine processes."""

import logging
import math
import os
import queue
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, suppress
from itertools import count
from logging.handlers import QueueHandler
from multiprocessing.connection import Connection
from typing import NoReturn

import numpy as np

from darkserve.engines.choose import is_gpu
from darkserve.engines.cuda import use_few_queues
from darkserve.errors import DarkserveError
from darkserve.media.video.status import SourceStatus
from darkserve.results import Detections
from darkserve.serve.ipc.heartbeat import Heartbeat
from darkserve.serve.pool.messages import HeldFrame, Job, Report, Setup
from darkserve.streams.pictures import PictureResult, Skipped
from darkserve.streams.pipeline import Pipeline
from darkserve.system.heap import free_large_blocks_at_once

BEAT_SECONDS = 0.5
_STATUS_SECONDS = 0.05


def run_engine(control: Connection, channels: Sequence[Connection], heartbeat: Heartbeat) -> NoReturn:
    """Until the parent ends it or is gone."""
    threading.Thread(target=_beat, args=(heartbeat,), daemon=True, name="heartbeat").start()
    with suppress(OSError, EOFError):
        setup = control.recv()
        try:
            with heartbeat.loading():
                engine = _Engine(setup)
        except Exception as error:
            for channel in channels:
                channel.send(_portable(error))
            control.poll(None)
        else:
            engine.serve(control, channels)
    os._exit(0)  # without waiting for the sources' threads


def _beat(heartbeat: Heartbeat) -> NoReturn:
    while True:
        heartbeat.beat()
        time.sleep(BEAT_SECONDS)


class _Engine:
    def __init__(self, setup: Setup) -> None:
        self._records: queue.SimpleQueue[logging.LogRecord] = queue.SimpleQueue()
        logging.root.handlers = [QueueHandler(self._records)]
        logging.disable(logging.WARNING)  # the parent has opened the same models, and said the same
        if setup.inputs.streams and is_gpu(setup.model.device):
            use_few_queues()
            free_large_blocks_at_once()  # a camera's first frame is decoded on the CPU too
        runner = setup.model.open()
        options = setup.options.model_copy(update={"then": setup.second and setup.second.open()})
        logging.disable(logging.NOTSET)
        self._pipeline = Pipeline(runner, options, self._hold, fps=setup.fps, track=setup.track, decode=setup.decode)
        self._inputs = setup.inputs
        self._serials = count()
        self._held: dict[int, Callable[[], np.ndarray]] = {}
        self._pipeline.prepare(setup.inputs, setup.engines)

    def serve(self, control: Connection, channels: Sequence[Connection]) -> NoReturn:
        for channel in channels:
            threading.Thread(target=self._take_jobs, args=(channel,), daemon=True, name="video").start()
        while True:
            serial = control.recv()
            try:
                control.send(self._held[serial]())
            except Exception as error:
                control.send(_portable(error))

    def _hold(self, answer: PictureResult[Detections]) -> HeldFrame:
        serial = next(self._serials)
        self._held[serial] = answer.rgb
        return HeldFrame(serial, answer.picture._replace(pixels=None), answer.result, answer.timing_ms)

    def _take_jobs(self, channel: Connection) -> None:
        with suppress(OSError, EOFError):
            try:
                while True:
                    self._do(channel.recv(), channel)
            except Exception as error:
                channel.send(_portable(error))

    def _do(self, job: Job, channel: Connection) -> None:
        def report(frames: list[HeldFrame | Skipped], statuses: dict[int, SourceStatus], last: bool = False) -> None:
            channel.send(Report(frames, statuses, list(self._new_records()), last))
            for serial in channel.recv():
                del self._held[serial]

        statuses = {index: self._pipeline.statuses[index] for index in job.indices}
        if job.indices[0] < len(self._inputs.files):
            batches = self._pipeline.video(self._inputs, job.indices[0], job.side_by_side, threading.Event())
        else:
            batches = self._pipeline.cameras(self._inputs, job.indices)
        next_status = -math.inf
        with closing(batches):
            for frames in batches:
                is_due = time.monotonic() > next_status
                if is_due:
                    next_status = time.monotonic() + _STATUS_SECONDS
                report(frames, statuses if is_due else {})
        report([], statuses, last=True)

    def _new_records(self) -> Iterator[logging.LogRecord]:
        with suppress(queue.Empty):
            while True:
                yield self._records.get_nowait()


def _portable(error: Exception) -> Exception:
    """Another library's error may not take pickling, and none keeps its traceback."""
    return error if isinstance(error, DarkserveError) else RuntimeError("".join(traceback.format_exception(error)))
