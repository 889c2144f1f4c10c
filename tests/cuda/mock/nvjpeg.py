"""nvJPEG's hardware back end, as ctypes calls it. Each function gives its status."""

import ctypes
import io

import numpy as np
from PIL import Image

BAD_JPEG, NOT_SUPPORTED, ARCH_MISMATCH = 3, 4, 7


def _put(target, value=1):
    target._obj.value = value
    return 0


class Nvjpeg:
    """For one decoder. Like the card's unit, it does not notice a file that is cut off."""

    error = 0  # in the low bits of each sample

    def __init__(self, card):
        self.card, self.header, self.count, self.busy = card, None, 0, []

    def nvjpegCreateEx(self, backend, device_allocator, pinned_allocator, flags, handle):
        return _put(handle) if self.card.jpeg_unit else ARCH_MISMATCH

    def nvjpegJpegStreamCreate(self, handle, made):
        return _put(made)

    nvjpegJpegStateCreate = nvjpegJpegStreamCreate

    def nvjpegDestroy(self, *_):
        return 0

    nvjpegJpegStateDestroy = nvjpegJpegStreamDestroy = nvjpegDecodeBatchedPreAllocate = nvjpegDestroy

    def nvjpegJpegStreamParseHeader(self, handle, source, size, header):
        try:
            self.header = Image.open(io.BytesIO(ctypes.string_at(source, size.value)), formats=["JPEG"])
        except OSError:
            return BAD_JPEG
        return 0

    def nvjpegDecodeBatchedSupported(self, handle, header, refused):
        return _put(refused, self.header.info.get("progressive", 0))

    def nvjpegDecodeBatchedInitialize(self, handle, state, count, threads, output_format):
        self.card.require(not self.busy, "the last batch may still use the state")
        self.count = count
        return 0

    def nvjpegDecodeBatched(self, handle, state, sources, sizes, outputs, stream):
        for source, size in zip(sources, sizes, strict=True):
            status = self.nvjpegJpegStreamParseHeader(handle, source, ctypes.c_size_t(size), None)
            if status or self.header.info.get("progressive"):
                return status or NOT_SUPPORTED
        self.busy.append(stream := self.card.streams[stream.value - 1])
        for data, target, pitch in zip(map(ctypes.string_at, sources, sizes), outputs[::8], outputs[4::8], strict=True):
            with Image.open(io.BytesIO(data)) as image:
                pixels = self.error ^ np.asarray(
                    image.convert("RGB") if data.endswith(b"\xff\xd9") else Image.new("RGB", image.size)
                )
            self.card.require(pitch == 3 * image.width, "the target has another width than the JPEG")
            self.card.copy(target, pixels.ctypes.data, pixels.size, stream)
        stream.put(self.busy.clear)
        return 0
