"""Small objects in large images: overlapping tiles, and one view of the whole."""

import math
from typing import NamedTuple

import numpy as np

from darkserve.errors import OptionError
from darkserve.media.image import Size

MAX_TILES = 512
OVERLAP = 1 / 3  # at least; so an object of this share of a tile lies whole in some tile


class Window(NamedTuple):
    left: int
    top: int
    right: int
    bottom: int


def windows(image: Size, tile: Size | None) -> list[Window]:
    """The whole image, then its tiles if it needs more than one."""
    whole = Window(0, 0, *image)
    counts = _counts(image, tile) if tile else (1, 1)
    if tile is None or counts == (1, 1):
        return [whole]
    if math.prod(counts) > MAX_TILES:
        side = min(tile)
        while math.prod(_counts(image, (side, side))) > MAX_TILES:
            side += 1 + side // 50
        raise OptionError(
            f"tile: a {image[0]}x{image[1]} image needs {math.prod(counts)} tiles of {tile[0]}x{tile[1]}, "
            f"and the limit is {MAX_TILES}. Use tile={side} or more"
        )
    width, height = map(min, image, tile)
    lefts = np.linspace(0, image[0] - width, counts[0]).round().astype(int).tolist()
    tops = np.linspace(0, image[1] - height, counts[1]).round().astype(int).tolist()
    return [whole, *(Window(left, top, left + width, top + height) for top in tops for left in lefts)]


def _counts(image: Size, tile: Size) -> tuple[int, ...]:
    return tuple(1 + max(0, math.ceil((n - t) / (t - round(t * OVERLAP)))) for n, t in zip(image, tile, strict=True))
