"""`detect --view`: the streams' router, on a port and a thread of its own."""

import asyncio
import logging
import re
import socket
import threading
import time
from collections import deque
from collections.abc import AsyncGenerator, Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction
from typing import Any, NoReturn, Self

import numpy as np
from fastapi import Depends, FastAPI, Request, Response
from fastapi.staticfiles import StaticFiles
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException

from darkserve.api import pages, streams
from darkserve.api.app import NO_TELEMETRY
from darkserve.api.middleware import RequestMiddleware
from darkserve.api.server import http_server
from darkserve.errors import OptionError
from darkserve.media.video.status import SourceStatus
from darkserve.options import refusal
from darkserve.results import Detections
from darkserve.serve.launch import refuse_if_open, url_of
from darkserve.serve.live_streams import no_such_stream, require_picture, stream_metrics
from darkserve.serve.metrics import Metrics, Scrape
from darkserve.serve.settings import HttpSettings
from darkserve.streams.feeds import Feed, LineFeed, NextJpeg, StreamState
from darkserve.streams.snapshot import Snapshot
from darkserve.system.resources import usable_cores
from darkserve.system.wakeup import Wakeup

log = logging.getLogger(__name__)

MOST_WHOLE_ENDED = 4  # video files whose last frame is kept as it is
_ADDRESS = re.compile(r"(?:(?:\[(?P<ipv6>[^\]]+)\]|(?P<host>[^:/]*)):)?(?P<port>[0-9]{1,5})")
_REQUEST_SECONDS = 10
_LAST_SECONDS = 2  # for viewers to take what is left when the run ends
_SEND_BUFFER = 1 << 18  # the kernel's default grows to megabytes, which would show a slow viewer old frames


