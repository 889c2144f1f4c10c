"""An engine's connection to one HTTP worker: requests come in, and their rows go back."""

import socket
import threading
import traceback
from concurrent.futures import CancelledError
from contextlib import suppress
from dataclasses import dataclass

from darkserve.engines.engine import Pixels
from darkserve.errors import ChannelsError, DarkserveError, DeviceMemoryError
from darkserve.media.decode import checked_jpeg
from darkserve.runtime.request import OnDone, Request
from darkserve.runtime.result_builder import ResultBuilder
from darkserve.serve.errors import DeadlineError, InternalError, NotReadyError
from darkserve.serve.ipc.memory import Arena
from darkserve.serve.ipc.messages import Cancel, Done, Message, Submit, Unpacker, pack
from darkserve.serve.metrics import Metrics

_RECEIVE_BYTES = 1 << 16
_Builders = tuple[ResultBuilder | None, ResultBuilder | None]  # of a request's first and second model


@dataclass(eq=False, slots=True, kw_only=True)
class PeerRequest(Request):
    id: int  # the worker's number for it
    arena: Arena
    offset: int  # of its image


class Peer:
    def __init__(self, connection: socket.socket, arena: Arena, metrics: Metrics) -> None:
        self.connection = connection
        self.gone = False
        self._arena = arena
        self._metrics = metrics
        self._unpacker = Unpacker()
        self._sending = threading.Lock()
        self._unanswered: dict[int, PeerRequest] = {}
        self._builders: dict[str, ResultBuilder] = {}  # the one that the worker has, for each model

    def receive(self, on_done: OnDone) -> tuple[list[PeerRequest], list[PeerRequest]]:
        """The new requests, and the cancelled ones. A worker that has gone cancels all."""
        try:
            data = self.connection.recv(_RECEIVE_BYTES)
        except OSError:
            data = b""
        if not data:
            self.gone = True
            return [], list(self._unanswered.values())
        new = []
        cancelled = []
        for message in self._unpacker.feed(data):
            if isinstance(message, Cancel):
                request = self._unanswered.get(message.id)
                cancelled += [request] if request else []
                continue
            pixels = self._pixels(message)
            if pixels is not None:
                new.append(self._request(message, pixels, on_done))
        return new, cancelled

    def _request(self, message: Submit, pixels: Pixels, on_done: OnDone) -> PeerRequest:
        request = PeerRequest(
            pixels,
            message.options,
            model=message.model,
            alone=message.alone,
            on_done=on_done,
            id=message.id,
            arena=self._arena,
            offset=message.offset,
        )
        self._unanswered[message.id] = request
        return request

    def _pixels(self, message: Submit) -> Pixels | None:
        """None if the worker has died, and the one that replaced it has used the memory again."""
        if not message.jpeg:
            return self._arena.array(message.offset, message.shape)
        length, orientation = message.jpeg
        return checked_jpeg(self._arena.array(message.offset, (length,)), orientation)

    def reply(self, requests: list[PeerRequest]) -> None:
        """Sends the outcomes of one batch. A second model's batch may end requests of several first ones."""
        by_builders: dict[_Builders, list[Done]] = {}
        for request in requests:
            del self._unanswered[request.id]
            outcome = request.outcome
            builders: _Builders = (request.builder, request.children_builder)
            if isinstance(outcome, Exception):
                outcome = self._refusal(request, outcome)
                builders = (None, None)
            assert outcome is not None
            done = Done(request.id, outcome, request.started, request.finished, request.all_warnings, request.children)
            by_builders.setdefault(builders, []).append(done)
        for builders, answers in by_builders.items():
            self._send_answers(pack(answers), builders)

    def _send_answers(self, packed: bytes, builders: _Builders) -> None:
        """After the builders for their rows, if the worker lacks those."""
        with self._sending:
            for builder in builders:
                if builder and self._builders.get(builder.model) is not builder:
                    self._builders[builder.model] = builder
                    packed = pack(builder) + packed
            self._write(packed)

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

    def send(self, message: Message) -> None:
        with self._sending:
            self._write(pack(message))

    def _write(self, packed: bytes) -> None:
        with suppress(OSError):  # that the worker has gone shows when its socket is next read
            self.connection.sendall(packed)

    def disconnect(self) -> None:
        with suppress(OSError):
            self.connection.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        with self._sending:
            self.connection.close()
