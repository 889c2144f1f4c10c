"""The scheduler behind IPC: the workers' requests go in, and their results go back.

There is no thread that only listens: an executor with nothing to do reads the sockets itself. So a lone request starts
at once, and under load the requests that came during one batch are read in one go and make the next.
"""

import threading
import time
import traceback
from collections.abc import Callable, Iterable
from concurrent.futures import CancelledError
from dataclasses import dataclass
from typing import TypeVar, cast

from darkserve.errors import ChannelsError, DarkserveError, DeviceMemoryError
from darkserve.media.decode import checked_jpeg
from darkserve.runtime.scheduler import Batch, Models, Request, Scheduler
from darkserve.serve.engine.server import EngineServer, Peer
from darkserve.serve.errors import DeadlineError, InternalError, NotReadyError
from darkserve.serve.ipc.memory import Progress
from darkserve.serve.ipc.messages import InferenceRequest, InferenceResult, pack

T = TypeVar("T")
EXECUTORS = 2  # one batch's copies and replies overlap the other's computing
PROGRESS_CPU_SECONDS = 0.2
LONGEST_BATCH_SECONDS = 1800  # after this, using the CPU is an endless loop and no longer progress


@dataclass(eq=False, slots=True, kw_only=True)
class _Remote(Request):
    peer: Peer
    id: int
    offset: int


class Executors:
    def __init__(self, server: EngineServer, models: Models) -> None:
        self._server, self._scheduler, self._metrics = server, Scheduler(models, server.wake), server.metrics
        self._listening, self._backlog = threading.Lock(), threading.Event()
        self._on_gpu = server.status.device.startswith("cuda")
        self._requests: dict[tuple[Peer, int], _Remote] = {}  # until they are answered
        # For each busy executor, by the clock of its CPU time: since when. And that with its CPU time, as last seen.
        self._busy_since: dict[int, float] = {}
        self._seen: dict[tuple[int, float], float] = {}

    def run(self, spare: bool = False) -> None:
        """One executor. It returns only by raising: its batch then stays unfinished, so no suspect runs after it.

        A spare one works only while requests are left over from a batch. Before that, it would make batches smaller.
        """
        while not spare or self._backlog.wait():
            with self._listening:
                batch = self._wait_for_batch()
                # Waking another executor to listen would add a tenth to the wait of a GPU's lone client.
                while self._on_gpu and batch.size == self._scheduler.running == 1 and not self._backlog.is_set():
                    self._watched(self._execute, batch)
                    batch = self._wait_for_batch()
            self._watched(self._execute, batch)

    def has_progressed(self) -> bool:
        """Whether every executor has, since the last True. CPU time counts, except on a GPU, where waits spin."""
        busy = {(clock, since): time.clock_gettime(clock) for clock, since in self._busy_since.copy().items()}
        for work in busy.keys() & self._seen.keys():
            computing = not self._on_gpu and busy[work] > self._seen[work] + PROGRESS_CPU_SECONDS
            if not computing or time.monotonic() > work[1] + LONGEST_BATCH_SECONDS:
                return False
        self._seen = busy
        return True

    def _watched(self, work: Callable[[T], None], argument: T) -> None:
        own = hasattr(time, "pthread_getcpuclockid")  # macOS has only the process's
        clock = time.pthread_getcpuclockid(threading.get_ident()) if own else time.CLOCK_PROCESS_CPUTIME_ID
        self._busy_since[clock] = time.monotonic()
        try:
            work(argument)
        finally:
            self._busy_since.pop(clock, None)

    def _wait_for_batch(self) -> Batch:
        self._listen(wait=False)
        while (batch := self._scheduler.next_batch()) is None:
            self._listen(wait=True)
        (self._backlog.set if self._scheduler.queued else self._backlog.clear)()
        return batch

    def _listen(self, wait: bool) -> None:
        for peer, message in self._server.read(wait):
            if isinstance(message, InferenceRequest):
                number, model, offset, shape, options, alone, jpeg = message
                block = peer.arena.array(offset, jpeg[:1] if jpeg else shape)
                pixels = checked_jpeg(block, shape, jpeg[1]) if jpeg else block
                request = _Remote(pixels, options, model, alone, peer=peer, id=number, offset=offset)
                self._requests[peer, number] = request
                self._scheduler.submit(request)
            else:
                keys = [(peer, message.id)] if message else [key for key in list(self._requests) if key[0] is peer]
                self._watched(self._reply, filter(self._scheduler.cancel, filter(None, map(self._requests.get, keys))))

    def _execute(self, batch: Batch) -> None:
        requests = cast(list[_Remote], batch.requests)
        for request in requests:
            request.peer.arena.mark(request.offset, Progress.ALONE if request.alone else Progress.IN_BATCH)
        self._scheduler.execute(batch)
        for request in requests:  # a crash from here on may lose their results, but is not their doing
            request.peer.arena.mark(request.offset, Progress.WAITING)
        if batch.size:
            self._metrics.record("batch_size", requests[0].model, value=batch.size)
        self._reply(cast(list[_Remote], self._scheduler.finish(batch)))

    def _reply(self, requests: Iterable[_Remote]) -> None:
        by_peer: dict[Peer, list[InferenceResult]] = {}
        for request in requests:
            del self._requests[request.peer, request.id]
            assert request.outcome is not None
            outcome = self._refusal(request, error) if isinstance(error := request.outcome, Exception) else error
            result = InferenceResult(request.id, outcome, request.started, request.finished)
            by_peer.setdefault(request.peer, []).append(result)
        for peer, results in by_peer.items():
            peer.send(pack(results))

    def _refusal(self, request: Request, error: Exception) -> Exception:
        if isinstance(error, CancelledError):
            self._metrics.record("dropped", request.model)
            return DeadlineError()
        if isinstance(error, DeviceMemoryError):
            return NotReadyError(f"The device has no memory for {request.model} just now: {error}")
        if isinstance(error, ChannelsError):
            return NotReadyError(f"{request.model} changed its input while this request waited. Try again")
        if isinstance(error, DarkserveError):
            return error
        return InternalError("".join(traceback.format_exception(error)))
