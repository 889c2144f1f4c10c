"""An engine's end of its connections to the HTTP workers."""

import selectors
import socket
import threading
from collections.abc import Iterator
from contextlib import suppress

from darkserve.serve.messages import Cancel, Card, Job, Unpacker, Update, pack
from darkserve.serve.shared import Arena
from darkserve.serve.wiring import Door


class Peer:
    """One HTTP worker."""

    def __init__(self, connection: socket.socket, arena: Arena) -> None:
        self.connection, self.arena = connection, arena
        self.unpacker = Unpacker()
        self._sending = threading.Lock()

    def send(self, packed: bytes) -> None:
        with self._sending, suppress(OSError):  # that the worker has gone shows when its socket is next read
            self.connection.sendall(packed)

    def close(self) -> None:
        with self._sending:
            self.connection.close()


class Hub:
    def __init__(self, door: Door, arenas: list[Arena], device: str) -> None:
        self._door, self._arenas = door, arenas
        self._peers: set[Peer] = set()
        self._state = Update(device)
        self._cards: dict[str, Card] = {}
        self._closed = False
        self._lock = threading.Lock()  # so that every worker hears every update, in order
        self._bell, self._button = socket.socketpair()
        self._button.setblocking(False)
        self._selector = selectors.DefaultSelector()
        self._selector.register(self._bell, selectors.EVENT_READ)
        threading.Thread(target=self._welcome, name="door", daemon=True).start()

    def _welcome(self) -> None:
        while True:
            worker, connection = self._door.answer()
            peer = Peer(connection, self._arenas[worker])
            with self._lock:
                self._peers.add(peer)
                peer.send(pack(self._state._replace(cards=tuple(self._cards.values()))))
                self._selector.register(connection, selectors.EVENT_READ, peer)

    def announce(self, *cards: Card, **changes: object) -> None:
        """Tell every worker of changed cards, or of changed fields of `Update`."""
        with self._lock:
            if not self._closed:
                self._state = self._state._replace(**changes)  # type: ignore[arg-type]
                self._cards.update((card.name, card) for card in cards)
                packed = pack(self._state._replace(cards=cards))
                for peer in self._peers:
                    peer.send(packed)

    def read(self, wait: bool) -> Iterator[tuple[Peer, Job | Cancel | None]]:
        """All that has come. None says that a worker has gone. For one thread at a time."""
        for key, _ in self._selector.select(None if wait else 0):
            peer: Peer | None = key.data
            if peer is None:
                self._bell.recv(4096)
                continue
            try:
                data = peer.connection.recv(1 << 16)
            except OSError:
                data = b""
            for message in peer.unpacker.feed(data):
                yield peer, message
            if not data:
                with self._lock:
                    self._peers.remove(peer)
                    self._selector.unregister(peer.connection)
                peer.close()
                yield peer, None

    def wake(self) -> None:
        """End a `read` that waits."""
        with suppress(BlockingIOError):
            self._button.send(b"!")

    def hang_up(self) -> None:
        """Look dead to the workers from now on."""
        with self._lock:
            self._closed, self._state, self._cards = True, self._state._replace(ready=False), {}
            for peer in self._peers:
                with suppress(OSError):
                    peer.connection.shutdown(socket.SHUT_RDWR)
