"""Zones and lines drawn on a frame, with their counts."""

import math

import numpy as np
from PIL import Image, ImageDraw

from darkserve.media.fonts import font_for, plain_font
from darkserve.streams.geometry import Point
from darkserve.streams.layout import Layout
from darkserve.streams.zones import Counts

ZONE_COLOUR = (0, 229, 255)
LINE_COLOUR = (255, 214, 0)


def draw_layout(pixels: np.ndarray, layout: Layout, counts: Counts) -> None:
    """On (H, W, 3) RGB `pixels`, in place. A line's arrow points the way that counts as `in`."""
    if not layout:
        return
    image = Image.fromarray(pixels)
    canvas = _Canvas(image)
    for name, corners in layout.zones.items():
        points = [canvas.place(corner) for corner in corners]
        canvas.outline([*points, points[0]], ZONE_COLOUR)
        top = min(points, key=lambda point: (point[1], point[0]))
        canvas.tag(top, name, f"{counts['zones'][name]['inside']} inside", ZONE_COLOUR)
    for name, ends in layout.lines.items():
        start, end = map(canvas.place, ends)
        canvas.outline([start, end], LINE_COLOUR)
        canvas.arrow(start, end, LINE_COLOUR)
        canvas.tag(start, name, "{in} in, {out} out".format_map(counts["lines"][name]), LINE_COLOUR)
    pixels[...] = np.asarray(image)


class _Canvas:
    def __init__(self, image: Image.Image) -> None:
        self._draw = ImageDraw.Draw(image)
        self._width = image.width
        self._height = image.height
        self._text_size = max(12, min(image.size) // 36)
        self._stroke = max(2, self._text_size // 7)

    def place(self, point: Point) -> Point:
        return point[0] * (self._width - 1), point[1] * (self._height - 1)

    def outline(self, points: list[Point], colour: tuple[int, int, int]) -> None:
        self._draw.line(points, colour, self._stroke, joint="curve")

    def arrow(self, start: Point, end: Point, colour: tuple[int, int, int]) -> None:
        """A triangle on the middle of the line."""
        angle = math.atan2(end[1] - start[1], end[0] - start[0])
        along_x = self._text_size * math.cos(angle)
        along_y = self._text_size * math.sin(angle)
        x = (start[0] + end[0]) / 2
        y = (start[1] + end[1]) / 2
        base = [(x - along_x / 2, y - along_y / 2), (x + along_x / 2, y + along_y / 2)]
        self._draw.polygon([*base, (x + along_y, y - along_x)], colour)

    def tag(self, corner: Point, name: str, counts: str, colour: tuple[int, int, int]) -> None:
        text = f"{name}: {counts}"
        font = font_for(name, self._text_size)
        if font is None:
            text = counts
            font = plain_font(self._text_size)
        padding = self._text_size // 4
        width = font.getlength(text) + 2 * padding
        height = self._text_size * 7 // 5
        left = max(0, min(corner[0], self._width - width))
        top = max(0, min(corner[1], self._height - height))
        self._draw.rectangle((left, top, left + width, top + height), colour)
        self._draw.text((left + padding, top + height / 2), text, "black", font, anchor="lm")
