"""Starts the server's processes, starts them again when they die or hang, and stops them."""

import logging
import multiprocessing
import os
import signal
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess
from typing import NoReturn, Protocol

from darkserve.errors import DarkserveError
from darkserve.serve.engine.on_disk import ModelOnDisk
from darkserve.serve.engine.service import EngineService
from darkserve.serve.ipc.state import SharedState
from darkserve.serve.worker.worker import Worker

log = logging.getLogger(__name__)

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
LONGEST_PAUSE = 30  # seconds between the starts of a process that keeps dying
WORKER_NICENESS = 5


class HttpServer(Protocol):
    should_exit: bool

    def run(self, sockets: list[socket.socket]) -> None:
        """Serve until `should_exit`, then finish the requests under way."""


MakeServer = Callable[[Worker], HttpServer]


def stop_on_signals(target: "HttpServer | Supervisor") -> None:
    for number in STOP_SIGNALS:
        signal.signal(number, lambda *_: setattr(target, "should_exit", True))
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)


def _give_way_to_engines() -> None:
    """Every answer waits for an engine, so a worker that wakes should not take an engine's core."""
    with suppress(OSError):  # a sandbox may forbid it
        os.nice(WORKER_NICENESS)
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


@dataclass(eq=False)
class _Child:
    kind: str  # engine or worker
    index: int
    process: BaseProcess | None = None
    started: float = 0.0
    pause: float = 0.0
    due: float = 0.0  # when to start it, while it has no process
    has_served: bool = False  # an engine has been ready at least once


class Supervisor:
    """It has no threads and never touches a device, so it can fork at any time.

    A device's first engine starts alone. It compiles and times the kernels, and the others find them in the cache.
    """

    def __init__(
        self, shared: SharedState, models: list[ModelOnDisk], listeners: list[socket.socket], make_server: MakeServer
    ) -> None:
        self._shared = shared
        self._models = models
        self._listeners = listeners
        self._make_server = make_server
        self._engines = {index: _Child("engine", index) for index in range(len(shared.settings.devices))}
        self._workers = [_Child("worker", index) for index in range(len(listeners))]
        # An engine reports its index, with None when it is ready, or with the error that keeps it from starting.
        self._reports, self._report = multiprocessing.Pipe(duplex=False)
        self._lifeline, self._lifeline_end = os.pipe()  # the children see it close however this process ends
        self._on_ready: Callable[[], None] = lambda: None
        self.should_exit = False

    @property
    def _children(self) -> list[_Child]:
        return [*self._engines.values(), *self._workers]

    def run(self, on_ready: Callable[[], None]) -> None:
        """`on_ready` is called when all the engines are first ready, and again after each restart of one."""
        self._on_ready = on_ready
        stop_on_signals(self)
        try:
            while not self.should_exit:
                self._supervise()
            self._finish_requests()
        finally:
            for process in filter(None, (child.process for child in self._children)):
                process.kill()
                process.join()

    def _supervise(self) -> None:
        children = self._children
        for child in children:
            if child.process is None and child.due <= time.monotonic():
                self._start(child)
        wait([self._reports, *(child.process.sentinel for child in children if child.process)], timeout=0.1)
        dead = [child for child in children if child.process and not child.process.is_alive()]
        while self._reports.poll():
            self._take_report(*self._reports.recv())
        for child in dead:
            if child.process and not self.should_exit:
                self._on_death(child)
        self._kill_hung_engines()

    def _take_report(self, index: int, error: DarkserveError | None) -> None:
        child = self._engines[index]
        if error:
            self._give_up(child, error)
            return
        if not child.has_served and self._shared.engines[index].rank == 0:
            self._add_engines(self._shared.engines[index].device)
        child.has_served = True
        self._check_started()

    def _add_engines(self, device: str) -> None:
        for index, slot in enumerate(self._shared.engines):
            if slot.device == device and slot.in_use:
                self._engines.setdefault(index, _Child("engine", index))

    def _check_started(self) -> None:
        if all(child.has_served for child in self._engines.values()):
            self._shared.set_started()
            self._on_ready()

    def _give_up(self, child: _Child, error: DarkserveError) -> None:
        """An engine cannot start. That ends the server, unless the engine was only added for speed."""
        if self._shared.settings.engines or self._shared.engines[child.index].rank == 0:
            raise error
        log.warning("A further engine could not start, so the server goes on without it: %s", error)
        if child.process:
            child.process.kill()
            child.process.join()
            child.process = None
        del self._engines[child.index]
        self._check_started()

    def _kill_hung_engines(self) -> None:
        for index, child in self._engines.items():
            heartbeat = self._shared.engines[index].heartbeat
            if child.process and heartbeat.check():
                log.error("The engine process %d has made no progress for %g s", child.process.pid, heartbeat.limit)
                child.process.kill()

    def _on_death(self, child: _Child) -> None:
        assert child.process
        what = f"The {child.kind} process {child.process.pid} ended with status {child.process.exitcode}"
        child.process.close()
        child.process = None
        if child.kind == "worker":
            self._shared.memory.clear(child.index)
            self._shared.queues.clear(child.index)
        elif child.has_served:
            self._shared.engines[child.index].heartbeat.reset()
        else:
            self._give_up(child, DarkserveError(f"{what} before it was ready"))
            return
        steady = time.monotonic() - child.started > LONGEST_PAUSE
        child.pause = 0.1 if steady else min(max(2 * child.pause, 0.1), LONGEST_PAUSE)
        child.due = time.monotonic() + child.pause
        self._shared.metrics["supervisor", 0].record("restarts", child.kind)
        log.error("%s. It starts again in %g s", what, child.pause)

    def _finish_requests(self) -> None:
        log.info("Stopping, once the requests under way are answered")
        for listener in self._listeners:
            listener.close()
        processes = [child.process for child in self._workers if child.process]
        for process in processes:
            process.terminate()
        end = time.monotonic() + self._shared.settings.upload_timeout + self._shared.settings.deadline + 5
        for process in processes:
            process.join(max(0, end - time.monotonic()))

    def _start(self, child: _Child) -> None:
        child.process = multiprocessing.get_context("fork").Process(target=self._be_child, args=(child,))
        child.started = time.monotonic()
        signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)  # until the child has handlers of its own
        try:
            child.process.start()
        finally:
            signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
        if child.kind == "engine":
            device = self._shared.engines[child.index].device
            log.info("Engine process %d serves device %s", child.process.pid, device)

    def _be_child(self, child: _Child) -> None:
        os.close(self._lifeline_end)
        threading.Thread(target=self._die_with_parent, name="lifeline", daemon=True).start()
        own = self._listeners.pop(child.index) if child.kind == "worker" else None
        for listener in self._listeners:
            listener.close()
        if own is None:
            self._be_engine(child)
        _give_way_to_engines()
        server = self._make_server(Worker(self._shared, child.index))
        stop_on_signals(server)
        server.run([own])

    def _be_engine(self, child: _Child) -> NoReturn:
        # The stop signals stay blocked: sent to the whole group, they must not end it before the workers are done.
        engine = EngineService(self._shared, child.index, self._models, restarted=child.has_served)
        try:
            engine.run(lambda: self._report.send((child.index, None)))
        except Exception as error:
            if isinstance(error, DarkserveError) and not (child.has_served or engine.has_started):
                self._report.send((child.index, error))
            else:
                log.exception("The engine failed")
        os._exit(1)

    def _die_with_parent(self) -> NoReturn:
        os.read(self._lifeline, 1)
        os._exit(1)
