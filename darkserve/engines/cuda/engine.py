"""The CUDA engine: bytes go up, one CUDA graph replays, and only results come down."""

import logging
import statistics
from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeVar

import numpy as np

from darkserve.engines.cuda import driver, staging
from darkserve.engines.cuda.network import Network, Request, bucket
from darkserve.engines.cuda.pre_post import Header, Purpose
from darkserve.engines.cuda.schedule import step_bytes, step_flops
from darkserve.engines.cuda.staging import StagedBatch, Task
from darkserve.engines.cuda.tuning import time_launches
from darkserve.engines.cuda.workspace import SLOTS, Slot, Workspace
from darkserve.engines.engine import (
    NOT_FINITE,
    Boxes,
    DevicePixels,
    Frame,
    KernelTime,
    Precision,
    Scores,
    Selection,
    decoded,
)
from darkserve.errors import DarkserveError, ModelError
from darkserve.graph.dtype import DType
from darkserve.graph.graph import Graph

log = logging.getLogger(__name__)

Answer = TypeVar("Answer")
Reader = Callable[[Sequence[np.ndarray], Precision], list[Answer]]  # of a batch's results
LARGEST_UNWARMED_BATCH = 32


class CudaEngine:
    concurrency = SLOTS
    best_batch = 32

    def __init__(self, graph: Graph, precision: Precision, workspace: Workspace) -> None:
        self._gpu, self._asked, self._warm_batch = workspace.gpu, precision, 0
        self.device, self.hardware = f"cuda:{self._gpu.index}", self._gpu.properties.name
        self.gpu_index = self._gpu.index
        if precision != "fp32" and not self._gpu.properties.arch.tensor_cores:
            log.warning(
                "%s needs the tensor cores of an RTX card, a T4 or later, so the %s runs in fp32",
                precision,
                self.hardware,
            )
            self._asked = "fp32"
        with self._gpu.current():
            self._loaded: Network | None = Network(graph, self._asked, workspace)
        self.precision = self.network.precision

    @property
    def network(self) -> Network:
        if self._loaded is None:
            raise DarkserveError("The engine is closed")
        return self._loaded

    @property
    def weight_bytes(self) -> int:
        return self._loaded.device_bytes if self._loaded else 0

    @property
    def shadow_bytes(self) -> int:
        return self._loaded.weights.parked_bytes if self._loaded else 0

    @property
    def workspace_bytes(self) -> int:
        return self._loaded.workspace.size if self._loaded else 0

    def decodes_jpeg(self) -> bool:
        return bool(self.network.workspace.jpeg_decoders.result())

    def forward(self, x: np.ndarray) -> list[np.ndarray]:
        shapes = self.network.graph.output_shapes
        tasks = self._plane_tasks(x)
        rows = [row.values for row in self._answer("forward", tasks, partial(_read_scores, tasks[0].result_words))]
        parts = np.split(np.array(rows), np.cumsum([shape.size for shape in shapes[:-1]]), axis=1)
        return [np.ascontiguousarray(part).reshape(-1, *shape) for part, shape in zip(parts, shapes, strict=True)]

    def detect(self, frames: Sequence[Frame], selections: Sequence[Selection]) -> list[Boxes]:
        tasks = [Task.detection(*pair) for pair in zip(map(self._within_reach, frames), selections, strict=True)]
        return self._answer("detect", tasks, staging.read_boxes)

    def classify(self, frames: Sequence[Frame]) -> list[Scores]:
        size = self.network.graph.output_shapes[-1].size
        tasks = [Task.of(pixels, size, placement) for pixels, placement in map(self._within_reach, frames)]
        return self._answer("classify", tasks, partial(_read_scores, size))

    def _within_reach(self, frame: Frame) -> Frame:
        elsewhere = isinstance(frame.pixels, DevicePixels) and frame.pixels.device != self._gpu.index
        return frame._replace(pixels=decoded(frame.pixels)) if elsewhere else frame

    def _plane_tasks(self, x: np.ndarray) -> list[Task]:
        words = sum(shape.size for shape in self.network.graph.output_shapes)
        return [Task.of(image, words) for image in x.astype(np.float32, copy=False)]

    def _answer(self, purpose: Purpose, tasks: Sequence[Task], read: Reader[Answer]) -> list[Answer]:
        network, most = self.network, self._warm_batch or LARGEST_UNWARMED_BATCH
        answers: list[Answer] = []
        with self._gpu.current():
            while batch := tasks[len(answers) : len(answers) + most]:
                with network.workspace.slot() as slot:
                    if purpose != "forward":
                        batch = staging.fit(batch, slot, network.workspace.staging_limit)
                    answers += _answer_batch(network, purpose, slot, batch, read)
        return answers

    def warm(self, max_batch: int) -> None:
        with self._gpu.current():
            self.network.warm(max(self._warm_batch, max_batch))
        self._warm_batch = max(self._warm_batch, max_batch)

    def set_weights(self, graph: Graph) -> None:
        with self._gpu.current():
            network = Network(graph, self._asked, self.network.workspace)
            if self._warm_batch:
                network.warm(self._warm_batch)
        self._loaded, self.precision = network, network.precision

    def _make_resident(self, x: np.ndarray) -> Request:
        """Tunes for this batch and leaves `x` in the arena, for as long as the lock is held."""
        network = self.network
        request = Request(None, network.dtype, bucket(len(x)))
        network.tune([request.batch])
        _run(network, "forward", network.dtype, Slot(), self._plane_tasks(x))
        return request

    def time_forward(self, x: np.ndarray) -> float:
        workspace = self.network.workspace
        with self._gpu.current(), workspace.lock:
            graph = self.network.cuda_graph(self._make_resident(x))
            replays = 20 if driver.milliseconds(graph, workspace.stream, 3) < 50 else 3
            return statistics.median(driver.milliseconds(graph, workspace.stream, replays) for _ in range(5))

    def time_kernels(self, x: np.ndarray) -> list[KernelTime]:
        network = self.network
        with self._gpu.current(), network.workspace.lock:
            request = self._make_resident(x)
            launches, context = network.launches(request)[1], network.context(request.dtype, request.batch)
            times = time_launches(self._gpu, launches, network.workspace.stream, rounds=3)
        return [
            KernelTime(step.layer, launch.function, time, step_flops(step) * len(x), step_bytes(step, context))
            for step, launch, time in zip(network.plans[network.dtype].steps, launches, times, strict=True)
        ]

    def keep_shadow(self, keep: bool) -> None:
        with self._gpu.current():
            self.network.weights.keep_on_host(keep)

    def park(self) -> None:
        with self._gpu.current():
            self.network.park()

    def unpark(self) -> None:
        with self._gpu.current():
            self.network.weights.unpark()

    def close(self) -> None:
        network, self._loaded = self._loaded, None
        if network:
            with self._gpu.current(), network.workspace.lock:
                network.workspace.release(network)


