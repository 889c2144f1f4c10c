"""The one way from an image, in any form, to pixels. It chooses the decoder: the GPU's, libjpeg-turbo or Pillow."""

import io
import logging
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache, partial
from typing import Any, BinaryIO, Protocol, overload

import numpy as np
import simplejpeg
from PIL import Image

from darkserve.engines.engine import DevicePixels, Engine, Jpeg, Pixels, decoded
from darkserve.errors import ImageError
from darkserve.media import MAX_PIXELS
from darkserve.media.image import (
    Warn,
    array_pixels,
    as_bitmap,
    check_size,
    header_size,
    image_pixels,
    orientation_of,
    pixels_for_gpu,
    unread_jpeg,
)
from darkserve.media.jpeg import device_segments, plain_jpeg_size
from darkserve.media.jpeg_header import Segments, split_header
from darkserve.media.video.addresses import looks_like_address
from darkserve.redaction import redact_address

log = logging.getLogger(__name__)

_START_OF_JPEG = b"\xff\xd8"
_READ_WHOLE_BYTES = 32 << 20  # of a larger file, the header is checked before the rest is read
_DLPACK_CPU, _DLPACK_CUDA = 1, 2


class DLPackArray(Protocol):
    def __dlpack_device__(self) -> tuple[int, int]: ...


_Path = str | os.PathLike
_Bytes = bytes | bytearray | memoryview
ImageSource = str | os.PathLike[str] | _Bytes | BinaryIO | Image.Image | np.ndarray | DLPackArray
Allocate = Callable[[tuple[int, ...]], np.ndarray]


@overload
def decode(
    source: ImageSource,
    channels: int = ...,
    max_pixels: int = ...,
    *,
    bgr: bool = ...,
    allocate: Allocate | None = ...,
    warnings: list[str] | None = ...,
) -> np.ndarray: ...


@overload
def decode(
    source: ImageSource | DevicePixels,
    channels: int,
    *,
    bgr: bool = ...,
    engine: Engine | None,
    warnings: list[str] | None = ...,
    contents: bytes = ...,
) -> Pixels: ...


def decode(
    source: Any,
    channels: int = 3,
    max_pixels: int = MAX_PIXELS,
    *,
    bgr: bool = False,
    allocate: Allocate | None = None,
    engine: Engine | None = None,
    warnings: list[str] | None = None,
    contents: bytes = b"",
) -> Pixels:
    """(H, W, channels) uint8, upright. A file over `max_pixels` is refused before it is decoded.

    bgr: an array is in OpenCV's channel order.
    allocate: gives the memory for the pixels of a file in memory. It is asked before decoding, and again if the image
        then turns out to lie on its side.
    engine: what will run the pixels. A JPEG that it can decode is left to it, and an array on a GPU stays there.
    warnings: gains what is logged about this image, such as that only its first frame is read.
    contents: of the file that `source` names, if it has been read already.
    """
    if isinstance(source, np.ndarray):
        return array_pixels(source, channels, max_pixels, bgr)
    if isinstance(source, DevicePixels):
        stays = engine and source.shape[2] == channels
        return source if stays else array_pixels(decoded(source), channels, max_pixels, bgr)
    if hasattr(source, "__dlpack_device__"):
        return _decode_dlpack(source, channels, max_pixels, bgr, engine)
    warn = partial(_warn, source, warnings)
    if isinstance(source, _Path):
        return _decode_path(source, contents, channels, max_pixels, engine, warn)
    if isinstance(source, Image.Image):
        return _decode_pil(source, channels, max_pixels, engine, warn)
    data = bytes(source) if isinstance(source, _Bytes) else read_file(source)
    pixels = _for_engine(engine, data, channels, max_pixels, warn)
    return _decode_bytes(data, channels, max_pixels, warn, allocate) if pixels is None else pixels


def _for_engine(
    engine: Engine | None, data: bytes, channels: int, max_pixels: int, warn: Warn, path: object = None
) -> Pixels | None:
    """The file's pixels in a form that only a GPU's engine gains by. None if there is no such form."""
    if not engine or channels != 3:
        return None
    if data.startswith(_START_OF_JPEG):
        return for_device(data, max_pixels, path) if engine.decodes_jpeg() else None
    return None if engine.gpu_index is None else pixels_for_gpu(io.BytesIO(data), max_pixels, warn)


def _warn(source: object, warnings: list[str] | None, text: str) -> None:
    if warnings and text in warnings:
        return
    prefix = f"{source}: " if isinstance(source, _Path) else ""
    log.warning("%s%s", prefix, text)
    if warnings is not None:
        warnings.append(text)


def for_device(data: bytes, max_pixels: int, path: object = None) -> Jpeg | None:
    """The file as it is, if a GPU may decode it. This first step of `decode` is quick enough for an event loop."""
    found = device_segments(data, max_pixels)
    return _jpeg(np.frombuffer(data, np.uint8), *found, path) if found else None


def checked_jpeg(data: np.ndarray, orientation: int) -> Jpeg | None:
    """What `for_device` gave in another process, from its parts. None if the bytes have been overwritten since."""
    segments = split_header(data.data)
    return _jpeg(data, segments, orientation) if segments and segments.baseline else None


