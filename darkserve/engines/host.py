"""What the engines that run on the host share: everything around the network."""

import dataclasses
import platform
import statistics
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path

import numpy as np

from darkserve.engines.box_table import box_table
from darkserve.engines.engine import NOT_FINITE, Boxes, Frame, Precision, Scores, Selection
from darkserve.engines.postprocess import postprocess
from darkserve.engines.resize import resize
from darkserve.errors import ModelError
from darkserve.graph.graph import Graph, Node
from darkserve.graph.int8 import as_int8
from darkserve.graph.ops import Conv, Input, Local
from darkserve.system.resources import usable_cores

FP16_OVERFLOW = 65520  # the least number that fp16 rounds to infinity


def round_weights(graph: Graph) -> Graph:
    """The graph with its kernels rounded to fp16, as tensor cores read them. One too large becomes infinite."""

    @np.errstate(over="ignore")
    def rounded(node: Node) -> Node:
        if not isinstance(node.op, Conv | Local) or (isinstance(node.op, Conv) and node.op.int8):
            return node
        weights = node.op.weights.astype(np.float16).astype(np.float32)
        return dataclasses.replace(node, op=dataclasses.replace(node.op, weights=weights))

    return dataclasses.replace(graph, nodes=tuple(map(rounded, graph.nodes)))


def in_precision(graph: Graph, precision: Precision) -> Graph:
    """With the weights, and in int8 the quantized values, that a GPU would have."""
    if precision == "fp32":
        return graph
    return round_weights(as_int8(graph) if precision == "int8" else graph)


def outline(graph: Graph) -> Graph:
    """The shapes and heads alone, which is all that a closed model keeps."""
    nodes = tuple(dataclasses.replace(node, op=Input(node.shape)) for node in graph.nodes)
    return dataclasses.replace(graph, nodes=nodes, packed={})


def parameter_bytes(node: Node) -> int:
    return sum(value.nbytes for value in vars(node.op).values() if isinstance(value, np.ndarray))


def moved_bytes(graph: Graph, node: Node, batch: int) -> int:
    """What a node reads and writes, in fp32."""
    values = node.shape.size + sum(graph.nodes[value].shape.size for value in node.inputs)
    return 4 * batch * values + parameter_bytes(node)


def median_ms(call: Callable[[], object], seconds: float = 1.0) -> float:
    """After one call to warm up: the median of at least three calls, and of as many as fit in `seconds`."""
    call()
    times: list[float] = []
    while len(times) < 3 or (sum(times) < seconds and len(times) < 100):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return 1000 * statistics.median(times)


@cache
def processor_name() -> str:
    info = Path("/proc/cpuinfo")  # on Linux, platform.processor() gives only the architecture
    for line in info.read_text().splitlines() if info.exists() else []:
        if line.startswith("model name"):
            return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()


class HostEngine(ABC):
    """Takes a batch one image at a time: on a CPU that is as fast, and an image's maps stay in the cache."""

    gpu_index: int | None = None
    best_batch = 4  # enough to hide the cost of a call

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.concurrency = max(2, usable_cores())

    @abstractmethod
    def run_one(self, x: np.ndarray) -> tuple[list[np.ndarray], Precision]:
        """The outputs for a (1, C, H, W) input, and the precision that gave them."""

    @abstractmethod
    def park(self) -> None: ...

    def keep_shadow(self, keep: bool) -> None:  # noqa: B027
        """The graph is all the shadow that it needs."""

    def close(self) -> None:
        self.graph = outline(self.graph)
        self.park()

    @property
    def hardware(self) -> str:
        return processor_name()

    @property
    def workspace_bytes(self) -> int:
        """The most that one image's live values take at once."""
        live = peak = 0
        for index, node in enumerate(self.graph.nodes):
            live += node.shape.size
            peak = max(peak, live)
            dying = [value for value in set(node.inputs) if self.graph.readers[value][-1] == index]
            live -= sum(self.graph.nodes[value].shape.size for value in dying)
        return 4 * peak

    def decodes_jpeg(self) -> bool:
        return False

    def forward(self, x: np.ndarray) -> list[np.ndarray]:
        results = [np.empty((len(x), *shape), np.float32) for shape in self.graph.output_shapes]
        for k in range(len(x)):
            for result, output in zip(results, self.run_one(x[k : k + 1])[0], strict=True):
                result[k] = output[0]
        return results

    def detect(self, frames: Sequence[Frame], selections: Sequence[Selection]) -> list[Boxes]:
        found = []
        for frame, selection in zip(frames, selections, strict=True):
            outputs, precision = self._run_frame(frame)
            found.append(postprocess(self.graph, outputs, frame.placement, selection, precision))
        return found

    def classify(self, frames: Sequence[Frame]) -> list[Scores]:
        return [Scores(outputs[-1].ravel(), precision) for outputs, precision in map(self._run_frame, frames)]

    def box_tables(self, inputs: np.ndarray | Sequence[Frame], threshold: float) -> list[np.ndarray]:
        if isinstance(inputs, np.ndarray):
            images = list(zip(*self.forward(inputs), strict=True))
        else:
            images = [tuple(self._run_frame(frame)[0]) for frame in inputs]
        return [box_table(self.graph, outputs, threshold) for outputs in images]

    def warm(self, max_batch: int, uploads: bool = True) -> None:
        self.run_one(np.zeros((1, *self.graph.input_shape), np.float32))

    def time_forward(self, x: np.ndarray) -> float:
        return median_ms(lambda: self.forward(x))

    def time_batch(self, size: int) -> float:
        start = time.perf_counter()
        self.warm(1)
        return size * (time.perf_counter() - start)

    def _run_frame(self, frame: Frame) -> tuple[list[np.ndarray], Precision]:
        with np.errstate(over="ignore", invalid="ignore"):
            outputs, precision = self.run_one(resize(frame, self.graph.input_shape, self.graph.preprocessing)[None])
        if not all(np.isfinite(output).all() for output in outputs):
            raise ModelError(NOT_FINITE)
        return [output[0] for output in outputs], precision
