"""Runs live streams together, and gives their results as they come.

Each camera's thread runs one frame at a time. When there is too much to do, the cameras take turns at a first-come,
first-served semaphore, and each drops the frames that came while it waited.
"""

import queue
import threading
import time
from collections import deque
from collections.abc import Generator, Sequence
from contextlib import closing, suppress
from typing import TYPE_CHECKING, TypeVar

from darkserve.errors import ImageError
from darkserve.media.video.status import SourceStatus
from darkserve.runtime.runner import Runner, TaskOptions
from darkserve.streams.pictures import Skipped
from darkserve.streams.stream import Stream
from darkserve.system.resources import usable_cores

if TYPE_CHECKING:  # they need PyAV
    from darkserve.media.video.camera import Camera
    from darkserve.media.video.frames import VideoFrame

T = TypeVar("T")

PATIENCE_SECONDS = 10.0  # for the first frame of any camera
# Cameras at once. Each waits 4 to 10 ms for a frame, so with 16 a card's decoders stand idle while cameras queue.
DECODING_ON_GPU = 64
# A batch costs the host as much as several frames do, so the frames of many sources wait to share one.
_BATCH_INTERVAL_PER_SOURCE = 0.0002
_LONGEST_BATCH_INTERVAL = 0.01
_LONGEST_TRACKED_BATCH_INTERVAL = 0.025  # tracking gains from longer runs too
_POLL_SECONDS = 0.1


class FairSemaphore:
    """First come, first served, which `threading.Semaphore` is not."""

    def __init__(self, places: int) -> None:
        self._free = places
        self._lock = threading.Lock()
        self._waiting: deque[threading.Lock] = deque()  # an Event is slower, and this runs twice for each frame

    def __enter__(self) -> None:
        with self._lock:
            if self._free:
                self._free -= 1
                return
            turn = threading.Lock()
            turn.acquire()
            self._waiting.append(turn)
        turn.acquire()  # until another thread leaves, and releases it

    def __exit__(self, *exception: object) -> None:
        with self._lock:
            if self._waiting:
                self._waiting.popleft().release()
            else:
                self._free += 1


class DecodingTurns:
    """At which the cameras of one process queue to decode."""

    def __init__(self) -> None:
        # On the CPU, more threads would only fight for the cores and the GIL.
        self._turns = {"cpu": FairSemaphore(usable_cores()), "gpu": FairSemaphore(DECODING_ON_GPU)}

    def next_frame(self, camera: "Camera") -> "VideoFrame | None":
        """None once it is closed."""
        frame = camera.next_frame(self._turns[camera.status.decoder])
        if frame:
            camera.status.has_given_a_frame = True
        return frame


def frames_at_once(runner: Runner) -> int:
    """How many of the cameras' frames may be in the model's queue or batches."""
    engine = runner.engine
    return min(runner.max_batch, engine.best_batch) * (1 if engine.gpu_index is None else engine.concurrency)


def batch_interval(runner: Runner, options: TaskOptions, sources: int, tracked: bool = False) -> float:
    """How long the frames of one of so many videos or cameras may wait for a fuller batch."""
    if runner.engine.gpu_index is None or getattr(options, "tile", None):  # one frame's tiles may fill a batch
        return 0
    longest = _LONGEST_TRACKED_BATCH_INTERVAL if tracked else _LONGEST_BATCH_INTERVAL
    return min((sources - 1) * _BATCH_INTERVAL_PER_SOURCE, longest)


def run_cameras(
    cameras: Sequence["Camera"], streams: Sequence[Stream[T]], most_frames: int, gather_seconds: float
) -> Generator[list[T | Skipped], None, None]:
    """Runs each camera's frames through its stream. It closes the cameras.

    Answers that come within `gather_seconds` are given together, and a wait gives none.
    """
    answers: queue.SimpleQueue[tuple[int, T | Skipped | BaseException]] = queue.SimpleQueue()
    credits = [threading.Semaphore() for _ in cameras]  # a camera goes on once its last answer has been taken
    decoding = DecodingTurns()
    # The scheduler's queue alone would not do: the cameras of a small batch would lap those of a large one.
    model_turn = FairSemaphore(most_frames)

    def follow(index: int) -> None:
        camera = cameras[index]
        try:
            # A packet first: the credit is nearly always back by then, so the thread is woken once and not twice.
            while camera.wait_for_packets() and credits[index].acquire():
                frame = decoding.next_frame(camera)
                if not frame:
                    break
                answers.put((index, run_frame(streams[index], frame, model_turn)))
        except BaseException as error:
            answers.put((index, error))

    threads = [threading.Thread(target=follow, args=(k,), daemon=True, name="camera") for k in range(len(cameras))]
    try:
        for thread in threads:
            thread.start()
        while True:
            batch: list[T | Skipped] = []
            for index, item in _gather(answers, gather_seconds):
                if isinstance(item, BaseException):
                    raise item
                batch.append(item)
                credits[index].release()
            yield batch
    finally:
        for camera, credit in zip(cameras, credits, strict=True):
            camera.close()
            credit.release()
        for thread in filter(threading.Thread.is_alive, threads):
            thread.join()


def run_frame(stream: Stream[T], frame: "VideoFrame", turn: FairSemaphore) -> T | Skipped:
    with turn:
        if stream.status.state == "ended":  # a stop need not wait for every camera's turn
            return Skipped(f"{stream.status.source}: stopped")
        answer = stream.run_live(frame)
    return stream.deliver(answer)


def _gather(items: queue.SimpleQueue[T], seconds: float) -> list[T]:
    """Waits briefly for one, and takes with it those that come within `seconds`."""
    gathered = []
    with suppress(queue.Empty):
        gathered.append(items.get(timeout=_POLL_SECONDS))
        if seconds:
            time.sleep(seconds)
        while True:
            gathered.append(items.get_nowait())
    return gathered


def unless_all_fail(
    batches: Generator[list[T], None, None], statuses: Sequence[SourceStatus]
) -> Generator[list[T], None, None]:
    """The batches, with the empty ones. It fails if no camera gives a first frame, with the reason for each."""
    start = time.monotonic()
    with closing(batches):
        for batch in batches:
            if not batch and _all_have_failed(statuses, time.monotonic() - start):
                reasons = [f"{status.source}: cannot read this stream: {status.error}" for status in statuses]
                raise ImageError("\n".join(reasons))
            yield batch


def _all_have_failed(statuses: Sequence[SourceStatus], waited_seconds: float) -> bool:
    if any(status.has_given_a_frame or not status.error for status in statuses):
        return False
    return waited_seconds > PATIENCE_SECONDS or all(status.refused for status in statuses)
