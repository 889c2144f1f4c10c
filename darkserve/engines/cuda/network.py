"""One graph's weights on the device, and its CUDA graphs."""

import logging
from collections.abc import Iterable
from typing import NamedTuple

from darkserve.engines.cuda import driver
from darkserve.engines.cuda.chaining import typical_batch, with_chains
from darkserve.engines.cuda.convolutions import AnyProblem
from darkserve.engines.cuda.convolutions.problem import Neighbours, Variant
from darkserve.engines.cuda.launch import Launch, LaunchContext, Module
from darkserve.engines.cuda.pre_post import Purpose, pre_post_launches
from darkserve.engines.cuda.schedule import graph_nodes, make_plans, plan_launches, problems
from darkserve.engines.cuda.tuning import contenders, within_time
from darkserve.engines.cuda.weights import Weights
from darkserve.engines.cuda.workspace import Workspace
from darkserve.engines.engine import Precision
from darkserve.graph.dtype import DType
from darkserve.graph.fused import round_up
from darkserve.graph.graph import Graph
from darkserve.graph.int8 import as_int8
from darkserve.graph.plan import Plan, Step

log = logging.getLogger(__name__)


def bucket(images: int) -> int:
    """The batch size that runs this many images."""
    return images if images <= 8 else round_up(images, 4 if images <= 32 else 16)


class Request(NamedTuple):
    """What one CUDA graph does."""

    purpose: Purpose | None  # None: the network alone, on what lies in the arena
    dtype: DType
    batch: int
    yuv: bool = False  # some images are frames from the GPU's video decoder


