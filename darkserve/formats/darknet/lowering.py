"""The state that a cfg's sections share while they become graph operations."""

import re
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from darkserve.errors import ModelError
from darkserve.formats.darknet.cfg import Cfg, Section
from darkserve.formats.network import MAX_CHANNELS, MAX_MAP_VALUES, MAX_WEIGHTS_BYTES, dimensions
from darkserve.formats.records import Arrays, Record, Role
from darkserve.formats.text import quoted
from darkserve.graph.activations import ACTIVATIONS
from darkserve.graph.graph import GraphBuilder
from darkserve.graph.heads import Head, WordTree
from darkserve.graph.ops import Add, ChannelNorm, Conv, Gather, Input, Local, Multiply, Op, Shape

MAX_REARRANGED_VALUES = 1 << 26  # in the whole network: each needs an index, which is built at once

_ACROSS_CHANNELS = {
    "normalize_channels": ChannelNorm("relu", 1e-4),
    "normalize_channels_softmax": ChannelNorm("exp", 1e-4),
    "normalize_channels_softmax_maxval": ChannelNorm("softmax", 1e-4),
}
_ACTIVATION_NAMES = [*(name for name in ACTIVATIONS if name != "sign"), *_ACROSS_CHANNELS]
_SYNONYMS = {"revleaky": "leaky", "silu": "swish"}
# Different functions are a letter or two apart in these families: prelu and relu, hard_swish and hard_mish.
_FAMILY = re.compile("elu|ilu|ish|sig|tan|soft|hard")


class MisfitError(ModelError):
    """Maps that do not fit together, which another input size may mend."""


class Deferred(NamedTuple):
    """A layer's value that is built only if another layer reads it."""

    shape: Shape
    build: Callable[[], int]


class FoundHead(NamedTuple):
    head: Head
    value: int
    section: Section


