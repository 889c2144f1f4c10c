"""What the models on one stream share: the arena for their activations, and the staging buffers around it."""

import threading
from collections import deque
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from queue import LifoQueue
from weakref import WeakKeyDictionary, WeakValueDictionary

from darkserve.engines.cuda import driver, jpeg
from darkserve.engines.cuda.arch import asked_arch
from darkserve.engines.cuda.driver import Buffer, Gpu
from darkserve.engines.cuda.launch import SplitScratch
from darkserve.engines.cuda.pre_post import SCRATCH_BYTES, Header
from darkserve.engines.cuda.tuning import Tuner
from darkserve.errors import DeviceMemoryError
from darkserve.graph.fused import round_up
from darkserve.graph.plan import BRANCHES
from darkserve.system.resources import usable_cores

SLOTS = 3  # one being filled, one on the device, one being read
STAGING_BYTES = 64 << 20  # what a slot starts with
MOST_STAGING_BYTES, MOST_STAGING_SHARE = 512 << 20, 16  # a slot grows to hold a batch, up to 1/16 of the card
SENT_BYTES = 32 << 20
RESULT_BYTES = 2 << 20
SMALL_BYTES = 16 << 10
SPARE_BYTES = 8 << 20
MOST_SPARE_BYTES = 1 << 30  # for the 1080p images of four batches that wait for a second model
MOST_SPARE_SHARE = 32  # but no more than 1/32 of the card
COPY_THREADS = min(6, usable_cores())  # one core copies at a fraction of the bus's speed; more were no quicker


class Slot:
    """One call's way to the device and back. Its buffers only grow."""

    def __init__(self) -> None:
        self.stream = driver.new_stream()
        self.arrived = driver.new_event()
        self._done_events = {sleeps: driver.new_event(sleeps) for sleeps in (False, True)}
        self.done = self._done_events[False]
        self.staged: Buffer | None = None  # on the device
        self._pinned: dict[str, Buffer] = {}
        self._decoders: dict[int, driver.Graph] = {}  # by the number of files

    def record_done(self, stream: driver.Stream, sleeps: bool) -> None:
        """With `sleeps`, a wait for `done` takes no core, and ends some tens of microseconds later."""
        self.done = self._done_events[sleeps]
        self.done.record(stream)

    def _host(self, name: str, size: int, unit: int) -> Buffer:
        if name not in self._pinned or self._pinned[name].size < size:
            self._pinned[name] = Buffer(round_up(max(size, 1), unit), pinned=True)
        return self._pinned[name]

    def reserve_device(self, size: int) -> Buffer:
        if not self.staged or self.staged.size < size:
            size = round_up(max(size, 1), STAGING_BYTES)
            driver.require_headroom(size)
            self.staged = Buffer(size)  # a failure leaves the old one
            self._decoders.clear()
        return self.staged

    def reserve_images(self, sent: int = 0, staged: int = 0) -> tuple[Buffer, Buffer]:
        """The pinned buffer that images leave from, and the device's."""
        return self._host("images", sent, SENT_BYTES), self.reserve_device(staged)

    def reserve_jobs(self, header: int = 0, results: int = 0) -> tuple[Buffer, Buffer]:
        """Both are pinned. Kernels write the results directly."""
        return self._host("header", header, SMALL_BYTES), self._host("results", results, RESULT_BYTES)

    def verdicts(self, files: int = 0) -> Buffer:
        """An int for each JPEG, which the decoder sets if it has given its pixels."""
        return self._host("verdicts", 4 * files, SMALL_BYTES)

    def decoder(self, gpu: Gpu, files: int) -> driver.Graph:
        """For a table of so many JPEGs at the start of `staged`."""
        if files not in self._decoders:
            table = self.reserve_device(0).address
            self._decoders[files] = gpu.graph(jpeg.graph_nodes(table, files, gpu.properties.multiprocessors))
        return self._decoders[files]


class Spares:
    """Device buffers that are kept for use again. The oldest go first."""

    def __init__(self, limit: int) -> None:
        """It keeps one for each slot, and more while all take no more than `limit` bytes."""
        self._limit = limit
        self._buffers: deque[Buffer] = deque()

    def take(self, size: int) -> Buffer:
        with suppress(IndexError):
            while (buffer := self._buffers.pop()).size < size:
                pass
            return buffer
        size = round_up(size, SPARE_BYTES)
        driver.require_headroom(size)
        return Buffer(size)

    def give_back(self, buffer: Buffer) -> None:
        """It takes no lock, since the garbage collector may call it."""
        self._buffers.append(buffer)
        with suppress(IndexError):
            while len(self._buffers) > SLOTS and sum(each.size for each in self._buffers.copy()) > self._limit:
                self._buffers.popleft()

    def clear(self) -> None:
        self._buffers.clear()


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
        self._filled_for = 0  # the largest batch
        self.staging_limit = max(STAGING_BYTES, min(MOST_STAGING_BYTES, gpu.memory_bytes // MOST_STAGING_SHARE))
        self.spares = Spares(min(MOST_SPARE_BYTES, gpu.memory_bytes // MOST_SPARE_SHARE))
        each = round_up(SplitScratch.size(gpu.properties), 256)
        self._split_memory = Buffer(BRANCHES * each)
        self.split_scratch = tuple(
            SplitScratch.at(self._split_memory.address + k * each, gpu.properties) for k in range(BRANCHES)
        )
        driver.clear(self._split_memory.address, self._split_memory.size, self.stream)
        self._slots: LifoQueue[Slot] = LifoQueue()
        for _ in range(SLOTS):
            self._slots.put(Slot())

    @property
    def size(self) -> int:
        return self._memory.size if self._memory else 0

    @property
    def is_busy(self) -> bool:
        """Whether more than one call is under way."""
        return self._slots.qsize() < SLOTS - 1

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
        self.spares.clear()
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

    def fill_slots(self, max_batch: int) -> None:
        """Allocates and compiles what ordinary requests need."""
        with _one_at_a_time, ExitStack() as held:
            for _ in range(SLOTS if max_batch > self._filled_for else 0):
                slot = held.enter_context(self.slot())
                slot.reserve_images()
                slot.reserve_jobs()
                slot.verdicts()
                for files in range(1, max_batch + 1):
                    slot.decoder(self.gpu, jpeg.bucket(files))
            self._filled_for = max(self._filled_for, max_batch)


_one_at_a_time = threading.Lock()
_workspaces: WeakValueDictionary[Gpu, Workspace] = WeakValueDictionary()
_gpu = cache(Gpu)  # loaded kernels outlive the models


def shared_workspace(index: int) -> Workspace:
    """The device's workspace. It lives as long as some engine holds it."""
    with _one_at_a_time, (gpu := _gpu(index, asked_arch())).current():
        return _workspaces.get(gpu) or _workspaces.setdefault(gpu, Workspace(gpu))
