"""The packed model file: one safetensors file with all of a model. docs/packed-format.md defines it."""

import hashlib
import json
import math
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
import safetensors.numpy
from pydantic import BaseModel, NonNegativeInt, ValidationError
from safetensors import SafetensorError

from darkserve.errors import ModelError
from darkserve.formats.architecture import Architecture, InputRules
from darkserve.formats.darknet.cfg import Cfg, parse_cfg
from darkserve.formats.darknet.side_files import parse_tree
from darkserve.formats.network import Network, Weights
from darkserve.formats.records import Arrays, Record
from darkserve.formats.text import open_model_file
from darkserve.graph.columns import Levels, PackedKernel, unpack, words_in
from darkserve.graph.graph import Graph
from darkserve.graph.int8 import can_be_int8
from darkserve.graph.ops import Conv, Op, Scales
from darkserve.system.atomic import atomic_write

VERSION = 2
MAX_BYTES = 4 << 30

_KEY = "darkserve"
_BLANK = "0" * 64
# Batch normalisation is already in the kernels. With these, and Darknet's epsilon, folding it again changes no bit.
_NEUTRAL = {"scale": 1.0, "mean": 0.0, "variance": 1 - 1e-5}


class Description(BaseModel, strict=True, frozen=True):
    """All but the arrays. Fields that this version does not know are ignored."""

    cfg: str | None = None
    architecture: Architecture | None = None  # in place of a cfg
    license: str | None = None
    bits: dict[str, Literal[1, 2, 4, 8]] = {}  # by record; the others are plain float32
    names: list[str] | None = None
    trees: dict[str, str] = {}  # the text of each tree file, by the cfg's name for it
    map: list[NonNegativeInt] | None = None
    settings: dict[str, Any] = {}  # as in darkserve.toml, less the paths

    @property
    def version(self) -> int:
        """The earliest that holds it. A reader of version 1 would ignore input rules, and give wrong boxes."""
        return 2 if self.architecture or self.settings.keys() & InputRules.model_fields.keys() else 1


def scale_tensors(graph: Graph) -> dict[str, np.ndarray]:
    tensors = {}
    for index, scales in graph.calibration.items():
        layer = graph.nodes[index].layer
        tensors[f"int8.{layer}.input"] = np.array([scales.input], np.float32)
        tensors[f"int8.{layer}.filters"] = scales.filters
    return tensors


def layer_convolutions(graph: Graph) -> dict[int, int]:
    """The node that each layer's int8 scales would be for: its first convolution, since a blur may follow."""
    return {node.layer: index for index, node in reversed(list(enumerate(graph.nodes))) if isinstance(node.op, Conv)}


def kernel_records(records: Sequence[Record]) -> list[Record]:
    return [record for record in records if record.role in ("kernel", "matrix")]


def neutral_statistics(records: Sequence[Record]) -> dict[str, np.ndarray]:
    """What stands in for the batch normalisation of the layers that have a kernel."""
    folded = {record.layer for record in kernel_records(records)}
    return {
        record.name: np.full(record.shape, _NEUTRAL[record.role], np.float32)
        for record in records
        if record.role in _NEUTRAL and record.layer in folded
    }


def as_columns(record: Record, kernel: np.ndarray) -> np.ndarray:
    """(filters, weights of a filter). A local layer has a filter for each position and output."""
    by_filter = kernel.swapaxes(0, record.filter_axis)
    return by_filter.reshape(-1, math.prod(by_filter.shape[-3:]))


