"""Gives each of a run's inputs its threads, and gives their results in order and in bounded memory.

For images, each thread of a pool decodes a chunk, submits it and finishes its results, so that little passes between
threads. A video or a camera has a thread of its own, which decodes its frames. Their results are finished in order.
"""

import math
import threading
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import groupby
from typing import TYPE_CHECKING, Generic, TypeVar

from darkserve.errors import DeviceMemoryError, OptionError
from darkserve.media.inputs import Inputs
from darkserve.media.video.status import SourceStatus
from darkserve.options import DEFAULT_DECODE, ClassifyOptions, Decode, DetectOptions
from darkserve.runtime.costs import host_jpeg_pixels
from darkserve.runtime.local import LocalModel
from darkserve.runtime.request_builder import RequestBuilder
from darkserve.runtime.runner import Runner
from darkserve.streams.cameras import batch_interval, run_cameras, unless_all_fail
from darkserve.streams.inference import Inference, in_order
from darkserve.streams.live_stream import LiveStream
from darkserve.streams.pictures import Picture, PictureResult, R, Skipped
from darkserve.streams.read_ahead import one_after_another
from darkserve.streams.stream import Stream, statuses_of
from darkserve.streams.tracking import Tracker, with_low_scores
from darkserve.streams.turns import FairSemaphore, model_turn
from darkserve.streams.video_files import frame_chunks, videos_side_by_side
from darkserve.system.resources import usable_cores

if TYPE_CHECKING:  # it needs PyAV
    from darkserve.media.video.gpu_decoding import GpuDecoding

_SAMPLED_FILES = 8  # that tell whether the GPU will decode the images
_QUICKLY_READ_PIXELS = 3_000_000  # a larger JPEG takes longer to read than its Python does
_LONG_RUN = 512  # images. Fewer do not repay timing the network.
_VIDEO_CHUNKS = 6  # under way, for all the videos together

T = TypeVar("T")


