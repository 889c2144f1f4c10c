"""What stands between this machine and the CUDA engine, and how to mend it."""

import os
from collections.abc import Iterator
from ctypes import CDLL, byref, c_int, create_string_buffer
from importlib import import_module
from typing import NamedTuple

from darkserve.engines.cuda import nvrtc
from darkserve.engines.cuda.arch import arch_spec

OLDEST_CUDA = 12
LITTLE_MEMORY = 512 << 20
CAPABILITY_MAJOR, CAPABILITY_MINOR = 75, 76  # device attributes


class Finding(NamedTuple):
    subject: str
    ok: bool
    detail: str
    cure: str = ""


def driver_library() -> CDLL | None:
    """The driver itself, which can be asked before any CUDA package is installed."""
    try:
        return CDLL("nvcuda.dll" if os.name == "nt" else "libcuda.so.1")
    except OSError:
        return None


def diagnose(index: int = 0) -> list[Finding]:
    """The findings up to the first that keeps the engine from starting, or all of them."""
    findings = list(_requirements(index))
    if findings[-1].ok:
        findings.append(_free_memory(index))
    return findings


def _free_memory(index: int) -> Finding:
    from cupy.cuda import runtime

    from darkserve.engines.cuda.driver import free_bytes

    cure = "Stop other programs on the GPU; nvidia-smi lists them"
    try:
        runtime.setDevice(index)
        free = free_bytes()
        total = runtime.memGetInfo()[1]
    except runtime.CUDARuntimeError as error:  # a card that is full, or is another program's alone, gives no context
        return Finding("Free memory", False, str(error), cure)
    return Finding("Free memory", free > LITTLE_MEMORY, f"{free >> 20} of {total >> 20} MiB", cure)


def unavailable_reason(index: int) -> str | None:
    *_, last = _requirements(index)
    return None if last.ok else f"{last.subject}: {last.detail}. {last.cure}"


def _requirements(index: int) -> Iterator[Finding]:
    """Ends at the first that is not met."""
    if not (driver := driver_library()):
        yield Finding("NVIDIA driver", False, "not found", "Install it; in Docker, run with the nvidia runtime")
        return
    version, count, major, minor, name = c_int(), c_int(), c_int(), c_int(), create_string_buffer(256)
    driver.cuDriverGetVersion(byref(version))
    driver_major = version.value // 1000
    detail = f"CUDA {driver_major}.{version.value % 1000 // 10}"
    yield Finding("NVIDIA driver", driver_major >= OLDEST_CUDA, detail, "Install version 525 or later")
    if driver_major < OLDEST_CUDA:
        return
    status = driver.cuInit(0) or driver.cuDeviceGetCount(byref(count))
    if index >= count.value:
        detail = f"the driver sees {count.value}" + (f" (CUDA error {status})" if status else "")
        yield Finding("GPUs", False, detail, "Check nvidia-smi and CUDA_VISIBLE_DEVICES; the first GPU is cuda:0")
        return
    driver.cuDeviceGetName(name, len(name), index)
    driver.cuDeviceGetAttribute(byref(major), CAPABILITY_MAJOR, index)
    driver.cuDeviceGetAttribute(byref(minor), CAPABILITY_MINOR, index)
    capability, card = 10 * major.value + minor.value, name.value.decode()
    detail = f"{card}, compute capability {major.value}.{minor.value}"
    detail += "" if arch_spec(capability, card).tensor_cores else ", fp32 only"
    fitting = nvrtc.fitting_majors(driver_major, capability)
    yield Finding("GPU", bool(fitting), detail, "CUDA 12 no longer supports so old a card. Use --device cpu")
    if fitting:
        yield from _packages(index, fitting, nvrtc.find(driver_major, capability))


def _packages(index: int, fitting: list[int], compiler: nvrtc.Nvrtc | None) -> Iterator[Finding]:
    def install(major: int) -> str:
        return f'In darkserve\'s folder, run: pip install ".[cuda{major}]"'

    # The two builds of CuPy overwrite each other's files, so neither may stay.
    reinstall = f"Run: pip uninstall -y cupy-cuda12x cupy-cuda13x. {install(fitting[0])}"
    try:
        import cupy

        built_for = cupy.cuda.runtime.runtimeGetVersion() // 1000
        if built_for in fitting:
            cupy.cuda.runtime.getDeviceProperties(index)
    except (ImportError, RuntimeError, OSError) as error:
        if isinstance(error, ModuleNotFoundError) and error.name == "cupy":
            yield Finding("CuPy", False, "not installed", install(fitting[0]))
        else:
            yield Finding("CuPy", False, " ".join(str(error).split())[:300], reinstall)
        return
    if built_for not in fitting:
        yield Finding("CuPy", False, f"built for CUDA {built_for}, which this driver or card cannot run", reinstall)
        return
    yield Finding("CuPy", True, f"{cupy.__version__}, for CUDA {built_for}")
    try:
        import_module("cuda.bindings.driver")
    except ImportError:
        yield Finding("cuda-bindings", False, "not installed", install(built_for))
        return
    detail = "{}.{}".format(*compiler.version) if compiler else f"version {built_for} is not installed"
    yield Finding("NVRTC", compiler is not None, detail, install(built_for))
