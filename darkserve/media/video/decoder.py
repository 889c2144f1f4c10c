"""The decoder of one video stream, for files and cameras alike. It is the one place that chooses the CPU or the GPU.

Every stream starts on the CPU. The packets from its first key frame on are then decoded on the GPU as well, which takes
over only if its first picture is the same. That one check covers each card's codecs, profiles and sizes, and loses
no frame.
"""

from collections.abc import Iterable
from contextlib import suppress
from fractions import Fraction
from itertools import dropwhile
from typing import Any

import numpy as np

from darkserve.errors import DeviceError, ImageError
from darkserve.media.video.ffmpeg import av, explain
from darkserve.media.video.frames import Orientation, VideoFrame, device_pixels, host_pixels, stays_on_device
from darkserve.media.video.gpu_decoding import GpuDecoding
from darkserve.media.video.status import SourceStatus

_WEBM_ALPHA_DECODERS = {"vp8": "libvpx", "vp9": "libvpx-vp9"}  # FFmpeg's own drop the alpha
_MOST_KEPT_PACKETS = 1000
_GPU_FAULTS = av.error.MemoryError, av.error.ExternalError, av.error.NotImplementedError  # and not the stream's


class Decoder:
    def __init__(
        self, stream: av.VideoStream, thread_type: str, threads: int, status: SourceStatus, gpu: GpuDecoding | None
    ) -> None:
        self._status, self._gpu = status, gpu
        self._on_cpu = self._in_use = _cpu_decoder(stream, thread_type, threads)
        self._kept: list[av.Packet | None] | None = [] if gpu else None  # from a key frame on, until the GPU is tried
        self._began_midway = False  # the CPU has had packets before those, and may give frames that the GPU cannot
        self._refusal: str | None = None  # why a GPU that is required cannot be used
        self._orientation = Orientation()  # the container's, which a decoder on the GPU is not told
        ratio = stream.sample_aspect_ratio
        self._pixel_aspect = Fraction(ratio.numerator, ratio.denominator) if ratio else Fraction(1)

    def decode(self, packet: av.Packet | None) -> list[av.VideoFrame]:
        """None drains it. It raises FFmpeg's errors for damage, and ImageError if the GPU fails or is missed."""
        if self._refusal:
            raise ImageError(self._refusal)
        if self._in_use is not self._on_cpu:
            return self._decode_on_gpu(packet)
        self._status.decoder = "cpu"
        if self._kept is None or not (self._kept or packet is None or packet.is_keyframe):
            self._began_midway = True
            return self._on_cpu.decode(packet)
        self._kept.append(packet)
        frames = self._on_cpu.decode(packet)
        if shared := self._shared(frames):
            return frames[: -len(shared)] + self._move_to_gpu(shared)
        if len(self._kept) >= _MOST_KEPT_PACKETS or packet is None:
            self._fall_back("it has no whole key frame")
        return frames

    def flush(self) -> None:
        """After a gap, so that it does not build on the frames before."""
        self._in_use.flush_buffers()
        if self._kept:
            self._kept, self._began_midway = [], False

    def as_shown(self, frame: av.VideoFrame, number: int, seconds: float, threads: int) -> VideoFrame:
        """The one step from a decoder's frame to pixels."""
        turn = Orientation.of(frame) or self._orientation
        aspect = 1 / self._pixel_aspect if turn.transposed else self._pixel_aspect
        if self._gpu and stays_on_device(frame):
            return VideoFrame(device_pixels(frame, turn, threads, self._gpu.device), number, seconds, aspect)
        return VideoFrame(host_pixels(frame, turn, threads), number, seconds, aspect)

    def _shared(self, frames: Iterable[av.VideoFrame]) -> list[Any]:
        """From the first frame that both decoders can give. In a trimmed file that is no key frame."""
        return list(dropwhile(lambda frame: self._began_midway and not frame.key_frame, frames))

    def _move_to_gpu(self, ours: list[av.VideoFrame]) -> list[av.VideoFrame]:
        """Gives the shared frames, from whichever decoder goes on."""
        assert self._gpu
        try:
            decoder = _strict(self._gpu.open(self._on_cpu, owner=self))
            theirs = self._shared(frame for packet in self._kept or () for frame in _past_damage(decoder, packet))
            if not theirs or not theirs[0].sw_format:
                raise ImageError(f"the GPU has no decoder for this {self._on_cpu.codec.canonical_name} video")
            if len(theirs) < len(ours) or not _same_picture(ours[0], theirs[0]):
                raise ImageError("the GPU's decoder gives another picture")
        except (ImageError, DeviceError, av.FFmpegError) as error:
            if ours[0].is_corrupt:  # each decoder hides damage in its own way, so the next key frame decides
                self._kept, self._began_midway = [], True
                self._gpu.release(self)
                return ours
            self._fall_back(str(error) if isinstance(error, ImageError) else _failure(error))
            return ours
        if not Orientation.of(theirs[0]):
            self._orientation = Orientation.of(ours[0]) or self._orientation
        self._on_cpu.flush_buffers()
        self._in_use, self._kept, self._status.decoder = decoder, None, "gpu"
        return theirs

    def _decode_on_gpu(self, packet: av.Packet | None) -> list[av.VideoFrame]:
        try:
            frames = self._in_use.decode(packet)
        except _GPU_FAULTS as error:
            self._in_use = self._on_cpu  # which can go on from the next key frame
            self._fall_back(_failure(error))
            raise ImageError(_failure(error)) from error
        if frames:  # FFmpeg itself goes to the CPU and back, where a stream changes its size or profile
            self._status.decoder = "gpu" if frames[-1].sw_format else "cpu"
            if not frames[-1].sw_format:
                self._tell("it changed to a form that the GPU does not decode")
        return frames

    def _fall_back(self, reason: str) -> None:
        assert self._gpu
        self._kept, self._status.decoder = None, "cpu"
        self._gpu.release(self)
        self._tell(reason)

    def _tell(self, reason: str) -> None:
        assert self._gpu
        try:
            self._gpu.fall_back(self._status.source, reason)
        except ImageError as error:
            self._refusal = str(error)
            raise


def _cpu_decoder(stream: av.VideoStream, thread_type: str, threads: int) -> av.VideoCodecContext:
    decoder: Any = stream.codec_context
    if decoder is None:
        raise ImageError("FFmpeg has no decoder for its codec")
    if decoder.name in _WEBM_ALPHA_DECODERS and "alpha_mode" in map(str.lower, stream.metadata):
        decoder = av.CodecContext.create(_WEBM_ALPHA_DECODERS[decoder.name], "r")
    decoder.thread_type, decoder.thread_count = thread_type, threads
    return _strict(decoder)


def _strict(decoder: av.VideoCodecContext) -> av.VideoCodecContext:
    if decoder.name in ("mjpeg", "hevc"):  # else these pass half a picture, or drop it, without a sign
        decoder.options = {**decoder.options, "err_detect": "explode"}
    return decoder


def _past_damage(decoder: av.VideoCodecContext, packet: av.Packet | None) -> list[av.VideoFrame]:
    with suppress(av.error.InvalidDataError):
        return decoder.decode(packet)
    return []


def _same_picture(a: av.VideoFrame, b: av.VideoFrame) -> bool:
    return a.pts == b.pts and np.array_equal(host_pixels(a, Orientation(), 1), host_pixels(b, Orientation(), 1))


def _failure(error: Exception) -> str:
    return f"the GPU's decoder failed ({explain(error)})"
