"""PyAV's decoder on a GPU. The CPU decodes, and the default stream copies each frame to the card."""

import weakref
from types import SimpleNamespace

import av
import numpy as np

from tests.cuda.mock.card import CudaError

FORMATS = {"yuv420p": "nv12", "yuvj420p": "nv12", "yuv420p10le": "p010le", "yuv444p": "yuv444p"}
LEAST_SIDE = 48
UNCROPPED = (0, 0)  # the left and top crop of the video under test, which FFmpeg leaves undone on a GPU


class Frame:
    def __init__(self, card, frame):
        self._frame, self._copy = frame, _uncropped(frame.reformat(format=FORMATS[frame.format.name]))
        self.width, self.height = self._copy.width, self._copy.height
        self._card, self.sw_format, self.planes = card, self._copy.format, []
        for plane in self._copy.planes:
            address = card.allocate(plane.buffer_size)
            weakref.finalize(self, self._free, card, address).atexit = False
            card.copy(address, plane.buffer_ptr, plane.buffer_size, card.default_stream)
            sides = {"width": plane.width, "height": plane.height}
            self.planes.append(SimpleNamespace(buffer_ptr=address, line_size=plane.line_size, **sides))

    @staticmethod
    def _free(card, address):
        card.default_stream.put(lambda: card.release(address))

    def __getattr__(self, name):
        return getattr(self._frame, name)

    def reformat(self, format):
        self._card.downloads += 1
        return self._copy.reformat(format=format)


class Decoder:
    """As FFmpeg's, it gives frames on the host where the card cannot decode."""

    def __init__(self, card, name, device):
        vars(self).update(_card=card, _name=name, _decoder=av.CodecContext.create(name, "r"))

    def __getattr__(self, name):
        return getattr(self._decoder, name)

    def __setattr__(self, name, value):
        setattr(self._decoder, name, value)

    def decode(self, packet):
        card, known = self._card, self._name in self._card.video_codecs
        try:
            return [Frame(card, frame) if known and _fits(frame) else frame for frame in self._decoder.decode(packet)]
        except CudaError:
            raise av.error.MemoryError(12, "Cannot allocate memory") from None


def _uncropped(frame):
    left, top = UNCROPPED
    if not left and not top:
        return frame
    larger = av.VideoFrame(frame.width + left, frame.height + top, frame.format.name)
    larger.colorspace, larger.color_range = frame.colorspace, frame.color_range
    sample_bytes = 2 if frame.format.name == "p010le" else 1
    for source, target in zip(frame.planes, larger.planes, strict=True):
        rows = np.ndarray((source.height, frame.width * sample_bytes), "u1", source, strides=(source.line_size, 1))
        place = np.ndarray((target.height, larger.width * sample_bytes), "u1", target, strides=(target.line_size, 1))
        place[:] = 64
        place[-source.height :, left * sample_bytes :] = rows
    return larger


def _fits(frame):
    return frame.format.name in FORMATS and min(frame.width, frame.height) >= LEAST_SIDE
