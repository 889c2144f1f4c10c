"""From a file's nodes to layers, up to its last convolutions.

Nodes are taken in order. One that is no layer is left to the tail, which decodes boxes, and so is all that follows from
it. That is an error only if a convolution comes later.
"""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from darkserve.formats import architecture as specs
from darkserve.formats.architecture import IMAGE, Activation
from darkserve.formats.onnx.layers import Layers
from darkserve.formats.onnx.operators import MOVES, Call, Evaluator, reshaped, shape_of
from darkserve.formats.onnx.program import Node, Program, blaming, unsupported
from darkserve.formats.onnx.simplify import per_channel
from darkserve.formats.onnx.views import Affinities, View, heads_of, sampling_of
from darkserve.graph.ops import Shape

_MOST_CONSTANTS = 1 << 25  # values that depend only on shapes
_LARGEST_VIEW = 1 << 26
_MOST_INDICES = 1 << 29
_LEAKS: dict[float, Activation] = {0.1: "leaky", 0.01: "relie"}


class _NoLayerError(Exception):
    """The node is not part of the body."""


@dataclass(frozen=True)
class _Stack:
    """Maps that lie side by side on a new first axis, to be summed."""

    layers: tuple[int, ...]


def _require(condition: object) -> None:
    if not condition:
        raise _NoLayerError


