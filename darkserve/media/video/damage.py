"""Whether a video file is whole: FFmpeg reported no fault, and the frames reach the duration that the file states."""

import io
import math
import os
import re
from collections import deque
from itertools import pairwise
from pathlib import Path

from darkserve.errors import ImageError
from darkserve.media.jpeg_scans import ZERO_RUN
from darkserve.media.video.cpu_decoding import is_whole_jpeg
from darkserve.media.video.ffmpeg import FILE_OPTIONS, av, open_input
from darkserve.media.video.timing import frame_interval, stamp_of

_SLACK_SECONDS = 0.05  # writers round, and count a codec's delay in different ways
_LONE_FRAME_SECONDS = 1.0  # with no second frame, its length may be unknown
_MOST_OVERRUN_SECONDS = 0.5  # of the packets, past a duration that counts from 0
_WMA_DELAY_SECONDS = 0.064  # its longest frame, which a file's duration includes
_UNKNOWN_AVI_FRAMES = 1 << 30  # what FFmpeg states when it writes to a pipe
_MOST_BYTES_BETWEEN_BLOCKS = 256  # in Matroska


class DamageCheck:
    """Is told of each packet and frame, and keeps the first sign of damage."""

    def __init__(self, container: av.container.InputContainer, stream: av.VideoStream) -> None:
        self.frame_count = 0
        self._stream = stream
        self._format = container.format.name
        self._codec = stream.codec_context.name
        self._reach = _Reach(stream)
        self._skips = _SkippedBytes(frame_interval(stream))
        self._packet_count = 0
        self._has_key_frame = False  # a recording of a stream may begin between key frames, which is no damage
        self._began_midway = False
        self._recent: deque[av.Packet] = deque(maxlen=4)
        self._first_pts: int | None = None
        self._awaited: dict[int, int] = {}  # by stamp, the number of each packet that has given no frame yet
        self._fault_at: int | None = None  # the count of frames before the first fault

    def note_packet(self, packet: av.Packet) -> None:
        """Of any stream."""
        if self._format == "matroska,webm" and self._skips.lie_before(packet):
            self.note_fault()
        if packet.stream is not self._stream:
            self._reach.note_other_packet(packet)
            return
        self._has_key_frame |= packet.is_keyframe
        self._began_midway |= not self._has_key_frame
        if self._codec == "hevc" and packet.pts is not None and self._has_key_frame and not packet.is_discard:
            self._awaited[packet.pts] = self._packet_count  # its decoder drops frames that build on lost ones, silently
        self._packet_count += 1
        if self._lacks_data(packet):
            self.note_fault()

    def note_frame(self, frame: av.VideoFrame) -> None:
        if frame.is_corrupt:
            self.note_fault()
        if frame.pts is not None:
            self._awaited.pop(frame.pts, None)
        if not self.frame_count:
            self._first_pts = frame.pts
        self._reach.note_frame(frame)
        self.frame_count += 1

    def note_decoding_error(self) -> None:
        """What came before the first key frame fails, and with threads or an open GOP it fails after that."""
        if self.frame_count or not self._began_midway:
            self.note_fault()

    def note_fault(self) -> None:
        if self._has_key_frame and self._fault_at is None:
            self._fault_at = self.frame_count

    def finish(self, path: Path) -> None:
        """Raises ImageError if the file is not whole."""
        damage = self._shortfall(path) or self._first_fault()
        if damage:
            frames = "frame" if self.frame_count == 1 else "frames"
            raise ImageError(f"the video {damage}; {self.frame_count:,} {frames} could be read")

    def _lacks_data(self, packet: av.Packet) -> bool:
        if self._codec == "mjpeg" and ZERO_RUN in bytes(packet):  # zeros decode without an error
            return not is_whole_jpeg(bytes(packet))
        if self._format != "mpegts":
            return packet.is_corrupt
        # FFmpeg also flags the seam of two transport streams that were joined, but there the time does not leap.
        self._recent.append(packet)
        if not any(recent.is_corrupt for recent in self._recent):
            return False
        times = [recent.dts for recent in self._recent if recent.dts is not None]
        leap = max((later - earlier for earlier, later in pairwise(times)), default=0)
        return leap > 2 * (packet.duration or leap)

    def _shortfall(self, path: Path) -> str | None:
        """The header's count of frames would not do: a trimmed phone video shows fewer than it holds."""
        if not path.is_file():  # what writes to a pipe can only guess its duration
            return None
        reached, stated = self._reached_and_stated(path)
        last_frame = self._reach.longest_interval if self.frame_count > 1 else _LONE_FRAME_SECONDS
        if reached + last_frame + _SLACK_SECONDS < stated:
            return f"is cut off or damaged: it ends at {reached:.2f} s of {stated:.2f} s"
        if any(entry.pos + entry.size > path.stat().st_size for entry in self._stream.index_entries[-1:]):
            return "is cut off"
        return None

    def _reached_and_stated(self, path: Path) -> tuple[float, float]:
        reach = self._reach
        if self._format == "avi" and self._stream.frames == _UNKNOWN_AVI_FRAMES:
            return reach.of_frames, 0
        of_video, of_file = _stated_durations(path, self._stream.index)
        if of_video and self._format != "asf":  # which gives each stream the file's
            return reach.of_frames, of_video
        reached = max(reach.of_frames, reach.of_others)
        if reach.of_subtitles > reached:  # one that starts before a cut may last past it
            tagged = _tagged_duration(self._stream)
            return (reached, min(tagged, of_file)) if tagged else (reach.of_subtitles, of_file)
        if self._format == "flv" and reached > of_file + reach.longest_interval + _MOST_OVERRUN_SECONDS:
            return reached - reach.start, of_file  # it starts late, and its writer counted from there
        if self._format == "asf" and reach.of_others:
            return reached + _WMA_DELAY_SECONDS, of_file
        return reached, of_file

    def _first_fault(self) -> str | None:
        if not self.frame_count:
            return "is cut off or empty"
        # Those before the first frame build on what the file never held.
        faults = [number for pts, number in self._awaited.items() if pts > (self._first_pts or 0)]
        if self._fault_at is not None:
            faults.append(self._fault_at)
        if faults:
            return f"is damaged or cut off near frame {min(faults):,}"
        if self._format == "avi" and self._packet_count < len(self._stream.index_entries):
            return f"is damaged: its index lists {len(self._stream.index_entries):,} frames"
        return None


