"""One video file, from its frames to their results."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from darkserve.media.inputs import Inputs, is_video
from darkserve.media.video.status import SourceStatus
from darkserve.streams.inference import Chunk, Inference, as_is
from darkserve.streams.pictures import Picture, PictureResult, Skipped
from darkserve.streams.tracking import Tracker

if TYPE_CHECKING:  # it needs PyAV
    from darkserve.media.video.frames import VideoFrame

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

    def deliver(self, answer: PictureResult[Any] | Skipped) -> T | Skipped:
        """Tracks what `run` gave, and gives it to the output. Frames must come in their order."""
        if isinstance(answer, Skipped):
            return answer
        if self.tracker:
            answer = answer._replace(result=self.tracker.update(answer.result, answer.picture.seconds))
        self.status.frames += 1
        return self.output(answer)


def statuses_of(inputs: Inputs) -> dict[int, SourceStatus]:
    """For each video and camera, by its place among the inputs."""
    videos = {index: name for index, name in enumerate(inputs.files) if is_video(name)}
    cameras = dict(enumerate(inputs.stream_names(), len(inputs.files)))
    return {index: SourceStatus(name) for index, name in (videos | cameras).items()}
