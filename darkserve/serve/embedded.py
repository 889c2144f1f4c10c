"""The server inside another program: one worker on that program's event loop, and one engine on threads."""

import asyncio
import importlib
import logging
import threading
from collections.abc import AsyncIterator, Callable
from concurrent.futures import Future
from contextlib import asynccontextmanager

from darkserve.serve.cameras.coordinator import Coordinator
from darkserve.serve.engine.on_disk import ModelOnDisk, find_models
from darkserve.serve.engine.service import EngineService
from darkserve.serve.ipc.state import SharedState
from darkserve.serve.settings import Settings
from darkserve.serve.worker.worker import Worker
from darkserve.streams.cameras_file import CamerasFile

log = logging.getLogger(__name__)


def check_files(settings: Settings) -> list[ModelOnDisk]:
    """The models to serve. It reads no weights, so a slip in the flags or the cameras file shows at once."""
    models = find_models(settings)
    if settings.cameras:
        importlib.import_module("darkserve.media.video.camera")  # which says if the video extra is missing
        CamerasFile(settings.cameras)
    return models


class InProcess:
    """The engine and any cameras' coordinator, on threads of this process."""

    def __init__(self, shared: SharedState, models: list[ModelOnDisk]) -> None:
        self.has_started = False
        self.coordinator = Coordinator(shared) if shared.settings.cameras else None
        self._shared = shared
        self._engine = EngineService(shared, 0, models)
        self._failure: Exception | None = None  # the coordinator's
        self._coordinating: threading.Thread | None = None

    def run(self, on_ready: Callable[[], object]) -> None:
        """Until `stop`, or until either fails, and raises that."""

        def on_started() -> None:
            self.has_started = True
            self._shared.set_started()
            on_ready()

        if not self.coordinator:
            self._engine.run(on_started)
            return
        self._coordinating = threading.Thread(target=self._coordinate, args=(on_started,), name="cameras", daemon=True)
        self._coordinating.start()
        try:
            self._engine.run(lambda: None)
        finally:
            self.stop_cameras()
        if self._failure:
            raise self._failure

    def stop_cameras(self) -> None:
        """Waits for their recordings to be completed."""
        if self.coordinator:
            self.coordinator.should_exit = True
        if self._coordinating:
            self._coordinating.join()

    def stop(self) -> None:
        self.stop_cameras()
        self._engine.stop()

    def _coordinate(self, on_started: Callable[[], None]) -> None:
        assert self.coordinator
        try:
            self.coordinator.run(on_started)
        except Exception as error:
            self._failure = error
            self._engine.stop()


@asynccontextmanager
async def run_embedded(settings: Settings, on_failure: Callable[[], object] = lambda: None) -> AsyncIterator[Worker]:
    """Gives the worker once the models are warm, or raises why they are not. On exit it frees them.

    Nothing restarts an engine that fails later. The worker's health check then fails, and `on_failure` is called.
    """
    shared = SharedState(settings)
    engine = InProcess(shared, find_models(settings))
    worker = Worker(shared, 0, on_failure)
    ready = Future[None]()
    ready.set_running_or_notify_cancel()  # so that a cancelled start leaves it for the engine to set
    thread = threading.Thread(target=_run_engine, args=(engine, ready, worker), name="engine", daemon=True)
    thread.start()
    try:
        await asyncio.wrap_future(ready)
        async with worker.running():
            yield worker
    finally:
        await asyncio.to_thread(engine.stop)
        await asyncio.to_thread(thread.join)


def _run_engine(engine: InProcess, ready: Future[None], worker: Worker) -> None:
    try:
        engine.run(lambda: ready.set_result(None))
    except Exception as error:
        if ready.done():
            log.exception("The engine failed")
            worker.fail()
        else:
            ready.set_exception(error)
