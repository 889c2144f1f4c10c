"""Ordinary JPEGs, which have quicker ways in than Pillow: a decoder that releases the GIL, and the GPU's."""

import io
from contextlib import suppress
from typing import NamedTuple

import simplejpeg
from PIL import Image

from darkserve.errors import ImageError
from darkserve.media.image import Size, orientation_of
from darkserve.media.jpeg_header import Segments, split_header
from darkserve.media.jpeg_scans import END_OF_IMAGE, ZERO_RUN, has_every_scan, has_more_frames

LARGEST_FOR_DEVICE = 51_000_000  # pixels; more would not fit a small card's staging buffer
LONGEST_FOR_DEVICE = 32 << 20  # bytes
_START_OF_IMAGE = b"\xff\xd8"
_LONGEST_SIDE = 65500  # that libjpeg decodes


class _Ordinary(NamedTuple):
    size: Size  # as stored
    orientation: int
    segments: Segments


def _ordinary(data: bytes) -> _Ordinary | None:
    """None for any file but a JPEG in the usual colours."""
    segments = split_header(data) if data.startswith(_START_OF_IMAGE) else None
    if not segments:
        return None
    with suppress(Exception):  # the general decoder names what is wrong
        height, width, colours, _ = simplejpeg.decode_jpeg_header(data)
        if colours in ("YCbCr", "Gray"):
            orientation = orientation_of(Image.open(io.BytesIO(data), formats=["JPEG"])) if segments.has_app1 else 1
            return _Ordinary((width, height), orientation, segments)
    return None


def plain_jpeg_size(data: bytes) -> Size | None:
    """The size of a JPEG that `simplejpeg` decodes as the general decoder would; None for any other file."""
    file = _ordinary(data)
    if not file or file.orientation != 1 or has_more_frames(data):  # the general decoder warns of those
        return None
    with suppress(ImageError):
        if data.rfind(ZERO_RUN, file.segments.scan_start) < 0 if file.segments.baseline else has_every_scan(data):
            return file.size
    return None


def device_segments(data: bytes, max_pixels: int) -> tuple[Segments, int] | None:
    """The header and the orientation of a file that a GPU may decode. The GPU checks all that follows the header."""
    file = _ordinary(data) if len(data) <= LONGEST_FOR_DEVICE else None
    if not file or not file.segments.baseline:
        return None
    width, height = file.size
    if max(width, height) > _LONGEST_SIDE or width * height > min(max_pixels, LARGEST_FOR_DEVICE):
        return None
    if data.rfind(END_OF_IMAGE, file.segments.scan_start) < 0:  # coded data never holds this marker
        return None
    return file.segments, file.orientation
