"""From threads to coroutines."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from functools import partial


class Wakeup:
    """Lets any thread wake coroutines. While none waits, that costs next to nothing."""

    def __init__(self) -> None:
        self._wakers: set[Callable[[], object]] = set()

    def notify(self) -> None:
        for wake in self._wakers.copy():
            with suppress(RuntimeError):  # the loop has closed
                wake()

    async def wait_for(self, condition: Callable[[], object], timeout: float | None = None) -> None:
        event = asyncio.Event()
        wake = partial(asyncio.get_running_loop().call_soon_threadsafe, event.set)
        self._wakers.add(wake)
        try:
            with suppress(TimeoutError):
                async with asyncio.timeout(timeout):
                    while not condition():
                        await event.wait()
                        event.clear()
        finally:
            self._wakers.remove(wake)
