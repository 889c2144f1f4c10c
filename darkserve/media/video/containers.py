"""Damage in a video file's own structure. FFmpeg's readers of these formats step over it and report nothing."""

import io
import os
import struct
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO

from darkserve.media.zero_fill import SECTOR

_SEGMENT, _CLUSTER = 0x18538067, 0x1F43B675
_ASF_FILE_PROPERTIES = bytes.fromhex("a1dcab8c47a9cf118ee400c00c205365")
_MIRRORED = bytes(int(f"{byte:08b}"[::-1], 2) for byte in range(256))
_ASF_PACKET = b"\x82"  # its first byte, as every usual writer sets it
_ASF_BROADCAST = 1  # the flag of a file whose header gives no sizes
_START_CODE, _END, _PACK = b"\0\0\1", 0xB9, 0xBA  # of a program stream


def first_bad_byte(path: Path, format_name: str, codec: str) -> int | None:
    """Where the structure breaks, if it does. That is the file's size if the file is cut off."""
    if (format_name, codec) == ("mpeg", "mpeg1video"):  # a Video CD has empty sectors
        return None
    if not (walk := _WALKS.get(format_name)) or not path.is_file():
        return None
    with path.open("rb") as file:
        return walk(file, os.fstat(file.fileno()).st_size)


def _read(file: BinaryIO, position: int, count: int) -> bytes:
    file.seek(position)
    return file.read(count).ljust(count, b"\0")


def _matroska(file: BinaryIO, size: int) -> int | None:
    """An element is an id, a length and its contents. The leading zero bits of each number give its width."""
    position, end = 0, size
    while position < end:
        head = _read(file, position, 18)
        id_bytes = 9 - head[0].bit_length()
        length_bytes = 9 - head[id_bytes].bit_length()
        if id_bytes > 4 or length_bytes > 8:
            return size if position + 12 > size else position
        kind, unknown = int.from_bytes(head[:id_bytes]), (1 << 7 * length_bytes) - 1
        length = int.from_bytes(head[id_bytes : id_bytes + length_bytes]) & unknown
        position += id_bytes + length_bytes
        if kind not in (_SEGMENT, _CLUSTER):
            position += length
        elif length != unknown:  # a live recording leaves these lengths open
            if position + length > size:
                return size
            end = position + length if kind == _SEGMENT else end
    return size if position > size else None


def _asf(file: BinaryIO, size: int) -> int | None:
    """After the header come packets of one size, which all start alike."""
    header_bytes = int.from_bytes(_read(file, 16, 8), "little")
    properties = _read(file, 0, min(header_bytes, size)).partition(_ASF_FILE_PROPERTIES)[2]
    if len(properties) < 80:
        return None
    count, flags, packet_bytes = struct.unpack_from("<40xQ24xII", properties)
    first = header_bytes + 50
    end = size - packet_bytes if flags & _ASF_BROADCAST else first + count * packet_bytes
    if end > size:
        return size
    usual = 0 < packet_bytes <= size and _read(file, first, 1) == _ASF_PACKET
    positions = range(first, end, packet_bytes) if usual else ()
    return next((at for at in positions if not _is_asf_packet(io.BytesIO(_read(file, at, packet_bytes)))), None)


def _is_asf_packet(packet: BinaryIO) -> bool:
    """It holds payloads. None is empty, and none belongs to stream 0."""

    def field(bits: int) -> int:
        """The last two bits give its width."""
        return int.from_bytes(packet.read((0, 1, 2, 4)[bits & 3]), "little")

    start, flags, widths = packet.read(3)[:1], field(1), field(1)
    for shift in 5, 1, 3:  # the packet's length, its number and its padding
        field(flags >> shift)
    packet.read(6)  # its time and duration
    if start != _ASF_PACKET or not flags & 1:  # one payload, which states no length
        return start == _ASF_PACKET and field(1) != 0
    payloads = field(1)
    for _ in range(payloads & 63):
        stream, _, _, extra_bytes = field(1), field(widths >> 4), field(widths >> 2), field(widths)
        packet.seek(extra_bytes, os.SEEK_CUR)
        if not stream or not (length := field(payloads >> 6)):
            return False
        packet.seek(length, os.SEEK_CUR)
    return payloads != 0


