"""From what enters a detection head to boxes and class scores, for one image."""

from typing import NamedTuple

import numpy as np

from darkserve.graph.activations import logistic
from darkserve.graph.graph import Graph
from darkserve.graph.heads import AnchorHead, DistanceHead, GridHead, Head, WordTree
from darkserve.graph.ops import softmax_of_runs


class Decoded(NamedTuple):
    """A head's boxes that may pass the threshold, by row, column and anchor."""

    boxes: np.ndarray  # (n, 4): centre x, y, width, height, as fractions of the network's input
    scores: np.ndarray  # (n, classes)


def decode_head(graph: Graph, head: Head, output: np.ndarray, threshold: float, hier_thresh: float) -> Decoded:
    """`output` is (C, H, W). Only boxes whose objectness passes the threshold have their classes worked out."""
    if isinstance(head, DistanceHead):
        return _decode_distances(head, output, threshold)
    class_map = graph.detector.class_map if graph.detector else None
    if isinstance(head, GridHead):
        boxes, scores = _decode_grid(head, output.ravel())
        return Decoded(boxes, scores if class_map is None else scores[:, class_map])

    slots = output.reshape(len(head.anchors), head.entries, *output.shape[1:]).transpose(2, 3, 0, 1)
    objectness = _objectness(head, slots[..., head.objectness_entry])
    where = np.nonzero(objectness > threshold)
    entries, objectness = slots[where], objectness[where]
    logits = entries[:, head.objectness_entry + 1 :]
    if head.scoring == "tree" and graph.tree:
        if class_map is None:
            classes = np.zeros_like(logits)
            classes[np.arange(len(logits)), [descend(graph.tree, row, hier_thresh) for row in logits]] = 1
        else:
            classes = path_probabilities(graph.tree, softmax_of_runs(logits, graph.tree.group_starts))
    elif head.scoring == "softmax":
        classes = _softmax(entries[:, head.objectness_entry :])[:, 1:] if head.background else _softmax(logits)
    else:
        classes = logits if head.activated else logistic(logits)
    scores = objectness[:, None] * (classes if class_map is None else classes[:, class_map])
    if head.gaussian:
        scores *= 1 - logistic(entries[:, 1:8:2]).mean(axis=1, keepdims=True)
    return Decoded(_anchor_boxes(head, entries, where, grid=(output.shape[2], output.shape[1])), scores)


def _softmax(x: np.ndarray) -> np.ndarray:
    terms = np.exp(x - x.max(axis=-1, keepdims=True))
    return terms / terms.sum(axis=-1, keepdims=True)


def _objectness(head: AnchorHead, entry: np.ndarray) -> np.ndarray:
    if head.background:
        return np.ones_like(entry)
    objectness = entry if head.activated else logistic(entry)
    return np.where(objectness < head.least_objectness, 0, objectness)


def _anchor_boxes(
    head: AnchorHead, entries: np.ndarray, where: tuple[np.ndarray, ...], grid: tuple[int, int]
) -> np.ndarray:
    row, column, anchor = where
    coords = entries[:, 0:8:2] if head.gaussian else entries[:, :4]
    offset, growth = coords[:, :2], coords[:, 2:]
    growth = 4 * growth * growth if head.activated else np.exp(growth)
    if not (head.activated or head.linear_xy):
        offset = logistic(offset)
    cell = np.stack([column, row], axis=1).astype(np.float32)
    centre = (cell + (head.scale_xy * offset - (head.scale_xy - 1) / 2)) / np.array(grid, np.float32)
    size = growth * head.anchors[anchor]
    return np.hstack([centre + head.centre_shift * size if head.centre_shift else centre, size])


def _decode_distances(head: DistanceHead, output: np.ndarray, threshold: float) -> Decoded:
    """A cell's best score stands in for an objectness."""
    first_class = 4 * head.bins
    row, column = np.nonzero(logistic(output[first_class:].max(axis=0)) > threshold)
    entries = output[:, row, column].T
    distances = entries[:, :first_class]
    if head.bins > 1:
        distances = _softmax(distances.reshape(-1, 4, head.bins)) @ np.arange(head.bins, dtype=np.float32)
    before, after = np.hsplit(distances, 2)
    cell = np.stack([column, row], axis=1).astype(np.float32)
    grid = np.array([output.shape[2], output.shape[1]], np.float32)
    centre = (cell + 0.5 + (after - before) / 2) / grid
    return Decoded(np.hstack([centre, (before + after) / grid]), logistic(entries[:, first_class:]))


def _decode_grid(head: GridHead, flat: np.ndarray) -> Decoded:
    cells = head.side**2
    classes, confidence, coords = np.split(flat, [cells * head.classes, cells * (head.classes + head.boxes)])
    classes, coords = classes.reshape(cells, 1, head.classes), coords.reshape(-1, 4)
    scores = confidence.reshape(cells, head.boxes, 1) * (_softmax(classes) if head.softmax else classes)
    row, column = np.divmod(np.arange(cells, dtype=np.float32).repeat(head.boxes), head.side)
    centre = (np.stack([column, row], axis=1) + coords[:, :2]) / head.side
    size = coords[:, 2:] ** 2 if head.squared else coords[:, 2:]
    return Decoded(np.hstack([centre, size]), scores.reshape(-1, head.classes))


def path_probabilities(tree: WordTree, among_siblings: np.ndarray) -> np.ndarray:
    """For each node, on the last axis, the product of the probabilities from the root down to it."""
    result = among_siblings.copy()
    level = np.flatnonzero(tree.parents < 0)
    while len(level := np.flatnonzero(np.isin(tree.parents, level))):
        result[..., level] *= result[..., tree.parents[level]]
    return result


def descend(tree: WordTree, logits: np.ndarray, hier_thresh: float) -> int:
    """The node at which one box's walk down the likeliest children stops being sure."""
    starts = tree.group_starts
    node, group, probability, sureness = -1, 0, np.float32(1), np.float32(1)
    while group >= 0:
        siblings = _softmax(logits[starts[group] : starts[group + 1] if group + 1 < len(starts) else None])
        best = int(starts[group] + siblings.argmax())
        probability *= siblings.max()
        sureness *= probability  # Darknet multiplies the path probabilities again at each level
        if not sureness > hier_thresh:
            return best if node < 0 else node
        node, group = best, tree.child_groups[best]
    return node
