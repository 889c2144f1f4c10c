"""Ends a request's wait when its time is up or its client has disconnected."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress

Disconnect = Callable[[], Awaitable[object]]  # returns when the client disconnects

UNWATCHED_SECONDS = 0.05  # most requests are answered sooner, and so cost one timer and no task


class Deadline:
    """A context manager that cancels the code inside it, and then raises TimeoutError.

    It costs a third of `asyncio.timeout`. With `disconnect`, it also expires when that returns.
    """

    __slots__ = ("_disconnect", "_expired", "_seconds", "_task", "_watcher")

    def __init__(self, seconds: float, disconnect: Disconnect | None = None) -> None:
        self._seconds = seconds
        self._disconnect = disconnect
        self._expired = False

    def __enter__(self) -> None:
        task = asyncio.current_task()
        assert task
        self._task = task
        loop = task.get_loop()
        self._watcher: asyncio.Handle | asyncio.Task[None]
        if self._disconnect and self._seconds > UNWATCHED_SECONDS:
            due = loop.time() + self._seconds
            self._watcher = loop.call_later(UNWATCHED_SECONDS, self._start_watching, self._disconnect, due)
        else:
            self._watcher = loop.call_later(self._seconds, self._expire)

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._watcher.cancel()
        if self._expired and self._task.uncancel() == 0 and kind is asyncio.CancelledError:
            raise TimeoutError from None

    def _start_watching(self, disconnect: Disconnect, due: float) -> None:
        self._watcher = asyncio.create_task(self._watch(disconnect, due))

    async def _watch(self, disconnect: Disconnect, due: float) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout_at(due):
                await disconnect()
        self._expire()

    def _expire(self) -> None:
        self._expired = True
        self._task.cancel()
