"""Checking on the GPU that JPEGs are whole. On a CPU that takes over half as long as decoding them."""

import struct
from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate, chain

import numpy as np

from darkserve.engines.cuda import driver
from darkserve.engines.cuda.arguments import Pointer
from darkserve.engines.cuda.driver import Buffer, Gpu
from darkserve.engines.cuda.launch import Launch, Module, Node
from darkserve.system.gather import gather

THREADS = 512
MODULE = Module("jpeg_check", (("HALF", False), ("CHECK_THREADS", THREADS)))
BATCH_BYTES, MOST_FILES = 16 << 20, 1024
_ENTRY_BYTES = 8  # where a file starts, and its size


def fitting(sizes: Sequence[int]) -> int:
    """How many of the first files of these sizes one check has room for."""
    return bisect_right([*accumulate(sizes[:MOST_FILES])], BATCH_BYTES - MOST_FILES * _ENTRY_BYTES)


class JpegChecker:
    """For one batch at a time. It has a stream of its own, so it runs beside the decoding and the network."""

    def __init__(self, gpu: Gpu) -> None:
        self._gpu, self._stream, self._files = gpu, driver.new_stream(), 0
        self._staged = Buffer(3 * BATCH_BYTES)  # the files, and then scratch
        self._outgoing, self._verdicts = Buffer(BATCH_BYTES, pinned=True), Buffer(4 * MOST_FILES, pinned=True)
        self._graphs: dict[int, driver.Graph] = {}  # by the number of files. One starts sooner than a bare launch.
        self._running = False

    def start(self, files: Sequence[np.ndarray]) -> list[int]:
        """They must be `fitting`. Gives the host's address of a copy of each, which lasts until the next start."""
        if self._running:  # a call that failed has left its check
            self._stream.synchronize()
        self._files, self._running = len(files), True
        sizes, host, address = [*map(len, files)], self._outgoing.host, self._outgoing.address
        *starts, end = accumulate(sizes, initial=len(files) * _ENTRY_BYTES)
        assert end <= BATCH_BYTES and len(files) <= MOST_FILES
        struct.pack_into(f"{2 * len(files)}i", host.data, 0, *chain(*zip(starts, sizes, strict=True)))
        gather(files, host[starts[0] : end])
        driver.copy(self._staged.address, address, end, self._stream)
        self._graph(len(files)).launch(self._stream)
        return [address + start for start in starts]

    def _graph(self, count: int) -> driver.Graph:
        if count not in self._graphs:
            addresses = *(self._staged.address + k * BATCH_BYTES for k in range(3)), self._verdicts.address
            launch = Launch(MODULE, "check_jpegs", (count,), THREADS, (*map(Pointer, addresses),))
            self._graphs[count] = self._gpu.graph([Node(launch)])
        return self._graphs[count]

    def verdicts(self) -> list[bool]:
        """Which of those files are whole."""
        self._stream.synchronize()
        self._running = False
        return [*map(bool, self._verdicts.host.view(np.int32)[: self._files].tolist())]
