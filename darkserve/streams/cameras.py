"""Runs live streams together, each one frame at a time, and gives their results as they come."""

import queue
import threading
import time
from collections.abc import Generator, Sequence
from contextlib import closing, suppress
from typing import TYPE_CHECKING, TypeVar

from darkserve.errors import ImageError
from darkserve.media.video.status import SourceStatus
from darkserve.runtime.runner import Runner, TaskOptions
from darkserve.streams.live_stream import LiveStream
from darkserve.streams.pictures import Skipped
from darkserve.streams.turns import DecodingTurns, FrameSlot

if TYPE_CHECKING:  # it needs PyAV
    from darkserve.media.video.camera import Camera

T = TypeVar("T")

PATIENCE_SECONDS = 10.0  # for the first frame of any camera
# A batch costs the host as much as several frames do, so the frames of many sources wait to share one.
_BATCH_INTERVAL_PER_SOURCE = 0.0002
_LONGEST_BATCH_INTERVAL = 0.01
_POLL_SECONDS = 0.1
_LAST_FRAME_SECONDS = 5.0  # that a stop waits for a frame under way


def batch_interval(
    runner: Runner, options: TaskOptions, sources: int, longest: float = _LONGEST_BATCH_INTERVAL
) -> float:
    """How long the frames of one of so many videos or cameras may wait for a fuller batch."""
    if runner.engine.gpu_index is None or getattr(options, "tile", None):  # one frame's tiles may fill a batch
        return 0
    return min((sources - 1) * _BATCH_INTERVAL_PER_SOURCE, longest)


def run_cameras(
    cameras: Sequence["Camera"], streams: Sequence[LiveStream[T]], gather_seconds: float
) -> Generator[list[T | Skipped], None, None]:
    """Runs each camera's frames through its stream. It closes the cameras.

    Answers that come within `gather_seconds` are given together, and a wait gives none.
    """
    answers: queue.SimpleQueue[tuple[int, T | Skipped | BaseException]] = queue.SimpleQueue()
    credits = [threading.Semaphore() for _ in cameras]  # a camera goes on once its last answer has been taken
    decoding = DecodingTurns()

    def follow(index: int) -> None:
        camera = cameras[index]
        slot = FrameSlot()

        def done(answer: T | Skipped | Exception) -> None:
            slot.release()
            answers.put((index, answer))

        try:
            # A packet first: the credit is nearly always back by then, so the thread is woken once and not twice.
            while camera.wait_for_packets() and credits[index].acquire():
                frame = decoding.next_frame(camera)
                if not frame:
                    break
                slot.acquire()
                streams[index].run(frame, done)
        except BaseException as error:
            answers.put((index, error))
        slot.wait_until_free(_LAST_FRAME_SECONDS)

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
