"""An image with its true, false and missed boxes."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from darkserve.evaluation.counts import Outcome
from darkserve.evaluation.plot import short_label
from darkserve.media.decode import decode
from darkserve.media.fonts import font_for, plain_font
from darkserve.system.terminal import printable

TRUE = (0x3C, 0xD6, 0x9E)
FALSE = (0xFF, 0x5C, 0x5C)
MISSED = (0xFF, 0xD5, 0x2E)
_LEAST_SIDE = 1280  # a smaller image is enlarged, so that its labels fit
_MOST_TAGS = 200


def draw_mistakes(path: Path, number: int, outcome: Outcome, labels: Sequence[str]) -> Image.Image:
    """Image `number` of the data set, above a strip with its name and a key to the colours."""
    photo = Image.fromarray(decode(path, 3))
    scale = -(-_LEAST_SIDE // max(photo.size))
    photo = photo.resize((photo.width * scale, photo.height * scale))
    size = max(14, max(photo.size) // 80)
    line = size * 7 // 5
    plain = plain_font(size)
    image = Image.new("RGB", (max(photo.width, 24 * size), photo.height + 2 * line), "white")
    on_photo = ImageDraw.Draw(photo)
    on_strip = ImageDraw.Draw(image)

    def tag(draw: ImageDraw.ImageDraw, x: float, y: float, text: str, colour: tuple[int, int, int]) -> float:
        font = font_for(text, size) or plain
        width = font.getlength(text) + size // 2
        x = max(0, min(x, draw.im.size[0] - width))
        draw.rectangle((x, y, x + width, y + line), colour)
        draw.text((x + size // 4, y + line / 2), text, "black", font, "lm")
        return x + width

    x = 0.0
    for word, boxes, colour in (
        ("true", outcome.true, TRUE),
        ("missed", outcome.missed, MISSED),
        ("false", outcome.false, FALSE),
    ):
        rows = boxes.in_image(number)
        x = tag(on_strip, x, photo.height + line, f"{len(rows)} {word}", colour) + size
        for place, row in enumerate(rows.tolist()):
            left, top, right, bottom = np.sort(boxes.pixels[row].reshape(2, 2) * scale, axis=0).ravel().tolist()
            on_photo.rectangle((left, top, right, bottom), outline=colour, width=max(2, size // 7))
            label = short_label(labels, int(boxes.class_ids[row]), size)
            if (
                place < _MOST_TAGS and word == "false"
            ):  # a missed box often lies under a false one, so it is named below
                tag(on_photo, left, max(0, top - line), f"{label} {boxes.tags[row]:.0%}", colour)
            elif place < _MOST_TAGS and word == "missed":
                tag(on_photo, left, min(bottom, photo.height - line), label, colour)
    tag(on_strip, 0, photo.height, printable("/".join(path.parts[-2:])), (255, 255, 255))
    image.paste(photo)
    return image
