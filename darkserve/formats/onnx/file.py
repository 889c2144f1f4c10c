"""From an ONNX file's bytes to a `Program`. The file is untrusted: sizes are bounded, and metadata is only parsed."""

import ast
import hashlib
import heapq
import math
import os
from dataclasses import dataclass
from graphlib import TopologicalSorter
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError

from darkserve.errors import ModelError
from darkserve.formats.network import MAX_WEIGHTS_BYTES
from darkserve.formats.onnx.program import Node, Program, blaming
from darkserve.formats.text import MAX_TEXT_BYTES, open_model_file, quoted

MAX_BYTES = 2 << 30  # protobuf's own limit
MAX_NODES = 32768
LEAST_OPSET = 11

_LEAST_GAP = 256  # bytes of zeros
_LONGEST_GAP = 1 << 20
_CUT_OFF = "is cut short or damaged, or is no ONNX file. Copy it or export it again."
_CONSTANT_TYPES = {"value_float": np.float32, "value_floats": np.float32, "value_int": np.int64, "value_ints": np.int64}

Dimensions = list[int | None]  # None where the file leaves one free


@dataclass(frozen=True)
class OnnxFile:
    program: Program
    producer: str
    metadata: dict[str, str]
    inputs: list[tuple[Dimensions, bool]]  # each one's shape, and whether it is of floats
    output_shapes: list[Dimensions]
    digest: str  # SHA-256, of any external data too
    data_files: tuple[Path, ...]

    def literal(self, key: str) -> Any:
        """A metadata value that Python's `str` wrote; None if it is missing or is anything but plain data."""
        try:
            return ast.literal_eval(self.metadata.get(key, ""))
        except (ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
            return None


def read_file(path: Path) -> tuple[onnx.ModelProto, "hashlib._Hash"]:
    with open_model_file(path) as file:
        if os.fstat(file.fileno()).st_size > MAX_BYTES:
            raise ModelError(f"{path} is too large for an ONNX file: the limit is {MAX_BYTES >> 30} GiB")
        data = file.read()
    try:
        model = onnx.load_model_from_string(data)
    except DecodeError:
        raise ModelError(f"{path} {_CUT_OFF}") from None
    if not (model.graph.node and model.graph.output and model.opset_import):  # the opsets come after the graph
        raise ModelError(f"{path} {_CUT_OFF}")
    return model, hashlib.sha256(data)


def convert(model: onnx.ModelProto, folder: Path, digest: "hashlib._Hash") -> OnnxFile:
    graph = model.graph
    if len(graph.node) > MAX_NODES:
        raise ModelError(f"it has {len(graph.node)} nodes, and the limit is {MAX_NODES}.")
    opset = max((each.version for each in model.opset_import if each.domain in ("", "ai.onnx")), default=0)
    if opset < LEAST_OPSET:
        raise ModelError(f"it has opset {opset}. Export it again with opset {LEAST_OPSET} or later.")
    tensors = _Tensors(folder, digest)
    constants = {tensor.name: tensors.array(tensor) for tensor in graph.initializer}
    inputs = [value for value in graph.input if value.name not in constants]
    nodes = []
    for proto in graph.node:
        node = _node(proto, tensors)
        if node.op == "Constant":
            with blaming(node):
                ((form, value),) = node.attributes.items()
                constants[node.outputs[0]] = value if form == "value" else np.array(value, _CONSTANT_TYPES[form])
        else:
            nodes.append(node)
    nodes = _in_order(nodes, {"", *constants, *(value.name for value in inputs)})
    floats = (onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16)
    return OnnxFile(
        Program(nodes, constants, inputs[0].name if inputs else "", [value.name for value in graph.output], opset),
        producer=str(model.producer_name),
        metadata={
            entry.key: entry.value
            for entry in model.metadata_props
            if isinstance(entry.value, str) and len(entry.value) <= MAX_TEXT_BYTES // 4
        },
        inputs=[(_dimensions(value), value.type.tensor_type.elem_type in floats) for value in inputs],
        output_shapes=list(map(_dimensions, graph.output)),
        digest=digest.hexdigest(),
        data_files=tuple(tensors.files),
    )


def _dimensions(value: onnx.ValueInfoProto) -> Dimensions:
    return [side.dim_value if side.dim_value > 0 else None for side in value.type.tensor_type.shape.dim]


def _node(proto: onnx.NodeProto, tensors: "_Tensors") -> Node:
    attributes = {}
    for attribute in proto.attribute:
        value = onnx.helper.get_attribute_value(attribute)
        if isinstance(value, onnx.TensorProto):
            value = tensors.array(value)
        attributes[attribute.name] = value.decode(errors="replace") if isinstance(value, bytes) else value
    op = proto.op_type if proto.domain in ("", "ai.onnx") else f"{proto.domain}.{proto.op_type}"
    return Node(str(op), tuple(proto.input), tuple(proto.output) or ("",), attributes, str(proto.name))


def _in_order(nodes: list[Node], given: set[str]) -> list[Node]:
    """Each node after its inputs, and else as the file has them. Converters to fp16 leave their casts at the end."""
    producers = {name: index for index, node in enumerate(nodes) for name in node.outputs if name}
    sorter: TopologicalSorter[int] = TopologicalSorter()
    for index, node in enumerate(nodes):
        sources = set(node.inputs) - given
        repeats = any(name in given or producers[name] != index for name in node.outputs if name)
        if repeats or not sources <= producers.keys():
            raise ModelError(f"{node} does not fit its inputs or outputs, so the file is damaged. Export it again.")
        sorter.add(index, *map(producers.__getitem__, sources))
    sorter.prepare()  # a cycle is a ValueError
    ready: list[int] = []
    ordered = []
    while sorter.is_active():
        for index in sorter.get_ready():
            heapq.heappush(ready, index)
        first = heapq.heappop(ready)
        ordered.append(nodes[first])
        sorter.done(first)
    return ordered


class _Tensors:
    """Reads tensors, from the ONNX file or from data files in its folder."""

    def __init__(self, folder: Path, digest: "hashlib._Hash") -> None:
        self._folder = folder
        self._digest = digest
        self._values = 0
        self.files: dict[Path, None] = {}

    def array(self, tensor: onnx.TensorProto) -> np.ndarray:
        count = math.prod(tensor.dims[:32])
        self._values += count
        if len(tensor.dims) > 8 or min(tensor.dims, default=0) < 0 or 4 * self._values > MAX_WEIGHTS_BYTES:
            raise ModelError(f"its tensors are too large: the limit is {MAX_WEIGHTS_BYTES >> 30} GiB.")
        dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type)
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            array = np.frombuffer(self._external(tensor, count * dtype.itemsize), dtype).reshape(tuple(tensor.dims))
        else:
            array = onnx.numpy_helper.to_array(tensor)
        if array.dtype.kind not in "fiub":
            raise ModelError(f"its tensor {quoted(str(tensor.name))} is of {array.dtype}. Export it in fp32 or fp16.")
        return array.astype(np.float32, copy=False) if array.dtype.kind == "f" else array

    def _external(self, tensor: onnx.TensorProto, length: int) -> bytes:
        keys = {entry.key: entry.value for entry in tensor.external_data}
        path = self._folder / keys["location"]
        if not path.resolve().is_relative_to(self._folder.resolve()):
            raise ModelError(
                f"it names the data file {quoted(keys['location'])}, which lies outside its folder and is not read. "
                "Export it as one file."
            )
        if not os.path.isfile(path):  # noqa: PTH113 (Path.is_file raises for a name that is too long)
            raise ModelError(f"its weights are in {quoted(keys['location'])}. Copy that file to the same folder.")
        self.files[path] = None
        with open_model_file(path) as file:
            file.seek(int(keys.get("offset", 0)))
            data = file.read(length)
            ends_in_zeros = len(tensor.dims) == 4 and data.endswith(bytes(_LEAST_GAP))
            # A dead filter is zeros too, but other weights follow it.
            if ends_in_zeros and not file.read(_LONGEST_GAP).strip(b"\0"):
                raise ModelError(
                    f"the weights {quoted(str(tensor.name))} in {quoted(keys['location'])} are zeros, so that file is "
                    "only partly written. Wait until its copy or download has ended, or make that again."
                )
        if len(data) < length:
            raise ModelError(f"its data file {quoted(keys['location'])} is cut short. Copy it again.")
        self._digest.update(data)
        return data
