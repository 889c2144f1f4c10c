"""Reading the header of a baseline JPEG, for the GPU's decoder. A header with anything unusual in it gives None."""

from functools import cache, lru_cache
from typing import NamedTuple

import numpy as np
import simplejpeg

from darkserve.engines.engine import JpegComponent, JpegHeader

_BASELINE = 0xC0
_HUFFMAN_TABLES = 0xC4
_START_OF_SCAN = 0xDA
_QUANTIZATION_TABLES = 0xDB
_RESTART_INTERVAL = 0xDD
_APP1 = 0xE1
_TAGS = frozenset({0xFE, *range(0xE0, 0xF0)})  # comments and APPn
_HUFFMAN_IDS = (0x00, 0x01, 0x10, 0x11)
_MOST_SEGMENTS = 64
_MOST_TABLE_BYTES = 4096  # so the cache stays small
_MOST_MCU_BLOCKS = 10


class Segments(NamedTuple):
    """What comes before a file's first scan."""

    baseline: JpegHeader | None  # None unless that scan holds the whole picture, in a form that a GPU decodes
    scan_start: int
    has_app1: bool  # EXIF or XMP, which may turn the picture


def split_header(data: bytes | memoryview) -> Segments | None:
    """None if the segments do not follow one another up to a scan."""
    found = _coding_segments(data)
    if not found:
        return None
    segments, scan_start, has_app1 = found
    usual = sum(map(len, segments)) <= _MOST_TABLE_BYTES
    return Segments(_read(segments) if usual else None, scan_start, has_app1)


def _coding_segments(data: bytes | memoryview) -> tuple[tuple[bytes, ...], int, bool] | None:
    segments = []
    has_app1 = False
    position = 2
    for _ in range(_MOST_SEGMENTS):
        if position + 4 > len(data) or data[position] != 0xFF:
            break
        marker = data[position + 1]
        end = position + 2 + (data[position + 2] << 8 | data[position + 3])
        if marker == 0xFF or end > len(data):
            break
        if marker in _TAGS:
            has_app1 |= marker == _APP1
        else:
            segments.append(bytes(data[position:end]))
        if marker == _START_OF_SCAN:
            return tuple(segments), end, has_app1
        position = end
    return None


@lru_cache(maxsize=256)
def _read(segments: tuple[bytes, ...]) -> JpegHeader | None:
    huffman = dict(_standard_huffman_tables())
    quantization: dict[int, bytes] = {}
    frames = []
    interval = 0
    try:
        for segment in segments[:-1]:
            marker = segment[1]
            fields = segment[4:]
            if marker == _HUFFMAN_TABLES:
                huffman |= _huffman_tables(fields)
            elif marker == _QUANTIZATION_TABLES:
                quantization |= _quantization_tables(fields)
            elif marker == _RESTART_INTERVAL:
                interval = int.from_bytes(fields)
            elif marker == _BASELINE:
                frames.append(fields)
            else:
                return None
        (frame,) = frames
        components = _components(frame, segments[-1][4:], quantization)
    except (ValueError, LookupError):
        return None
    height = int.from_bytes(frame[1:3])
    width = int.from_bytes(frame[3:5])
    return JpegHeader(width, height, components, tuple(huffman[number] for number in _HUFFMAN_IDS), interval)


def _require(condition: object) -> None:
    if not condition:
        raise ValueError


@cache
def _standard_huffman_tables() -> dict[int, bytes]:
    """MJPEG frames leave out the tables of the standard's annex K, which libjpeg also writes by default."""
    found = _coding_segments(simplejpeg.encode_jpeg(np.zeros((8, 8, 3), np.uint8)))
    assert found
    return _huffman_tables(b"".join(segment[4:] for segment in found[0] if segment[1] == _HUFFMAN_TABLES))


@lru_cache(maxsize=64)
def _huffman_tables(fields: bytes) -> dict[int, bytes]:
    tables = {}
    while fields:
        counts = fields[1:17]
        end = 17 + sum(counts)
        code_space = sum(count << 15 - k for k, count in enumerate(counts))
        _require(fields[0] in _HUFFMAN_IDS and end <= min(len(fields), 17 + 256))
        _require(code_space < 1 << 16)  # no code is all ones
        _require(fields[0] >= 0x10 or max(fields[17:end], default=0) < 16)
        tables[fields[0]] = fields[1:end]
        fields = fields[end:]
    return tables


def _quantization_tables(fields: bytes) -> dict[int, bytes]:
    """Those of 8 bits."""
    _require(len(fields) % 65 == 0 and all(number < 4 for number in fields[::65]))
    return {fields[start]: fields[start + 1 : start + 65] for start in range(0, len(fields), 65)}


def _components(frame: bytes, scan: bytes, quantization: dict[int, bytes]) -> tuple[JpegComponent, ...]:
    count = frame[5]
    ids = frame[6::3]
    _require(frame[0] == 8 and count in (1, 3) and len(set(ids)) == count and scan[1:-3:2] == ids)
    components = []
    for sampling, steps, tables in zip(frame[7::3], frame[8::3], scan[2:-3:2], strict=True):
        across, down = divmod(sampling, 16) if count > 1 else (1, 1)  # a lone component's MCU is one block
        _require(across in (1, 2) and down in (1, 2) and tables in _HUFFMAN_IDS)
        components.append(JpegComponent(across, down, *divmod(tables, 16), quantization[steps]))
    luma = components[0]
    _require(all(each.across <= luma.across and each.down <= luma.down for each in components))
    _require(sum(each.across * each.down for each in components) <= _MOST_MCU_BLOCKS)
    return tuple(components)
