import asyncio
import gc
import socket
import struct
import weakref

import uvicorn
from starlette.responses import Response
from uvicorn.server import ServerState

from darkserve.api.connection import Connection


def test_a_connection_that_its_client_resets_is_freed():
    config, state = uvicorn.Config(Response("ok"), log_config=None, timeout_keep_alive=75), ServerState()

    def connect():
        return Connection(None, config=config, server_state=state, app_state={})

    async def visit():
        async with await asyncio.get_running_loop().create_server(connect, "127.0.0.1", 0) as server:
            reader, writer = await asyncio.open_connection(*server.sockets[0].getsockname())
            writer.write(b"GET / HTTP/1.1\r\nHost: test\r\n\r\n")
            await reader.readuntil(b"\r\n\r\nok")
            (served,) = map(weakref.ref, state.connections)
            writer.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            writer.close()
            while state.connections:
                await asyncio.sleep(0.01)
            gc.collect()
            assert served() is None

    asyncio.run(visit())