class Network:
    """An int8 network is an fp16 one in which some values are quantized."""

    def __init__(self, graph: Graph, precision: Precision, workspace: Workspace) -> None:
        self.graph, self.workspace = graph, workspace
        self._load(precision)
        if self.weights.overflowed:
            log.warning("Some weights are too large for fp16, so this model runs in fp32")
            self._load("fp32")
        self._fp32_twin: Network | None = None
        self._compiled: set[Request] = set()
        self._cuda_graphs: dict[Request, driver.Graph] = {}
        self._built_at = (0, 0)

    def _load(self, precision: Precision) -> None:
        self.precision, self.dtype = precision, DType.FP32 if precision == "fp32" else DType.FP16
        self.plans = make_plans(as_int8(self.graph) if precision == "int8" else self.graph)
        self._chained: dict[int, Plan] = {}
        self.weights = Weights(self.workspace.gpu, self.graph, self.plans[DType.FP32], self.dtype)

    @property
    def device_bytes(self) -> int:
        return self.weights.device_bytes + (self._fp32_twin.device_bytes if self._fp32_twin else 0)

    def for_overflow(self) -> "Network":
        """The network that can run fp32. In int8 that is another, which is made when it is first needed."""
        if self.precision != "int8":
            return self
        with self.workspace.lock:
            self._fp32_twin = self._fp32_twin or Network(self.graph, "fp32", self.workspace)
            return self._fp32_twin

    def plan(self, dtype: DType, batch: int) -> Plan:
        if dtype is DType.FP32:
            return self.plans[dtype]
        typical = typical_batch(batch)
        if typical not in self._chained:
            context = LaunchContext(self.workspace.gpu.properties, dtype, typical, 0, 0, (), {}, {})
            self._chained[typical] = with_chains(self.plans[dtype], context)
        return self._chained[typical]

    def context(self, dtype: DType, batch: int) -> LaunchContext:
        """Its addresses hold for as long as the workspace's lock is held."""
        workspace = self.workspace
        size = self.plan(dtype, batch).size
        with workspace.lock:
            workspace.reserve(self, size * batch, batch)
            addresses = workspace.arena, workspace.header, workspace.split_scratch
            weights = self.weights.filters(dtype), self.weights.tables()
        return LaunchContext(workspace.gpu.properties, dtype, batch, *addresses, *weights)

    def launches(self, request: Request) -> tuple[list[Launch], list[Launch], list[Launch]]:
        """Those before the network, the network's own, and those after it."""
        plan = self.plan(request.dtype, request.batch)
        context = self.context(request.dtype, request.batch)
        scratch = self.workspace.scratch
        before, after = pre_post_launches(request.purpose, self.graph, plan, context, scratch, request.yuv)
        return before, plan_launches(plan, context, self.workspace.tuner.choice), after

    def compile(self, *requests: Request, beside: Iterable[Module] = ()) -> None:
        """Without the lock, so that other models go on serving. `beside` are compiled at the same time."""
        if new := [request for request in requests if request not in self._compiled]:
            modules = [launch.module for each in new for part in self.launches(each) for launch in part]
            self.workspace.gpu.load([*beside, *modules])
            self._compiled.update(new)

    def tune(self, batches: Iterable[int]) -> None:
        """Times the contenders for the convolutions that have no measured choice yet, until the time is up."""
        workspace = self.workspace
        unknown: dict[AnyProblem, Step] = {}
        for batch in batches:
            found = problems(self.plan(self.dtype, batch), self.context(self.dtype, batch))
            unknown |= {problem: step for problem, step in found.items() if workspace.tuner.undecided(problem)}

        def launches(problem: AnyProblem) -> dict[Variant, Launch]:
            step, context = unknown[problem], self.context(self.dtype, problem.batch)
            return {variant: variant.launch(problem, step, context, Neighbours()) for variant in contenders(problem)}

        for run in within_time(list(unknown)):
            workspace.gpu.load(launch.module for problem in run for launch in launches(problem).values())
            for problem in run:
                with workspace.lock:
                    workspace.tuner.measure(problem, launches(problem), workspace.stream)
                    self._cuda_graphs = {
                        key: kept for key, kept in self._cuda_graphs.items() if key.batch != problem.batch
                    }

    @property
    def purpose(self) -> Purpose:
        """What its requests ask for."""
        flat = self.graph.output_shapes[-1][1:] == (1, 1)
        return "detect" if self.graph.detector else "classify" if flat else "forward"

    def warm(self, max_batch: int) -> None:
        """Takes the memory first, so that a batch which does not fit fails at once."""
        purpose = self.purpose
        buckets = sorted({bucket(images) for images in range(1, max_batch + 1)}, reverse=True)
        requests = [Request(purpose, self.dtype, batch) for batch in buckets]
        requests += [Request(purpose, DType.FP32, 1)] * (self.precision == "fp16")  # for an image that overflows
        try:
            self.context(self.dtype, buckets[0])
            self.tune([1, *buckets])  # a server is mostly idle or full
            self.compile(*requests)
            for request in requests:
                with self.workspace.lock:
                    self.cuda_graph(request).upload(self.workspace.stream)
        except BaseException:
            with self.workspace.lock:
                self.workspace.release(self)  # or a smaller batch would find the memory taken
            raise

    @property
    def _addresses(self) -> tuple[int, int]:
        """What CUDA graphs depend on. Weights move only on a device with no virtual memory."""
        return self.workspace.generation, self.weights.address

    def cuda_graph(self, request: Request) -> driver.Graph:
        """Hold the workspace's lock until the graph has been launched."""
        if request not in self._cuda_graphs or self._built_at != self._addresses:
            graph = self._build(request)  # which may itself move the workspace
            if self._built_at != self._addresses:
                self._cuda_graphs, self._built_at = {}, self._addresses
            self._cuda_graphs[request] = graph
        return self._cuda_graphs[request]

    def _build(self, request: Request) -> driver.Graph:
        plan = self.plan(request.dtype, request.batch)
        return self.workspace.gpu.graph(graph_nodes(plan, *self.launches(request)))

    def park(self) -> None:
        with self.workspace.lock:
            self._cuda_graphs = {each: kept for each, kept in self._cuda_graphs.items() if each.dtype is self.dtype}
            self._fp32_twin = None
            self.weights.park()
