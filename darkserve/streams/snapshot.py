"""A frame and its boxes, which become a JPEG when someone asks."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from fractions import Fraction
from functools import partial

import numpy as np
import simplejpeg
from PIL import Image

from darkserve.results import Detections

QUALITY = 80
_MOST_SIZES = 4
_THUMBNAIL_WIDTH = 480


@dataclass(eq=False)
class Snapshot:
    found: Detections
    pixels: Callable[[], np.ndarray]
    pixel_aspect: Fraction | float
    overlay: Callable[[np.ndarray], None] | None = None  # draws more, in place
    _jpegs: dict[tuple[int, int], asyncio.Future[bytes]] = field(default_factory=dict, init=False)

    async def jpeg(self, most_width: int | None) -> bytes:
        """With square pixels. Viewers who ask for one size share one encoding."""
        size = self._size(most_width)
        if size not in self._jpegs:
            if len(self._jpegs) == _MOST_SIZES:
                self._jpegs.clear()
            self._jpegs[size] = asyncio.get_running_loop().run_in_executor(None, self._encode, size)
        return await asyncio.shield(self._jpegs[size])  # one who leaves must not cancel it for the others

    def thumbnail(self) -> "Snapshot":
        """A small copy, drawn and compressed, which holds none of the frame's memory."""
        size = self._size(_THUMBNAIL_WIDTH)
        nothing = replace(self.found[np.arange(0)], image_size=size)
        return Snapshot(nothing, partial(simplejpeg.decode_jpeg, self._encode(size)), 1)

    def _size(self, most_width: int | None) -> tuple[int, int]:
        width = self.found.image_size[0] * self.pixel_aspect
        height = self.found.image_size[1]
        scale = min(1, most_width / width) if most_width else 1
        return max(1, round(width * scale)), max(1, round(height * scale))

    def _encode(self, size: tuple[int, int]) -> bytes:
        pixels = self.pixels()
        found = self.found
        if size != found.image_size:  # before drawing, so that the labels stay legible
            pixels = np.asarray(Image.fromarray(pixels).resize(size, Image.Resampling.BILINEAR, reducing_gap=1))
            found = replace(found, boxes=found.boxes * np.tile(np.divide(size, found.image_size), 2), image_size=size)
        drawn = np.array(found.draw(pixels))
        if self.overlay:
            self.overlay(drawn)
        return simplejpeg.encode_jpeg(drawn, QUALITY, colorsubsampling="420")
