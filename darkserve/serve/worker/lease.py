"""A request's share of the server: its memory, its place in a queue and its block of the arena."""

import asyncio
import math
import threading
from collections.abc import Callable
from concurrent.futures import Executor
from typing import Self, TypeVar

import numpy as np

from darkserve.media.decode import decode
from darkserve.serve.errors import OverloadedError, TooLargeError
from darkserve.serve.ipc.state import SharedState
from darkserve.serve.settings import human

T = TypeVar("T")

SCRATCH_PER_PIXEL = 12  # bytes that a decoder may need beside its result: Pillow holds up to three 4-byte copies
MEMORY_FULL = "The memory for requests (--request-memory) is full. Try again soon"

accounts = threading.RLock()  # the event loop and the decoding threads both keep them


class RequestLease:
    """It is freed when its last holder releases it: a thread or an engine may still be at work after the reply."""

    def __init__(self, shared: SharedState, worker: int) -> None:
        self._shared = shared
        self._worker = worker
        self._arena = shared.arenas[worker]
        self._holders = 1
        self._closed = False
        self._bytes = 0
        self._queue: int | None = None
        self.offset = 0  # of its block
        self._block_bytes: int | None = None

    def take(self, size: int) -> None:
        limit = self._shared.settings.request_memory
        with accounts:
            if self._bytes + size > limit:
                raise TooLargeError(
                    f"This request needs {human(self._bytes + size)} of memory, "
                    f"and --request-memory allows {human(limit)} for all requests"
                )
            if not self._shared.memory.take(self._worker, size, limit):
                raise OverloadedError(MEMORY_FULL)
            self._bytes += size

    def give_back(self, size: int) -> None:
        with accounts:
            self._shared.memory.give_back(self._worker, size)
            self._bytes -= size

    @property
    def queue_depth(self) -> int:
        """How many requests its model has, on all the workers."""
        return 0 if self._queue is None else self._shared.queues.total(self._queue)

    def join_queue(self, queue: int) -> bool:
        """Takes the request's one place in a queue. False if that queue is full."""
        with accounts:
            if self._shared.queues.take(self._worker, 1, self._shared.settings.queue_size, queue):
                self._queue = queue
            return self._queue is not None

    def _leave_queue(self) -> None:
        if self._queue is not None:
            self._shared.queues.give_back(self._worker, 1, self._queue)
            self._queue = None

    def block(self, shape: tuple[int, ...]) -> np.ndarray:
        """An array that the engines can read, in place of any earlier one."""
        size = math.prod(shape)
        with accounts:
            self._free_block()
            self.take(size)
            offset = self._arena.allocate(size)
            if offset is None:
                raise OverloadedError(MEMORY_FULL)
            self.offset = offset
            self._block_bytes = size
        return self._arena.array(offset, shape)

    def decode(self, data: bytes, channels: int, warnings: list[str] | None = None) -> np.ndarray:
        """Into its block. The decoder's own memory counts too, for as long as it runs."""
        scratch = 0

        def allocate(shape: tuple[int, ...]) -> np.ndarray:
            nonlocal scratch
            if not scratch:
                needed = SCRATCH_PER_PIXEL * shape[0] * shape[1]
                self.take(needed)
                scratch = needed
            return self.block(shape)

        try:
            return decode(data, channels, self._shared.settings.max_pixels, allocate=allocate, warnings=warnings)
        finally:
            self.give_back(scratch)

    def _free_block(self) -> None:
        if self._block_bytes is not None:
            self._arena.free(self.offset)
            self.give_back(self._block_bytes)
            self._block_bytes = None

    async def run_in(self, threads: Executor, work: Callable[..., T], *arguments: object) -> T:
        """Runs `work` on a thread, which holds the lease until it is done, even if the request is cancelled."""
        future = threads.submit(work, *arguments)
        self.hold()
        future.add_done_callback(lambda _: self.release())
        return await asyncio.wrap_future(future)

    def hold(self) -> None:
        with accounts:
            self._holders += 1

    def release(self) -> None:
        with accounts:
            self._holders -= 1
            if not self._holders:
                self._free_block()
                self.give_back(self._bytes)
                self._leave_queue()

    def close(self) -> None:
        """The request itself lets go. A second call does nothing."""
        if not self._closed:
            self._closed = True
            self.release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
