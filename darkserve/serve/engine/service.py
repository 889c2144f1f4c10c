"""All that serves one device: its threads, and the heartbeat that says whether they make progress."""

import logging
import queue
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import NoReturn

from darkserve.engines.choose import choose_device
from darkserve.runtime.scheduler import GPU_EXECUTORS
from darkserve.serve.engine.executors import EXECUTORS, Executors
from darkserve.serve.engine.repository import Repository
from darkserve.serve.engine.server import EngineServer
from darkserve.serve.engine.source import Source
from darkserve.serve.engine.store import Store
from darkserve.serve.ipc.state import SharedState
from darkserve.system.heap import stop_hoarding

log = logging.getLogger(__name__)

BEAT_SECONDS = 0.5


class EngineService:
    def __init__(self, shared: SharedState, index: int, sources: Sequence[Source]) -> None:
        self._server, self._settings, self._sources = EngineServer(shared, index), shared.settings, sources
        self._failures: queue.SimpleQueue[BaseException] = queue.SimpleQueue()
        self._executors: Executors | None = None
        self.has_started = False

    def run(self, on_ready: Callable[[], object], restarted: bool = False) -> NoReturn:
        """Serves until any of its threads fails, and raises that."""
        self._start("accept", self._server.accept_workers)
        self._start("models", lambda: self._keep_models(on_ready, restarted))
        failure, heartbeat = None, self._server.heartbeat
        while failure is None:
            if not self._executors or self._executors.has_progressed():
                heartbeat.beat()
            if not self._settings.workers and heartbeat.check():  # with workers, the supervisor checks
                log.error("The engine has made no progress for %g s, so /healthz fails", heartbeat.limit)
            with suppress(queue.Empty):
                failure = self._failures.get(timeout=BEAT_SECONDS)
        self._server.close()
        raise failure

    def _start(self, name: str, work: Callable[[], None]) -> None:
        def guarded() -> None:
            try:
                work()
            except BaseException as error:
                self._failures.put(error)

        threading.Thread(target=guarded, name=name, daemon=True).start()

    def _keep_models(self, on_ready: Callable[[], object], restarted: bool) -> None:
        with self._server.heartbeat.loading():
            if self._sources:
                self._sources[0].read_ahead()  # while CUDA starts
            self._server.announce(device=(device := choose_device(self._server.status.device)))
        store = Store(self._server, self._failures.put)
        repository = Repository(self._server, store, self._sources, restarted)
        self._executors = Executors(self._server, store)
        on_gpu = device.startswith("cuda")
        for number in range(GPU_EXECUTORS if on_gpu else EXECUTORS):
            self._start("executor", partial(self._executors.run, spare=number >= EXECUTORS))
        repository.load_all()
        if self._settings.workers and on_gpu:  # from here on, only a load makes large arrays
            stop_hoarding()
        self.has_started = True
        on_ready()
        repository.poll_forever()
