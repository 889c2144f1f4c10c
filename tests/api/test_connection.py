import asyncio
import gc
import socket
import struct
import weakref
from contextlib import asynccontextmanager
from types import SimpleNamespace

import pytest
import uvicorn
from starlette.requests import Request
from starlette.responses import Response
from uvicorn.server import ServerState

from darkserve.api import connection
from darkserve.api.connection import Connection
from darkserve.serve.errors import OverloadedError
from darkserve.serve.metrics import Metrics
from tests.serve.running import posting

GET = b"GET / HTTP/1.1\r\nHost: test\r\n\r\n"
IDLE_SECONDS = 0.3


def upload_to(path):
    return f"POST {path} HTTP/1.1\r\nHost: test\r\nContent-Length: 4\r\n\r\n".encode()


@asynccontextmanager
async def connected(app, idle_seconds=75, full=True):
    """To a server whose queues are all full or, failing that, have filled by the end of any body."""

    def queued_ticket(model):
        raise OverloadedError

    config, state = uvicorn.Config(app, log_config=None, timeout_keep_alive=idle_seconds), ServerState()
    settings = SimpleNamespace(api_key=None, access_log=False, max_body=100)
    gateway = SimpleNamespace(
        settings=settings, metrics=Metrics(), default_model="m", is_full=lambda model: full, queued_ticket=queued_ticket
    )

    def connect():
        return Connection(gateway, config=config, server_state=state, app_state={})

    async with await asyncio.get_running_loop().create_server(connect, "127.0.0.1", 0) as server, asyncio.timeout(10):
        reader, writer = await asyncio.open_connection(*server.sockets[0].getsockname())
        try:
            yield reader, writer, state.connections
        finally:
            writer.close()


def test_a_connection_that_its_client_resets_is_freed():
    async def visit():
        async with connected(Response("ok")) as (reader, writer, connections):
            writer.write(GET)
            await reader.readuntil(b"\r\n\r\nok")
            (served,) = map(weakref.ref, connections)
            writer.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            writer.close()
            while connections:
                await asyncio.sleep(0.01)
            gc.collect()
            assert served() is None

    asyncio.run(visit())


@pytest.mark.parametrize(
    ("sent", "status", "sent_after_the_reply"),
    [
        pytest.param(b"", b"", b"", id="nothing"),
        pytest.param(GET[:20], b"", b"", id="half the headers"),
        pytest.param(GET, b"200", b"", id="an answer"),
        pytest.param(upload_to("/detect") + b"body", b"429", b"", id="a refusal"),
        pytest.param(upload_to("/detect"), b"429", b"bo", id="half a refused body"),
        pytest.param(upload_to("/"), b"200", b"body", id="a body that follows its reply"),
    ],
)
def test_a_connection_that_falls_silent_is_closed(sent, status, sent_after_the_reply):
    async def visit():
        async with connected(Response("ok"), IDLE_SECONDS) as (reader, writer, _):
            writer.write(sent)
            assert (await reader.readline())[9:12] == status
            writer.write(sent_after_the_reply)
            assert b"HTTP/1.1" not in await reader.read()  # which ends only when the server closes

    asyncio.run(visit())


def test_a_connection_that_waits_for_an_answer_is_not_idle():
    async def slow(scope, receive, send):
        await asyncio.sleep(2 * IDLE_SECONDS)
        await Response("ok")(scope, receive, send)

    async def visit():
        async with connected(slow, IDLE_SECONDS) as (reader, writer, _):
            writer.write(upload_to("/detect") + b"body" + GET)
            replies = await reader.read()
            assert replies.startswith(b"HTTP/1.1 429")
            assert replies.endswith(b"\r\n\r\nok")

    asyncio.run(visit())


async def echo(scope, receive, send):
    await Response(await Request(scope, receive).body())(scope, receive, send)


@pytest.mark.parametrize(
    ("held_seconds", "stopped", "status", "ending"),
    [
        pytest.param(60, False, b"429", b"}", id="in time"),
        pytest.param(0.01, False, b"200", b"body", id="too slowly"),
        pytest.param(60, True, b"200", b"body", id="during a stop"),
    ],
)
def test_a_body_that_comes_in_pieces(held_seconds, stopped, status, ending, monkeypatch):
    monkeypatch.setattr(connection, "HELD_SECONDS", held_seconds)

    async def visit():
        async with connected(echo, IDLE_SECONDS, full=False) as (reader, writer, connections):
            for piece in upload_to("/detect") + b"b", b"od":
                writer.write(piece)
                await asyncio.sleep(0.6 * IDLE_SECONDS)
            if stopped:
                next(iter(connections)).shutdown()
            writer.write(b"y")
            reply = await reader.read()
            assert reply[9:12] == status
            assert reply.endswith(ending)

    asyncio.run(visit())


def test_pipelined_requests_are_not_read_far_ahead_of_their_replies():
    count, body, waiting = 100, bytes(50_000), []

    async def visit():
        async def app(scope, receive, send):
            await Request(scope, receive).body()
            await asyncio.sleep(0.002)
            waiting.append(len(next(iter(connections)).pipeline))
            await Response("ok")(scope, receive, send)

        async with connected(app) as (reader, writer, connections):
            writer.write(count * posting(target="/", body=body))
            for _ in range(count):
                await reader.readuntil(b"\r\n\r\nok")

    asyncio.run(visit())
    assert 0 < max(waiting) <= 6  # what one read of 256 KiB holds
