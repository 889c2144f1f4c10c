"""Takes out what differs between exports of one network: casts, 8-bit forms, and arithmetic on constants.

Afterwards each convolution has float weights and a bias, and a SiLU is one `Swish` node.
"""

from dataclasses import replace

import numpy as np
import onnx

from darkserve.formats.onnx.operators import MOVES, Evaluator, dequantize
from darkserve.formats.onnx.program import Node, Program, blaming, unsupported

_SPARE_VALUES = 1 << 24  # that constants may take, beyond copies of those in the file
_FLOAT_TYPES = (onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16, onnx.TensorProto.DOUBLE)
_KEEP_FLOATS = {
    *MOVES,
    *("Conv", "Gemm", "MatMul", "BatchNormalization", "Add", "Sub", "Mul", "Div", "Sigmoid", "Swish", "Softmax"),
    *("Relu", "LeakyRelu", "Concat", "MaxPool", "AveragePool", "GlobalAveragePool", "Resize", "ReduceSum"),
}
# ONNX Runtime's operators on 8-bit values: the float one of each, and where its inputs stand among the scales.
_ON_BYTES = {
    "QLinearMatMul": ("MatMul", slice(0, 4, 3)),
    "com.microsoft.QLinearAdd": ("Add", slice(0, 4, 3)),
    "com.microsoft.QLinearMul": ("Mul", slice(0, 4, 3)),
    "com.microsoft.QLinearConcat": ("Concat", slice(2, None, 3)),
    "com.microsoft.QLinearSigmoid": ("Sigmoid", slice(1)),
    "com.microsoft.QLinearSoftmax": ("Softmax", slice(1)),
    "com.microsoft.QLinearAveragePool": ("AveragePool", slice(1)),
    "com.microsoft.QLinearGlobalAveragePool": ("GlobalAveragePool", slice(1)),
}
EIGHT_BIT = {"DequantizeLinear", "com.microsoft.DequantizeLinear", "ConvInteger", "QLinearConv"}


def simplify(program: Program) -> Program:
    return _Fusing(_ToFloats(program).finish()).finish()


class _Pass:
    """Copies a program node by node. `visit` gives a node's replacement, or None if it needs none."""

    def __init__(self, program: Program) -> None:
        self.program = replace(program, nodes=program.needed(), constants=dict(program.constants))
        self.constants = self.program.constants
        self.aliases: dict[str, str] = {}
        self.nodes: list[Node] = []
        self.producers: dict[str, Node] = {}
        stored = sum(value.size for value in self.constants.values())
        self.evaluator = Evaluator(program.opset, stored + _SPARE_VALUES, 8 * (stored + _SPARE_VALUES))

    def visit(self, node: Node) -> Node | None:
        raise NotImplementedError

    def finish(self) -> Program:
        for original in self.program.nodes:
            with blaming(original):
                inputs = tuple(self.aliases.get(name, name) for name in original.inputs)
                node = self.visit(replace(original, inputs=inputs))
            if node:
                self.nodes.append(node)
                self.producers.update(dict.fromkeys(node.outputs, node))
        outputs = [self.aliases.get(name, name) for name in self.program.outputs]
        result = replace(self.program, nodes=self.nodes, outputs=outputs)
        return replace(result, nodes=result.needed())

    def skip(self, node: Node, source: str | None = None) -> None:
        self.aliases[node.outputs[0]] = source or node.inputs[0]

    def constant(self, node: Node, role: str, value: np.ndarray) -> str:
        """Gives the name of a new constant for the node."""
        self.evaluator.spend(node, value.size)
        name = f"{node.outputs[0]}\0{role}"
        self.constants[name] = value
        return name

    def made_by(self, name: str, *ops: str) -> Node | None:
        node = self.producers.get(name)
        return node if node and node.op in ops else None


