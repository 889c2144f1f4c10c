"""A connection on which small uploads skip the web framework."""

import asyncio
from functools import partial
from typing import Any

import httptools
from fastapi import Response
from starlette.types import Receive, Scope, Send

from darkserve.api import envelope, native
from darkserve.api.connection import Connection
from darkserve.api.intake import ON_LOOP_BYTES, declared_size
from darkserve.api.replies import failure_of
from darkserve.api.upload import Upload
from darkserve.serve.errors import OverloadedError
from darkserve.serve.gateway import Gateway
from darkserve.serve.ticket import QUEUE_FULL, Ticket

HELD_SECONDS = 0.05  # a slower body goes the long way, where it is counted and timed as it arrives

_ROUTES = {route.encode(): route for route in native.IMAGE_ROUTES}
_FULL = failure_of(OverloadedError(QUEUE_FULL), "")
_REFUSAL = envelope.error_reply("/detect", _FULL)
_STATUS_LINES = {200: b"HTTP/1.1 200 OK", 429: b"HTTP/1.1 429 Too Many Requests"}


class ShortCut(Connection):
    """Keeps a small upload from uvicorn until it is whole. Then it is queued or refused at once.

    With a small network the host's cores set the rate, and what the workers use is lost to the engine.
    """

    def __init__(self, gateway: Gateway, **arguments: Any) -> None:
        super().__init__(gateway.settings.upload_timeout, **arguments)
        self._gateway, self._refused = gateway, False
        self._held: Upload | None = None
        self._held_timer: asyncio.TimerHandle | None = None

    def connection_lost(self, exc: Exception | None) -> None:
        self._hand_over()
        super().connection_lost(exc)

    def shutdown(self) -> None:
        self._hand_over()
        super().shutdown()

    def _take_headers(self) -> None:
        url, headers, gateway = httptools.parse_url(self.url), dict(self.headers), self._gateway
        route, self._refused = _ROUTES.get(url.path), False
        if route and self._is_plain(headers) and envelope.has_key(gateway, headers):
            upload = Upload(gateway, route, url.query or b"", headers)
            if gateway.is_full(upload.model):
                return self._refuse(upload)
            if 0 < declared_size(headers) <= min(ON_LOOP_BYTES, gateway.settings.max_body):
                self._held = upload
                return None
        return super()._take_headers()

    def _take_body(self, body: bytes) -> None:
        if self._held:
            self._held.chunks.append(body)
        elif not self._refused:
            super()._take_body(body)

    def _take_end(self) -> None:
        if upload := self._let_go():
            self._admit(upload)
        elif not self._refused:
            super()._take_end()

    def _wait_for_more(self) -> None:
        if not self._held:
            super()._wait_for_more()
        elif not self._held_timer:
            self._held_timer = self.loop.call_later(HELD_SECONDS, self._hand_over)

    def _is_plain(self, headers: envelope.Headers) -> bool:
        """Whether one write answers it, and no header is repeated."""
        parser = self.parser
        return (
            (parser.get_method(), parser.get_http_version(), parser.should_keep_alive()) == (b"POST", "1.1", True)
            and not (self.expect_100_continue or self.flow.write_paused)
            and len(headers) == len(self.headers)
            and not self._unanswered  # or this reply would overtake an earlier one
        )

    def _let_go(self) -> Upload | None:
        if self._held_timer:
            self._held_timer.cancel()
        upload, self._held, self._held_timer = self._held, None, None
        return upload

    def _hand_over(self) -> None:
        if upload := self._let_go():
            self.scope["state"]["started"] = upload.started
            super()._take_headers()
            super()._take_body(b"".join(upload.chunks))

    def _admit(self, upload: Upload) -> None:
        """Its place is taken here: by the time that a task runs, the other workers would have filled it."""
        try:
            ticket = self._gateway.queued_ticket(upload.model)
        except OverloadedError:
            return self._refuse(upload)
        # uvicorn runs it as any other request, and so keeps the order of replies and waits for it at a stop.
        app, self.app = self.app, partial(self._answer, upload, ticket)
        super()._take_headers()
        self.app = app

    async def _answer(self, upload: Upload, ticket: Ticket, scope: Scope, receive: Receive, send: Send) -> None:
        reply, code = await upload.answer(ticket, receive)
        latest = self.cycle.scope is scope and self.cycle.keep_alive
        if latest and not (code or self.flow.write_paused or self.transport.is_closing()):
            self._write(reply, upload)  # `send` would write the headers and the body apart
            self.cycle.response_started = self.cycle.response_complete = True
            self.on_response_complete()
        else:
            reply.headers["x-request-id"] = upload.request_id
            await reply(scope, receive, send)
        upload.record(reply.status_code, code)

    def _refuse(self, upload: Upload) -> None:
        self._refused = True
        self._write(_REFUSAL, upload)
        upload.record(_FULL.status, _FULL.code)

    def _write(self, reply: Response, upload: Upload) -> None:
        request_id = b"x-request-id", upload.request_id.encode()
        headers = map(b": ".join, (*self.server_state.default_headers, *reply.raw_headers, request_id))
        self.transport.write(b"\r\n".join((_STATUS_LINES[reply.status_code], *headers, b"", reply.body)))
