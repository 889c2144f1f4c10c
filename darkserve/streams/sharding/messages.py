"""What a parent and a shard tell each other.

Each of a shard's channels does one `Job` at a time. After each `Report` it waits for the serial numbers of the frames
that the parent has let go of. The control connection carries the `Setup`, and then requests for pixels.
"""

import logging
from collections.abc import Sequence
from typing import Any, NamedTuple

from darkserve.engines.engine import Precision
from darkserve.graph.graph import Graph
from darkserve.media.inputs import Inputs
from darkserve.media.video.status import SourceStatus
from darkserve.options import Decode, DetectOptions
from darkserve.runtime.labels import Labels


class Setup(NamedTuple):
    """The model travels whole, since its files may have changed or have been pipes."""

    name: str
    version: str
    graph: Graph
    labels: Labels
    device: str
    precision: Precision
    options: DetectOptions
    fps: float | None
    track: bool
    decode: Decode
    inputs: Inputs
    shards: int
    log_level: int


class Job(NamedTuple):
    indices: Sequence[int]  # among the inputs: one video, or any number of streams
    side_by_side: int = 0  # videos, in all the shards


class Report(NamedTuple):
    answers: list[Any]
    statuses: dict[int, SourceStatus]  # now and then, and in a job's last report
    records: list[logging.LogRecord]
    last: bool = False
