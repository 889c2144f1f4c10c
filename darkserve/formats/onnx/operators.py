"""The ONNX operators that exporters use for constants, shapes and decoding boxes, in NumPy.

They run once, at load, and never on an image. The size of each result is bounded before it is made.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import numpy as np
import onnx

from darkserve.errors import ModelError
from darkserve.formats.onnx.program import Node, blaming, unsupported
from darkserve.graph.activations import activate, logistic

_MOST_NMS_PAIRS = 1 << 28
_USUAL_FORMS = {"batch_dims": 0, "block_size": 0, "reduction": "none"}


class Call:
    """A node with its inputs' values."""

    def __init__(self, node: Node, inputs: Sequence[Any], opset: int) -> None:
        self.node = node
        self.inputs = inputs
        self.opset = opset

    @property
    def x(self) -> Any:
        return self.inputs[0]

    def get(self, name: str, default: Any = None, *, position: int | None = None) -> Any:
        """An attribute. Later opsets have moved many to an input, at `position`."""
        if position is not None and position < len(self.inputs) and self.inputs[position] is not None:
            return self.inputs[position].tolist()
        return self.node.attributes.get(name, default)

    def axes(self) -> tuple[int, ...] | None:
        axes = self.get("axes", position=1)
        return None if axes is None else tuple(np.ravel(axes).tolist()) or None


def reshaped(shape: Sequence[int], call: Call) -> tuple[int, ...]:
    """What a Reshape or a Flatten makes of `shape`."""
    if call.node.op == "Flatten":
        axis = call.get("axis", 1)
        return math.prod(shape[:axis]), math.prod(shape[axis:])
    wanted = call.get("shape", position=1)
    sides = [shape[axis] if side == 0 and not call.get("allowzero") else side for axis, side in enumerate(wanted)]
    return np.broadcast_to(0, shape).reshape(sides).shape


def shape_of(shape: Sequence[int], call: Call) -> np.ndarray:
    return np.array(shape[call.get("start") : call.get("end")], np.int64)


def dequantize(values: np.ndarray, scale: np.ndarray, zero: np.ndarray | None, axis: int) -> np.ndarray:
    steps = values.astype(np.float32)
    if zero is not None:
        steps -= _along(zero, axis, values.ndim)
    steps *= _along(scale, axis, values.ndim)
    return steps


def _along(values: np.ndarray, axis: int, rank: int) -> np.ndarray:
    """One value, or one for each place on an axis."""
    return values.reshape(()) if values.size == 1 else values.reshape(-1, *[1] * (rank - 1 - axis % rank))


def _quantize(call: Call) -> np.ndarray:
    x, scale, zero = [*call.inputs, np.zeros((), np.uint8)][:3]
    axis = call.get("axis", 1)
    limits = np.iinfo(zero.dtype)
    steps = np.rint(x / _along(scale, axis, x.ndim)) + _along(zero, axis, x.ndim)
    return steps.clip(limits.min, limits.max).astype(zero.dtype)


def _slice(call: Call) -> np.ndarray:
    starts = call.get("starts", position=1)
    ends = call.get("ends", position=2)
    axes = call.get("axes", range(len(starts)), position=3)
    steps = call.get("steps", [1] * len(starts), position=4)
    index = [slice(None)] * call.x.ndim
    for axis, *bounds in zip(axes, starts, ends, steps, strict=True):
        index[axis] = slice(*bounds)
    return call.x[tuple(index)]


