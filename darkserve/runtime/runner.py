"""A loaded network: an engine with its labels, options and image geometry. `darkserve.Model` is its public face."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import accumulate, islice, pairwise, starmap
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from darkserve.engines.boxes import path_probabilities
from darkserve.engines.choose import require_calibration
from darkserve.engines.engine import Boxes, Engine, Frame, Pixels, Placement, Scores, Selection, decoded
from darkserve.engines.host import outline
from darkserve.engines.nms import corners
from darkserve.errors import ChannelsError, DarkserveError, DeviceMemoryError, ModelError, WrongTaskError
from darkserve.graph.graph import Graph
from darkserve.graph.preprocessing import Preprocessing
from darkserve.media.image import Size, size_of
from darkserve.options import ClassifyOptions, DetectOptions, parse_count
from darkserve.results import Classification, Detections
from darkserve.runtime import tiling
from darkserve.runtime.labels import Labels
from darkserve.runtime.placement import centre_cropped, letterboxed, stretched
from darkserve.runtime.rwlock import ReadWriteLock

log = logging.getLogger(__name__)

Task = Literal["detect", "classify"]
WeightsReader = Callable[[Graph, Path], tuple[Graph, str]]  # the graph with a file's weights, and their version

DEFAULT_BATCH = 32
_FAR = 1e6  # image widths; an untrained network's box can be infinite, which JSON cannot hold
_TO_CORNERS = corners(np.eye(4, dtype=np.float32))


class DetectJob(NamedTuple):
    """One image, checked and laid out. Nothing in it can fail the batch that it joins."""

    frames: list[Frame]  # the whole image, then any tiles
    windows: list[tiling.Window]
    selection: Selection


class ClassifyJob(NamedTuple):
    frame: Frame
    top: int

    @property
    def frames(self) -> list[Frame]:
        return [self.frame]


Job = DetectJob | ClassifyJob


def _selection(labels: Labels, options: DetectOptions) -> Selection:
    return Selection(
        threshold=options.threshold,
        nms=options.nms,
        agnostic=options.agnostic,
        best_class=options.best_class,
        allowed=labels.allowed(options.classes),
        max_detections=options.max_detections,
        hier_thresh=options.hier_thresh,
    )


def _layout(
    network: Size, rules: Preprocessing, image: Size, letterbox: bool, tile: int | Literal["auto"] | None
) -> tuple[list[tiling.Window], list[Placement]]:
    windows = tiling.windows(image, None if tile is None else network if tile == "auto" else (tile, tile))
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
        self._lock = ReadWriteLock()
        self.max_batch = DEFAULT_BATCH
        self._closed = False
        self._selection = lru_cache(maxsize=64)(partial(_selection, self.labels))
        self.input_size: Size = self.graph.input_shape.width, self.graph.input_shape.height
        self.channels = self.graph.input_shape.channels
        self._layout = lru_cache(maxsize=64)(partial(_layout, self.input_size, self.graph.preprocessing))

    @property
    def task(self) -> Task | None:
        """None for a network that ends in a map and has no head."""
        if self.graph.detector:
            return "detect"
        return "classify" if self.graph.output_shapes[-1][1:] == (1, 1) else None

    def takes_jpeg(self) -> bool:
        return self.channels == 3 and self.engine.decodes_jpeg()

    def require(self, task: Task) -> None:
        if self.task != task:
            raise self._refusal(task)

    def _refusal(self, task: Task) -> WrongTaskError:
        instead = f"Use {self.task}" if self.task else "It has no head, so only forward runs it"
        return WrongTaskError(f"{self.name} cannot {task}. {instead}")

    def warm(self, max_batch: int | None = None, free_memory: Callable[[], bool] = lambda: False) -> None:
        """Prepares batches of up to `max_batch`. None takes the largest that fits the device, up to the default.

        On a full device, `free_memory` is called first, for as long as it says that it has freed some.
        """
        size = max_batch or DEFAULT_BATCH
        while True:
            try:
                self.engine.warm(size)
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

    def detect_job(self, pixels: Pixels, options: DetectOptions) -> DetectJob:
        """`pixels` are as `decode(source, self.channels)` gives them."""
        if not (detector := self.graph.detector):
            raise self._refusal("detect")
        letterbox = detector.letterbox if options.letterbox is None else options.letterbox
        windows, placements = self._layout(size_of(pixels), letterbox, options.tile)
        frames = [Frame(pixels, placements[0])]
        if len(windows) > 1:
            whole = decoded(pixels)
            views = [whole, *(whole[top:bottom, left:right] for left, top, right, bottom in windows[1:])]
            frames = list(map(Frame, views, placements))
        return DetectJob(frames, windows, self._selection(options))

    def classify_job(self, pixels: Pixels, top: int | str = 5) -> ClassifyJob:
        self.require("classify")
        return ClassifyJob(Frame(pixels, centre_cropped(size_of(pixels), self.input_size)), parse_count("top", top))

    def job(self, pixels: Pixels, options: DetectOptions | ClassifyOptions) -> Job:
        if pixels.shape[2] != self.channels:
            raise ChannelsError(f"{self.name} takes {self.channels} channels, and the image has {pixels.shape[2]}")
        if isinstance(options, DetectOptions):
            return self.detect_job(pixels, options)
        return self.classify_job(pixels, options.top)

    def infer(self, batch: Sequence[tuple[Any, int]]) -> Sequence[Boxes | Scores]:
        """The engine's output for each pair of a job and the number of one of its frames. Hold `in_use`, or a lease."""
        frames = [job.frames[k] for job, k in batch]
        if self.graph.detector:
            return self.engine.detect(frames, [job.selection for job, _ in batch])
        return self.engine.classify(frames)

    def results(self, done: Sequence[tuple[Any, Sequence[Any]]]) -> list[Any]:
        """For each pair of a job and the outputs of all its frames."""
        origin = {"model": self.name, "model_version": self.version, "device": self.engine.device}
        if not self.graph.detector:
            return [self._classification(job, scores, origin) for job, (scores,) in done]
        merged = [
            tiling.merge(found, job.windows, job.selection) if len(found) > 1 else found[0] for job, found in done
        ]
        return self._detections([job for job, _ in done], merged, origin)

    def detect(self, jobs: Sequence[DetectJob]) -> list[Detections]:
        return self._run_unscheduled(jobs)

    def classify(self, jobs: Sequence[ClassifyJob]) -> list[Classification]:
        return self._run_unscheduled(jobs)

    def _run_unscheduled(self, jobs: Sequence[Job]) -> list[Any]:
        """One call to the engine, with no queue and no recovery, as a measurement needs."""
        with self.in_use():
            outputs = iter(self.infer([(job, k) for job in jobs for k in range(len(job.frames))]))
            return self.results([(job, list(islice(outputs, len(job.frames)))) for job in jobs]) if jobs else []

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
            self.graph, self.version = graph, version

    def close(self) -> None:
        with self._lock.write():
            if not self._closed:
                self._closed = True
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

    def _classification(self, job: ClassifyJob, output: Scores, origin: dict[str, Any]) -> Classification:
        scores = path_probabilities(self.graph.tree, output.values) if self.graph.tree else output.values
        best = np.argsort(-scores, kind="stable")[: job.top].astype(np.int32)
        return Classification(
            labels=[self.labels.names[class_id] for class_id in best],
            scores=scores[best],
            class_ids=best,
            paths=self.labels.paths(best.tolist()),
            image_size=size_of(job.frame.pixels),
            precision=output.precision,
            **origin,
        )

    def _detections(self, jobs: Sequence[DetectJob], found: list[Boxes], origin: dict[str, Any]) -> list[Detections]:
        """The batch's boxes are converted together: on a GPU, NumPy's calls would otherwise outlast the network."""
        sizes, counts = [job.windows[0][2:] for job in jobs], [len(image.scores) for image in found]
        relative = np.fmin(np.fmax(np.concatenate([image.boxes for image in found]), -_FAR), _FAR)
        boxes = np.minimum(np.maximum(relative @ _TO_CORNERS, 0), 1)
        boxes *= np.array([size * 2 for size in sizes], np.float32).repeat(counts, axis=0)
        ids, names = np.concatenate([image.class_ids for image in found]).tolist(), self.labels.names
        labels, spans = [names[class_id] for class_id in ids], starmap(slice, pairwise(accumulate(counts, initial=0)))
        results, paths = [], self.labels.paths(ids)
        for rows, size, (_, scores, class_ids, truncated, precision) in zip(spans, sizes, found, strict=True):
            results.append(result := object.__new__(Detections))
            vars(result).update(  # a frozen dataclass's __init__ takes three times as long
                origin,
                labels=labels[rows],
                scores=scores,
                class_ids=class_ids,
                paths=paths and paths[rows],
                image_size=size,
                precision=precision,
                boxes=boxes[rows],
                relative_boxes=relative[rows],
                truncated=bool(truncated),
                track_ids=None,
            )
        return results
