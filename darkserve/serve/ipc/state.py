"""Everything that joins the server's processes. It is made before they are forked, and outlives any of them."""

import asyncio
import logging
import mmap
import socket
from collections.abc import Iterator
from typing import NamedTuple

from darkserve.serve.ipc.heartbeat import Heartbeat
from darkserve.serve.ipc.memory import Arena, CrashQuarantine, SharedCounters, SharedRecord
from darkserve.serve.metrics import Metrics
from darkserve.serve.settings import Settings
from darkserve.serve.sizing import most_camera_engines, most_engines

log = logging.getLogger(__name__)

RETRY_SECONDS = 1
PLAN_BYTES = 64 << 20  # many times the longest cameras file. A page takes no memory until it is used.
QUEUES = 1024  # past this many models, two may share one --queue-size


class Channel(NamedTuple):
    """A client connects by sending a process one end of a socket pair. That end waits here while it is down."""

    client_end: socket.socket
    server_end: socket.socket
    server: str  # for the log

    @classmethod
    def create(cls, server: str) -> "Channel":
        return cls(*socket.socketpair(type=socket.SOCK_DGRAM), server)

    def connect(self, client: int) -> socket.socket:
        ours, theirs = socket.socketpair()
        with theirs:
            socket.send_fds(self.client_end, [str(client).encode()], [theirs.fileno()])
        return ours

    async def connect_patiently(self, client: int = 0) -> socket.socket:
        """Tries until it works, as when a file descriptor is free again."""
        while True:
            try:
                return self.connect(client)
            except OSError as error:
                log.error("Cannot connect to %s: %s. Trying again", self.server, error)
                await asyncio.sleep(RETRY_SECONDS)

    def accept(self) -> tuple[int, socket.socket] | None:
        """The next client that connects, with its number. None after `close`."""
        client, descriptors, _, _ = socket.recv_fds(self.server_end, 16, 1)
        return (int(client), socket.socket(fileno=descriptors[0])) if descriptors else None

    def connections(self) -> Iterator[tuple[int, socket.socket]]:
        return iter(self.accept, None)

    def close(self) -> None:
        self.client_end.send(b"end")


class EngineSlot:
    """What one engine process shares with the others. The process that replaces it takes over the same slot."""

    def __init__(self, device: str, rank: int, count: memoryview, deadline: float, cameras_only: bool = False) -> None:
        self.device = device  # as the flag names it
        self.rank = rank  # among the engines of its device
        self.cameras_only = cameras_only  # it answers no requests
        self.channel = Channel.create(f"the engine on {device}")  # for the workers
        self.camera_channel = Channel.create(f"the engine on {device}")  # for the coordinator
        self.heartbeat = Heartbeat(deadline)
        self.metrics = Metrics()
        self._count = count
        self._wanted = _shared_number(False)

    @property
    def engines_on_device(self) -> int:
        """--engines. Without that flag it is one, until the device's first engine has found that more would help."""
        return self._count[0]

    @engines_on_device.setter
    def engines_on_device(self, count: int) -> None:
        self._count[0] = count

    @property
    def in_use(self) -> bool:
        return bool(self._wanted[0]) if self.cameras_only else self.rank < self.engines_on_device

    def want(self, wanted: bool) -> None:
        """Whether an engine that runs only cameras has any."""
        self._wanted[0] = wanted


class SharedState:
    def __init__(self, settings: Settings) -> None:
        workers = max(1, settings.workers)
        self.settings = settings
        # One worker may need the whole allowance. A page takes no memory until it is used.
        self.arenas = [Arena(settings.request_memory, settings.request_memory // (4 * workers)) for _ in range(workers)]
        self.memory = SharedCounters(workers)
        self.queues = SharedCounters(workers, QUEUES)
        self.quarantine = CrashQuarantine()
        devices = len(settings.devices)
        self.most_engines = settings.engines or (1 if settings.cameras else most_engines(devices, settings.workers))
        counts = {device: _shared_number(settings.engines or 1) for device in settings.devices}
        self.engines = [
            EngineSlot(device, rank, count, settings.deadline)
            for rank in range(self.most_engines)
            for device, count in counts.items()
        ]
        # --engines and --gpu-memory both count on a fixed number of engines.
        may_add = settings.cameras and settings.workers and not (settings.engines or settings.gpu_memory)
        self.camera_engines = most_camera_engines(devices) if may_add else 0  # at most, on a device
        self.all_engines = self.engines + [
            EngineSlot(device, 1 + number, count, settings.deadline, cameras_only=True)
            for number in range(self.camera_engines)
            for device, count in counts.items()
        ]
        self.coordinator_channel = Channel.create("the coordinator")
        self.coordinator_heartbeat = Heartbeat(settings.deadline)
        self.camera_plan = SharedRecord(PLAN_BYTES if settings.cameras else mmap.PAGESIZE)
        self.cameras_down = SharedRecord(PLAN_BYTES if settings.cameras else mmap.PAGESIZE)
        self.metrics = {("worker", index): Metrics() for index in range(workers)}
        self.metrics |= {("engine", index): slot.metrics for index, slot in enumerate(self.all_engines)}
        self.metrics["supervisor", 0] = Metrics()
        self._default_model = mmap.mmap(-1, mmap.PAGESIZE)
        self._started = _shared_number(self.most_engines == 1 and not settings.cameras)

    @property
    def has_started(self) -> bool:
        """Whether no device is still to gain an engine, and any cameras file has been taken."""
        return bool(self._started[0])

    def set_started(self) -> None:
        self._started[0] = True

    @property
    def default_model(self) -> str | None:
        """Kept here, so that an engine that restarts cannot choose another."""
        return self._default_model[: self._default_model.find(b"\0")].decode() or None

    def set_default_model(self, name: str) -> None:
        self._default_model[: len(name.encode()) + 1] = name.encode() + b"\0"


def _shared_number(value: int) -> memoryview:
    number = memoryview(mmap.mmap(-1, 8)).cast("q")
    number[0] = value
    return number
