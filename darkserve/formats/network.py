"""A network as every format gives it: its graph, its layer table and its trained arrays."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from darkserve.formats.records import Arrays, Record
from darkserve.graph.columns import PackedKernel
from darkserve.graph.graph import Graph
from darkserve.graph.ops import Scales, Shape

Size = tuple[int, int]  # width, height

MAX_LAYERS = 4096
MAX_SIDE = 16384
MAX_WINDOW = 1024
MAX_CHANNELS = 1 << 24  # of all maps together
MAX_MAP_VALUES = 1 << 29
MAX_WEIGHTS_BYTES = 4 << 30


class Layer(NamedTuple):
    """A row of the layer table."""

    number: int
    section: str
    description: str
    input_shape: Shape
    output_shape: Shape
    flops: int


@dataclass(frozen=True, eq=False)
class Network:
    graph: Graph
    layers: tuple[Layer, ...]
    records: tuple[Record, ...]  # its trained arrays, in order
    weights_bytes: int  # in fp32; for a cfg, the length of its .weights file
    version: str = ""  # the start of the weights' SHA-256; empty if none were read


@dataclass(frozen=True, eq=False)
class Weights:
    """The trained arrays of one file. Only a packed file has `kernels` and `scales`."""

    path: Path
    arrays: Arrays
    digest: str  # SHA-256
    kernels: Mapping[Record, PackedKernel] = field(default_factory=dict)
    scales: Mapping[int, Scales] = field(default_factory=dict)  # by layer

    @property
    def version(self) -> str:
        return self.digest[:12]


def dimensions(shape: Shape) -> str:
    return f"{shape.width}x{shape.height}x{shape.channels}"
