"""One GPU, through CuPy: memory, streams, loaded kernels and CUDA graphs."""

import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from ctypes import c_ubyte
from functools import partial

import cupy
import numpy as np
from cupy.cuda import Event, Stream, driver, runtime

from darkserve.engines.cuda import libcuda, nvrtc
from darkserve.engines.cuda.arch import DEPENDENT_LAUNCH_DRIVER, DeviceProperties, arch_spec, standing_in
from darkserve.engines.cuda.launch import Launch, Module, Node
from darkserve.engines.cuda.libcuda import Graph
from darkserve.errors import DeviceError, DeviceMemoryError
from darkserve.system.resources import available_memory

__all__ = ["Buffer", "Event", "Gpu", "Graph", "Stream"]

OUT_OF_MEMORY = 2  # in the driver's numbering and the runtime's
HEADROOM = 128 << 20  # for the kernels and graphs that the driver holds
LARGE_BUFFER = 16 << 20
HOST_SHARE = 8  # an integrated GPU leaves an eighth of the memory to the host


@contextmanager
def our_errors(device: str = "The GPU") -> Iterator[None]:
    try:
        yield
    except (runtime.CUDARuntimeError, driver.CUDADriverError) as error:
        if error.status == OUT_OF_MEMORY:
            raise DeviceMemoryError(f"{device} is out of memory. Use a smaller batch or size") from error
        raise DeviceError(f"{device} failed: {error}") from error


def _is_integrated() -> bool:
    return bool(libcuda.attribute(runtime.getDevice(), "INTEGRATED"))


def free_bytes() -> int:
    """On the current GPU. An integrated one can also take the file cache, which the driver counts as used."""
    free = runtime.memGetInfo()[0]
    return max(free, available_memory()) if _is_integrated() else free


def require_free(size: int) -> None:
    """Under WSL2 and Windows, an allocation that does not fit succeeds, and is paged to the host from then on."""
    if size > free_bytes():
        raise runtime.CUDARuntimeError(OUT_OF_MEMORY)


