"""What the models on one stream share: the arena for their activations, and the staging buffers around it."""

import threading
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from functools import cache, cached_property
from queue import LifoQueue
from weakref import WeakKeyDictionary, WeakValueDictionary

from darkserve.engines.cuda import driver
from darkserve.engines.cuda.arch import asked_arch
from darkserve.engines.cuda.driver import Buffer, Gpu
from darkserve.engines.cuda.jpeg import JpegDecoder, open_decoders
from darkserve.engines.cuda.launch import SplitScratch
from darkserve.engines.cuda.pre_post import SCRATCH_BYTES, Header
from darkserve.engines.cuda.tuning import Tuner
from darkserve.errors import DeviceMemoryError
from darkserve.graph.fused import round_up
from darkserve.system.resources import usable_cores

SLOTS = 3  # one being filled, one on the device, one being read
STAGING_BYTES = 64 << 20  # what a slot starts with
MOST_STAGING_BYTES, MOST_STAGING_SHARE = 512 << 20, 16  # a slot grows to hold a batch, up to 1/16 of the card
RESULT_BYTES = 2 << 20
COPY_THREADS = min(6, usable_cores())  # one core copies at a fraction of the bus's speed; more were no quicker


class Slot:
    """One call's way to the device and back. Its buffers only grow."""

    def __init__(self, number: int = 0) -> None:
        self.number = number
        self.stream, self.arrived, self.done = driver.new_stream(), driver.new_event(), driver.new_event()
        self.outgoing: Buffer | None = None
        self.staged: Buffer | None = None  # on the device
        self.incoming: Buffer | None = None  # kernels write it directly

    def reserve(self, outgoing: int = 0, incoming: int = 0) -> tuple[Buffer, Buffer, Buffer]:
        if not self.outgoing or not self.staged or self.staged.size < outgoing:
            driver.require_headroom(size := round_up(max(outgoing, 1), STAGING_BYTES))
            self.staged, self.outgoing = Buffer(size), Buffer(size, pinned=True)  # a failure leaves the old pair
        if not self.incoming or self.incoming.size < incoming:
            self.incoming = Buffer(round_up(max(incoming, 1), RESULT_BYTES), pinned=True)
        return self.outgoing, self.staged, self.incoming


class Workspace:
    """Hold `lock` to put work on `stream` or to use the arena's addresses."""

    def __init__(self, gpu: Gpu) -> None:
        self.gpu, self.lock = gpu, threading.RLock()
        self.stream = driver.new_stream()
        self.tuner = Tuner(gpu)
        self.copiers = ThreadPoolExecutor(COPY_THREADS, "darkserve-copy")
        self.generation = 0  # counts the moves; a graph built before the last one is stale
        self.arena_bytes = self.images = 0
        self._memory: Buffer | None = None
        self._last_size = 0  # it outlasts a failure to move
        self._needs: WeakKeyDictionary[object, tuple[int, int]] = WeakKeyDictionary()
        self._filled = False
        self.staging_limit = max(STAGING_BYTES, min(MOST_STAGING_BYTES, gpu.memory_bytes // MOST_STAGING_SHARE))
        each = round_up(SplitScratch.size(gpu.properties), 256)
        self._split_memory = Buffer(2 * each)
        self.split_scratch = tuple(
            SplitScratch.at(self._split_memory.address + k * each, gpu.properties) for k in (0, 1)
        )
        driver.clear(self._split_memory.address, self._split_memory.size, self.stream)
        self._slots: LifoQueue[Slot] = LifoQueue()
        for number in range(SLOTS):
            self._slots.put(Slot(number))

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
        if self._needs.pop(owner, None):
            if self._needs:
                with suppress(DeviceMemoryError), driver.our_errors():  # the next `reserve` tries again
                    self._fit()
            else:
                self._free()
                self._last_size = 0

    def _free(self) -> None:
        self.stream.synchronize()
        self._memory, self.arena_bytes, self.images = None, 0, 0
        self.generation += 1

    def _fit(self) -> None:
        arena_bytes, images = map(max, zip(*self._needs.values(), strict=True))
        if self._memory and (arena_bytes, images) == (self.arena_bytes, self.images):
            return
        size = arena_bytes + images * SCRATCH_BYTES + Header(0, images).size
        if size > self._last_size:
            driver.require_headroom(size - self.size)  # while the memory, and the graphs on it, are still good
        self._free()  # first, so that the old and the new need not fit together
        self._memory = Buffer(size)
        self.arena_bytes, self.images, self._last_size = arena_bytes, images, size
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
    def jpeg_decoders(self) -> Future[list[JpegDecoder]]:
        """One for each slot, or none. They are slow to start, so the first to ask need not wait."""
        return self.copiers.submit(open_decoders, self.gpu, SLOTS)


_one_at_a_time = threading.Lock()
_workspaces: WeakValueDictionary[Gpu, Workspace] = WeakValueDictionary()
_gpu = cache(Gpu)  # loaded kernels outlive the models


def shared_workspace(index: int) -> Workspace:
    """The device's workspace. It lives as long as some engine holds it."""
    with _one_at_a_time, (gpu := _gpu(index, asked_arch())).current():
        return _workspaces.get(gpu) or _workspaces.setdefault(gpu, Workspace(gpu))
