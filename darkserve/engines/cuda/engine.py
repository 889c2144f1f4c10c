"""The CUDA engine: bytes go up, one CUDA graph replays, and only results come down."""

import logging
import statistics
from bisect import bisect_right
from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from darkserve.engines.box_table import SCORES, box_counts
from darkserve.engines.cuda import driver, jpeg, staging
from darkserve.engines.cuda.network import Network, Request, bucket
from darkserve.engines.cuda.pre_post import Header, Purpose
from darkserve.engines.cuda.resident import crop_on_device, keep_decoded
from darkserve.engines.cuda.schedule import step_bytes, step_flops
from darkserve.engines.cuda.staging import StagedBatch, Task
from darkserve.engines.cuda.tuning import time_launches
from darkserve.engines.cuda.uploads import upload_of
from darkserve.engines.cuda.workspace import SLOTS, STAGING_BYTES, Slot, Workspace
from darkserve.engines.engine import (
    NOT_FINITE,
    Boxes,
    Crop,
    DevicePixels,
    Frame,
    Jpeg,
    KernelTime,
    Placement,
    Precision,
    Scores,
    Selection,
)
from darkserve.engines.resize import rows_read
from darkserve.errors import DarkserveError, DeviceMemoryError, ModelError
from darkserve.graph.dtype import DType
from darkserve.graph.graph import Graph

log = logging.getLogger(__name__)

Answer = TypeVar("Answer")
LARGEST_UNWARMED_BATCH = 32
_NO_BOXES = Selection(max_detections=0)
_NOWHERE = Placement(0, 0)


