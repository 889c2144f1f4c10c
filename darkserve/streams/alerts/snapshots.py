"""The folder of alerts' pictures, within a limit."""

import logging
import os
import re
import time
from collections import deque
from contextlib import suppress
from pathlib import Path

from darkserve.streams.sinks.names import safe_stem

log = logging.getLogger(__name__)

MOST_BYTES = 1_000_000_000
MOST_FILES = 10_000
_NAME = re.compile(r".+_\d{4}-\d\d-\d\d_\d\d-\d\d-\d\d_alert-(\d+)\.jpg")


class SnapshotFolder:
    """At the limit the oldest snapshots are deleted, those of earlier runs too. No other file is counted or touched."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._files: deque[tuple[str, int]] | None = None  # names and sizes, oldest first
        self._bytes = 0
        self._error: str | None = None
        self._was_full = False

    def save(self, jpeg: bytes, camera: str, timestamp: float, alert_id: int) -> Path | None:
        """None if it cannot be written. The log has each new reason once."""
        moment = time.strftime("%Y-%m-%d_%H-%M-%S", time.localtime(timestamp))
        path = self.path / f"{safe_stem(camera)}_{moment}_alert-{alert_id}.jpg"
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            files = self._make_room(len(jpeg))
            _write_new(path, jpeg)
        except OSError as error:
            if error.strerror != self._error:
                log.error("Cannot write to %s: %s; alerts go out with no snapshot", self.path, error.strerror)
            self._error = error.strerror
            return None
        self._error = None
        files.append((path.name, len(jpeg)))
        self._bytes += len(jpeg)
        return path

    def _make_room(self, size: int) -> deque[tuple[str, int]]:
        if self._files is None:
            self._files = self._list()
            self._bytes = sum(size for _, size in self._files)
        while self._files and (len(self._files) >= MOST_FILES or self._bytes + size > MOST_BYTES):
            if not self._was_full:
                log.info("%s is at its limit, so the oldest snapshots are deleted from now on", self.path)
                self._was_full = True
            (self.path / self._files[0][0]).unlink(missing_ok=True)
            self._bytes -= self._files.popleft()[1]
        return self._files

    def _list(self) -> deque[tuple[str, int]]:
        found = []
        with os.scandir(self.path) as entries:
            for entry in entries:
                name = _NAME.fullmatch(entry.name)
                if name and entry.is_file(follow_symlinks=False):
                    found.append((int(name[1]), entry.name, entry.stat().st_size))
        return deque((name, size) for _, name, size in sorted(found))


def _write_new(path: Path, data: bytes) -> None:
    file = path.open("xb")
    try:
        with file:
            file.write(data)
    except OSError:
        with suppress(OSError):
            path.unlink()
        raise
