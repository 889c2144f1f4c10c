"""What an engine tells the HTTP workers about itself and its models."""

import threading
from typing import Any

from darkserve.serve.engine.peer import Peer
from darkserve.serve.ipc.messages import EngineStatus, ModelStatus, apply_changes


class StatusBoard:
    def __init__(self, device: str) -> None:
        self.status = EngineStatus(device)
        self.models: dict[str, ModelStatus] = {}  # replaced and never changed, so any thread may go through it
        self._peers: set[Peer] = set()
        self._closed = False
        self._lock = threading.Lock()  # so that every worker hears every update, in order

    def subscribe(self, peer: Peer) -> bool:
        """Sends a worker the whole status, and every change from now on. False once the board is closed."""
        with self._lock:
            if self._closed:
                peer.close()
                return False
            self._peers.add(peer)
            peer.send(self.status._replace(models=tuple(self.models.values())))
            return True

    def unsubscribe(self, peer: Peer) -> None:
        with self._lock:
            self._peers.remove(peer)

    def announce(self, *models: ModelStatus, **changes: Any) -> None:
        """Tells every worker of changed models, or of changed fields of `EngineStatus`."""
        with self._lock:
            self.status = self.status._replace(**changes)
            self.models = apply_changes(self.models, models)
            for peer in self._peers:
                peer.send(self.status._replace(models=models))

    def close(self) -> None:
        """Makes the engine look dead to the workers from now on."""
        with self._lock:
            self._closed = True
            for peer in self._peers:
                peer.disconnect()
