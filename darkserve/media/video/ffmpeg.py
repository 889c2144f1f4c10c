"""PyAV, which is an extra, and what every use of it needs."""

from typing import Any

from darkserve.errors import ImageError, OptionError
from darkserve.system.resources import usable_cores

try:
    import av
except ImportError as error:
    raise OptionError("video needs an extra; in darkserve's folder, run: pip install '.[video]'") from error

_MOST_THREADS = 16
# PyAV 18, the last for Python 3.11, fails on a tag that is not UTF-8. Later ones do not, and refuse this argument.
_LENIENT_TAGS: dict[str, Any] = {"metadata_errors": "ignore"} if av.__version__.startswith("18.") else {}


def thread_share(sources: int, least: int = 1) -> int:
    """The threads for one codec, of as many as run side by side."""
    return min(max(least, usable_cores() // sources), usable_cores(), _MOST_THREADS)


def open_input(
    source: Any, options: dict[str, str], timeout: tuple[float, float | None] | None = None, format: str | None = None
) -> av.container.InputContainer:
    return av.open(source, "r", format, options=options, timeout=timeout, **_LENIENT_TAGS)


def explain(error: Exception) -> str:
    """FFmpeg's full text holds the address, password and all."""
    if isinstance(error, av.FFmpegError):
        return "no answer" if isinstance(error, av.ExitError) else str(error.strerror)
    return str(error) if isinstance(error, ImageError) else f"{type(error).__name__}: {error}"
