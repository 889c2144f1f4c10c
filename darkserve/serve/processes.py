"""The server's processes: which there are, what each runs, and what follows when one dies."""

import logging
import multiprocessing
import os
import signal
import socket
import sys
from collections.abc import Callable
from contextlib import closing, suppress
from functools import partial
from typing import NoReturn, Protocol

from darkserve.engines.cuda import use_few_queues
from darkserve.errors import DarkserveError
from darkserve.serve.cameras.coordinator import Coordinator
from darkserve.serve.engine.on_disk import ModelOnDisk
from darkserve.serve.engine.service import EngineService
from darkserve.serve.ipc.state import SharedState
from darkserve.serve.supervisor import Child, Stoppable, Supervisor
from darkserve.serve.worker.worker import Worker

log = logging.getLogger(__name__)

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
WORKER_NICENESS = 5
CAMERAS_SWITCH_SECONDS = 0.005  # Python's own. Each of the dozens of threads that wait for the GIL wakes this often.
_COORDINATOR = -1  # in place of an engine's index


class HttpServer(Stoppable, Protocol):
    def run(self, sockets: list[socket.socket]) -> None:
        """Serve until `should_exit`, then finish the requests under way."""


MakeServer = Callable[[Worker], HttpServer]


def stop_on_signals(target: Stoppable) -> None:
    for number in STOP_SIGNALS:
        signal.signal(number, lambda *_: setattr(target, "should_exit", True))
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)


def on_hangup(call: Callable[[], object]) -> None:
    signal.signal(signal.SIGHUP, lambda *_: call())
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGHUP])


def _give_way_to_engines() -> None:
    """Every answer waits for an engine, so a worker that wakes should not take an engine's core."""
    with suppress(OSError):  # a sandbox may forbid it
        os.nice(WORKER_NICENESS)
    _wake_without_preempting()


def _wake_without_preempting() -> None:
    """For this thread, and those that it starts."""
    with suppress(OSError):
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


