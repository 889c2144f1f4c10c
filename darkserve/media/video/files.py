"""Reading a video file, and finding its damage."""

import io
import math
import os
import sys
from collections import deque
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path

from darkserve.errors import ImageError
from darkserve.media.jpeg_scans import ZERO_RUN, decode_whole
from darkserve.media.video.addresses import STDIN
from darkserve.media.video.containers import first_bad_byte
from darkserve.media.video.decoder import Decoder
from darkserve.media.video.ffmpeg import av, explain, open_input, thread_share
from darkserve.media.video.frames import VideoFrame
from darkserve.media.video.gpu_decoding import GpuDecoding
from darkserve.media.video.status import SourceStatus
from darkserve.media.zero_fill import SECTOR, frame_has_hole

# They code no long runs of zeros.
_DENSE_CODECS = ("h264", "hevc", "vp8", "vp9", "av1", "wmv1", "wmv2", "wmv3", "msmpeg4v2", "msmpeg4v3")
_UNPADDED_FORMATS = ("matroska,webm", "asf", "avi", "flv", "mpeg", "mov,mp4,m4a,3gp,3g2,mj2")
_LONGEST_BOUNDARY = 80  # the line that parts the JPEGs of a multipart stream
_LONGEST_PLACEHOLDER = 8  # bytes that a writer may put for a frame that it skipped


class RateLimit:
    """Passes the first frame in each 1/fps of a second."""

    def __init__(self, fps: float | None) -> None:
        self._fps, self._slot = fps, -1

    def allows(self, seconds: float) -> bool:
        if self._fps is None:
            return True
        last, self._slot = self._slot, math.floor((seconds + 0.001) * self._fps)  # files round times to milliseconds
        return self._slot != last


class _Pipe:
    """Standard input, from its start. It takes no lock that would hold up Python's exit."""

    def __init__(self, head: bytes) -> None:
        self._head, self._descriptor = io.BytesIO(head), sys.stdin.fileno()

    def read(self, count: int) -> bytes:
        return self._head.read(count) or os.read(self._descriptor, count)


def _open(name: str, stdin_head: bytes = b"") -> av.container.InputContainer:
    piped = name == STDIN and not _path(name).is_file()
    # A playlist under a video's name must not make FFmpeg fetch the addresses in it.
    return open_input(_Pipe(stdin_head) if piped else f"file:{_path(name)}", {"protocol_whitelist": "file"})


def _path(name: str) -> Path:
    return Path("/dev/stdin" if name == STDIN else name)


def count_frames(name: str) -> int | None:
    """As the file's header states it, where it does."""
    if _path(name).is_fifo() or name == STDIN:  # reading would use it up
        return None
    try:
        with _open(name) as container:
            return container.streams.video[0].frames or None
    except Exception:  # read_frames reports it
        return 0


def read_frames(
    name: str,
    fps: float | None = None,
    status: SourceStatus | None = None,
    side_by_side: int = 1,
    stdin_head: bytes = b"",
    gpu: GpuDecoding | None = None,
) -> Iterator[VideoFrame]:
    """Every frame that can be decoded, in order, or `fps` for each second of them. Damage then raises an error."""
    limit, status, shown = RateLimit(fps), status or SourceStatus(name), "standard input" if name == STDIN else name
    try:
        with _open(name, stdin_head) as container:
            stream = container.streams.best("video")
            if not isinstance(stream, av.VideoStream):
                raise ImageError("it holds no video")
            # The last of several files to end decodes alone, so none gets very few threads.
            decoder = Decoder(stream, "AUTO", thread_share(side_by_side, 4), status, gpu)
            reader, threads = _Reader(container, stream, decoder), thread_share(side_by_side)
            for frame, seconds in reader.frames():
                if limit.allows(seconds):
                    yield decoder.as_shown(frame, reader.count, seconds, threads)
                else:
                    status.dropped += 1
            if not reader.count and stdin_head[4:8] == b"ftyp" and not _path(name).is_file():
                raise ImageError("an MP4 file with its index at the end cannot be read from a pipe; name the file")
            if damage := reader.damage(_path(name)):
                raise ImageError(f"the video {damage}; {reader.count:,} frame{'s' * (reader.count != 1)} could be read")
    except ImageError as error:
        raise type(error)(f"{shown}: {error}") from error
    except Exception as error:
        raise ImageError(f"{shown}: cannot read this video: {explain(error)}") from error


