"""Writing video through PyAV."""

from fractions import Fraction
from typing import BinaryIO

import numpy as np

from darkserve.media.signature import DRAWING
from darkserve.media.video.ffmpeg import av, thread_share

_TICK = Fraction(1, 90000)
_BT601 = 6  # FFmpeg's AVCOL_SPC_SMPTE170M. Players take a large video that names no matrix for BT.709.

# With `veryfast`'s look-ahead, this nearly matches that preset's quality and size in two thirds of the time.
_X264 = {"preset": "superfast", "mbtree": "1", "rc-lookahead": "10", "bf": "0"}


def to_yuv(pixels: np.ndarray) -> av.VideoFrame:
    """RGB pixels as yuv420p, which every player takes. Its colour planes have half the width and height."""
    height, width = (side + side % 2 for side in pixels.shape[:2])
    frame = av.VideoFrame.from_numpy_buffer(np.ascontiguousarray(pixels), "rgb24")
    return frame.reformat(width, height, "yuv420p", dst_colorspace="ITU601", dst_color_range="MPEG", threads=1)


class VideoWriter:
    """H.264 in MP4, with each frame at its own time. What is written plays even if the program is killed."""

    def __init__(self, file: BinaryIO, pixel_aspect: Fraction = Fraction(1), side_by_side: int = 1) -> None:
        self._container = av.open(file, "w", "mp4", options={"movflags": "frag_keyframe+empty_moov"})
        self._container.metadata["encoding_tool"] = DRAWING
        self._stream = self._container.add_stream("libx264", rate=30, options=_X264)
        encoder = self._stream.codec_context
        encoder.time_base, encoder.sample_aspect_ratio, encoder.colorspace = _TICK, pixel_aspect, _BT601
        encoder.thread_type, encoder.thread_count = "FRAME", thread_share(side_by_side, 2)
        self._last_tick = -1

    def write(self, frame: av.VideoFrame, seconds: float) -> None:
        """`frame` is from `to_yuv`. One of another size than the first is scaled to that."""
        if self._last_tick < 0:
            self._stream.codec_context.width, self._stream.codec_context.height = frame.width, frame.height
        self._last_tick = max(self._last_tick + 1, round(seconds / _TICK))
        frame.pts, frame.time_base = self._last_tick, _TICK
        self._container.mux(self._stream.encode(frame))

    def close(self) -> None:
        """Leaves the file open."""
        with self._container:
            self._container.mux(self._stream.encode(None))
