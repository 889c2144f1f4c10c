"""Reads a video file's frames in chunks, and says how many files run side by side."""

from collections.abc import Generator
from typing import TYPE_CHECKING

from darkserve.errors import ImageError, OptionError
from darkserve.media.inputs import STDIN, Inputs
from darkserve.streams.inference import HELD_BYTES, Chunk, held_bytes
from darkserve.streams.pictures import Picture, Skipped
from darkserve.streams.stream import Stream
from darkserve.system.resources import usable_cores

if TYPE_CHECKING:  # it needs PyAV
    from darkserve.media.video.gpu_decoding import GpuDecoding

MOST_VIDEOS = 16  # side by side. A GPU needs as many to keep its decoders busy.


def videos_side_by_side(count: int, decoded_on_gpu: bool = False) -> int:
    return min(count, MOST_VIDEOS if decoded_on_gpu else max(2, usable_cores()), MOST_VIDEOS)


def frame_chunks(
    stream: Stream,
    inputs: Inputs,
    most_frames: int,
    fps: float | None,
    side_by_side: int,
    gpu_decoding: "GpuDecoding | None",
) -> Generator[Chunk, None, None]:
    """A file that cannot be read to its end has a `Skipped` last, which says why."""
    name = inputs.files[stream.input]
    head = b""
    if name == STDIN:
        head = inputs.stdin_head
        most_frames = 1  # a pipe may be live, and take long to fill a chunk
    chunk: list[Picture | Skipped] = []
    try:
        from darkserve.media.video.files import read_frames

        for frame in read_frames(name, fps, stream.status, side_by_side, head, gpu_decoding):
            chunk.append(stream.picture(frame))
            if len(chunk) == most_frames or len(chunk) * held_bytes(frame.pixels) >= HELD_BYTES:
                yield chunk
                chunk = []
    except (ImageError, OptionError) as error:
        stream.status.error = str(error) if isinstance(error, ImageError) else f"{name}: {error}"
        chunk.append(Skipped(stream.status.error))
    yield chunk