def _flv(file: BinaryIO, size: int) -> int | None:
    """A chain of audio, video and script tags."""
    position = int.from_bytes(_read(file, 5, 4)) + 4
    while position < size:
        head = _read(file, position, 4)
        if head[0] & 0x1F not in (8, 9, 15, 18):
            return position
        position += 11 + int.from_bytes(head[1:]) + 4
    return size if position - 4 > size else None


def _avi(file: BinaryIO, size: int) -> int | None:
    """A file over 1 GB has several RIFF chunks. One that was written to a pipe gives no length."""
    position = 0
    while (head := _read(file, position, 8)).startswith(b"RIFF") and head[4:] != b"\xff" * 4:
        start, position = position + 12, position + 8 + int.from_bytes(head[4:], "little")
        if position - 8 > size:  # some cameras count the chunk's own header
            return size
        if (lost := _zero_filled_from(file, start, position)) is not None:
            return lost
    return None


def _zero_filled_from(file: BinaryIO, position: int, end: int) -> int | None:
    """Where zeros start in an AVI's list of frames, if they also cover its index, which would show a hole."""
    while position < end and any(head := _read(file, position, 12)):
        following = _after_chunk(file, position)
        if head[8:] == b"movi":
            return None if any(_read(file, following, 8)) else _first_zero_chunk(file, position + 12, following)
        position = following
    return None


def _first_zero_chunk(file: BinaryIO, position: int, end: int) -> int | None:
    while position + 8 < end:
        if not any(_read(file, position, 8)):
            return position
        position = _after_chunk(file, position)
    return None


def _after_chunk(file: BinaryIO, position: int) -> int:
    length = int.from_bytes(_read(file, position + 4, 4), "little")
    return position + 8 + length + length % 2


def _ogg(file: BinaryIO, size: int) -> int | None:
    """A chain of pages, each with a checksum and a table of its parts' lengths."""
    position = 0
    while position < size:
        head = _read(file, position, 27)
        if not head.startswith(b"OggS"):
            return position
        lengths = file.read(head[26])
        if (end := position + 27 + head[26] + sum(lengths)) > size:
            return size
        if _ogg_checksum(head[:22] + bytes(4) + head[26:] + lengths + file.read(sum(lengths))) != head[22:26]:
            return position
        position = end
    return None


def _ogg_checksum(page: bytes) -> bytes:
    """zlib's CRC-32 with each byte's bits in the other order, and no inversion at either end."""
    return (zlib.crc32(page.translate(_MIRRORED), 0xFFFFFFFF) ^ 0xFFFFFFFF).to_bytes(4).translate(_MIRRORED)


def _transport_stream(file: BinaryIO, size: int) -> int | None:
    """Packets of 188 bytes that start with a G, some with extra bytes between. A recording may start within one."""
    head = _read(file, 0, 2048)
    layouts = ((first, step) for step in (188, 192, 204) for first in range(step))
    if not (layout := next(((first, step) for first, step in layouts if head[first::step][:8] == b"G" * 8), None)):
        return None
    first, step = layout
    file.seek(position := first)
    while starts := file.read(4096 * step)[::step]:
        position += step * (len(starts) - len(rest := starts.lstrip(b"G")))
        if rest:
            return position
    return size if 0 < (size - first) % step < 188 else None


def _program_stream(file: BinaryIO, size: int) -> int | None:
    """A chain of packs and packets. Between them only zeros are damage, since recorders put in data of their own."""
    position = _read(file, 0, 2048).find(_START_CODE + bytes([_PACK]))
    while 0 <= position < size and (head := _read(file, position, 14)).startswith(_START_CODE):
        if head[3] <= _END:
            return None
        pack_bytes = 14 + (head[13] & 7) if head[4] >> 6 == 1 else 12  # MPEG-2's or MPEG-1's
        position += pack_bytes if head[3] == _PACK else 6 + int.from_bytes(head[4:6])
    if position > size:
        return size
    return position if 0 <= position <= size - SECTOR and not any(_read(file, position, SECTOR)) else None


_WALKS: dict[str, Callable[[BinaryIO, int], int | None]] = {
    "matroska,webm": _matroska,
    "asf": _asf,
    "flv": _flv,
    "avi": _avi,
    "ogg": _ogg,
    "mpegts": _transport_stream,
    "mpeg": _program_stream,
}
