"""One video or camera, from its frames to their results."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from darkserve.media.inputs import Inputs, is_video
from darkserve.media.video.status import SourceStatus
from darkserve.streams.inference import Chunk, Inference, as_is
from darkserve.streams.pictures import Picture, PictureResult, Skipped
from darkserve.streams.tracking import Tracker

if TYPE_CHECKING:  # it needs PyAV
    from darkserve.media.video.frames import VideoFrame

_LONGEST_WAIT = 0.75  # of the time between two frames, so that waiting for a fuller batch drops none

T = TypeVar("T")


@dataclass(frozen=True)
class Stream(Generic[T]):
    input: int  # its place among the inputs
    status: SourceStatus
    inference: Inference
    tracker: Tracker | None
    output: Callable[[PictureResult], T]

    def picture(self, frame: "VideoFrame") -> Picture:
        return Picture(self.input, self.status.source, *frame)

    def run(self, chunk: Chunk) -> list[PictureResult | Skipped]:
        """Several chunks may run at once."""
        return self.inference.run(chunk, as_is)

    def run_live(self, frame: "VideoFrame") -> PictureResult | Skipped:
        """Runs and tracks a camera's frame, with those of the other cameras. Give the answer to `deliver`."""
        track = partial(self.tracker.update, seconds=frame.seconds) if self.tracker else as_is
        return self.inference.run_one(self.picture(frame), track, _LONGEST_WAIT * self.status.frame_interval)

    def finish(self, answer: PictureResult[Any] | Skipped) -> T | Skipped:
        """Tracks and delivers what `run` gave. Frames must come in their order."""
        if self.tracker and not isinstance(answer, Skipped):
            answer = answer._replace(result=self.tracker.update(answer.result, answer.picture.seconds))
        return self.deliver(answer)

    def deliver(self, answer: PictureResult[Any] | Skipped) -> T | Skipped:
        """Counts a frame's result, and gives it to the output."""
        if isinstance(answer, Skipped):
            return answer
        self.status.frames += 1
        return self.output(answer)


def statuses_of(inputs: Inputs) -> dict[int, SourceStatus]:
    """For each video and camera, by its place among the inputs."""
    videos = {index: name for index, name in enumerate(inputs.files) if is_video(name)}
    cameras = dict(enumerate(inputs.stream_names(), len(inputs.files)))
    return {index: SourceStatus(name) for index, name in (videos | cameras).items()}
