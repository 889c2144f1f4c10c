"""Ends a request's wait when its time is up or its client has disconnected."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress

from darkserve.serve.errors import DeadlineError

Disconnect = Callable[[], Awaitable[object]]  # returns when the client disconnects

UNWATCHED_SECONDS = 0.05  # most requests are answered sooner, and so cost one timer and no task


class Deadline:
    """A context manager that cancels the code inside it, and then raises DeadlineError."""

    def __init__(self, seconds: float, disconnect: Disconnect) -> None:
        self._seconds = seconds
        self._disconnect = disconnect
        self._expired = False

    def __enter__(self) -> None:
        task = asyncio.current_task()
        assert task
        self._task = task
        loop = task.get_loop()
        self._due = loop.time() + self._seconds
        self._watcher: asyncio.Handle | asyncio.Task[None]
        self._watcher = loop.call_later(min(UNWATCHED_SECONDS, self._seconds), self._start_watching)

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._watcher.cancel()
        if self._expired and self._task.uncancel() == 0 and kind is asyncio.CancelledError:
            raise DeadlineError(f"There was no answer within --deadline, {self._seconds:g} s") from None

    def _start_watching(self) -> None:
        self._watcher = asyncio.create_task(self._watch())

    async def _watch(self) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout_at(self._due):
                await self._disconnect()
        self._expired = True
        self._task.cancel()
