"""From a program's images to requests. Only what the CPU must decode goes to another thread."""

import asyncio
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import islice
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from darkserve.engines.engine import Bitmap, DevicePixels, Engine
from darkserve.media import MAX_PIXELS
from darkserve.media.decode import ImageSource, decode, for_device, read_file
from darkserve.runtime.request import Request
from darkserve.runtime.runner import Runner, TaskOptions
from darkserve.system.threads import side_by_side

JPEG_ENDINGS = (".jpg", ".jpeg")
_LARGEST_QUICK_FILE = 32 << 20
_PATH = (str, PathLike)
_BYTES = (bytes, bytearray, memoryview)


class RequestBuilder:
    """Makes the requests of one call to a model."""

    def __init__(
        self,
        runner: Runner,
        options: TaskOptions,
        *,
        bgr: bool = False,
        on_host: bool = False,
        second: Runner | None = None,
    ) -> None:
        """on_host: leave nothing to the GPU. second: the second model, where the options have only its name."""
        self._engine: Engine | None = None if on_host else runner.engine
        self._runner = runner
        self._options = options
        self._bgr = bgr
        second = second or options.then
        self._channels = max(runner.channels, second.channels) if second else runner.channels

    def build(self, image: ImageSource | DevicePixels, contents: bytes = b"") -> Request:
        """Decodes on the caller's thread, or leaves a JPEG to the GPU. `contents` is as for `decode`."""
        warnings: list[str] = []
        pixels = decode(image, self._channels, bgr=self._bgr, engine=self._engine, warnings=warnings, contents=contents)
        return Request(pixels, self._options, tuple(warnings), image if isinstance(image, _PATH) else None)

    async def build_async(self, image: ImageSource) -> Request:
        """Keeps the event loop free of reading files, decoding, and converting colours."""
        if _is_array(image) and getattr(image, "shape", ())[2:] == (self._channels,):
            return self.build(image)
        if isinstance(image, _BYTES):
            request = self.left_to_gpu(image)
            if request:
                return request
        return await asyncio.to_thread(self.build, image)

    def batches(self, images: Iterable[ImageSource]) -> Iterator[list[Request]]:
        """Decodes a batch at a time, so that a long list takes no more memory than a short one."""
        remaining = iter(images)
        # A generator may close, delete or reuse what it gave, as soon as it is asked for the next.
        stay_open = isinstance(images, Sequence) or _is_array(images)
        while batch := self._batch(islice(remaining, self._runner.max_batch), stay_open):
            yield batch

    def _batch(self, images: Iterable[Any], stay_open: bool) -> list[Request]:
        requests: list[Any] = []
        slow: dict[int, Callable[[], Request]] = {}  # by place in the batch
        open_files: set[int] = set()
        for image in images:
            request: Request | None
            contents = b""
            if _is_array(image):
                request = self.build(image) if stay_open else self._build_from_copy(image)
            elif isinstance(image, Image.Image):
                file = getattr(image, "fp", None)  # None once it is decoded
                undecoded = file is not None and stay_open and id(file) not in open_files
                open_files.add(id(file))
                request = None if undecoded else self._build_from_pil(image, stay_open)
            elif isinstance(image, _PATH) and not stay_open:
                contents = _read_small_file(image)
                request = self.left_to_gpu(image, contents) if contents else self.build(image)
            else:
                image = image if isinstance(image, _PATH) else _as_bytes(image)
                request = self.left_to_gpu(image)
            if request is None:
                slow[len(requests)] = partial(self.build, image, contents)
            requests.append(request)
            if not stay_open and request and isinstance(request.pixels, DevicePixels):
                break  # it is read where it lies, so it runs before the next is asked for
        for place, request in zip(slow, side_by_side(list(slow.values())), strict=True):
            requests[place] = request
        return requests

    def _build_from_copy(self, array: Any) -> Request:
        """Of an array on the host."""
        if isinstance(array, np.ndarray):
            return self.build(array.copy("K"))  # before BGR becomes a stride, which is slow to copy
        request = self.build(array)
        if isinstance(request.pixels, np.ndarray):
            request.pixels = request.pixels.copy("K")
        return request

    def _build_from_pil(self, image: Image.Image, stays_open: bool) -> Request:
        request = self.build(image)
        if isinstance(request.pixels, Bitmap) and not stays_open:  # a bitmap is read only when its batch runs
            return self.build(image.copy())
        return request

    def left_to_gpu(self, image: Any, contents: bytes = b"") -> Request | None:
        """The request for a file, by its path or its bytes, if the GPU will decode it."""
        if not (self._engine and self._channels == 3 and self._runner.takes_jpeg()):
            return None
        path = image if isinstance(image, _PATH) else None
        jpeg = for_device(bytes(image) if path is None else contents or _read_jpeg(path), MAX_PIXELS, path)
        return Request(jpeg, self._options, path=path) if jpeg else None


def _is_array(image: object) -> bool:
    return isinstance(image, np.ndarray) or hasattr(image, "__dlpack_device__")


def _as_bytes(image: Any) -> bytes:
    return bytes(image) if isinstance(image, _BYTES) else read_file(image)


def _read_jpeg(path: Any) -> bytes:
    """Nothing, unless it has the name of a JPEG."""
    return _read_small_file(path) if os.fsdecode(path).lower().endswith(JPEG_ENDINGS) else b""


def _read_small_file(path: Any) -> bytes:
    """Nothing, unless it is a file of a usual size. `decode` deals with the rest, and names their faults."""
    with suppress(OSError, ValueError, TypeError):
        file = Path(path)
        if 0 < file.stat().st_size <= _LARGEST_QUICK_FILE:
            return file.read_bytes()
    return b""
