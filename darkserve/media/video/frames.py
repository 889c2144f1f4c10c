"""From a decoder's frame to upright pixels: RGB on the host, or NV12 and P010 where they lie on a GPU."""

from fractions import Fraction
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from darkserve.engines.engine import Chroma, ColourMatrix, DevicePixels
from darkserve.errors import ImageTooLargeError
from darkserve.media import MAX_PIXELS
from darkserve.media.alpha import on_white
from darkserve.media.video.ffmpeg import av

_SAMPLE_BYTES = {"nv12": 1, "p010le": 2}
_FULL_RANGE = 2  # FFmpeg's AVCOL_RANGE_JPEG
# Red's and blue's shares of luma, by H.273's number for the matrix. FFmpeg takes 2, unspecified, for BT.601.
_LUMA_SHARES = {
    **dict.fromkeys((2, 5, 6), (0.299, 0.114)),
    1: (0.2126, 0.0722),
    4: (0.30, 0.11),
    7: (0.212, 0.087),
    9: (0.2627, 0.0593),
}


class VideoFrame(NamedTuple):
    pixels: np.ndarray | DevicePixels  # upright. An array is (H, W, 3) uint8 RGB, and the caller may write to it.
    number: int  # from 0
    seconds: float
    pixel_aspect: Fraction = Fraction(1)  # a pixel's width over its height, as a player shows it
    timestamp: float | None = None  # the Unix time at which a live frame arrived


class Orientation(NamedTuple):
    """Phones record sideways or mirrored, and a matrix in the file tells a player how to turn the picture."""

    transposed: bool = False  # first
    down: int = 1  # -1 flips it
    across: int = 1

    @classmethod
    def of(cls, frame: av.VideoFrame) -> "Orientation | None":
        if (matrix := frame.side_data.get("DISPLAYMATRIX")) is None:
            return None
        a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32, 5).tolist()  # (x, y) goes to (ax + cy, bx + dy)
        if transposed := abs(b) > abs(a):
            a, d = c, b
        return cls(transposed, -1 if d < 0 else 1, -1 if a < 0 else 1)

    def turn(self, pixels: np.ndarray) -> np.ndarray:
        return (pixels.swapaxes(0, 1) if self.transposed else pixels)[:: self.down, :: self.across]

    def walk(self, plane: Any, pixel_bytes: int) -> tuple[int, int, int]:
        """The address of a plane's upright top left pixel, and the steps down and across from it."""
        axes = (plane.height, plane.line_size), (plane.width, pixel_bytes)
        (height, down), (width, across) = axes[::-1] if self.transposed else axes
        start = (height - 1) * down * (self.down < 0) + (width - 1) * across * (self.across < 0)
        return plane.buffer_ptr + start, down * self.down, across * self.across


def host_pixels(frame: Any, orientation: Orientation, threads: int) -> np.ndarray:
    """Of any frame. One on a GPU gives what the same frame from the CPU's decoder does."""
    if frame.width * frame.height > MAX_PIXELS:
        raise ImageTooLargeError(f"a frame is {frame.width}x{frame.height}, over the limit of {MAX_PIXELS:,} pixels")
    if frame.sw_format:
        frame = frame.reformat(format=frame.sw_format.name)  # which copies it to the host
    pixels: np.ndarray
    if frame.format.has_palette or any(component.is_alpha for component in frame.format.components):
        pixels = np.array(on_white(Image.fromarray(frame.to_ndarray(format="rgba", threads=threads))))
    elif frame.format.name == "rgb24":
        pixels = frame.to_ndarray().copy()  # the decoder may build later frames on its own
    else:
        pixels = _as_yuv420p(frame, threads).to_ndarray(format="rgb24", threads=threads)
    return np.ascontiguousarray(orientation.turn(pixels))


def _as_yuv420p(frame: av.VideoFrame, threads: int) -> av.VideoFrame:
    """Other 4:2:0 formats take a slower way through FFmpeg, and it gives other pixels than the resize kernel."""
    if frame.format.name == "nv12":
        return frame.reformat(format="yuv420p", threads=threads)
    if frame.format.name not in ("yuv420p10le", "p010le"):
        return frame
    narrow = av.VideoFrame(frame.width, frame.height, "yuv420p")
    narrow.colorspace, narrow.color_range = frame.colorspace, frame.color_range
    for source, target in zip(frame.reformat(format="yuv420p10le", threads=threads).planes, narrow.planes, strict=True):
        np.right_shift(_samples(source, np.dtype("<u2")), 2, _samples(target, np.dtype("u1")), casting="unsafe")
    return narrow


def _samples(plane: Any, dtype: np.dtype) -> np.ndarray:
    return np.ndarray((plane.height, plane.width), dtype, plane, strides=(plane.line_size, dtype.itemsize))


def stays_on_device(frame: Any) -> bool:
    """Whether it is on a GPU, in a form that the resize kernel reads."""
    if not frame.sw_format or frame.sw_format.name not in _SAMPLE_BYTES or frame.colorspace not in _LUMA_SHARES:
        return False
    return not (frame.width % 2 or frame.height % 2 or frame.interlaced_frame)


def device_pixels(frame: Any, orientation: Orientation, threads: int, device: int) -> DevicePixels:
    """Of a frame that `stays_on_device`. Of P010's samples, only the high bytes are read."""
    size, (luma, chroma) = _SAMPLE_BYTES[frame.sw_format.name], frame.planes
    address, down, across = orientation.walk(luma, size)
    chroma_address, *chroma_steps = orientation.walk(chroma, 2 * size)
    matrix = _colour_matrix(frame.colorspace, frame.color_range == _FULL_RANGE)
    return DevicePixels(
        device,
        address + size - 1,
        (frame.width, frame.height, 3) if orientation.transposed else (frame.height, frame.width, 3),
        (down, across, 0),
        partial(host_pixels, frame, orientation, threads),
        Chroma(chroma_address + size - 1, (*chroma_steps, size), matrix),
    )


@cache
def _colour_matrix(number: int, full_range: bool) -> ColourMatrix:
    red, blue = _LUMA_SHARES[number]
    red_v, blue_u, green = 2 * (1 - red), 2 * (1 - blue), 1 - red - blue
    # FFmpeg keeps the limited range's factors in 65536ths, and derives the rest. Its roundings show in the last bit.
    fine = [
        round(factor * 255 / 224 * 65536) for factor in (red_v, -blue_u * blue / green, -red_v * red / green, blue_u)
    ]
    factors = [(int(factor * 224 / 255) if full_range else factor) + 4 >> 3 for factor in fine]
    return ColourMatrix(0, 8192, *factors) if full_range else ColourMatrix(16, round(8192 * 255 / 219), *factors)
