"""Copying images from the host's memory into a pinned buffer: once, as their bytes lie, and only the rows needed."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided

from darkserve.engines.engine import Bitmap

_MOST_WASTE = 2  # the gaps between pixels are copied too, up to this many times the pixels' own bytes


class Upload(NamedTuple):
    """An image as lines of bytes, and how the resize kernel finds its pixels in them."""

    lines: int
    line_bytes: int
    copy_lines: Callable[[np.ndarray, int], object]  # fills (n, line_bytes) bytes, from the line of that number on
    start: int  # of the first channel of the top left pixel
    strides: tuple[int, ...]
    paired: bool = False  # it holds only the rows that were asked for


def upload_of(pixels: np.ndarray | Bitmap, rows: np.ndarray | None = None) -> Upload:
    """rows: the only ones that will be read, if they are fewer than the image has."""
    height, width, channels = pixels.shape
    if isinstance(pixels, Bitmap):
        return Upload(height, 4 * width, pixels.copy_rows, 0, (4 * width, 4, 1))
    if pixels.flags.c_contiguous:
        return _of_lines(pixels.reshape(height, -1), 0, (width * channels, channels, 1), rows)
    return _of_strided(pixels, rows)


def _of_strided(pixels: np.ndarray, rows: np.ndarray | None) -> Upload:
    """NumPy is ten times as slow to gather three bytes at a time as to copy lines, so the strides go to the kernel."""
    outer = max(range(3), key=lambda axis: abs(pixels.strides[axis]) * (pixels.shape[axis] > 1))
    reaches = [(length - 1) * stride for length, stride in zip(pixels.shape, pixels.strides, strict=True)]
    reaches[outer] = 0
    line_bytes = sum(map(abs, reaches)) + 1
    if line_bytes * pixels.shape[outer] > _MOST_WASTE * pixels.size:
        return upload_of(np.ascontiguousarray(pixels), rows)
    rising = pixels[tuple(slice(None, None, -1 if reach < 0 else 1) for reach in reaches)]
    lines = as_strided(rising, (pixels.shape[outer], line_bytes), (pixels.strides[outer], 1))
    strides = tuple(line_bytes if axis == outer else stride for axis, stride in enumerate(pixels.strides))
    start = -sum(reach for reach in reaches if reach < 0)
    return _of_lines(lines, start, strides, rows if outer == 0 else None)


def _of_lines(lines: np.ndarray, start: int, strides: tuple[int, ...], rows: np.ndarray | None) -> Upload:
    count, line_bytes = lines.shape
    if rows is not None and lines.flags.c_contiguous:
        return Upload(len(rows), line_bytes, partial(_take, lines, rows), start, strides, paired=True)
    if rows is not None and 2 * len(rows) < count:  # this copies them twice
        return Upload(len(rows), line_bytes, partial(_pick, lines, rows), start, strides, paired=True)
    return Upload(count, line_bytes, partial(_copy, lines), start, strides)


def _copy(lines: np.ndarray, target: np.ndarray, first: int) -> None:
    target[...] = lines[first : first + len(target)]


def _take(lines: np.ndarray, rows: np.ndarray, target: np.ndarray, first: int) -> None:
    lines.take(rows[first : first + len(target)], axis=0, out=target, mode="clip")  # the default mode makes a buffer


def _pick(lines: np.ndarray, rows: np.ndarray, target: np.ndarray, first: int) -> None:
    target[...] = lines[rows[first : first + len(target)]]
