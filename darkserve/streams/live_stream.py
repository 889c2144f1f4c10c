"""One camera, from its frames to their results.

A frame is tracked, and mostly given to its output, on the thread that ran its batch. A batch's frames are then handled
in a row, which takes about half the time, and a camera's thread is woken only by its next packet.
"""

import queue
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Generic, TypeVar

from darkserve.errors import ImageError
from darkserve.media.video.status import SourceStatus
from darkserve.runtime.request import Request, results_of
from darkserve.runtime.request_builder import RequestBuilder
from darkserve.streams.inference import answer_of, as_is
from darkserve.streams.pictures import Picture, PictureResult, Skipped
from darkserve.streams.tracking import Tracker
from darkserve.streams.turns import FairSemaphore

if TYPE_CHECKING:  # it needs PyAV
    from darkserve.media.video.frames import VideoFrame

_LONGEST_WAIT = 0.75  # of the time between two frames, so that waiting for a fuller batch drops none

T = TypeVar("T")
Done = Callable[[T | Skipped | Exception], object]


@dataclass(frozen=True, kw_only=True)
class LiveStream(Generic[T]):
    input: int  # its place among the inputs
    status: SourceStatus
    builder: RequestBuilder
    begin: Callable[[Request, float], None]  # as `Executor.begin`, for one request
    batch_interval: float
    # Shared by a model's cameras. With the scheduler's queue alone, those of a small batch would lap the others.
    turn: FairSemaphore
    tracker: Tracker | None
    output: Callable[[PictureResult], T]
    output_is_quick: bool  # else it runs on the camera's own thread, where it delays no other camera

    def run(self, frame: "VideoFrame", done: Done[T]) -> None:
        """`done` gets the frame's answer or its error once, perhaps after this has returned or raised.

        Only then may the next frame run.
        """
        picture = Picture(self.input, self.status.source, *frame)
        begun = time.monotonic()
        try:
            request = self.builder.build(frame.pixels)
        except Exception as error:
            done(Skipped.of(picture, error) if isinstance(error, ImageError) else error)
            return
        request.follow_up = partial(self.tracker.update, seconds=frame.seconds) if self.tracker else as_is
        end = partial(self._end, picture, begun, time.monotonic(), done)
        interval = min(self.batch_interval, _LONGEST_WAIT * self.status.frame_interval)
        self.turn.acquire()
        if self.status.state == "ended":  # a stop need not wait for every camera's frame
            self.turn.release()
            done(Skipped(f"{picture.source}: stopped"))
        elif self.output_is_quick:
            request.on_done = end
            self.begin(request, interval)
        else:
            ended: queue.SimpleQueue[list[Request]] = queue.SimpleQueue()
            request.on_done = ended.put
            try:
                self.begin(request, interval)
            finally:
                end(ended.get())

    def _end(self, picture: Picture, begun: float, decoded: float, done: Done[T], ended: list[Request]) -> None:
        self.turn.release()
        try:
            answer = answer_of(picture, ended[0], results_of(ended)[0], begun, decoded)
            outcome = answer if isinstance(answer, Skipped) else self._deliver(answer)
        except Exception as error:
            done(error)
        else:
            done(outcome)

    def _deliver(self, answer: PictureResult) -> T:
        self.status.frames += 1
        return self.output(answer)
