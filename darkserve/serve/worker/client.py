"""An HTTP worker's connection to one engine. It lives on the worker's event loop."""

import asyncio
import logging
from collections.abc import Callable
from typing import NamedTuple

from darkserve.runtime.result_builder import ResultBuilder
from darkserve.serve.errors import NotReadyError
from darkserve.serve.ipc import messages
from darkserve.serve.ipc.messages import Cancel, Done, EngineStatus, ModelStatus, Submit
from darkserve.serve.ipc.state import SharedState
from darkserve.serve.worker.lease import RequestLease

log = logging.getLogger(__name__)

RETRY_SECONDS = 1


class _Pending(NamedTuple):
    answer: asyncio.Future[tuple[Done, ResultBuilder]]
    model: str
    lease: RequestLease
    fingerprint: Callable[[], int]


class EngineClient(asyncio.Protocol):
    def __init__(self, shared: SharedState, worker: int, engine: int) -> None:
        self.heartbeat = shared.heartbeats[engine]
        self.status = EngineStatus(shared.settings.devices[engine])
        self.models: dict[str, ModelStatus] = {}
        self.pending: dict[int, _Pending] = {}
        self.heard = asyncio.Event()  # from the engine, since this worker started
        self._shared = shared
        self._worker = worker
        self._channel = shared.channels[engine]
        self._builders: dict[str, ResultBuilder] = {}  # by model
        self._stale = False  # `models` are those of an engine that has died
        self._lost = asyncio.Event()

    @property
    def ready(self) -> bool:
        return self.status.ready and not self.heartbeat.hung

    async def stay_connected(self) -> None:
        loop = asyncio.get_running_loop()
        while True:
            self._unpacker = messages.Unpacker()
            self._lost.clear()
            try:
                await loop.create_connection(lambda: self, sock=self._channel.connect(self._worker))
                await self._lost.wait()
            except OSError as error:  # such as no free file descriptor
                log.error("Cannot connect to the engine on %s: %s. Trying again", self.status.device, error)
                await asyncio.sleep(RETRY_SECONDS)

    async def infer(
        self, request: Submit, lease: RequestLease, fingerprint: Callable[[], int]
    ) -> tuple[Done, ResultBuilder]:
        """The request's rows, and what builds their result. It raises the request's error."""
        answer = asyncio.get_running_loop().create_future()
        lease.hold()
        self.pending[request.id] = _Pending(answer, request.model, lease, fingerprint)
        self._send(request)
        try:
            return await answer
        except asyncio.CancelledError:
            if request.id in self.pending:
                self._send(Cancel(request.id))
            raise

    def _send(self, message: Submit | Cancel) -> None:
        if not self._transport.is_closing():  # if it is, connection_lost comes next, and answers the request
            self._transport.write(messages.pack(message))

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        self._transport = transport

    def data_received(self, data: bytes) -> None:
        for message in self._unpacker.feed(data):
            if isinstance(message, list):
                for done in message:
                    self._finish(done)
            elif isinstance(message, ResultBuilder):
                self._builders[message.model] = message
            else:
                self._update(message)

    def _update(self, status: EngineStatus) -> None:
        self.status = status
        self.models = messages.apply_changes({} if self._stale else self.models, status.models)
        self._stale = False
        self.heard.set()

    def connection_lost(self, exc: Exception | None) -> None:
        self.status = self.status._replace(ready=False, workspace_bytes=0, standby_bytes=0)
        self.models = {name: ModelStatus(name, model.queue, model.required) for name, model in self.models.items()}
        self._stale = True
        self._lost.set()
        for number, pending in list(self.pending.items()):
            progress = self._shared.arenas[self._worker].progress(pending.lease.offset)
            if progress:
                self._shared.quarantine.note(pending.fingerprint(), progress)
            self._finish(Done(number, NotReadyError(f"The engine on {self.status.device} failed, and is restarting")))

    def _finish(self, done: Done) -> None:
        pending = self.pending.pop(done.id)
        pending.lease.release()
        if pending.answer.cancelled():
            return
        if isinstance(done.outcome, Exception):
            pending.answer.set_exception(done.outcome)
        else:
            pending.answer.set_result((done, self._builders[pending.model]))