class _Reach:
    """How far a file's frames go, in seconds, and how far its sound and subtitles do."""

    def __init__(self, stream: av.VideoStream) -> None:
        self.of_frames = 0.0
        self.of_others = 0.0
        self.of_subtitles = 0.0
        self.start = math.inf  # of its earliest frame or packet
        self.longest_interval = frame_interval(stream)  # the last frame may stay as long
        self._tick = float(stream.time_base or 0)
        self._last_stamp: float | None = None
        self._last_pts: dict[int, int] = {}  # by stream

    def note_frame(self, frame: av.VideoFrame) -> None:
        stamp = stamp_of(frame, self._tick)
        if stamp is None:
            stamp = self.of_frames
        self.start = min(self.start, stamp)
        if self._last_stamp is not None:
            self.longest_interval = max(self.longest_interval, stamp - self._last_stamp)
        self._last_stamp = stamp
        self.of_frames = max(self.of_frames, stamp + frame.duration * self._tick)

    def note_other_packet(self, packet: av.Packet) -> None:
        kind = packet.stream.type if packet.stream else None
        if packet.pts is None or kind not in ("video", "audio", "subtitle"):
            return
        length = packet.duration or 0
        if kind == "audio":  # WMA's packets state too short a length, or none
            length = max(length, packet.pts - self._last_pts.get(packet.stream_index, packet.pts))
            self._last_pts[packet.stream_index] = packet.pts
        self.start = min(self.start, packet.pts * float(packet.time_base))
        end = (packet.pts + length) * float(packet.time_base)
        if kind == "subtitle":
            self.of_subtitles = max(self.of_subtitles, end)
        else:
            self.of_others = max(self.of_others, end)


class _SkippedBytes:
    """FFmpeg's reader of Matroska goes on after a hole, and reports nothing. The packets' places and times show it."""

    def __init__(self, frame_seconds: float) -> None:
        self._frame_seconds = frame_seconds
        self._end: int | None = None  # of the packets so far, in bytes
        self._latest_seconds = 0.0

    def lie_before(self, packet: av.Packet) -> bool:
        if packet.pos is None or packet.pts is None:
            return False
        seconds = packet.pts * float(packet.time_base)
        end = packet.pos if self._end is None else self._end
        has_skipped = packet.pos - end > _MOST_BYTES_BETWEEN_BLOCKS
        has_leapt = seconds - self._latest_seconds > 1.5 * self._frame_seconds
        size = packet.size + sum(side_data.data_size for side_data in packet.iter_sidedata())  # such as alpha
        self._end = max(end, packet.pos) + size  # packets of sound may share a block, and so a place
        self._latest_seconds = max(self._latest_seconds, seconds)
        return has_skipped and has_leapt


class _FileOfUnknownSize(io.FileIO):
    """Where FFmpeg knows the size, it fits a duration to it, or guesses one that the file does not state."""

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        return -1 if whence == os.SEEK_END else super().seek(offset, whence)


def _tagged_duration(stream: av.VideoStream) -> float:
    """In seconds, or 0. Matroska states a stream's own in a tag."""
    found = re.fullmatch(r"(\d+):(\d+):(\d+\.\d+)", stream.metadata.get("DURATION", ""))
    return 3600 * int(found[1]) + 60 * int(found[2]) + float(found[3]) if found else 0


def _stated_durations(path: Path, stream_index: int) -> tuple[float, float]:
    """In seconds, of that stream and of the whole file. Each is 0 where the file states none."""
    try:
        with _FileOfUnknownSize(path) as file, open_input(file, FILE_OPTIONS) as container:
            stream = container.streams[stream_index]
            return float((stream.duration or 0) * (stream.time_base or 0)), (container.duration or 0) / av.time_base
    except (av.FFmpegError, OSError, IndexError):  # its format cannot be read so
        return 0, 0
