"""A batch: the frames of several requests, run in one call to an engine."""

import time
from collections.abc import Callable
from typing import Any, NamedTuple, cast

import numpy as np

from darkserve.engines.engine import Boxes, Frame, SharedImage
from darkserve.errors import DeviceError, DeviceMemoryError
from darkserve.options import DetectOptions
from darkserve.runtime.request import Request
from darkserve.runtime.result_builder import NO_CHILDREN, Children
from darkserve.runtime.runner import Layout, Runner
from darkserve.runtime.second_stage import first_stage


class ModelLease(NamedTuple):
    """Keeps a model on its device."""

    runner: Runner
    release: Callable[[], None]


class Batch:
    def __init__(self, lease: ModelLease | None) -> None:
        self.lease = lease  # None if its model could not be loaded
        self.requests: list[Request] = []  # also those that were refused as it was formed
        self.frames: list[Frame] = []
        self.went_on: list[Request] = []  # to their second model
        self._layouts: list[Layout] = []  # one for each frame
        self._parts: list[tuple[Request, Layout, int]] = []  # with the number of its frames that run now

    def add(self, request: Request, runner: Runner) -> None:
        """Takes as many of the request's remaining frames as fit. A request that the model cannot run fails here."""
        self.requests.append(request)
        try:
            layout = self._layout_of(request, runner)
        except Exception as error:
            request.outcome = error
            return
        if len(layout.windows) == 1 and not request.first:
            if request.options.then:
                request.image = request.image or SharedImage(request.pixels)
            frames = [Frame(request.pixels, layout.placements[0], request.image)]
        else:
            request.image = request.image or SharedImage(request.pixels)
            done = len(request.outputs)
            frames = layout.crops(request.image, slice(done, done + runner.max_batch - len(self.frames)))
        self.frames += frames
        self._layouts += [layout] * len(frames)
        self._parts.append((request, layout, len(frames)))

    def _layout_of(self, request: Request, runner: Runner) -> Layout:
        """Neighbours mostly share their size and options, and so their layout."""
        if request.first:
            return runner.crop_layout(request.pixels.shape, cast(DetectOptions, request.options), request.first)
        if self._parts:
            last, layout, _ = self._parts[-1]
            if last.options is request.options and last.pixels.shape == request.pixels.shape:
                return layout
        return runner.layout(request.pixels.shape, request.options)

    def run(self, free_memory: Callable[[], bool]) -> None:
        """Gives each request its outcome, unless it has frames left. Raises only if the device or the model is gone."""
        if self.lease is None:
            return
        runner = self.lease.runner
        started = time.monotonic()
        with runner.in_use():
            outputs = _infer(runner, self.frames, self._layouts, free_memory)
            position = 0
            for request, layout, count in self._parts:
                request.started = request.started or started
                first = request.first
                _record(request, layout, outputs[position : position + count], runner)
                if request.first is not first:
                    self.went_on.append(request)
                position += count
        finished = time.monotonic()
        for request in self.requests:
            request.finished = finished

    def fail(self, error: Exception) -> None:
        for request in self.requests:
            if request.outcome is None:
                request.outcome = error


def _infer(runner: Runner, frames: list[Frame], layouts: list[Layout], free_memory: Callable[[], bool]) -> list[Any]:
    """Each frame's output or error. Work that fails is halved, until it fits in memory or one frame fails alone."""
    if not frames:
        return []
    try:
        return list(runner.infer(frames, layouts))
    except Exception as error:
        if is_fatal(error):
            raise
        failure = error
    if isinstance(failure, DeviceMemoryError) and free_memory():
        return _infer(runner, frames, layouts, free_memory)
    if len(frames) == 1:
        return [failure]
    del failure  # its traceback holds what the failed call had allocated
    half = len(frames) // 2
    first_half = _infer(runner, frames[:half], layouts[:half], free_memory)
    return first_half + _infer(runner, frames[half:], layouts[half:], free_memory)


def _record(request: Request, layout: Layout, outputs: list[Any], runner: Runner) -> None:
    """Adds the outputs of some of its frames to a request, and gives it its outcome once all have run."""
    for output in outputs:
        if isinstance(output, Exception):
            request.outcome = output
            return
    if request.outputs:
        assert request.builder
        if not request.builder.same_model(runner.builder):  # one version gives the whole answer, so it starts again
            request.outputs = ()
            return
        outputs = [*request.outputs, *outputs]
    request.builder = runner.builder
    if len(outputs) < len(layout.windows):
        request.outputs = outputs
        return
    try:
        if request.first:
            _end_second_stage(request, layout, outputs, runner)
        elif request.options.then:
            _end_first_stage(request, layout, outputs, runner)
        else:
            request.outcome = runner.rows(layout, outputs)
    except Exception as error:
        request.outcome = error


def _end_first_stage(request: Request, layout: Layout, outputs: list[Any], runner: Runner) -> None:
    """With boxes for the second model, the request has no outcome yet, and the scheduler queues it for that model."""
    options = cast(DetectOptions, request.options)
    boxes = cast(Boxes, runner.rows(layout, outputs))
    first = first_stage(boxes, runner.builder, options, layout.then_classes)
    if len(first.parents):
        request.first = first
        request.outputs = ()
    else:
        request.children = NO_CHILDREN
        request.outcome = boxes


def _end_second_stage(request: Request, layout: Layout, outputs: list[Any], runner: Runner) -> None:
    first = request.first
    assert first
    rows = runner.crop_rows(layout, outputs)
    request.children = Children(first.parents.tolist(), np.array(layout.windows), rows, first.truncated)
    request.children_builder = runner.builder
    request.builder = first.builder
    request.outcome = first.boxes


def is_fatal(error: Exception) -> bool:
    """Whether the device is lost, so that no later call can work."""
    return isinstance(error, DeviceError) and not isinstance(error, DeviceMemoryError)
