"""Runs live streams together, and gives their results as they come.

Each camera's thread runs one frame at a time. When there is too much to do, the cameras take turns at a first-come,
first-served semaphore, and each drops the frames that came while it waited.
"""

import queue
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Sequence
from contextlib import suppress
from typing import TypeVar

from darkserve.errors import ImageError
from darkserve.media.frames import VideoFrame
from darkserve.media.live import Camera
from darkserve.system.resources import usable_cores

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
    cameras: Sequence[Camera], answer: Callable[[int, VideoFrame], T], gather_seconds: float
) -> Generator[list[T], None, None]:
    """Fails if no camera gives a first frame, with the reason for each. It closes the cameras.

    Answers that come within `gather_seconds` are given together.
    """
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
                if not any_frame.is_set():
                    any_frame.set()
                answers.put((index, answer(index, frame)))
        except BaseException as error:
            answers.put((index, error))

    any_frame, start = threading.Event(), time.monotonic()
    threads = [threading.Thread(target=follow, args=(k,), daemon=True, name="camera") for k in range(len(cameras))]
    try:
        for thread in threads:
            thread.start()
        while not any_frame.wait(_POLL_SECONDS):
            errors, late = [camera.status.error for camera in cameras], time.monotonic() - start > PATIENCE_SECONDS
            if all(errors) and (late or all(camera.refused for camera in cameras)):
                names = (camera.status.source for camera in cameras)
                raise ImageError("\n".join(map("{}: cannot read this stream: {}".format, names, errors)))
        while True:
            news = [answers.get()]
            if gather_seconds:
                time.sleep(gather_seconds)
            with suppress(queue.Empty):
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
