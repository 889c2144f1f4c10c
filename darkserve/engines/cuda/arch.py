"""What each generation of card offers, and what one device has."""

import os
import re
import reprlib
from typing import NamedTuple

from darkserve.errors import OptionError


class ArchSpec(NamedTuple):
    """Rates are multiply-adds for each clock and multiprocessor, summed in fp32."""

    capability: int  # as in 86
    shared_bytes: int  # the most that one block may have
    fma_rate: int
    mma_rate: int = 0  # fp16 on mma.sync; int8 has twice the rate of fp16 that is summed in fp16
    async_copy: bool = False
    bf16: bool = False
    dependent_launch: bool = False
    wgmma: bool = False  # with TMA and clusters. These run on no later card.

    @property
    def tensor_cores(self) -> bool:
        return self.mma_rate > 0


SPECS = (
    ArchSpec(50, 48 << 10, 128),
    ArchSpec(61, 48 << 10, 128),
    ArchSpec(70, 96 << 10, 64),  # its tensor cores have an instruction of their own, which we do not use
    ArchSpec(75, 64 << 10, 64, 512),
    ArchSpec(80, 163 << 10, 64, 1024, async_copy=True, bf16=True),
    ArchSpec(86, 99 << 10, 128, 512, async_copy=True, bf16=True),
    ArchSpec(89, 99 << 10, 128, 512, async_copy=True, bf16=True),
    ArchSpec(90, 227 << 10, 128, 1300, async_copy=True, bf16=True, dependent_launch=True, wgmma=True),
    ArchSpec(100, 227 << 10, 128, 1024, async_copy=True, bf16=True, dependent_launch=True),
    ArchSpec(120, 99 << 10, 128, 512, async_copy=True, bf16=True, dependent_launch=True),
)
DEPENDENT_LAUNCH_DRIVER = 12030  # the first that documents it in graphs

# Chips TU116 and TU117. They report 7.5 and accept mma.sync, but run it more slowly than fp32.
_NO_TENSOR_CORES = re.compile(r"GTX 16\d\d|\bMX ?[45]50|\bT(400|500|550|600|1000|1200|2000)E?\b|CMP 30HX")


class DeviceProperties(NamedTuple):
    name: str
    arch: ArchSpec
    multiprocessors: int
    multiprocessor_shared_bytes: int
    l2_bytes: int
    memory_bytes_per_clock: int  # for each multiprocessor


def arch_spec(capability: int, name: str = "") -> ArchSpec:
    """A card that is newer than the table gets the latest row's kernels."""
    spec = max((row for row in SPECS if row.capability <= capability), default=SPECS[0])
    if spec.capability == 75 and _NO_TENSOR_CORES.search(name):
        return spec._replace(mma_rate=0)
    halved = "GeForce" in name and not spec.wgmma  # these sum in fp32 at half their rate
    return spec._replace(mma_rate=spec.mma_rate // (1 + halved), wgmma=spec.wgmma and capability == spec.capability)


def standing_in(real: ArchSpec, asked: ArchSpec) -> ArchSpec:
    """The kernels and shared memory of `asked`, as far as `real` can run them, at the rates of `real`."""
    return ArchSpec(
        min(real.capability, asked.capability),
        min(real.shared_bytes, asked.shared_bytes),
        real.fma_rate,
        real.mma_rate * asked.tensor_cores,
        *(bool(has and wants) for has, wants in zip(real[4:], asked[4:], strict=True)),
    )


def asked_arch() -> int | None:
    """DARKSERVE_CUDA_ARCH, which is for tests and benchmarks."""
    text, known = os.environ.get("DARKSERVE_CUDA_ARCH", "").strip(), [str(spec.capability) for spec in SPECS]
    if text and text not in known:
        raise OptionError(f"DARKSERVE_CUDA_ARCH must be one of {', '.join(known)}, not {reprlib.repr(text)}")
    return int(text) if text else None
