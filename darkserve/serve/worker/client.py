"""An HTTP worker's connection to one engine. It lives on the worker's event loop."""

import asyncio
from collections.abc import Callable, Iterable
from typing import NamedTuple

from darkserve.results import Detections, Result
from darkserve.runtime.result_builder import ResultBuilder, with_children
from darkserve.serve.errors import NotReadyError
from darkserve.serve.ipc import messages
from darkserve.serve.ipc.messages import Cancel, Done, EngineStatus, ModelStatus, Submit
from darkserve.serve.ipc.state import EngineSlot, SharedState
from darkserve.serve.worker.lease import RequestLease

UNUSED_POLL_SECONDS = 0.02
LATE_SECONDS = 0.03  # a small network answers a full queue sooner


class Answer(NamedTuple):
    result: Result
    started: float  # time.monotonic(), as its first batch began
    finished: float


class _Pending(NamedTuple):
    answer: asyncio.Future[Answer]
    request: Submit
    warnings: tuple[str, ...]
    lease: RequestLease
    fingerprint: Callable[[], int]
    sent: float  # the event loop's time


class EngineClient(asyncio.Protocol):
    def __init__(
        self, shared: SharedState, worker: int, slot: EngineSlot, on_change: Callable[[Iterable[str]], None]
    ) -> None:
        """`on_change` is called after each new status, with the names of the models that it concerns."""
        self.slot = slot
        self.heartbeat = slot.heartbeat
        self.status = EngineStatus(slot.device)
        self.models: dict[str, ModelStatus] = {}
        self.pending: dict[int, _Pending] = {}
        self.heard = asyncio.Event()  # from the engine, since this worker started
        self._shared = shared
        self._worker = worker
        self._on_change = on_change
        self._builders: dict[str, ResultBuilder] = {}  # by model
        self._outgoing: list[Submit | Cancel] = []
        self._stale = False  # `models` are those of an engine that has died
        self._lost = asyncio.Event()

    @property
    def ready(self) -> bool:
        return self.status.ready and not self.heartbeat.hung

    @property
    def is_own(self) -> bool:
        """The workers are dealt out among each device's engines."""
        return self.slot.rank == self._worker % self.slot.engines_on_device

    @property
    def is_late(self) -> bool:
        oldest = next(iter(self.pending.values()), None)
        return oldest is not None and self._loop.time() > oldest.sent + LATE_SECONDS

    async def stay_connected(self) -> None:
        """Returns only if the server does without this engine."""
        while not (self.slot.in_use or self._shared.has_started):
            await asyncio.sleep(UNUSED_POLL_SECONDS)
        self._loop = asyncio.get_running_loop()
        while self.slot.in_use:
            self._unpacker = messages.Unpacker()
            self._lost.clear()
            connection = await self.slot.channel.connect_patiently(self._worker)
            await self._loop.create_connection(lambda: self, sock=connection)
            await self._lost.wait()

    async def infer(
        self, request: Submit, warnings: tuple[str, ...], lease: RequestLease, fingerprint: Callable[[], int]
    ) -> Answer:
        """Raises the request's error. `warnings` are from its decoding, and go into its result."""
        answer = self._loop.create_future()
        lease.hold()
        self.pending[request.id] = _Pending(answer, request, warnings, lease, fingerprint, self._loop.time())
        self._send(request)
        try:
            return await answer
        except asyncio.CancelledError:
            if request.id in self.pending:
                self._send(Cancel(request.id))
            raise

    def _send(self, message: Submit | Cancel) -> None:
        """The messages of one turn of the event loop go in one write, and so wake the engine once."""
        if not self._outgoing:
            self._loop.call_soon(self._flush)
        self._outgoing.append(message)

    def _flush(self) -> None:
        if self._outgoing and not self._transport.is_closing():  # if it is, connection_lost answers the requests
            self._transport.write(b"".join(map(messages.pack, self._outgoing)))
        self._outgoing.clear()

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        self._transport = transport

    def data_received(self, data: bytes) -> None:
        for message in self._unpacker.feed(data):
            if isinstance(message, list):
                self._finish(message)
            elif isinstance(message, ResultBuilder):
                self._builders[message.model] = message
            else:
                self._update(message)

    def _update(self, status: EngineStatus) -> None:
        changed = [model.name for model in status.models]
        if self._stale or status.ready != self.status.ready:
            changed += self.models
        self.status = status
        self.models = messages.apply_changes({} if self._stale else self.models, status.models)
        self._stale = False
        self._on_change(changed)
        self.heard.set()

    def connection_lost(self, exc: Exception | None) -> None:
        self.status = self.status._replace(ready=False, workspace_bytes=0, standby_bytes=0)
        self.models = {name: ModelStatus(name, model.queue, model.required) for name, model in self.models.items()}
        self._stale = True
        self._outgoing.clear()
        self._on_change(self.models)
        self._lost.set()
        for number, pending in list(self.pending.items()):
            progress = self._shared.arenas[self._worker].progress(pending.lease.offset)
            if progress:
                self._shared.quarantine.note(pending.fingerprint(), progress)
            self._finish([Done(number, NotReadyError(f"The engine on {self.status.device} failed, and is restarting"))])

    def _finish(self, batch: list[Done]) -> None:
        """Answers the requests of one batch. Their results are built together, which costs little more than one."""
        answered = []
        for done in batch:
            pending = self.pending.pop(done.id)
            pending.lease.release()
            if pending.answer.cancelled():
                continue
            if isinstance(done.outcome, Exception):
                pending.answer.set_exception(done.outcome)
            else:
                answered.append((pending, done, done.outcome))
        if not answered:
            return
        waiting, dones, rows = zip(*answered, strict=True)
        sizes = [(pending.request.shape[1], pending.request.shape[0]) for pending in waiting]
        builder = self._builders[waiting[0].request.model]
        warnings = [pending.warnings + done.warnings for pending, done, _ in answered]
        results = builder.build(rows, sizes, warnings)
        for pending, done, result in zip(waiting, dones, results, strict=True):
            if done.children:
                assert isinstance(result, Detections)
                result = with_children(result, done.children, self._builders.get(pending.request.options.then or ""))
            pending.answer.set_result(Answer(result, done.started, done.finished))
