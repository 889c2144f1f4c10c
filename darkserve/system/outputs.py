"""The one rule for every file that a command writes.

A command replaces only its own output of the same kind. Any other file needs `--overwrite`, and an input is never
replaced. `Outputs.claim` applies the rule before the work starts, and writing through its result is atomic.
"""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from darkserve.errors import OptionError
from darkserve.redaction import STREAM_SCHEMES
from darkserve.system.atomic import atomic_write

Recogniser = Callable[[Path], bool]  # whether darkserve wrote this file, as this kind of output
Identity = tuple[int, int]

_SCHEMES = {f"{scheme}:" for scheme in (*STREAM_SCHEMES, "ftp", "sftp", "smb", "nfs", "s3", "gs", "srt", "udp", "mqtt")}


def identity(path: str | Path) -> Identity | None:
    """Equal for all the names of one file, links included; None if there is no such file."""
    try:
        status = os.stat(path)  # noqa: PTH116
    except (OSError, ValueError):
        return None
    return status.st_dev, status.st_ino


@dataclass(frozen=True)
class Output:
    """A path that a command may write."""

    flag: str
    path: Path
    is_ours: Recogniser | None
    overwrite: bool

    def check(self) -> None:
        """Called again before writing, since a file may have come during a long run."""
        if not self.path.is_file():
            return
        if not os.access(self.path, os.W_OK):
            raise OptionError(f"{self.flag} cannot replace {self.path}, which is read-only")
        if not self.overwrite and not self._holds_our_output():
            raise OptionError(
                f"{self.flag} would replace {self.path}, which darkserve does not recognise as its own output. "
                "Choose another place, or add --overwrite"
            )

    def _holds_our_output(self) -> bool:
        if not self.is_ours:
            return False
        return not self.path.stat().st_size or self.is_ours(self.path)

    @contextmanager
    def open(self) -> Iterator[BinaryIO]:
        with atomic_write(self.path) as file:
            yield file
            self.check()

    def write(self, data: bytes) -> None:
        with self.open() as file:
            file.write(data)


class Outputs:
    """The inputs and outputs of one run."""

    def __init__(self, overwrite: bool, inputs: Iterable[str | Path | None] = ()) -> None:
        self.overwrite = overwrite
        self._inputs: set[Identity | None] = set()
        self._claimed: dict[str, Output] = {}  # by real path
        self.protect(inputs)

    def protect(self, inputs: Iterable[str | Path | None]) -> None:
        """Adds inputs, which may become known after the outputs were claimed."""
        self._inputs.update(identity(name) for name in inputs if name)
        self._inputs.discard(None)
        for output in self._claimed.values():
            self._refuse_input(output)

    def is_input(self, path: Path) -> bool:
        return path.is_file() and identity(path) in self._inputs

    def is_claimed(self, path: Path) -> bool:
        return os.path.realpath(path) in self._claimed

    def claim(self, flag: str, path: Path, is_ours: Recogniser | None = None) -> Output:
        """Raises OptionError if `flag` may not write there. With no `is_ours`, any existing file needs --overwrite."""
        refuse_address(flag, path)
        output = Output(flag, path, is_ours, self.overwrite)
        real_path = os.path.realpath(path)
        folder = Path(real_path).parent
        if path.is_dir():
            raise OptionError(f"{flag} needs the name of a file, and {path} is a folder")
        if not path.exists() and not folder.is_dir():
            raise OptionError(f"{flag}: there is no folder {folder if path.is_symlink() else path.parent}")
        if (path.is_file() or not path.exists()) and not os.access(folder, os.W_OK):
            raise OptionError(f"{flag}: the folder {folder} is read-only")
        if earlier := self._claimed.get(real_path):
            raise OptionError(f"{earlier.flag} and {flag} would both write {path}")
        self._refuse_input(output)
        output.check()
        self._claimed[real_path] = output
        return output

    def _refuse_input(self, output: Output) -> None:
        if self.is_input(output.path):
            raise OptionError(f"{output.flag} would overwrite the input {output.path}. Choose another place")


def output_folder(flag: str, folder: Path) -> Path:
    """Makes the folder, if it is missing."""
    refuse_address(flag, folder)
    if folder.exists() and not folder.is_dir():
        raise OptionError(f"{flag} takes a folder, and {folder} is a file")
    folder.mkdir(parents=True, exist_ok=True)
    if not os.access(folder, os.W_OK):
        raise OptionError(f"{flag}: the folder {folder} is read-only")
    return folder


def refuse_address(flag: str, path: Path) -> None:
    """It would become folders that are named after its login."""
    if any(part.lower() in _SCHEMES for part in path.parts):  # a file's folder may have been put before it
        raise OptionError(f"{flag} takes a path on this machine, and not an address")


def failure_text(path: Path, error: Exception) -> str:
    """Why `path` could not be written."""
    return f"{path}: {getattr(error, 'strerror', None) or error}"
