"""Writing a file whole or not at all."""

import os
import secrets
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO


class AtomicFile:
    """A hidden file beside `path`, which takes its place on `commit`. A link is written through."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._target = Path(os.path.realpath(path))
        hidden = self._target.with_name(f".darkserve-{secrets.token_hex(6)}.part")
        self._temporary = None if is_pipe_or_device(path) else hidden
        with errors_naming(path):
            self.file: BinaryIO = self._temporary.open("xb") if self._temporary else path.open("wb")

    def commit(self, before_replacing: Callable[[], None] = lambda: None) -> None:
        with errors_naming(self._path):
            self.file.flush()
            if self._temporary and self._target.exists():
                os.fsync(self.file.fileno())  # so that a power cut leaves one of the two
                with suppress(OSError):  # FAT and some network drives have no modes
                    shutil.copymode(self._target, self._temporary)
                before_replacing()
            self.file.close()
            if self._temporary:
                self._temporary.replace(self._target)

    def discard(self) -> None:
        """Does nothing after `commit`."""
        with suppress(OSError):  # what is still buffered may not fit the disk
            self.file.close()
        if self._temporary:
            self._temporary.unlink(missing_ok=True)


def is_pipe_or_device(path: Path) -> bool:
    """Such as /dev/stdout. It has no old contents to keep, and is written directly."""
    return path.exists() and not path.is_file()


@contextmanager
def errors_naming(path: Path) -> Iterator[None]:
    """A failed write names no file, or the temporary one."""
    try:
        yield
    except OSError as error:
        raise OSError(error.errno, error.strerror or str(error), str(path)) from error


@contextmanager
def atomic_write(path: Path) -> Iterator[BinaryIO]:
    """The file gets all that the block writes or, after any error, stays as it was."""
    pending = AtomicFile(path)
    try:
        with errors_naming(path):
            yield pending.file
        pending.commit()
    finally:
        pending.discard()
