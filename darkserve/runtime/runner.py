"""A loaded network: an engine with its labels, options and image geometry. `darkserve.Model` is its public face."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from itertools import islice
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from darkserve.engines.boxes import path_probabilities
from darkserve.engines.choose import FORKED, require_calibration
from darkserve.engines.engine import (
    Boxes,
    Crop,
    Engine,
    Frame,
    Pixels,
    Placement,
    Scores,
    Selection,
    SharedImage,
    decoded,
)
from darkserve.engines.host import outline
from darkserve.errors import ChannelsError, DarkserveError, DeviceError, DeviceMemoryError, ModelError, WrongTaskError
from darkserve.graph.graph import Graph
from darkserve.graph.preprocessing import Preprocessing
from darkserve.media.image import Size, array_pixels, size_of
from darkserve.options import ClassifyOptions, DetectOptions, check_second_model
from darkserve.runtime import tiling
from darkserve.runtime.labels import Labels
from darkserve.runtime.merging import merge
from darkserve.runtime.placement import centre_cropped, letterboxed, stretched, unscaled
from darkserve.runtime.result_builder import Ranking, ResultBuilder, Rows
from darkserve.runtime.rwlock import ReadWriteLock
from darkserve.runtime.second_stage import FirstStage, crop_windows
from darkserve.system import forking

log = logging.getLogger(__name__)

Task = Literal["detect", "classify"]
TaskOptions = DetectOptions | ClassifyOptions
WeightsReader = Callable[[Graph, Path], tuple[Graph, str]]  # the graph with a file's weights, and their version

DEFAULT_BATCH = 32
_CLASSIFIER_DEFAULTS = ClassifyOptions()
_CONVERSIONS = {(3, 1), (4, 1), (4, 3)}  # of channels: to grey from RGB, and to either from RGBA


class Layout(NamedTuple):
    """How an image of one size runs with one set of options. Nothing in it can fail the batch that it joins."""

    windows: Sequence[Sequence[int]]  # as `tiling.Window`: the whole image and any tiles, or a second model's crops
    placements: list[Placement]  # one for each window
    selection: Selection = Selection()  # for a detector
    top: int = 0  # for a classifier
    then_classes: np.ndarray | None = None  # a bool for each class id whose boxes go to a second model; None for all

    def frames(self, pixels: Pixels) -> list[Frame]:
        """One for each window."""
        if len(self.windows) == 1:
            return [Frame(pixels, self.placements[0])]
        return self.crops(SharedImage(pixels), slice(None))

    def crops(self, image: SharedImage, part: slice) -> list[Frame]:
        """The frames of some of the windows."""
        channels = image.pixels.shape[2]
        return [
            Frame(Crop(image, left, top, (bottom - top, right - left, channels)), placement)
            for (left, top, right, bottom), placement in zip(self.windows[part], self.placements[part], strict=True)
        ]


def _selection(labels: Labels, classes: Sequence[str | int] | None, **limits: Any) -> Selection:
    return Selection(allowed=labels.allowed(classes), **limits)


def _views(
    network: Size, rules: Preprocessing, image: Size, letterbox: bool, tile: int | Literal["auto"] | None
) -> tuple[list[tiling.Window], list[Placement]]:
    tile_size = network if tile == "auto" else (tile, tile) if tile else None
    windows = tiling.windows(image, tile_size)
    sizes = [(right - left, bottom - top) for left, top, right, bottom in windows]
    return windows, [letterboxed(size, network, rules) if letterbox else stretched(network) for size in sizes]


@dataclass(eq=False)
class Runner:
    """May be shared between threads. Each call runs wholly on one version of the weights."""

    name: str
    version: str
    graph: Graph
    engine: Engine
    labels: Labels
    defaults: DetectOptions  # darkserve.toml's; `defaults.updated(...)` gives a request's options
    read_weights: WeightsReader | None = None

    def __post_init__(self) -> None:
        self.max_batch = DEFAULT_BATCH
        self.input_size: Size = (self.graph.input_shape.width, self.graph.input_shape.height)
        self.channels = self.graph.input_shape.channels
        self.builder = ResultBuilder(self.name, self.version, self.engine.device, self.input_size, self.labels)
        self._lock = ReadWriteLock()
        self._closed = False
        self._forked = False  # its GPU belongs to the parent process
        self._selections = lru_cache(maxsize=64)(partial(_selection, self.labels))
        self._then_classes = lru_cache(maxsize=64)(partial(self.labels.allowed, option="then_classes"))
        self._views = lru_cache(maxsize=64)(partial(_views, self.input_size, self.graph.preprocessing))
        forking.register(self)

    def after_fork(self) -> None:
        self._lock = ReadWriteLock()
        if self.engine.gpu_index is not None:
            forking.abandon(self.engine)
            self._forked = True

    @property
    def task(self) -> Task | None:
        """None for a network that ends in a map and has no head."""
        if self.graph.detector:
            return "detect"
        return "classify" if self.graph.output_shapes[-1][1:] == (1, 1) else None

    def takes_jpeg(self) -> bool:
        return self.channels == 3 and self.engine.decodes_jpeg()

    def require(self, task: Task) -> None:
        self._check_open()
        if self.task != task:
            instead = f"Use {self.task}" if self.task else "It has no head, so only forward runs it"
            raise WrongTaskError(f"{self.name} cannot {task}. {instead}")

    def warm(
        self, max_batch: int | None = None, free_memory: Callable[[], bool] = lambda: False, uploads: bool = True
    ) -> None:
        """Prepares batches of up to `max_batch`. None takes the largest that fits the device, up to the default.

        On a full device, `free_memory` is called first, for as long as it says that it has freed some. `uploads` is as
        for `Engine.warm`.
        """
        size = max_batch or DEFAULT_BATCH
        while True:
            try:
                self.engine.warm(size, uploads)
                break
            except DeviceMemoryError:
                if free_memory():
                    continue
                if max_batch or size == 1:
                    raise
                size -= 4 if size > 8 else 1  # a GPU runs the sizes between as the next one up
        if size < DEFAULT_BATCH and not max_batch:
            log.warning("%s: the largest batch that fits on %s is %d", self.name, self.engine.device, size)
        self.max_batch = size

    def layout(self, shape: tuple[int, ...], options: TaskOptions) -> Layout:
        """Checks an image's (H, W, C) shape and its options against the model, and places it on the network's input."""
        height, width, channels = shape
        size = (width, height)
        if channels != self.channels:
            self._check_channels(channels, converts=bool(options.then))
        if not isinstance(options, DetectOptions):
            self.require("classify")
            return Layout([tiling.Window(0, 0, *size)], [centre_cropped(size, self.input_size)], top=options.top)
        self.require("detect")
        assert self.graph.detector
        letterbox = self.graph.detector.letterbox if options.letterbox is None else options.letterbox
        windows, placements = self._views(size, letterbox, options.tile)
        then_classes = self._then_classes(options.then_classes) if options.then else None
        return Layout(windows, placements, self._selection(options, options.threshold), then_classes=then_classes)

    def crop_layout(self, shape: tuple[int, ...], options: DetectOptions, first: FirstStage) -> Layout:
        """As `layout`, for this model as the second one: a window on the image for each box that goes on."""
        height, width, channels = shape
        self._check_channels(channels, converts=True)
        self.check_follows(first.builder.model, options, same=first.builder is self.builder)
        windows = crop_windows(first, (width, height), self.input_size, options).tolist()
        sizes = [(right - left, bottom - top) for left, top, right, bottom in windows]
        detects = self.graph.detector is not None
        if options.then_window:
            placements = [unscaled(sizes[0], self.input_size, repeat_edges=not detects)] * len(sizes)
        elif detects:
            placements = [letterboxed(size, self.input_size, self.graph.preprocessing) for size in sizes]
        else:
            placements = [centre_cropped(size, self.input_size) for size in sizes]
        if not detects:
            return Layout(windows, placements, top=_CLASSIFIER_DEFAULTS.top)
        threshold = self.defaults.threshold if options.then_threshold is None else options.then_threshold
        return Layout(windows, placements, self._selection(self.defaults, threshold))

    def check_options(self, options: DetectOptions) -> None:
        """Refuses an unknown class before there is an image, and so only once."""
        self.labels.allowed(options.classes)
        self._then_classes(options.then_classes)

    def check_follows(self, first: str, options: DetectOptions, same: bool) -> None:
        """Refuses to be the second model of the one called `first`, if it cannot be. `same`: it is that one."""
        self._check_open()
        task = self.task
        if task is None:
            raise WrongTaskError(f"then: {self.name} neither detects nor classifies")
        check_second_model(first, options, self.name, self.defaults if task == "detect" else _CLASSIFIER_DEFAULTS, same)

    def _check_channels(self, channels: int, converts: bool) -> None:
        """An image for two models is decoded for the one with more channels, and converted for the other."""
        if channels != self.channels and not (converts and (channels, self.channels) in _CONVERSIONS):
            raise ChannelsError(f"{self.name} takes {self.channels} channels, and the image has {channels}")

    def _selection(self, options: DetectOptions, threshold: float) -> Selection:
        """The cache does not hold the options, or it would keep their second model alive."""
        return self._selections(
            options.classes,
            threshold=threshold,
            nms=options.nms,
            agnostic=options.agnostic,
            best_class=options.best_class,
            max_detections=options.max_detections,
            hier_thresh=options.hier_thresh,
        )

    def infer(self, frames: Sequence[Frame], layouts: Sequence[Layout]) -> Sequence[Boxes | Scores]:
        """The engine's output for each frame, given the layout that it comes from. Hold `in_use`."""
        frames = [frame if frame.pixels.shape[2] == self.channels else self._converted(frame) for frame in frames]
        if self.graph.detector:
            return self.engine.detect(frames, [layout.selection for layout in layouts])
        return self.engine.classify(frames)

    def _converted(self, frame: Frame) -> Frame:
        pixels = frame.keep.on_host() if frame.keep else decoded(frame.pixels)
        return Frame(array_pixels(pixels, self.channels, max_pixels=pixels.size, bgr=False), frame.placement)

    def crop_rows(self, layout: Layout, outputs: Sequence[Any]) -> Sequence[Rows]:
        """The answer for each window of a `crop_layout`."""
        return outputs if self.graph.detector else [self._ranking(output, layout.top) for output in outputs]

    def rows(self, layout: Layout, outputs: Sequence[Any]) -> Rows:
        """One image's answer, from the outputs of all its frames."""
        if not self.graph.detector:
            return self._ranking(outputs[0], layout.top)
        if len(outputs) == 1:
            return outputs[0]
        return merge(outputs, layout.windows, layout.selection)

    def _ranking(self, output: Scores, top: int) -> Ranking:
        scores = path_probabilities(self.graph.tree, output.values) if self.graph.tree else output.values
        best = np.argsort(-scores, kind="stable")[:top].astype(np.int32)
        return Ranking(scores[best], best, output.precision)

    def run(self, images: Sequence[Pixels], options: TaskOptions) -> list[Any]:
        """The images' results from one call to the engine, with no queue and no recovery, as a measurement needs."""
        layouts = [self.layout(pixels.shape, options) for pixels in images]
        frames = [frame for pixels, layout in zip(images, layouts, strict=True) for frame in layout.frames(pixels)]
        with self.in_use():
            outputs = iter(self.infer(frames, [layout for layout in layouts for _ in layout.windows]))
            rows = [self.rows(layout, list(islice(outputs, len(layout.windows)))) for layout in layouts]
            return self.builder.build(rows, list(map(size_of, images)), [()] * len(images))

    def forward(self, x: np.ndarray) -> list[np.ndarray]:
        with self.in_use():
            return self.engine.forward(x)

    def load_weights(self, path: Path) -> None:
        if self.read_weights is None:
            raise ModelError(f"{self.name} was not read from a cfg, so it cannot read a weights file")
        self._check_open()
        graph, version = self.read_weights(self.graph, path)
        require_calibration(graph, self.engine.precision, str(path))
        with self._lock.write():
            self._check_open()
            self.engine.set_weights(graph)
            self.graph = graph
            self.version = version
            self.builder = replace(self.builder, version=version)

    def close(self) -> None:
        with self._lock.write():
            if self._closed:
                return
            self._closed = True
            if not self._forked:
                self.engine.close()
            self.graph = outline(self.graph)

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Holds off `load_weights` and `close`. It is not reentrant."""
        with self._lock.read():
            self._check_open()
            yield

    def _check_open(self) -> None:
        if self._closed:
            raise DarkserveError(f"{self.name} is closed")
        if self._forked:
            raise DeviceError(FORKED)
