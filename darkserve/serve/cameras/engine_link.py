"""The coordinator's connection to one engine."""

import time
from collections.abc import Callable

from darkserve.serve.ipc.camera_messages import Alerts, Hello, Lines, Report
from darkserve.serve.ipc.link import Link
from darkserve.serve.ipc.state import EngineSlot

SILENT_SECONDS = 3  # with no report, after which its cameras no longer count as live

Listener = Callable[["EngineLink", Hello | Report | Alerts | Lines], None]


class EngineLink(Link):
    def __init__(self, slot: EngineSlot, listener: Listener) -> None:
        super().__init__("The camera's engine", self._take)
        self.slot = slot
        self.hello: Hello | None = None  # None while the engine starts
        self.room = 0  # as its last `Hello` said
        self.running: set[str] = set()  # the cameras of its last report
        self._listener = listener
        self._heard_at = 0.0
        self._has_failed = False

    async def stay_connected(self) -> None:
        while True:
            await self.run(await self.slot.camera_channel.connect_patiently())
            self.hello = None
            self.running = set()
            self._has_failed = self.slot.in_use

    @property
    def is_up(self) -> bool:
        return self.hello is not None and time.monotonic() < self._heard_at + SILENT_SECONDS

    def runs(self, camera: str) -> bool:
        return self.is_up and camera in self.running

    @property
    def fault(self) -> str | None:
        """Why its cameras do not run. A first start is no fault."""
        if self.hello:
            return None if self.is_up else "its engine does not answer"
        return "its engine has failed, and is restarting" if self._has_failed else None

    def _take(self, message: Hello | Report | Alerts | Lines) -> None:
        self._heard_at = time.monotonic()
        if isinstance(message, Hello):
            self.hello = message
            self.room = message.room
        elif isinstance(message, Report):
            self.running = set(message.states)
        self._listener(self, message)
