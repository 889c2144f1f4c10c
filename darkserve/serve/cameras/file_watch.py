"""When the cameras file is to be read."""

import math
import time
from contextlib import suppress
from pathlib import Path

RETRY_SECONDS = 5  # for a file that was refused, since the cause may be a model or a folder that comes later

_Stamp = tuple[int, ...]


class FileWatch:
    """It polls, since change events would not cross network and container mounts."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._seen = self._stamp()
        self._read: _Stamp | None = None
        self._due = 0.0

    def is_due(self) -> bool:
        """A file that has changed must have been at rest since the last call, or it may be half written."""
        earlier = self._seen
        self._seen = self._stamp()
        if earlier != self._seen or (self._seen == self._read and time.monotonic() < self._due):
            return False
        self._read = self._seen
        self._due = math.inf
        return True

    def changed_while_read(self) -> bool:
        return self._stamp() != self._read

    def read_now(self) -> None:
        """A signal handler may call it."""
        self._due = 0

    def read_later(self) -> None:
        self._due = min(self._due, time.monotonic() + RETRY_SECONDS)

    def _stamp(self) -> _Stamp:
        with suppress(OSError):
            status = self._path.stat()
            return status.st_ino, status.st_size, status.st_ctime_ns
        return ()
