"""Standard output and error while cameras run. A reader that stalls loses lines, and holds up no camera."""

import io
import logging
import sys
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import (
    AbstractContextManager,
    ExitStack,
    closing,
    contextmanager,
    nullcontext,
    redirect_stderr,
    redirect_stdout,
    suppress,
)
from typing import Any, TextIO

log = logging.getLogger(__name__)

MOST_QUEUED_CHARACTERS = 8 << 20  # past that, the oldest lines are dropped
_REPORT_SECONDS = 10.0  # between two messages about lost lines
_LAST_SECONDS = 2.0  # at the end, for the reader to take the rest
_MOST_AT_ONCE = 4096  # characters, so that a stalled write holds few lines


class QueuedStream(io.TextIOBase):
    """A text stream whose `write` never waits: a thread passes whole lines on, and those that are lost are counted."""

    def __init__(self, stream: TextIO, name: str) -> None:
        self._name = name
        self._changed = threading.Condition()
        self._unfinished = ""  # a line without its end
        self._queued: deque[str] = deque()
        self._queued_size = 0
        self._writing: list[str] = []
        self._is_ending = False
        self._error: OSError | None = None  # of the last write
        self._reported_loss = 0
        self._next_report = 0.0
        self.lost = 0  # lines
        threading.Thread(target=self._pass_on, args=(stream,), name=name, daemon=True).start()

    def write(self, text: str) -> int:
        with self._changed:
            *lines, self._unfinished = (self._unfinished + text).split("\n")
            for line in lines:
                self._queued.append(line + "\n")
                self._queued_size += len(line) + 1
            while self._queued_size > MOST_QUEUED_CHARACTERS and len(self._queued) > 1:
                self._take_line()
                self.lost += 1
            self._changed.notify_all()
        return len(text)

    def check(self) -> None:
        """Logs lost lines now and then. Raises BrokenPipeError if the reader has gone."""
        if isinstance(self._error, BrokenPipeError):
            raise self._error
        if time.monotonic() > self._next_report:
            self.report_loss()

    def close(self) -> None:
        """Gives the reader a little time for what is queued."""
        if self.closed:
            return
        with self._changed:
            self._changed.wait_for(lambda: not self._queued and not self._writing, _LAST_SECONDS)
            self.lost += len(self._queued) + len(self._writing)
            self._queued.clear()
            self._is_ending = True
            self._changed.notify_all()
        super().close()

    def report_loss(self) -> None:
        """Logs the count, if it has grown."""
        if self.lost == self._reported_loss or isinstance(self._error, BrokenPipeError):
            return
        self._reported_loss = self.lost
        self._next_report = time.monotonic() + _REPORT_SECONDS
        cause = self._error.strerror if self._error else "its reader is too slow"
        log.warning("Lines of %s lost so far: %d (%s)", self._name, self.lost, cause)

    def _take_line(self) -> str:
        line = self._queued.popleft()
        self._queued_size -= len(line)
        return line

    def _pass_on(self, stream: TextIO) -> None:
        with suppress(OSError), _own_copy(stream) as copy:
            while self._wait_for_lines():
                error = _try_to_write(copy, "".join(self._writing))
                with self._changed:
                    self._error = error
                    self.lost += len(self._writing) if error else 0
                    self._writing.clear()
                    self._changed.notify_all()

    def _wait_for_lines(self) -> bool:
        """Moves the next few to `_writing`. False at the end."""
        with self._changed:
            self._changed.wait_for(lambda: self._queued or self._is_ending)
            size = 0
            while self._queued and size < _MOST_AT_ONCE:
                self._writing.append(self._take_line())
                size += len(self._writing[-1])
            return not self._is_ending


def _try_to_write(stream: TextIO, text: str) -> OSError | None:
    try:
        stream.write(text)
        stream.flush()
    except OSError as error:  # such as a full disk
        return error
    return None


def _own_copy(stream: TextIO) -> AbstractContextManager[TextIO]:
    """At exit Python flushes its own streams, and aborts if a thread is stuck in one."""
    with suppress(io.UnsupportedOperation):
        return open(stream.fileno(), "w", encoding=stream.encoding, errors=stream.errors, closefd=False)
    return nullcontext(stream)


@contextmanager
def queued_output() -> Iterator[list[QueuedStream]]:
    """Sends `print` and the log through queues. One pager may be reading both."""
    with ExitStack() as stack:
        errors: Any = stack.enter_context(closing(QueuedStream(sys.stderr, "standard error")))
        for handler in logging.root.handlers:
            if isinstance(handler, logging.StreamHandler) and handler.stream is sys.stderr:
                stack.callback(handler.setStream, handler.setStream(errors))
        stack.enter_context(redirect_stderr(errors))
        results: Any = QueuedStream(sys.stdout, "standard output")
        stack.callback(errors.report_loss)  # while the log still goes through its queue
        stack.callback(results.report_loss)
        stack.callback(results.close)
        stack.enter_context(redirect_stdout(results))
        yield [results, errors]
