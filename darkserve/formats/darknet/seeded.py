"""Stand-in weights for any cfg, for timing and testing where no trained ones are at hand.

Kernels are random. A tiny sample of pixels goes through the graph, and each kernel is scaled so that its output
has a fixed spread; activations then neither vanish nor overflow fp16, however deep the network.
"""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from darkserve.formats.darknet.cfg import Cfg, read_cfg
from darkserve.formats.darknet.network import build_network
from darkserve.formats.darknet.weights import write_weights
from darkserve.formats.network import Network, Size
from darkserve.formats.records import Arrays, Record
from darkserve.graph.activations import activate
from darkserve.graph.graph import Graph, Node
from darkserve.graph.heads import AnchorHead, GridHead, Head
from darkserve.graph.ops import Constant, Conv, Gather, Local, Pool, Shape, Softmax, Upsample

_SAMPLE_SIDE = 4
# Near 0, swish and its kin pass small signals on more weakly than large ones, so any drift in scale feeds itself.
_SPREADS = {"swish": 4.0, "mish": 4.0, "gelu": 4.0, "hard_mish": 4.0}
_RANGES = {"bias": (-0.1, 0.1), "mean": (-0.1, 0.1), "scale": (0.8, 1.2), "variance": (0.8, 1.2), "mix": (0.3, 0.7)}


@dataclass(frozen=True, eq=False)
class SeededWeights:
    cfg: Cfg
    size: Size | None
    layout: Network  # the shapes alone
    arrays: Arrays

    def network(self) -> Network:
        return build_network(self.cfg, self.arrays, size=self.size)

    def write(self, target: Path) -> None:
        write_weights(target, self.layout.records, self.arrays)

    def shifted(self, objectness: float = 0.0, classes: float | np.ndarray = 0.0) -> "SeededWeights":
        """With these added to the biases that feed each head. `classes` is one number, or one for each class."""
        graph, arrays = self.layout.graph, dict(self.arrays)
        for head, value in zip(graph.detector.heads if graph.detector else (), graph.outputs, strict=False):
            name, shift = f"{graph.nodes[value].layer}.bias", _bias_shift(head, objectness, classes)
            if name in arrays and arrays[name].shape == shift.shape:
                arrays[name] = arrays[name] + shift
        return replace(self, arrays=arrays)


def seeded_weights(cfg: Path | Cfg, seed: int = 0, *, size: Size | None = None) -> SeededWeights:
    parsed = cfg if isinstance(cfg, Cfg) else read_cfg(cfg)
    layout, rng = build_network(parsed, None, size=size), np.random.default_rng(seed)
    arrays = {record.name: _draw(record, rng) for record in layout.records}
    _calibrate(build_network(parsed, arrays, size=size).graph, arrays, rng)
    return SeededWeights(parsed, size, layout, arrays)


def seeded_network(cfg: Path | Cfg, seed: int = 0, *, size: Size | None = None) -> Network:
    return seeded_weights(cfg, seed, size=size).network()


def _bias_shift(head: Head, objectness: float, classes: float | np.ndarray) -> np.ndarray:
    scores = np.broadcast_to(classes, head.classes)
    if isinstance(head, AnchorHead):
        parts = [np.zeros(head.objectness_entry), np.full(1, objectness), scores] * len(head.anchors)
    else:
        assert isinstance(head, GridHead)
        boxes = head.side**2 * head.boxes
        parts = [np.tile(scores, head.side**2), np.full(boxes, objectness), np.zeros(4 * boxes)]
    return np.concatenate(parts).astype(np.float32)


def _draw(record: Record, rng: np.random.Generator) -> np.ndarray:
    low, high = _RANGES.get(record.role, (-1.0, 1.0))
    values = rng.random(record.shape, np.float32)
    values *= high - low
    values += low
    return values


def _calibrate(graph: Graph, arrays: dict[str, np.ndarray], rng: np.random.Generator) -> None:
    """Scale the kernels in `arrays`, from which the graph was built."""
    unscaled = {int(name.split(".")[0]): array for name, array in arrays.items() if name.endswith(("kernel", "matrix"))}
    gains: dict[int, np.float32] = {}  # by the identity of a folded kernel, which layers may share
    samples = [rng.random((1, graph.input_shape.channels, _SAMPLE_SIDE, _SAMPLE_SIDE), np.float32)]
    for node in graph.nodes[1:]:
        op, inputs, source = node.op, [samples[value] for value in node.inputs], graph.nodes[node.inputs[0]].shape
        if not isinstance(op, Conv | Local):
            samples.append(_sample(node, source, inputs))
            continue
        products = _products(op, source, node.shape, inputs[0])
        if node.layer in unscaled:
            gain = _SPREADS.get(op.activation, 1.0) / max(np.sqrt(np.mean(products**2)), np.float32(1e-3))
            kernel = unscaled.pop(node.layer)
            kernel *= gain
            gains[id(op.weights)] = np.float32(1) if np.may_share_memory(kernel, op.weights) else gain
        else:
            gain = gains.get(id(op.weights), np.float32(1))
        bias = op.bias.reshape(len(op.bias), -1)[:, :1, None]
        samples.append(activate(op.activation, gain * products + bias))


def _products(op: Conv | Local, source: Shape, out: Shape, x: np.ndarray) -> np.ndarray:
    """The sample, wrapped round as if it tiled the map, times the kernel."""
    kernel, groups = (op.weights, op.groups) if isinstance(op, Conv) else (op.weights[0], 1)
    tiled = np.pad(x, ((0, 0), (0, 0), (0, kernel.shape[2] - 1), (0, kernel.shape[3] - 1)), "wrap")
    products = Conv(kernel, np.zeros(len(kernel), np.float32), groups=groups).run(tiled)
    if isinstance(op, Conv):  # the real map has a zero border, which matters once it is small
        for axis in (0, 1):
            taps = np.arange(op.size[axis]) * op.dilation - op.padding[axis]
            cells = np.arange(out[1 + axis])[:, None] * op.stride[axis] + taps
            products *= float(np.mean((cells >= 0) & (cells < source[1 + axis]))) ** 0.5
    return products


def _sample(node: Node, source: Shape, inputs: list[np.ndarray]) -> np.ndarray:
    """What an operation without a kernel makes of the sample, which keeps its size."""
    op, x, shape = node.op, inputs[0], (1, node.shape.channels, _SAMPLE_SIDE, _SAMPLE_SIDE)
    match op:
        case Upsample():
            return x
        case Pool():
            size = min(op.size[0], _SAMPLE_SIDE), min(op.size[1], _SAMPLE_SIDE)
            return Pool(op.kind, size).run(np.pad(x, ((0, 0), (0, 0), (0, size[0] - 1), (0, size[1] - 1)), "wrap"))
        case Gather():
            return x[:, op.index.max(axis=(1, 2)).clip(0) // (source.height * source.width)]
        case Constant():
            return np.broadcast_to(op.values[:, :1, :1], shape)
        case Softmax():
            return np.broadcast_to(np.float32(len(op.starts) / source.size), shape)
    return op.run(*inputs)
