"""Stand-ins for CuPy, the driver and NVRTC, and the switch that puts them in place."""

import pickle
import sys
import weakref
import zlib
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager, nullcontext
from ctypes import c_uint64, c_void_p
from functools import lru_cache, partial
from importlib import import_module
from importlib.machinery import SourceFileLoader
from types import SimpleNamespace

import numpy as np
import pytest

from darkserve.engines import cuda as package
from darkserve.engines.cuda import cache, diagnosis, nvrtc
from tests.cuda.mock import jpeg  # noqa: F401 (it registers its kernels)
from tests.cuda.mock.arrays import Array, asarray
from tests.cuda.mock.card import MIB, CudaError, Event, Stream, latest_first
from tests.cuda.mock.kernels import KERNELS, Kernel

# These hold CuPy's names, or what was made with them. Each mock card gets copies of its own.
DEVICE_MODULES = (
    "dlpack",
    "driver",
    "engine",
    "libcuda",
    "network",
    "reservation",
    "resident",
    "staging",
    "transfer",
    "tuning",
    "weights",
    "workspace",
)
SHARED_KIB = {70: 96, 75: 64, 80: 163, 86: 99, 87: 163, 89: 99, 90: 227, 100: 227, 120: 99, 121: 99}  # for a block
PLAIN_SHARED_BYTES, GRANULARITY = 48 << 10, 2 * MIB
INSUFFICIENT_DRIVER = 35


class Nvrtc(nvrtc.Nvrtc):
    """It compiles nothing: a binary says what it was made from."""

    def __init__(self, major):
        self.version = major, 8
        self.capabilities = [50, 52, 60, 61, 70] * (major == 12) + [75, 80, 86, 87, 89, 90, 100, 120]

    def binaries(self, modules, target):
        return {module: pickle.dumps((self.version[0], target, module)) for module in modules}


