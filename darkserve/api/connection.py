"""uvicorn's HTTP connection, with the limits that it lacks.

It bounds the headers' size and time, pipelined requests and idle connections. It also keeps the body of a request that
offers an upgrade, and lets a client finish sending a body that has been refused.
"""

import asyncio
import math
import weakref
from collections import deque
from collections.abc import Sized
from contextlib import suppress
from typing import Any

import httptools
from uvicorn.protocols.http.flow_control import FlowControl
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol, RequestResponseCycle

from darkserve.api.buffers import READ_BYTES, BufferedReader, Chunks
from darkserve.system.resources import descriptor_limit

MAX_HEAD_BYTES = 1 << 16  # the address and the headers
MAX_PIPELINED = 4096  # requests that wait for their replies; one read could hold ten times as many
SPARE_DESCRIPTORS = 256  # for the engines' sockets, models' files, and a GPU's driver


class Connections:
    """What a server's connections share."""

    def __init__(self, upload_timeout: float) -> None:
        self.upload_timeout = upload_timeout
        self.idle: dict[Connection, float] = {}  # when each that waits for no reply is closed; the longest idle first
        self.read_buffer = memoryview(bytearray(READ_BYTES))


class _Flow(FlowControl):
    """Reads no further while pipelined requests wait. uvicorn would pile them up without limit."""

    def __init__(self, transport: asyncio.Transport, pipeline: Sized) -> None:
        super().__init__(transport)
        self._pipeline = pipeline

    def resume_reading(self) -> None:
        if not self._pipeline:
            super().resume_reading()


class _ReplyTransport:
    """The transport as one request sees it."""

    __slots__ = ("_cycle", "_head", "_transport", "is_closing")

    def __init__(self, cycle: RequestResponseCycle) -> None:
        self._cycle = weakref.proxy(cycle)  # or each request's memory would wait for the collector
        self._transport = cycle.transport
        self._head: bytes | None = None  # empty once it is sent
        self.is_closing = cycle.transport.is_closing

    def write(self, data: bytes) -> None:
        """The head of a reply of known length goes with its body. A second packet costs a fifth of a refusal."""
        cycle = self._cycle
        if self._head:
            self._transport.writelines((self._head, data))
            self._head = b""
        elif self._head is None and cycle.expected_content_length and cycle.scope["method"] != "HEAD":
            self._head = data
        else:
            self._transport.write(data)

    def close(self) -> None:
        """Ends only the writing, if the body is still coming.

        Closing then would reset the connection, and a client that is busy sending would never read its refusal.
        """
        if self._cycle.more_body and self._cycle.response_complete:
            with suppress(OSError):
                return self._transport.write_eof()
        return self._transport.close()


