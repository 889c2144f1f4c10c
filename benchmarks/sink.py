"""The cheapest refusal that there can be: it parses HTTP and answers a bare 429. `benchmarks.server` starts it."""

import argparse
import asyncio
import os
from typing import Any

import httptools
import uvloop

from darkserve.serve.processes import WORKER_NICENESS

FORKS = 3  # so eight processes


class Refusing(asyncio.Protocol):
    def connection_made(self, transport: Any) -> None:
        self._transport, self._parser = transport, httptools.HttpRequestParser(self)

    def data_received(self, data: bytes) -> None:
        self._parser.feed_data(data)

    def on_message_complete(self) -> None:
        self._transport.write(b"HTTP/1.1 429 Too Many Requests\r\ncontent-length: 0\r\n\r\n")


async def serve(port: int) -> None:
    server = await asyncio.get_running_loop().create_server(Refusing, "127.0.0.1", port, reuse_port=True, backlog=2048)
    await server.serve_forever()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--port", type=int, required=True)
    port = parser.parse_known_args()[0].port
    os.nice(WORKER_NICENESS)
    for _ in range(FORKS):
        os.fork()
    uvloop.run(serve(port))
