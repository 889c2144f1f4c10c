"""What the models on one stream share: the arena for their activations, and the staging buffers around it."""

import os
import threading
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import cache, cached_property
from queue import LifoQueue
from weakref import WeakKeyDictionary, WeakValueDictionary

from darkserve.engines.cuda import driver
from darkserve.engines.cuda.driver import Buffer, Gpu
from darkserve.engines.cuda.ends import SCRATCH_BYTES, Header
from darkserve.engines.cuda.jpeg import JpegDecoder, open_decoder
from darkserve.engines.cuda.tuning import Tuner

SLOTS = 3  # one being filled, one on the device, one being read
STAGING_BYTES = 64 << 20  # a batch is cut where its images pass this; only one larger image makes a slot grow
RESULT_BYTES = 2 << 20
COPY_THREADS = min(6, os.cpu_count() or 1)  # one core copies at a fraction of the bus's speed; more were no quicker


class Slot:
    """One call's way to the device and back. Its buffers only grow."""

    def __init__(self) -> None:
        self.stream, self.arrived, self.done = driver.new_stream(), driver.new_event(), driver.new_event()
        self.outgoing: Buffer | None = None
        self.staged: Buffer | None = None  # on the device
        self.incoming: Buffer | None = None  # kernels write it directly

    def reserve(self, outgoing: int = 0, incoming: int = 0) -> tuple[Buffer, Buffer, Buffer]:
        if not self.outgoing or not self.staged or self.staged.size < outgoing:
            self.outgoing = self.staged = None
            self.outgoing = Buffer(max(outgoing, STAGING_BYTES), pinned=True)
            self.staged = Buffer(self.outgoing.size)
        if not self.incoming or self.incoming.size < incoming:
            self.incoming = Buffer(max(incoming, RESULT_BYTES), pinned=True)
        return self.outgoing, self.staged, self.incoming


class Workspace:
    """Hold `lock` to put work on `stream` or to use the arena's addresses."""

    def __init__(self, gpu: Gpu) -> None:
        self.gpu, self.lock = gpu, threading.RLock()
        self.stream, self.side_stream = driver.new_stream(), driver.new_stream()
        self.tuner = Tuner(gpu)
        self.copiers = ThreadPoolExecutor(COPY_THREADS, "darkserve-copy")
        self.generation = 0  # counts the moves; a graph captured before the last one is stale
        self.arena_bytes = self.images = 0
        self._memory: Buffer | None = None
        self._needs: WeakKeyDictionary[object, tuple[int, int]] = WeakKeyDictionary()
        self._filled = False
        self._slots: LifoQueue[Slot] = LifoQueue()
        for _ in range(SLOTS):
            self._slots.put(Slot())

    @property
    def size(self) -> int:
        return self._memory.size if self._memory else 0

    @property
    def arena(self) -> int:
        return self._memory.address if self._memory else 0

    @property
    def scratch(self) -> int:
        """The candidates of each image."""
        return self.arena + self.arena_bytes

    @property
    def header(self) -> int:
        return self.scratch + self.images * SCRATCH_BYTES

    def reserve(self, owner: object, arena_bytes: int, images: int) -> None:
        held = self._needs.get(owner, (0, 1))
        self._needs[owner] = max(arena_bytes, held[0]), max(images, held[1])
        if not self._memory or arena_bytes > self.arena_bytes or images > self.images:
            try:
                self._fit()
            except Exception:
                self._needs[owner] = held  # or every later call would ask for as much again
                raise

    def release(self, owner: object) -> None:
        """Gives back what only this owner needed."""
        if self._needs.pop(owner, None) and self._needs:
            self._fit()

    def _fit(self) -> None:
        arena_bytes, images = map(max, zip(*self._needs.values(), strict=True))
        if self._memory and (arena_bytes, images) == (self.arena_bytes, self.images):
            return
        self.stream.synchronize()
        self._memory = None  # first, so that the old and the new need not fit together
        self.generation += 1
        self._memory = Buffer(arena_bytes + images * SCRATCH_BYTES + Header(0, images).size)
        self.arena_bytes, self.images = arena_bytes, images
        driver.clear(self.arena, self.size, self.stream)

    @contextmanager
    def slot(self) -> Iterator[Slot]:
        slot = self._slots.get()
        try:
            yield slot
        except BaseException:  # the next user takes it to be idle
            slot.stream.synchronize()
            slot.done.synchronize()
            raise
        finally:
            self._slots.put(slot)

    def fill_slots(self) -> None:
        with _one_at_a_time, ExitStack() as held:
            for _ in range(0 if self._filled else SLOTS):
                held.enter_context(self.slot()).reserve()
            self._filled = True

    @cached_property
    def jpeg_decoder(self) -> Future[JpegDecoder | None]:
        """It is slow to start, so the first to ask need not wait."""

        def start() -> JpegDecoder | None:
            with self.gpu.current():
                scratch, stream = Buffer(1 << 16), driver.new_stream()
                decoder = open_decoder(self.gpu.index, scratch.address, stream.ptr)
                stream.synchronize()
            return decoder

        return self.copiers.submit(start)


_one_at_a_time = threading.Lock()
_workspaces: WeakValueDictionary[int, Workspace] = WeakValueDictionary()
_gpu = cache(Gpu)  # loaded kernels outlive the models


def shared_workspace(index: int) -> Workspace:
    """The device's workspace. It lives as long as some engine holds it."""
    with _one_at_a_time, _gpu(index).current():
        return _workspaces.get(index) or _workspaces.setdefault(index, Workspace(_gpu(index)))
