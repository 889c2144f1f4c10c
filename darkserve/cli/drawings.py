"""The drawn images and videos of `--save`."""

import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from darkserve.cli.outputs import Output, Outputs
from darkserve.cli.saving import GrowingFile, distinct_names, output_folder
from darkserve.errors import OptionError
from darkserve.media.drawing import draw_on
from darkserve.media.inputs import Inputs, is_video
from darkserve.media.signature import DRAWING, IMAGE_SETTINGS, is_drawing, signed_image
from darkserve.results import Detections
from darkserve.runtime.pictures import Picture
from darkserve.runtime.pipeline import videos_side_by_side
from darkserve.system.resources import usable_cores

_MOST_THREADS = 6  # that draw. More lose their gain in handing the GIL around.
_QUEUED_FRAMES = 16  # for all the videos together; each gets at least two


class Drawings(AbstractContextManager):
    """A second `dog.jpg` becomes `dog-2.jpg`. May be called from several threads, but for a video's frames in order."""

    def __init__(self, folder: Path, inputs: Inputs, outputs: Outputs) -> None:
        output_folder("--save", folder)
        suffixes = [*map(_suffix, inputs.files), *[".mp4"] * len(inputs.streams)]
        names = [stem + suffix for stem, suffix in zip(inputs.stems(), suffixes, strict=True)]
        names = distinct_names(names, len(inputs.streams), earlier=(path.name for path in folder.glob("*")))
        self._outputs = [outputs.claim("--save", folder / name, is_drawing) for name in names]
        self._file_count, self._stream_count = len(inputs.files), len(inputs.streams)
        self._side_by_side = videos_side_by_side(sum(map(is_video, inputs.files)))
        self._videos: dict[int, _Video] = {}
        self._pool = ThreadPoolExecutor(min(usable_cores(), _MOST_THREADS), "draw")

    def write_image(self, picture: Picture, drawn: Image.Image) -> list[str]:
        """Returns why it could not, if so."""
        output = self._outputs[picture.input]
        try:
            output.write(signed_image(drawn, output.path.suffix, DRAWING))
        except (OSError, ValueError, OptionError) as error:
            return [f"{output.path}: {getattr(error, 'strerror', None) or error}"]
        return []

    def write_frame(self, picture: Picture, pixels: Callable[[], np.ndarray], found: Detections) -> None:
        """Other threads get the pixels, draw on those very ones and encode them. It waits if they are far behind."""
        frame = self._pool.submit(_drawn_frame, pixels, found)
        if picture.input not in self._videos:
            live = picture.input >= self._file_count
            count = self._stream_count if live else self._side_by_side
            self._videos[picture.input] = _Video(self._outputs[picture.input], picture.pixel_aspect, live, count)
        self._videos[picture.input].write(frame, picture.seconds)

    def end_video(self, index: int) -> None:
        if video := self._videos.get(index):
            video.close()
            del self._videos[index]

    def __exit__(self, *exception: object) -> None:
        self._pool.shutdown()
        with ExitStack() as stack:
            for video in list(self._videos.values()):
                stack.callback(video.close)


def _suffix(source: str) -> str:
    if is_video(source):
        return ".mp4"
    return suffix if (suffix := Path(source).suffix).lower() in IMAGE_SETTINGS else ".jpg"


def _drawn_frame(get_pixels: Callable[[], np.ndarray], found: Detections) -> Any:
    from darkserve.media.video.encoding import to_yuv

    draw_on(pixels := get_pixels(), found)
    return to_yuv(pixels)


class _Video:
    """A file, and the thread that encodes it."""

    def __init__(self, output: Output, pixel_aspect: Fraction, live: bool, side_by_side: int) -> None:
        from darkserve.media.video.encoding import VideoWriter

        # A recording cannot be made again, so a kill or a full disk should leave what there is of it.
        self._target = GrowingFile(output, in_place=live and not output.path.exists())
        self._writer = VideoWriter(self._target.file, pixel_aspect, side_by_side)
        self._encoder, self._most_queued = ThreadPoolExecutor(1, "encode"), max(2, _QUEUED_FRAMES // side_by_side)
        self._queued: deque[Future[None]] = deque()
        self._error: Exception | None = None
        self._closing, self._closed = threading.Lock(), False  # Ctrl-C may come while its own thread closes it

    def write(self, frame: Future[Any], seconds: float) -> None:
        self._queued.append(self._encoder.submit(self._encode, frame, seconds))
        if len(self._queued) > self._most_queued:
            self._queued.popleft().result()
        if self._error:
            raise self._error

    def _encode(self, frame: Future[Any], seconds: float) -> None:
        try:
            if not self._error:
                with self._target.writing():
                    self._writer.write(frame.result(), seconds)
        except Exception as error:
            self._error = error

    def close(self) -> None:
        with self._closing:
            if self._closed:
                return
            self._closed = True
            self._encoder.shutdown()
            self._target.close(self._writer.close)
        if self._error:
            raise self._error
