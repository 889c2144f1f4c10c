"""A GPU's video decoders, as the sources of one run share them."""

import copy
import logging
import math
import os
import threading
import time
import weakref
from ctypes import CDLL
from dataclasses import dataclass
from typing import Any

from darkserve.engines import cuda
from darkserve.errors import ImageError
from darkserve.media.video.cpu_decoding import copy_format
from darkserve.media.video.ffmpeg import av
from darkserve.system.resources import usable_cores

log = logging.getLogger(__name__)

# Their standards fix every pixel. With MJPEG, MPEG-2 and MPEG-4, each decoder rounds in its own way.
_EXACT_CODECS = ("h264", "hevc", "vp8", "vp9", "av1")
_FRAMES_HELD = 24  # by one source: its decoder's 14 or so, and those on their way through the model
# With the primary context named, FFmpeg would make every wait of the process sleep. It is the current one anyway.
_CONTEXT: dict[str, object] = {"primary_ctx": "0", "current_ctx": "1"}
MOVE_SECONDS = 1.0  # between two cameras that go to the CPU, over all processes
MOVED_FOR_EACH_CORE = 2  # 1080p at 30 frames a second takes about a quarter of a core
_LIBRARY = "nvcuvid.dll" if os.name == "nt" else "libnvcuvid.so.1"


def diagnose() -> cuda.Finding:
    """Whether the software is there. Without it, FFmpeg acts as if the card had no decoder."""
    subject = "GPU video decoding"
    if "cuda" not in av.codec.hwaccel.hwdevices_available():
        cure = "Install PyAV 19 or later, which needs Python 3.12 or later"
        return cuda.Finding(subject, False, f"this build of PyAV {av.__version__} has no GPU decoder", cure)
    try:
        CDLL(_LIBRARY)
    except OSError:
        cure = (
            "Install the driver's libnvidia-decode or libnvcuvid1; in Docker, add video to NVIDIA_DRIVER_CAPABILITIES"
        )
        return cuda.Finding(subject, False, f"the driver's {_LIBRARY} is missing", cure)
    return cuda.Finding(subject, True, f"{_LIBRARY} and PyAV {av.__version__}")


@dataclass
class _Share:
    """This process's part in the card's decoders."""

    free_bytes: int  # on the card, before any decoder
    processes: int
    next_move: float = 0.0  # time.monotonic()


class GpuDecoding:
    """With `required`, a source that cannot use the GPU fails.

    The decoders of all the `processes` together may take half of the free memory.
    """

    def __init__(self, device: int, required: bool = False, processes: int = 1) -> None:
        self.device = device
        self._required = required
        self._software = diagnose()
        with cuda.using(device) as free_bytes:
            self._share = _Share(free_bytes, processes)
        self._claims: weakref.WeakKeyDictionary[object, int] = weakref.WeakKeyDictionary()
        self._reasons: set[str] = set()
        self._moved: weakref.WeakSet[object] = weakref.WeakSet()  # to the CPU, for lagging
        self._lock = threading.Lock()

    def as_required(self) -> "GpuDecoding":
        """For one source that must use the GPU. It shares these decoders."""
        strict = copy.copy(self)
        strict._required = True
        return strict

    def share_among(self, processes: int) -> None:
        self._share.processes = processes

    def may_move_to_cpu(self, owner: object) -> bool:
        """For a camera whose decoder lags. They go one at a time, since each that goes relieves the others."""
        share = self._share
        with self._lock:
            cpu_is_full = len(self._moved) >= math.ceil(MOVED_FOR_EACH_CORE * usable_cores() / share.processes)
            if self._required or cpu_is_full or time.monotonic() < share.next_move:
                return False
            share.next_move = time.monotonic() + MOVE_SECONDS * share.processes
            self._moved.add(owner)
        return True

    def open(self, like: av.VideoCodecContext, owner: object) -> av.VideoCodecContext:
        """A decoder for the stream that `like` decodes. Its memory counts until `release`, or while `owner` lives."""
        if not self._software.ok:
            raise ImageError(f"{self._software.detail}. {self._software.cure}")
        name = like.codec.canonical_name  # AV1 has one decoder for the CPU and another for GPUs
        if name not in _EXACT_CODECS:
            raise ImageError(f"{name} is not decoded on the GPU")
        sample_bytes = 2 if like.format and like.format.components[0].bits > 8 else 1
        size = _FRAMES_HELD * like.width * like.height * sample_bytes * 3 // 2
        with self._lock:
            if sum(self._claims.values()) + size > self._share.free_bytes // (2 * self._share.processes):
                raise ImageError("the GPU has no memory for another decoder")
            self._claims[owner] = size
        with cuda.using(self.device):
            decoder = _create(name, self.device)
        # PyAV presets `pix_fmt` to the GPU's, which AV1's decoder takes to mean that it has already started there.
        copy_format(like, decoder)
        decoder.flags |= av.codec.context.Flags.unaligned  # for frames that FFmpeg decodes on the CPU after all
        decoder.thread_count = 1  # more would only hold more frames
        return decoder

    def release(self, owner: object) -> None:
        with self._lock:
            self._claims.pop(owner, None)

    def fall_back(self, source: str, reason: str) -> None:
        """A hundred cameras of one kind give one line."""
        if self._required:
            raise ImageError(f"it cannot be decoded on the GPU: {reason}")
        with self._lock:
            if reason in self._reasons:
                return
            self._reasons.add(reason)
        message = "%s: decoding on the CPU, since %s. Other sources may do the same"
        log.info(message, source, reason, extra={"once": reason})  # for a parent that hears it from several processes


def _create(name: str, device: int) -> Any:
    hwaccel = av.codec.hwaccel.HWAccel("cuda", str(device), options=_CONTEXT, is_hw_owned=True)
    return av.CodecContext.create(name, "r", hwaccel)
