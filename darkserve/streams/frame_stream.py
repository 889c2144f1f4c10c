"""The pipeline's results as the frames of `Model.stream`."""

import logging
import threading
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from functools import partial
from itertools import count
from typing import Any, Self
from weakref import WeakValueDictionary

import numpy as np

from darkserve.engines.engine import DevicePixels
from darkserve.errors import ImageError
from darkserve.media.inputs import Inputs
from darkserve.results import Detections, StreamFrame
from darkserve.streams.pictures import PictureResult, Skipped
from darkserve.streams.pipeline import Pipeline

log = logging.getLogger(__name__)

MOST_ON_DEVICE = 16  # frames that the caller keeps, besides two for each stream

_Pipeline = Pipeline[Detections, PictureResult[Detections]]


class FrameStream(Iterator[StreamFrame]):
    """The frames of `Model.stream`. Leaving its `with` block, or dropping it, closes it."""

    def __init__(self, pipeline: _Pipeline, inputs: Inputs) -> None:
        self._closed = threading.Event()
        self._frames = _frames(pipeline, inputs, self._closed)
        self._in_use = threading.Lock()  # a generator that runs cannot be closed

    def __next__(self) -> StreamFrame:
        try:
            with self._in_use:
                return next(self._frames)
        finally:
            if self._closed.is_set():  # by another thread, meanwhile
                self.close()

    def close(self) -> None:
        """Ends the loop and disconnects the cameras. Any thread or signal handler may call it."""
        self._closed.set()
        if self._in_use.acquire(blocking=False):
            try:
                self._frames.close()
            finally:
                self._in_use.release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class _LazyPixels:
    """A frame's pixels, which stay where they are until they are asked for."""

    def __init__(self, answer: PictureResult) -> None:
        self._get: Callable[[], np.ndarray] = answer.rgb

    def __call__(self) -> np.ndarray:
        pixels = self._get()
        self._get = partial(np.asarray, pixels)
        return pixels

    def __reduce__(self) -> tuple[Any, ...]:
        return partial, (np.asarray, self())  # another process cannot read this one's GPU memory


def _frames(pipeline: _Pipeline, inputs: Inputs, closed: threading.Event) -> Generator[StreamFrame, None, None]:
    on_device: WeakValueDictionary[int, _LazyPixels] = WeakValueDictionary()
    serials = count()
    with closing(_results(pipeline, inputs, closed)) as answers:
        for answer in answers:
            picture = answer.picture
            pixels = _LazyPixels(answer)
            if isinstance(picture.pixels, DevicePixels):
                on_device[next(serials)] = pixels
            if len(on_device) > MOST_ON_DEVICE + 2 * len(inputs.streams):  # or a list of frames would fill the card
                serial, copy_oldest_to_host = next(on_device.items())
                del on_device[serial]
                copy_oldest_to_host()
            yield StreamFrame(
                source=picture.source,
                number=picture.frame or 0,
                time=picture.seconds,
                timestamp=picture.timestamp,
                detections=answer.result,
                _pixels=pixels,
            )


def _results(
    pipeline: _Pipeline, inputs: Inputs, closed: threading.Event
) -> Generator[PictureResult[Detections], None, None]:
    """A bad file is an error. A live frame that fails must not stop the other cameras."""
    with closing(pipeline.run(inputs)) as batches:
        for batch in batches:
            if closed.is_set():
                return
            for answer in batch:
                if not isinstance(answer, Skipped):
                    yield answer
                elif answer.live:
                    log.warning("%s", answer.why)
                else:
                    raise ImageError(answer.why)
