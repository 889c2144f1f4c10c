"""The ways to write a file as the results come. None begins before there is something to put in it.

What can be made again goes to a `PendingFile`. What a camera or a pipe gave cannot be, and goes to a `LiveFile`.
A camera must not wait for a reader either, so it writes a pipe through a `LivePipe`.
"""

import errno
import itertools
import logging
import os
import stat
import time
from contextlib import suppress
from io import FileIO
from pathlib import Path

from darkserve.media.inputs import STDIN, is_video
from darkserve.system import interrupts
from darkserve.system.atomic import AtomicFile, errors_naming
from darkserve.system.outputs import Output

log = logging.getLogger(__name__)

MOST_QUEUED_BYTES = 8 << 20  # for a pipe
_LAST_SECONDS = 2.0  # at the end, for a pipe's reader to take the rest
_NO_WAIT = getattr(os, "O_NONBLOCK", 0)  # Windows has none


class PendingFile:
    """It grows under a hidden name, and replaces the old file only on `commit`."""

    def __init__(self, output: Output) -> None:
        self._output = output
        self._hidden: AtomicFile | None = None

    def write(self, data: bytes) -> None:
        if not self._hidden:
            self._output.check()
            self._hidden = AtomicFile(self._output.path)
        with errors_naming(self._output.path):
            self._hidden.file.write(data)

    def commit(self) -> None:
        if self._hidden:
            self._hidden.commit(self._before_replacing)

    def _before_replacing(self) -> None:
        self._output.check()
        if interrupts.has_come():  # the new file is partial, and the old one may be whole
            kept = _move_aside(Path(os.path.realpath(self._output.path)))
            if kept:
                log.warning("The run was stopped early, so the earlier %s is kept as %s", self._output.path, kept.name)

    def close(self) -> None:
        """Discards what has not been committed."""
        if self._hidden:
            self._hidden.discard()


class LiveFile:
    """Each write goes straight to the file, whole or not at all, so a kill or a full disk keeps the earlier ones.

    ending: bytes that stay at the end of the file, after all that is written.
    keep_name: a file that is already at `path` moves to a name with its date. Otherwise this one takes a number.
    """

    def __init__(self, path: Path, ending: bytes = b"", keep_name: bool = False) -> None:
        self.path = path
        self._ending = ending
        self._keep_name = keep_name
        self._file: FileIO | None = None
        self._length = 0  # without the ending

    def write(self, data: bytes) -> None:
        with errors_naming(self.path):
            if not self._file:
                self._file = self._create()
            try:
                _write_at(self._file, self._length, data + self._ending)
            except OSError:
                self._take_back(self._file)
                raise
        self._length += len(data)

    def close(self) -> None:
        if not self._file:
            return
        with errors_naming(self.path), self._file:
            os.fsync(self._file.fileno())
        if not self._length:
            self.path.unlink(missing_ok=True)

    def _create(self) -> FileIO:
        if self._keep_name:
            self.path = Path(os.path.realpath(self.path))
            _move_aside(self.path)
        self.path.parent.mkdir(parents=True, exist_ok=True)  # a job that deletes old recordings may have removed it
        file = _create_new(self.path)
        self.path = Path(file.name)
        return file

    def _take_back(self, file: FileIO) -> None:
        """Removes the part of a write that did fit."""
        with suppress(OSError):
            file.truncate(self._length)
            if self._length:
                _write_at(file, self._length, self._ending)


class LivePipe:
    """A pipe or a device. A write never waits for the reader: it is queued whole, or it fails."""

    def __init__(self, path: Path, ending: bytes) -> None:
        self.path = path
        self._ending = ending
        self._descriptor: int | None = None
        self._queued = bytearray()
        self._has_begun = False

    def write(self, data: bytes) -> None:
        self._send()
        if len(self._queued) > MOST_QUEUED_BYTES:
            raise OSError(errno.EAGAIN, "its reader is too slow")
        self._queued += data
        self._has_begun = True
        with suppress(OSError):  # the next write reports it
            self._send()

    def close(self) -> None:
        if not self._has_begun:
            return
        self._queued += self._ending
        deadline = time.monotonic() + _LAST_SECONDS
        with suppress(OSError):
            while not self._send() and time.monotonic() < deadline:
                time.sleep(0.001)
        if self._descriptor is not None:
            os.close(self._descriptor)
        if self._queued:
            log.error("%s is cut off: its reader did not take the last %d bytes", self.path, len(self._queued))

    def _send(self) -> bool:
        """As much as the reader has room for. Returns whether that was all."""
        try:
            if self._descriptor is None:
                self._descriptor = os.open(self.path, os.O_WRONLY | _NO_WAIT)
            while self._queued:
                del self._queued[: os.write(self._descriptor, self._queued)]
        except OSError as error:
            if error.errno not in (errno.EAGAIN, errno.ENXIO):  # it is full, or has no reader yet
                raise
        return not self._queued


def is_piped(source: str) -> bool:
    """Whether it is a video that can be read only once: standard input, unless that is a file, or a named pipe."""
    if not is_video(source):
        return False
    try:
        status = os.stat(0 if source == STDIN else source)  # noqa: PTH116
    except (OSError, ValueError):
        return False
    return not stat.S_ISREG(status.st_mode)


def dated(path: Path, timestamp: float) -> Path:
    """Such as `yard_2027-01-02_15-04-05.mp4`, in local time."""
    return path.with_stem(path.stem + time.strftime("_%Y-%m-%d_%H-%M-%S", time.localtime(timestamp)))


def _create_new(path: Path) -> FileIO:
    """Opens a file that no other process can have, with a number in its name if `path` is taken."""
    numbers = itertools.count(2)
    candidate = path
    while True:
        try:
            return FileIO(str(candidate), "x")
        except FileExistsError:
            candidate = path.with_stem(f"{path.stem}-{next(numbers)}")


def _move_aside(path: Path) -> Path | None:
    """Returns its new name, if it held anything."""
    try:
        status = path.stat()
    except FileNotFoundError:
        return None
    if not status.st_size:
        path.unlink()
        return None
    placeholder = _create_new(dated(path, status.st_mtime))
    placeholder.close()
    return path.replace(placeholder.name)


def _write_at(file: FileIO, offset: int, data: bytes) -> None:
    file.seek(offset)
    rest = memoryview(data)
    while rest:
        rest = rest[file.write(rest) :]
