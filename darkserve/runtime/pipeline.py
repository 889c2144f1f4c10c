"""Feeds a model from files, videos and streams, and gives the results in order and in bounded memory.

For images, each thread of a pool decodes a chunk, submits it and finishes its results, so that little passes between
threads. A video or a stream has a thread of its own, which decodes its frames and finishes their results in order.
"""

import math
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import groupby
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, TypeVar, cast

from darkserve.engines.choose import gpu_index
from darkserve.engines.engine import Jpeg, Pixels
from darkserve.errors import DarkserveError, ImageError, OptionError
from darkserve.media.decode import naming
from darkserve.media.inputs import STDIN, Inputs, is_video
from darkserve.media.video.status import SourceStatus
from darkserve.options import DEFAULT_DECODE, ClassifyOptions, Decode, DetectOptions
from darkserve.results import Result
from darkserve.runtime.cameras import FairSemaphore, run_cameras, unless_all_fail
from darkserve.runtime.decoding import Decoder
from darkserve.runtime.local import LocalModel
from darkserve.runtime.pictures import Picture, PictureResult, R, Skipped
from darkserve.runtime.read_ahead import one_after_another
from darkserve.runtime.request import Request
from darkserve.runtime.runner import Runner
from darkserve.system.resources import usable_cores

if TYPE_CHECKING:
    from darkserve.media.video.frames import VideoFrame
    from darkserve.media.video.gpu_decoding import GpuDecoding

HELD_BYTES = 32 << 20  # of the host's memory, by one thread: large photos are submitted a few at a time
SAMPLED_FILES = 8
MOST_VIDEOS = 16  # side by side. A GPU needs as many to keep its decoders busy.
# A batch costs the host as much as several frames do, so the frames of many sources wait to share one.
_BATCH_INTERVAL_PER_SOURCE, _LONGEST_BATCH_INTERVAL = 0.0002, 0.01
_VIDEO_CHUNKS = 6  # under way, for all the videos together

T = TypeVar("T")
_Chunk = Sequence[Picture | Skipped]


class _Decoded(NamedTuple):
    picture: Picture
    request: Request
    begun: float
    ended: float


def as_is(answer: T) -> T:
    return answer


def videos_side_by_side(count: int) -> int:
    return min(count, max(2, usable_cores()), MOST_VIDEOS)


