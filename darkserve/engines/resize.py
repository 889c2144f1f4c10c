"""Resizing on the host, which is the specification: bilinear, two taps on each axis however strong the reduction."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from darkserve.engines.engine import Frame, decoded
from darkserve.graph.ops import Shape
from darkserve.graph.preprocessing import DARKNET, Preprocessing

_BAND = 32  # rows made at once: their floats stay in the cache, which is several times faster


class _Taps(NamedTuple):
    """Along one axis: the part of the input that the image covers, and what each of its n positions reads."""

    covered: slice
    sources: np.ndarray  # (2, n)
    weights: np.ndarray  # (2, n)


def _corners_aligned(steps: np.ndarray, source: int, resized: int) -> np.ndarray:
    position = steps.astype(np.float32) * (np.float32(source - 1) / np.float32(max(resized - 1, 1)))
    position[steps == resized - 1] = source - 1  # float32 may fall just short of the last pixel
    return position


def _edges_aligned(steps: np.ndarray, source: int, resized: int) -> np.ndarray:
    return ((steps + 0.5) * source / resized - 0.5).clip(0, source - 1)


_POSITIONS = {"align_corners": _corners_aligned, "half_pixel": _edges_aligned}


def _taps(source: int, resized: int, offset: int, length: int, repeat_edges: bool, rule: str) -> _Taps:
    covered = slice(0, length) if repeat_edges else slice(max(offset, 0), min(offset + resized, length))
    steps = (np.arange(covered.start, covered.stop) - offset).clip(0, resized - 1)
    position = _POSITIONS[rule](steps, source, resized)
    whole = np.floor(position)
    first = whole.astype(np.intp)
    share = (position - whole).astype(np.float32)
    return _Taps(covered, np.minimum([first, first + 1], source - 1), np.stack([1 - share, share]))


@lru_cache(maxsize=64)
def rows_read(source: int, resized: int, rule: str) -> np.ndarray:
    """The two rows of an image that each of its resized rows reads, one pair after another."""
    return _taps(source, resized, 0, resized, False, rule).sources.T.ravel()


def _renumbered(taps: _Taps) -> _Taps:
    return taps._replace(sources=np.arange(taps.sources.size).reshape(2, -1))


def resize(frame: Frame, input_shape: Shape, rules: Preprocessing = DARKNET) -> np.ndarray:
    """The network's input for one image: (C, H, W) float32 from 0 to 1."""
    pixels, placed = decoded(frame.pixels), frame.placement
    channels, height, width = input_shape
    rows = _taps(pixels.shape[0], placed.height, placed.top, height, placed.repeat_edges, rules.resize)
    columns = _taps(pixels.shape[1], placed.width, placed.left, width, placed.repeat_edges, rules.resize)
    if pixels.shape[1] > 12 * width:  # whole rows would be mostly waste, and without bound
        pixels = pixels[np.ix_(rows.sources.ravel(), columns.sources.ravel())]
        rows, columns = _renumbered(rows), _renumbered(columns)

    result = np.full((channels, height, width), rules.padding, np.float32)
    covered = result[:, rows.covered, columns.covered].transpose(1, 0, 2)
    whole_levels = rules.resize == "half_pixel"
    row_weights = rows.weights.T[:, None] / (1 if whole_levels else 255)
    planar = columns.sources[:, None] * channels + np.arange(channels)[:, None]
    for start in range(0, len(covered), _BAND):
        band = slice(start, start + _BAND)
        pairs = pixels[rows.sources.T[band]].astype(np.float32)
        lines = (row_weights[band] @ pairs.reshape(len(pairs), 2, -1))[:, 0]
        taps = lines.take(planar, axis=1, mode="wrap")  # no index wraps; this mode is the fastest
        taps *= columns.weights[:, None]
        np.add(taps[:, 0], taps[:, 1], out=covered[band])
        if whole_levels:
            np.rint(covered[band], out=covered[band])
            covered[band] /= 255
    return result
