"""uvicorn's HTTP connection, with a short cut for the commonest reply of an overload, and never idle for good."""

import asyncio
import time
from typing import Any

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from darkserve.api import envelope
from darkserve.api.replies import failure_of
from darkserve.serve.errors import OverloadedError
from darkserve.serve.gateway import Gateway
from darkserve.serve.ticket import QUEUE_FULL

_ROUTES = {route.encode(): route for route in envelope.IMAGE_ROUTES}
_FULL = failure_of(OverloadedError(QUEUE_FULL), "")
_REPLY = envelope.error_reply("/detect", _FULL)


class Connection(HttpToolsProtocol):
    """Gives the 429 that `Envelope` would, with no task and in one write, which leaves more cores for the answers."""

    def __init__(self, gateway: Gateway, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._gateway, self._refused = gateway, False

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._time_silence()

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        self._time_silence()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        if self.timeout_keep_alive_task:  # uvicorn leaves it after a reset, and it keeps all of this until it is due
            self.timeout_keep_alive_task.cancel()

    def on_headers_complete(self) -> None:
        path, _, query = self.url.partition(b"?")
        route, headers = _ROUTES.get(path, ""), dict(self.headers)
        self._refused = (
            envelope.meets_full_queue(self._gateway, route, query, headers)
            and envelope.has_key(self._gateway, headers)
            and self._needs_only_a_write()
        )
        if self._refused:
            self._refuse(route, envelope.request_id_of(headers))
        else:
            super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        if not self._refused:
            super().on_body(body)

    def on_message_complete(self) -> None:
        if not self._refused:
            super().on_message_complete()

    @property
    def _owes_no_reply(self) -> bool:
        return self.cycle is None or self.cycle.response_complete

    def _time_silence(self) -> None:
        """uvicorn starts this timer only as a reply ends, and any later byte stops it, such as a refused body's."""
        if self._owes_no_reply:
            self.timeout_keep_alive_task = self.loop.call_later(
                self.timeout_keep_alive, self.timeout_keep_alive_handler
            )

    def _needs_only_a_write(self) -> bool:
        parser = self.parser
        return (
            (parser.get_method(), parser.get_http_version(), parser.should_keep_alive()) == (b"POST", "1.1", True)
            and not (self.expect_100_continue or parser.should_upgrade() or self.flow.write_paused)
            and self._owes_no_reply  # or this reply would overtake an earlier one
        )

    def _refuse(self, route: str, request_id: str) -> None:
        started = time.monotonic()
        headers = [*self.server_state.default_headers, *_REPLY.raw_headers, (b"x-request-id", request_id.encode())]
        lines = [b"HTTP/1.1 429 Too Many Requests", *map(b": ".join, headers), b"", _REPLY.body]
        self.transport.write(b"\r\n".join(lines))
        envelope.record(self._gateway, envelope.Outcome(request_id, "POST", route, route, 429, _FULL.code), started)
