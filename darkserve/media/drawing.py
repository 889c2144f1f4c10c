"""Detections drawn on their image."""

import colorsys
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple, Protocol

import numpy as np
from PIL import Image, ImageDraw

from darkserve.media.decode import decode
from darkserve.media.fonts import Font, font_for, plain_font

Colour = tuple[int, int, int]

_GOLDEN_TURN = 0.381966  # of the colour wheel: however many classes there are, their hues stay spread out
_LONGEST_LABEL = 40
_MOST_LINES = 4
_MOST_TAGS = 1000  # more could not be read, and text is slow to draw
_LARGEST_KEPT = 60  # text size, that of a 4K frame; larger words would take much memory


class _Detections(Protocol):
    """`darkserve.Detections`, which imports this module."""

    @property
    def labels(self) -> list[str]: ...
    @property
    def scores(self) -> np.ndarray: ...
    @property
    def class_ids(self) -> np.ndarray: ...
    @property
    def boxes(self) -> np.ndarray: ...
    @property
    def track_ids(self) -> np.ndarray | None: ...
    @property
    def children(self) -> Sequence[Any] | None: ...


class _Class(NamedTuple):
    label: str
    class_id: int
    score: float
    track_id: int | None = None


class _Mark(NamedTuple):
    """A box, and what its tag says."""

    box: list[int]
    colour_id: int  # a child has its parent's colour
    classes: list[_Class]  # its own, and then the best of a second classifier


def class_colour(class_id: int) -> Colour:
    """The same in every image and run, and light enough for black text."""
    red, green, blue = (round(255 * part) for part in colorsys.hls_to_rgb(class_id * _GOLDEN_TURN % 1, 0.71, 1))
    return red, green, blue


def draw(pixels: np.ndarray, found: _Detections) -> Image.Image:
    """A new RGB image of (H, W, C) uint8 `pixels`, with what `draw_on` draws."""
    copy = np.array(decode(pixels, max_pixels=pixels.size), order="C")
    draw_on(copy, found)
    return Image.fromarray(copy)


def draw_on(pixels: np.ndarray, found: _Detections) -> None:
    """Boxes, labels, track ids, scores and children, with the best on top. It touches no other of the RGB `pixels`."""
    height, width = pixels.shape[:2]
    text_size = max(12, min(height, width) // 36)
    line = max(2, text_size // 7)
    marks = _marks(found, width, height)
    for (x1, y1, x2, y2), colour_id, _ in reversed(marks):
        box = pixels[y1 : y2 + 1, x1 : x2 + 1]
        colour = _colour_row(colour_id, width)[: x2 + 1 - x1]
        box[:line] = box[-line:] = colour
        box[:, :line] = box[:, -line:] = colour[:line]
    for left, top, tag in _tags(marks[:_MOST_TAGS], width, text_size)[::-1]:
        place = pixels[top : top + tag.shape[0], left : left + tag.shape[1]]
        place[...] = tag[: place.shape[0], : place.shape[1]]


def _marks(found: _Detections, width: int, height: int) -> list[_Mark]:
    """The detections, and then their children."""
    corners = np.sort(found.boxes.round().reshape(-1, 2, 2), axis=1)  # YOLOv1's sizes can be negative
    boxes = corners.clip(0, (width - 1, height - 1)).reshape(-1, 4).astype(int).tolist()
    tracks = [None] * len(boxes) if found.track_ids is None else found.track_ids.tolist()
    classes = map(_Class, found.labels, found.class_ids.tolist(), found.scores.tolist(), tracks)
    marks = [_Mark(box, own.class_id, [own]) for box, own in zip(boxes, classes, strict=True)]
    for parent, children in zip(marks[:], found.children or (), strict=False):
        if hasattr(children, "boxes"):
            marks += [mark._replace(colour_id=parent.colour_id) for mark in _marks(children, width, height)]
        elif children:
            parent.classes.append(_Class(*children[0]))
    return marks


@lru_cache(maxsize=256)
def _colour_row(class_id: int, width: int) -> np.ndarray:
    """NumPy copies whole rows much faster than it repeats three bytes."""
    return np.full((width, 3), class_colour(class_id), np.uint8)


def _tags(marks: list[_Mark], width: int, text_size: int) -> list[tuple[int, int, np.ndarray]]:
    """Each with its left and top: above its box's corner or, where that is taken or off the image, further down."""
    tags = []
    taken = np.zeros((3, len(marks)), int)  # left, right and top
    for k, (box, colour_id, classes) in enumerate(marks):
        words = [word for each in classes for word in _words(each, text_size)]
        tag = np.concatenate([_word(*word, text_size, colour_id) for word in words], axis=1)
        height = len(tag)
        left = max(0, min(box[0], width - tag.shape[1]))
        right = left + tag.shape[1]
        first = max(0, box[1] - height)
        beside = taken[2, (taken[0] < right) & (left < taken[1])].tolist()
        tops = range(first, first + _MOST_LINES * height, height)
        top = next((top for top in tops if all(abs(top - other) >= height for other in beside)), first)
        taken[:, k] = left, right, top
        tags.append((left, top, tag))
    return tags


def _words(shown: _Class, text_size: int) -> list[tuple[str, Font]]:
    plain = plain_font(text_size)
    name = " ".join(shown.label.split())
    name = name if len(name) <= _LONGEST_LABEL else name[: _LONGEST_LABEL - 3] + "..."
    font = font_for(name, text_size)
    if font is None:
        name = f"#{shown.class_id}"
        font = plain
    # Numbers have their own font: one for another script may lack digits, or would set them right to left.
    track = [] if shown.track_id is None else [(f"#{shown.track_id}", plain)]
    return [(name, font), *track, (f"{shown.score:.0%}", plain)]


def _word(text: str, font: Font, text_size: int, class_id: int) -> np.ndarray:
    """Black on the class's colour. A video repeats its words, and text is slow to draw."""
    return (_kept_word if text_size <= _LARGEST_KEPT else _new_word)(text, font, text_size, class_id)


def _new_word(text: str, font: Font, text_size: int, class_id: int) -> np.ndarray:
    margin = text_size // 4
    height = text_size * 7 // 5
    image = Image.new("RGB", (round(font.getlength(text)) + 2 * margin, height), class_colour(class_id))
    ImageDraw.Draw(image).text((margin, height / 2), text, fill="black", font=font, anchor="lm")
    return np.asarray(image)


_kept_word = lru_cache(maxsize=1024)(_new_word)
