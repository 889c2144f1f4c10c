"""Printing and drawing predictions, in the forms that darknet.py's users parse and know."""

import random
from collections.abc import Iterable
from typing import Any

import numpy as np

from darkserve.compat.darknet.boxes import Box, Prediction
from darkserve.system.terminal import printable

Colours = dict[Any, tuple[int, ...]]


def class_colors(names: Iterable[Any]) -> Colours:
    """They come from `random`, so that a program's `random.seed` fixes them."""
    return {name: tuple(random.randrange(256) for _ in "BGR") for name in names}


def bbox2points(bbox: Box) -> tuple[int, int, int, int]:
    """From centre and size to left, top, right and bottom."""
    x, y, width, height = bbox
    return round(x - width / 2), round(y - height / 2), round(x + width / 2), round(y + height / 2)


def print_detections(detections: Iterable[Prediction], coordinates: bool = False) -> None:
    """As in darknet.py, what is printed as left_x and top_y is the centre."""
    lines = ["", "Objects:"]
    for label, confidence, (x, y, w, h) in detections:
        place = f"    (left_x: {x:.0f}   top_y:  {y:.0f}   width:   {w:.0f}   height:  {h:.0f})"
        lines.append(f"{printable(str(label))}: {confidence}%{place if coordinates else ''}")
    print("\n".join(lines))


def draw_boxes(detections: Iterable[Prediction], image: np.ndarray, colors: Colours) -> np.ndarray:
    """Draws on `image` itself, with OpenCV."""
    import cv2

    for label, confidence, box in detections:
        x1, y1, x2, y2 = bbox2points(box)
        colour = colors[label]
        caption = f"{label} [{float(confidence):.2f}]"
        cv2.rectangle(image, (x1, y1), (x2, y2), colour)
        cv2.putText(image, caption, (x1, y1 - 5), cv2.FONT_HERSHEY_SIMPLEX, 0.5, colour, thickness=2)
    return image
