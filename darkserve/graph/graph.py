"""The immutable layer graph. It has no batch size; passes are functions from one graph to another."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from darkserve.graph.columns import PackedKernel
from darkserve.graph.dtype import DType
from darkserve.graph.heads import Detector, WordTree
from darkserve.graph.ops import Op, Scales, Shape
from darkserve.graph.preprocessing import DARKNET, Preprocessing


@dataclass(frozen=True, eq=False)
class Node:
    """One operation. Its value is known by the node's index in the graph."""

    op: Op
    inputs: tuple[int, ...]
    shape: Shape
    layer: int  # the cfg layer that it comes from; -1 for the input
    line: int
    dtype: DType = DType.FP32  # or INT8; a plan may store the floats as FP16


@dataclass(frozen=True, eq=False)
class Graph:
    nodes: tuple[Node, ...]  # each after its inputs; node 0 is the Input
    outputs: tuple[int, ...]  # what enters each head or, with no head, the last layer's value
    detector: Detector | None = None
    tree: WordTree | None = None  # of the heads that score by tree, or of a classifier's softmax
    calibration: Mapping[int, Scales] = field(default_factory=dict)  # the nodes that run in int8, if that is asked for
    packed: Mapping[Op, PackedKernel] = field(default_factory=dict)  # convolutions' weights, as a packed file has them
    preprocessing: Preprocessing = DARKNET

    @property
    def input_shape(self) -> Shape:
        return self.nodes[0].shape

    @property
    def output_shapes(self) -> list[Shape]:
        return [self.nodes[value].shape for value in self.outputs]

    @property
    def flops(self) -> int:
        return sum(node.op.flops(node.shape) for node in self.nodes)

    @cached_property
    def readers(self) -> tuple[tuple[int, ...], ...]:
        """The nodes that read each value, once for each time. An output is also read by `len(nodes)`."""
        readers: list[list[int]] = [[] for _ in self.nodes]
        for index, inputs in enumerate([*(node.inputs for node in self.nodes), self.outputs]):
            for value in inputs:
                readers[value].append(index)
        return tuple(map(tuple, readers))

    def run(self, x: np.ndarray, store: Callable[[np.ndarray], np.ndarray] = np.asarray) -> list[np.ndarray]:
        """The outputs by the NumPy definitions. The floats pass through `store`, which may round them."""
        values = {0: store(x)}
        for index, node in enumerate(self.nodes[1:], 1):
            result = node.op.run(*(values[value] for value in node.inputs))
            values[index] = result if node.dtype is DType.INT8 else store(result)
            for value in set(node.inputs):
                if self.readers[value][-1] == index:
                    del values[value]
        return [values[value] for value in self.outputs]


class GraphBuilder:
    """Collects nodes in order and works out their shapes."""

    def __init__(self, nodes: Iterable[Node] = ()) -> None:
        self.nodes = list(nodes)

    def add(self, op: Op, *inputs: int, layer: int = -1, line: int = 0) -> int:
        shape = op.shape(*(self.nodes[value].shape for value in inputs))
        dtype = op.dtype(self.nodes[inputs[0]].dtype) if inputs else DType.FP32
        self.nodes.append(Node(op, inputs, shape, layer, line, dtype))
        return len(self.nodes) - 1

    def finish(
        self,
        *outputs: int,
        detector: Detector | None = None,
        tree: WordTree | None = None,
        preprocessing: Preprocessing = DARKNET,
    ) -> Graph:
        """The graph of the nodes that the outputs need."""
        needed = {0, *outputs}
        for index in reversed(range(len(self.nodes))):
            if index in needed:
                needed.update(self.nodes[index].inputs)
        renumbered = {old: new for new, old in enumerate(sorted(needed))}
        nodes = tuple(
            replace(node, inputs=tuple(renumbered[value] for value in node.inputs))
            for node in (self.nodes[old] for old in renumbered)
        )
        return Graph(nodes, tuple(renumbered[value] for value in outputs), detector, tree, preprocessing=preprocessing)
