"""The driver calls that CuPy does not bind, through cuda.bindings: attributes, launches, graphs and tensor maps."""

import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from ctypes import addressof, c_float, c_int, c_void_p
from typing import Any

from cuda.bindings import driver as cu
from cupy.cuda import Stream, driver

from darkserve.engines.cuda.launch import Launch, Node, TensorMap


def call(function: str, *arguments: object) -> Any:
    """Gives the function's result, if it has one, and raises its failure as CuPy would."""
    status, *results = getattr(cu, function)(*arguments)
    driver.check_status(int(status))
    return results[0] if results else None


def attribute(device: int, name: str) -> int:
    return call("cuDeviceGetAttribute", getattr(cu.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}"), device)


def _encode(tensor: TensorMap) -> Any:
    rank = len(tensor.sizes)
    sizes, strides = ([*map(cu.cuuint64_t, values)] for values in (tensor.sizes, tensor.strides))
    head = cu.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_FLOAT16, rank, tensor.address, sizes, strides
    tail = (
        cu.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        getattr(cu.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{2 * tensor.box[0]}B"),
        cu.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
        cu.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )
    if tensor.corners is None:
        box, steps = ([*map(cu.cuuint32_t, values)] for values in (tensor.box, (1,) * rank))
        return call("cuTensorMapEncodeTiled", *head, box, steps, *tail)
    steps = [*map(cu.cuuint32_t, (1, *tensor.window_stride, 1))]
    return call("cuTensorMapEncodeIm2col", *head, *map(list, tensor.corners), *tensor.box, steps, *tail)


def _value(argument: Any) -> Any:
    if isinstance(argument, TensorMap):
        return _encode(argument)
    if isinstance(argument, int | float):
        return c_int(argument) if isinstance(argument, int) else c_float(argument)
    return argument


@contextmanager
def _arguments(launch: Launch) -> Iterator[int]:
    """The address of an array of pointers to them."""
    values = [*map(_value, launch.arguments)]
    addresses = (value.getPtr() if isinstance(value, cu.CUtensorMap) else addressof(value) for value in values)
    pointers = (c_void_p * len(values))(*addresses)
    yield addressof(pointers)


def launch(function: int, launch: Launch, stream: Stream) -> None:
    assert launch.cluster == 1, "only a graph launches clusters"
    sizes = *(*launch.grid, 1, 1)[:3], launch.threads, 1, 1, launch.shared_bytes
    with _arguments(launch) as arguments:
        call("cuLaunchKernel", function, *sizes, stream.ptr, arguments, 0)


class Graph:
    """It is built node by node. A capture from a stream would fail whenever another thread waits for the whole device,
    as a video decoder does when it starts, and would fail that thread's call too.
    """

    def __init__(self, nodes: Sequence[Node], functions: Sequence[int]) -> None:
        template = call("cuGraphCreate", 0)
        try:
            added: list[Any] = []
            for node, function in zip(nodes, functions, strict=True):
                added.append(_add_node(template, function, node.launch, [added[k] for k in node.after], node.early))
            self._handle = call("cuGraphInstantiate", template, 0)
        finally:
            cu.cuGraphDestroy(template)
        weakref.finalize(self, cu.cuGraphExecDestroy, self._handle).atexit = False

    def upload(self, stream: Stream) -> None:
        call("cuGraphUpload", self._handle, stream.ptr)

    def launch(self, stream: Stream) -> None:
        call("cuGraphLaunch", self._handle, stream.ptr)


def _add_node(graph: Any, function: int, launch: Launch, after: list[Any], early: bool) -> Any:
    kernel, waits = cu.CUDA_KERNEL_NODE_PARAMS(), [] if early else after
    kernel.func, kernel.sharedMemBytes = cu.CUfunction(function), launch.shared_bytes
    kernel.gridDimX, kernel.gridDimY, kernel.gridDimZ = (*launch.grid, 1, 1)[:3]
    kernel.blockDimX, kernel.blockDimY, kernel.blockDimZ = launch.threads, 1, 1
    with _arguments(launch) as kernel.kernelParams:
        node = call("cuGraphAddKernelNode", graph, waits, len(waits), kernel)
    if launch.cluster > 1:
        value = cu.CUkernelNodeAttrValue()
        value.clusterDim.x, value.clusterDim.y, value.clusterDim.z = launch.cluster, 1, 1
        call("cuGraphKernelNodeSetAttribute", node, cu.CUkernelNodeAttrID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION, value)
    if early:
        edge = cu.CUgraphEdgeData()
        edge.type = cu.CUgraphDependencyType.CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC
        edge.from_port = cu.CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC
        add_edges = "cuGraphAddDependencies" + "_v2" * (cu.CUDA_VERSION < 13000)
        for source in after:
            call(add_edges, graph, [source], [node], [edge], 1)
    return node
