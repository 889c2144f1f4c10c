"""Ordinary JPEGs, which have quicker ways in than Pillow: a decoder that releases the GIL, and the GPU's."""

import io
from contextlib import suppress
from typing import NamedTuple

import simplejpeg
from PIL import ExifTags, Image

from darkserve.errors import ImageError
from darkserve.media.image import Size
from darkserve.media.jpeg_scans import END_OF_IMAGE, ZERO_RUN, has_every_scan, has_more_frames

LARGEST_FOR_DEVICE = 20_000_000  # pixels; more would not fit a staging buffer
SHORTEST_FOR_DEVICE = 16  # on a side of a few pixels, the decoders widen the colour planes differently
_BASELINE, _HUFFMAN_TABLES, _APP1, _START_OF_SCAN = 0xC0, 0xC4, 0xE1, 0xDA
_MOST_SEGMENTS = 64
# Every parser skips these by their length, so the GPU's finds the size that was checked, and writes no more pixels.
_USUAL_MARKERS = {_BASELINE, _HUFFMAN_TABLES, 0xDB, 0xDD, 0xFE, *range(0xE0, 0xF0)}  # and DQT, DRI, COM and APPn
_DEVICE_SUBSAMPLINGS = ("444", "422", "420", "440", "Gray")


class _Header(NamedTuple):
    size: Size  # as stored
    subsampling: str
    orientation: int
    scan: int | None  # where the coded data starts, if the file is plain baseline, with its tables and one scan


def _read_header(data: bytes) -> _Header | None:
    """None for any file but a JPEG of one frame, in the usual colours."""
    if has_more_frames(data):  # the general decoder warns of them
        return None
    with suppress(Exception):  # the general decoder names what is wrong
        height, width, colours, subsampling = simplejpeg.decode_jpeg_header(data)
        markers: set[int] = set()
        position = 2
        for _ in range(_MOST_SEGMENTS):
            if colours not in ("YCbCr", "Gray") or data[position] != 0xFF or data[position + 1] == 0xFF:
                break
            if data[position + 1] == _START_OF_SCAN:
                plain = {_BASELINE, _HUFFMAN_TABLES} <= markers <= _USUAL_MARKERS
                one_scan = plain and data[position + 4] == (1 if colours == "Gray" else 3)
                scan = position + 2 + int.from_bytes(data[position + 2 : position + 4]) if one_scan else None
                return _Header((width, height), subsampling, _orientation(data) if _APP1 in markers else 1, scan)
            markers.add(data[position + 1])
            position += 2 + int.from_bytes(data[position + 2 : position + 4])
    return None


def _orientation(data: bytes) -> int:
    orientation = Image.open(io.BytesIO(data), formats=["JPEG"]).getexif().get(ExifTags.Base.Orientation, 1)
    return int(orientation) if orientation in range(1, 9) else 1


def plain_jpeg_size(data: bytes) -> Size | None:
    """The size of a JPEG that `simplejpeg` decodes as the general decoder would; None for any other file."""
    header = _read_header(data)
    if not header or header.orientation != 1:
        return None
    with suppress(ImageError):
        if data.find(ZERO_RUN, header.scan) < 0 if header.scan else has_every_scan(data):
            return header.size
    return None


def device_layout(data: bytes, max_pixels: int) -> tuple[tuple[int, ...], int] | None:
    """The upright shape and the orientation of a file that a GPU may decode.

    The engine checks that its scan is long enough, but zeros would pass that.
    """
    header = _read_header(data)
    if not header or not header.scan or header.subsampling not in _DEVICE_SUBSAMPLINGS:
        return None
    end = data.rfind(END_OF_IMAGE, header.scan)  # coded data never holds this marker
    if end < 0 or data.find(ZERO_RUN, header.scan, end) >= 0:
        return None
    width, height = header.size
    if min(width, height) < SHORTEST_FOR_DEVICE or width * height > min(max_pixels, LARGEST_FOR_DEVICE):
        return None
    shape = (width, height, 3) if header.orientation > 4 else (height, width, 3)
    return shape, header.orientation