def _split(call: Call) -> list[np.ndarray]:
    axis = call.get("axis", 0)
    count = len(call.node.outputs)
    lengths = call.get("split", position=1) or [-(-call.x.shape[axis] // count)] * count
    return np.split(call.x, np.cumsum(lengths[:count])[:-1], axis)


def _cast(call: Call) -> np.ndarray:
    like = call.node.op == "CastLike"
    dtype = call.inputs[1].dtype if like else onnx.helper.tensor_dtype_to_np_dtype(call.get("to"))
    if dtype.kind not in "fiub":
        raise unsupported(call.node)
    return call.x.astype(np.float32 if dtype.kind == "f" else dtype, copy=False)


def _divide(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b  # integers round towards 0


def _softmax(call: Call) -> np.ndarray:
    axis = call.get("axis", -1 if call.opset >= 13 else 1)
    axes = axis if call.opset >= 13 else tuple(range(axis % call.x.ndim, call.x.ndim))
    terms = np.exp(call.x - call.x.max(axes, keepdims=True))
    return terms / terms.sum(axes, keepdims=True)


def _one_filter(call: Call) -> np.ndarray:
    """The only convolution that decoding has: a weighted sum of the bins."""
    x, kernel, bias = call.inputs
    if kernel.shape != (1, x.shape[1], 1, 1) or any(call.get("pads", [])) or max(call.get("strides", [1])) > 1:
        raise unsupported(call.node)
    return np.einsum("nchw,c->nhw", x, kernel.ravel())[:, None] + bias.item()


def _top(call: Call) -> list[np.ndarray]:
    axis = call.get("axis", -1)
    order = np.argsort(-call.x if call.get("largest", 1) else call.x, axis, kind="stable")
    best = order.take(range(min(call.inputs[1].item(), order.shape[axis])), axis)
    return [np.take_along_axis(call.x, best, axis), best]


def _along_axis(call: Call) -> tuple[np.ndarray, ...]:
    """NumPy's form of GatherElements' and ScatterElements' indices."""
    index = list(np.indices(call.inputs[1].shape, sparse=True))
    index[call.get("axis", 0)] = call.inputs[1]
    return tuple(index)


def _by_rows(call: Call) -> tuple[np.ndarray, ...]:
    """NumPy's form of GatherND's and ScatterND's indices."""
    return tuple(np.moveaxis(call.inputs[1], -1, 0))


def _scatter(call: Call) -> np.ndarray:
    result = call.x.copy()
    index = _by_rows(call) if call.node.op == "ScatterND" else _along_axis(call)
    result[index] = call.inputs[2]
    return result


def _pad(call: Call) -> np.ndarray:
    return np.pad(call.x, _borders(call), constant_values=call.get("value", 0, position=2))


def _borders(call: Call) -> list[list[int]]:
    if call.get("mode", "constant") != "constant" or call.get("axes", position=3):
        raise unsupported(call.node)
    return np.reshape(call.get("pads", position=1), (2, call.x.ndim)).T.tolist()


def _suppress(call: Call) -> np.ndarray:
    """NonMaxSuppression: rows of image, class and box."""
    boxes, scores = call.inputs[:2]
    limit = np.ravel(call.get("", 0, position=2))[0]
    overlap = np.ravel(call.get("", 0, position=3))[0]
    least = np.ravel(call.get("", -np.inf, position=4))[0]
    if call.get("center_point_box"):
        boxes = np.concatenate([boxes[..., :2] - boxes[..., 2:] / 2, boxes[..., :2] + boxes[..., 2:] / 2], -1)
    rows = []
    pairs = 0
    for image, class_id in np.argwhere((scores > least).any(axis=2)):
        row = scores[image, class_id]
        left = np.argsort(-row, kind="stable")[: np.count_nonzero(row > least)]
        kept = 0
        while len(left) and kept < limit:
            pairs += len(left) + 4096  # a step costs that much, however few boxes are left
            if pairs > _MOST_NMS_PAIRS:
                raise too_large(call.node)
            rows.append((image, class_id, left[0]))
            kept += 1
            left = left[1:][~(_overlaps(boxes[image, left[0]], boxes[image, left[1:]]) > overlap)]
    return np.array(rows, np.int64).reshape(-1, 3)


def _overlaps(box: np.ndarray, others: np.ndarray) -> np.ndarray:
    shared = (np.minimum(box[2:], others[:, 2:]) - np.maximum(box[:2], others[:, :2])).clip(0).prod(axis=1)
    return shared / ((box[2:] - box[:2]).prod() + (others[:, 2:] - others[:, :2]).prod(axis=1) - shared)


def _reduction(function: Callable[..., np.ndarray]) -> Callable[[Call], np.ndarray]:
    return lambda call: function(call.x, call.axes(), keepdims=bool(call.get("keepdims", 1)))


def _elementwise(function: Any, count: int) -> Callable[[Call], np.ndarray]:
    """A surplus input must not reach NumPy, which would write the result into it."""
    return lambda call: function(*call.inputs[:count])


_UNARY: dict[str, Any] = {
    "Not": np.logical_not,
    "Neg": np.negative,
    "Abs": np.abs,
    "Sign": np.sign,
    "Round": np.rint,
    "Floor": np.floor,
    "Ceil": np.ceil,
    "Sqrt": np.sqrt,
    "Reciprocal": np.reciprocal,
    "Exp": np.exp,
    "Sigmoid": logistic,
    "Relu": partial(activate, "relu"),
}
_BINARY: dict[str, Any] = {
    "Add": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "Div": _divide,
    "Equal": np.equal,
    "Greater": np.greater,
    "GreaterOrEqual": np.greater_equal,
    "Less": np.less,
    "LessOrEqual": np.less_equal,
    "And": np.logical_and,
    "Or": np.logical_or,
    "Xor": np.logical_xor,
}
_BROADCASTING: dict[str, Callable[[Call], np.ndarray]] = {
    **{name: _elementwise(function, 2) for name, function in _BINARY.items()},
    "Where": _elementwise(np.where, 3),
    "Pow": lambda call: (call.x ** call.inputs[1]).astype(call.x.dtype),
    "Max": lambda call: reduce(np.maximum, call.inputs),
    "Min": lambda call: reduce(np.minimum, call.inputs),
    "Mod": lambda call: (np.fmod if call.get("fmod") else np.mod)(call.x, call.inputs[1]),
    "Clip": lambda call: call.x.clip(call.get("min", position=1), call.get("max", position=2)),
}

# Those that only move their first input's values about.
MOVES: dict[str, Callable[[Call], Any]] = {
    "Reshape": lambda call: call.x.reshape(reshaped(call.x.shape, call)),
    "Flatten": lambda call: call.x.reshape(reshaped(call.x.shape, call)),
    "Transpose": lambda call: call.x.transpose(call.get("perm")),
    "Squeeze": lambda call: call.x.squeeze(call.axes()),
    "Unsqueeze": lambda call: np.expand_dims(call.x, call.axes() or ()),
    "Slice": _slice,
    "Split": _split,
    "Gather": lambda call: call.x.take(call.inputs[1], call.get("axis", 0)),
}

_OPERATORS: dict[str, Callable[[Call], Any]] = {
    **{name: _elementwise(function, 1) for name, function in _UNARY.items()},
    **_BROADCASTING,
    **MOVES,
    "Shape": lambda call: shape_of(call.x.shape, call),
    "Size": lambda call: np.int64(call.x.size),
    "Cast": _cast,
    "CastLike": _cast,
    "Concat": lambda call: np.concatenate(call.inputs, call.get("axis")),
    "Expand": lambda call: np.broadcast_to(call.x, _expanded(call)),
    "Tile": lambda call: np.tile(call.x, call.inputs[1]),
    "Range": lambda call: np.arange(*(value.item() for value in call.inputs), dtype=call.x.dtype),
    "ConstantOfShape": lambda call: np.full(call.x, call.get("value", np.zeros(1, np.float32)).ravel()[0]),
    "Pad": _pad,
    "Softmax": _softmax,
    "Conv": _one_filter,
    "MatMul": lambda call: call.x @ call.inputs[1],
    "ReduceMax": _reduction(np.max),
    "ReduceMin": _reduction(np.min),
    "ReduceSum": _reduction(np.sum),
    "ReduceProd": _reduction(np.prod),
    "ArgMax": lambda call: call.x.argmax(call.get("axis", 0), keepdims=bool(call.get("keepdims", 1))),
    "TopK": _top,
    "NonZero": lambda call: np.array(np.nonzero(call.x), np.int64),
    "GatherElements": lambda call: call.x[_along_axis(call)],
    "ScatterElements": _scatter,
    "GatherND": lambda call: call.x[_by_rows(call)],
    "ScatterND": _scatter,
    "NonMaxSuppression": _suppress,
    "QuantizeLinear": _quantize,
    "DequantizeLinear": lambda call: dequantize(call.x, call.inputs[1], [*call.inputs, None][2], call.get("axis", 1)),
}


def _expanded(call: Call) -> tuple[int, ...]:
    return np.broadcast_shapes(call.x.shape, tuple(call.inputs[1].tolist()))


def _cost(call: Call) -> float:
    """At least the number of values that the call makes."""
    given = [value for value in call.inputs if value is not None]
    x = call.x
    match call.node.op:
        case op if op in _BROADCASTING:
            return math.prod(np.broadcast_shapes(*(value.shape for value in given)))
        case "Expand":
            return math.prod(_expanded(call))
        case "Tile":
            return x.size * math.prod(given[1].tolist())
        case "Range":
            return abs((given[1].item() - x.item()) / given[2].item())
        case "ConstantOfShape":
            return math.prod(x.tolist())
        case "Pad":
            return math.prod(side + sum(border) for side, border in zip(x.shape, _borders(call), strict=True))
        case "Gather":
            return x.size // max(x.shape[call.get("axis", 0)], 1) * given[1].size
        case "GatherND" | "ScatterND":
            return max(x.size, math.prod(given[1].shape[:-1]) * math.prod(x.shape[given[1].shape[-1] :]))
        case "MatMul":
            stacks = math.prod(np.broadcast_shapes(x.shape[:-2], given[1].shape[:-2]))
            return stacks * math.prod(x.shape[-2:]) * (given[1].shape[-1] if given[1].ndim > 1 else 1)
        case "NonZero":
            return x.size * x.ndim
    return sum(value.size for value in given)


def too_large(node: Node) -> ModelError:
    return ModelError(f"{node} would take more memory or time than any YOLO's does, so the file is not read.")


class Evaluator:
    """Runs nodes, until one would make more than `largest` values, or all together more than `total`."""

    def __init__(self, opset: int, largest: int, total: int) -> None:
        self._opset = opset
        self._largest = largest
        self._left = total

    def spend(self, node: Node, values: float) -> None:
        """Counts values that are made on a node's behalf."""
        if not values <= min(self._largest, self._left):
            raise too_large(node)
        self._left -= int(values)

    def run(self, node: Node, inputs: Sequence[np.ndarray | None]) -> list[np.ndarray]:
        other_form = any(node.attributes.get(name, usual) != usual for name, usual in _USUAL_FORMS.items())
        if node.op not in _OPERATORS or other_form:
            raise unsupported(node)
        call = Call(node, inputs, self._opset)
        with blaming(node):
            if not _cost(call) <= self._largest:
                raise too_large(node)
            result = _OPERATORS[node.op](call)
            results = [np.asarray(value) for value in (result if isinstance(result, list) else [result])]
            if len(results) != len(node.outputs):
                raise unsupported(node)
            is_view = node.op in MOVES and np.may_share_memory(results[0], call.x)
            self.spend(node, 0 if is_view else max(value.size for value in results))
        return results