class Connection(HttpToolsProtocol):
    def __init__(self, shared: Connections, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._upload_timeout = shared.upload_timeout
        self._idle = shared.idle
        self._read_buffer = shared.read_buffer
        self._inside_request = False
        self._due: float | None = None  # for the rest of a request that no application is reading
        self._head_bytes = 0  # of reads that brought no part of a request to an end, so trailers count too
        self._unanswered: deque[RequestResponseCycle] = deque()
        self._fault = ""  # why nothing more is parsed
        self._timer: asyncio.TimerHandle | None = None
        self._timer_due = math.inf

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        transport.set_protocol(BufferedReader(self, self._read_buffer))
        self.flow = _Flow(transport, self.pipeline)
        self._start_idle_timer()
        descriptors = descriptor_limit()
        if self._idle and len(self.connections) > max(descriptors - SPARE_DESCRIPTORS, descriptors // 4) > 0:
            oldest = next(iter(self._idle))
            del self._idle[oldest]
            oldest.transport.abort()

    def connection_lost(self, exc: Exception | None) -> None:
        for cycle in self._unanswered:  # uvicorn tells only the last, and the first is the one that is running
            cycle.disconnected = True
            cycle.message_event.set()
        super().connection_lost(exc)
        self._idle.pop(self, None)
        if self._timer:
            self._timer.cancel()

    def data_received(self, data: bytes) -> None:
        if self._fault:
            return
        self._idle.pop(self, None)
        self._head_bytes += len(data)
        try:
            self._parse(data)
        except httptools.HttpParserError as error:
            inner = error.__context__  # the parser wraps what its callbacks raise
            cause = inner if isinstance(inner, httptools.HttpParserError) else error
            self._fault = f"Invalid HTTP: {cause}"[:200]
            self.logger.warning(self._fault, exc_info=cause.__context__)
            self._report_fault()
        else:
            self._start_idle_timer()

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._inside_request = True
        self._due = None

    def on_headers_complete(self) -> None:
        self._head_bytes = len(self.url)
        for name, value in self.headers:
            self._head_bytes += len(name) + len(value) + len(": \r\n")
        self._check_head()
        self._head_bytes = 0
        self._due = None
        if self.parser.should_upgrade():
            return
        if len(self._unanswered) >= MAX_PIPELINED:
            raise httptools.HttpParserError(f"More than {MAX_PIPELINED} requests wait on this connection")
        super().on_headers_complete()
        self._unanswered.append(self.cycle)
        self.cycle.transport = _ReplyTransport(self.cycle)  # type: ignore[assignment]

    def on_body(self, body: bytes) -> None:
        self._head_bytes = 0
        if self.cycle.response_complete:
            return
        chunks: Any = self.cycle.body or Chunks()
        chunks.append(body)
        chunks.size += len(body)
        if chunks.size > READ_BYTES:
            self.flow.pause_reading()
        self.cycle.body = chunks
        self.cycle.message_event.set()

    def on_message_complete(self) -> None:
        if not self.parser.should_upgrade():
            self._inside_request = False
            self._head_bytes = 0
            super().on_message_complete()
            if self._sent_last_reply:
                self.transport.close()

    def on_response_complete(self) -> None:
        self._unanswered.popleft().body = bytearray()  # a refused body is not kept while the connection idles
        if self.transport.is_closing():
            return
        self.flow.resume_reading()
        if self.pipeline:
            self._start_asgi_task(*self.pipeline.pop())
        if self._fault:
            self._report_fault()
        else:
            self._start_idle_timer()

    def _parse(self, data: bytes | memoryview) -> None:
        """The parser skips the body of a request that offers an upgrade, so it gets that request again without."""
        while True:
            try:
                self.parser.feed_data(data)
                return self._check_head()
            except httptools.HttpParserUpgrade as offer:
                data = memoryview(data)[offer.args[0] :]
            head = self._head_without_upgrade()
            self.parser = httptools.HttpRequestParser(self)  # the old one is finished if the client said `close`
            self.parser.feed_data(head)

    def _check_head(self) -> None:
        if self._head_bytes > MAX_HEAD_BYTES:
            raise httptools.HttpParserError(f"The address and headers are longer than {MAX_HEAD_BYTES} bytes")

    def _head_without_upgrade(self) -> bytes:
        method = self.parser.get_method()
        version = self.parser.get_http_version()
        if method == b"CONNECT":  # an upgrade whatever its headers
            raise httptools.HttpParserError("This is not a proxy")
        headers = (b": ".join(header) for header in self.headers if header[0] != b"upgrade")
        return b"\r\n".join((b"%b %b HTTP/%b" % (method, self.url, version.encode()), *headers, b"", b""))

    def _report_fault(self) -> None:
        """Sends a 400 for malformed HTTP, once the complete requests before it have their replies."""
        if self.transport.is_closing() or (self._unanswered and not self._unanswered[0].more_body):
            return
        if self._sent_last_reply:
            self.transport.close()
        else:
            self.send_400_response(self._fault)

    @property
    def _sent_last_reply(self) -> bool:
        return self.cycle is not None and self.cycle.response_complete and not self.cycle.keep_alive

    def _start_idle_timer(self) -> None:
        """Closes the connection if nothing more comes. uvicorn would set a new timer for each reply, and only then."""
        if self._unanswered or self.transport.is_closing():
            return
        now = self.loop.time()
        due = now + self.timeout_keep_alive
        if self._inside_request:
            self._due = self._due or now + self._upload_timeout
            due = min(due, self._due)
        self._idle[self] = due
        if due < self._timer_due:
            self._set_timer(due)

    def _set_timer(self, due: float) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = self.loop.call_at(due, self._on_timer)
        self._timer_due = due

    def _on_timer(self) -> None:
        due = self._idle.get(self)
        if due is None:
            self._timer_due = math.inf
        elif due > self._timer_due:  # it has been used since
            self._set_timer(due)
        else:
            self.transport.close()
