"""uvicorn's HTTP connection, with the limits that it lacks, and deaf to offers of another protocol."""

import asyncio
from collections import deque
from collections.abc import Sized
from typing import Any

import httptools
from uvicorn.protocols.http.flow_control import FlowControl
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol, RequestResponseCycle

MAX_HEAD_BYTES = 1 << 16  # the address and the headers


class _Flow(FlowControl):
    """Reads no further while pipelined requests wait. uvicorn would pile them up without limit."""

    def __init__(self, transport: asyncio.Transport, pipeline: Sized) -> None:
        super().__init__(transport)
        self._pipeline = pipeline

    def resume_reading(self) -> None:
        if not self._pipeline:
            super().resume_reading()


class Connection(HttpToolsProtocol):
    """What passes the limits goes on to the `_take` methods, which give it to uvicorn."""

    def __init__(self, upload_timeout: float, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._upload_timeout = upload_timeout
        self._amid_request = False
        self._due: float | None = None  # for the rest of a request that no application is reading
        self._head_bytes = 0  # of reads that brought no part of a request to an end, so trailers count too
        self._cycles: deque[RequestResponseCycle] = deque()

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.flow = _Flow(transport, self.pipeline)
        self._wait_for_more()

    def connection_lost(self, exc: Exception | None) -> None:
        for cycle in self._cycles:  # uvicorn tells only the last of those pipelined, and the first is the one running
            if not cycle.response_complete:
                cycle.disconnected = True
                cycle.message_event.set()
        super().connection_lost(exc)
        self._unset_keepalive_if_required()  # uvicorn leaves it after a reset, and it keeps all of this until it is due

    def data_received(self, data: bytes) -> None:
        self._unset_keepalive_if_required()
        self._amid_request = True
        self._head_bytes += len(data)
        try:
            self._parse(data)
        except httptools.HttpParserError as error:
            inner = error.__context__  # the parser wraps what its callbacks raise
            message = f"Invalid HTTP: {inner if isinstance(inner, httptools.HttpParserError) else error}"[:200]
            self.logger.warning(message)
            self.send_400_response(message)
        else:
            self._wait_for_more()

    def on_headers_complete(self) -> None:
        self._head_bytes = len(self.url) + sum(len(name) + len(value) + 4 for name, value in self.headers)
        self._check_head()
        self._head_bytes, self._due = 0, None
        if not self.parser.should_upgrade():
            self._take_headers()

    def on_body(self, body: bytes) -> None:
        self._head_bytes = 0
        self._take_body(body)

    def on_message_complete(self) -> None:
        if not self.parser.should_upgrade():
            self._amid_request, self._head_bytes, self._due = False, 0, None
            self._take_end()

    def _take_headers(self) -> None:
        super().on_headers_complete()
        self._cycles.append(self.cycle)
        while self._cycles[0].response_complete:
            self._cycles.popleft()

    def _take_body(self, body: bytes) -> None:
        super().on_body(body)

    def _take_end(self) -> None:
        super().on_message_complete()

    def _parse(self, data: bytes | memoryview) -> None:
        """The parser skips the body of a request that offers an upgrade, so it gets that request again without."""
        while True:
            try:
                self.parser.feed_data(data)
            except httptools.HttpParserUpgrade as offer:
                head, data = self._head_without_upgrade(), memoryview(data)[offer.args[0] :]
                self.parser = httptools.HttpRequestParser(self)  # the old one is finished if the client said `close`
                self.parser.set_dangerous_leniencies(lenient_data_after_close=True)  # as uvicorn's own is
                self.parser.feed_data(head)
            else:
                return self._check_head()

    def _check_head(self) -> None:
        if self._head_bytes > MAX_HEAD_BYTES:
            raise httptools.HttpParserError(f"The address and headers are longer than {MAX_HEAD_BYTES} bytes")

    def _head_without_upgrade(self) -> bytes:
        method, version = self.parser.get_method(), self.parser.get_http_version()
        if method == b"CONNECT":  # an upgrade whatever its headers
            raise httptools.HttpParserError("This is not a proxy")
        headers = (b": ".join(header) for header in self.headers if header[0] != b"upgrade")
        return b"\r\n".join((b"%b %b HTTP/%b" % (method, self.url, version.encode()), *headers, b"", b""))

    @property
    def _owes_no_reply(self) -> bool:
        return self.cycle is None or self.cycle.response_complete

    def _wait_for_more(self) -> None:
        """uvicorn starts this timer only as a reply ends, and any later byte stops it, such as a refused body's."""
        if not self._owes_no_reply:
            return
        seconds: float = self.timeout_keep_alive
        if self._amid_request:
            self._due = self._due or self.loop.time() + self._upload_timeout
            seconds = min(seconds, self._due - self.loop.time())
        if seconds > 0:
            self.timeout_keep_alive_task = self.loop.call_later(seconds, self.timeout_keep_alive_handler)
        else:  # a client that never pauses would stop even a timer that is due
            self.transport.close()
