"""PyAV, which is an extra, and what every use of it needs."""

import ctypes
import struct
from typing import Any

from darkserve.errors import ImageError, OptionError
from darkserve.redaction import redact
from darkserve.system.resources import usable_cores

try:
    import av
except ImportError as error:
    raise OptionError("video needs an extra; in darkserve's folder, run: pip install '.[video]'") from error

FILE_OPTIONS = {
    "protocol_whitelist": "file",  # a playlist under a video's name must fetch no address
    "resync_size": str(2**31 - 1),  # a transport stream goes on after any hole, and may end in any number of zeros
}

_MOST_THREADS = 16
# PyAV 18, the last for Python 3.11, fails on a tag that is not UTF-8. Later ones do not, and refuse this argument.
_LENIENT_TAGS: dict[str, Any] = {"metadata_errors": "ignore"} if av.__version__.startswith("18.") else {}
_NO_TIMEOUT = struct.pack("d", -1)


def thread_share(sources: int, least: int = 1) -> int:
    """The threads for one codec, of as many as run side by side."""
    return min(max(least, usable_cores() // sources), usable_cores(), _MOST_THREADS)


def open_input(
    source: Any, options: dict[str, str], timeout: float | None = None, format: str | None = None, **more: Any
) -> av.container.InputContainer:
    """`timeout` is for opening alone, and allows `interrupt`."""
    container = av.open(source, "r", format, options=options, timeout=(timeout, None), **more, **_LENIENT_TAGS)
    # PyAV has FFmpeg guess the times that a file leaves out. For H.264 in AVI the guesses are in the wrong order.
    container.flags &= ~av.container.Flags.gen_pts.value
    return container


def interrupt(container: av.container.InputContainer) -> None:
    """Makes a read that waits in another thread raise ExitError.

    PyAV's only means is its timeout for reads. While that is set, FFmpeg takes the GIL thousands of times a second for
    each camera, and PyAV has no call that sets it later. So this writes it, at the one field that holds "no timeout".
    """
    fields = ctypes.string_at(id(container), type(container).__basicsize__)
    if fields.count(_NO_TIMEOUT) == 1:
        ctypes.c_double.from_address(id(container) + fields.index(_NO_TIMEOUT)).value = 0


def explain(error: BaseException) -> str:
    """The cause alone. FFmpeg's full text holds the address."""
    if isinstance(error, av.ExitError | TimeoutError):
        return "no answer"
    if isinstance(error, av.FFmpegError):
        return str(error.strerror)
    return str(error) if isinstance(error, ImageError) else redact(f"{type(error).__name__}: {error}")
