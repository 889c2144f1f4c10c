"""Compiling modules with NVRTC, side by side and only once. It needs no GPU.

CuPy and cuda.bindings load the newest NVRTC that is installed, even one that the driver or the card cannot use, so
the library is opened here.
"""

import os
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from ctypes import CDLL, byref, c_char_p, c_int, c_size_t, c_void_p, create_string_buffer
from functools import cache, partial
from typing import NamedTuple

from rich.console import Console
from rich.progress import track

from darkserve.engines.cuda import cache as disk
from darkserve.engines.cuda.arch import ArchSpec
from darkserve.engines.cuda.launch import Module
from darkserve.engines.cuda.source import module_source
from darkserve.engines.cuda.wheels import wheel_files
from darkserve.errors import DeviceError
from darkserve.system.resources import usable_cores

WHEELS = {13: "nvidia-cuda-nvrtc", 12: "nvidia-cuda-nvrtc-cu12"}
OLDEST_CARD = {13: 75, 12: 50}


class Target(NamedTuple):
    name: str  # for NVRTC's -arch
    instructions: int  # ARCH in the kernels


class Nvrtc:
    def __init__(self, library: CDLL) -> None:
        self._library, major, minor, count = library, c_int(), c_int(), c_int()
        library.nvrtcVersion(byref(major), byref(minor))
        library.nvrtcGetNumSupportedArchs(byref(count))
        library.nvrtcGetSupportedArchs(known := (c_int * count.value)())
        self.version, self.capabilities = (major.value, minor.value), list(known)

    def target(self, arch: ArchSpec, capability: int) -> Target:
        """Machine code where NVRTC knows the card of this capability; else PTX, which the driver finishes."""
        if capability in self.capabilities:
            return Target(f"sm_{capability}" + "a" * arch.wgmma, arch.capability)
        nearest = max(known for known in self.capabilities if known < capability)
        return Target(f"compute_{nearest}", min(arch.capability, nearest))

    def compile(self, module: Module, target: Target) -> bytes:
        program = c_void_p()
        self._library.nvrtcCreateProgram(byref(program), module_source(module).encode(), b"kernel.cu", 0, None, None)
        options = "-std=c++17", "-default-device", "-w", f"-arch={target.name}", f"-DARCH={target.instructions}"
        try:
            encoded = (c_char_p * len(options))(*map(str.encode, options))
            if status := self._library.nvrtcCompileProgram(program, len(options), encoded):
                log = self._output(program, "ProgramLog").rstrip(b"\0").decode(errors="replace")
                raise DeviceError(f"NVRTC cannot compile {module.file} for {target.name}: {log or f'error {status}'}")
            return self._output(program, "CUBIN" if target.name.startswith("sm_") else "PTX")
        finally:
            self._library.nvrtcDestroyProgram(byref(program))

    def _output(self, program: c_void_p, kind: str) -> bytes:
        getattr(self._library, f"nvrtcGet{kind}Size")(program, byref(size := c_size_t()))
        getattr(self._library, f"nvrtcGet{kind}")(program, output := create_string_buffer(size.value))
        return output.raw

    def _key(self, module: Module, target: Target) -> str:
        return f"{self.version} {target}\n{module_source(module)}"

    def _build(self, module: Module, target: Target) -> bytes:
        binary = self.compile(module, target)
        disk.store(self._key(module, target), binary)
        return binary

    def binaries(self, modules: Iterable[Module], target: Target) -> dict[Module, bytes]:
        cached = {module: disk.fetch(self._key(module, target)) for module in modules}
        found = {module: binary for module, binary in cached.items() if binary}
        if missing := [module for module in cached if module not in found]:
            console = Console(stderr=True)
            with ThreadPoolExecutor(usable_cores()) as pool:
                built = pool.map(partial(self._build, target=target), missing)
                quiet = not console.is_terminal
                shown = track(built, "Compiling kernels", len(missing), console=console, transient=True, disable=quiet)
                found.update(zip(missing, shown, strict=True))
        return found


def fitting_majors(driver_major: int, capability: int) -> list[int]:
    """The versions of CUDA whose code both the driver and the card can run, newest first."""
    return [major for major, oldest in OLDEST_CARD.items() if major <= driver_major and oldest <= capability]


@cache
def installed(major: int) -> Nvrtc | None:
    """From its wheel, or else from the system."""
    name = f"nvrtc64_{major}0_0.dll" if os.name == "nt" else f"libnvrtc.so.{major}"
    files = wheel_files(WHEELS[major])
    try:
        # It asks for these by name when it first compiles, and not every build looks beside itself.
        for file, path in files.items():
            if "nvrtc-builtins" in file and ".alt" not in file:
                CDLL(path)
        return Nvrtc(CDLL(files.get(name, name)))
    except OSError:
        return None


def find(driver_major: int, capability: int) -> Nvrtc | None:
    return next(filter(None, map(installed, fitting_majors(driver_major, capability))), None)
