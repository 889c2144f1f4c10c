"""nvJPEG's hardware decoder, through ctypes.

nvImageCodec wraps the same calls, but hands the GIL over several times for each file, which stalls a busy server.
"""

import weakref
from collections.abc import Sequence
from ctypes import CDLL, PyDLL, byref, c_int, c_size_t, c_uint64, c_void_p
from functools import cache
from typing import NamedTuple

from darkserve.engines.cuda.wheels import wheel_files

# CUDA 13's, beside either CuPy. CUDA 12's gives 4:2:0 files other colours than libjpeg does, which moves boxes.
WHEEL, _NAMES = "nvidia-nvjpeg", ("libnvjpeg.so.13", "nvjpeg64_13.dll")
_BACKEND_HARDWARE, _OUTPUT_RGBI = 3, 5
_UPSAMPLING_WITH_INTERPOLATION = 1 << 5  # as libjpeg does


class NvjpegError(RuntimeError):
    pass


class Image(NamedTuple):
    """A file on the host, and the place on the device for its RGB pixels."""

    source: int
    size: int
    target: int
    width: int


@cache
def _open() -> tuple[CDLL, CDLL]:
    """Calls through the first release the GIL. The second keeps it, which suits short ones."""
    for name, path in wheel_files(WHEEL).items():
        if name in _NAMES:
            return CDLL(path), PyDLL(path)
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
        _check(library.nvjpegJpegStreamCreate(self._handle, byref(self._header)))
        _check(library.nvjpegJpegStateCreate(self._handle, byref(self._state)))
        # Whatever the sizes, this makes it keep its memory from one batch to the next.
        _check(library.nvjpegDecodeBatchedPreAllocate(self._handle, self._state, 1, 1, 1, 0, _OUTPUT_RGBI))

    def takes(self, image: Image) -> bool:
        library, source, refused = self._quick, c_void_p(image.source), c_int()
        return not (
            library.nvjpegJpegStreamParseHeader(self._handle, source, c_size_t(image.size), self._header)
            or library.nvjpegDecodeBatchedSupported(self._handle, self._header, byref(refused))
            or refused
        )

    def decode(self, images: Sequence[Image], stream: int) -> None:
        """It fails unless it `takes` them all. The stream must have finished the last batch."""
        count, (sources, sizes, targets, widths) = len(images), zip(*images, strict=True)
        words, outputs = c_uint64 * count, (c_uint64 * (8 * count))()  # nvjpegImage_t: four addresses, four pitches
        outputs[::8], outputs[4::8] = list(targets), [3 * width for width in widths]
        arrays = words(*sources), words(*sizes), outputs
        _check(self._quick.nvjpegDecodeBatchedInitialize(self._handle, self._state, count, 1, _OUTPUT_RGBI))
        _check(self._library.nvjpegDecodeBatched(self._handle, self._state, *arrays, c_void_p(stream)))


def _destroy(library: CDLL, handle: c_void_p, state: c_void_p, header: c_void_p) -> None:
    for function, made in ("JpegStateDestroy", state), ("JpegStreamDestroy", header), ("Destroy", handle):
        if made:
            getattr(library, f"nvjpeg{function}")(made)