class _Reader:
    """Reads on past damage, as a player does, and keeps the first sign of it."""

    def __init__(self, container: av.container.InputContainer, stream: av.VideoStream, decoder: Decoder) -> None:
        self._container, self._stream, self._decoder = container, stream, decoder
        self._format = container.format.name
        self._codec = stream.codec_context.codec.canonical_name  # the decoder's own name may be a library's
        self.count = self._packet_count = 0
        self._started = False  # a recording of a stream may begin between key frames, which is no damage
        self._began_midway = False
        self._recent: deque[av.Packet] = deque(maxlen=4)
        self._first_fault: str | None = None

    def frames(self) -> Iterator[tuple[av.VideoFrame, float]]:
        """Each with its time in seconds. Its number is `count`."""
        start, rate, tick = None, float(self._stream.guessed_rate or 25), self._stream.time_base or 0
        for packet in self._packets():
            try:
                frames = self._decoder.decode(packet)
            except av.FFmpegError:
                # What came before the first key frame fails, and with threads or an open GOP it fails after that.
                if self.count or not self._began_midway:
                    self._note_fault()
                continue
            for frame in frames:
                if frame.is_corrupt:
                    self._note_fault()
                seconds = self.count / rate if frame.pts is None else frame.pts * tick.numerator / tick.denominator
                start = seconds if start is None else start
                yield frame, seconds - start
                self.count += 1

    def _packets(self) -> Iterator[av.Packet | None]:
        """The last is None, which drains the decoder."""
        end = 0
        try:
            for packet in self._container.demux(self._stream):
                if not packet.size and packet.dts is None:
                    break
                self._packet_count, end = self._packet_count + 1, (packet.pos or 0) + packet.size
                self._started |= packet.is_keyframe
                self._began_midway |= not self._started
                blank = self._is_blank(packet)
                if self._data_is_lost(packet) or blank:
                    self._note_fault()
                if packet.size and not blank:
                    yield packet
        except av.FFmpegError:  # FFmpeg trips over a multipart stream's last boundary
            if self._format != "mpjpeg" or (self._container.size or end) - end > _LONGEST_BOUNDARY:
                self._note_fault()
        yield None

    def _is_blank(self, packet: av.Packet) -> bool:
        """Some decoders skip a frame of zeros without a sign, and others lose the frames that they hold."""
        return self._codec in _DENSE_CODECS and packet.size > _LONGEST_PLACEHOLDER and not any(memoryview(packet))

    def _data_is_lost(self, packet: av.Packet) -> bool:
        if self._format in ("h264", "hevc"):  # decoders skip zeros between a raw stream's units
            return bytes(SECTOR) in bytes(packet)
        if self._format != "mpegts":
            return packet.is_corrupt or self._has_hole(packet)
        # FFmpeg also flags the seam of two transport streams that were joined, but there the time does not leap.
        self._recent.append(packet)
        if not any(recent.is_corrupt for recent in self._recent):
            return False
        times = [recent.dts for recent in self._recent if recent.dts is not None]
        leap = max((later - earlier for earlier, later in pairwise(times)), default=0)
        return leap > 2 * (packet.duration or leap)

    def _has_hole(self, packet: av.Packet) -> bool:
        """Zeros within one frame leave the file's structure whole, and may decode without an error."""
        if self._codec == "mjpeg" and ZERO_RUN in (jpeg := bytes(packet)):
            try:
                decode_whole(jpeg)
            except (ImageError, OSError):
                return True
        elif self._codec in _DENSE_CODECS and self._format in _UNPADDED_FORMATS:
            context = self._stream.codec_context
            return frame_has_hole(bytes(packet), self._codec, context.width * context.height)
        return False

    def _note_fault(self) -> None:
        if self._started and not self._first_fault:
            self._first_fault = f"is damaged or cut off near frame {self.count:,}"

    def damage(self, path: Path) -> str | None:
        index, size = self._stream.index_entries, path.stat().st_size
        # The header's count of frames would not do: a trimmed phone video shows fewer than it holds.
        bad_byte = first_bad_byte(path, self._format, self._codec)
        if bad_byte == size or (path.is_file() and any(entry.pos + entry.size > size for entry in index[-1:])):
            return "is cut off"
        if bad_byte is not None:
            return f"is damaged at byte {bad_byte:,}"
        if self._format == "avi" and self._packet_count < len(index):
            return f"is damaged: its index lists {len(index):,} frames"
        return self._first_fault or (None if self.count else "is cut off or empty")
