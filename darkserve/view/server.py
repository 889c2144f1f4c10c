"""Opens the live view's port, and serves it from a thread of its own."""

import asyncio
import ipaddress
import logging
import re
import socket
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction
from typing import Self

import numpy as np

from darkserve.api.server import http_server
from darkserve.errors import OptionError
from darkserve.media.video.status import SourceStatus
from darkserve.options import refusal
from darkserve.results import Detections
from darkserve.serve.launch import url_of
from darkserve.serve.metrics import Metrics
from darkserve.serve.settings import HttpSettings
from darkserve.system.resources import usable_cores
from darkserve.view.feeds import Feeds, Signal
from darkserve.view.routes import ViewApp
from darkserve.view.snapshot import Snapshot

log = logging.getLogger(__name__)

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
        self._feeds, self._metrics, self._closing = Feeds(statuses), Metrics(), Signal()
        app = ViewApp(self._feeds, settings, self._metrics)
        self._server = http_server(app, _REQUEST_SECONDS, shutdown_seconds=None)
        self._thread = threading.Thread(target=lambda: asyncio.run(self._serve()), name="view", daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        log.info("The live view is at %s", self.url)
        return self

    def __exit__(self, *_: object) -> None:
        self._feeds.close()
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
            self._feeds.feed(stream).put(Snapshot(found, pixels, pixel_aspect), time.monotonic())
        self._feeds.put_line(line)
        for stage, milliseconds in timing_ms.items():
            self._metrics.record("stage_seconds", found.model, stage, value=milliseconds / 1000)

    def end_stream(self, stream: int) -> None:
        """After a video file's last frame."""
        self._feeds.end(stream)

    async def _serve(self) -> None:
        # However many watch, drawing leaves most of the cores to the sources.
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(max(1, usable_cores() // 4), "view"))
        serving = asyncio.create_task(self._server.serve([self._listener]))
        await self._closing.wait_for(lambda: self._feeds.closed)
        self._server.should_exit = True
        await asyncio.wait([serving], timeout=_LAST_SECONDS)
        for connection in list(self._server.server_state.connections):
            connection.transport.abort()
        await serving


def _listen(text: str, key: str | None) -> socket.socket:
    if not (parts := _ADDRESS.fullmatch(text.strip())) or int(parts["port"]) > 65535:
        raise refusal("--view", "a port, or a host and a port, such as 8080, 0.0.0.0:8080 or [::1]:8080", text)
    host = parts["ipv6"] or parts["host"] or "127.0.0.1"
    try:
        family, *_, address = socket.getaddrinfo(host, int(parts["port"]), type=socket.SOCK_STREAM)[0]
        if not key and not ipaddress.ip_address(address[0]).is_loopback:
            raise OptionError(f"--view {text} would show the pictures to other machines. Set DARKSERVE_API_KEY first")
        listener = socket.create_server(address, family=family)
    except (OSError, UnicodeError) as error:
        raise OptionError(f"Cannot listen on {text} (--view): {error}") from None
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SEND_BUFFER)
    return listener