class _ToFloats(_Pass):
    """Works out what is constant, and leaves every map as floats: only the weights keep their 8-bit rounding."""

    def __init__(self, program: Program) -> None:
        super().__init__(program)
        self._floats = {program.input}
        self._dynamic_zeros: set[str] = set()

    def visit(self, node: Node) -> Node | None:
        if node.op in ("com.microsoft.QuantizeLinear", "com.microsoft.DequantizeLinear"):
            node = replace(node, op=node.op.removeprefix("com.microsoft."))
        if node.op in ("Identity", "Dropout") or self._changes_nothing(node):
            self.skip(node)
            return None
        if node.op == "CastLike" and node.inputs[1] in self._floats:
            return self.visit(Node("Cast", node.inputs[:1], node.outputs, {"to": onnx.TensorProto.FLOAT}, node.name))
        if all(name in self.constants for name in node.inputs if name):
            results = self.evaluator.run(node, [self.constants.get(name) for name in node.inputs])
            self.constants.update(zip(node.outputs, results, strict=True))
            return None
        result = self._without_bytes(node)
        if result and result.op in _KEEP_FLOATS and self._floats.intersection(result.inputs[:2]):
            self._floats.update(result.outputs)
        return result

    def _changes_nothing(self, node: Node) -> bool:
        if node.op == "Cast":
            return node.inputs[0] in self._floats and node.attributes["to"] in _FLOAT_TYPES
        return node.op == "Pad" and node.inputs[1] in self.constants and not self.constants[node.inputs[1]].any()

    def _without_bytes(self, node: Node) -> Node | None:
        match node.op:
            case "QuantizeLinear" if self._stands_for_relu(node):
                return Node("Relu", node.inputs[:1], node.outputs, name=node.name)
            case "QuantizeLinear" | "DequantizeLinear":
                self.skip(node)
                return None
            case "DynamicQuantizeLinear":
                self.constants[node.outputs[1]] = np.ones((), np.float32)
                self.constants[node.outputs[2]] = np.zeros((), np.uint8)
                self._dynamic_zeros.add(node.outputs[2])
                self.skip(node)
                return None
            case "ConvInteger" | "MatMulInteger":
                return self._from_integers(node)
            case "QLinearConv":
                return self._from_linear_conv(node)
            case op if op in _ON_BYTES:
                float_op, places = _ON_BYTES[op]
                inputs = [self._as_floats(node, place) for place in range(len(node.inputs))[places]]
                return replace(node, op=float_op, inputs=tuple(inputs))
        return node

    def _stands_for_relu(self, node: Node) -> bool:
        """A quantizer drops a ReLU where the 8-bit range starts at 0, since rounding into that range does the same."""
        source = node.inputs[0]
        terms = add.inputs if (add := self.made_by(source, "Add")) else [source]
        return any(self.made_by(term, "Conv") for term in terms) and self._starts_at_zero([*node.inputs, ""][2])

    def _starts_at_zero(self, zero_point: str) -> bool:
        zero = self.constants.get(zero_point, np.zeros((), np.uint8))
        return bool((zero == np.iinfo(zero.dtype).min).all())

    def _from_integers(self, node: Node) -> Node:
        """The weights stay whole numbers. The Mul that follows has their scale."""
        x, weights, x_zero, weights_zero = [*node.inputs, "", ""][:4]
        if x_zero not in self._dynamic_zeros or weights not in self.constants:
            raise unsupported(node)
        axis = 0 if node.op == "ConvInteger" else -1
        steps = dequantize(self.constants[weights], np.ones(1), self.constants.get(weights_zero), axis)
        return replace(node, op=node.op.removesuffix("Integer"), inputs=(x, self.constant(node, "kernel", steps)))

    def _from_linear_conv(self, node: Node) -> Node:
        inputs = [node.inputs[0], self._as_floats(node, 3, axis=0)]
        if bias := [*node.inputs, ""][8]:
            scale = self.constants[node.inputs[1]] * self.constants[node.inputs[4]]
            inputs.append(self.constant(node, "bias", dequantize(self.constants[bias], scale, None, 0)))
        convolution = replace(node, op="Conv", inputs=tuple(inputs))
        if not self._starts_at_zero(node.inputs[7]):
            return convolution
        sums = f"{node.outputs[0]}\0sums"
        self.nodes.append(replace(convolution, outputs=(sums,)))
        self._floats.add(sums)
        return Node("Relu", (sums,), node.outputs, name=node.name)

    def _as_floats(self, node: Node, place: int, axis: int = -1) -> str:
        """An input that its scale and zero point follow."""
        name, scale, zero = [*node.inputs, ""][place : place + 3]
        if name not in self.constants:
            return name
        values = dequantize(self.constants[name], self.constants[scale], self.constants.get(zero), axis)
        return self.constant(node, f"input {place}", values)