class Driver:
    """The driver's functions, in CuPy's form or, where a name starts with cu, in that of cuda.bindings."""

    def __init__(self, card, real):
        self.card, self.real = card, real
        self.shared_bytes = SHARED_KIB.get(card.capability, 48) << 10
        self.functions, self.tensor_maps, self.reserved = [None], [None], {}

    def attribute(self, number):
        card = self.card
        values = {
            "COMPUTE_CAPABILITY_MAJOR": card.capability // 10,
            "COMPUTE_CAPABILITY_MINOR": card.capability % 10,
            "INTEGRATED": card.integrated,
            "VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED": card.virtual_memory,
            "MAX_SHARED_MEMORY_PER_BLOCK": PLAIN_SHARED_BYTES,
            "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN": self.shared_bytes,
            "MAX_SHARED_MEMORY_PER_MULTIPROCESSOR": self.shared_bytes + 1024 * (card.capability >= 80),
            "MULTIPROCESSOR_COUNT": 40,
            "L2_CACHE_SIZE": 4 * MIB,
            "CLOCK_RATE": 1_590_000,
            "MEMORY_CLOCK_RATE": 5_001_000,
            "GLOBAL_MEMORY_BUS_WIDTH": 256,
        }
        numbers = {getattr(self.real.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}"): name for name in values}
        return int(values[numbers[number]])

    def moduleLoadData(self, binary):
        self.card.claim()
        self.card.binaries.append(binary)
        return binary

    def moduleGetFunction(self, binary, name):
        card, (major, target, module) = self.card, pickle.loads(binary)
        card.claim()  # modules load lazily
        kind, capability = target.name.removesuffix("a").split("_")
        fits = int(capability) <= card.capability if kind == "compute" else int(capability) == card.capability
        card.require(fits and target.instructions <= card.capability, f"{target} cannot run on {card.capability}")
        card.require(major <= card.driver // 1000, f"the driver cannot load code from NVRTC {major}")
        card.require(name != "conv_hopper" or target.name == "sm_90a", f"{target.name} has no wgmma")
        self.functions.append(SimpleNamespace(name=name, module=module, shared_bytes=PLAIN_SHARED_BYTES))
        return len(self.functions) - 1

    def funcSetAttribute(self, function, attribute, value):
        self.card.require(attribute == "dynamic" and value <= self.shared_bytes, "too much shared memory was asked for")
        self.functions[function].shared_bytes = value

    def cuDeviceGetAttribute(self, attribute, device):
        return self.attribute(attribute)

    def cuMemGetAllocationGranularity(self, properties, option):
        return GRANULARITY

    def cuMemAddressReserve(self, size, alignment, address, flags):
        self.reserved[address := self.card.new_address()] = size
        return address

    def cuMemAddressFree(self, address, size):
        del self.reserved[address]

    def cuMemCreate(self, size, properties, flags):
        self.card.require(size % GRANULARITY == 0, "the size is not a multiple of the granularity")
        self.card.claim(size)
        return size

    def cuMemMap(self, address, size, offset, handle, flags):
        self.card.require(self.reserved.get(address) == size == handle, "mapped outside a reservation")
        self.card.claim()
        self.card.back(address, size)

    def cuMemSetAccess(self, address, size, descriptions, count):
        self.card.claim()  # page tables

    def cuMemRelease(self, handle):
        pass

    def cuMemUnmap(self, address, size):
        self.card.release(address)  # unlike cudaFree, it waits for nothing

    def _tensor_map(self, rank, address, sizes, strides, box, steps, swizzle):
        require = self.card.require
        sizes, strides, steps = ([*map(int, values)] for values in (sizes, strides, steps))
        require(self.card.capability >= 90, "this card has no TMA")
        require(len(sizes) == len(strides) + 1 == len(steps) == rank, "the rank is wrong")
        require(all(value % 16 == 0 for value in (address, *strides, 2 * box[0])), "a tensor map is not aligned")
        require(
            all(0 < size <= 1 << 32 for size in sizes) and all(0 < step <= 8 for step in steps), "past TMA's limits"
        )
        require(2 * box[0] <= int(swizzle.name.rpartition("_")[2].removesuffix("B")), "a box is wider than its swizzle")
        self.tensor_maps.append(SimpleNamespace(address=address, sizes=sizes, strides=strides))
        encoded = self.real.CUtensorMap()
        c_uint64.from_address(encoded.getPtr()).value = len(self.tensor_maps) - 1
        return encoded

    def cuTensorMapEncodeTiled(self, dtype, rank, address, sizes, strides, box, steps, interleave, swizzle, *_):
        self.card.require(all(0 < int(side) <= 256 for side in box), "a box is too large")
        return self._tensor_map(rank, address, sizes, strides, [*map(int, box)], steps, swizzle)

    def cuTensorMapEncodeIm2col(
        self, dtype, rank, address, sizes, strides, lower, upper, channels, pixels, steps, *rest
    ):
        self.card.require(rank == 4 and all(-128 <= corner <= 127 for corner in lower + upper), "a corner is too far")
        self.card.require(channels <= 256 and pixels <= 1024, "a box is too large")
        return self._tensor_map(rank, address, sizes, strides, (channels, pixels), steps, rest[1])

    def cuLaunchKernel(self, function, x, y, z, width, height, depth, shared_bytes, stream, pointers, extra):
        node = Node(self, function, (x, y, z), width * height * depth, shared_bytes, pointers)
        self.card.streams[stream - 1].put(node.run)

    def cuGraphCreate(self, flags):
        self.card.claim()
        return []

    def cuGraphAddKernelNode(self, graph, after, count, kernel):
        grid = kernel.gridDimX, kernel.gridDimY, kernel.gridDimZ
        threads = kernel.blockDimX * kernel.blockDimY * kernel.blockDimZ
        graph.append(node := Node(self, int(kernel.func), grid, threads, kernel.sharedMemBytes, kernel.kernelParams))
        self.card.require(len(set(after)) == count, "a node waits twice for another")
        node.after += after
        return node

    def cuGraphKernelNodeSetAttribute(self, node, attribute, value):
        self.card.require(self.card.capability >= 90 and "CLUSTER_DIM" in attribute.name, f"no {attribute.name}")
        self.card.require(value.clusterDim.x <= 8 and node.kernel.grid[0] % value.clusterDim.x == 0, "a bad cluster")

    def cuGraphAddDependencies(self, graph, sources, targets, edges, count):
        for source, target, edge in zip(sources, targets, edges, strict=True):
            self.card.require(self.card.capability >= 90 and self.card.driver >= 12030, "no kernel can start early")
            target.after.append(source)
            target.kernel.early = (edge.type, edge.from_port, edge.to_port) == (1, 1, 0)

    cuGraphAddDependencies_v2 = cuGraphAddDependencies

    def cuGraphInstantiate(self, graph, flags):
        self.card.claim()
        return latest_first(graph)

    def cuGraphUpload(self, nodes, stream):
        self.card.claim()

    def cuGraphLaunch(self, nodes, stream):
        for node in nodes:
            self.card.streams[stream - 1].put(node.run)

    def cuGraphDestroy(self, graph):
        pass

    cuGraphExecDestroy = cuGraphDestroy


class Node:
    """A launch, checked, with a copy of its arguments."""

    def __init__(self, driver, function, grid, threads, shared_bytes, pointers):
        card, require, function = driver.card, driver.card.require, driver.functions[function]
        name, constants = function.name, dict(function.module.constants)
        require(min(grid) > 0 and grid[0] < 1 << 31 and max(grid[1:]) < 1 << 16, f"{name} has the grid {grid}")
        require(0 < threads <= 1024, f"{name} has too many threads")
        require(shared_bytes <= function.shared_bytes, f"{name} takes more shared memory than it may")
        require(name in KERNELS or not card.computes, f"the mock cannot compute {name}")
        self.card, self.kernel, self.after = card, Kernel(card, name, constants, grid, driver.tensor_maps), []
        self.compute, types = KERNELS[name] if card.computes else (None, ())
        types = [kind if isinstance(kind, type) else kind(constants) for kind in types]
        self.values = [*map(_argument, types, (c_void_p * len(types)).from_address(pointers))]
        self.seconds = card.kernel_seconds * (1 + zlib.crc32(repr((constants, grid)).encode()) % 16 / 16)

    def run(self):
        self.card.clock += self.seconds
        self.card.ran.append(self.kernel)
        if self.compute:
            with np.errstate(all="ignore"):
                self.compute(self.kernel, *self.values)


def _argument(kind, address):
    value = kind.from_buffer_copy(kind.from_address(address))
    return value if hasattr(kind, "_fields_") or hasattr(kind, "_length_") else value.value


class Bindings:
    """cuda.bindings.driver, with its own structs and enums."""

    def __init__(self, driver):
        self._driver = driver

    def __getattr__(self, name):
        real = getattr(self._driver.real, name)
        if not name.startswith("cu") or isinstance(real, type):
            return real
        function, status = getattr(self._driver, name), self._driver.real.CUresult

        def call(*arguments):
            try:
                result = function(*arguments)
            except CudaError as error:
                return status(error.status), None
            return (status.CUDA_SUCCESS,) if result is None else (status.CUDA_SUCCESS, result)

        return call


def _cupy(card, driver, major):
    class Memory:
        def __init__(self, size, pinned=False):
            self.ptr = card.allocate(size, pinned)
            weakref.finalize(self, free, self.ptr).atexit = False

    def free(address):
        card.synchronize()  # as cudaFree does
        card.release(address)

    def check_status(status):
        if status:
            raise CudaError(status)

    def properties(index):
        check_status(INSUFFICIENT_DRIVER * (major > card.driver // 1000))
        return {"name": card.name.encode()}

    def memory_info():
        check_status(2 * (card.taken >= card.memory and not card.pages))  # there is no room for a context
        return card.free, card.memory

    runtime = SimpleNamespace(
        CUDARuntimeError=CudaError,
        hostAllocPortable=1,
        hostAllocMapped=2,
        memcpyDefault=4,
        runtimeGetVersion=lambda: 1000 * major,
        driverGetVersion=lambda: card.driver,
        getDevice=lambda: 0,
        setDevice=lambda index: card.require(index == 0, "there is one card"),
        getDeviceProperties=properties,
        memGetInfo=memory_info,
        deviceSynchronize=card.synchronize,
        memcpyAsync=lambda target, source, size, kind, stream: card.copy(
            target, source, size, card.streams[stream - 1]
        ),
        memsetAsync=lambda target, value, size, stream: card.streams[stream - 1].put(
            partial(card.fill, target, value, size)
        ),
    )
    functions = SimpleNamespace(
        CUDADriverError=CudaError,
        CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES="static",
        CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES="dynamic",
        check_status=check_status,
        funcGetAttribute=lambda attribute, function: {"static": 0}[attribute],
        **{name: getattr(driver, name) for name in ("moduleLoadData", "moduleGetFunction", "funcSetAttribute")},
    )
    cuda = SimpleNamespace(
        runtime=runtime,
        driver=functions,
        Device=nullcontext,
        Event=Event,
        Stream=partial(Stream, card),
        Memory=Memory,
        PinnedMemory=lambda size, flags: Memory(size, pinned=True),
        get_current_stream=lambda: card.default_stream,
        get_elapsed_time=lambda start, stop: 1000 * (stop.time - start.time),
    )
    cuda.Stream.null = card.default_stream
    return SimpleNamespace(
        cuda=cuda, ndarray=Array, asarray=partial(asarray, card), from_dlpack=lambda x: x, __version__="14.0.0"
    )


def _driver_library(card, driver):
    """libcuda, as ctypes calls it."""

    def put(target, value):
        getattr(target, "_obj", target).value = value
        return 0

    return SimpleNamespace(
        cuInit=lambda flags: 0,
        cuDriverGetVersion=lambda target: put(target, card.driver),
        cuDeviceGetCount=lambda target: put(target, 1),
        cuDeviceGetName=lambda target, size, index: put(target, card.name.encode()),
        cuDeviceGetAttribute=lambda target, number, index: put(target, driver.attribute(number)),
    )


class _InTurn(ThreadPoolExecutor):
    """Allocations come in one order, and no thread is still at work when the card goes."""

    def submit(self, *arguments):
        wait([future := super().submit(*arguments)])
        return future


_get_code_once = lru_cache(SourceFileLoader.get_code)  # where Python writes no bytecode, each card would compile anew


def _forget_device_modules():
    for name in DEVICE_MODULES:
        sys.modules.pop(f"{package.__name__}.{name}", None)
        vars(package).pop(name, None)


@contextmanager
def plugged_in(card, cache_folder, cupy=None, compilers=(12, 13), bindings=True):
    """Makes `card` the only GPU. `cupy` is the CUDA version of the installed CuPy: 0 for none, None for one that fits.

    `compilers` are the versions of NVRTC that are installed; None leaves the real ones in place.
    """
    real = pytest.importorskip("cuda.bindings.driver")
    driver, kept = Driver(card, real), {name: vars(package)[name] for name in DEVICE_MODULES if name in vars(package)}
    cupy = (13 if card.driver >= 13000 and card.capability >= 75 else 12) if cupy is None else cupy
    modules = {"cupy": None}
    modules["cuda.bindings.driver"] = Bindings(driver) if bindings else None
    if cupy:
        modules["cupy"] = _cupy(card, driver, cupy)
        modules["cupy.cuda"] = modules["cupy"].cuda
    _forget_device_modules()
    try:
        with pytest.MonkeyPatch.context() as patch:
            for name, module in modules.items():
                patch.setitem(sys.modules, name, module)
            patch.setattr(sys.modules["cuda.bindings"], "driver", modules["cuda.bindings.driver"])
            patch.setattr(SourceFileLoader, "get_code", _get_code_once)
            for module in package, diagnosis:
                patch.setattr(module, "driver_library", partial(_driver_library, card, driver))
            if compilers is not None:
                patch.setattr(nvrtc, "installed", lambda major: Nvrtc(major) if major in compilers else None)
            patch.setattr(cache, "cache_folder", lambda: cache_folder)  # these timings must never reach a real card
            if cupy and bindings:
                import_module(f"{package.__name__}.workspace").ThreadPoolExecutor = _InTurn
                package.tuning.time = SimpleNamespace(monotonic=lambda: card.clock)
                if not card.tunes:
                    package.tuning.Tuner.undecided = lambda tuner, problem: False
            yield card
            card.synchronize()
    finally:
        _forget_device_modules()
        vars(package).update(kept)
        sys.modules.update({module.__name__: module for module in kept.values()})
    assert not card.misuses
