"""hank-ai's calls for the library's log and version. They act on the logger `darkserve`."""

import logging

from darkserve.formats.locate import AnyPath, as_path
from darkserve.system.version import VERSION

_logger = logging.getLogger("darkserve")
_handler: logging.Handler | None = None  # the one that these calls have added


def set_verbose(flag: int) -> None:
    """Whether the log has more than warnings. Where the program has not set logging up, it goes to standard error."""
    _logger.setLevel(logging.INFO if flag else logging.WARNING)
    if flag and not _logger.hasHandlers():
        _use_handler(logging.StreamHandler())


def set_output_stream(filename: AnyPath | None) -> None:
    """Writes the log to this file from now on, or with no name, stops that."""
    _use_handler(logging.FileHandler(as_path(filename), encoding="utf-8") if filename else None)


def _use_handler(handler: logging.Handler | None) -> None:
    global _handler
    if _handler:
        _logger.removeHandler(_handler)
        _handler.close()
    _handler = handler
    if handler:
        _logger.addHandler(handler)


def version_short() -> bytes:
    return VERSION.encode()


def version_string() -> bytes:
    return f"darkserve {VERSION}".encode()


def show_version_info() -> None:
    print(version_string().decode())
