"""Runs live streams together, and gives their results as they come.

Each camera's thread runs one frame at a time. When there is too much to do, the cameras take turns at a first-come,
first-served semaphore, and each drops the frames that came while it waited.
"""

import queue
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Sequence
from contextlib import closing, suppress
from typing import TYPE_CHECKING, TypeVar

from darkserve.errors import ImageError
from darkserve.media.video.status import SourceStatus
from darkserve.system.resources import usable_cores

if TYPE_CHECKING:  # they need PyAV
    from darkserve.media.video.camera import Camera
    from darkserve.media.video.frames import VideoFrame

T = TypeVar("T")

PATIENCE_SECONDS = 10.0  # for the first frame of any camera
# Cameras at once. Each waits 4 to 10 ms for a frame, so with 16 a card's decoders stand idle while cameras queue.
DECODING_ON_GPU = 64
_POLL_SECONDS = 0.1


class FairSemaphore:
    """First come, first served, which `threading.Semaphore` is not."""

    def __init__(self, places: int) -> None:
        self._free, self._lock = places, threading.Lock()
        self._waiting: deque[threading.Lock] = deque()  # an Event is slower, and this runs twice for each frame

    def __enter__(self) -> None:
        with self._lock:
            if self._free:
                self._free -= 1
                return
            self._waiting.append(turn := threading.Lock())
            turn.acquire()
        turn.acquire()

    def __exit__(self, *exception: object) -> None:
        with self._lock:
            if self._waiting:
                self._waiting.popleft().release()
            else:
                self._free += 1


def run_cameras(
    cameras: Sequence["Camera"], answer: Callable[[int, "VideoFrame"], T], gather_seconds: float
) -> Generator[list[T], None, None]:
    """Answers that come within `gather_seconds` are given together, and a wait gives none. It closes the cameras."""
    answers: queue.SimpleQueue[tuple[int, T | BaseException]] = queue.SimpleQueue()
    credits = [threading.Semaphore() for _ in cameras]  # a camera goes on once its last answer has been taken
    # On the CPU, more threads would only fight for the cores and the GIL.
    turns = {"cpu": FairSemaphore(usable_cores()), "gpu": FairSemaphore(DECODING_ON_GPU)}

    def follow(index: int) -> None:
        camera, credit = cameras[index], credits[index]
        try:
            # A packet first: the credit is nearly always back by then, so the thread is woken once and not twice.
            while camera.wait_for_packets() and credit.acquire():
                if not (frame := camera.next_frame(turns[camera.status.decoder])):
                    break
                camera.status.has_given_a_frame = True
                answers.put((index, answer(index, frame)))
        except BaseException as error:
            answers.put((index, error))

    threads = [threading.Thread(target=follow, args=(k,), daemon=True, name="camera") for k in range(len(cameras))]
    try:
        for thread in threads:
            thread.start()
        while True:
            news = []
            with suppress(queue.Empty):
                news.append(answers.get(timeout=_POLL_SECONDS))
                if gather_seconds:
                    time.sleep(gather_seconds)
                while True:
                    news.append(answers.get_nowait())
            batch: list[T] = []
            for index, item in news:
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


def unless_all_fail(
    batches: Generator[list[T], None, None], statuses: Sequence[SourceStatus]
) -> Generator[list[T], None, None]:
    """The batches that hold something. It fails if no camera gives a first frame, with the reason for each."""
    start = time.monotonic()
    with closing(batches):
        for batch in batches:
            if batch:
                yield batch
            elif all(status.error and not status.has_given_a_frame for status in statuses) and (
                time.monotonic() - start > PATIENCE_SECONDS or all(status.refused for status in statuses)
            ):
                raise ImageError(
                    "\n".join(f"{each.source}: cannot read this stream: {each.error}" for each in statuses)
                )
