"""The NumPy definitions, which every engine is held to, against values worked out one at a time."""

import math

import numpy as np
import pytest

from darkserve.graph import ops
from darkserve.graph.activations import ACTIVATIONS, activate
from darkserve.graph.graph import GraphBuilder
from tests.darknet.samples import assert_close, correlate, normal

X = normal(2, 4, 5, 7)


def run(op, *inputs):
    y = op.run(*inputs)
    assert y.dtype == np.float32
    assert y.shape == (len(inputs[0]), *op.shape(*(ops.Shape(*x.shape[1:]) for x in inputs)))
    return y


def logistic(x):
    return (1 + math.tanh(x / 2)) / 2


FORMULAS = {
    "linear": lambda x: x,
    "relu": lambda x: max(x, 0),
    "relu6": lambda x: min(max(x, 0), 6),
    "leaky": lambda x: x if x > 0 else 0.1 * x,
    "relie": lambda x: x if x > 0 else 0.01 * x,
    "ramp": lambda x: max(x, 0) + 0.1 * x,
    "elu": lambda x: x if x >= 0 else math.exp(x) - 1,
    "selu": lambda x: 1.0507 * (x if x >= 0 else 1.6732 * (math.exp(x) - 1)),
    "lhtan": lambda x: 0.001 * x if x < 0 else x if x <= 1 else 1 + 0.001 * (x - 1),
    "plse": lambda x: 0.01 * (x + 4) if x < -4 else 0.125 * x + 0.5 if x <= 4 else 1 + 0.01 * (x - 4),
    "stair": lambda x: math.floor(x / 2) + (x - math.floor(x) if math.floor(x) % 2 else 0),
    "hardtan": lambda x: min(max(x, -1), 1),
    "logistic": logistic,
    "loggy": lambda x: 2 * logistic(x) - 1,
    "tanh": math.tanh,
    "swish": lambda x: x * logistic(x),
    "mish": lambda x: x * math.tanh(math.log1p(math.exp(x))),
    "hard_mish": lambda x: x if x > 0 else x + x * x / 2 if x > -2 else 0,
    "gelu": lambda x: 0.5 * x * (1 + math.tanh(0.797885 * x + 0.035677 * x**3)),
    "sign": lambda x: 1 if x > 0 else -1,
}


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activation(name):
    x = np.float32([-300, *np.arange(-7, 7.1, 0.25), 30, 300])
    with np.errstate(over="raise", invalid="raise"):
        y = activate(name, x)
    assert y.dtype == np.float32
    assert_close(y, [FORMULAS[name](value) for value in x.tolist()])


@pytest.mark.parametrize(("stride", "padding", "dilation", "groups"), [((1, 1), 0, 1, 1), ((2, 3), 2, 2, 2)])
def test_conv(stride, padding, dilation, groups):
    kernel, bias = normal(6, 4 // groups, 3, 3), normal(6)
    conv = ops.Conv(kernel, bias, stride, (padding, padding), dilation, groups, "relu")
    want = [np.maximum(correlate(x, kernel, stride, padding, dilation) + bias[:, None, None], 0) for x in X]
    assert_close(run(conv, X), want)


def test_local():
    kernels, bias = normal(6, 2, 4, 3, 3), normal(2, 2, 3)
    y = run(ops.Local(kernels, bias, 2, 0), X)
    for n, i, j in np.ndindex(2, 2, 3):
        assert_close(y[n, :, i, j], correlate(X[n], kernels[3 * i + j], (2, 2))[:, i, j] + bias[:, i, j])


@pytest.mark.parametrize(("kind", "reduce"), [("max", np.max), ("mean", np.mean)])
@pytest.mark.parametrize(("size", "stride", "padding"), [(2, 1, 1), (2, 2, 1), (3, 2, 2), (4, 1, 3), (3, 2, 0)])
def test_pool_sees_only_cells_inside_the_map(kind, reduce, size, stride, padding):
    x = X - 10
    y = run(ops.Pool(kind, (size, size), (stride, stride), (padding, padding)), x)
    assert y.shape[2] == (5 + padding - size) // stride + 1
    for i, j in np.ndindex(*y.shape[2:]):
        top, left = i * stride - padding // 2, j * stride - padding // 2
        assert_close(y[..., i, j], reduce(x[..., max(top, 0) : top + size, max(left, 0) : left + size], axis=(2, 3)))


def pixel(*values):
    return np.float32(values).reshape(1, -1, 1, 1)


@pytest.mark.parametrize(
    ("op", "inputs", "want"),
    [
        (ops.Concat(), [[1], [2, 3]], [1, 2, 3]),
        (ops.Slice(1, 3), [[1, 2, 3, 4]], [2, 3]),
        (ops.Add(), [[1, 2], [10], [100, 200, 300]], [111, 202]),
        (ops.Add(np.float32([[2, 3], [4, 5]]), np.float32([1, -9]), "relu"), [[1, 2], [10]], [43, 0]),
        (ops.Multiply("relu"), [[1, -2], [3]], [3, 0]),
        (ops.Upsample(2), [[1, 2]], [1, 1, 1, 1, 2, 2, 2, 2]),
        (ops.Gather(np.int32([[[2, -1, 0]]]), fill=-1.0), [[7, 8, 9]], [9, -1, 7]),
        (ops.Constant(np.float32([[[5, 6]]])), [[0]], [5, 6]),
        (ops.ChannelNorm("relu", 1), [[-1, 1, 2]], [0, 0.25, 0.5]),
        (ops.ChannelNorm("exp", 1), [[0, math.log(2)]], [0.25, 0.5]),
        (ops.ChannelNorm("softmax", 2), [[500, 500]], [0.25, 0.25]),
        (ops.ChannelNorm("l2"), [[3, -4]], [0.6, -0.8]),
        (ops.ResponseNorm(3, 1, 1, 1), [[1, 2, 3, 4]], [1 / 2, 2 / 11, 3 / 26, 4 / 22]),
        (ops.Softmax(np.int32([0, 1]), 2), [[900, 0, 2 * math.log(3)]], [1, 0.25, 0.75]),
    ],
)
def test_small_cases(op, inputs, want):
    assert_close(run(op, *(pixel(*values) for values in inputs)).ravel(), want)


def test_a_graph_keeps_only_what_its_outputs_need():
    builder = GraphBuilder()
    x = builder.add(ops.Input(ops.Shape(2, 1, 1)))
    builder.add(ops.Upsample(2), x)
    doubled = builder.add(ops.Add(), x, x)
    graph = builder.finish(doubled, builder.add(ops.Multiply(), doubled, x))
    assert len(graph.nodes) == 3
    assert [y.ravel().tolist() for y in graph.run(pixel(1, 3))] == [[2, 6], [2, 18]]


@pytest.mark.parametrize("areas", [1, 3])
def test_attention_one_token_at_a_time(areas):
    queries, keys, values = normal(1, 4, 2, 6), 2 * normal(1, 4, 2, 6)[:, ::-1, :, ::-1], normal(1, 6, 2, 6)
    got = ops.Attention(2, 0.7, areas).run(queries, keys, values).reshape(2, 3, 12)
    queries, keys, values = (x.reshape(2, -1, 12) for x in (queries, keys, values))
    length = 12 // areas
    for head, token in np.ndindex(2, 12):
        area = [other for other in range(12) if other // length == token // length]
        terms = [math.exp(0.7 * queries[head, :, token] @ keys[head, :, other]) for other in area]
        assert_close(got[head, :, token], values[head][:, area] @ terms / sum(terms))
