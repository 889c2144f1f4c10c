"""nvImageCodec 0.9, through its C interface.

Its Python interface lets go of the GIL three times for each image, and waiting to get it back from a busy thread
costs more than the decoding. Here the GIL is released once for each batch.
"""

import ctypes
import weakref
from collections.abc import Sequence
from ctypes import Structure, byref, c_char, c_char_p, c_float, c_int, c_size_t, c_uint8, c_uint32, c_void_p
from functools import cache
from importlib.resources import files
from typing import Any, ClassVar, NamedTuple

import numpy as np

from darkserve.engines.cuda.arguments import fields

HARDWARE, FIXED_LOAD = 4, 2
SRGB, NOT_SUBSAMPLED, INTERLEAVED_RGB, UINT8, ON_DEVICE = 1, 0, 8, 0x0802, 1
DECODED = 1


class _Tagged(Structure):
    """Each structure begins by saying what it is."""

    TAG: ClassVar[int]
    _fields_: ClassVar[Sequence[Any]] = (("tag", c_int), ("size", c_size_t), ("next", c_void_p))

    def __init__(self, **values: Any) -> None:
        super().__init__(self.TAG, ctypes.sizeof(self), **values)


class _Instance(_Tagged):
    TAG = 2
    _fields_ = (
        *fields(c_int, "load_parsers load_extensions"),
        ("extensions_path", c_char_p),
        ("create_messenger", c_int),
        ("messenger", c_void_p),
        *fields(c_uint32, "severity category"),
    )


class _Extension(_Tagged):
    TAG = 27
    _fields_ = (*fields(c_void_p, "instance id"), *fields(c_uint32, "version api"), *fields(c_void_p, "create destroy"))


class _Load(_Tagged):
    TAG = 29
    _fields_ = (("share", c_float), ("policy", c_int))


class _Backend(_Tagged):
    TAG = 17
    _fields_ = (("kind", c_int), ("load", _Load))


class _Execution(_Tagged):
    TAG = 30
    _fields_ = (
        *fields(c_void_p, "device_allocator pinned_allocator"),
        ("threads", c_int),
        ("executor", c_void_p),
        *fields(c_int, "device start_at_once skip_first_wait backend_count"),
        ("backends", ctypes.POINTER(_Backend)),
    )


class _Decoding(_Tagged):
    TAG = 5
    _fields_ = (("apply_orientation", c_int),)


class _Orientation(_Tagged):
    _fields_ = fields(c_int, "degrees flip_x flip_y")


class _Plane(_Tagged):
    _fields_ = (
        *fields(c_uint32, "width height"),
        ("row_bytes", c_size_t),
        *fields(c_uint32, "channels sample_type"),
        ("precision", c_uint8),
    )


class _Image(_Tagged):
    TAG = 11
    _fields_ = (
        ("codec", c_char * 256),
        *fields(c_int, "colours subsampling layout"),
        ("orientation", _Orientation),
        ("plane_count", c_uint32),
        ("planes", _Plane * 32),
        ("buffer", c_void_p),
        ("buffer_kind", c_int),
        ("stream", c_void_p),
    )


class Target(NamedTuple):
    """Where a file's RGB pixels go, and the size that there is room for."""

    address: int
    height: int
    width: int


def _check(status: int) -> None:
    if status:
        raise OSError(f"nvImageCodec failed with status {status}")


@cache
def _library(extension: str) -> tuple[ctypes.CDLL, ctypes.CDLL, c_void_p]:
    """The library for calls that keep the GIL, for those that release it, and an instance with just one extension."""
    folder = files("nvidia") / "nvimgcodec"
    plugin = ctypes.CDLL(str(folder / "extensions" / f"{extension}.so.0.9.0"))  # another release has other structures
    quick, slow = (kind(str(folder / "libnvimgcodec.so.0")) for kind in (ctypes.PyDLL, ctypes.CDLL))
    instance, description = c_void_p(), _Extension()
    _check(slow.nvimgcodecInstanceCreate(byref(instance), byref(_Instance(load_parsers=True))))
    _check(plugin.nvimgcodecExtensionModuleEntry(byref(description)))
    _check(slow.nvimgcodecExtensionCreate(instance, byref(c_void_p()), byref(description)))
    return quick, slow, instance


