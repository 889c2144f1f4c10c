"""The heads' output as a table with a row for each box, the form in which Darknet and OpenCV hand it out."""

from collections.abc import Sequence

import numpy as np

from darkserve.engines.boxes import decode_head
from darkserve.engines.engine import NOT_FINITE
from darkserve.errors import ModelError
from darkserve.graph.activations import logistic
from darkserve.graph.graph import Graph
from darkserve.graph.heads import DistanceHead, GridHead, Head

OBJECTNESS = 4  # the columns: centre x, y, width and height as fractions of the input; this; a score for each class
SCORES = slice(5, None)


@np.errstate(over="ignore", invalid="ignore")  # an untrained network's e^t can be infinite
def head_rows(graph: Graph, head: Head, output: np.ndarray, threshold: float, hier_thresh: float = 0.5) -> np.ndarray:
    """Every box of one image, by row, column and anchor. A score that does not pass `threshold` is 0."""
    if not np.isfinite(output).all():
        raise ModelError(NOT_FINITE)
    boxes, scores = decode_head(graph, head, output, -np.inf, hier_thresh)
    scores[scores <= threshold] = 0
    return np.concatenate([boxes, _objectness(head, output)[:, None], scores], axis=1, dtype=np.float32)


def box_table(graph: Graph, outputs: Sequence[np.ndarray], threshold: float, hier_thresh: float = 0.5) -> np.ndarray:
    """The rows of all the heads, for one image."""
    assert graph.detector
    heads = zip(graph.detector.heads, outputs, strict=True)
    return np.concatenate([head_rows(graph, head, output, threshold, hier_thresh) for head, output in heads])


def box_counts(graph: Graph) -> list[int]:
    """How many rows each head has."""
    assert graph.detector
    heads = zip(graph.detector.heads, graph.output_shapes, strict=True)
    return [
        head.side**2 * head.boxes if isinstance(head, GridHead) else shape.size // head.entries for head, shape in heads
    ]


def _objectness(head: Head, output: np.ndarray) -> np.ndarray:
    if isinstance(head, DistanceHead):
        return np.ones(output[0].size, np.float32)
    if isinstance(head, GridHead):
        return output.ravel()[head.side**2 * head.classes :][: head.side**2 * head.boxes]
    entry = output.reshape(len(head.anchors), head.entries, -1)[:, head.objectness_entry].T.ravel()
    return np.ones_like(entry) if head.background else entry if head.activated else logistic(entry)
