"""Following a map through reshapes, transposes and slices, as an array of indices.

Exporters spell one rearrangement in many ways. The indices that come out are the same, so each question about them
needs one answer and no pattern for each spelling.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from darkserve.graph.ops import Shape


@dataclass(frozen=True, eq=False)
class View:
    """A layer's values for one image, perhaps rearranged, times a number."""

    layer: int
    source: Shape  # of the layer's output
    index: np.ndarray | None = None  # each value's flat place in that; None for the map as it is
    scale: float = 1.0

    @property
    def shape(self) -> tuple[int, ...]:
        return (1, *self.source) if self.index is None else self.index.shape

    def indices(self) -> np.ndarray:
        return np.arange(self.source.size, dtype=np.int32).reshape(self.shape) if self.index is None else self.index


class Sampling(NamedTuple):
    """A map whose channel k is `channels[k]` of another, at every `step`-th pixel from (rows[k], columns[k])."""

    channels: np.ndarray
    rows: np.ndarray
    columns: np.ndarray
    step: int


def sampling_of(view: View) -> Sampling | None:
    """None unless the view is such a map. With a step of 1, it only chooses channels."""
    source = view.source
    if len(view.shape) != 4 or view.shape[0] != 1 or not all(view.shape):
        return None
    height, width = view.shape[2:]
    step = source.height // height
    if (height * step, width * step) != source[1:]:
        return None
    (index,) = view.indices()
    corners = index[:, :1, :1]
    channels, rows, columns = np.unravel_index(corners.ravel(), source)
    pixels = step * (np.arange(height, dtype=np.int32)[:, None] * source.width + np.arange(width, dtype=np.int32))
    if max(rows.max(), columns.max()) >= step or not np.array_equal(index, corners + pixels):
        return None
    return Sampling(channels, rows, columns, step)


@dataclass(frozen=True, eq=False)
class Affinities:
    """The product of queries and keys, on its way to the values. Both are (..., tokens, channels)."""

    queries: View
    keys: View
    shape: tuple[int, ...]
    scale: float
    normalised: bool = False  # it has been through the softmax
    transposed: bool = False  # its last axis is that of the queries


class Heads(NamedTuple):
    """Attention, in the terms of the `Attention` operation."""

    channels: list[np.ndarray]  # those of the queries, the keys and the values, head after head
    heads: int
    areas: int
    places: np.ndarray  # where the product's values, (..., tokens, channels), lie in the operation's output


def heads_of(queries: View, keys: View, values: View) -> Heads | None:
    """None unless the tokens are pixels, in equal runs, and each head has channels of its own."""
    views = (queries, keys, values)
    if len({(view.source[1:], view.shape[:-1]) for view in views}) > 1:
        return None
    pixels = values.source.height * values.source.width
    tokens, depth = values.shape[-2:]
    stacks = [view.indices().reshape(-1, *view.shape[-2:]) for view in views]
    if pixels % tokens or len(stacks[0]) % (pixels // tokens):
        return None
    areas = pixels // tokens
    order = np.argsort(stacks[2][:, 0, 0])  # by head, and then by area
    runs = np.arange(pixels, dtype=np.int32).reshape(areas, tokens, 1)
    chosen = []
    for stack in stacks:
        by_head = stack[order].reshape(-1, areas, *stack.shape[1:])
        channels = by_head[:, :1, :1] // pixels
        if not np.array_equal(by_head, channels * pixels + runs):
            return None
        chosen.append(channels.ravel())
    outputs = np.arange(len(chosen[2]), dtype=np.int32).reshape(-1, 1, 1, depth) * pixels + runs
    index = outputs.reshape(stacks[2].shape)[order.argsort()].reshape(values.shape)
    return Heads(chosen, len(order) // areas, areas, index)
