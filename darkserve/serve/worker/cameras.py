"""An HTTP worker's connection to the cameras' coordinator."""

from collections.abc import AsyncGenerator
from typing import Any

from darkserve.serve.errors import NotReadyError
from darkserve.serve.ipc.camera_messages import Lines, Listening, Query
from darkserve.serve.ipc.link import Link
from darkserve.serve.ipc.state import Channel
from darkserve.streams.feeds import LineFeed, NextJpeg

ANSWER_SECONDS = 10


class CameraClient:
    """The server's `LiveStreams`, and their alerts."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._link = Link("The cameras' coordinator", self._take_lines)
        self._events = self._new_feed()

    async def stay_connected(self) -> None:
        while True:
            await self._link.run(await self._channel.connect_patiently())
            self._events.close()  # so that its readers do not hold up a server that stops
            self._events = self._new_feed()

    def _new_feed(self) -> LineFeed:
        def on_readers(anybody: bool) -> None:
            if feed is self._events:
                self._link.send(Listening(anybody))

        feed = LineFeed(on_readers)
        return feed

    def _take_lines(self, lines: Lines) -> None:
        self._events.put(lines.text)

    async def _ask(self, method: str, *arguments: object) -> Any:
        return await self._link.call(Query(method, arguments), ANSWER_SECONDS)

    async def overview(self) -> dict[str, Any]:
        return await self._ask("overview")

    async def jpeg(self, stream: str, width: int | None) -> bytes:
        return await self._ask("jpeg", stream, width)

    async def next_jpeg(self, stream: str, width: int | None, after: int) -> NextJpeg:
        return await self._ask("next_jpeg", stream, width, after)

    async def alerts(self, after: int) -> list[dict[str, Any]]:
        return await self._ask("alerts", after)

    async def snapshot(self, alert: int) -> bytes | None:
        return await self._ask("snapshot", alert)

    def lines(self) -> AsyncGenerator[str]:
        if not self._link.can_send:
            raise NotReadyError("The cameras' coordinator is starting or restarting")
        return self._events.read()
