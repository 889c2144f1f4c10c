"""The decoder of one video stream, for files and cameras alike. It is the one place that chooses the CPU or the GPU.

Every stream starts on the CPU. The packets from its first key frame on are then decoded on the GPU as well, which takes
over only if its first picture is the same. That one check covers each card's codecs, profiles and sizes, and loses
no frame.
"""

import logging
from collections.abc import Iterable
from contextlib import suppress
from fractions import Fraction
from itertools import dropwhile
from typing import Any

import numpy as np

from darkserve.errors import DeviceError, ImageError
from darkserve.media.video.cpu_decoding import copy_of, open_decoder
from darkserve.media.video.ffmpeg import av, explain
from darkserve.media.video.frames import (
    Crop,
    Orientation,
    VideoFrame,
    device_pixels,
    has_known_matrix,
    host_pixels,
    stays_on_device,
)
from darkserve.media.video.gpu_decoding import GpuDecoding
from darkserve.media.video.status import SourceStatus
from darkserve.system.heap import expect_large_blocks, trim_heap

log = logging.getLogger(__name__)

_MOST_KEPT_PACKETS = 1000
_GPU_FAULTS = av.error.MemoryError, av.error.ExternalError, av.error.NotImplementedError  # and not the stream's


class Decoder:
    def __init__(
        self, stream: av.VideoStream, thread_type: str, threads: int, status: SourceStatus, gpu: GpuDecoding | None
    ) -> None:
        self._status = status
        self._gpu = gpu
        self._on_cpu = open_decoder(stream, thread_type, threads)
        self._in_use = self._on_cpu
        self._kept: list[av.Packet | None] | None = [] if gpu else None  # from a key frame on, until the GPU is tried
        self._began_midway = False  # the CPU has had packets before those, and may give frames that the GPU cannot
        self._refusal: str | None = None  # why a GPU that is required cannot be used
        self._leaves_gpu = False  # at the next key frame
        self._has_litter = False  # the comparison of the two decoders has left freed pictures in the heap
        self._orientation = Orientation()  # the container's, which a decoder on the GPU is not told
        self._crop = Crop()  # of the last frame from the GPU
        self._has_warned_of_colours = False
        ratio = stream.sample_aspect_ratio
        self._pixel_aspect = Fraction(ratio.numerator, ratio.denominator) if ratio else Fraction(1)

    def decode(self, packet: av.Packet | None) -> list[av.VideoFrame]:
        """None drains it. It raises FFmpeg's errors for damage, and ImageError if the GPU fails or is missed."""
        if self._refusal:
            raise ImageError(self._refusal)
        if self._leaves_gpu and self._in_use is not self._on_cpu and packet is not None and packet.is_keyframe:
            self._in_use = self._on_cpu
            self._fall_back("the GPU's decoders cannot keep up")
        if self._in_use is not self._on_cpu:
            return self._decode_on_gpu(packet)
        self._status.decoder = "cpu"
        if self._kept is None or not (self._kept or packet is None or packet.is_keyframe):
            self._began_midway = True
            return self._on_cpu.decode(packet)
        self._kept.append(packet)
        frames = self._on_cpu.decode(packet)
        shared = self._shared(frames)
        if shared:
            return frames[: -len(shared)] + self._move_to_gpu(shared)
        if len(self._kept) >= _MOST_KEPT_PACKETS or packet is None:
            self._fall_back("it has no whole key frame")
        return frames

    def note_lag(self) -> None:
        """A camera's frames are late because of this decoder. It goes to the CPU at a key frame, if it may."""
        if self._gpu and self._in_use is not self._on_cpu and not self._leaves_gpu:
            self._leaves_gpu = self._gpu.may_move_to_cpu(self)

    def flush(self) -> None:
        """After a gap, so that it does not build on the frames before."""
        self._in_use.flush_buffers()
        if self._kept:
            self._kept = []
            self._began_midway = False

    def as_shown(self, frame: av.VideoFrame, number: int, seconds: float, threads: int) -> VideoFrame:
        """The one step from a decoder's frame to pixels."""
        turn = Orientation.of(frame) or self._orientation
        aspect = 1 / self._pixel_aspect if turn.transposed else self._pixel_aspect
        self._check_colours(frame)
        crop = self._crop_of(frame, self._in_use)
        if self._gpu and stays_on_device(frame):
            return VideoFrame(device_pixels(frame, crop, turn, threads, self._gpu.device), number, seconds, aspect)
        expect_large_blocks()
        return VideoFrame(host_pixels(frame, crop, turn, threads), number, seconds, aspect)

    def _check_colours(self, frame: av.VideoFrame) -> None:
        if not self._has_warned_of_colours and not has_known_matrix(frame):
            self._has_warned_of_colours = True
            message = "%s: FFmpeg cannot convert its colour matrix (number %d), so it is read as BT.601"
            log.warning(message, self._status.title, frame.colorspace)

    def _crop_of(self, frame: av.VideoFrame, decoder: av.VideoCodecContext) -> Crop:
        """On a GPU, FFmpeg crops a frame only at the right and the bottom. The decoder has the size to be shown."""
        if not frame.sw_format:
            return Crop()
        fits_across = decoder.width <= frame.width <= decoder.coded_width
        fits_down = decoder.height <= frame.height <= decoder.coded_height
        if fits_across and fits_down:  # else the frame is from before a change of size
            self._crop = Crop(frame.width - decoder.width, frame.height - decoder.height)
        return self._crop

    def _shared(self, frames: Iterable[av.VideoFrame]) -> list[Any]:
        """From the first frame that both decoders can give. In a trimmed file that is no key frame."""
        return list(dropwhile(lambda frame: self._began_midway and not frame.key_frame, frames))

    def _move_to_gpu(self, from_cpu: list[av.VideoFrame]) -> list[av.VideoFrame]:
        """Gives the shared frames, from whichever decoder goes on."""
        assert self._gpu
        try:
            decoder = self._gpu.open(self._on_cpu, owner=self)
            from_gpu = self._shared(frame for packet in self._kept or () for frame in _past_damage(decoder, packet))
            if not from_gpu or not from_gpu[0].sw_format:
                raise ImageError(f"the GPU has no decoder for this {self._on_cpu.codec.canonical_name} video")
            crop = self._crop_of(from_gpu[0], decoder)
            if len(from_gpu) < len(from_cpu) or not _same_picture(from_cpu[0], from_gpu[0], crop):
                raise ImageError("the GPU's decoder gives another picture")
        except (ImageError, DeviceError, av.FFmpegError) as error:
            if from_cpu[0].is_corrupt:  # each decoder hides damage in its own way, so the next key frame decides
                self._kept = []
                self._began_midway = True
                self._gpu.release(self)
                return from_cpu
            self._fall_back(str(error) if isinstance(error, ImageError) else _failure(error))
            return from_cpu
        if not Orientation.of(from_gpu[0]):
            self._orientation = Orientation.of(from_cpu[0]) or self._orientation
        self._on_cpu.flush_buffers()  # a file's stream still holds it
        self._on_cpu = copy_of(self._on_cpu)
        self._in_use = decoder
        self._kept = None
        self._status.decoder = "gpu"
        self._has_litter = True
        return from_gpu

    def _decode_on_gpu(self, packet: av.Packet | None) -> list[av.VideoFrame]:
        if self._has_litter:  # over 20 MB at 1080p, which each thread's own heap would keep for good
            self._has_litter = False
            trim_heap()
        try:
            frames = self._in_use.decode(packet)
        except _GPU_FAULTS as error:
            self._in_use = self._on_cpu  # which can go on from the next key frame
            self._fall_back(_failure(error))
            raise ImageError(_failure(error)) from error
        if frames:  # FFmpeg itself goes to the CPU and back, where a stream changes its size or profile
            self._status.decoder = "gpu" if frames[-1].sw_format else "cpu"
            if not frames[-1].sw_format:
                self._report_fallback("it changed to a form that the GPU does not decode")
        return frames

    def _fall_back(self, reason: str) -> None:
        assert self._gpu
        self._kept = None
        self._status.decoder = "cpu"
        self._gpu.release(self)
        self._report_fallback(reason)

    def _report_fallback(self, reason: str) -> None:
        assert self._gpu
        try:
            self._gpu.fall_back(self._status.title, reason)
        except ImageError as error:
            self._refusal = str(error)
            raise


def _past_damage(decoder: av.VideoCodecContext, packet: av.Packet | None) -> list[av.VideoFrame]:
    with suppress(av.error.InvalidDataError):
        return decoder.decode(packet)
    return []


def _same_picture(on_cpu: av.VideoFrame, on_gpu: av.VideoFrame, crop: Crop) -> bool:
    expected = host_pixels(on_cpu, Crop(), Orientation(), 1)
    return on_cpu.pts == on_gpu.pts and np.array_equal(expected, host_pixels(on_gpu, crop, Orientation(), 1))


def _failure(error: Exception) -> str:
    return f"the GPU's decoder failed ({explain(error)})"
