"""Where the HTTP workers' requests reach an engine's executor.

No thread only listens: one that has no batch to run reads the sockets. So a lone request starts at once, and under load
the requests that came during one batch are read in one go and make the next.
"""

import selectors
import socket
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial

from darkserve.runtime.request import Request
from darkserve.serve.engine.monitor import EngineMonitor
from darkserve.serve.engine.peer import Peer, PeerRequest
from darkserve.serve.engine.status import StatusBoard
from darkserve.serve.ipc.memory import Arena
from darkserve.serve.ipc.state import EngineSlot


class WorkerInbox:
    def __init__(
        self,
        slot: EngineSlot,
        arenas: Sequence[Arena],
        board: StatusBoard,
        monitor: EngineMonitor,
        cancel: Callable[[Sequence[Request]], None],
    ) -> None:
        self._arenas = arenas
        self._channel = slot.channel
        self._metrics = slot.metrics
        self._board = board
        self._monitor = monitor
        self._cancel = cancel
        self._woken, self._waker = socket.socketpair()
        self._waker.setblocking(False)
        self._selector = selectors.DefaultSelector()
        self._selector.register(self._woken, selectors.EVENT_READ)

    def accept_workers(self) -> None:
        """Returns once the channel is closed."""
        for worker, connection in self._channel.connections():
            peer = Peer(connection, self._arenas[worker], self._metrics)
            if not self._board.subscribe(peer):
                return
            self._selector.register(connection, selectors.EVENT_READ, (peer, partial(self._reply, peer)))

    def receive(self, timeout: float | None) -> list[Request]:
        arrived: list[Request] = []
        for key, _ in self._selector.select(timeout):
            if key.fileobj is self._woken:
                self._woken.recv(4096)
                continue
            peer, on_done = key.data
            new, cancelled = peer.receive(on_done)
            arrived += new
            if cancelled:
                self._cancel(cancelled)
            if peer.gone:
                self._board.unsubscribe(peer)
                self._selector.unregister(peer.connection)
                peer.close()
        return arrived

    def _reply(self, peer: Peer, requests: list[PeerRequest]) -> None:
        with self._monitor.watching():
            peer.reply(requests)

    def wake(self) -> None:
        with suppress(OSError):  # it is full of such calls already, or closed
            self._waker.send(b"!")

    def close(self) -> None:
        """No thread may be receiving."""
        for key in list(self._selector.get_map().values()):
            key.fileobj.close()  # type: ignore[union-attr]
        self._selector.close()
        self._waker.close()
