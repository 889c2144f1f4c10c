"""The server's log, as text or as JSON lines, on standard error."""

import asyncio
import json
import logging
import os
import time
from contextlib import suppress
from datetime import UTC, datetime
from functools import lru_cache

from darkserve.system.terminal import printable

ACCESS_LOGGER = "darkserve.access"
WHOLE_WRITE_BYTES = 4096  # a pipe may mix a longer write with another process's


@lru_cache(1)
def _local_time(second: int) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(second))


class _Text(logging.Formatter):
    """Users choose some of this text, and must not be able to forge a line or drive the terminal."""

    def format(self, record: logging.LogRecord) -> str:
        when = f"{_local_time(int(record.created))},{int(record.msecs):03}"
        request_id = f"[{record.request_id}] " if hasattr(record, "request_id") else ""
        text = printable(f"{when} {record.levelname:7} {request_id}{record.getMessage()}")
        if record.exc_info:
            for line in self.formatException(record.exc_info).split("\n"):
                text += f"\n  {printable(line)}"
        return text


class _Json(logging.Formatter):
    FIELDS = ("request_id", "method", "path", "status", "ms", "client", "model")

    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "pid": os.getpid(),
            "message": record.getMessage(),
            **{field: getattr(record, field) for field in self.FIELDS if hasattr(record, field)},
        }
        if record.exc_info:
            line["traceback"] = self.formatException(record.exc_info)
        return json.dumps(line)


class _Handler(logging.StreamHandler):
    """Writes the access lines of one turn of the event loop together, since all workers share one file."""

    def __init__(self) -> None:
        super().__init__()
        self._waiting: list[str] = []
        self._waiting_bytes = 0

    def emit(self, record: logging.LogRecord) -> None:
        if record.name != ACCESS_LOGGER:
            self.flush()
            return super().emit(record)
        line = f"{self.format(record)}\n"
        size = len(line.encode())
        if self._waiting_bytes + size > WHOLE_WRITE_BYTES:
            self.flush()
        if not self._waiting:
            asyncio.get_running_loop().call_soon(self.flush)
        self._waiting.append(line)
        self._waiting_bytes += size

    def flush(self) -> None:
        with self.lock, suppress(OSError):  # type: ignore[union-attr]  # a full disk must not fail a request
            lines = "".join(self._waiting)
            self._waiting.clear()
            self._waiting_bytes = 0
            self.stream.write(lines)
            self.stream.flush()


def configure(log_format: str) -> None:
    handler = _Handler()
    handler.setFormatter(_Json() if log_format == "json" else _Text())
    logging.basicConfig(handlers=[handler], force=True)
    logging.captureWarnings(True)
    logging.getLogger("darkserve").setLevel(logging.INFO)
    logging.getLogger("python_multipart").setLevel(logging.CRITICAL)  # the client gets these as a 400
    # No format shows the caller, thread or process name, and the logging HOWTO says how to skip finding them.
    logging._srcfile = None
    logging.logThreads = False
    logging.logProcesses = False
    logging.logMultiprocessing = False
