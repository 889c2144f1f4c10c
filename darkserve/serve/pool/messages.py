"""What `detect` and one of its engines tell each other.

Each of an engine's channels does one `Job` at a time. After each `Report` it waits for the serial numbers of the frames
that the parent has let go of. The control connection carries the `Setup`, and then requests for pixels.
"""

import logging
from collections.abc import Sequence
from typing import NamedTuple, Self

from darkserve.engines.choose import open_engine
from darkserve.engines.engine import Precision
from darkserve.graph.graph import Graph
from darkserve.media.inputs import Inputs
from darkserve.media.video.status import SourceStatus
from darkserve.options import Decode, DetectOptions
from darkserve.results import Detections
from darkserve.runtime.labels import Labels
from darkserve.runtime.runner import Runner
from darkserve.streams.pictures import Picture, Skipped


class ModelCopy(NamedTuple):
    """A model travels whole, since its files may have changed or have been pipes."""

    name: str
    version: str
    graph: Graph
    labels: Labels
    defaults: DetectOptions
    device: str
    precision: Precision

    @classmethod
    def of(cls, runner: Runner) -> Self:
        engine = runner.engine
        return cls(
            runner.name, runner.version, runner.graph, runner.labels, runner.defaults, engine.device, engine.precision
        )

    def open(self) -> Runner:
        engine = open_engine(self.graph, self.device, self.precision)
        return Runner(self.name, self.version, self.graph, engine, self.labels, self.defaults)


class Setup(NamedTuple):
    model: ModelCopy
    second: ModelCopy | None
    options: DetectOptions  # without `then`
    fps: float | None
    track: bool
    decode: Decode
    inputs: Inputs
    engines: int


class Job(NamedTuple):
    indices: Sequence[int]  # among the inputs: one video, or any number of streams
    side_by_side: int = 0  # videos, in all the engines


class HeldFrame(NamedTuple):
    """A result whose pixels stay in the engine."""

    serial: int
    picture: Picture
    found: Detections
    timing_ms: dict[str, float]


class Report(NamedTuple):
    frames: list[HeldFrame | Skipped]
    statuses: dict[int, SourceStatus]  # now and then, and in a job's last report
    records: list[logging.LogRecord]
    last: bool = False
