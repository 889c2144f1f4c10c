"""Each operation of the graph in ONNX's operators."""

from collections.abc import Sequence
from functools import singledispatch

import numpy as np

from darkserve.engines.onnx import winograd
from darkserve.engines.onnx.activations import activate, mish_of_negated
from darkserve.engines.onnx.builder import Builder, Value
from darkserve.graph import ops
from darkserve.graph.graph import Graph
from darkserve.graph.ops import Shape

Values = Sequence[Value]
Shapes = Sequence[Shape]


def add_network(builder: Builder, graph: Graph) -> list[Value]:
    """The graph's outputs, from the builder's input."""
    values = [builder.input]
    for node in graph.nodes[1:]:
        builder.scope = f"layer_{node.layer}"
        values.append(_lower(node.op, [values[k] for k in node.inputs], [graph.nodes[k].shape for k in node.inputs]))
    return [values[k] for k in graph.outputs]


def softmax_of_runs(rows: Value, starts: np.ndarray, length: int, outer: Sequence[int] = ()) -> Value:
    """Over the last axis of (batch, *outer, length). Runs of equal length share one Softmax."""
    lengths, axis = np.diff(starts, append=length), len(outer) + 1
    if (lengths == lengths[0]).all():
        return rows.reshape(*outer, len(starts), -1).then("Softmax", axis=-1).reshape(*outer, length)
    tables = [starts[lengths == run][:, None] + np.arange(run) for run in np.unique(lengths)]
    parts = [rows.take(table, axis).then("Softmax", axis=-1).reshape(*outer, table.size) for table in tables]
    return rows.builder.concat(parts, axis).take(np.concatenate(tables, axis=None).argsort(), axis)


def _per_channel(values: np.ndarray) -> np.ndarray:
    return values[:, None, None]


def _take_flat(x: Value, index: np.ndarray, size: int, fill: float) -> Value:
    flat = x.reshape(size)
    if (index < 0).any():
        flat = flat.then("Pad", [0, 0, 0, 1], float(fill))
    return flat.take(np.where(index < 0, size, index), axis=1)


@singledispatch
def _lower(op: ops.Op, inputs: Values, shapes: Shapes) -> Value:
    raise NotImplementedError(f"{type(op).__name__} has no ONNX form")


@_lower.register
def _constant(op: ops.Constant, inputs: Values, shapes: Shapes) -> Value:
    builder, batch = inputs[0].builder, inputs[0].then("Shape").slice(0, 1, axis=0)
    return builder.node("Expand", op.values[None], batch.then("Concat", list(op.values.shape), axis=0))


@_lower.register
def _conv(op: ops.Conv, inputs: Values, shapes: Shapes) -> Value:
    (x,), (shape,) = inputs, shapes
    negated = op.activation == "mish"  # which saves mish a pass over the map
    weights, bias = (-op.weights, -op.bias) if negated else (op.weights, op.bias)
    if x.builder.batch == 1 and not op.int8 and winograd.pays(op, shape):  # its errors would change quantized values
        sums = winograd.convolve(x, weights, bias, shape)
    else:
        geometry = {"strides": op.stride, "pads": op.padding * 2, "dilations": (op.dilation, op.dilation)}
        sums = x.then("Conv", weights, bias, kernel_shape=op.size, group=op.groups, **geometry)
    return mish_of_negated(sums) if negated else activate(op.activation, sums)


@_lower.register
def _quantize(op: ops.Quantize, inputs: Values, shapes: Shapes) -> Value:
    return (inputs[0] / op.scale).then("Round").clip(-ops.INT8_MAX - 1, ops.INT8_MAX) * op.scale


@_lower.register
def _dequantize(op: ops.Dequantize, inputs: Values, shapes: Shapes) -> Value:
    return inputs[0]


@_lower.register
def _local(op: ops.Local, inputs: Values, shapes: Shapes) -> Value:
    out, size = op.shape(), op.weights.shape[-1]
    border = ((0, 0), (op.padding, op.padding), (op.padding, op.padding))
    cells = np.pad(np.arange(shapes[0].size).reshape(shapes[0]), border, constant_values=-1)
    windows = np.lib.stride_tricks.sliding_window_view(cells, (size, size), axis=(1, 2))[:, :: op.stride, :: op.stride]
    index = windows[:, : out.height, : out.width].transpose(1, 2, 0, 3, 4).reshape(len(op.weights), 1, -1)
    kernels = op.weights.reshape(*op.weights.shape[:2], -1).transpose(0, 2, 1)
    products = _take_flat(inputs[0], index, shapes[0].size, 0).then("MatMul", kernels)
    return activate(op.activation, products.then("Transpose", perm=(0, 3, 1, 2)).reshape(*out) + op.bias)


