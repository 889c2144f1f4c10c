"""Writing video through PyAV."""

import io
from fractions import Fraction
from types import SimpleNamespace
from typing import Any, Protocol

import numpy as np

from darkserve.media.signature import DRAWING
from darkserve.media.video.ffmpeg import av, thread_share

_TICKS_A_SECOND = 90000
_TICK = Fraction(1, _TICKS_A_SECOND)
_LONGEST_FRAME = 3600 * _TICKS_A_SECOND  # MP4 holds a frame's duration in 31 bits, but a fragment's start in 64
_BT601 = 6  # FFmpeg's AVCOL_SPC_SMPTE170M. Players take a large video that names no matrix for BT.709.

# With `veryfast`'s look-ahead, this nearly matches that preset's quality and size in two thirds of the time.
_X264 = {
    "preset": "superfast",
    "mbtree": "1",
    "rc-lookahead": "10",
    "bf": "0",
    "x264-params": "cpu-independent=1",  # or the look-ahead reads memory that was never set, and two runs differ
}
_LIVE_X264 = {"preset": "superfast", "tune": "zerolatency"}  # it holds no frame back
_LIVE_FRAGMENT_MICROSECONDS = 500_000


class Writable(Protocol):
    def write(self, data: bytes, /) -> object: ...


def to_yuv(pixels: np.ndarray) -> av.VideoFrame:
    """RGB pixels as yuv420p, which every player takes. Its colour planes have half the width and height."""
    height, width = (side + side % 2 for side in pixels.shape[:2])
    frame = av.VideoFrame.from_numpy_buffer(np.ascontiguousarray(pixels), "rgb24")
    return frame.reformat(width, height, "yuv420p", dst_colorspace="ITU601", dst_color_range="MPEG", threads=1)


class VideoWriter:
    """H.264 in fragmented MP4, with each frame at its own time. What has reached the file plays.

    live: frames reach the file every half second of video, and not only at key frames.
    """

    def __init__(
        self, file: Writable, pixel_aspect: Fraction = Fraction(1), side_by_side: int = 1, live: bool = False
    ) -> None:
        self._file = file
        self._live = live
        # This container only holds the encoder, which outlasts the muxers.
        self._template = av.open(io.BytesIO(), "w", "mp4")
        self._stream = self._template.add_stream("libx264", rate=30, options=_LIVE_X264 if live else _X264)
        encoder = self._stream.codec_context
        encoder.time_base = _TICK
        encoder.sample_aspect_ratio = pixel_aspect
        encoder.colorspace = _BT601
        encoder.thread_type = "SLICE" if live else "FRAME"
        encoder.thread_count = thread_share(side_by_side, 2)
        self._muxer: _Muxer | None = None
        self._start: float | None = None  # the first frame's time
        self._encoded_tick = -1
        self._muxed_tick = -_TICKS_A_SECOND // 30
        self._muxed_frames = 0

    def write(self, frame: av.VideoFrame, seconds: float) -> None:
        """`frame` is from `to_yuv`. One of another size than the first is scaled to that."""
        if self._start is None:
            self._start = seconds
            self._stream.codec_context.width = frame.width
            self._stream.codec_context.height = frame.height
            self._template.start_encoding()
        self._encoded_tick = max(self._encoded_tick + 1, round((seconds - self._start) * _TICKS_A_SECOND))
        frame.pts = self._encoded_tick
        frame.time_base = _TICK
        for packet in self._stream.encode(frame):
            self._mux(packet)

    def flush(self) -> None:
        """Writes the frames that wait for their fragment to end. FFmpeg does that only when its muxer closes."""
        muxer = self._muxer
        self._muxer = None
        if muxer:
            self._put(muxer.close())

    def close(self) -> None:
        """Leaves the file open."""
        with self._template:
            if self._start is not None:
                for packet in self._stream.encode(None):
                    self._mux(packet)
            self.flush()

    def _mux(self, packet: av.Packet) -> None:
        assert packet.pts is not None
        interval = packet.pts - self._muxed_tick
        if interval > _LONGEST_FRAME:
            self.flush()
        if not self._muxer:
            self._muxer = _Muxer(self._stream, self._muxed_frames, self._live)
        packet.duration = min(interval, _TICKS_A_SECOND)  # a guess, which stands only if no frame follows
        self._muxed_tick = packet.pts
        self._muxed_frames += 1
        self._put(self._muxer.mux(packet))

    def _put(self, data: bytes) -> None:
        if data:
            self._file.write(data)


class _Muxer:
    """Turns packets into the bytes of MP4 fragments. After `earlier_frames`, those continue another muxer's."""

    def __init__(self, template: av.VideoStream, earlier_frames: int, live: bool) -> None:
        options = {
            "movflags": "frag_keyframe+empty_moov+default_base_moof",
            "flush_packets": "1",
            "avoid_negative_ts": "disabled",  # which would move the first packet to 0
            "use_editlist": "0",
        }
        if live:
            options["frag_duration"] = str(_LIVE_FRAGMENT_MICROSECONDS)
        if live or earlier_frames:
            options["movflags"] += "+skip_trailer"  # its index would cover only this muxer's fragments
        if earlier_frames:
            options["movflags"] += "+frag_discont"
            options["fragment_index"] = str(earlier_frames + 1)  # the numbers must rise, but may skip
        self._parts: list[bytes] = []
        output: Any = SimpleNamespace(write=self._parts.append)
        self._container = av.open(output, "w", "mp4", options=options)
        self._container.metadata["encoding_tool"] = DRAWING
        self._stream = self._container.add_stream_from_template(template, opaque=True)
        self._stream.time_base = _TICK
        self._container.start_encoding()
        if earlier_frames:
            self._parts.clear()  # the file has its header

    def mux(self, packet: av.Packet) -> bytes:
        """Returns what is ready for the file."""
        packet.stream = self._stream
        self._container.mux(packet)
        return self._take()

    def close(self) -> bytes:
        """Returns the rest."""
        self._container.close()
        return self._take()

    def _take(self) -> bytes:
        data = b"".join(self._parts)
        self._parts.clear()
        return data
