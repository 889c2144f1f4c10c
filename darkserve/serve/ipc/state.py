"""Everything that joins the server's processes. It is made before they are forked, and outlives any of them."""

import mmap
import socket
from collections.abc import Iterator
from typing import NamedTuple

from darkserve.serve.ipc.heartbeat import Heartbeat
from darkserve.serve.ipc.memory import Arena, CrashQuarantine, SharedCounters
from darkserve.serve.metrics import Metrics
from darkserve.serve.settings import Settings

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


class SharedState:
    def __init__(self, settings: Settings) -> None:
        workers = max(1, settings.workers)
        self.settings = settings
        # One worker may need the whole allowance. A page takes no memory until it is used.
        self.arenas = [Arena(settings.request_memory, settings.request_memory // (4 * workers)) for _ in range(workers)]
        self.memory = SharedCounters(workers)
        self.queues = SharedCounters(workers, QUEUES)
        self.quarantine = CrashQuarantine()
        self.channels = [Channel(*socket.socketpair(type=socket.SOCK_DGRAM)) for _ in settings.devices]
        self.heartbeats = [Heartbeat(settings.deadline) for _ in settings.devices]
        counts = {"supervisor": 1, "engine": len(settings.devices), "worker": workers}
        self.metrics = {(kind, index): Metrics() for kind, count in counts.items() for index in range(count)}
        self._default_model = mmap.mmap(-1, mmap.PAGESIZE)

    @property
    def default_model(self) -> str | None:
        """Kept here, so that an engine that restarts cannot choose another."""
        return self._default_model[: self._default_model.find(b"\0")].decode() or None

    def set_default_model(self, name: str) -> None:
        self._default_model[: len(name.encode()) + 1] = name.encode() + b"\0"
