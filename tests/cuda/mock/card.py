"""One card: its memory and streams. Work runs only when something waits for it, so a missing wait shows."""

import ctypes
import mmap
import threading
from collections import deque
from dataclasses import dataclass, field
from itertools import count

import numpy as np

MIB, GIB = 1 << 20, 1 << 30
FIRST_ADDRESS = 1 << 56  # above any of the host's
POISONED = 4 * MIB  # allocations up to this size start as NaNs; larger ones cost nothing until they are written
MAP_NORESERVE = 0x4000
OUT_OF_MEMORY = 2


class CudaError(RuntimeError):
    def __init__(self, status):
        super().__init__(f"CUDA error {status}")
        self.status = status


class Misuse(AssertionError):
    """The host code did what a real driver refuses, or what would corrupt memory."""


@dataclass(eq=False, repr=False)
class Card:
    name: str = "NVIDIA H100 80GB HBM3"
    capability: int = 90
    driver: int = 13000
    memory: int = 80 * GIB
    pages: bool = False  # as under WSL2, where an allocation that does not fit succeeds
    virtual_memory: bool = True
    integrated: bool = False
    video_codecs: tuple = ("h264", "hevc", "vp9")
    computes: bool = True  # else launches are only checked, which suits a large network
    tunes: bool = True  # else the engine goes by its estimates, which saves computing every contender
    kernel_seconds: float = 1e-5

    taken: int = 0  # bytes, by other programs or by the driver
    paged: bool = False
    allocations: int = 0  # counts every call that can run out of memory
    failing: int | None = None  # the allocation that does
    downloads: int = 0  # of video frames
    clock: float = 0.0
    ran: list = field(default_factory=list)  # the kernels
    binaries: list = field(default_factory=list)
    misuses: list = field(default_factory=list)  # kept, since the engine may catch what is raised

    def __post_init__(self):
        self.lock, self.streams = threading.RLock(), []
        self._live, self._freed_on_host, self._addresses = {}, [], count(FIRST_ADDRESS, 1 << 40)
        self.default_stream = Stream(self, non_blocking=False)

    def require(self, condition, complaint):
        if not condition:
            self.misuses.append(complaint)
            raise Misuse(complaint)

    @property
    def used(self):
        return sum(len(block) for address, block in list(self._live.items()) if address >= FIRST_ADDRESS)

    @property
    def free(self):
        return max(0, self.memory - self.taken - self.used)

    def claim(self, size=0):
        with self.lock:
            self.allocations += 1
            if self.allocations == self.failing or (size > self.free and not self.pages):
                raise CudaError(OUT_OF_MEMORY)
            self.paged |= size > self.free

    def new_address(self):
        """None is used twice, so a stale pointer is always noticed."""
        return next(self._addresses)

    def allocate(self, size, pinned=False):
        self.claim(0 if pinned else size)
        return self.back(None if pinned else self.new_address(), size)

    def back(self, address, size):
        """Puts memory at an address of the device or, for None, of the host."""
        block = _zeros(size)
        if size <= POISONED:
            block[:] = 0xFF
        address = address or block.ctypes.data
        self.require(address not in self._live, "mapped twice")
        self._live[address] = block
        return address

    def release(self, address):
        block = self._live.pop(address)
        if address < FIRST_ADDRESS:  # it keeps its addresses
            block.base.obj.madvise(mmap.MADV_DONTNEED)
            self._freed_on_host.append(block)

    def bytes(self, address, size):
        for start, block in list(self._live.items()):
            if start <= address < start + len(block):
                self.require(address + size <= start + len(block), f"{size} bytes run past the end of an allocation")
                return block[address - start :][:size]
        return self.require(False, f"{address:#x} has been freed, or was never allocated")

    def copy(self, target, source, size, stream):
        pinned = [*((start, len(block)) for start, block in list(self._live.items()))]
        pinned += [(block.ctypes.data, len(block)) for block in self._freed_on_host]
        pageable, to_pageable = (
            address < FIRST_ADDRESS and not any(0 <= address - start < length for start, length in pinned)
            for address in (source, target)
        )
        if to_pageable:
            stream.put(lambda: ctypes.memmove(target, self.bytes(source, size).ctypes.data, size))
            return
        held = np.frombuffer(ctypes.string_at(source, size), np.uint8) if pageable else None  # the driver stages it
        stream.put(lambda: np.copyto(self.bytes(target, size), held if pageable else self.bytes(source, size)))

    def fill(self, target, value, size):
        if value == 0 and target >= FIRST_ADDRESS and len(self._live.get(target, ())) == size:
            self._live[target] = _zeros(size)
        else:
            self.bytes(target, size)[:] = value

    def synchronize(self):
        for stream in self.streams:
            stream.run_until(stream.submitted)


def _zeros(size):
    return np.frombuffer(mmap.mmap(-1, size, mmap.MAP_PRIVATE | MAP_NORESERVE), np.uint8)


class Stream:
    def __init__(self, card, non_blocking):
        self.card, self.ptr = card, len(card.streams) + 1
        self._pending, self.submitted, self._finished = deque(), 0, 0
        card.streams.append(self)

    @property
    def done(self):
        return not self._pending

    def put(self, work):
        with self.card.lock:
            self._pending.append(work)
            self.submitted += 1

    def run_until(self, position):
        with self.card.lock:
            while self._finished < position and self._pending:
                self._finished += 1
                self._pending.popleft()()

    def synchronize(self):
        self.run_until(self.submitted)

    def record(self, event):
        event.record(self)
        return event

    def wait_event(self, event):
        if event.stream:
            other, position = event.stream, event.position
            self.put(lambda: other.run_until(position))


class Event:
    def __init__(self, block=False, disable_timing=False):
        self.stream = self.time = None

    def record(self, stream):
        stream.put(lambda: setattr(self, "time", stream.card.clock))
        self.stream, self.position = stream, stream.submitted

    def synchronize(self):
        if self.stream:
            self.stream.run_until(self.position)


def latest_first(graph):
    """The nodes in the order furthest from that of their adding which the edges allow, so a missing edge shows."""
    order = {}
    pending = list(graph)
    while pending:
        if waits := [other for other in pending[-1].after if other not in order]:
            pending += waits
        else:
            order[pending.pop()] = None
    return list(order)
