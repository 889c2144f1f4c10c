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
    return ((2 * steps + 1) * source - resized).astype(np.float32) / np.float32(2 * resized)


_POSITIONS = {"align_corners": _corners_aligned, "half_pixel": _edges_aligned, "opencv": _edges_aligned}


def _taps(source: int, resized: int, offset: int, length: int, repeat_edges: bool, rule: str) -> _Taps:
    covered = slice(0, length) if repeat_edges else slice(max(offset, 0), min(offset + resized, length))
    steps = (np.arange(covered.start, covered.stop) - offset).clip(0, resized - 1)
    position = _POSITIONS[rule](steps, source, resized)
    whole = np.floor(position)
    first = whole.astype(np.intp)
    share = (position - whole).astype(np.float32)
    return _Taps(covered, np.clip([first, first + 1], 0, source - 1), np.stack([1 - share, share]))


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
    blend = {"align_corners": _blend, "half_pixel": _blend_to_levels, "opencv": _blend_as_opencv}[rules.resize]
    planar = columns.sources[:, None] * channels + np.arange(channels)[:, None]
    for start in range(0, len(covered), _BAND):
        band = slice(start, start + _BAND)
        pairs = pixels[rows.sources.T[band]].reshape(-1, 2, pixels.shape[1] * channels)
        blend(pairs, rows.weights.T[band], planar, columns.weights, covered[band])
    return result


def _blend(
    pairs: np.ndarray, down: np.ndarray, planar: np.ndarray, across: np.ndarray, out: np.ndarray, white: int = 255
) -> None:
    """pairs: (rows, 2, W * C). down: their weights. planar: (2, C, columns), places in a row. across: their weights."""
    lines = (down[:, None] / white @ pairs.astype(np.float32))[:, 0]
    taps = lines.take(planar, axis=1, mode="wrap")  # no index wraps; this mode is the fastest
    taps *= across[:, None]
    np.add(taps[:, 0], taps[:, 1], out=out)


def _blend_to_levels(
    pairs: np.ndarray, down: np.ndarray, planar: np.ndarray, across: np.ndarray, out: np.ndarray
) -> None:
    _blend(pairs, down, planar, across, out, white=1)
    np.rint(out, out=out)
    out /= 255


def _blend_as_opencv(
    pairs: np.ndarray, down: np.ndarray, planar: np.ndarray, across: np.ndarray, out: np.ndarray
) -> None:
    """To whole levels, with the roundings of `cv2.resize` on 8-bit pixels: weights in 2048ths, and across first."""
    taps = pairs.take(planar, axis=2, mode="wrap") * np.rint(2048 * across).astype(np.int32)[:, None]
    lines = taps[:, :, 0] + taps[:, :, 1]
    lines >>= 4
    lines *= np.rint(2048 * down).astype(np.int32)[:, :, None, None]
    lines >>= 16
    np.divide(lines[:, 0] + lines[:, 1] + 2 >> 2, np.float32(255), out=out, dtype=np.float32)