@_lower.register
def _pool(op: ops.Pool, inputs: Values, shapes: Shapes) -> Value:
    (x,), kind = inputs, "MaxPool" if op.kind == "max" else "AveragePool"
    if op.size == shapes[0][1:] and op.padding == (0, 0):
        return x.then(f"Global{kind}")
    # Only as much border as the last window needs: ONNX Runtime refuses one as wide as a window.
    ends = (np.array(op.shape(*shapes)[1:]) - 1) * op.stride + op.size - op.before
    after = (ends - shapes[0][1:]).clip(min=0).tolist()
    return x.then(kind, kernel_shape=op.size, strides=op.stride, pads=(*op.before, *after))


@_lower.register
def _concat(op: ops.Concat, inputs: Values, shapes: Shapes) -> Value:
    return inputs[0].builder.concat(inputs)


@_lower.register
def _slice(op: ops.Slice, inputs: Values, shapes: Shapes) -> Value:
    return inputs[0].slice(op.start, op.stop)


@_lower.register
def _add(op: ops.Add, inputs: Values, shapes: Shapes) -> Value:
    channels, terms = shapes[0].channels, []
    for k, (x, shape) in enumerate(zip(inputs, shapes, strict=True)):
        if shape.channels > channels:
            x = x.slice(0, channels)
        elif shape.channels < channels:
            x = x.then("Pad", [0, 0, 0, 0, 0, channels - shape.channels, 0, 0])
        terms.append(x if op.weights is None else x * _per_channel(op.weights[k]))
    total = sum(terms[1:], terms[0])
    return activate(op.activation, total if op.bias is None else total + _per_channel(op.bias))


@_lower.register
def _multiply(op: ops.Multiply, inputs: Values, shapes: Shapes) -> Value:
    return activate(op.activation, inputs[0] * inputs[1])


@_lower.register
def _upsample(op: ops.Upsample, inputs: Values, shapes: Shapes) -> Value:
    scales = np.array([1, 1, op.factor, op.factor], np.float32)
    return inputs[0].then(
        "Resize", None, scales, mode="nearest", nearest_mode="floor", coordinate_transformation_mode="asymmetric"
    )


@_lower.register
def _gather(op: ops.Gather, inputs: Values, shapes: Shapes) -> Value:
    if np.array_equal(op.index.ravel(), np.arange(shapes[0].size)):
        return inputs[0].reshape(*op.index.shape)
    return _take_flat(inputs[0], op.index, shapes[0].size, op.fill)


@_lower.register
def _channel_norm(op: ops.ChannelNorm, inputs: Values, shapes: Shapes) -> Value:
    (x,) = inputs
    if op.kind == "l2":
        return x / (x.then("ReduceL2", axes=[1]) + op.epsilon)
    if op.kind == "softmax":
        x = x - x.then("ReduceMax", axes=[1])
    terms = x.then("Relu" if op.kind == "relu" else "Exp")
    return terms / (terms.then("ReduceSum", [1]) + op.epsilon)


@_lower.register
def _response_norm(op: ops.ResponseNorm, inputs: Values, shapes: Shapes) -> Value:
    (x,), channels = inputs, np.arange(shapes[0].channels)
    offsets = channels - channels[:, None]
    band = ((offsets >= -((op.size - 1) // 2)) & (offsets <= op.size // 2)).astype(np.float32)
    band -= channels == op.size // 2
    sums = (x * x).then("Conv", band[:, :, None, None], kernel_shape=(1, 1))
    return x * (op.kappa + op.alpha * sums).then("Pow", -op.beta)


@_lower.register
def _attention(op: ops.Attention, inputs: Values, shapes: Shapes) -> Value:
    queries, keys, values = (
        x.reshape(op.heads, shape.channels // op.heads, op.areas, -1) for x, shape in zip(inputs, shapes, strict=True)
    )
    by_token = (0, 1, 3, 4, 2)
    by_channel = (0, 1, 3, 2, 4)
    logits = (
        (queries * op.scale).then("Transpose", perm=by_token).then("MatMul", keys.then("Transpose", perm=by_channel))
    )
    mixed = logits.then("Softmax", axis=-1).then("MatMul", values.then("Transpose", perm=by_token))
    return mixed.then("Transpose", perm=(0, 1, 4, 2, 3)).reshape(*shapes[2])


@_lower.register
def _softmax(op: ops.Softmax, inputs: Values, shapes: Shapes) -> Value:
    flat = inputs[0].reshape(shapes[0].size)
    scaled = flat if op.temperature == 1 else flat / op.temperature
    return softmax_of_runs(scaled, op.starts, shapes[0].size).reshape(shapes[0].size, 1, 1)
