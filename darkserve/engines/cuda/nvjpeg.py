"""nvJPEG's hardware decoder, through ctypes.

nvImageCodec wraps the same calls, but hands the GIL over several times for each file, which stalls a busy server.
"""

import weakref
from collections.abc import Sequence
from ctypes import CDLL, PyDLL, byref, c_int, c_size_t, c_uint, c_void_p
from functools import cache
from importlib import metadata
from typing import NamedTuple

import numpy as np

# CUDA 13's, beside either CuPy. CUDA 12's gives 4:2:0 files other colours than libjpeg does, which moves boxes.
WHEEL, _NAMES = "nvidia-nvjpeg", ("libnvjpeg.so.13", "nvjpeg64_13.dll")
_BACKEND_HARDWARE, _OUTPUT_RGBI = 3, 5
_UPSAMPLING_WITH_INTERPOLATION = 1 << 5  # as libjpeg does
_SUBSAMPLINGS = {0, 1, 2, 3, 6}  # 4:4:4, 4:2:2, 4:2:0, 4:4:0 and grey


class NvjpegError(RuntimeError):
    pass


class Image(NamedTuple):
    """A file on the host, and the place on the device for its RGB pixels."""

    source: int
    size: int
    target: int
    height: int
    width: int


@cache
def _open() -> tuple[CDLL, CDLL]:
    """Calls through the first release the GIL. The second keeps it, which suits short ones."""
    for file in metadata.files(WHEEL) or []:
        if file.name in _NAMES:
            return CDLL(str(file.locate())), PyDLL(str(file.locate()))
    raise ImportError(f"{WHEEL} holds no {_NAMES[0]}")


def _check(status: int) -> None:
    if status:
        raise NvjpegError(f"nvJPEG's status is {status}")


class HardwareDecoder:
    """For one batch at a time, on the current device. It needs a card with a JPEG unit and a CUDA 13 driver."""

    def __init__(self) -> None:
        self._library, self._quick = library, _ = _open()
        self._handle, self._state, self._header = c_void_p(), c_void_p(), c_void_p()
        weakref.finalize(self, _destroy, library, self._handle, self._state, self._header).atexit = False
        _check(
            library.nvjpegCreateEx(_BACKEND_HARDWARE, None, None, _UPSAMPLING_WITH_INTERPOLATION, byref(self._handle))
        )
        self._answers = c_int(), c_int(), c_uint(), c_uint()  # `takes` runs for each file, so it makes none of these
        self._references = [*map(byref, self._answers)]
        _check(library.nvjpegJpegStreamCreate(self._handle, byref(self._header)))
        _check(library.nvjpegJpegStateCreate(self._handle, byref(self._state)))
        # Whatever the sizes, this makes it keep its memory from one batch to the next.
        _check(library.nvjpegDecodeBatchedPreAllocate(self._handle, self._state, 1, 1, 1, 0, _OUTPUT_RGBI))

    def takes(self, image: Image) -> bool:
        library, header, (refused, subsampling, width, height) = self._quick, self._header, self._references
        if (
            library.nvjpegJpegStreamParseHeader(self._handle, c_void_p(image.source), c_size_t(image.size), header)
            or library.nvjpegDecodeBatchedSupported(self._handle, header, refused)
            or library.nvjpegJpegStreamGetChromaSubsampling(header, subsampling)
            or library.nvjpegJpegStreamGetFrameDimensions(header, width, height)
        ):
            return False
        is_refused, kind, across, down = self._answers
        return not is_refused and kind.value in _SUBSAMPLINGS and (down.value, across.value) == image[3:]

    def decode(self, images: Sequence[Image], stream: int) -> None:
        """Of images that it `takes`. The stream must have finished the last batch."""
        sources, sizes, targets, _, widths = np.array(images, np.uint64).T.copy()
        outputs = np.zeros((len(images), 2, 4), np.uint64)  # nvjpegImage_t: four planes' addresses, then their pitches
        outputs[:, 0, 0], outputs[:, 1, 0] = targets, 3 * widths
        arrays = (c_void_p(array.ctypes.data) for array in (sources, sizes, outputs))
        _check(self._quick.nvjpegDecodeBatchedInitialize(self._handle, self._state, len(images), 1, _OUTPUT_RGBI))
        _check(self._library.nvjpegDecodeBatched(self._handle, self._state, *arrays, c_void_p(stream)))


def _destroy(library: CDLL, handle: c_void_p, state: c_void_p, header: c_void_p) -> None:
    for function, made in ("JpegStateDestroy", state), ("JpegStreamDestroy", header), ("Destroy", handle):
        if made:
            getattr(library, f"nvjpeg{function}")(made)