def _read_scores(count: int, results: Sequence[np.ndarray], precision: Precision) -> list[Scores]:
    return [Scores(staging.read_floats(result, count), precision) for result in results]


def _answer_batch(
    network: Network,
    purpose: Purpose,
    slot: Slot,
    batch: Sequence[Task],
    read: Reader[Answer],
) -> list[Answer]:
    """An image that overflows fp16 runs again, alone, in fp32."""

    def checked(results: list[np.ndarray]) -> list[Answer]:
        if any(map(staging.overflowed, results)):
            raise ModelError(NOT_FINITE)
        return read(results, "fp32")

    results = _run(network, purpose, network.dtype, slot, batch)
    if network.dtype is DType.FP32:
        return checked(results)
    found = read(results, network.precision)
    if again := [k for k, result in enumerate(results) if staging.overflowed(result)]:
        log.warning("fp16 overflowed on %d of %d images; running them in fp32", len(again), len(batch))
    for k in again:
        (found[k],) = checked(_run(network.for_overflow(), purpose, DType.FP32, slot, batch[k : k + 1]))
    return found


def _run(network: Network, purpose: Purpose, dtype: DType, slot: Slot, tasks: Sequence[Task]) -> list[np.ndarray]:
    """Holds the lock only to put the work on the stream, so that the next call can queue behind it."""
    workspace, batch = network.workspace, bucket(len(tasks))
    staged = StagedBatch(workspace, slot, tasks, batch)
    request = Request(purpose, dtype, batch, staged.yuv)
    if not staged.refused:
        network.compile(request)
        with workspace.lock:
            graph, header = network.cuda_graph(request), Header(workspace.header, request.batch)
            workspace.stream.wait_event(slot.arrived)
            driver.copy(header.address, staged.header, header.size, workspace.stream)
            graph.launch(workspace.stream)
            slot.done.record(workspace.stream)
    for_host = {*staged.refused, *staged.doubtful()}
    (slot.arrived if staged.refused else slot.done).synchronize()
    if for_host:
        tasks = [task._replace(data=decoded(task.data)) if k in for_host else task for k, task in enumerate(tasks)]
        return _run(network, purpose, dtype, slot, tasks)
    return staged.results()