class Lowering:
    """With no `arrays`, every weight is a zero that takes no memory, and only shapes are worked out."""

    def __init__(self, cfg: Cfg, input_shape: Shape, arrays: Arrays | None) -> None:
        self.cfg, self.input_shape, self.arrays = cfg, input_shape, arrays
        self.section = cfg.net
        self.builder = GraphBuilder()
        self._weights_bytes = self._rearranged = self._channels = 0
        self.values: dict[int, int | Deferred] = {-1: self.add(Input(input_shape))}  # by layer
        self.records: list[Record] = []
        self.kernels: dict[int, tuple[np.ndarray, np.ndarray]] = {}  # by layer: the folded kernel and bias
        self.shapeless: dict[int, MisfitError] = {}  # by value: why it is no map
        self.heads: list[FoundHead] = []
        self.trees: dict[int, WordTree] = {}  # by the value whose channels are the tree's nodes
        self.distance_power: float | None = None
        self.description = ""  # of the current layer, for the layer table

    def shape(self, value: int | Deferred) -> Shape:
        return value.shape if isinstance(value, Deferred) else self.builder.nodes[value].shape

    def output_of(self, layer: int, flat: bool = False) -> int:
        """A layer's value. `flat` says that the reader has no use for its shape."""
        value = self.values[layer]
        if isinstance(value, Deferred):
            value = self.values[layer] = value.build()
        if value in self.shapeless and not flat:
            raise self.shapeless[value]
        return value

    def previous(self, flat: bool = False) -> int:
        return self.output_of(self.section.layer - 1, flat)

    def references(self, key: str, section: Section | None = None) -> list[int]:
        """The earlier layers that a key names."""
        section = section or self.section
        written = section.integers(key)
        if not written:
            raise section.missing(key)
        for reference in written:
            if not -section.layer <= reference < section.layer:
                earlier = f"0 to {section.layer - 1}, or -1 to -{section.layer}" if section.layer else "none"
                raise section.error(f"{reference} in {key} is out of range: the earlier layers are {earlier}", key)
        return [reference % section.layer for reference in written]

    @cached_property
    def joined_layers(self) -> set[int]:
        """The layers whose bin_output Darknet disregards, because a joining layer reads them."""
        joined = set()
        for section in self.cfg.layers:
            if section.name == "route":
                joined.update(self.references("layers", section))
            elif section.name in ("shortcut", "sam", "scale_channels"):
                joined.update((section.layer - 1, self.references("from", section)[0]))
        return joined

    def misfit(self, message: str) -> MisfitError:
        return MisfitError(f"{self.section.place()}: {message}.")

    def check(self, shape: Shape) -> None:
        if min(shape) < 1:
            raise self.misfit("the map that comes in is too small for this layer")
        if shape.size > MAX_MAP_VALUES or self._channels + shape.channels > MAX_CHANNELS:
            raise self.section.error(
                f"a map of {dimensions(shape)} is too large: the limit is {MAX_MAP_VALUES} values a map, "
                f"and {MAX_CHANNELS} channels in all"
            )

    def add(self, op: Op, *inputs: int) -> int:
        value = self.builder.add(op, *inputs, layer=self.section.layer, line=self.section.line)
        self.check(self.shape(value))
        self._channels += self.shape(value).channels
        return value

    def activation(self, default: str) -> str:
        known, written = [*_ACTIVATION_NAMES, *_SYNONYMS], self.section.text("activation", default)
        if written.lower() not in known and _FAMILY.search(written.lower()):
            cure = "Darknet calls it logistic" if written.lower() == "sigmoid" else "Darknet has no such function"
            raise self.section.error(f"unknown activation {quoted(written)}. {cure}.", "activation")
        name = self.section.choice("activation", default, known)
        return _SYNONYMS.get(name, name)

    def add_activated(self, activation: str, op: Add | Conv | Local | Multiply, *inputs: int) -> int:
        if activation != "linear":
            self.description = f"{self.description} {activation}".strip()
        if activation in _ACROSS_CHANNELS:
            return self.add(_ACROSS_CHANNELS[activation], self.add(op, *inputs))
        return self.add(replace(op, activation=activation), *inputs)

    def affine(self, value: int, scale: float, shift: float = 0) -> int:
        channels = self.shape(value).channels
        bias = np.full(channels, shift, np.float32) if shift else None
        return self.add(Add(None if scale == 1 else np.full((1, channels), scale, np.float32), bias), value)

    def rearrange(self, value: int, shape: Shape, move: Callable[[np.ndarray], np.ndarray]) -> int:
        """Do to the value what `move` does to a (C, H, W) array. Wherever it puts -1, the result is 0."""
        source = self.shape(value)
        self.check(shape)
        self._rearranged += max(source.size, shape.size)
        if self._rearranged > MAX_REARRANGED_VALUES:
            raise self.section.error(
                f"the maps to rearrange are too large: the limit is {MAX_REARRANGED_VALUES} values"
            )
        index = move(np.arange(source.size, dtype=np.int32).reshape(source))
        return self.add(Gather(np.ascontiguousarray(index).reshape(shape)), value)

    def reshape(self, value: int, shape: Shape) -> int:
        return value if self.shape(value) == shape else self.rearrange(value, shape, np.ravel)

    def flatten(self, value: int) -> int:
        return self.reshape(value, Shape(self.shape(value).size, 1, 1))

    def take(self, role: Role, *shape: int, flipped: bool = False, filter_axis: int = 0) -> np.ndarray:
        """The next array of the weights file."""
        if self.section.flag("dontload"):
            raise self.section.error("dontload leaves this layer's weights random. Remove the key.", "dontload")
        record = Record(self.section.layer, role, shape, flipped, filter_axis)
        self._weights_bytes += record.bytes
        if self._weights_bytes > MAX_WEIGHTS_BYTES:
            raise self.section.error(f"the weights are too large: the limit is {MAX_WEIGHTS_BYTES >> 30} GiB")
        self.records.append(record)
        if self.arrays is None:
            return np.broadcast_to(np.float32(0), shape)
        array = self.arrays.get(record.name)
        if array is None or array.shape != shape:
            raise self.section.error(f"the weights lack a {role} of the shape {shape}")
        return array.astype(np.float32, copy=False)

    def tree(self) -> WordTree | None:
        mention = self.section.path("tree")
        tree = self.cfg.find_tree(mention) if mention else None
        if mention and tree is None:
            raise self.section.error(f"the tree file {mention!r} is not found. Put it beside the cfg.", "tree")
        return tree