class _Work(NamedTuple, Generic[Answer]):
    """What a call asks of each of its batches."""

    purpose: Purpose
    words: int  # that come back for each image
    read: Callable[[np.ndarray, Precision], list[Answer]]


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
        return True

    def forward(self, x: np.ndarray) -> list[np.ndarray]:
        shapes = self.network.graph.output_shapes
        sizes = [shape.size for shape in shapes]
        with self._gpu.current():
            scores = self._answer(_Work("forward", sum(sizes), partial(_read_scores, sum(sizes))), _plane_tasks(x))
        rows = np.array([each.values for each in scores]) if len(scores) > 1 else scores[0].values[None]
        parts = np.split(rows, np.cumsum(sizes[:-1]), axis=1)
        return [np.ascontiguousarray(part).reshape(-1, *shape) for part, shape in zip(parts, shapes, strict=True)]

    def detect(self, frames: Sequence[Frame], selections: Sequence[Selection]) -> list[Boxes]:
        if not frames:
            return []
        work = _Work("detect", staging.box_words(selections), staging.read_boxes)
        with self._gpu.current():
            return self._answer(work, list(map(self._task, frames, selections)))

    def classify(self, frames: Sequence[Frame]) -> list[Scores]:
        size = self.network.graph.output_shapes[-1].size
        work = _Work("classify", size, partial(_read_scores, size))
        with self._gpu.current():
            return self._answer(work, [self._task(frame, _NO_BOXES) for frame in frames])

    def box_tables(self, inputs: np.ndarray | Sequence[Frame], threshold: float) -> list[np.ndarray]:
        graph = self.network.graph
        assert graph.detector
        shape = (sum(box_counts(graph)), SCORES.start + graph.detector.classes)
        words = shape[0] * shape[1]
        selection = Selection(threshold)
        with self._gpu.current():
            if isinstance(inputs, np.ndarray):
                tasks = _plane_tasks(inputs, selection)
            else:
                tasks = [self._task(frame, selection) for frame in inputs]
            purpose: Purpose = "table of planes" if isinstance(inputs, np.ndarray) else "table"
            found = self._answer(_Work(purpose, words, partial(_read_scores, words)), tasks)
        return [each.values.reshape(shape) for each in found]

    def _task(self, frame: Frame, selection: Selection) -> Task:
        pixels, placement, keep = frame
        if isinstance(pixels, Crop):
            pixels = crop_on_device(self.network.workspace, pixels)
        if isinstance(pixels, DevicePixels):
            if pixels.device == self.gpu_index:
                return Task(pixels, pixels.shape, placement, selection)
            pixels = pixels.decode()
        if isinstance(pixels, Jpeg):
            return Task(pixels, pixels.shape, placement, selection, keep)
        height = pixels.shape[0]
        rule = self.network.graph.preprocessing.resize
        rows = rows_read(height, placement.height, rule) if 2 * placement.height < height else None
        return Task(upload_of(pixels, rows), pixels.shape, placement, selection)

    def _on_host(self, task: Task) -> Task:
        """For a JPEG that the device cannot decode."""
        assert isinstance(task.source, Jpeg)
        pixels = task.keep.on_host() if task.keep else task.source.decode()
        return self._task(Frame(pixels, task.placement), task.selection)

    def _answer(self, work: _Work[Answer], tasks: list[Task]) -> list[Answer]:
        network = self.network
        most = self._warm_batch or LARGEST_UNWARMED_BATCH
        answers: list[Answer] = []
        while len(answers) < len(tasks):
            batch = tasks[len(answers) : len(answers) + most]
            with network.workspace.slot() as slot:
                if work.purpose != "forward":
                    batch = self._fit(batch, slot)
                answers += self._answer_batch(network, work, slot, batch)
        return answers

    def _fit(self, tasks: list[Task], slot: Slot) -> list[Task]:
        """The first tasks, at least one, that the slot holds once it has grown as far as it may."""
        ends = list(accumulate(map(staging.staged_bytes, tasks)))
        count = bisect_right(ends, self.network.workspace.staging_limit)
        if count and ends[count - 1] > STAGING_BYTES:
            try:
                with driver.our_errors():
                    slot.reserve_device(ends[count - 1])
            except DeviceMemoryError:
                count = bisect_right(ends, slot.staged.size if slot.staged else STAGING_BYTES)
        if not count and isinstance(tasks[0].source, Jpeg):
            return [self._on_host(tasks[0])]  # of which only the rows that are read need room
        return tasks[: max(1, count)]

    def _answer_batch(self, network: Network, work: _Work[Answer], slot: Slot, batch: list[Task]) -> list[Answer]:
        """An image that overflows fp16 runs again, alone, in fp32."""
        staged = _run(network, work, network.dtype, slot, batch)
        if undecoded := staged.undecoded():
            batch = [self._on_host(task) if k in undecoded else task for k, task in enumerate(batch)]
            staged = _run(network, work, network.dtype, slot, batch)
        results = staged.results()
        if any(task.keep for task in batch):
            keep_decoded(network.workspace, slot, staged, batch)
        if network.dtype is DType.FP32:
            return _finite(work, results)
        found = work.read(results, network.precision)
        again = staging.overflowed(results)
        if again:
            log.warning("fp16 overflowed on %d of %d images; running them in fp32", len(again), len(batch))
        for k in again:
            staged = _run(network.for_overflow(), work, DType.FP32, slot, batch[k : k + 1])
            (found[k],) = _finite(work, staged.results())
        return found

    def warm(self, max_batch: int, uploads: bool = True) -> None:
        with self._gpu.current():
            if uploads:
                self.network.workspace.fill_slots(max_batch)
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
        words = sum(shape.size for shape in network.graph.output_shapes)
        _run(network, _Work("forward", words, partial(_read_scores, words)), network.dtype, Slot(), _plane_tasks(x))
        return request

    def time_forward(self, x: np.ndarray) -> float:
        workspace = self.network.workspace
        with self._gpu.current(), workspace.lock:
            graph = self.network.cuda_graph(self._make_resident(x))
            replays = 20 if driver.milliseconds(graph, workspace.stream, 3) < 50 else 3
            return statistics.median(driver.milliseconds(graph, workspace.stream, replays) for _ in range(5))

    def time_batch(self, size: int) -> float:
        network = self.network
        workspace = network.workspace
        request = Request(network.purpose, network.dtype, bucket(size))
        with self._gpu.current():
            network.compile(request)
            with workspace.lock:
                graph = network.cuda_graph(request)
                header = Header(workspace.header, request.batch)
                driver.clear(header.address, header.size, workspace.stream)  # with no jobs, nothing is read or sent
                graph.launch(workspace.stream)  # the first run also loads the kernels
                return driver.milliseconds(graph, workspace.stream) / 1000

    def time_kernels(self, x: np.ndarray) -> list[KernelTime]:
        network = self.network
        with self._gpu.current(), network.workspace.lock:
            request = self._make_resident(x)
            launches, context = network.launches(request)[1], network.context(request.dtype, request.batch)
            times = time_launches(self._gpu, launches, network.workspace.stream, rounds=3)
        steps = network.plan(request.dtype, request.batch).steps
        return [
            KernelTime(step.layer, launch.function, time, step_flops(step) * len(x), step_bytes(step, context))
            for step, launch, time in zip(steps, launches, times, strict=True)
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


def _plane_tasks(x: np.ndarray, selection: Selection = _NO_BOXES) -> list[Task]:
    planes = np.ascontiguousarray(x, np.float32).view(np.uint8)
    return [Task(upload_of(image), image.shape, _NOWHERE, selection) for image in planes]


def _read_scores(count: int, results: np.ndarray, precision: Precision) -> list[Scores]:
    return [Scores(values, precision) for values in staging.read_floats(results, count)]


def _finite(work: _Work[Answer], results: np.ndarray) -> list[Answer]:
    """Of a run in fp32."""
    if staging.overflowed(results):
        raise ModelError(NOT_FINITE)
    return work.read(results, "fp32")


def _run(network: Network, work: _Work[Any], dtype: DType, slot: Slot, tasks: Sequence[Task]) -> StagedBatch:
    """Holds the lock only to put the work on the stream, so that the next call can queue behind it."""
    workspace = network.workspace
    batch = bucket(len(tasks))
    if isinstance(tasks[0].source, Jpeg):  # or a first start would compile the decoder alone, and then the network
        network.compile(Request(work.purpose, dtype, batch), beside=[jpeg.MODULE])
    staged = StagedBatch(workspace, slot, tasks, batch, work.words)
    request = Request(work.purpose, dtype, batch, staged.yuv)
    network.compile(request)
    with workspace.lock:
        graph = network.cuda_graph(request)
        header = Header(workspace.header, batch)
        driver.copy(header.address, staged.header.address, header.size, workspace.stream)
        if staged.waits:
            workspace.stream.wait_event(slot.arrived)
        graph.launch(workspace.stream)
        # Behind other calls or video decoders the wait is long, and the cores have better work.
        slot.record_done(workspace.stream, sleeps=staged.yuv or workspace.is_busy)
    slot.done.synchronize()
    return staged
