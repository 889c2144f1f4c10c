"""The one thing that happens below ASGI: an overload's 429s, which cost far more CPU time in the application."""

import time
from contextlib import suppress
from functools import cache
from typing import Any

from darkserve.api import middleware, native
from darkserve.api.connection import Connection
from darkserve.api.intake import admit, query_fields
from darkserve.serve.errors import OverloadedError
from darkserve.serve.ipc.messages import ModelStatus
from darkserve.serve.worker.worker import Worker

_refusal = cache(lambda message: middleware.error_reply("/detect", OverloadedError(message), ""))


class FastRefusal(Connection):
    """Makes the handler's own first check as the headers arrive. Whatever passes it goes on to the application."""

    def __init__(self, gateway: Worker, **arguments: Any) -> None:
        super().__init__(gateway.settings.upload_timeout, **arguments)
        self._gateway = gateway
        self._passed: ModelStatus | None = None  # the model of a request that has passed, until its handler starts

    def on_message_complete(self) -> None:
        """A request that came whole takes its place now. Else all that are read before its handler runs would pass."""
        super().on_message_complete()
        model, self._passed = self._passed, None
        if model:
            with suppress(OverloadedError):  # another worker has taken the place, so the handler refuses it
                admit(self._gateway, model, lease := self._gateway.lease())
                self.scope["lease"] = lease  # type: ignore[typeddict-unknown-key]
                self.loop.call_soon(lease.release)  # the handler holds it by then

    def answer_at_once(self) -> bytes | None:
        started, (path, _, query) = time.monotonic(), self.url.partition(b"?")
        if path not in (b"/detect", b"/classify") or self.parser.get_method() != b"POST":
            return None
        headers = dict(reversed(self.headers))
        try:
            if b"origin" not in headers and middleware.has_key(self._gateway, headers):
                self._passed = native.admit_unread(self._gateway, query_fields(query), headers)
                self.loop.call_soon(setattr, self, "_passed", None)
        except OverloadedError as error:
            request_id, route = middleware.request_id_of(headers), path.decode()
            reply, code = _refusal(str(error))
            middleware.record(self._gateway, request_id, "POST", route, route, reply.status_code, code, started)
            lines = (*self.server_state.default_headers, *reply.raw_headers, (b"x-request-id", request_id.encode()))
            return b"\r\n".join((b"HTTP/1.1 429 Too Many Requests", *map(b": ".join, lines), b"", reply.body))
        return None
