"""The two ways to write a file as the results come. Neither begins before there is something to put in it.

What can be made again goes to a `PendingFile`. What a camera or a pipe gave cannot be, and goes to a `LiveFile`.
"""

import itertools
import os
import stat
import time
from contextlib import suppress
from io import FileIO
from pathlib import Path

from darkserve.media.inputs import STDIN, is_video
from darkserve.system.atomic import AtomicFile, errors_naming
from darkserve.system.outputs import Output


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
            self._hidden.commit(self._output.check)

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


def _move_aside(path: Path) -> None:
    try:
        status = path.stat()
    except FileNotFoundError:
        return
    if not status.st_size:
        path.unlink()
        return
    placeholder = _create_new(dated(path, status.st_mtime))
    placeholder.close()
    path.replace(placeholder.name)


def _write_at(file: FileIO, offset: int, data: bytes) -> None:
    file.seek(offset)
    rest = memoryview(data)
    while rest:
        rest = rest[file.write(rest) :]
