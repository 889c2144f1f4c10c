"""A kernel launch as plain data, and what describing one needs to know."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from darkserve.engines.cuda.arch import DeviceProperties
from darkserve.engines.cuda.arguments import Divisor, Map, Pointer
from darkserve.graph.dtype import VECTOR, DType
from darkserve.graph.plan import View

RESERVED_SHARED_BYTES = 1024  # which the system takes for each block

Constant: TypeAlias = "int | str | tuple[Constant, ...]"


class Module(NamedTuple):
    """A file under kernels/ with its constants.

    A number becomes a macro, and a tuple of them, however nested, one in braces. The name of an activation becomes a
    function, and a tuple of names a template that takes the index.
    """

    file: str
    constants: tuple[tuple[str, Constant], ...]


class TensorMap(NamedTuple):
    """How TMA reads a tensor as fp16. Sizes run from the innermost axis out; `strides`, in bytes, leave that one out.

    With `corners`, the bounds of the windows' top left cells, it reads an image as runs of windows (im2col).
    """

    address: int
    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    box: tuple[int, int]  # channels, rows
    corners: tuple[tuple[int, int], tuple[int, int]] | None = None  # (x, y) from the first cell, and from the last
    window_stride: tuple[int, int] = (1, 1)  # x, y


class Launch(NamedTuple):
    module: Module
    function: str
    grid: tuple[int, ...]
    threads: int
    arguments: tuple[object, ...]  # ctypes values and tensor maps; a Python int or float is a C int or float
    shared_bytes: int = 0
    cluster: int = 1


class Node(NamedTuple):
    """A launch in a CUDA graph."""

    launch: Launch
    after: tuple[int, ...] = ()  # the numbers of the nodes that it waits for
    early: bool = False  # where the card can, it starts while they still run, and its kernel does the waiting


class Span(NamedTuple):
    address: int
    bytes: int


class SplitScratch(NamedTuple):
    """Where the blocks that share a tile's depth leave their sums, and then count themselves. It starts as zeros."""

    partial_sums: int
    arrivals: int

    @staticmethod
    def capacity(device: DeviceProperties) -> int:
        """In sums: two of the largest tiles for each multiprocessor, past which the card is full without splitting."""
        return 2 * 128 * 128 * device.multiprocessors

    @classmethod
    def size(cls, device: DeviceProperties) -> int:
        return 4 * (cls.capacity(device) + cls.capacity(device) // 512)  # a warp has 512 sums or more

    @classmethod
    def at(cls, address: int, device: DeviceProperties) -> "SplitScratch":
        return cls(address, address + 4 * cls.capacity(device))


@dataclass(frozen=True)
class LaunchContext:
    """The device, batch size and addresses that a plan's launches are made for."""

    device: DeviceProperties
    dtype: DType  # of the plan's floats, and so of the kernels' elements
    batch: int
    arena: int
    overflow: int  # an int for each image
    split_scratch: tuple[SplitScratch, ...]  # for each branch
    filters: Mapping[object, Span]  # by the operation that owns them, in this precision
    tables: Mapping[object, Span]  # biases, indices and int8 filters, which are the same in any precision

    def address(self, view: View) -> int:
        return self.arena + view.offset * self.batch + view.start * view.dtype.bytes

    def elements(self, view: View, channels: int) -> int:
        """Kernels take two int8 channels as one fp16 element, so whatever only moves elements moves either."""
        return channels * view.dtype.bytes // self.dtype.bytes

    def map(self, view: View) -> Map:
        (channels, height, width), padded = view.shape, self.elements(view, view.padded_channels)
        divisors = map(Divisor.of, (padded, blocks(padded, VECTOR), width, height))
        return Map(self.address(view), self.elements(view, view.stride), channels, *divisors)

    def table(self, owner: object) -> Pointer:
        return Pointer(self.tables[owner].address)

    def module(self, file: str, **constants: Constant) -> Module:
        return Module(file, (("HALF", self.dtype is DType.FP16), *constants.items()))


def claimed_bytes(device: DeviceProperties, needed: int, residents: int) -> int:
    """Blocks that start early go wherever there is room. Long-lived ones must leave none for one too many."""
    if not device.arch.dependent_launch:
        return needed
    return max(needed, min(device.multiprocessor_shared_bytes // (residents + 1), device.arch.shared_bytes))


def blocks(count: int, size: int) -> int:
    return -(-count // size)
