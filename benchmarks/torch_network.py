"""One of our graphs as a PyTorch module, written as a PyTorch user would write it."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from darkserve.errors import ModelError
from darkserve.graph import ops
from darkserve.graph.graph import Graph, Node

# In place, since each is applied to a tensor that its own layer has just made.
ACTIVATIONS: dict[str, Callable[[], nn.Module]] = {
    "linear": nn.Identity,
    "relu": partial(nn.ReLU, inplace=True),
    "relu6": partial(nn.ReLU6, inplace=True),
    "leaky": partial(nn.LeakyReLU, 0.1, inplace=True),
    "swish": partial(nn.SiLU, inplace=True),
    "mish": partial(nn.Mish, inplace=True),
    "logistic": nn.Sigmoid,
    "tanh": nn.Tanh,
}


class Apply(nn.Module):
    def __init__(self, function: Callable[..., Tensor]) -> None:
        super().__init__()
        self.function = function

    def forward(self, *inputs: Tensor) -> Tensor:
        return self.function(*inputs)


class Activated(nn.Module):
    def __init__(self, layer: nn.Module, activation: str) -> None:
        super().__init__()
        if activation not in ACTIVATIONS:
            raise ModelError(f"the PyTorch peer has no {activation} activation")
        self.layer, self.activation = layer, ACTIVATIONS[activation]()

    def forward(self, *inputs: Tensor) -> Tensor:
        return self.activation(self.layer(*inputs))


def _conv(op: ops.Conv, source: ops.Shape) -> nn.Module:
    conv = nn.Conv2d(
        source.channels, len(op.weights), op.size, op.stride, op.padding, op.dilation, op.groups, device="meta"
    )
    conv.load_state_dict({"weight": torch.tensor(op.weights), "bias": torch.tensor(op.bias)}, assign=True)
    return Activated(conv, op.activation)


def _pool(op: ops.Pool, source: ops.Shape) -> nn.Module:
    top, left = op.before
    symmetric = ops.Pool(op.kind, op.size, op.stride, (2 * top, 2 * left)).shape(source) == op.shape(source)
    if symmetric and top <= op.size[0] // 2 and left <= op.size[1] // 2:
        if op.kind == "max":
            return nn.MaxPool2d(op.size, op.stride, op.before)
        return nn.AvgPool2d(op.size, op.stride, op.before, count_include_pad=False)
    if op.kind == "mean":
        raise ModelError("the PyTorch peer has no average pool with uneven padding")
    border = nn.ConstantPad2d((left, op.padding[1] - left, top, op.padding[0] - top), -torch.inf)
    return nn.Sequential(border, nn.MaxPool2d(op.size, op.stride))


def _add(total: Tensor, *others: Tensor) -> Tensor:
    for other in others:
        missing = total.shape[1] - other.shape[1]
        total = total + (F.pad(other, (0, 0, 0, 0, 0, missing)) if missing else other)
    return total


def _attend(op: ops.Attention, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    """By PyTorch's fused kernel. With channels last, the changes of shape move nothing."""
    batch, channels, height, width = values.shape

    def tokens(x: Tensor) -> Tensor:
        return x.permute(0, 2, 3, 1).reshape(batch * op.areas, -1, op.heads, x.shape[1] // op.heads).transpose(1, 2)

    mixed = F.scaled_dot_product_attention(tokens(queries), tokens(keys), tokens(values), scale=op.scale)
    return mixed.transpose(1, 2).reshape(batch, height, width, channels).permute(0, 3, 1, 2)


def _layer(node: Node, source: ops.Shape) -> nn.Module:
    match op := node.op:
        case ops.Conv():
            return _conv(op, source)
        case ops.Pool():
            return _pool(op, source)
        case ops.Concat():
            return Apply(lambda *inputs: torch.cat(inputs, 1))
        case ops.Slice(start=start, stop=stop):
            return Apply(lambda x: x[:, start:stop])
        case ops.Upsample():
            return nn.Upsample(scale_factor=op.factor)
        case ops.Attention():
            return Apply(partial(_attend, op))
        case ops.Multiply():
            return Activated(Apply(torch.mul), op.activation)
        case ops.Add(weights=None, bias=None) if len(node.inputs) > 1:
            return Activated(Apply(_add), op.activation)
    raise ModelError(f"the PyTorch peer cannot run the {type(op).__name__} of layer {node.layer}")


class TorchNetwork(nn.Module):
    def __init__(self, graph: Graph) -> None:
        super().__init__()
        nodes = graph.nodes[1:]
        self.layers = nn.ModuleList(_layer(node, graph.nodes[node.inputs[0]].shape) for node in nodes)
        self.inputs = [node.inputs for node in nodes]
        self.last_read = [
            [value for value in set(node.inputs) if graph.readers[value][-1] == index]
            for index, node in enumerate(nodes, 1)
        ]
        self.outputs = graph.outputs

    def forward(self, x: Tensor) -> list[Tensor]:
        values = {0: x}
        for index, layer in enumerate(self.layers):
            values[index + 1] = layer(*[values[value] for value in self.inputs[index]])
            for value in self.last_read[index]:
                del values[value]
        return [values[value] for value in self.outputs]
