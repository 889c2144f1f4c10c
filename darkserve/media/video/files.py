"""Reading a video file, or a video on standard input."""

import io
import os
import sys
from collections.abc import Iterator
from itertools import chain
from pathlib import Path

from darkserve.errors import ImageError
from darkserve.media.video.addresses import STDIN
from darkserve.media.video.damage import DamageCheck
from darkserve.media.video.decoder import Decoder
from darkserve.media.video.ffmpeg import FILE_OPTIONS, av, explain, open_input, thread_share
from darkserve.media.video.frames import VideoFrame
from darkserve.media.video.gpu_decoding import GpuDecoding
from darkserve.media.video.status import SourceStatus
from darkserve.media.video.timing import FileClock, RateLimit, frame_interval, stamp_of

_MOST_FAILED_READS = 20_000  # in a row


class _Pipe:
    """Standard input, from its start. It takes no lock that would hold up Python's exit."""

    def __init__(self, head: bytes) -> None:
        self._head = io.BytesIO(head)
        self._descriptor = sys.stdin.fileno()

    def read(self, count: int) -> bytes:
        return self._head.read(count) or os.read(self._descriptor, count)


def _open(name: str, stdin_head: bytes = b"") -> av.container.InputContainer:
    piped = name == STDIN and not _path(name).is_file()
    return open_input(_Pipe(stdin_head) if piped else f"file:{_path(name)}", FILE_OPTIONS)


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
    status = status or SourceStatus(name)
    shown_name = "standard input" if name == STDIN else name
    limit = RateLimit(fps)
    threads = thread_share(side_by_side)
    try:
        with _open(name, stdin_head) as container:
            stream = container.streams.best("video")
            if not isinstance(stream, av.VideoStream) or stream.disposition & av.stream.Disposition.attached_pic:
                raise ImageError("it holds no video")
            # The last of several files to end decodes alone, so none gets very few threads.
            decoder = Decoder(stream, "AUTO", thread_share(side_by_side, 4), status, gpu)
            check = DamageCheck(container, stream)
            clock = FileClock(frame_interval(stream))
            tick = float(stream.time_base or 0)
            for number, frame in enumerate(_decoded(_packets(container, stream, check), decoder, check)):
                seconds = clock.time_of(stamp_of(frame, tick))
                if limit.allows(seconds):
                    yield decoder.as_shown(frame, number, seconds, threads)
                else:
                    status.dropped += 1
            if not check.frame_count and stdin_head[4:8] == b"ftyp" and not _path(name).is_file():
                raise ImageError("an MP4 file with its index at the end cannot be read from a pipe; name the file")
            check.finish(_path(name))
    except ImageError as error:
        raise type(error)(f"{shown_name}: {error}") from error
    except Exception as error:
        raise ImageError(f"{shown_name}: cannot read this video: {explain(error)}") from error


def _decoded(packets: Iterator[av.Packet], decoder: Decoder, check: DamageCheck) -> Iterator[av.VideoFrame]:
    """Goes on past damage, as a player does."""
    for packet in chain(packets, [None]):  # which drains the decoder
        try:
            frames = decoder.decode(packet)
        except av.FFmpegError:
            check.note_decoding_error()
            continue
        for frame in frames:
            check.note_frame(frame)
            yield frame


def _packets(container: av.container.InputContainer, stream: av.VideoStream, check: DamageCheck) -> Iterator[av.Packet]:
    """Goes on past bytes that FFmpeg cannot read. They are damage if a packet follows them, and else padding."""
    failed_reads = 0
    while failed_reads < _MOST_FAILED_READS:
        try:
            for packet in container.demux():
                if not packet.size:
                    continue
                if failed_reads:
                    check.note_fault()
                failed_reads = 0
                check.note_packet(packet)
                if packet.stream is stream:
                    yield packet
            return
        except av.InvalidDataError:
            failed_reads += 1
        except av.FFmpegError:
            break
    check.note_fault()
