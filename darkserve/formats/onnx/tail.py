"""The part of a file after its last convolutions. It is run only at load, to prove that darkserve decodes alike."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from darkserve.errors import ModelError
from darkserve.formats.onnx.body import Body
from darkserve.formats.onnx.operators import Evaluator, too_large
from darkserve.formats.onnx.program import Node, Program

_MOST_CUT_VALUES = 1 << 27  # of the whole batch
_MOST_NODES = 8192
_SPARE_VALUES = 1 << 22
_MOST_LIVE_BYTES = 2 << 30


class CutMap(NamedTuple):
    """What one of the last convolutions gives."""

    name: str
    layer: int
    shape: tuple[int, ...]  # with the file's batch

    @property
    def channels(self) -> int:
        return self.shape[1]


class Tail:
    def __init__(self, program: Program, body: Body) -> None:
        self._program = program
        self.nodes = program.needed(known=body.convolved)
        self.maps = [CutMap(name, body.convolved[name], body.shapes[name]) for name in self._cut(body)]
        if len(self.nodes) > _MOST_NODES:
            raise ModelError(f"it has {len(self.nodes)} nodes after its convolutions, and the limit is {_MOST_NODES}.")
        self._size = sum(math.prod(each.shape) for each in self.maps)
        if self._size > _MOST_CUT_VALUES:
            raise ModelError("its batch and its heads are too large to check. Export it with a batch of 1.")

    def _cut(self, body: Body) -> list[str]:
        """The convolutions' values that the outputs are made from, in the order in which the tail joins them."""
        producers = {name: node for node in self.nodes for name in node.outputs}
        seen: dict[str, None] = {}
        waiting = self._program.outputs[::-1]
        while waiting:
            name = waiting.pop()
            if name not in seen and name not in self._program.constants:
                seen[name] = None
                waiting += producers[name].inputs[::-1] if name and name in producers else ()
        if self._program.input in seen:
            raise ModelError("its outputs do not come from convolutions, so it is no YOLO detector or classifier.")
        return [name for name in seen if name in body.convolved]

    def find(self, op: str) -> Node | None:
        return next((node for node in self.nodes if node.op == op), None)

    def number(self, op: str, position: int) -> float | None:
        """An input of the first such node, if it is one constant float. It is rounded as its author wrote it."""
        for node in self.nodes:
            value = self._program.constants.get([*node.inputs, *[""] * 5][position])
            if node.op == op and value is not None and value.size == 1 and value.dtype.kind == "f":
                half = np.float16(value.item())
                return float(str(half if half == value.ravel()[0] else value.ravel()[0]))
        return None

    def run(self, maps: Mapping[str, np.ndarray]) -> Iterator[tuple[np.ndarray, bool]]:
        """Each value in turn, and whether it is an output. Every image of the file's batch has the same `maps`."""
        program = self._program
        evaluator = Evaluator(program.opset, 2 * self._size + _SPARE_VALUES, 16 * (self._size + _SPARE_VALUES))
        values = {each.name: np.broadcast_to(maps[each.name], each.shape) for each in self.maps}
        yield from ((value, name in program.outputs) for name, value in values.items())
        remaining = Counter(name for node in self.nodes for name in node.inputs)
        for node in self.nodes:
            results = evaluator.run(node, [values.get(name, program.constants.get(name)) for name in node.inputs])
            for name, value in zip(node.outputs, results, strict=True):
                values[name] = value
                yield value, name in program.outputs
            remaining.subtract(node.inputs)
            for name in [name for name in node.inputs + node.outputs if not remaining[name]]:
                values.pop(name, None)
            owners = (value if value.base is None else value.base for value in values.values())
            if sum({id(owner): np.asarray(owner).nbytes for owner in owners}.values()) > _MOST_LIVE_BYTES:
                raise too_large(node)
