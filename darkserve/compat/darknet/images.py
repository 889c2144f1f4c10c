"""Darknet's image: planes of floats from 0 to 1."""

import ctypes
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from darkserve.engines.engine import Frame
from darkserve.engines.resize import resize
from darkserve.errors import ImageError, ImageTooLargeError
from darkserve.formats.locate import AnyPath, as_path
from darkserve.graph.ops import Shape
from darkserve.media import MAX_PIXELS
from darkserve.media.decode import decode
from darkserve.media.image import size_of
from darkserve.options import parse_count
from darkserve.runtime.placement import letterboxed, stretched

FloatPointer = ctypes.POINTER(ctypes.c_float)


class IMAGE:
    """It keeps 8-bit pixels until `data` is asked for, since those take the engines' fast path."""

    def __init__(self, w: int, h: int, c: int, data: Any = None) -> None:
        self.w = w
        self.h = h
        self.c = c
        self._data = data
        self._pixels: np.ndarray | None = None  # (h, w, c) uint8, in place of `_data`; never written to

    @property
    def data(self) -> Any:
        """A pointer to the floats, through which a program may also write."""
        if self._pixels is not None:
            planes = np.ascontiguousarray(self._pixels.transpose(2, 0, 1), np.float32) / 255
            self.data = planes.ctypes.data_as(FloatPointer)
        return self._data

    @data.setter
    def data(self, data: Any) -> None:
        self._data = data
        self._pixels = None


def floats_at(data: Any, shape: tuple[int, ...]) -> np.ndarray:
    """A view of the memory at a program's pointer, checked as far as its length is known."""
    if not isinstance(data, FloatPointer | ctypes.Array) or not data:
        raise ImageError("The image has no pixels: it was freed, or its data is not a POINTER(c_float)")
    # NumPy's `ctypes.data_as` leaves the array on its pointer.
    owner = np.ctypeslib.as_array(data) if isinstance(data, ctypes.Array) else getattr(data, "_arr", None)
    if owner is not None and (owner.dtype != np.float32 or owner.size < math.prod(shape)):
        wanted = "x".join(map(str, shape))
        raise ImageError(f"The image must hold {wanted} float32 values, not {owner.size} of {owner.dtype}")
    return np.ctypeslib.as_array(ctypes.cast(data, FloatPointer), shape)


def pixels_of(image: IMAGE) -> np.ndarray:
    """(h, w, c) from 0 to 255, as uint8 or float32. Later changes to the image do not reach them."""
    pixels = _checked(image)._pixels
    if pixels is not None:
        return pixels
    return floats_at(image.data, _shape(image.w, image.h, image.c)).transpose(1, 2, 0) * 255


def resized(pixels: np.ndarray, width: int, height: int, letterbox: bool) -> np.ndarray:
    """Planes from 0 to 1."""
    shape = _shape(width, height, pixels.shape[2])
    size = shape.width, shape.height
    return resize(Frame(pixels, letterboxed(size_of(pixels), size) if letterbox else stretched(size)), shape)


def make_image(w: int, h: int, c: int) -> IMAGE:
    """A black image."""
    shape = _shape(w, h, c)
    return _of_pixels(np.broadcast_to(np.uint8(0), (shape.height, shape.width, shape.channels)))


def load_image(filename: AnyPath, w: int = 0, h: int = 0, channels: int = 0) -> IMAGE:
    """A file's pixels, in RGB unless `channels` says otherwise, stretched to `w` x `h` unless either is 0."""
    pixels = decode(as_path(filename), channels or 3)
    return _of_planes(resized(pixels, w, h, letterbox=False)) if w and h else _of_pixels(pixels)


def array_to_image(arr: np.ndarray) -> tuple[IMAGE, np.ndarray]:
    """An image of (h, w, c) values from 0 to 255, and the flat array that holds its floats."""
    planes = np.ascontiguousarray(np.atleast_3d(arr).transpose(2, 0, 1), np.float32) / 255
    return _of_planes(planes), planes.reshape(-1)


def c_array(ctype: Any, values: Sequence[Any]) -> Any:
    """A ctypes array, such as the `data` of an IMAGE."""
    return (ctype * len(values))(*values)


def copy_image_from_bytes(image: IMAGE, data: Any) -> None:
    """Fill the image from 8-bit pixels with their channels interleaved, as `array.tobytes()` gives them."""
    size = _shape(_checked(image).w, image.h, image.c).size
    if isinstance(data, ctypes.c_char_p) and data:
        data = ctypes.string_at(data, min(size, getattr(getattr(data, "_arr", None), "nbytes", size)))
    elif not isinstance(data, bytes):
        data = memoryview(data).tobytes()
    if len(data) != size:
        raise ImageError(
            f"An image of {image.w}x{image.h}x{image.c} takes {size} bytes, not {len(data)}. Resize the frame first."
        )
    pixels = np.frombuffer(data, np.uint8).reshape(image.h, image.w, image.c)
    if image._pixels is None:  # the program may hold the pointer
        floats_at(image.data, (image.c, image.h, image.w))[...] = pixels.transpose(2, 0, 1) / np.float32(255)
    else:
        image._pixels = pixels


def letterbox_image(image: IMAGE, w: int, h: int) -> IMAGE:
    return _of_planes(resized(pixels_of(image), w, h, letterbox=True))


def rgbgr_image(image: IMAGE) -> None:
    """Swap red and blue."""
    if _checked(image).c < 3:
        raise ImageError(f"An image of {image.c} channels has no red and blue to swap")
    order = [2, 1, 0, *range(3, image.c)]
    if image._pixels is None:
        planes = floats_at(image.data, (image.c, image.h, image.w))
        planes[...] = planes[order]
    else:
        image._pixels = image._pixels[..., order]


def free_image(image: IMAGE) -> None:
    if _checked(image)._pixels is None and not image.data:
        raise ImageError("The image was freed already")
    image.data = None


def _checked(image: IMAGE) -> IMAGE:
    if not isinstance(image, IMAGE):
        raise ImageError(f"This takes an IMAGE, from make_image or load_image, not a {type(image).__name__}")
    return image


def _shape(w: int, h: int, c: int) -> Shape:
    shape = Shape(parse_count("c", c), parse_count("h", h), parse_count("w", w))
    if shape.size > 4 * MAX_PIXELS:
        raise ImageTooLargeError(f"The image is {w}x{h}x{c}, more than the limit of {4 * MAX_PIXELS:,} values")
    return shape


def _of_pixels(pixels: np.ndarray) -> IMAGE:
    image = IMAGE(*size_of(pixels), pixels.shape[2])
    image._pixels = pixels
    return image


def _of_planes(planes: np.ndarray) -> IMAGE:
    channels, height, width = planes.shape
    return IMAGE(width, height, channels, planes.ctypes.data_as(FloatPointer))