class Decoder:
    """The card's JPEG unit, for one thread at a time. It does not turn an image upright.

    nvJPEG's other decoder, which needs no such unit, is no quicker than the host's, nor as exact.
    """

    EXTENSION, BACKEND, MEMORY = "libnvjpeg_ext", HARDWARE, ON_DEVICE

    def __init__(self, device: int) -> None:
        """Raises ImportError or OSError where the library is missing."""
        self._quick, self._slow, self._instance = _library(self.EXTENSION)
        self._handle, self._image, self._decoding = c_void_p(), _Image(), _Decoding()
        self._backend = ctypes.pointer(_Backend(kind=self.BACKEND, load=_Load(share=1, policy=FIXED_LOAD)))
        execution = _Execution(threads=1, device=device, skip_first_wait=True, backend_count=1, backends=self._backend)
        _check(self._slow.nvimgcodecDecoderCreate(self._instance, byref(self._handle), byref(execution), b""))
        weakref.finalize(self, self._slow.nvimgcodecDecoderDestroy, self._handle).atexit = False

    def decode(self, jpegs: Sequence[np.ndarray], targets: Sequence[Target], stream: int) -> list[bool]:
        """Whether it took each file. Nothing may be using the targets, which are filled once the stream is here."""
        opened = [self._open(jpeg, target, stream) for jpeg, target in zip(jpegs, targets, strict=True)]
        usable = [(source, image) for source, image in opened if image]
        statuses = iter(self._decode(*zip(*usable, strict=True)) if usable else ())
        for source, image in opened:
            if image:
                self._quick.nvimgcodecImageDestroy(image)
            if source:
                self._quick.nvimgcodecCodeStreamDestroy(source)
        return [bool(image) and next(statuses) == DECODED for _, image in opened]

    def _open(self, jpeg: np.ndarray, target: Target, stream: int) -> tuple[c_void_p, c_void_p]:
        """Handles of the file and of its target. The second is null if the file does not parse, or does not fit."""
        library, described, source, image = self._quick, self._image, c_void_p(), c_void_p()
        plane, data = described.planes[0], (c_void_p(jpeg.ctypes.data), c_size_t(jpeg.size))
        if not (
            library.nvimgcodecCodeStreamCreateFromHostMem(self._instance, byref(source), *data, None)
            or library.nvimgcodecCodeStreamGetImageInfo(source, byref(described))
            or (plane.height, plane.width) != target[1:]
        ):
            described.colours, described.subsampling, described.layout = SRGB, NOT_SUBSAMPLED, INTERLEAVED_RGB
            described.plane_count, plane.channels, plane.sample_type, plane.row_bytes = 1, 3, UINT8, 3 * target.width
            described.buffer, described.buffer_kind, described.stream = target.address, self.MEMORY, stream
            library.nvimgcodecImageCreate(self._instance, byref(image), byref(described))
        return source, image

    def _decode(self, sources: Sequence[c_void_p], images: Sequence[c_void_p]) -> list[int]:
        count, future = len(sources), c_void_p()
        handles, statuses = c_void_p * count, (c_uint32 * count)()
        batch = handles(*sources), handles(*images), count
        if not self._slow.nvimgcodecDecoderDecode(self._handle, *batch, byref(self._decoding), byref(future)):
            self._quick.nvimgcodecFutureWaitForAll(future)
            self._quick.nvimgcodecFutureGetProcessingStatus(future, statuses, byref(c_size_t(count)))
            self._quick.nvimgcodecFutureDestroy(future)
        return list(statuses)
