"""One engine of the server: its threads, and the heartbeat that says whether they make progress."""

import logging
import queue
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress

from darkserve.engines.choose import choose_device
from darkserve.runtime.executor import Executor
from darkserve.runtime.request import Request
from darkserve.serve.engine.camera_host import CameraHost
from darkserve.serve.engine.camera_models import CameraModels
from darkserve.serve.engine.capacity import room_for_camera_engines, useful_engines
from darkserve.serve.engine.inbox import WorkerInbox
from darkserve.serve.engine.monitor import EngineMonitor
from darkserve.serve.engine.on_disk import ModelOnDisk
from darkserve.serve.engine.repository import Repository
from darkserve.serve.engine.status import StatusBoard
from darkserve.serve.engine.store import Store
from darkserve.serve.ipc.state import SharedState
from darkserve.system.heap import free_large_blocks_at_once

log = logging.getLogger(__name__)

BEAT_SECONDS = 0.5
STOP_SECONDS = 10  # for a batch or a load that is under way


class EngineService:
    def __init__(self, shared: SharedState, index: int, models: Sequence[ModelOnDisk], restarted: bool = False) -> None:
        slot = shared.all_engines[index]
        self.has_started = False
        self._settings = shared.settings
        self._slot = slot
        # A device's first engine decides, once, how many there are.
        decides = not (shared.settings.engines or slot.rank or restarted)
        self._most_engines = shared.most_engines if decides else 1
        self._camera_engines = 0 if slot.rank else shared.camera_engines
        self._models = () if slot.cameras_only else models  # to load at the start
        self._threads: list[threading.Thread] = []
        self._endings: queue.SimpleQueue[BaseException | None] = queue.SimpleQueue()  # failures, and None to stop
        self._stopping = threading.Event()
        self._board = StatusBoard(slot.device)
        self._monitor = EngineMonitor(slot.metrics, self._endings.put)
        self._inbox = WorkerInbox(slot, shared.arenas, self._board, self._monitor, self._cancel)
        self._store = Store(shared.settings, slot, self._board, self._endings.put)
        self._repository = Repository(shared, slot, self._board, self._store, models, restarted)
        self._executor = Executor(self._store, self._inbox, self._monitor)

    def run(self, on_ready: Callable[[], object]) -> None:
        """Serves until `stop`, or until any of its threads fails, and raises that."""
        self._executor.start()
        self._start("accept", self._inbox.accept_workers)
        self._start("models", lambda: self._keep_models(on_ready))
        failure = self._beat_until_end()
        self._board.close()
        if failure and self.has_started:  # the device may be lost, so only the end of the process cleans up
            raise failure
        self._free()
        if failure:
            raise failure

    def stop(self) -> None:
        """Makes `run` end its threads, free its models and return."""
        self._endings.put(None)

    def _beat_until_end(self) -> BaseException | None:
        heartbeat = self._slot.heartbeat
        while True:
            if self._monitor.has_progressed():
                heartbeat.beat()
            if not self._settings.workers and heartbeat.check():  # with workers, the supervisor checks
                log.error("The engine has made no progress for %g s, so /healthz fails", heartbeat.limit)
            with suppress(queue.Empty):
                return self._endings.get(timeout=BEAT_SECONDS)

    def _free(self) -> None:
        self._stopping.set()
        if self._settings.workers:  # the process ends now, and the next engine needs the channel
            return
        self._slot.channel.close()
        self._slot.camera_channel.close()
        for thread in self._threads:
            thread.join(STOP_SECONDS)
        if self._executor.stop(STOP_SECONDS) and not any(thread.is_alive() for thread in self._threads):
            self._store.close()
            self._inbox.close()

    def _cancel(self, requests: Sequence[Request]) -> None:
        self._executor.cancel(requests)

    def _start(self, name: str, work: Callable[[], None]) -> None:
        def guarded() -> None:
            try:
                work()
            except BaseException as error:
                self._endings.put(error)

        thread = threading.Thread(target=guarded, name=name, daemon=True)
        thread.start()
        self._threads.append(thread)

    def _keep_models(self, on_ready: Callable[[], object]) -> None:
        with self._slot.heartbeat.loading():
            if self._models:
                self._models[0].read_ahead()  # while CUDA starts
            self._board.announce(device=choose_device(self._board.status.device))
        self._repository.load_all()
        if self._most_engines > 1:
            self._choose_engine_count()
        on_gpu = self._store.on_gpu or self._slot.cameras_only
        if self._settings.workers and on_gpu:  # a load and a camera's first frame make large arrays, only once
            free_large_blocks_at_once()
        if self._settings.cameras:
            self._start_cameras()
        self.has_started = True
        on_ready()
        self._repository.poll(self._stopping)

    def _start_cameras(self) -> None:
        with self._store.all_leased() as runners:
            room = room_for_camera_engines(runners, self._camera_engines)
        host = CameraHost(self._slot, CameraModels(self._board, self._store, self._repository, self._executor))
        self._start("cameras", lambda: host.run(room))

    def _choose_engine_count(self) -> None:
        budget = self._settings.gpu_memory
        if budget and self._settings.watch:  # a model that comes later may need all of it
            return
        with self._slot.heartbeat.loading(), self._store.all_leased() as runners:
            self._slot.engines_on_device = useful_engines(runners, self._most_engines, budget)