def _jpeg(data: np.ndarray, segments: Segments, orientation: int, path: object = None) -> Jpeg:
    header = segments.baseline
    assert header
    shape = (header.width, header.height, 3) if orientation > 4 else (header.height, header.width, 3)
    warnings: list[str] = []
    on_host = partial(_decode_left_over, data, path, warnings)
    return Jpeg(data, shape, orientation, header, segments.scan_start, on_host, warnings)


def _decode_left_over(file: np.ndarray, path: object, warnings: list[str]) -> np.ndarray:
    return _decode_bytes(file.tobytes(), 3, MAX_PIXELS, partial(_warn, path, warnings))


def naming(source: object, error: Exception) -> str:
    """The error's message, which starts with the image's path once."""
    return f"{source}: {str(error).removeprefix(f'{source}: ')}"


def _decode_path(
    path: str | os.PathLike[str], data: bytes, channels: int, max_pixels: int, engine: Engine | None, warn: Warn
) -> Pixels:
    try:
        if not data:
            with open(path, "rb", buffering=0) as file:  # noqa: PTH123 (pathlib is slow beside a GPU)
                if not 0 < (size := os.fstat(file.fileno()).st_size) <= _READ_WHOLE_BYTES:
                    return image_pixels(io.BufferedReader(file), channels, max_pixels, warn)
                data = file.read(size)
                data += file.readall() if len(data) < size else b""
        pixels = _for_engine(engine, data, channels, max_pixels, warn, path)
        return _decode_bytes(data, channels, max_pixels, warn) if pixels is None else pixels
    except (OSError, ValueError) as error:
        if looks_like_address(str(path)):  # the cause would show its password
            raise ImageError(f"{redact_address(str(path))}: this is no file. A camera needs model.stream") from None
        raise ImageError(f"{path}: {getattr(error, 'strerror', None) or error}") from error
    except ImageError as error:
        raise type(error)(naming(path, error)) from error


def _decode_pil(image: Image.Image, channels: int, max_pixels: int, engine: Engine | None, warn: Warn) -> Pixels:
    if channels == 3 and engine and engine.gpu_index is not None:
        check_size(image.size, max_pixels)
        data = unread_jpeg(image)
        pixels = for_device(data, max_pixels) if data else as_bitmap(image)
        if pixels and getattr(pixels, "orientation", 1) == orientation_of(image):  # the caller may have changed it
            return pixels
    return image_pixels(image, channels, max_pixels, warn)


def _decode_bytes(
    data: bytes, channels: int, max_pixels: int, warn: Warn, allocate: Allocate | None = None
) -> np.ndarray:
    size = plain_jpeg_size(data) if channels == 3 else None
    if size and size[0] * size[1] <= max_pixels:
        pixels = allocate((*size[::-1], 3)) if allocate else np.empty((*size[::-1], 3), np.uint8)
        with suppress(ValueError):  # Pillow takes some flaws that this does not, and names the rest
            simplejpeg.decode_jpeg(data, buffer=pixels)  # unlike Pillow, without the GIL
            return pixels
    if allocate:
        allocate((*header_size(io.BytesIO(data), max_pixels)[::-1], channels))
    pixels = image_pixels(io.BytesIO(data), channels, max_pixels, warn)
    if not allocate:
        return pixels
    block = allocate(pixels.shape)
    block[...] = pixels
    return block


def _decode_dlpack(array: Any, channels: int, max_pixels: int, bgr: bool, engine: Engine | None) -> Pixels:
    kind, index = array.__dlpack_device__()
    shape: Sequence[int] = getattr(array, "shape", ())
    device_pixels = _gpu_reader(index) if kind == _DLPACK_CUDA and len(shape) == 3 else None
    try:
        if not device_pixels:
            on_host = np.from_dlpack(array, device=None if kind == _DLPACK_CPU else "cpu")
        elif engine and shape[2] == channels and (channels == 3 or not bgr):
            check_size((shape[1], shape[0]), max_pixels)
            return device_pixels(array, bgr)
        else:
            on_host = decoded(device_pixels(array, False))
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise ImageError(f"This {type(array).__name__} cannot be read as a uint8 array: {error}") from error
    return array_pixels(on_host, channels, max_pixels, bgr)


@cache
def _gpu_reader(index: int) -> Callable[[Any, bool], DevicePixels] | None:
    """None if that GPU cannot be used. A back end is imported only when it may be."""
    from darkserve.engines.cuda import unavailable_reason

    if unavailable_reason(index):
        return None
    from darkserve.engines.cuda.dlpack import device_pixels

    return device_pixels


def read_file(file: Any) -> bytes:
    if isinstance(file, io.TextIOBase):
        raise ImageError('The file is open as text. Open it with "rb"')
    if not hasattr(file, "read"):
        kind = type(file).__name__
        raise ImageError(f"An image is a path, bytes, a binary file, a PIL image or a uint8 array, not a {kind}")
    try:
        if isinstance(file, io.IOBase) and file.seekable():
            file.seek(0)  # as Pillow does, so that one file serves `detect` and then `draw`
        return bytes(file.read())
    except (OSError, TypeError, ValueError) as error:
        raise ImageError(f"The file cannot be read: {error}") from error
