"""The parent's end of a shard."""

import os
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from multiprocessing.connection import Connection, Pipe
from typing import Any

import numpy as np

from darkserve.engines.engine import DevicePixels
from darkserve.errors import DarkserveError
from darkserve.results import Detections
from darkserve.streams.pictures import Picture, PictureResult, Skipped
from darkserve.streams.sharding.messages import Job, Report

_NO_DEVICE = -1  # of pixels in another process, which can only be copied


class Shard:
    """It must be closed."""

    def __init__(self, channels: int) -> None:
        ours, theirs = zip(*(Pipe() for _ in range(1 + channels)), strict=True)
        self._control, *self.channels = ours
        self._asking, self._releasing, self._released = threading.Lock(), threading.Lock(), deque[int]()
        descriptors = [connection.fileno() for connection in theirs]
        # Not a fork, which CUDA does not survive. With -P, no file in the working folder passes for a module.
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", f"{__package__}.child", *map(str, descriptors)],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
            pass_fds=descriptors,
            start_new_session=True,  # Ctrl-C is for the parent alone
        )
        for connection in theirs:
            connection.close()

    def close(self) -> None:
        self._process.kill()
        self._process.wait()

    @contextmanager
    def _alive(self) -> Iterator[None]:
        try:
            yield
        except (OSError, EOFError) as error:
            self._process.kill()  # it has closed its end, so this changes no status
            status = self._process.wait()
            raise DarkserveError(f"One of the processes that run the video has ended, with status {status}") from error

    def set_up(self, setup: bytes) -> None:
        """With a pickled `Setup`."""
        with self._alive():
            self._control.send_bytes(setup)

    def start(self, channel: Connection, job: Job) -> None:
        with self._alive():
            channel.send(job)

    def receive(self, channel: Connection, finish: Callable[[PictureResult[Detections]], Any]) -> Report:
        """The next report, with what `finish` makes of each result."""
        with self._alive():
            report = channel.recv()
        if isinstance(report, Exception):
            raise report
        answers = [item if isinstance(item, Skipped) else finish(self._restored(*item)) for item in report.answers]
        with self._alive(), self._releasing:
            channel.send([self._released.popleft() for _ in range(len(self._released))])
        return report._replace(answers=answers)

    def _restored(self, serial: int, picture: Picture, found: Detections, timing_ms: dict[str, float]) -> PictureResult:
        width, height = found.image_size
        pixels = DevicePixels(_NO_DEVICE, 0, (height, width, 3), (), _HeldPixels(self, serial))
        return PictureResult(picture._replace(pixels=pixels), pixels, found, timing_ms)

    def pixels(self, serial: int) -> np.ndarray:
        with self._alive(), self._asking:
            self._control.send(serial)
            pixels = self._control.recv()
        if isinstance(pixels, Exception):
            raise pixels
        return pixels

    def release(self, serial: int) -> None:
        self._released.append(serial)


class _HeldPixels:
    def __init__(self, shard: Shard, serial: int) -> None:
        self._shard, self._serial = shard, serial

    def __call__(self) -> np.ndarray:
        return self._shard.pixels(self._serial)

    def __del__(self) -> None:
        self._shard.release(self._serial)
