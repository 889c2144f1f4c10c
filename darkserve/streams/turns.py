"""How cameras take turns when there is too much to do. Each drops the frames that came while it waited."""

import threading
import time
from collections import deque
from typing import TYPE_CHECKING

from darkserve.runtime.runner import Runner
from darkserve.system.resources import usable_cores

if TYPE_CHECKING:  # they need PyAV
    from darkserve.media.video.camera import Camera
    from darkserve.media.video.frames import VideoFrame

# Cameras at once. Each waits 4 to 10 ms for a frame, so with 16 a card's decoders stand idle while cameras queue.
DECODING_ON_GPU = 64
QUICK_FRAME_SECONDS = 0.07


class FairSemaphore:
    """First come, first served, which `threading.Semaphore` is not."""

    def __init__(self, places: int) -> None:
        self._free = places
        self._lock = threading.Lock()
        self._waiting: deque[threading.Lock] = deque()  # an Event is slower, and this runs twice for each frame

    def acquire(self) -> None:
        with self._lock:
            if self._free:
                self._free -= 1
                return
            turn = threading.Lock()
            turn.acquire()
            self._waiting.append(turn)
        turn.acquire()  # until a place is released

    def release(self) -> None:
        with self._lock:
            if self._waiting:
                self._waiting.popleft().release()
            else:
                self._free += 1

    def __enter__(self) -> None:
        self.acquire()

    def __exit__(self, *exception: object) -> None:
        self.release()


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


class FrameSlot:
    """Lets a camera run one frame at a time. Any thread may release it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._taken_at = 0.0
        self._was_quick = False

    def acquire(self) -> None:
        self._lock.acquire()
        self._taken_at = time.monotonic()

    def release(self) -> None:
        self._was_quick = time.monotonic() - self._taken_at < QUICK_FRAME_SECONDS
        self._lock.release()

    def wait_until_free(self, timeout: float = -1) -> None:
        if self._lock.acquire(timeout=timeout):
            self._lock.release()

    def wait_to_decode(self) -> None:
        """A camera that decodes only after its last frame has run misses every other batch, and so falls behind.

        Where frames are slow, though, one that is decoded early would grow old while it waited.
        """
        if not self._was_quick:
            self.wait_until_free()


def model_turn(runner: Runner) -> FairSemaphore:
    """It has a place for each of the cameras' frames that may be in the model's queue or batches."""
    engine = runner.engine
    batches = 1 if engine.gpu_index is None else engine.concurrency
    return FairSemaphore(batches * min(runner.max_batch, engine.best_batch))
