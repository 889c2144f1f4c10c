"""The server's log, as text or as JSON lines, on standard error."""

import json
import logging
from datetime import UTC, datetime

from darkserve.system.terminal import printable


class _Text(logging.Formatter):
    """Users choose some of this text, and must not be able to forge a line or drive the terminal."""

    def format(self, record: logging.LogRecord) -> str:
        request_id = f"[{record.request_id}] " if hasattr(record, "request_id") else ""
        lines = [f"{self.formatTime(record)} {record.levelname:7} {request_id}{record.getMessage()}"]
        if record.exc_info:
            lines += [f"  {line}" for line in self.formatException(record.exc_info).split("\n")]
        return "\n".join(map(printable, lines))


class _Json(logging.Formatter):
    FIELDS = ("request_id", "method", "path", "status", "ms", "client", "model")

    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "pid": record.process,
            "message": record.getMessage(),
            **{field: getattr(record, field) for field in self.FIELDS if hasattr(record, field)},
        }
        if record.exc_info:
            line["traceback"] = self.formatException(record.exc_info)
        return json.dumps(line)


def configure(log_format: str) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_Json() if log_format == "json" else _Text())
    logging.basicConfig(handlers=[handler], force=True)
    logging.captureWarnings(True)
    logging.getLogger("darkserve").setLevel(logging.INFO)
    logging.getLogger("python_multipart").setLevel(logging.CRITICAL)  # the client gets these as a 400
