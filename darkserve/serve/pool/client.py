"""`detect`'s end of its engines, which the supervisor starts and watches."""

import signal
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from multiprocessing.connection import Connection, Pipe
from typing import Any

import numpy as np

from darkserve.engines.engine import DevicePixels
from darkserve.errors import DarkserveError
from darkserve.results import Detections
from darkserve.serve.ipc.heartbeat import Heartbeat
from darkserve.serve.pool.engine import run_engine
from darkserve.serve.pool.messages import HeldFrame, Job, Report
from darkserve.serve.supervisor import Child, Supervisor
from darkserve.streams.pictures import PictureResult, Skipped

HUNG_SECONDS = 30
_NO_DEVICE = -1  # of pixels in another process, which can only be copied


@contextmanager
def started_engines(count: int, channels: int) -> Iterator[list["PooledEngine"]]:
    """They are forked, so enter this before there is a thread or a GPU is used. Until its `set_up`, one only waits."""
    supervisor = Supervisor([signal.SIGINT, signal.SIGTERM, signal.SIGHUP])  # those are for the parent alone
    stop = threading.Event()

    def watch() -> None:
        while not stop.is_set():
            supervisor.wait()
            supervisor.check(supervisor.dead())

    with ExitStack() as stack:
        stack.callback(supervisor.close)
        engines = [PooledEngine(supervisor, channels) for _ in range(count)]
        watcher = threading.Thread(target=watch, name="supervisor", daemon=True)
        watcher.start()
        stack.callback(watcher.join)
        stack.callback(stop.set)
        yield engines


class PooledEngine:
    """One that dies or hangs does not start again, since a file's frames would be missing from the results."""

    def __init__(self, supervisor: Supervisor, channels: int) -> None:
        ours, theirs = zip(*(Pipe() for _ in range(1 + channels)), strict=True)
        self._control = ours[0]
        self.channels = ours[1:]
        self._supervisor = supervisor
        self._asking = threading.Lock()
        self._releasing = threading.Lock()
        self._released: deque[int] = deque()
        self._ended = threading.Event()
        self._how_it_ended = "An engine process has ended"
        heartbeat = Heartbeat(HUNG_SECONDS)
        self._child = Child("engine", partial(run_engine, theirs[0], theirs[1:], heartbeat), self._on_death, heartbeat)
        supervisor.add(self._child)
        for connection in theirs:
            connection.close()

    def _on_death(self, what: str) -> None:
        self._supervisor.remove(self._child)
        self._how_it_ended = what
        self._ended.set()

    @contextmanager
    def _alive(self) -> Iterator[None]:
        try:
            yield
        except (OSError, EOFError) as error:
            self._ended.wait(HUNG_SECONDS)
            raise DarkserveError(f"{self._how_it_ended}, so the run has stopped") from error

    def set_up(self, setup: bytes) -> None:
        """With a pickled `Setup`."""
        with self._alive():
            self._control.send_bytes(setup)

    def dismiss(self) -> None:
        """One that is not needed after all."""
        if self._child.process:
            self._child.process.kill()

    def start(self, channel: Connection, job: Job) -> None:
        with self._alive():
            channel.send(job)

    def receive(self, channel: Connection, output: Callable[[PictureResult[Detections]], Any]) -> Report:
        """The next report, with what `output` makes of each frame."""
        with self._alive():
            report = channel.recv()
        if isinstance(report, Exception):
            raise report
        frames = [each if isinstance(each, Skipped) else output(self._restored(each)) for each in report.frames]
        with self._alive(), self._releasing:
            channel.send([self._released.popleft() for _ in range(len(self._released))])
        return report._replace(frames=frames)

    def _restored(self, frame: HeldFrame) -> PictureResult[Detections]:
        width, height = frame.found.image_size
        pixels = DevicePixels(_NO_DEVICE, 0, (height, width, 3), (), _HeldPixels(self, frame.serial))
        return PictureResult(frame.picture._replace(pixels=pixels), pixels, frame.found, frame.timing_ms)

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
    def __init__(self, engine: PooledEngine, serial: int) -> None:
        self._engine = engine
        self._serial = serial

    def __call__(self) -> np.ndarray:
        return self._engine.pixels(self._serial)

    def __del__(self) -> None:
        self._engine.release(self._serial)