class ServerProcesses:
    """This process has no threads and never touches a device, so it can fork at any time.

    A device's first engine starts alone. It compiles and times the kernels, and the others find them in the cache.
    """

    def __init__(
        self, shared: SharedState, models: list[ModelOnDisk], listeners: list[socket.socket], make_server: MakeServer
    ) -> None:
        self.should_exit = False
        self._shared = shared
        self._models = models
        self._listeners = listeners
        self._make_server = make_server
        self._supervisor = Supervisor([*STOP_SIGNALS, signal.SIGHUP] if shared.settings.cameras else STOP_SIGNALS)
        self._workers: list[Child] = []
        self._vital: dict[int, Child] = {}  # those that the server's start waits for, by index
        self._has_served: set[int] = set()  # those of them that have been ready at least once
        self._for_cameras: dict[int, Child] = {}
        # A child reports its index, with None when it is ready, or with the error that keeps it from starting.
        self._reports, self._report = multiprocessing.Pipe(duplex=False)
        self._on_ready: Callable[[], None] = lambda: None

    def run(self, on_ready: Callable[[], None]) -> None:
        """`on_ready` is called when all are first ready, and again after each restart of one that it waited for."""
        self._on_ready = on_ready
        stop_on_signals(self)
        with closing(self._supervisor):
            if self._shared.settings.cameras:
                on_hangup(self._pass_on_hangup)
                self._add_coordinator()
            for index in range(len(self._shared.settings.devices)):
                self._add_engine(index)
            for index in range(len(self._listeners)):
                self._add_worker(index)
            while not self.should_exit:
                self._supervise()
            self._finish_requests()

    def _supervise(self) -> None:
        self._supervisor.wait(self._reports)
        dead = self._supervisor.dead()  # first, so that whatever they reported is read below
        while self._reports.poll():
            self._take_report(*self._reports.recv())
        if not self.should_exit:
            self._supervisor.check(dead)
            self._follow_coordinator()

    def _add_worker(self, index: int) -> None:
        def on_death(_: str) -> None:
            self._shared.memory.clear(index)
            self._shared.queues.clear(index)
            self._count_restart("worker")

        self._workers.append(Child("worker", partial(self._be_worker, index), on_death))
        self._supervisor.add(self._workers[-1])

    def _add_coordinator(self) -> None:
        on_death = partial(self._on_vital_death, _COORDINATOR)
        child = Child("coordinator", self._be_coordinator, on_death, self._shared.coordinator_heartbeat)
        child.on_start = partial(log.info, "Coordinator process %d follows the cameras")
        self._vital[_COORDINATOR] = child
        self._supervisor.add(child)

    def _add_engine(self, index: int) -> None:
        slot = self._shared.all_engines[index]
        child = Child("engine", partial(self._be_engine, index), partial(self._on_vital_death, index), slot.heartbeat)
        work = "runs cameras on" if slot.cameras_only else "serves"
        child.on_start = lambda pid: log.info("Engine process %d %s device %s", pid, work, slot.device)
        if slot.cameras_only:
            child.on_death = lambda _: self._count_restart("engine")
        (self._for_cameras if slot.cameras_only else self._vital)[index] = child
        self._supervisor.add(child)

    def _follow_coordinator(self) -> None:
        for index, slot in enumerate(self._shared.all_engines):
            if slot.cameras_only and slot.in_use and index not in self._for_cameras:
                self._add_engine(index)
            elif index in self._for_cameras and not slot.in_use:
                self._supervisor.remove(self._for_cameras.pop(index))

    def _pass_on_hangup(self) -> None:
        child = self._vital.get(_COORDINATOR)
        if child and child.process and child.process.pid:
            with suppress(ProcessLookupError):
                os.kill(child.process.pid, signal.SIGHUP)

    def _take_report(self, index: int, error: DarkserveError | None) -> None:
        if error:
            self._give_up(index, error)
            return
        is_new = index not in self._has_served
        self._has_served.add(index)
        if is_new and self._is_first_engine(index):
            for other, slot in enumerate(self._shared.engines):
                if slot.device == self._shared.engines[index].device and slot.in_use and other not in self._vital:
                    self._add_engine(other)
        self._check_started()

    def _is_first_engine(self, index: int) -> bool:
        return index != _COORDINATOR and self._shared.engines[index].rank == 0

    def _check_started(self) -> None:
        if self._has_served >= self._vital.keys():
            self._shared.set_started()
            self._on_ready()

    def _on_vital_death(self, index: int, what: str) -> None:
        if index in self._has_served:
            self._count_restart(self._vital[index].kind)
        else:
            self._give_up(index, DarkserveError(f"{what} before it was ready"))

    def _count_restart(self, kind: str) -> None:
        self._shared.metrics["supervisor", 0].record("restarts", kind)

    def _give_up(self, index: int, error: DarkserveError) -> None:
        """A child cannot start. That ends the server, unless it is an engine that was only added for speed."""
        if self._shared.settings.engines or index == _COORDINATOR or self._is_first_engine(index):
            raise error
        log.warning("A further engine could not start, so the server goes on without it: %s", error)
        self._supervisor.remove(self._vital.pop(index))
        self._check_started()

    def _finish_requests(self) -> None:
        log.info("Stopping, once the requests under way are answered")
        self._close_listeners()
        settings = self._shared.settings
        coordinator = [self._vital[_COORDINATOR]] if settings.cameras else []
        self._supervisor.stop([*self._workers, *coordinator], settings.upload_timeout + settings.deadline + 5)

    def _close_listeners(self) -> None:
        for listener in self._listeners:
            listener.close()

    def _be_worker(self, index: int) -> None:
        own = self._listeners.pop(index)
        self._close_listeners()
        _give_way_to_engines()
        server = self._make_server(Worker(self._shared, index))
        stop_on_signals(server)
        server.run([own])

    def _be_coordinator(self) -> NoReturn:
        self._close_listeners()
        coordinator = Coordinator(self._shared)
        stop_on_signals(coordinator)
        on_hangup(coordinator.reload)
        self._be_service(_COORDINATOR, coordinator, "coordinator")

    def _be_engine(self, index: int) -> NoReturn:
        # The signals stay blocked: sent to the whole group, they must not end it before the others are done.
        self._close_listeners()
        if index in self._for_cameras:
            use_few_queues()
            sys.setswitchinterval(CAMERAS_SWITCH_SECONDS)
            _wake_without_preempting()  # or a thread would stop the one that holds the GIL, only to wait for it
        restarted = index in self._has_served or index in self._for_cameras
        self._be_service(index, EngineService(self._shared, index, self._models, restarted), "engine")

    def _be_service(self, index: int, service: EngineService | Coordinator, kind: str) -> NoReturn:
        is_vital = index in self._vital
        try:
            service.run(lambda: self._report.send((index, None)) if is_vital else None)
        except Exception as error:
            is_first_start = is_vital and index not in self._has_served and not service.has_started
            if isinstance(error, DarkserveError) and is_first_start:
                self._report.send((index, error))
            else:
                log.exception("The %s failed", kind)
            os._exit(1)
        os._exit(0)
