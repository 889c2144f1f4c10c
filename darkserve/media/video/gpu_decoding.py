"""A GPU's video decoders, as the sources of one run share them."""

import logging
import os
import threading
import weakref
from ctypes import CDLL
from typing import Any

from darkserve.engines import cuda
from darkserve.errors import ImageError
from darkserve.media.video.ffmpeg import av

log = logging.getLogger(__name__)

# Their standards fix every pixel. With MJPEG, MPEG-2 and MPEG-4, each decoder rounds in its own way.
_EXACT_CODECS = ("h264", "hevc", "vp8", "vp9", "av1")
_FRAMES_HELD = 24  # by one source: its decoder's 14 or so, and those on their way through the model
# With the primary context named, FFmpeg would make every wait of the process sleep. It is the current one anyway.
_CONTEXT: dict[str, object] = {"primary_ctx": "0", "current_ctx": "1"}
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


class GpuDecoding:
    """With `required`, a source that cannot use the GPU fails.

    The decoders of all the `processes` together may take half of the free memory.
    """

    def __init__(self, device: int, required: bool = False, processes: int = 1) -> None:
        self.device = device
        self._required = required
        self._software = diagnose()
        with cuda.using(device) as free_bytes:
            self._budget = free_bytes // (2 * processes)
        self._claims: weakref.WeakKeyDictionary[object, int] = weakref.WeakKeyDictionary()
        self._reasons: set[str] = set()
        self._lock = threading.Lock()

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
            if sum(self._claims.values()) + size > self._budget:
                raise ImageError("the GPU has no memory for another decoder")
            self._claims[owner] = size
        with cuda.using(self.device):
            decoder = _create(name, self.device)
        # PyAV presets `pix_fmt` to the GPU's, which AV1's decoder takes to mean that it has already started there.
        # Without `reorder_depth`, H.264's decoder may have to learn it by losing a frame.
        for field in "extradata", "width", "height", "pix_fmt", "reorder_depth", "colorspace", "color_range":
            setattr(decoder, field, getattr(like, field))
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
