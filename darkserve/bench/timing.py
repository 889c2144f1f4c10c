"""One measurement: a model on a device, in one precision, at one batch size."""

import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np

from darkserve.bench.checking import compare, compare_int8
from darkserve.bench.subject import Subject, network_input
from darkserve.engines.engine import KernelTime
from darkserve.engines.host import median_ms
from darkserve.graph.graph import Graph
from darkserve.graph.int8 import as_int8, int8_share
from darkserve.model import Model
from darkserve.runtime.runner import Runner

CALLERS = 3  # enough that one call's host work and copies overlap another's computing
DISTINCT_IMAGES = 3  # odd, so that a kernel that mixes up the images of a tile gives a wrong answer


@dataclass(frozen=True)
class Check:
    passed: bool
    largest_error: float  # as a share of the output's standard deviation
    rms_error: float
    cpu_ms_per_image: float
    speed_up: float


@dataclass
class Measurement:
    model: str
    device: str
    precision: str
    batch: int
    forward_ms: float
    from_file_ms: float | None
    end_to_end_ms: float | None
    images_per_s: float
    boxes: int | None
    tflops: float
    workspace_bytes: int
    hardware: str
    seeded: bool
    speed_up: float | None = None  # of forward_ms, over the widest precision that was timed
    int8_share: float | None = None  # of the FLOPs
    check: Check | None = None
    layers: list[KernelTime] | None = None


class Reference:
    """The NumPy definition's outputs and times. It runs each distinct image once, however many batches use it."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._outputs: list[list[np.ndarray]] = []
        self._simulated: list[list[np.ndarray]] = []  # in int8
        self._milliseconds: list[float] = []

    @cached_property
    def _int8_graph(self) -> Graph:
        return as_int8(self._graph)

    def check(self, runner: Runner, x: np.ndarray, forward_ms: float) -> Check:
        for image in x[len(self._outputs) : DISTINCT_IMAGES]:
            start = time.perf_counter()
            self._outputs.append([output[0] for output in self._graph.run(image[None])])
            self._milliseconds.append(1000 * (time.perf_counter() - start))
        outputs = [image for output in runner.forward(x) for image in output]
        expected, cpu_ms = _repeated(self._outputs, len(x)), statistics.median(self._milliseconds)
        if runner.engine.precision == "int8":
            for image in x[len(self._simulated) : DISTINCT_IMAGES]:
                self._simulated.append([output[0] for output in self._int8_graph.run(image[None])])
            verdict = compare_int8(outputs, _repeated(self._simulated, len(x)), expected)
        else:
            verdict = compare(outputs, expected, runner.engine.precision)
        return Check(verdict.passed, verdict.largest_error, verdict.rms_error, cpu_ms, cpu_ms * len(x) / forward_ms)


def _repeated(outputs: list[list[np.ndarray]], batch: int) -> list[np.ndarray]:
    """The distinct images' outputs as a batch has them, head by head."""
    return [outputs[k % DISTINCT_IMAGES][head] for head in range(len(outputs[0])) for k in range(batch)]


def _batch_of(image: np.ndarray, batch: int) -> np.ndarray:
    variants = image, image[:, :, ::-1], 1 - image
    return np.stack([variants[k % DISTINCT_IMAGES] for k in range(batch)])


def _calls_per_second(call: Callable[[], object], seconds: float) -> float:
    def keep_calling(until: float) -> int:
        call()
        calls = 1
        while time.perf_counter() < until:
            call()
            calls += 1
        return calls

    with ThreadPoolExecutor(CALLERS) as pool:
        list(pool.map(keep_calling, [0] * CALLERS))  # overlapping calls may need buffers that single ones did not
        start = time.perf_counter()
        calls = sum(pool.map(keep_calling, [start + seconds] * CALLERS))
        return calls / (time.perf_counter() - start)


def measure(
    runner: Runner, subject: Subject, batch: int, seconds: float, reference: Reference | None, layers: bool
) -> Measurement:
    engine, model = runner.engine, Model(runner)
    x = _batch_of(network_input(runner, subject.pixels), batch)
    images = [subject.pixels.copy() for _ in range(batch)]  # one array would stay in the host's cache
    calls: dict[str | None, Callable[[Any], object]] = {"detect": model.detect_batch, "classify": model.classify_batch}
    run = calls.get(runner.task)
    call = partial(run, images) if run else partial(model.forward, x)
    forward_ms = engine.time_forward(x)
    files = [bytes(bytearray(subject.file)) for _ in range(batch)] if subject.file else None
    return Measurement(
        model=subject.name,
        device=engine.device,
        precision=engine.precision,
        batch=batch,
        forward_ms=forward_ms,
        from_file_ms=median_ms(partial(run, files), seconds) if run and files else None,
        end_to_end_ms=median_ms(call, seconds) if runner.task else None,
        images_per_s=batch * _calls_per_second(call, seconds),
        boxes=len(model.detect_batch(images)[0]) if runner.task == "detect" else None,
        tflops=batch * runner.graph.flops / forward_ms / 1e9,
        workspace_bytes=engine.workspace_bytes,
        hardware=engine.hardware,
        seeded=subject.seeded is not None,
        int8_share=int8_share(runner.graph) if engine.precision == "int8" else None,
        check=reference.check(runner, x, forward_ms) if reference else None,
        layers=engine.time_kernels(x) if layers else None,
    )
