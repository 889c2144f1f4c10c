import asyncio
import gc
import re
import socket
import struct
import weakref
from contextlib import asynccontextmanager, suppress
from functools import partial

import pytest
import uvicorn
from starlette.requests import Request
from starlette.responses import Response
from uvicorn.server import ServerState

from darkserve.api.buffers import READ_BYTES
from darkserve.api.connection import MAX_HEAD_BYTES, Connection, Connections
from tests.serve.running import posting

GET = b"GET / HTTP/1.1\r\nHost: test\r\n\r\n"
IDLE_SECONDS = 0.3


def upload_to(path):
    return f"POST {path} HTTP/1.1\r\nHost: test\r\nContent-Length: 4\r\n\r\n".encode()


@asynccontextmanager
async def connected(inner, idle_seconds=75, upload_seconds=30):
    """To a server that refuses /detect unread."""

    async def app(scope, receive, send):
        await (Response("{{}}", 429) if scope["path"] == "/detect" else inner)(scope, receive, send)

    config, state = uvicorn.Config(app, log_config=None, timeout_keep_alive=idle_seconds), ServerState()
    connect = partial(Connection, Connections(upload_seconds), config=config, server_state=state, app_state={})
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


@pytest.mark.parametrize(
    ("start", "drop"),
    [
        pytest.param(b"GET /", b"x", id="an address"),
        pytest.param(GET + GET[:-2], b"A: b\r\n", id="headers"),
        pytest.param(posting(body=bytes(90_000))[:100], b"x", id="a refused body"),
    ],
)
def test_a_request_that_keeps_trickling_is_cut_off(start, drop):
    async def visit():
        async with connected(Response("ok"), upload_seconds=IDLE_SECONDS) as (_, writer, connections):
            writer.write(start)
            await asyncio.sleep(0.05)
            assert connections
            while connections:
                writer.write(drop)
                await asyncio.sleep(0.02)

    asyncio.run(visit())


@pytest.mark.parametrize("sent", [GET[:20], GET + GET[:20], upload_to("/"), upload_to("/detect")])
def test_a_request_that_stops_halfway_has_no_longer(sent):
    async def visit():
        async with connected(Response("ok"), upload_seconds=IDLE_SECONDS) as (reader, writer, _):
            writer.write(sent)
            assert (await reader.read()).count(b"HTTP/1.1") == sent.count(b"\r\n\r\n")

    asyncio.run(visit())


def test_each_request_has_its_own_time_and_a_pause_between_them_is_free():
    async def visit():
        async with connected(Response("ok"), upload_seconds=IDLE_SECONDS) as (reader, writer, _):
            for request in GET, upload_to("/detect") + b"body", GET:
                for piece in request[:20], request[20:-1], request[-1:], b"\r\n":  # old clients add that line
                    writer.write(piece)
                    await asyncio.sleep(0.02)
                await reader.readuntil(b"ok" if request == GET else b"}}")
                await asyncio.sleep(1.5 * IDLE_SECONDS)

    asyncio.run(visit())


@pytest.mark.parametrize("step", [1000, 1 << 20])
@pytest.mark.parametrize(("excess", "status"), [(0, b"200"), (1, b"400")])
def test_the_address_and_headers_have_a_limit(step, excess, status):
    padding = MAX_HEAD_BYTES + excess - len(b"/A: \r\nConnection: close\r\n")
    request = b"GET / HTTP/1.1\r\nA: %b\r\nConnection: close\r\n\r\n" % (b"a" * padding)

    async def visit():
        async with connected(Response("ok")) as (reader, writer, _):
            for start in range(0, len(request), step):
                writer.write(request[start : start + step])
                await asyncio.sleep(0.001)
            reply = await reader.read()
            assert reply[9:12] == status
            assert reply.endswith(b"longer than 65536 bytes" if excess else b"ok")

    asyncio.run(visit())


CHUNKED = b"POST / HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n"


