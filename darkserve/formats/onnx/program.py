"""An ONNX graph as plain data: nodes in order, and constants as arrays."""

from collections import Counter
from collections.abc import Container, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from darkserve.errors import ModelError
from darkserve.formats.text import quoted

# What NumPy and Python raise on attributes, shapes and indices that make no sense.
MALFORMED = (ValueError, TypeError, LookupError, ArithmeticError, AttributeError)


@dataclass(frozen=True, eq=False)
class Node:
    op: str
    inputs: tuple[str, ...]  # an optional one that is left out is ""
    outputs: tuple[str, ...]
    attributes: dict[str, Any] = field(default_factory=dict)
    name: str = ""

    def __str__(self) -> str:
        return f"the operator {quoted(self.op)} (node {quoted(self.name or self.outputs[0])})"


@dataclass
class Program:
    """Floats of every width are float32 in it."""

    nodes: list[Node]
    constants: dict[str, np.ndarray]
    input: str
    outputs: list[str]
    opset: int

    def needed(self, known: Container[str] = ()) -> list[Node]:
        """The nodes that the outputs need, in order, if the constants and the `known` values are given."""
        wanted = set(self.outputs)
        nodes = []
        for node in reversed(self.nodes):
            if any(name in wanted and name not in known and name not in self.constants for name in node.outputs):
                nodes.append(node)
                wanted.update(filter(None, node.inputs))
        return nodes[::-1]

    def readers(self, nodes: Sequence[Node]) -> Counter[str]:
        """How often each value's contents are read, by `nodes` or as an output."""
        return Counter([*self.outputs, *(name for node in nodes if node.op != "Shape" for name in node.inputs)])


def unsupported(node: Node) -> ModelError:
    return ModelError(
        f"it uses {node}, which darkserve does not run in that place or form. darkserve reads YOLO networks as their "
        "makers export them: export it again with no changes, or run this file with ONNX Runtime."
    )


@contextmanager
def blaming(node: Node) -> Iterator[None]:
    """Turns the failure of a malformed node into an error that names it."""
    try:
        with np.errstate(all="ignore"):
            yield
    except ModelError:
        raise
    except MALFORMED:
        raise ModelError(f"{node} does not fit its inputs, so the file is damaged. Export it again.") from None
