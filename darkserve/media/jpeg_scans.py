"""Whether a JPEG's scans hold the whole picture.

libjpeg fills in what is missing and only warns. Pillow drops its warnings, but simplejpeg raises the first.
"""

import io
import re
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import simplejpeg
from PIL import Image

from darkserve.errors import ImageError, ImageTooLargeError
from darkserve.media import MAX_PIXELS

END_OF_IMAGE = b"\xff\xd9"
ZERO_RUN = bytes(64)  # in a scan, a part of the file that was never written; or, rarely, a flat area

_HUFFMAN_TABLES, _START_OF_SCAN, _ADOBE = 0xC4, 0xDA, 0xEE
_SEQUENTIAL, _PROGRESSIVE = (0xC0, 0xC1), 0xC2
_FRAMES = set(range(0xC0, 0xD0)) - {_HUFFMAN_TABLES, 0xC8, 0xCC}  # the segments that give the size
_MARKER = re.compile(rb"\xff[^\x00\x01\xd0-\xd7\xff]")
_READ_AHEAD = 8  # bytes that libjpeg wants beyond those that it uses
_MOST_SEGMENTS = 2000
_DAMAGE = re.compile("premature end|bad huffman code|instead of RST", re.IGNORECASE)
_CUT_OFF = "The image is cut off or damaged: its JPEG data does not cover the whole picture"


class _Segment(NamedTuple):
    marker: int
    head: bytes  # the marker, the length and the fields
    scan: bytes  # the coded data that follows the start of a scan


def decode_whole(data: bytes, max_pixels: int = MAX_PIXELS) -> np.ndarray:
    """The RGB pixels as stored. Raises ImageError or OSError if a part of it is missing."""
    segments = list(_segments(data))
    for head in (segment.head for segment in segments if segment.marker in _FRAMES):
        if int.from_bytes(head[5:7]) * int.from_bytes(head[7:9]) > max_pixels:
            raise ImageTooLargeError(f"The image has more than the limit of {max_pixels:,} pixels")
    if not _cover_the_picture(segments) or _has_impossible_zeros(segments):
        raise ImageError(_CUT_OFF)
    pixels, warning = _decode(_plain_file(segments))
    if "extraneous" in warning:
        # Cameras pad their files with zeros. But zeros also decode, so they can stand in for a missing end.
        last = segments[-1]
        segments[-1] = last._replace(scan=last.scan[: len(last.scan.rstrip(b"\0")) + 4])
        pixels, warning = _decode(_plain_file(segments))
        if "extraneous" in warning and any(ZERO_RUN in segment.scan for segment in segments):
            raise ImageError(_CUT_OFF)
    if _DAMAGE.search(warning):
        raise ImageError(_CUT_OFF)
    if pixels is not None:
        return pixels
    file = _plain_file(segments)
    if warning and sum(segment.marker == _START_OF_SCAN for segment in segments) == 1:
        # simplejpeg stopped for another reason. With no end marker, Pillow notices when a lone scan runs out.
        file = file.removesuffix(END_OF_IMAGE) + bytes(_READ_AHEAD)
    elif warning and not warning.endswith("marker 0xd9"):  # which would be the last that it could give
        file = data
    return np.asarray(Image.open(io.BytesIO(file), formats=["JPEG"]).convert("RGB"))


def has_every_scan(data: bytes) -> bool:
    """A progressive file that is cut between two scans gives no warning."""
    return _cover_the_picture(list(_segments(data)))


def has_more_frames(data: bytes) -> bool:
    """Whether another picture of the same size follows the first, as in an MJPEG file.

    The previews and gain maps that a multi-picture (MPF) segment declares are not frames.
    """
    found = _MARKER.search(data, 2)
    for _ in range(_MOST_SEGMENTS):
        if not found or data.startswith(b"MPF\0", found.start() + 4):
            return False
        start = found.start()
        end = start + 2 + int.from_bytes(data[start + 2 : start + 4])
        if found[0][1] in _FRAMES:
            return data.rfind(data[start:end], end) >= 0  # three times as quick as `find`
        found = _MARKER.search(data, end)
    return False


def _decode(data: bytes) -> tuple[np.ndarray | None, str]:
    try:
        if simplejpeg.decode_jpeg_header(data)[2] in ("CMYK", "YCCK"):  # only Pillow knows when these are inverted
            simplejpeg.decode_jpeg(data, "CMYK", min_height=1, min_width=1)
            return None, ""
        return simplejpeg.decode_jpeg(data), ""
    except (ValueError, KeyError) as error:
        return None, str(error)


def _segments(data: bytes) -> Iterator[_Segment]:
    """Those of the first picture, without the stray bytes between them."""
    found = _MARKER.search(data, 2)
    for _ in range(_MOST_SEGMENTS):
        if not found or (marker := found[0][1]) in (0xD8, 0xD9):
            return
        start = found.start()
        end = start + 2 + int.from_bytes(data[start + 2 : start + 4])
        found = _MARKER.search(data, end)
        scan = data[end : found.start() if found else None] if marker == _START_OF_SCAN else b""
        yield _Segment(marker, data[start:end], scan)
    raise ImageError(f"The image is damaged: it has over {_MOST_SEGMENTS:,} JPEG segments")


def _cover_the_picture(segments: list[_Segment]) -> bool:
    """Whether the scans give the last bit of every coefficient of every component."""
    missing: set[tuple[int, int]] = set()
    progressive = False
    for marker, head, _ in segments:
        if marker in (*_SEQUENTIAL, _PROGRESSIVE):
            progressive = marker == _PROGRESSIVE
            missing = {(component, k) for component in head[10:22:3] for k in range(64)}
        elif marker == _START_OF_SCAN and len(head) >= 10:
            first, last, bits = head[-3:] if progressive else (0, 63, 0)
            if not bits & 0xF:
                missing -= {(component, k) for component in head[5:-3:2][:4] for k in range(first, min(last, 63) + 1)}
    return not missing


def _has_impossible_zeros(segments: list[_Segment]) -> bool:
    """Zeros repeat each table's first code. That is a flat area only if such a code ends a block."""
    if not any(ZERO_RUN in segment.scan.rstrip(b"\0") for segment in segments):
        return False
    for marker, head, _ in segments:
        position = 4
        while marker == _HUFFMAN_TABLES and position + 17 < len(head):
            if head[position] == 0x10 and head[position + 17] == 0:  # the first AC table, which luma uses
                return False
            position += 17 + sum(head[position + 1 : position + 17])
    return any(segment.marker in _SEQUENTIAL for segment in segments)


def _plain_file(segments: list[_Segment]) -> bytes:
    """With an end marker, and without the harmless flaws whose warnings would hide a later one."""
    sequential, parts = any(segment.marker in _SEQUENTIAL for segment in segments), [b"\xff\xd8"]
    for marker, head, scan in segments:
        if marker == _START_OF_SCAN and sequential:
            head = head[:-3] + b"\x00\x3f\x00"  # some phones leave these fields at zero
        elif head[4:9] == b"JFIF\0":
            head = head[:9] + b"\x01" + head[10:]  # its major version
        elif marker >= 0xE0 and marker != _ADOBE:  # tags and comments
            continue
        parts += head, scan
    return b"".join([*parts, END_OF_IMAGE])