def require_headroom(size: int) -> None:
    """Before taking more memory than so far. What was held before must not ask: the headroom may be in use by now."""
    headroom = HEADROOM + (runtime.memGetInfo()[1] // HOST_SHARE if _is_integrated() else 0)
    require_free(size + headroom * (size >= LARGE_BUFFER))


class Buffer:
    """Memory that is freed with the last reference to it, outside CuPy's pools so that the count of bytes is exact."""

    def __init__(self, size: int, *, pinned: bool = False) -> None:
        if not pinned:
            require_free(size)
        flags = runtime.hostAllocMapped | runtime.hostAllocPortable
        self._memory = cupy.cuda.PinnedMemory(size, flags) if pinned else cupy.cuda.Memory(size)
        self.address: int = self._memory.ptr
        self.size = size
        # A pinned buffer's bytes. The array does not keep the buffer alive.
        self.host = np.asarray((c_ubyte * (size if pinned else 0)).from_address(self.address))


def _properties(index: int, capability: int, asked: int | None) -> DeviceProperties:
    attribute, name = partial(libcuda.attribute, index), runtime.getDeviceProperties(index)["name"].decode()
    arch = arch_spec(capability, name)
    arch = arch._replace(
        shared_bytes=max(attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"), attribute("MAX_SHARED_MEMORY_PER_BLOCK")),
        dependent_launch=arch.dependent_launch and runtime.driverGetVersion() >= DEPENDENT_LAUNCH_DRIVER,
    )
    multiprocessors = attribute("MULTIPROCESSOR_COUNT")
    bandwidth = 2 * attribute("MEMORY_CLOCK_RATE") * attribute("GLOBAL_MEMORY_BUS_WIDTH") // 8
    return DeviceProperties(
        name,
        standing_in(arch, arch_spec(asked)) if asked else arch,
        multiprocessors,
        attribute("MAX_SHARED_MEMORY_PER_MULTIPROCESSOR"),
        attribute("L2_CACHE_SIZE"),
        max(1, bandwidth // max(1, attribute("CLOCK_RATE")) // multiprocessors),
    )


class Gpu:
    def __init__(self, index: int, asked: int | None = None) -> None:
        """With `asked`, a compute capability, it stands in for that kind of card."""
        self.index = index
        with self.current():
            major, minor = (libcuda.attribute(index, f"COMPUTE_CAPABILITY_{part}") for part in ("MAJOR", "MINOR"))
            self.properties = _properties(index, 10 * major + minor, asked)
            self.memory_bytes: int = runtime.memGetInfo()[1]
            compiler = nvrtc.find(runtime.driverGetVersion() // 1000, 10 * major + minor)
        if not compiler:
            raise DeviceError(f"No NVRTC is installed that cuda:{index} and its driver can use. Run: darkserve doctor")
        self._compiler, self._target = compiler, compiler.target(self.properties.arch, 10 * major + minor)
        self._modules: dict[Module, int] = {}
        self._functions: dict[tuple[Module, str], int] = {}
        self._loading = threading.Lock()

    @contextmanager
    def current(self) -> Iterator[None]:
        """Every use of the device goes inside this, in whatever thread. It turns CUDA's errors into ours."""
        with our_errors(f"cuda:{self.index}"):
            runtime.setDevice(self.index)
            yield

    def load(self, modules: Iterable[Module]) -> None:
        binaries = self._compiler.binaries({module for module in modules if module not in self._modules}, self._target)
        with self._loading:
            for module, binary in binaries.items():
                if module not in self._modules:
                    self._modules[module] = driver.moduleLoadData(binary)

    def _function(self, module: Module, name: str) -> int:
        if (module, name) not in self._functions:
            self.load([module])
            function = driver.moduleGetFunction(self._modules[module], name)
            static = driver.funcGetAttribute(driver.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, function)
            limit = driver.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            driver.funcSetAttribute(function, limit, self.properties.arch.shared_bytes - static)
            self._functions[module, name] = function
        return self._functions[module, name]

    def launch(self, launch: Launch, stream: Stream) -> None:
        libcuda.launch(self._function(launch.module, launch.function), launch, stream)

    def graph(self, nodes: Sequence[Node]) -> Graph:
        self.load(node.launch.module for node in nodes)
        if not self.properties.arch.dependent_launch:
            nodes = [node._replace(early=False) for node in nodes]
        return Graph(nodes, [self._function(node.launch.module, node.launch.function) for node in nodes])


def new_stream() -> Stream:
    return Stream(non_blocking=True)


def after_default_stream(stream: Stream) -> None:
    """Orders `stream` after what other libraries have put on CUDA's default stream, which ours otherwise ignore."""
    stream.wait_event(Stream.null.record(new_event()))


def new_event(sleeps: bool = False) -> Event:
    """A thread that waits for it spins, unless it `sleeps`."""
    return Event(block=sleeps, disable_timing=True)


def copy(target: int, source: int, size: int, stream: Stream) -> None:
    runtime.memcpyAsync(target, source, size, runtime.memcpyDefault, stream.ptr)


def upload(target: int, array: np.ndarray, stream: Stream) -> None:
    source = np.ascontiguousarray(array)
    copy(target, source.ctypes.data, source.nbytes, stream)
    stream.synchronize()


def clear(target: int, size: int, stream: Stream) -> None:
    runtime.memsetAsync(target, 0, size, stream.ptr)


def milliseconds(graph: Graph, stream: Stream, replays: int = 1) -> float:
    """The mean time of one replay."""
    start, stop = Event(), Event()
    start.record(stream)
    for _ in range(replays):
        graph.launch(stream)
    stop.record(stream)
    stop.synchronize()
    return float(cupy.cuda.get_elapsed_time(start, stop)) / replays