@pytest.mark.parametrize(
    ("start", "unit"),
    [
        pytest.param(b"GET /", b"x", id="an address"),
        pytest.param(GET[:-2] + b"A: ", b"x", id="a header"),
        pytest.param(GET[:-2], b"A: b\r\n", id="headers"),
        pytest.param(CHUNKED + b"1\r\nx\r\n0\r\n", b"A: b\r\n", id="trailers"),
    ],
)
def test_what_has_no_end_is_not_kept(start, unit, caplog):
    async def visit():
        async with connected(echo) as (reader, writer, _):
            writer.write(start + unit * (1_000_000 // len(unit)))
            with suppress(ConnectionError):  # the server's close is a reset if it leaves bytes unread
                await reader.read()

    asyncio.run(visit())
    assert "longer than 65536 bytes" in caplog.text


def test_a_long_body_is_not_taken_for_headers():
    body = bytes(20 * MAX_HEAD_BYTES)

    async def visit():
        async with connected(echo) as (reader, writer, _):
            writer.write(posting(target="/", body=body) + CHUNKED + b"%x\r\n%b\r\n0\r\n\r\n" % (len(body), body))
            for _ in range(2):
                assert (await reader.readuntil(b"\r\n\r\n")).startswith(b"HTTP/1.1 200")
                assert await reader.readexactly(len(body)) == body

    asyncio.run(visit())


@pytest.mark.parametrize(
    ("sent", "reason"),
    [
        (b"\x16\x03\x01", b"Invalid method"),
        (b"CONNECT / HTTP/1.1\r\n\r\n", b"not a proxy"),
        (b"CONNECT / HTTP/1.1\r\nConnection: upgrade\r\nUpgrade: h2c\r\n\r\n", b"not a proxy"),
    ],
)
def test_what_is_not_a_request_is_told_why(sent, reason):
    async def visit():
        async with connected(echo) as (reader, writer, _):
            writer.write(sent)
            reply = await reader.read()
            assert reply[9:12] == b"400"
            assert reason in reply

    asyncio.run(visit())


@pytest.mark.parametrize("fault", [b"nonsense", GET[:-2] + b"A: %b\r\n\r\n" % (b"a" * 70_000), CHUNKED + b"?"])
def test_a_fault_is_told_after_the_replies_before_it(fault):
    async def visit():
        async with connected(echo) as (reader, writer, _):
            writer.write(2 * (upload_to("/") + b"body") + fault)
            assert re.findall(rb"HTTP/1.1 (\d+)", await reader.read()) == [b"200", b"200", b"400"]

    asyncio.run(visit())


@pytest.mark.parametrize("rest", [b"1\r\nx\r\n0\r\n\r\n", b"?", b""], ids=["whole", "damaged", "absent"])
def test_a_last_reply_waits_for_the_rest_of_its_request(rest, caplog):
    async def visit():
        async with connected(Response("ok"), upload_seconds=30 if rest else 1) as (reader, writer, connections):
            writer.write(CHUNKED[:-2] + b"Connection: close\r\n\r\n")
            assert (await reader.read()).endswith(b"ok")
            assert connections
            writer.write(rest)
            while connections:
                await asyncio.sleep(0.01)

    asyncio.run(visit())
    assert "Traceback" not in caplog.text


def test_a_last_request_may_ask_before_it_sends_its_body():
    async def visit():
        async with connected(echo) as (reader, writer, _):
            writer.write(posting("Connection: close", "Expect: 100-continue", target="/", body=b"body")[:-4])
            assert (await reader.readuntil(b"\r\n\r\n")).startswith(b"HTTP/1.1 100")
            writer.write(b"body")
            assert (await reader.read()).endswith(b"body")

    asyncio.run(visit())


def test_the_first_of_several_pipelined_requests_learns_that_its_client_has_gone():
    async def visit():
        heard = asyncio.Queue()

        async def app(scope, receive, send):
            while True:
                heard.put_nowait(kind := (await receive())["type"])
                if kind == "http.disconnect":
                    return

        async with connected(app) as (_, writer, connections):
            writer.write(3 * GET)
            assert await heard.get() == "http.request"
            next(iter(connections)).transport.abort()  # as a failed write does
            assert await heard.get() == "http.disconnect"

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
    assert 0 < max(waiting) <= 1 + READ_BYTES // len(body)  # what one read holds


def test_pipelined_requests_past_the_limit_get_a_400_after_the_others_replies(monkeypatch):
    monkeypatch.setattr("darkserve.api.connection.MAX_PIPELINED", 5)

    async def visit():
        async with connected(Response("ok")) as (reader, writer, _):
            writer.write(20 * GET)
            assert re.findall(rb"HTTP/1.1 (\d+)", await reader.read()) == [b"200"] * 5 + [b"400"]

    asyncio.run(visit())


def test_connections_that_share_the_read_buffer_keep_their_own_bodies():
    bodies = [bytes([k]) * (300_000 * k) for k in range(1, 6)]

    async def post(address, body):
        reader, writer = await asyncio.open_connection(*address)
        writer.write(posting("Connection: close", target="/", body=body))
        reply = await reader.read()
        writer.close()
        return reply.partition(b"\r\n\r\n")[2]

    async def visit():
        async with connected(echo) as (_, writer, _):
            address = writer.get_extra_info("peername")
            assert await asyncio.gather(*(post(address, body) for body in bodies)) == bodies

    asyncio.run(visit())


@pytest.mark.parametrize(("method", "length"), [(b"GET", []), (b"HEAD", [(b"content-length", b"2")])])
def test_a_head_does_not_wait_for_a_body_of_unknown_length_or_for_none(method, length):
    async def visit():
        has_head = asyncio.Event()

        async def app(scope, receive, send):
            await send({"type": "http.response.start", "status": 200, "headers": length})
            await has_head.wait()
            await send({"type": "http.response.body", "body": b"ok"})

        async with connected(app) as (reader, writer, _):
            writer.write(GET.replace(b"GET", method))
            assert (await reader.readuntil(b"\r\n\r\n")).startswith(b"HTTP/1.1 200")
            has_head.set()

    asyncio.run(visit())


def test_a_reply_of_known_length_may_come_in_pieces():
    async def app(scope, receive, send):
        await send({"type": "http.response.start", "status": 200, "headers": [(b"content-length", b"6")]})
        for piece in b"", b"ab", b"cd", b"ef":
            await send({"type": "http.response.body", "body": piece, "more_body": piece != b"ef"})

    async def visit():
        async with connected(app) as (reader, writer, _):
            writer.write(2 * GET)
            replies = [await reader.readuntil(b"ef") for _ in range(2)]
            assert replies == [b"HTTP/1.1 200 OK\r\ncontent-length: 6\r\n\r\nabcdef"] * 2

    asyncio.run(visit())


def test_a_connection_in_use_outlasts_its_idle_time():
    async def visit():
        async with connected(Response("ok"), IDLE_SECONDS) as (reader, writer, _):
            for _ in range(15):
                writer.write(GET)
                await reader.readuntil(b"\r\n\r\nok")
                await asyncio.sleep(IDLE_SECONDS / 6)
            assert await reader.read() == b""

    asyncio.run(visit())
