"""A connection between two of the server's event loops, for messages and for calls that have an answer."""

import asyncio
import itertools
import socket
import traceback
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple

from darkserve.errors import DarkserveError
from darkserve.serve.errors import InternalError, NotReadyError
from darkserve.serve.ipc.messages import Unpacker, pack

MOST_UNSENT_BYTES = 8 << 20


class _Call(NamedTuple):
    id: int
    question: object


class _Return(NamedTuple):
    id: int
    outcome: object  # an exception is raised


class Link(asyncio.Protocol):
    """It outlasts its connections. While it has none, messages are dropped and calls fail."""

    def __init__(
        self,
        peer: str,
        on_message: Callable[[Any], None],
        on_call: Callable[[Any], Awaitable[object]] | None = None,
    ) -> None:
        """`peer` names the other end, at the start of a sentence."""
        self._peer = peer
        self._on_message = on_message
        self._on_call = on_call
        self._transport: asyncio.Transport | None = None
        self._ids = itertools.count()
        self._answers: dict[int, asyncio.Future[object]] = {}
        self._tasks: set[asyncio.Task[None]] = set()

    async def run(self, connection: socket.socket, greeting: object = None) -> None:
        """Until the other end has gone. Any `greeting` is the first message. It raises what `on_message` does."""
        loop = asyncio.get_running_loop()
        self._unpacker = Unpacker()
        self._lost: asyncio.Future[Exception | None] = loop.create_future()
        transport, _ = await loop.create_connection(lambda: self, sock=connection)
        try:
            if greeting is not None:
                self.send(greeting)
            cause = await asyncio.shield(self._lost)
        finally:
            transport.abort()
        if cause and not isinstance(cause, ConnectionError):
            raise cause

    @property
    def can_send(self) -> bool:
        """False while the other end is gone, or has stopped reading."""
        transport = self._transport
        return bool(transport and not transport.is_closing() and transport.get_write_buffer_size() < MOST_UNSENT_BYTES)

    def send(self, message: Any) -> None:
        if self._transport and not self._transport.is_closing():
            self._transport.write(pack(message))

    async def call(self, question: object, timeout: float | None) -> Any:
        if not self.can_send:
            raise self._restarting()
        number = next(self._ids)
        answer = self._answers[number] = asyncio.get_running_loop().create_future()
        self.send(_Call(number, question))
        try:
            outcome = await asyncio.wait_for(answer, timeout)
        except TimeoutError:
            raise NotReadyError(f"{self._peer} does not answer") from None
        finally:
            del self._answers[number]
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        self._transport = transport

    def data_received(self, data: bytes) -> None:
        for message in self._unpacker.feed(data):
            if isinstance(message, _Return):
                self._settle(message.id, message.outcome)
            elif isinstance(message, _Call):
                task = asyncio.create_task(self._answer(message))
                self._tasks.add(task)
                task.add_done_callback(self._tasks.discard)
            else:
                self._on_message(message)

    def connection_lost(self, exc: Exception | None) -> None:
        self._transport = None
        for number in self._answers:
            self._settle(number, self._restarting())
        for task in self._tasks:
            task.cancel()
        self._lost.set_result(exc)

    def _restarting(self) -> NotReadyError:
        return NotReadyError(f"{self._peer} is starting or restarting")

    def _settle(self, number: int, outcome: object) -> None:
        answer = self._answers.get(number)
        if answer and not answer.done():
            answer.set_result(outcome)

    async def _answer(self, call: _Call) -> None:
        assert self._on_call
        try:
            outcome = await self._on_call(call.question)
        except DarkserveError as error:
            outcome = error
        except Exception as error:
            outcome = InternalError("".join(traceback.format_exception(error)))
        self.send(_Return(call.id, outcome))
