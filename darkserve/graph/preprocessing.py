"""How an image becomes a network's input, which is always RGB from 0 to 1. Plain data; the defaults are Darknet's."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Preprocessing:
    """A reader folds any other channel order or range into the first convolution.

    The resizes are bilinear, with no antialiasing. `align_corners` puts the first and last pixels on the source's.
    `half_pixel` puts the outer edges on the source's, and rounds the result to whole levels. `opencv` does so in the
    fixed-point arithmetic of `cv2.resize`, which is up to a level off.

    A letterbox lies in one of three ways:
    `darknet`: sides rounded down, centred. Boxes are mapped back as if an odd margin were halved exactly.
    `centre`: sides rounded to the nearest pixel, centred. An odd pixel of margin goes right or down.
    `top_left`: sides rounded down, with the margin to the right or below.
    """

    resize: Literal["align_corners", "half_pixel", "opencv"] = "align_corners"
    placement: Literal["darknet", "centre", "top_left"] = "darknet"
    padding: float = 0.5  # a letterbox's margin, from 0 to 1


DARKNET = Preprocessing()