class Body:
    """Finds the layers. It adds the values that depend only on shapes to the program's constants."""

    def __init__(self, program: Program, input_shape: Shape, batch: int) -> None:
        self.layers = Layers(input_shape)
        self.convolved: dict[str, int] = {}  # the values that a convolution gives, with its layer
        self.shapes: dict[str, tuple[int, ...]] = {}  # of those, for the file's batch
        self._program = program
        self._batch = batch
        self._readers = program.readers(program.nodes)
        self._constants = Evaluator(program.opset, _MOST_CONSTANTS, _MOST_CONSTANTS)
        self._indices = Evaluator(program.opset, _LARGEST_VIEW, _MOST_INDICES)
        self._values: dict[str, Any] = {program.input: self.layers.view(IMAGE)}
        self._unshared: set[str] = set()  # the values that a layer gives first, and that one node reads
        self._causes: dict[str, Node] = {}  # for each value of the tail, the first node on its way that is no layer
        remaining = Counter(name for node in program.nodes for name in node.inputs)
        for node in program.nodes:
            with blaming(node):
                self._visit(node)
            remaining.subtract(node.inputs)
            for name in node.inputs:
                if not remaining[name]:
                    self._values.pop(name, None)  # its indices may be large

    def _visit(self, node: Node) -> None:
        constants = self._program.constants
        inputs = [self._values.get(name, constants.get(name)) for name in node.inputs]
        call = Call(node, inputs, self._program.opset)
        cause = next((self._causes[name] for name in node.inputs if name in self._causes), None)
        if cause:
            self._leave(call, cause)
        elif all(name in constants for name in node.inputs if name):
            constants.update(zip(node.outputs, self._constants.run(node, inputs), strict=True))
        elif node.op == "Shape" and isinstance(call.x, View | Affinities):
            constants[node.outputs[0]] = shape_of(self._batched(call.x.shape), call)
        else:
            self._lower(call)

    def _lower(self, call: Call) -> None:
        node = call.node
        first_new = len(self.layers.specs)
        if node.op not in MOVES:  # it may compare all of their indices
            for view in call.inputs:
                if isinstance(view, View) and view.index is not None:
                    self._indices.spend(node, view.index.size // 4)
        try:
            _require(node.op in _LOWERINGS)
            result = _LOWERINGS[node.op](self, call)
            results = result if isinstance(result, list) else [result]
            _require(len(results) == len(node.outputs))
        except _NoLayerError:
            self._leave(call, node)
            return
        self._values.update(zip(node.outputs, results, strict=True))
        is_new = isinstance(result, View) and result.index is None and result.layer >= first_new
        if is_new and self._readers[node.outputs[0]] == 1:
            self._unshared.add(node.outputs[0])

    def _leave(self, call: Call, cause: Node) -> None:
        """Leaves a node to the tail, whose only convolution has one filter."""
        if call.node.op == "Conv" and (cause is call.node or np.shape(call.inputs[1])[:1] != (1,)):
            raise unsupported(cause)
        self._causes.update(dict.fromkeys(filter(None, call.node.outputs), cause))

    def _batched(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """Views are of one image. The file's batch is part of their first axis."""
        return (shape[0] * self._batch, *shape[1:])

    def _reshaped(self, shape: tuple[int, ...], call: Call) -> tuple[int, ...]:
        target = reshaped(self._batched(shape), call)
        _require(target and target[0] % self._batch == 0)
        return (target[0] // self._batch, *target[1:])

    def _layer(self, value: Any) -> int:
        _require(isinstance(value, View) and value.layer != IMAGE)  # only a convolution may read the image
        layer = self.layers.layer_of(value)
        if layer is None:
            raise _NoLayerError
        return layer

    def _indexed(self, node: Node, value: Any) -> View:
        _require(isinstance(value, View))
        if value.index is None:
            self._indices.spend(node, value.source.size)
        return replace(value, index=value.indices())

    def _note_convolved(self, node: Node, view: View, shape: tuple[int, ...]) -> None:
        self.convolved[node.outputs[0]] = view.layer
        self.shapes[node.outputs[0]] = self._batched(shape)

    def convolution(self, call: Call) -> View:
        _require(len(call.inputs) == 3 and isinstance(call.x, View) and isinstance(call.inputs[1], np.ndarray))
        view, kernel, bias = call.inputs
        top, left, bottom, right = self._pads(call)
        dilation, across = call.get("dilations", (1, 1))
        _require(kernel.ndim == 4 and (top, left) == (bottom, right) and dilation == across)
        groups = call.get("group", 1)
        stride = np.array(call.get("strides", (1, 1)))
        padding = np.array([top, left])
        if kernel.shape[1] * groups != view.shape[1]:
            raise ValueError("the kernel does not fit the map")
        if view.layer == IMAGE and view.index is None:
            _require(view.scale == 1)
            source = IMAGE
        elif view.index is not None and (sampling := sampling_of(view)) and sampling.step > 1:
            # Focus: the pixels of each block lie in channels. One wider kernel over the blocks does the same.
            _require(view.scale == 1 and groups == dilation == 1)
            step = sampling.step
            self._indices.spend(call.node, kernel.size // kernel.shape[1] * view.source.channels * step * step)
            wide = np.zeros((len(kernel), view.source.channels, kernel.shape[2], step, kernel.shape[3], step), "f4")
            for k, (channel, row, column) in enumerate(zip(*sampling[:3], strict=True)):
                wide[:, channel, :, row, :, column] += kernel[:, k]
            kernel = wide.reshape(*wide.shape[:2], kernel.shape[2] * step, kernel.shape[3] * step)
            stride *= step
            padding *= step
            source = view.layer
        else:
            source = self._layer(view)
        spec = specs.Convolution(
            inputs=(source,),
            filters=len(kernel),
            size=kernel.shape[2:],
            stride=stride.tolist(),
            padding=padding.tolist(),
            dilation=dilation,
            groups=groups,
        )
        result = self.layers.add(spec, kernel=kernel, bias=bias)
        self._note_convolved(call.node, result, result.shape)
        return result

    def linear(self, call: Call) -> View:
        """A classifier's last layer, on a pooled map."""
        _require(len(call.inputs) == 3 and isinstance(call.inputs[1], np.ndarray))
        view, kernel, bias = call.inputs
        _require(isinstance(view, View) and view.source[1:] == (1, 1) and view.shape == (1, kernel.shape[1]))
        source = self._layer(replace(view, index=view.indices()[..., None, None]))
        spec = specs.Convolution(inputs=(source,), filters=len(kernel))
        result = self.layers.add(spec, kernel=kernel[..., None, None], bias=bias)
        self._note_convolved(call.node, result, (1, len(kernel)))
        return replace(result, index=result.indices()[..., 0, 0])

    def activation(self, call: Call) -> View:
        node = call.node
        names: dict[str, Activation] = {"Swish": "swish", "Relu": "relu", "Sigmoid": "logistic"}
        name = _LEAKS.get(round(call.get("alpha", 0.01), 6)) if node.op == "LeakyRelu" else names[node.op]
        if name is None or (node.op == "Swish" and call.get("alpha", 1) != 1):
            raise _NoLayerError
        layer = self._layer(call.x)
        # A Sigmoid may be the tail's first step, and the cut lies before that.
        if name == "logistic" or node.inputs[0] not in self._unshared or not self.layers.activate(layer, name):
            return self.layers.add(specs.Sum(inputs=(layer,), activation=name))
        if self.convolved.pop(node.inputs[0], None) is not None:
            self._note_convolved(node, call.x, call.x.shape)
        return call.x

    def add(self, call: Call) -> View:
        return self.layers.add(specs.Sum(inputs=self._alike(call.inputs)))

    def _alike(self, values: Any, first_axis: int = 1) -> tuple[int, ...]:
        """The layers of maps whose shapes agree from an axis on."""
        _require(all(isinstance(value, View) for value in values))
        _require(len({value.shape[first_axis:] for value in values}) == 1)
        return tuple(map(self._layer, values))

    def multiply(self, call: Call) -> View | Affinities:
        x, factor = call.inputs
        if isinstance(x, np.ndarray):
            _require(call.node.op == "Mul")
            factor, x = call.inputs
        if not isinstance(factor, np.ndarray):
            _require(call.node.op == "Mul")
            return self.layers.add(specs.Plain(kind="multiply", inputs=self._alike(call.inputs)))
        _require(isinstance(x, View | Affinities))
        factor = factor if call.node.op == "Mul" else 1 / factor
        if factor.size == 1 and factor.ndim <= len(x.shape):
            _require(isinstance(x, View) or not x.normalised)
            return replace(x, scale=x.scale * factor.item())
        layer = self._layer(x)
        gains = per_channel(factor, x.shape[1], 4)
        if gains is None:
            raise _NoLayerError
        return self.layers.scale(layer, gains)

    def concat(self, call: Call) -> View | _Stack:
        views = call.inputs
        _require(all(isinstance(view, View) for view in views))
        axis = call.get("axis") % len(call.x.shape)
        if axis == 0 and all(len(view.shape) == 5 and view.shape[0] == 1 for view in views):
            return _Stack(self._alike([replace(view, index=view.index[0]) for view in views]))
        if axis == 1 and all(view.shape[2:] == view.source[1:] for view in views):
            return self.layers.add(specs.Plain(kind="concat", inputs=self._alike(views, 2)))
        _require(len({(view.layer, view.scale) for view in views}) == 1)
        (index,) = self._indices.run(call.node, [self._indexed(call.node, view).index for view in views])
        return replace(call.x, index=index)

    def reduce(self, call: Call) -> View:
        if call.node.op == "ReduceSum":
            _require(isinstance(call.x, _Stack) and call.axes() == (0,) and not call.get("keepdims", 1))
            return self.layers.add(specs.Sum(inputs=call.x.layers))
        _require(call.node.op == "GlobalAveragePool" or {axis % 4 for axis in call.axes() or ()} == {2, 3})
        means = self.layers.add(specs.Pooling(kind="mean_pool", inputs=(self._layer(call.x),)))
        return means if call.get("keepdims", 1) else replace(means, index=means.indices()[..., 0, 0])

    def pool(self, call: Call) -> View:
        layer = self._layer(call.x)
        top, left, bottom, right = self._pads(call)
        stride = call.get("strides", [1, 1])
        _require(bottom - top in (0, 1) and right - left in (0, 1) and max(call.get("dilations", [1])) == 1)
        _require(not call.get("ceil_mode") or max(stride) == 1)
        _require(not (call.get("count_include_pad") and (bottom or right)))
        spec = specs.Pooling(
            kind="max_pool" if call.node.op == "MaxPool" else "mean_pool",
            inputs=(layer,),
            size=call.node.attributes["kernel_shape"],
            stride=stride,
            padding=(top + bottom, left + right),
        )
        return self.layers.add(spec)

    def _pads(self, call: Call) -> list[int]:
        pads = call.get("pads", [0] * 4)
        _require(call.get("auto_pad", "NOTSET") in ("NOTSET", "VALID") and len(pads) == 4)
        return pads

    def resize(self, call: Call) -> View:
        """Only one that repeats each pixel a whole number of times."""
        layer = self._layer(call.x)
        _require(call.get("mode", "nearest") == "nearest")
        _require(all(value is None or isinstance(value, np.ndarray) for value in call.inputs[1:]))
        axes = call.get("axes", range(4))
        shape = np.array(self._batched(call.x.shape))
        factors = np.ones(4)
        sizes = call.get("sizes", position=3)
        factors[axes] = sizes / shape[axes] if sizes else call.get("scales", position=2)
        factor = int(factors[2])
        _require(factor >= 1 and factors.tolist() == [1, 1, factor, factor])
        if factor == 1:
            return self.layers.view(layer)
        grid = call.get("coordinate_transformation_mode", "half_pixel")
        rounding = call.get("nearest_mode", "round_prefer_floor")
        if grid == "asymmetric":
            _require(rounding == "floor" or (rounding == "round_prefer_floor" and factor == 2))
        else:
            _require(grid in ("half_pixel", "pytorch_half_pixel") and rounding.startswith("round"))
        return self.layers.add(specs.Upsampling(inputs=(layer,), factor=factor))

    def move(self, call: Call) -> list[View] | Affinities:
        node = call.node
        _require(all(value is None or isinstance(value, np.ndarray) for value in call.inputs[1:]))
        if isinstance(call.x, Affinities):
            return self._move_affinities(call)
        view = self._indexed(node, call.x)
        inputs = [view.index, *call.inputs[1:]]
        if node.op in ("Reshape", "Flatten"):
            node = replace(node, op="Reshape", attributes={})
            inputs = [view.index, np.array(self._reshaped(view.shape, call))]
        elif node.op in ("Gather", "Split", "Slice") and self._batch > 1:
            axes = call.get("axes", [0], position=3) if node.op == "Slice" else [call.get("axis", 0)]
            _require(all(axis % len(view.shape) for axis in axes))
        return [replace(view, index=index) for index in self._indices.run(node, inputs)]

    def _move_affinities(self, call: Call) -> Affinities:
        x = call.x
        rank = len(x.shape)
        if call.node.op == "Transpose":
            _require(call.get("perm") == [*range(rank - 2), rank - 1, rank - 2])
            return replace(x, transposed=not x.transposed)
        _require(call.node.op == "Reshape")
        shape = self._reshaped(x.shape, call)
        _require(shape[-2:] == x.shape[-2:])
        return replace(x, shape=shape)

    def softmax(self, call: Call) -> Affinities:
        x = call.x
        _require(isinstance(x, Affinities) and not x.normalised and not x.transposed)
        _require(call.get("axis", -1 if call.opset >= 13 else 1) in (-1, len(x.shape) - 1))
        return replace(x, normalised=True)

    def product(self, call: Call) -> Affinities | View:
        left, right = call.inputs
        if isinstance(left, Affinities):
            _require(not left.transposed)
            return self._attend(call.node, left, self._indexed(call.node, right))
        if isinstance(right, Affinities):
            _require(right.transposed)
            return _swapped(self._attend(call.node, right, _swapped(self._indexed(call.node, left))))
        queries = self._indexed(call.node, left)
        keys = _swapped(self._indexed(call.node, right))
        _require(queries.shape == keys.shape)
        return Affinities(queries, keys, (*queries.shape[:-1], queries.shape[-2]), queries.scale * keys.scale)

    def _attend(self, node: Node, weights: Affinities, values: View) -> View:
        _require(weights.normalised and weights.shape[:-1] == values.shape[:-1])
        views = [
            replace(view, index=view.indices().reshape(*values.shape[:-1], -1))
            for view in (weights.queries, weights.keys, values)
        ]
        self._indices.spend(node, values.indices().size)
        found = heads_of(*views)
        if found is None or IMAGE in (view.layer for view in views):
            raise _NoLayerError
        inputs = [self.layers.choose(view.layer, chosen) for view, chosen in zip(views, found.channels, strict=True)]
        spec = specs.SelfAttention(inputs=tuple(inputs), heads=found.heads, scale=weights.scale, areas=found.areas)
        return replace(self.layers.add(spec), index=found.places, scale=values.scale)


def _swapped(view: View) -> View:
    _require(len(view.shape) >= 2)
    return replace(view, index=view.indices().swapaxes(-1, -2))


_LOWERINGS: dict[str, Callable[[Body, Call], Any]] = {
    **dict.fromkeys(MOVES, Body.move),
    **dict.fromkeys(["Swish", "Relu", "LeakyRelu", "Sigmoid"], Body.activation),
    **dict.fromkeys(["ReduceSum", "ReduceMean", "GlobalAveragePool"], Body.reduce),
    **dict.fromkeys(["MaxPool", "AveragePool"], Body.pool),
    **dict.fromkeys(["Mul", "Div"], Body.multiply),
    "Conv": Body.convolution,
    "Gemm": Body.linear,
    "Add": Body.add,
    "Concat": Body.concat,
    "Resize": Body.resize,
    "MatMul": Body.product,
    "Softmax": Body.softmax,
}
