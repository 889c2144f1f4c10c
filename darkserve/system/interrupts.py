"""Ctrl-C, SIGTERM and SIGHUP end a command in a way that lets it complete its files."""

import math
import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager

GRACE_SECONDS = 30.0  # after the first signal. One that comes later ends a command that hangs.


class _State:
    first_signal = math.inf  # time.monotonic()
    deferring = 0  # `deferred` blocks under way
    pending = False


def install() -> None:
    """The first signal raises KeyboardInterrupt. Further ones do nothing, for as long as the grace lasts."""
    _State.first_signal = math.inf
    _State.pending = False
    for name in "SIGINT", "SIGTERM", "SIGHUP":
        number = getattr(signal, name, None)
        if number and signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
            signal.signal(number, _on_signal)


def has_come() -> bool:
    """Whether a signal has asked the command to end."""
    return _State.first_signal < math.inf


@contextmanager
def deferred() -> Iterator[None]:
    """A signal that comes during this block, on the main thread, takes effect after it."""
    _State.deferring += 1
    try:
        yield
    finally:
        _State.deferring -= 1
    if _State.pending and not _State.deferring:
        _State.pending = False
        raise KeyboardInterrupt


def _on_signal(*_: object) -> None:
    now = time.monotonic()
    if now > _State.first_signal + GRACE_SECONDS:
        raise KeyboardInterrupt
    if has_come():
        return
    _State.first_signal = now
    if not _State.deferring:
        raise KeyboardInterrupt
    _State.pending = True