class LiveView:
    """A context manager. `address` is [HOST:]PORT, and a source's place in `statuses` is its id."""

    def __init__(self, address: str, statuses: Callable[[], Sequence[SourceStatus]]) -> None:
        settings = HttpSettings(access_log=False)
        self._listener = _listen(address, settings.api_key)
        self.url = url_of(self._listener)
        self._sources = _Sources(statuses)
        self._metrics = Metrics()
        self._closing = Wakeup()
        app = _Application(settings, self._sources, self._metrics)
        self._server = http_server(app, _REQUEST_SECONDS, shutdown_seconds=None)
        self._thread = threading.Thread(target=lambda: asyncio.run(self._serve()), name="view", daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        log.info("The live view is at %s", self.url)
        return self

    def __exit__(self, *_: object) -> None:
        self._sources.close()
        self._closing.notify()
        self._thread.join()

    def publish(
        self,
        stream: int | None,
        found: Detections,
        pixels: Callable[[], np.ndarray],
        line: Callable[[], str],
        timing_ms: Mapping[str, float],
        pixel_aspect: Fraction | float = 1,
    ) -> None:
        """A still image has no `stream`. `pixels` and `line` are called only for a viewer; `pixels` from any thread."""
        if stream is not None:
            self._sources.feeds[stream].put(Snapshot(found, pixels, pixel_aspect), time.monotonic())
        if self._sources.events.has_readers:
            self._sources.events.put(line() + "\n")
        for stage, milliseconds in timing_ms.items():
            self._metrics.record("stage_seconds", found.model, stage, value=milliseconds / 1000)

    def end_stream(self, stream: int) -> None:
        """After a video file's last frame."""
        self._sources.end(stream)

    async def _serve(self) -> None:
        # However many watch, drawing leaves most of the cores to the sources.
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(max(1, usable_cores() // 4), "view"))
        serving = asyncio.create_task(self._server.serve([self._listener]))
        await self._closing.wait_for(lambda: self._sources.closed)
        self._server.should_exit = True
        await asyncio.wait([serving], timeout=_LAST_SECONDS)
        for connection in list(self._server.server_state.connections):
            connection.transport.abort()
        await serving


class _Sources:
    """The `LiveStreams` of one run."""

    def __init__(self, statuses: Callable[[], Sequence[SourceStatus]]) -> None:
        self._statuses = statuses
        self.feeds = [Feed() for _ in statuses()]
        self.events = LineFeed()
        self.closed = False
        self._ids = {str(id): id for id in range(len(self.feeds))}
        self._ended: deque[Feed] = deque()  # whose last frame is still whole
        self._ending = threading.Lock()

    def end(self, stream: int) -> None:
        """Of all but the sources that ended last, only a thumbnail is kept."""
        with self._ending:
            self._ended.append(self.feeds[stream])
            oldest = self._ended.popleft() if len(self._ended) > MOST_WHOLE_ENDED else None
        if oldest and oldest.newest:
            oldest.newest = oldest.newest.thumbnail()

    def close(self) -> None:
        """Each viewer gets what is left for it, and then its reply ends."""
        self.closed = True
        self.events.close()

    async def overview(self) -> dict[str, Any]:
        states = map(Feed.state, self.feeds, self._statuses())
        return {"streams": [state.row(id, None) for id, state in enumerate(states)]}

    async def jpeg(self, stream: str, width: int | None) -> bytes:
        feed, state = self._find(stream)
        require_picture(state)
        assert feed.newest
        return await feed.newest.jpeg(width)

    async def next_jpeg(self, stream: str, width: int | None, after: int) -> NextJpeg:
        feed, state = self._find(stream)
        return await feed.next_jpeg(width, after, ended=self.closed or state.state == "ended")

    def lines(self) -> AsyncGenerator[str]:
        return self.events.read()

    def _find(self, stream: str) -> tuple[Feed, StreamState]:
        if stream not in self._ids:
            raise no_such_stream()
        id = self._ids[stream]
        return self.feeds[id], self.feeds[id].state(self._statuses()[id])


class _Application(FastAPI):
    def __init__(self, settings: HttpSettings, sources: _Sources, metrics: Metrics) -> None:
        super().__init__(
            dependencies=[Depends(streams.require_loopback)],
            exception_handlers={HTTPException: _explain},
            redirect_slashes=False,
            openapi_url=None,
            telemetry=NO_TELEMETRY,
        )
        self.settings = settings
        self.streams = sources
        self.metrics = metrics
        self.router.routes.extend(streams.router.routes)
        for path, endpoint in ("/", streams.live_page), ("/healthz", _healthz), ("/metrics", self._scrape):
            self.add_api_route(path, endpoint, methods=["GET", "HEAD"])
        self.mount("/static", StaticFiles(directory=pages.PAGE))
        self.add_middleware(RequestMiddleware, service=self)

    async def _scrape(self) -> Response:
        scrape = Scrape([self.metrics], stream_metrics(await self.streams.overview()))
        return Response(generate_latest(scrape), media_type=CONTENT_TYPE_LATEST)


async def _healthz() -> dict[str, str]:
    return {"status": "ok"}


async def _explain(request: Request, error: Any) -> NoReturn:
    """The server's own messages point to /docs, which the view lacks."""
    if error.status_code == 404:
        raise HTTPException(404, "There is no such route. Try /, /streams, /streams/0.mjpg, /streams/0.jpg or /events")
    if error.status_code == 405:
        raise HTTPException(405, "The live view takes only GET", {"Allow": "GET, HEAD"})
    raise error


def _listen(text: str, key: str | None) -> socket.socket:
    if not (parts := _ADDRESS.fullmatch(text.strip())) or int(parts["port"]) > 65535:
        raise refusal("--view", "a port, or a host and a port, such as 8080, 0.0.0.0:8080 or [::1]:8080", text)
    host = parts["ipv6"] or parts["host"] or "127.0.0.1"
    try:
        family, *_, address = socket.getaddrinfo(host, int(parts["port"]), type=socket.SOCK_STREAM)[0]
        refuse_if_open(address[0], key, f"--view {text}")
        listener = socket.create_server(address, family=family)
    except (OSError, UnicodeError) as error:
        raise OptionError(f"Cannot listen on {text} (--view): {error}") from None
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SEND_BUFFER)
    return listener