def from_columns(record: Record, columns: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(columns.reshape(_filters_first(record)).swapaxes(0, record.filter_axis))


def _filters_first(record: Record) -> tuple[int, ...]:
    return np.broadcast_to(0, record.shape).swapaxes(0, record.filter_axis).shape


def write_packed(target: Path, description: Description, arrays: Mapping[str, np.ndarray | PackedKernel]) -> None:
    """The target is replaced at once or not at all. The same model gives the same bytes."""
    tensors, bits = {}, {}
    for name, array in arrays.items():
        if isinstance(array, PackedKernel):
            tensors[f"{name}.words"], bits[name] = np.ascontiguousarray(array.words), array.levels.bits
            tensors[f"{name}.levels"] = np.hstack([array.levels.first, array.levels.scale])
        else:
            tensors[name] = np.ascontiguousarray(array, np.float32)
    fields = description.model_dump(exclude_defaults=True)
    if description.architecture:  # with every field, so that the file does not depend on today's defaults
        fields["architecture"] = description.architecture.model_dump()
    data = sealed({"version": description.version, **fields, "bits": bits}, tensors)
    with atomic_write(target) as file:
        file.write(data)


def sealed(fields: dict[str, Any], tensors: dict[str, np.ndarray]) -> bytes:
    """The file's bytes. Its checksum is that of the same bytes with zeros in the checksum's place."""
    data = safetensors.numpy.save(tensors, {_KEY: json.dumps({"sha256": _BLANK, **fields}, separators=(",", ":"))})
    return data.replace(_BLANK.encode(), hashlib.sha256(data).hexdigest().encode(), 1)


def is_ours(path: Path) -> bool:
    """Whether it starts as `write_packed` starts a file, whatever has become of the rest."""
    with path.open("rb") as file:
        return file.read(64)[8:].startswith(b'{"__metadata__":{"%s"' % _KEY.encode())


class PackedFile:
    """A packed model's bytes, which have passed their checksum."""

    def __init__(self, path: Path) -> None:
        with open_model_file(path) as file:
            if os.fstat(file.fileno()).st_size > MAX_BYTES:
                raise ModelError(f"{path} is too large for a packed model: the limit is {MAX_BYTES >> 30} GiB")
            self._data = file.read()
        self.path = path
        self.description = _checked(path, self._data)

    def definition(self) -> Cfg | Architecture:
        own = self.description
        if own.architecture:
            return own.architecture
        if own.cfg is None:
            raise ModelError(f"{self.path} is no valid packed model: it has no cfg")
        trees = {mention: parse_tree(text, f"{self.path}, tree") for mention, text in own.trees.items()}
        return replace(parse_cfg(own.cfg, str(self.path), trees.get), class_map=own.map)

    def read_weights(self, layout: Network) -> Weights:
        return _unpack(self.path, self.description, self._data, layout.records)


def _unpack(path: Path, description: Description, data: bytes, records: Sequence[Record]) -> Weights:
    with _as_damage(path):
        tensors = safetensors.numpy.load(data)
    arrays, kernels = neutral_statistics(records), {}

    def take(name: str, dtype: type, shape: tuple[int, ...]) -> np.ndarray:
        if name not in tensors or (tensors[name].dtype, tensors[name].shape) != (dtype, shape):
            raise ModelError(
                f"{path} has no tensor {name} of the shape {shape}. It was packed for another cfg or input size."
            )
        return tensors.pop(name)

    for record in records:
        if record.name in arrays:
            continue
        if record.role in ("kernel", "matrix") and (bits := description.bits.get(record.name)):
            shape = _filters_first(record)
            columns, rows = math.prod(shape[:-3]), math.prod(shape[-3:])
            words = take(f"{record.name}.words", np.uint32, (columns, words_in(rows, bits)))
            first, scale = np.hsplit(take(f"{record.name}.levels", np.float32, (columns, 2)), 2)
            kernels[record] = PackedKernel(words, Levels(bits, first, scale))
            values = from_columns(record, unpack(*kernels[record], np.empty((columns, rows), "f4")))
        else:
            values = take(record.name, np.float32, record.shape)
        if not np.isfinite(values).all():
            raise ModelError(f"{path}: the {record.role} of layer {record.layer} holds NaN or infinity")
        arrays[record.name] = values
    if spare := sorted(name for name in tensors if name[:1].isdigit()):
        raise ModelError(f"{path} was packed for another cfg: this one has no use for its tensor {spare[0]!r}")
    return Weights(path, arrays, hashlib.sha256(data).hexdigest(), kernels, _read_scales(path, tensors))


def _read_scales(path: Path, tensors: Mapping[str, np.ndarray]) -> dict[int, Scales]:
    matches = (re.fullmatch(r"int8\.([0-9]{1,9})\.(input|filters)", name) for name in tensors)
    scales = {}
    for layer in sorted({int(match[1]) for match in matches if match}):
        scale, filters = (tensors.get(f"int8.{layer}.{part}", np.empty(0)) for part in ("input", "filters"))
        if (scale.dtype, scale.shape, filters.dtype, filters.ndim) != (np.float32, (1,), np.float32, 1):
            raise ModelError(f"{path}: layer {layer} needs one float32 int8 scale for its input, and one a filter")
        if not all(((values > 0) & np.isfinite(values)).all() for values in (scale, filters)):
            raise ModelError(f"{path}: the int8 scales of layer {layer} must be finite and above 0")
        scales[layer] = Scales(float(scale[0]), filters)
    return scales


def with_quantization(graph: Graph, stored: Weights) -> Graph:
    """The graph that was built from `stored.arrays`, with the file's int8 scales and packed kernels."""
    nodes, calibration = layer_convolutions(graph), {}
    for layer, scales in stored.scales.items():
        index = nodes.get(layer, 0)
        if not can_be_int8(graph, index) or len(scales.filters) != graph.nodes[index].shape.channels:
            raise ModelError(f"{stored.path} was packed for another cfg: its int8 scales do not fit layer {layer}")
        calibration[index] = scales
    return replace(graph, calibration=calibration, packed=packed_convolutions(graph, stored.arrays, stored.kernels))


def packed_convolutions(graph: Graph, arrays: Arrays, kernels: Mapping[Record, PackedKernel]) -> dict[Op, PackedKernel]:
    """Those whose weights are a packed kernel's just as it unpacks: not mirrored, binarised or scaled afterwards."""
    convolutions = {index: node.op for index, node in enumerate(graph.nodes) if isinstance(node.op, Conv)}
    nodes, unchanged = layer_convolutions(graph), {}
    for record, kernel in kernels.items():
        op = convolutions.get(nodes.get(record.layer, 0))
        if op and np.array_equal(op.weights.reshape(len(op.weights), -1), as_columns(record, arrays[record.name])):
            unchanged[id(op.weights)] = kernel  # layers that share weights have the very same array
    return {op: unchanged[id(op.weights)] for op in convolutions.values() if id(op.weights) in unchanged}


@contextmanager
def _as_damage(path: Path) -> Iterator[None]:
    try:
        yield
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError, SafetensorError):
        raise ModelError(f"{path} is damaged: its header cannot be read. Copy it or make it again.") from None


