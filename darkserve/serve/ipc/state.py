"""Everything that joins the server's processes. It is made before they are forked, and outlives any of them."""

import mmap
import socket
from collections.abc import Iterator
from typing import NamedTuple

from darkserve.serve.ipc.heartbeat import Heartbeat
from darkserve.serve.ipc.memory import Arena, CrashQuarantine, SharedCounters
from darkserve.serve.metrics import Metrics
from darkserve.serve.settings import Settings
from darkserve.serve.sizing import most_engines

QUEUES = 1024  # past this many models, two may share one --queue-size


class Channel(NamedTuple):
    """A worker connects by sending an engine one end of a socket pair. That end waits here while the engine is down."""

    worker_end: socket.socket
    engine_end: socket.socket

    def connect(self, worker: int) -> socket.socket:
        ours, theirs = socket.socketpair()
        with theirs:
            socket.send_fds(self.worker_end, [str(worker).encode()], [theirs.fileno()])
        return ours

    def connections(self) -> Iterator[tuple[int, socket.socket]]:
        """Each worker that connects, by its number, until `close`."""
        while True:
            worker, descriptors, _, _ = socket.recv_fds(self.engine_end, 16, 1)
            if not descriptors:
                return
            yield int(worker), socket.socket(fileno=descriptors[0])

    def close(self) -> None:
        self.worker_end.send(b"end")


class EngineSlot:
    """What one engine process shares with the others. The process that replaces it takes over the same slot."""

    def __init__(self, device: str, rank: int, count: memoryview, deadline: float) -> None:
        self.device = device  # as the flag names it
        self.rank = rank  # among the engines of its device
        self.channel = Channel(*socket.socketpair(type=socket.SOCK_DGRAM))
        self.heartbeat = Heartbeat(deadline)
        self.metrics = Metrics()
        self._count = count

    @property
    def engines_on_device(self) -> int:
        """--engines. Without that flag it is one, until the device's first engine has found that more would help."""
        return self._count[0]

    @engines_on_device.setter
    def engines_on_device(self, count: int) -> None:
        self._count[0] = count

    @property
    def in_use(self) -> bool:
        return self.rank < self.engines_on_device


class SharedState:
    def __init__(self, settings: Settings) -> None:
        workers = max(1, settings.workers)
        self.settings = settings
        # One worker may need the whole allowance. A page takes no memory until it is used.
        self.arenas = [Arena(settings.request_memory, settings.request_memory // (4 * workers)) for _ in range(workers)]
        self.memory = SharedCounters(workers)
        self.queues = SharedCounters(workers, QUEUES)
        self.quarantine = CrashQuarantine()
        self.most_engines = settings.engines or most_engines(len(settings.devices), settings.workers)  # on a device
        counts = {device: _shared_number(settings.engines or 1) for device in settings.devices}
        self.engines = [
            EngineSlot(device, rank, count, settings.deadline)
            for rank in range(self.most_engines)
            for device, count in counts.items()
        ]
        self.metrics = {("worker", index): Metrics() for index in range(workers)}
        self.metrics |= {("engine", index): slot.metrics for index, slot in enumerate(self.engines)}
        self.metrics["supervisor", 0] = Metrics()
        self._default_model = mmap.mmap(-1, mmap.PAGESIZE)
        self._started = _shared_number(self.most_engines == 1)

    @property
    def has_started(self) -> bool:
        """Whether no device is still to gain an engine."""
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
