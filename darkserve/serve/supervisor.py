"""Starts child processes, starts them again when they die or hang, and ends them. `serve` and `detect` both use it."""

import logging
import multiprocessing
import os
import signal
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import NoReturn, Protocol

from darkserve.serve.ipc.heartbeat import Heartbeat

log = logging.getLogger(__name__)

LONGEST_PAUSE = 30  # seconds between the starts of a process that keeps dying
CHECK_SECONDS = 0.1


class Stoppable(Protocol):
    should_exit: bool


@dataclass(eq=False)
class Child:
    """It starts with `Supervisor.signals` blocked, and dies with its parent."""

    kind: str  # such as engine or worker
    run: Callable[[], object]
    on_death: Callable[[str], object]  # takes a sentence. Unless it raises or removes the child, that starts again.
    heartbeat: Heartbeat | None = None
    on_start: Callable[[int], object] = lambda _: None  # takes the process's id
    process: BaseProcess | None = None
    started: float = 0.0
    pause: float = 0.0
    due: float = 0.0  # when to start it, while it has no process


class Supervisor:
    """Children are forked, so start them only while this process has no other thread and has not touched a GPU."""

    def __init__(self, signals: Sequence[signal.Signals]) -> None:
        self.signals = signals
        self._children: list[Child] = []
        self._lifeline, self._lifeline_end = os.pipe()  # the children see it close however this process ends

    def add(self, child: Child) -> None:
        self._children.append(child)
        self._start(child)

    def remove(self, child: Child) -> None:
        self._children.remove(child)
        if child.process:
            child.process.kill()
            child.process.join()
            child.process = None

    def close(self) -> None:
        for child in list(self._children):
            self.remove(child)
        os.close(self._lifeline)
        os.close(self._lifeline_end)

    def wait(self, *pipes: Connection) -> None:
        """Briefly, until a child dies or a pipe can be read."""
        wait([*pipes, *(child.process.sentinel for child in self._children if child.process)], CHECK_SECONDS)

    def dead(self) -> list[Child]:
        return [child for child in self._children if child.process and not child.process.is_alive()]

    def check(self, dead: Sequence[Child]) -> None:
        """Deals with the `dead`, kills the hung, and starts those whose pause is over. Call it after each `wait`."""
        for child in dead:
            if child.process:
                self._on_death(child)
        for child in self._children:
            if child.process is None and child.due <= time.monotonic():
                self._start(child)
            elif child.process and child.heartbeat and child.heartbeat.check():
                limit = child.heartbeat.limit
                log.error("The %s process %d has made no progress for %g s", child.kind, child.process.pid, limit)
                child.process.kill()

    def stop(self, children: Sequence[Child], timeout: float) -> None:
        """Sends them SIGTERM, and waits for them to end."""
        processes = [child.process for child in children if child.process]
        for process in processes:
            process.terminate()
        end = time.monotonic() + timeout
        for process in processes:
            process.join(max(0, end - time.monotonic()))

    def _on_death(self, child: Child) -> None:
        assert child.process
        what = f"The {child.kind} process {child.process.pid} ended with status {child.process.exitcode}"
        child.process.close()
        child.process = None
        if child.heartbeat:
            child.heartbeat.reset()
        child.on_death(what)
        if child not in self._children:
            return
        steady = time.monotonic() - child.started > LONGEST_PAUSE
        child.pause = 0.1 if steady else min(max(2 * child.pause, 0.1), LONGEST_PAUSE)
        child.due = time.monotonic() + child.pause
        log.error("%s. It starts again in %g s", what, child.pause)

    def _start(self, child: Child) -> None:
        if child.heartbeat:
            child.heartbeat.reset()
        process = multiprocessing.get_context("fork").Process(target=self._be_child, args=(child,))
        child.started = time.monotonic()
        signal.pthread_sigmask(signal.SIG_BLOCK, self.signals)
        try:
            process.start()
            child.process = process
        finally:
            signal.pthread_sigmask(signal.SIG_UNBLOCK, self.signals)
        child.on_start(process.pid or 0)

    def _be_child(self, child: Child) -> None:
        os.close(self._lifeline_end)
        threading.Thread(target=self._die_with_parent, name="lifeline", daemon=True).start()
        child.run()

    def _die_with_parent(self) -> NoReturn:
        os.read(self._lifeline, 1)
        os._exit(1)
