"""The engine for machines with no GPU: ONNX Runtime, on a model that is built from the graph in memory."""

import json
import logging
import os
import re
import statistics
import tempfile
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnxruntime

from darkserve.engines.engine import KernelTime, Precision
from darkserve.engines.host import FP16_OVERFLOW, HostEngine, in_precision, moved_bytes, parameter_bytes
from darkserve.engines.onnx.builder import Builder
from darkserve.engines.onnx.network import add_network
from darkserve.errors import DeviceError
from darkserve.graph.graph import Graph, GraphBuilder
from darkserve.graph.ops import Conv, Local, Slice
from darkserve.system import forking
from darkserve.system.resources import usable_cores

log = logging.getLogger(__name__)

_INPUT = "images"
_PROFILED_RUNS = 5


class _Loaded(NamedTuple):
    session: onnxruntime.InferenceSession
    precision: Precision


def thread_count() -> int:
    """OMP_NUM_THREADS, as with Darknet; else 0, for which ONNX Runtime takes one thread for each physical core."""
    if (asked := os.environ.get("OMP_NUM_THREADS", "")).isdecimal():
        return int(asked)
    # It would count the whole machine's cores, also where taskset or a container allows only some.
    allowed = usable_cores()
    return 0 if allowed == os.cpu_count() else allowed


def split_convolutions(graph: Graph) -> Graph:
    """A convolution that is read only in separate slices becomes one convolution for each slice.

    ONNX Runtime keeps a convolution's output in blocks of channels, and would copy it out of them for a Slice.
    """
    builder = GraphBuilder(graph.nodes)
    for node, readers in zip(graph.nodes, graph.readers, strict=True):
        if not isinstance(node.op, Conv) or node.op.groups != 1 or node.op.int8:
            continue
        ops = [graph.nodes[index].op for index in readers if index < len(graph.nodes)]
        parts = [slice(op.start, op.stop) for op in ops if isinstance(op, Slice)]
        if len(parts) == len(readers) and sum(part.stop - part.start for part in parts) <= node.shape.channels:
            for index, part in zip(readers, parts, strict=True):
                op = replace(node.op, weights=node.op.weights[part], bias=node.op.bias[part])
                builder.nodes[index] = replace(node, op=op, shape=graph.nodes[index].shape)
    return builder.finish(*graph.outputs)


def _session(graph: Graph, profile_to: Path | None = None) -> onnxruntime.InferenceSession:
    builder = Builder(_INPUT, graph.input_shape, batch=1)
    outputs = zip(add_network(builder, split_convolutions(graph)), graph.output_shapes, strict=True)
    model = builder.finish({f"output_{k}": output for k, output in enumerate(outputs)})
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = thread_count()
    options.log_severity_level = 3
    # Threads that spin between layers double the time once anything else, such as decoding, wants a core.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    if profile_to:
        options.enable_profiling, options.profile_file_prefix = True, str(profile_to)
    return onnxruntime.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])


def _layer_times(graph: Graph, events: list[dict]) -> dict[int, tuple[list[str], float]]:
    runs = defaultdict(list)
    for event in events:
        if event["cat"] == "Node" and event["args"]["op_name"] != "Reshape":
            runs[event["name"], event["args"]["op_name"]].append(event["dur"] / 1000)
    layers: dict[int, tuple[list[str], float]] = {}
    layer = 0
    for (name, kind), times in runs.items():
        if match := re.match(r"(layer|output)_(\d+)", name):  # else a change of layout, for the layer before
            layer = int(match[2]) if match[1] == "layer" else graph.nodes[graph.outputs[int(match[2])]].layer
        kinds, total = layers.get(layer, ([], 0.0))
        layers[layer] = [*kinds, kind], total + statistics.median(times)
    return dict(sorted(layers.items()))


class CpuEngine(HostEngine):
    """The arithmetic is always fp32. In fp16 the weights are rounded; in int8, so are the quantized values."""

    device = "cpu"

    def __init__(self, graph: Graph, precision: Precision) -> None:
        super().__init__(graph)
        self._asked = self.precision = precision
        self._loaded: _Loaded | None = None
        self.unpark()
        forking.register(self)

    def after_fork(self) -> None:
        """The session still runs, on the calling thread alone, but freeing it would wait for the parent's threads."""
        if self._loaded:
            forking.abandon(self._loaded.session)

    @property
    def weight_bytes(self) -> int:
        return self.shadow_bytes if self._loaded else 0

    @property
    def shadow_bytes(self) -> int:
        return sum(map(parameter_bytes, self.graph.nodes))

    def run_one(self, x: np.ndarray) -> tuple[list[np.ndarray], Precision]:
        if (loaded := self._loaded) is None:
            raise DeviceError("The model is parked or closed")
        return loaded.session.run(None, {_INPUT: x}), loaded.precision

    def set_weights(self, graph: Graph) -> None:
        if self._loaded:
            self._load(graph)
        self.graph = graph

    def time_kernels(self, x: np.ndarray) -> list[KernelTime]:
        """One row for each cfg layer, from ONNX Runtime's profile. A fused layer counts with its neighbour."""
        graph = self.graph
        with tempfile.TemporaryDirectory() as folder:
            session = _session(graph, profile_to=Path(folder) / "profile")
            for _ in range(_PROFILED_RUNS):
                session.run(None, {_INPUT: x[:1]})
            events = json.loads(Path(session.end_profiling()).read_text())
        rows = []
        for layer, (kinds, milliseconds) in _layer_times(graph, events).items():
            nodes = [node for node in graph.nodes if node.layer == layer]
            flops = len(x) * sum(node.op.flops(node.shape) for node in nodes)
            moved = sum(moved_bytes(graph, node, len(x)) for node in nodes)
            rows.append(KernelTime(layer, " ".join(dict.fromkeys(kinds)), len(x) * milliseconds, flops, moved))
        return rows

    def park(self) -> None:
        self._loaded = None

    def unpark(self) -> None:
        if not self._loaded:
            self._load(self.graph)

    def _load(self, graph: Graph) -> None:
        precision = self._asked
        kernels = (node.op.weights for node in graph.nodes if isinstance(node.op, Conv | Local))
        if precision != "fp32" and any(np.abs(kernel).max() >= FP16_OVERFLOW for kernel in kernels):
            log.warning("Some weights overflow fp16, so the model runs in fp32")
            precision = "fp32"
        self._loaded = _Loaded(_session(in_precision(graph, precision)), precision)
        self.precision = precision
