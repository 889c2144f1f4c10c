"""FFmpeg's decoders on the CPU, set to show what its own player shows."""

from typing import Any

from darkserve.errors import ImageError
from darkserve.media.jpeg_scans import decode_whole
from darkserve.media.video.ffmpeg import av

_WEBM_ALPHA_DECODERS = {"vp8": "libvpx", "vp9": "libvpx-vp9"}  # FFmpeg's own drop the alpha
_CAMERA_CODECS = ("h264", "hevc")
_HABIT = 3  # JPEGs in a row that are flawed, from the first on


def open_decoder(stream: av.VideoStream, thread_type: str, threads: int) -> Any:
    """A codec context, or what acts as one."""
    decoder: Any = stream.codec_context
    if decoder is None:
        raise ImageError("FFmpeg has no decoder for its codec")
    if decoder.name in _WEBM_ALPHA_DECODERS and "alpha_mode" in map(str.lower, stream.metadata):
        decoder = av.CodecContext.create(_WEBM_ALPHA_DECODERS[decoder.name], "r")
    if decoder.name in _CAMERA_CODECS and stream.container.format.name == "rtsp":
        decoder = copy_of(decoder)  # which can be freed before the stream. RTSP tells a decoder nothing more.
    decoder.thread_count = threads
    decoder.flags |= av.codec.context.Flags.unaligned  # or a left crop is rounded down to 64 pixels
    if decoder.name == "mjpeg":
        return _JpegDecoder(decoder)
    decoder.thread_type = thread_type
    return decoder


def copy_of(decoder: av.VideoCodecContext) -> av.VideoCodecContext:
    """It has no pictures yet. A decoder that is only flushed keeps their memory, about 10 MB at 1080p."""
    copy: Any = av.CodecContext.create(decoder.name, "r")
    copy_format(decoder, copy)
    copy.flags = decoder.flags
    copy.thread_count = decoder.thread_count
    copy.thread_type = decoder.thread_type
    return copy


def copy_format(source: av.VideoCodecContext, target: av.VideoCodecContext) -> None:
    """What a decoder knows of its stream. Without `reorder_depth`, H.264's may have to learn it by losing a frame."""
    for field in "extradata", "width", "height", "pix_fmt", "reorder_depth", "colorspace", "color_range":
        value = getattr(source, field)
        if value is not None:
            setattr(target, field, value)


class _JpegDecoder:
    """Refuses a damaged JPEG, where FFmpeg would pass half a picture without a sign.

    FFmpeg's strict mode also refuses harmless oddities, so libjpeg has the last word. A flaw in every picture is the
    camera's habit, and passes too.
    """

    def __init__(self, decoder: av.VideoCodecContext) -> None:
        self._strict = decoder
        self._strict.thread_type = "SLICE"  # so that an error comes with its own packet
        self._strict.options = {"err_detect": "explode"}
        self._lenient = av.CodecContext.create("mjpeg", "r")
        self._lenient.thread_type = "SLICE"
        for field in "extradata", "width", "height":
            setattr(self._lenient, field, getattr(decoder, field))
        self._has_had_a_whole_one = False
        self._flawed_count = 0

    def __getattr__(self, name: str) -> Any:
        return getattr(self._strict, name)

    def decode(self, packet: av.Packet | None) -> list[av.VideoFrame]:
        try:
            frames = self._strict.decode(packet)
        except av.FFmpegError:
            if packet is None or not self._is_harmless(packet):
                raise
            return self._lenient.decode(packet)
        self._has_had_a_whole_one = True
        return frames

    def _is_harmless(self, packet: av.Packet) -> bool:
        if self._flawed_count >= _HABIT and not self._has_had_a_whole_one:
            return True
        if is_whole_jpeg(bytes(packet)):
            self._has_had_a_whole_one = True
            return True
        self._flawed_count += 1
        return False


def is_whole_jpeg(packet: bytes) -> bool:
    try:
        decode_whole(packet[packet.find(b"\xff\xd8") :])  # a stream's headers may come before it
    except (ImageError, OSError):
        return False
    return True