@dataclass
class Pipeline(Generic[R, T]):
    runner: Runner
    options: DetectOptions | ClassifyOptions
    output: Callable[[PictureResult[R]], T]  # called from many threads, but in order for the frames of one source
    threads: int = 0  # 0: by the machine
    fps: float | None = None  # the most frames to run for each second of a video or camera
    track: bool = False
    decode: Decode = DEFAULT_DECODE
    # `output` reads most pictures' pixels. So images are decoded on the host at once, and no batch's thread calls it.
    draws: bool = False
    side_by_side: bool = False  # video files. What `output` gives then waits on disk, so it should hold no pixels.
    end_video: Callable[[int], None] = lambda _: None  # called after the last `output` of a video file, with its input
    model: LocalModel | None = None  # to share batches with other callers
    statuses: dict[int, SourceStatus] = field(default_factory=dict)  # by input. If there are none, `run` makes them.

    def __post_init__(self) -> None:
        engine = self.runner.engine
        self._model = self.model or LocalModel(self.runner)
        self._image_builder = RequestBuilder(self.runner, self.options, on_host=self.draws)
        self._on_gpu = engine.gpu_index is not None
        self._chunk_size = min(self.runner.max_batch, engine.best_batch)
        self._gpu_decoding: GpuDecoding | None = None
        if self.decode == "gpu" and not self._on_gpu:
            raise OptionError(f"Decoding on the GPU needs a model on a GPU, and this one is on {engine.device}")

    def run(self, inputs: Inputs) -> Generator[list[T | Skipped], None, None]:
        """A chunk at a time: the files in their order, then all the cameras together."""
        self.prepare(inputs)
        try:
            for are_videos, indices in groupby(range(len(inputs.files)), key=lambda index: index in self.statuses):
                run_group = self._videos if are_videos else self._images
                yield from run_group(inputs, list(indices))
        finally:
            self._pool.shutdown(cancel_futures=True)
        cameras = range(len(inputs.files), len(inputs.files) + len(inputs.streams))
        if cameras:
            yield from unless_all_fail(self.cameras(inputs, cameras), [self.statuses[index] for index in cameras])

    def prepare(self, inputs: Inputs, processes: int = 1) -> None:
        """Before `video` and `cameras`. `processes` is the number that decode on the GPU."""
        gpu_pixels = self._choose_decoder(inputs.files) if self._on_gpu else 0
        self.threads = self.threads or self._thread_count(gpu_pixels)
        self.statuses = self.statuses or statuses_of(inputs)
        gpu_index = self.runner.engine.gpu_index
        if self.statuses and gpu_index is not None and self.decode != "cpu":
            with suppress(OptionError):  # with no PyAV, each video is reported when its turn comes
                from darkserve.media.video.gpu_decoding import GpuDecoding

                self._gpu_decoding = GpuDecoding(gpu_index, self.decode == "gpu", processes)
        self._pool = ThreadPoolExecutor(self.threads, "pictures")

    def _images(self, inputs: Inputs, indices: list[int]) -> Iterator[list[T | Skipped]]:
        size = min(self._chunk_size, math.ceil(len(indices) / self.threads))
        chunks = (
            [Picture(index, inputs.files[index]) for index in indices[start : start + size]]
            for start in range(0, len(indices), size)
        )
        inference = Inference(self._model, self._image_builder)
        return in_order(self._pool, partial(inference.run, output=self.output), chunks, ahead=self.threads + 2)

    def _videos(self, inputs: Inputs, indices: list[int]) -> Iterator[list[T | Skipped]]:
        count = videos_side_by_side(len(indices), bool(self._gpu_decoding)) if self.side_by_side else 1
        return one_after_another((partial(self.video, inputs, index, count) for index in indices), count)

    def video(
        self, inputs: Inputs, index: int, side_by_side: int, stop: threading.Event
    ) -> Generator[list[T | Skipped], None, None]:
        """One file, which runs beside `side_by_side` - 1 others."""
        stream = self._stream(index, side_by_side)
        stream.status.state = "live"
        chunks = frame_chunks(stream, inputs, self._chunk_size, self.fps, side_by_side, self._gpu_decoding)
        ahead = max(1, min(self.threads, _VIDEO_CHUNKS // side_by_side))
        with closing(chunks):
            for answers in in_order(self._pool, stream.run, chunks, ahead):
                if stop.is_set():
                    return
                yield [stream.deliver(answer) for answer in answers]
        self.end_video(index)
        stream.status.state = "ended"

    def cameras(self, inputs: Inputs, indices: Sequence[int]) -> Generator[list[T | Skipped], None, None]:
        """Those inputs together, without end. While nothing comes, it gives empty lists."""
        from darkserve.media.video.camera import Camera

        count = len(inputs.streams)
        addresses = dict(enumerate(inputs.streams, len(inputs.files)))
        cameras = [
            Camera(addresses[index], self.statuses[index], self.fps, count, self._gpu_decoding, inputs.connection)
            for index in indices
        ]
        turn = model_turn(self.runner)
        streams = [self._live_stream(index, count, turn) for index in indices]
        gather_seconds = batch_interval(self.runner, self.options, count) / 4
        return run_cameras(cameras, streams, gather_seconds)

    def _stream(self, index: int, sources: int) -> Stream[T]:
        """For an input that runs as one of so many `sources`."""
        builder, tracker = self._builder_and_tracker()
        inference = Inference(self._model, builder, batch_interval(self.runner, self.options, sources))
        return Stream(index, self.statuses[index], inference, tracker, self.output)

    def _live_stream(self, index: int, sources: int, turn: FairSemaphore) -> LiveStream[T]:
        builder, tracker = self._builder_and_tracker()
        return LiveStream(
            input=index,
            status=self.statuses[index],
            builder=builder,
            begin=self._model.begin,
            batch_interval=batch_interval(self.runner, self.options, sources),
            turn=turn,
            tracker=tracker,
            output=self.output,
            output_is_quick=not self.draws,
        )

    def _builder_and_tracker(self) -> tuple[RequestBuilder, Tracker | None]:
        if not self.track:
            return RequestBuilder(self.runner, self.options), None
        assert isinstance(self.options, DetectOptions)
        return RequestBuilder(self.runner, with_low_scores(self.options)), Tracker(self.options)

    def _thread_count(self, gpu_pixels: int) -> int:
        if 0 < gpu_pixels <= _QUICKLY_READ_PIXELS:
            return 2  # one reads files while the other waits for the card. More only pass the GIL around.
        if gpu_pixels or not self._on_gpu:
            return 4
        return min(48, 2 + usable_cores() * 3 // 2)  # spare threads decode while others wait for the engine

    def _choose_decoder(self, files: Sequence[str]) -> int:
        """From a sample of the image files. Gives the pixels of its largest if the GPU will decode them, or else 0."""
        sample = [self._image_builder.left_to_gpu(name) for name in files[:: len(files) // _SAMPLED_FILES + 1]]
        sizes = [math.prod(request.pixels.shape[:2]) for request in sample if request]
        if not sample or len(sizes) < len(sample):
            return 0
        with suppress(DeviceMemoryError):  # a full batch does not fit, and the scheduler will halve it
            if len(files) >= _LONG_RUN and max(sizes) <= host_jpeg_pixels(self.runner):
                self._image_builder = RequestBuilder(self.runner, self.options, on_host=True)
                return 0
        return max(sizes)
