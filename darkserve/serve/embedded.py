"""The server inside another program: one worker on that program's event loop, and one engine on threads."""

import asyncio
import logging
import threading
from collections.abc import AsyncIterator, Callable
from concurrent.futures import Future
from contextlib import asynccontextmanager

from darkserve.serve.engine.on_disk import find_models
from darkserve.serve.engine.service import EngineService
from darkserve.serve.ipc.state import SharedState
from darkserve.serve.settings import Settings
from darkserve.serve.worker.worker import Worker

log = logging.getLogger(__name__)


@asynccontextmanager
async def run_embedded(settings: Settings, on_failure: Callable[[], object] = lambda: None) -> AsyncIterator[Worker]:
    """Gives the worker once the models are warm, or raises why they are not. On exit it frees them.

    Nothing restarts an engine that fails later. The worker's health check then fails, and `on_failure` is called.
    """
    shared = SharedState(settings)
    engine = EngineService(shared, 0, find_models(settings))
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
        engine.stop()
        await asyncio.to_thread(thread.join)


def _run_engine(engine: EngineService, ready: Future[None], worker: Worker) -> None:
    try:
        engine.run(lambda: ready.set_result(None))
    except Exception as error:
        if ready.done():
            log.exception("The engine failed")
            worker.fail()
        else:
            ready.set_exception(error)