def _checked(path: Path, data: bytes) -> Description:
    """Nothing in a file is used before all of it has passed its checksum."""
    header_end = 8 + int.from_bytes(data[:8], "little")
    if len(data) < header_end:
        raise ModelError(f"{path} is cut short or damaged: it ends within its header. Copy it or make it again.")
    with _as_damage(path):
        header = json.loads(data[8:header_end])
        if _KEY not in (metadata := header.pop("__metadata__", {})):
            raise ModelError(f"{path} is a safetensors file, but not a model that `darkserve quantize` wrote")
        fields = json.loads(metadata[_KEY])
        if fields["version"] > VERSION:
            raise ModelError(
                f"{path} has format version {fields['version']}, and this darkserve reads up to {VERSION}. "
                "Upgrade darkserve."
            )
        length = header_end + max((tensor["data_offsets"][1] for tensor in header.values()), default=0)
        checksum = fields["sha256"].encode()
    if len(data) < length:
        raise ModelError(f"{path} is cut short: it has {len(data)} of {length} bytes. Copy it or make it again.")
    digest = hashlib.sha256(data[:header_end].replace(checksum, _BLANK.encode(), 1))
    digest.update(memoryview(data)[header_end:])
    if digest.hexdigest().encode() != checksum:
        raise ModelError(f"{path} is damaged or altered: its checksum does not match. Copy it or make it again.")
    try:
        return Description.model_validate_json(json.dumps(fields))
    except ValidationError as error:
        raise ModelError(f"{path} is no valid packed model: its {error.errors()[0]['loc'][0]} is wrong") from None
