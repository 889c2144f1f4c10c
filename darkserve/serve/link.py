"""An HTTP worker's connection to one engine. It lives on the worker's event loop."""

import asyncio
from collections.abc import Callable
from typing import NamedTuple

from darkserve.serve.errors import NotReadyError
from darkserve.serve.messages import Answer, Cancel, Card, Job, Unpacker, Update, pack
from darkserve.serve.ticket import Ticket
from darkserve.serve.wiring import QUEUES, Wiring


class _Pending(NamedTuple):
    answer: asyncio.Future[Answer]
    ticket: Ticket
    fingerprint: Callable[[], int]


class Link(asyncio.Protocol):
    def __init__(self, wiring: Wiring, worker: int, engine: int) -> None:
        self._wiring, self._worker, self._door = wiring, worker, wiring.doors[engine]
        self.state = Update(wiring.settings.devices[engine])
        self.cards: dict[str, Card] = {}
        self.queues: dict[str, int] = {}  # each model's, in the ledger
        self.pending: dict[int, _Pending] = {}
        self.heard = asyncio.Event()
        self._lost = asyncio.Event()

    async def stay_connected(self) -> None:
        loop = asyncio.get_running_loop()
        while True:
            self._unpacker = Unpacker()
            self._lost.clear()
            self._transport, _ = await loop.create_connection(lambda: self, sock=self._door.call(self._worker))
            await self._lost.wait()

    async def ask(self, job: Job, ticket: Ticket, fingerprint: Callable[[], int]) -> Answer:
        answer = asyncio.get_running_loop().create_future()
        ticket.hold()
        self.pending[job.id] = _Pending(answer, ticket, fingerprint)
        self._send(job)
        try:
            return await answer
        except asyncio.CancelledError:
            if job.id in self.pending:
                self._send(Cancel(job.id, job.model))
            raise

    def _send(self, message: Job | Cancel) -> None:
        if not self._transport.is_closing():  # if it is, connection_lost comes next, and answers the job
            self._transport.write(pack(message))

    def data_received(self, data: bytes) -> None:
        for message in self._unpacker.feed(data):
            if isinstance(message, Update):
                self.state = message
                self.cards.update((card.name, card) for card in message.cards)
                self.queues = {name: number % QUEUES for number, name in enumerate(self.cards)}
                self.heard.set()
            else:
                for answer in message:
                    self._finish(answer)

    def connection_lost(self, exc: Exception | None) -> None:
        self.state = self.state._replace(ready=False, workspace_bytes=0, standby_bytes=0)
        self.cards, self.queues = {}, {}
        for job_id, (_, ticket, fingerprint) in list(self.pending.items()):
            if progress := self._wiring.arenas[self._worker].progress(ticket.offset):
                self._wiring.suspects.note(fingerprint(), progress)
            self._finish(Answer(job_id, NotReadyError(f"The engine on {self.state.device} failed, and is restarting")))
        self._lost.set()

    def _finish(self, answer: Answer) -> None:
        pending = self.pending.pop(answer.id)
        pending.ticket.release()
        if not pending.answer.done():
            pending.answer.set_result(answer)
