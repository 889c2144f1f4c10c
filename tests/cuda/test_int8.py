"""int8 on the GPU against its simulation, and packed weights against NumPy's unpacking."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from darkserve.engines.cuda import open_engine
from darkserve.engines.cuda.launch import Node
from darkserve.formats.darknet.seeded import seeded_network
from darkserve.graph import ops
from darkserve.graph.columns import WIDTHS, Levels, PackedKernel, pack, unpack
from darkserve.graph.dtype import DType
from darkserve.graph.fused import ConvPair, DepthwiseBlock
from darkserve.graph.int8 import calibrated_by_peaks, int8_share
from tests.cuda.quantized import QUANTIZED, SCALE
from tests.cuda.test_engine import hidden_overflow, loud_conv
from tests.cuda.test_kernels import outputs_of_variants, start
from tests.graph import cases

pytestmark = pytest.mark.gpu
CFG = Path(__file__).parents[2] / "cfg"


def check_variants(name, workspace):
    graph, wrong = QUANTIZED[name](), {}
    int8 = isinstance(graph.nodes[graph.outputs[0]].op, ops.Dequantize)
    for variant, pairs in outputs_of_variants(graph, "fp16", workspace):
        for got, want in pairs:
            error = np.abs(got - want)
            right = (
                error.max() <= SCALE and error.mean() <= SCALE / 500
                if int8
                else (error <= 1e-3 * (1 + abs(want))).all()
            )
            if not right:
                wrong[variant] = error.max(), error.mean()
    assert not wrong


@pytest.mark.parametrize("name", QUANTIZED)
@pytest.mark.parametrize("architecture", [None, 86, 75])
def test_every_variant(name, architecture, new_workspace, no_fallback):
    check_variants(name, new_workspace(architecture))


@pytest.mark.parametrize("name", ["3x3", "thin, residual"])
def test_persistent_blocks_with_many_tiles(name, new_workspace, no_fallback):
    check_variants(name, new_workspace(multiprocessors=2))


def download(address, size, workspace):
    from darkserve.engines.cuda import driver

    data = np.empty(size, np.uint8)
    driver.copy(data.ctypes.data, address, size, workspace.stream)
    workspace.stream.synchronize()
    return data


def last_image(view, context, workspace):
    """As it is stored."""
    channels, height, width = view.shape
    size = view.dtype.bytes * height * width * view.stride
    data = download(context.address(view._replace(start=0)) + (context.batch - 1) * size, size, workspace)
    pixels = data.view(np.int8 if view.dtype is DType.INT8 else np.float16).reshape(1, height, width, -1)
    return pixels[..., view.start : view.start + channels].transpose(0, 3, 1, 2).astype(np.float32)


def scales_of(op):
    """Of the first input, the second, and the output. Moving int8 values needs none."""
    if isinstance(op, ops.Quantize | ops.Dequantize):
        return (1, 1, op.scale) if isinstance(op, ops.Quantize) else (op.scale, 1, 1)
    fused = op.last if isinstance(op, ConvPair | DepthwiseBlock) else op
    if not hasattr(fused, "conv"):
        return 1, 1, 1
    scales, quantize = fused.conv.int8, fused.quantize
    return scales.input if scales else 1, fused.residual_scale or 1, quantize.scale if quantize else 1


def check_each_kernel(graph, x, workspace):
    """Each kernel's output against its definition's, for the input that the kernel got."""
    from darkserve.engines.cuda.network import Request

    engine = start(graph, "int8", workspace)
    engine.forward(x)
    network = engine.network
    context, launches = network.context(DType.FP16, len(x)), network.launches(Request(None, DType.FP16, len(x)))[1]
    assert any(view.dtype is DType.INT8 for step in network.plan(DType.FP16, len(x)).steps for view in step.inputs)
    for step, launch in zip(network.plan(DType.FP16, len(x)).steps, launches, strict=True):
        first, second, result = scales_of(step.op)
        inputs = [last_image(view, context, workspace) * (second if k else first) for k, view in enumerate(step.inputs)]
        workspace.gpu.graph([Node(launch)]).launch(workspace.stream)
        expected = step.op.run(*inputs) / result
        for view in step.outputs:
            got, want = last_image(view, context, workspace), expected[:, : view.shape.channels]
            error, where = np.abs(got - want), f"{launch.function} of layer {step.layer}"
            if view.dtype is DType.INT8:
                assert np.abs(got - np.rint(want)).max() <= 1 and error.mean() < 0.05, where
            else:
                assert error.max() <= 1e-2 * (np.abs(want).max() + 1), where
            expected = expected[:, view.padded_channels :]


@pytest.mark.parametrize("case", cases.INT8_CASES)
def test_each_kernel_of_a_small_graph(case, new_workspace, no_fallback):
    x = cases.some_input(case(), 3)
    check_each_kernel(calibrated_by_peaks(case(), x), x, new_workspace())


@pytest.mark.parametrize("name", ["yolov3", "yolov4"])
def test_each_kernel_of_a_real_network(name, new_workspace, no_fallback):
    graph = seeded_network(CFG / f"{name}.cfg").graph
    x = np.random.default_rng(0).random((32, *graph.input_shape), np.float32)
    graph = calibrated_by_peaks(graph, x[-1:])
    assert int8_share(graph) > 0.9
    check_each_kernel(graph, x, new_workspace())


def test_an_overflow_runs_again_in_fp32_also_after_parking(caplog):
    graph = hidden_overflow(lambda net, x: loud_conv(net, x, 3))
    x = cases.some_input(graph, 3) * np.array([1e-5, 3, 1e-5], np.float32)[:, None, None, None]
    engine = open_engine(calibrated_by_peaks(graph, x), "int8", 0)
    (before,), (exact,) = engine.forward(x), open_engine(graph, "fp32", 0).forward(x)
    assert "overflowed on 1 of 3" in caplog.text
    np.testing.assert_allclose(before[1], exact[1], atol=1e-6)
    engine.park()
    assert engine.weight_bytes == 0
    engine.unpark()
    np.testing.assert_array_equal(engine.forward(x)[0], before)


def split_into_bf16(weights):
    """As kernels/bf16x3.cuh stores them."""

    def rounded(values):
        bits = values.view(np.uint32)
        return ((bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000).view(np.float32)

    ordered = weights.reshape(-1, 2, 2, 4).swapaxes(2, 3).reshape(-1, 16)
    halves = np.hstack([rounded(ordered), rounded(ordered - rounded(ordered))])
    return (halves.view(np.uint32) >> 16).astype(np.uint16).ravel()


def with_packed_weights(graph, bits):
    nodes, packed, random = list(graph.nodes), {}, np.random.default_rng(bits)
    for index, node in enumerate(nodes):
        if isinstance(node.op, ops.Conv):
            quantized = random.integers(0, 1 << bits, (len(node.op.weights), node.op.weights[0].size))
            first, scale = random.normal(0, 0.1, (2, len(quantized), 1)).astype(np.float32)
            kernel = PackedKernel(pack(quantized, bits), Levels(bits, first, scale / np.float32(1 << bits)))
            weights = unpack(*kernel, np.empty(quantized.shape, np.float32)).reshape(node.op.weights.shape)
            nodes[index] = replace(node, op=replace(node.op, weights=weights))
            packed[nodes[index].op] = kernel
    return replace(graph, nodes=tuple(nodes), packed=packed)


@pytest.mark.parametrize("bits", WIDTHS)
@pytest.mark.parametrize("case", [cases.grouped, cases.mobile, cases.pruned])
@pytest.mark.parametrize("architecture", [None, 75])
def test_unpacking_fills_the_master_and_the_shadow_as_numpy_does(case, bits, architecture, new_workspace, monkeypatch):
    from darkserve.engines.cuda.layout import filter_blocks

    graph, workspace, launched = with_packed_weights(case(), bits), new_workspace(architecture), []
    launch = workspace.gpu.launch
    monkeypatch.setattr(workspace.gpu, "launch", lambda *args: (launched.append(args[0].function), launch(*args)))
    network = start(graph, "fp16", workspace).network
    assert "unpack" in launched
    for dtype, kind in (DType.FP32, np.float32), (DType.FP16, np.float16):
        for block in filter_blocks(network.plans[DType.FP32]):
            found = download(*network.weights.filters(dtype)[block.owner], workspace).view(kind)
            expected = block.make().astype(kind).ravel()
            if dtype is DType.FP32 and block.dense and workspace.gpu.properties.arch.bf16:
                found, expected = found.view(np.uint16), split_into_bf16(expected)
            np.testing.assert_array_equal(found, expected)