@dataclass
class Pipeline(Generic[R, T]):
    runner: Runner
    options: DetectOptions | ClassifyOptions
    finish: Callable[[PictureResult[R]], T]  # called from many threads, but in order for the frames of one source
    threads: int = 0  # 0: by the machine
    fps: float | None = None  # the most frames to run for each second of a video or stream
    track: bool = False
    decode: Decode = DEFAULT_DECODE
    draws: bool = False  # `finish` reads the pixels of most images, so they are best decoded on the host at once
    side_by_side: bool = False  # video files. What `finish` gives then waits on disk, so it should hold no pixels.
    end_video: Callable[[int], None] = lambda _: None  # called after the last `finish` of a video file, with its input
    model: LocalModel | None = None  # to share batches with other callers
    statuses: dict[int, SourceStatus] = field(default_factory=dict)  # by input. Any that `run` lacks, it adds.

    def __post_init__(self) -> None:
        self._model = self.model or LocalModel(self.runner)
        self._on_gpu = self.runner.engine.gpu_index is not None
        self._chunk_size = min(self.runner.max_batch, self.runner.engine.best_batch)
        self._mostly_jpegs = False  # that the GPU decodes
        self._frame_options, self._batch_interval = self.options, 0.0
        self._gpu_decoding: GpuDecoding | None = None
        if self.decode == "gpu" and not self._on_gpu:
            raise OptionError(
                f"Decoding on the GPU needs a model on a GPU, and this one is on {self.runner.engine.device}"
            )

    def _thread_count(self) -> int:
        if not self._on_gpu or self._mostly_jpegs:
            return 4
        return min(48, 2 + usable_cores() * 3 // 2)  # spare threads decode while others wait for the engine

    def _decoder(self) -> Decoder:
        """For image files."""
        return Decoder(self.runner, self.options, on_host=self.draws)

    def _interval_for(self, sources: int) -> float:
        if not self._on_gpu or getattr(self.options, "tile", None):  # one frame's tiles may fill a batch
            return 0
        return min((sources - 1) * _BATCH_INTERVAL_PER_SOURCE, _LONGEST_BATCH_INTERVAL)

    def run(self, inputs: Inputs) -> Generator[list[T | Skipped], None, None]:
        """A chunk at a time: the files in their order, then all the streams together."""
        sample = inputs.files[:: len(inputs.files) // SAMPLED_FILES + 1]
        self._mostly_jpegs = bool(sample) and all(map(self._decoder().left_to_gpu, sample))
        self.prepare(inputs)
        try:
            for video, group in groupby(range(len(inputs.files)), self.statuses.__contains__):
                yield from (self._videos if video else self._images)(inputs, list(group))
        finally:
            self._pool.shutdown(cancel_futures=True)
        if indices := range(len(inputs.files), len(inputs.files) + len(inputs.streams)):
            yield from unless_all_fail(self.streams(inputs, indices), [self.statuses[index] for index in indices])

    def prepare(self, inputs: Inputs, shards: int = 1) -> None:
        """Before `video` and `streams`. `shards` is the number of processes that decode on the GPU."""
        self.threads = self.threads or self._thread_count()
        self.statuses = self.statuses or statuses_of(inputs)
        if self.statuses and self._on_gpu and self.decode != "cpu":
            with suppress(OptionError):  # with no PyAV, each video is reported when its turn comes
                from darkserve.media.video.gpu_decoding import GpuDecoding

                self._gpu_decoding = GpuDecoding(gpu_index(self.runner.engine.device), self.decode == "gpu", shards)
        self._pool = ThreadPoolExecutor(self.threads, "pictures")

    def _images(self, inputs: Inputs, indices: list[int]) -> Iterator[list[T | Skipped]]:
        self._batch_interval = 0
        size, names = min(self._chunk_size, -(-len(indices) // self.threads)), inputs.files
        starts = range(0, len(indices), size)
        chunks = ([Picture(index, names[index]) for index in indices[start : start + size]] for start in starts)
        return _in_order(self._pool, partial(self._answer, finish=self.finish), chunks, self.threads + 2)

    def _videos(self, inputs: Inputs, indices: list[int]) -> Iterator[list[T | Skipped]]:
        count = min(len(indices), MOST_VIDEOS) if self._gpu_decoding else videos_side_by_side(len(indices))
        count = count if self.side_by_side else 1
        return one_after_another((partial(self.video, inputs, index, count) for index in indices), count)

    def video(
        self, inputs: Inputs, index: int, side_by_side: int, stop: threading.Event
    ) -> Generator[list[T | Skipped], None, None]:
        self._batch_interval = self._interval_for(side_by_side)
        status, finish = self.statuses[index], self._frame_finisher(index)
        status.state, ahead = "live", max(1, min(self.threads, _VIDEO_CHUNKS // side_by_side))
        with closing(self._frame_chunks(inputs, index, side_by_side)) as chunks:
            for answers in _in_order(self._pool, self._answer, chunks, ahead):
                if stop.is_set():
                    return
                yield [answer if isinstance(answer, Skipped) else finish(answer) for answer in answers]
        self.end_video(index)
        status.state = "ended"

    def _frame_chunks(self, inputs: Inputs, index: int, side_by_side: int) -> Generator[_Chunk, None, None]:
        name, status = inputs.files[index], self.statuses[index]
        size = 1 if name == STDIN else self._chunk_size  # a pipe may be live, and take long to fill a chunk
        chunk: list[Picture | Skipped] = []
        try:
            from darkserve.media.video.files import read_frames

            head = inputs.stdin_head * (name == STDIN)
            for frame in read_frames(name, self.fps, status, side_by_side, head, self._gpu_decoding):
                chunk.append(Picture(index, name, *frame))
                if len(chunk) == size or len(chunk) * math.prod(frame.pixels.shape) >= HELD_BYTES:
                    yield chunk
                    chunk = []
        except (ImageError, OptionError) as error:
            status.error = str(error) if isinstance(error, ImageError) else f"{name}: {error}"
            chunk.append(Skipped(status.error))
        yield chunk

    def streams(self, inputs: Inputs, indices: Sequence[int]) -> Generator[list[T | Skipped], None, None]:
        """Of those inputs, without end. While nothing comes, it gives empty lists."""
        from darkserve.media.video.camera import Camera

        statuses, finishers = [self.statuses[index] for index in indices], [*map(self._frame_finisher, indices)]
        # The scheduler's queue alone would not do: the cameras of a small batch would lap those of a large one.
        turn = FairSemaphore(self._chunk_size * (self.runner.engine.concurrency if self._on_gpu else 1))

        def answer(k: int, frame: "VideoFrame") -> T | Skipped:
            with turn:
                if statuses[k].state == "ended":  # a stop need not wait for every camera's turn
                    return Skipped(f"{statuses[k].source}: stopped")
                (found,) = self._answer([Picture(indices[k], statuses[k].source, *frame)])
            return found if isinstance(found, Skipped) else finishers[k](found)

        addresses, count = (inputs.streams[index - len(inputs.files)] for index in indices), len(inputs.streams)
        cameras = [
            Camera(address, status, self.fps, count, self._gpu_decoding, inputs.connection)
            for address, status in zip(addresses, statuses, strict=True)
        ]
        self._batch_interval = self._interval_for(count)
        return run_cameras(cameras, answer, self._batch_interval / 4)

    def _frame_finisher(self, index: int) -> Callable[[PictureResult[R]], T]:
        """For the frames of one source, in their order."""
        status, tracker = self.statuses[index], None
        if self.track:
            from darkserve.runtime.tracking import Tracker, with_low_scores

            assert isinstance(self.options, DetectOptions)
            tracker, self._frame_options = Tracker(self.options), with_low_scores(self.options)

        def finish(answer: PictureResult[Any]) -> T:
            status.frames += 1
            if tracker:
                answer = answer._replace(result=tracker.update(answer.result, answer.picture.seconds))
            return self.finish(answer)

        return finish

    def _answer(self, pictures: _Chunk, finish: Callable[[PictureResult[R]], Any] = as_is) -> list[Any]:
        answers: list[Any] = []
        waiting: list[_Decoded | Skipped] = []
        held = 0
        for picture in pictures:
            waiting.append(item := picture if isinstance(picture, Skipped) else self._decode(picture))
            if isinstance(item, _Decoded) and (held := held + _held_bytes(item.request.pixels)) >= HELD_BYTES:
                answers += self._infer(waiting, finish)
                waiting, held = [], 0
        return answers + self._infer(waiting, finish)

    def _decode(self, picture: Picture) -> _Decoded | Skipped:
        begun = time.monotonic()
        try:
            if picture.pixels is None:
                request = self._decoder().request(picture.source)
            else:
                request = Decoder(self.runner, self._frame_options).request(picture.pixels)
        except ImageError as error:
            return Skipped(naming(picture.source, error))
        return _Decoded(picture, request, begun, time.monotonic())

    def _infer(self, items: Sequence[_Decoded | Skipped], finish: Callable[[PictureResult[R]], T]) -> list[T | Skipped]:
        requests = [item.request for item in items if isinstance(item, _Decoded)]
        results = iter(self._model.run(requests, self._batch_interval))
        return [item if isinstance(item, Skipped) else _finished(finish, item, next(results)) for item in items]


def _held_bytes(pixels: Pixels) -> int:
    return pixels.data.size if isinstance(pixels, Jpeg) else math.prod(pixels.shape)


def statuses_of(inputs: Inputs) -> dict[int, SourceStatus]:
    """For each video and stream, by its place among the inputs."""
    videos = {index: name for index, name in enumerate(inputs.files) if is_video(name)}
    streams = dict(enumerate(inputs.stream_names(), len(inputs.files)))
    return {index: SourceStatus(name) for index, name in (videos | streams).items()}


def _in_order(
    pool: ThreadPoolExecutor, work: Callable[[_Chunk], T], chunks: Iterable[_Chunk], ahead: int
) -> Iterator[T]:
    pending: deque[Future[T]] = deque()
    for chunk in chunks:
        pending.append(pool.submit(work, chunk))
        while pending and (pending[0].done() or len(pending) > ahead):
            yield pending.popleft().result()
    while pending:
        yield pending.popleft().result()


def _finished(finish: Callable[[PictureResult[R]], T], item: _Decoded, result: Result | Exception) -> T | Skipped:
    picture, request, begun, decoded = item
    if isinstance(result, DarkserveError):
        return Skipped(naming(picture.source, result), live=picture.timestamp is not None)
    if isinstance(result, Exception):
        raise result
    started, finished = request.started, request.finished
    timing = {"decode": _ms(decoded - begun), "queue": _ms(started - decoded), "infer": _ms(finished - started)}
    return finish(PictureResult(picture, request.pixels, cast(R, result), timing))


def _ms(seconds: float) -> float:
    return round(1000 * seconds, 3)
