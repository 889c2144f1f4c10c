"""The pipeline of the parent process, and how many shards a run should have."""

import logging
import math
import pickle
import queue
import sys
import threading
from collections.abc import Generator, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, field
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import TypeVar, cast

from darkserve.engines.choose import gpu_index
from darkserve.media.inputs import STDIN, Inputs, is_video
from darkserve.options import DetectOptions
from darkserve.results import Detections
from darkserve.runtime.runner import Runner
from darkserve.streams.pictures import Skipped
from darkserve.streams.pipeline import Pipeline
from darkserve.streams.sharding.messages import Job, Report, Setup
from darkserve.streams.sharding.shard import Shard
from darkserve.streams.video_files import MOST_VIDEOS
from darkserve.system.resources import usable_cores

T = TypeVar("T")

# What one process keeps up with on a slow core, with room to spare.
STREAMS_EACH, TRACKED_STREAMS_EACH, VIDEOS_EACH = 24, 16, 4
LEAST_VIDEO_BYTES = 64 << 20  # for each process. Less is done before it has started.
_DEVICE_BYTES = 1 << 30  # that a process takes besides the weights: its context, staging buffers and workspace


def shard_count(runner: Runner, inputs: Inputs, track: bool) -> int:
    """1 means no other process. They may take half of the GPU's free memory."""
    if runner.engine.gpu_index is None or sys.platform == "win32":
        return 1
    from darkserve.engines import cuda

    sizes = [*filter(None, map(_video_bytes, inputs.files))]
    for_videos = min(min(len(sizes), MOST_VIDEOS) // VIDEOS_EACH, sum(sizes) // LEAST_VIDEO_BYTES)
    for_streams = math.ceil(len(inputs.streams) / (TRACKED_STREAMS_EACH if track else STREAMS_EACH))
    if (wanted := min(max(for_videos, for_streams), usable_cores() // 2)) <= 1:
        return 1
    with cuda.using(gpu_index(runner.engine.device)) as free_bytes:
        return max(1, min(wanted, free_bytes // 2 // (_DEVICE_BYTES + runner.engine.weight_bytes)))


def _video_bytes(name: str) -> int:
    """0 for an input that stays in this process: an image, standard input, a pipe, or a file that cannot be read."""
    with suppress(OSError, ValueError):
        if is_video(name) and name != STDIN and Path(name).is_file():
            return Path(name).stat().st_size
    return 0


@dataclass
class ShardedPipeline(Pipeline[Detections, T]):
    """Images stay in this process. The shards end with `owner`, and so do the pixels of the results."""

    shards: int = field(kw_only=True)
    owner: ExitStack = field(kw_only=True)

    def prepare(self, inputs: Inputs, shards: int = 1) -> None:
        videos = min(sum(_video_bytes(name) > 0 for name in inputs.files), MOST_VIDEOS)
        count = min(self.shards, max(videos, len(inputs.streams)))
        channels = max(1, math.ceil(videos / max(1, count)))
        self._shards = [self.owner.enter_context(closing(Shard(channels))) for _ in range(count)]
        self._idle: queue.SimpleQueue[tuple[Shard, Connection]] = queue.SimpleQueue()
        for k in range(channels):
            for shard in self._shards:
                self._idle.put((shard, shard.channels[k]))
        self._said: set[str] = set()
        runner, level = self.runner, logging.getLogger("darkserve").getEffectiveLevel()
        model = runner.name, runner.version, runner.graph, runner.labels, runner.engine.device, runner.engine.precision
        work = cast(DetectOptions, self.options), self.fps, self.track, self.decode, inputs
        setup = pickle.dumps(Setup(*model, *work, count, level))
        for shard in self._shards:
            shard.set_up(setup)
        super().prepare(inputs, shards)

    def video(
        self, inputs: Inputs, index: int, side_by_side: int, stop: threading.Event
    ) -> Generator[list[T | Skipped], None, None]:
        if not self._shards or not _video_bytes(inputs.files[index]):
            yield from super().video(inputs, index, side_by_side, stop)
            return
        shard, channel = self._idle.get()
        shard.start(channel, Job([index], side_by_side))
        while not (report := self._receive(shard, channel)).last:
            if stop.is_set():
                return
            yield report.answers
        self._idle.put((shard, channel))
        self.end_video(index)

    def cameras(self, inputs: Inputs, indices: Sequence[int]) -> Generator[list[T | Skipped], None, None]:
        shards = {shard.channels[0]: shard for shard in self._shards[: len(indices)]}
        for k, (channel, shard) in enumerate(shards.items()):
            shard.start(channel, Job(indices[k :: len(shards)]))
        while True:
            ready = cast(list[Connection], wait(list(shards)))
            yield [answer for channel in ready for answer in self._receive(shards[channel], channel).answers]

    def _receive(self, shard: Shard, channel: Connection) -> Report:
        report = shard.receive(channel, self.finish)
        for index, status in report.statuses.items():
            vars(self.statuses[index]).update(vars(status))
        for record in report.records:
            if (once := getattr(record, "once", None)) not in self._said:
                logging.getLogger(record.name).handle(record)
            if once:
                self._said.add(once)
        return report
