"""An interrupted download or copy can leave an image at full length, with zeros for the part that never came."""

import io
import os
import zlib
from typing import BinaryIO

from PIL import Image

_LEAST_ZEROS = 64
_PIXELS_PER_ZERO = 2048  # a flat area can code as zeros too: in WebP, a byte for about 10,000 pixels
_MOST_PARTS = 100


def is_zero_filled(image: Image.Image, file: BinaryIO) -> bool:
    """For PNG, WebP, AVIF and HEIF, whose decoders take zeros for a picture."""
    if image.format == "PNG":
        return _png_is_zero_filled(file)
    if image.format not in ("WEBP", "AVIF", "HEIF"):
        return False
    tags = len(image.info.get("exif") or b"")  # they may lie last, and be padded
    count = _LEAST_ZEROS + image.width * image.height // _PIXELS_PER_ZERO + tags
    start, end = _span_of_pixels(file, webp=image.format == "WEBP")
    if end < count:
        return False
    file.seek(end - count)
    if file.read(count) != bytes(count):
        return False
    file.seek(start)
    return image.format != "WEBP" or _has_bytes_to_spare(file.read(end - start))


def _has_bytes_to_spare(chunk: bytes) -> bool:
    """Of a lossy WebP. Zeros that code a flat area are all needed; those in place of lost data are too many."""
    data = chunk[8 : -_LEAST_ZEROS // 2]
    body = b"WEBPVP8 " + len(data).to_bytes(4, "little") + data
    try:
        Image.open(io.BytesIO(b"RIFF" + len(body).to_bytes(4, "little") + body), formats=["WEBP"]).load()
    except OSError:
        return False
    return True


def _png_is_zero_filled(file: BinaryIO) -> bool:
    """Pillow skips the checksums of the pixels. A wrong one alone may be the writer's slip."""
    size = file.seek(0, os.SEEK_END)
    file.seek(8)
    while True:
        head = file.read(8)  # a chunk's length and kind
        if len(head) < 8 or not head[4:].isalpha() or head[4:] == b"IEND":
            return False
        data = file.read(min(int.from_bytes(head[:4]), size))
        checksum = int.from_bytes(file.read(4))
        if head[4:] == b"IDAT" and bytes(_LEAST_ZEROS) in data and zlib.crc32(data, zlib.crc32(b"IDAT")) != checksum:
            return True


def _span_of_pixels(file: BinaryIO, webp: bool) -> tuple[int, int]:
    """Empty where it is unknown, and for lossless WebP, in which any number of zeros can be right."""
    position = 12 if webp else 0
    for _ in range(_MOST_PARTS):
        start = position
        file.seek(start)
        head = file.read(16)
        if webp:
            kind = head[:4]
            length = int.from_bytes(head[4:8], "little")
            position += 8 + length + length % 2
        else:
            kind = head[4:8]
            length = int.from_bytes(head[:4])
            position += int.from_bytes(head[8:]) if length == 1 else length
        if kind in (b"VP8 ", b"mdat"):
            return start, position
    return 0, 0