class _Fusing(_Pass):
    """Joins the scales and shifts that follow a convolution to it, and finds each SiLU."""

    def __init__(self, program: Program) -> None:
        super().__init__(program)
        self._readers = program.readers(self.program.nodes)

    def visit(self, node: Node) -> Node | None:
        if node.op in ("Conv", "Gemm", "MatMul") and node.inputs[1] in self.constants:
            return self._with_bias(node)
        if node.op == "Mul":
            for x, gate in (node.inputs, node.inputs[::-1]):
                sigmoid = self.made_by(gate, "Sigmoid")
                if sigmoid and sigmoid.inputs == (x,):
                    return Node("Swish", (x,), node.outputs, name=node.name)
        if node.op in ("Add", "Mul", "BatchNormalization") and self._join(node):
            return None
        return node

    def _with_bias(self, node: Node) -> Node:
        """With a kernel and a bias of its own, which `_join` may replace. A Gemm's kernel has its filters first."""
        x, kernel_name, bias_name = [*node.inputs, ""][:3]
        kernel = self.constants[kernel_name]
        options = node.attributes
        if node.op != "Conv":
            plain = options.get("alpha", 1) == options.get("beta", 1) == 1 and not options.get("transA")
            if kernel.ndim != 2 or not plain:
                raise unsupported(node)
            kernel = kernel if options.get("transB") else kernel.T
            node = replace(node, op="Gemm", attributes={})
        if bias_name and bias_name not in self.constants:
            raise unsupported(node)
        bias = self.constants[bias_name].reshape(len(kernel)) if bias_name else np.zeros(len(kernel), np.float32)
        return replace(node, inputs=(x, self.constant(node, "kernel", kernel), self.constant(node, "bias", bias)))

    def _join(self, node: Node) -> bool:
        variables = [name for name in node.inputs if name not in self.constants]
        layer = self.made_by(variables[0], "Conv", "Gemm") if len(variables) == 1 else None
        if layer is None or self._readers[variables[0]] != 1 or layer.inputs[1] not in self.constants:
            return False
        kernel, bias = (self.constants[name] for name in layer.inputs[1:])
        terms = [self.constants[name].astype(np.float64) for name in node.inputs if name in self.constants]
        if node.op == "BatchNormalization":
            scale, shift, mean, variance = terms
            gain = scale / np.sqrt(variance + node.attributes.get("epsilon", 1e-5))
            shift = shift - gain * mean
        else:
            values = per_channel(terms[0], len(kernel), kernel.ndim)
            if values is None:
                return False
            gain = values if node.op == "Mul" else np.ones(len(kernel))
            shift = values if node.op == "Add" else np.zeros(len(kernel))
        if node.op != "Add":
            self.constant(layer, "kernel", (kernel.T * gain).T.astype(np.float32))
        self.constant(layer, "bias", (bias * gain + shift).astype(np.float32))
        self._readers[variables[0]] = self._readers[node.outputs[0]]
        self.skip(node, variables[0])
        return True


def per_channel(values: np.ndarray, channels: int, rank: int) -> np.ndarray | None:
    """A constant as one value for each channel of a map of `rank` axes; None if it varies in another way."""
    shape = (1,) * (rank - values.ndim) + values.shape
    if values.ndim > rank or shape[1] != values.size or values.size not in (1, channels):
        return None
    return np.broadcast_to(values.ravel(), channels)
