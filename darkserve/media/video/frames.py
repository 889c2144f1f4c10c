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
_RGB_MATRIX = 0
_UNSPECIFIED_MATRIX = 2


class VideoFrame(NamedTuple):
    pixels: np.ndarray | DevicePixels  # upright. An array is (H, W, 3) uint8 RGB, and the caller may write to it.
    number: int  # from 0
    seconds: float
    pixel_aspect: Fraction = Fraction(1)  # a pixel's width over its height, as a player shows it
    timestamp: float | None = None  # the Unix time at which a live frame arrived


class Crop(NamedTuple):
    """The pixels that a frame has to spare, as it is stored. In 4:2:0 both are even."""

    left: int = 0
    top: int = 0


class Orientation(NamedTuple):
    """Phones record sideways or mirrored, and a matrix in the file tells a player how to turn the picture."""

    transposed: bool = False  # first
    down: int = 1  # -1 flips it
    across: int = 1

    @classmethod
    def of(cls, frame: av.VideoFrame) -> "Orientation | None":
        matrix = frame.side_data.get("DISPLAYMATRIX")
        if matrix is None:
            return None
        a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32, 5).tolist()  # (x, y) goes to (ax + cy, bx + dy)
        transposed = abs(b) > abs(a)
        down = b if transposed else d
        across = c if transposed else a
        return cls(transposed, -1 if down < 0 else 1, -1 if across < 0 else 1)

    def turn(self, pixels: np.ndarray) -> np.ndarray:
        return (pixels.swapaxes(0, 1) if self.transposed else pixels)[:: self.down, :: self.across]

    def walk(self, plane: Any, crop: Crop, pixel_bytes: int) -> tuple[int, int, int]:
        """The address of a plane's upright top left pixel, and the steps down and across from it."""
        axes = [(plane.height - crop.top, plane.line_size), (plane.width - crop.left, pixel_bytes)]
        if self.transposed:
            axes.reverse()
        (height, step_down), (width, step_across) = axes
        address = plane.buffer_ptr + crop.top * plane.line_size + crop.left * pixel_bytes
        if self.down < 0:
            address += (height - 1) * step_down
        if self.across < 0:
            address += (width - 1) * step_across
        return address, step_down * self.down, step_across * self.across


def has_known_matrix(frame: Any) -> bool:
    """Whether FFmpeg converts it to RGB. Cameras set tags that it refuses, mostly by mistake."""
    return frame.colorspace in _LUMA_SHARES or frame.colorspace == _RGB_MATRIX


def host_pixels(frame: Any, crop: Crop, orientation: Orientation, threads: int) -> np.ndarray:
    """Of any frame. One on a GPU gives what the same frame from the CPU's decoder does."""
    if frame.width * frame.height > MAX_PIXELS:
        raise ImageTooLargeError(f"a frame is {frame.width}x{frame.height}, over the limit of {MAX_PIXELS:,} pixels")
    if not has_known_matrix(frame):
        frame.colorspace = _UNSPECIFIED_MATRIX
    if frame.sw_format:
        frame = frame.reformat(format=frame.sw_format.name)  # which copies it to the host
    pixels: np.ndarray
    if frame.format.has_palette or any(component.is_alpha for component in frame.format.components):
        pixels = np.array(on_white(Image.fromarray(frame.to_ndarray(format="rgba", threads=threads))))
    elif frame.format.name == "rgb24":
        pixels = frame.to_ndarray().copy()  # the decoder may build later frames on its own
    else:
        pixels = _as_yuv420p(frame, threads).to_ndarray(format="rgb24", threads=threads)
    return np.ascontiguousarray(orientation.turn(pixels[crop.top :, crop.left :]))


def _as_yuv420p(frame: av.VideoFrame, threads: int) -> av.VideoFrame:
    """Other 4:2:0 formats take a slower way through FFmpeg, and it gives other pixels than the resize kernel."""
    if frame.format.name == "nv12":
        return frame.reformat(format="yuv420p", threads=threads)
    if frame.format.name not in ("yuv420p10le", "p010le"):
        return frame
    narrow = av.VideoFrame(frame.width, frame.height, "yuv420p")
    narrow.colorspace = frame.colorspace
    narrow.color_range = frame.color_range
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


def device_pixels(frame: Any, crop: Crop, orientation: Orientation, threads: int, device: int) -> DevicePixels:
    """Of a frame that `stays_on_device`. Of P010's samples, only the high bytes are read."""
    sample_bytes = _SAMPLE_BYTES[frame.sw_format.name]
    high_byte = sample_bytes - 1
    luma, chroma = frame.planes
    address, down, across = orientation.walk(luma, crop, sample_bytes)
    chroma_address, *chroma_steps = orientation.walk(chroma, Crop(crop.left // 2, crop.top // 2), 2 * sample_bytes)
    width = frame.width - crop.left
    height = frame.height - crop.top
    matrix = _colour_matrix(frame.colorspace, frame.color_range == _FULL_RANGE)
    return DevicePixels(
        device,
        address + high_byte,
        (width, height, 3) if orientation.transposed else (height, width, 3),
        (down, across, 0),
        partial(host_pixels, frame, crop, orientation, threads),
        Chroma(chroma_address + high_byte, (*chroma_steps, sample_bytes), matrix),
    )


@cache
def _colour_matrix(number: int, full_range: bool) -> ColourMatrix:
    red, blue = _LUMA_SHARES[number]
    green = 1 - red - blue
    red_v = 2 * (1 - red)
    blue_u = 2 * (1 - blue)
    # FFmpeg keeps the limited range's factors in 65536ths, and derives the rest. Its roundings show in the last bit.
    fine = [
        round(factor * 255 / 224 * 65536) for factor in (red_v, -blue_u * blue / green, -red_v * red / green, blue_u)
    ]
    factors = [(int(factor * 224 / 255) if full_range else factor) + 4 >> 3 for factor in fine]
    return ColourMatrix(0, 8192, *factors) if full_range else ColourMatrix(16, round(8192 * 255 / 219), *factors)
