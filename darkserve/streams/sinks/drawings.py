"""The drawn images and videos of `--save`."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from darkserve.errors import OptionError
from darkserve.media.drawing import draw, draw_on
from darkserve.media.inputs import Inputs, is_video
from darkserve.media.signature import DRAWING, IMAGE_SETTINGS, is_drawing, signed_image
from darkserve.results import Detections
from darkserve.streams.pictures import Picture
from darkserve.streams.sinks.files import LiveFile, is_piped
from darkserve.streams.sinks.names import distinct_names, safe_stem
from darkserve.streams.video_files import videos_side_by_side
from darkserve.system.outputs import Outputs, failure_text, output_folder
from darkserve.system.resources import usable_cores

if TYPE_CHECKING:  # it needs PyAV
    from darkserve.streams.sinks.videos import EncoderThread

_MOST_THREADS = 6  # that draw. More lose their gain in handing the GIL around.


class Drawings:
    """May be called from several threads, but for a video's frames in order."""

    def __init__(self, folder: Path, inputs: Inputs, outputs: Outputs) -> None:
        output_folder("--save", folder)
        stems = inputs.stems()
        file_names = [stem + _suffix(source) for stem, source in zip(stems, inputs.files, strict=False)]
        camera_names = [f"{safe_stem(stem)}.mp4" for stem in stems[len(inputs.files) :]]
        self._outputs = [outputs.claim("--save", folder / name, is_drawing) for name in distinct_names(file_names)]
        self._recordings = [folder / name for name in distinct_names(camera_names)]
        self._side_by_side = videos_side_by_side(sum(map(is_video, inputs.files)))
        self._encoders: dict[int, EncoderThread] = {}  # by input
        self._pool = ThreadPoolExecutor(min(usable_cores(), _MOST_THREADS), "draw")

    def write_image(self, picture: Picture, pixels: np.ndarray, found: Detections) -> list[str]:
        """Returns why it could not, if so."""
        output = self._outputs[picture.input]
        drawn = draw(pixels, found)
        try:
            output.write(signed_image(drawn, output.path.suffix, DRAWING))
        except (OSError, ValueError, OptionError) as error:
            return [failure_text(output.path, error)]
        return []

    def write_frame(self, picture: Picture, pixels: Callable[[], np.ndarray], found: Detections) -> None:
        """Other threads get the pixels, draw on those very ones and encode them. It waits if they are far behind."""
        frame = self._pool.submit(_drawn_frame, pixels, found)
        if picture.input not in self._encoders:
            self._encoders[picture.input] = self._start_encoder(picture)
        self._encoders[picture.input].write(frame, picture.seconds, picture.timestamp)

    def end_video(self, index: int) -> None:
        if index in self._encoders:
            self._encoders[index].close(failed=False)
            del self._encoders[index]

    def close(self, failed: bool) -> None:
        """After a failed run, the copy of a video file that has not ended is discarded."""
        self._pool.shutdown()
        with ExitStack() as stack:
            for encoder in list(self._encoders.values()):
                stack.callback(encoder.close, failed)

    def _start_encoder(self, picture: Picture) -> "EncoderThread":
        from darkserve.streams.sinks.videos import EncoderThread, LiveVideo, SavedVideo

        if picture.input >= len(self._outputs):
            path = self._recordings[picture.input - len(self._outputs)]
            return _start_recording(path, picture, len(self._recordings))
        output = self._outputs[picture.input]
        if is_piped(picture.source):
            file = LiveFile(output.path, keep_name=True)
            return EncoderThread(LiveVideo(file, picture.pixel_aspect, self._side_by_side), self._side_by_side)
        return EncoderThread(SavedVideo(output, picture.pixel_aspect, self._side_by_side), self._side_by_side)


class Recorder:
    """One of the server's cameras, with its boxes drawn. Call it from one thread."""

    def __init__(self, folder: Path, name: str, side_by_side: int) -> None:
        self._path = folder / f"{safe_stem(name)}.mp4"
        self._side_by_side = side_by_side
        self._encoder: EncoderThread | None = None
        self._pool = ThreadPoolExecutor(1, "draw")

    def write(self, picture: Picture, pixels: Callable[[], np.ndarray], found: Detections) -> None:
        """As `Drawings.write_frame`."""
        self._encoder = self._encoder or _start_recording(self._path, picture, self._side_by_side)
        self._encoder.write(self._pool.submit(_drawn_frame, pixels, found), picture.seconds, picture.timestamp)

    def close(self) -> None:
        self._pool.shutdown()
        if self._encoder:
            self._encoder.close(failed=False)


def _start_recording(path: Path, first: Picture, cameras: int) -> "EncoderThread":
    from darkserve.streams.sinks.videos import EncoderThread, Recording

    return EncoderThread(Recording(path, first.pixel_aspect, cameras), cameras)


def _suffix(source: str) -> str:
    if is_video(source):
        return ".mp4"
    suffix = Path(source).suffix
    return suffix if suffix.lower() in IMAGE_SETTINGS else ".jpg"


def _drawn_frame(get_pixels: Callable[[], np.ndarray], found: Detections) -> Any:
    from darkserve.media.video.encoding import to_yuv

    pixels = get_pixels()
    draw_on(pixels, found)
    return to_yuv(pixels)
