"""Decoding JPEGs on the GPU, into memory that the resize kernel reads.

The resize turns an image upright, since the card's JPEG unit knows only some turns.
"""

import io
import logging
from collections.abc import Sequence

import numpy as np
from PIL import Image

from darkserve.engines.cuda.nvimgcodec import Decoder, Target
from darkserve.engines.engine import Jpeg

log = logging.getLogger(__name__)


def stored_size(jpeg: Jpeg) -> tuple[int, int]:
    """Height and width before the file's orientation is applied."""
    height, width, _ = jpeg.shape
    return (width, height) if jpeg.orientation > 4 else (height, width)


def upright_steps(jpeg: Jpeg) -> tuple[int, int, int]:
    """In bytes of the stored pixels: where the upright image starts, and the steps down and across it."""
    (height, width), start = stored_size(jpeg), 0
    down, across = 3 * width, 3
    if jpeg.orientation in (3, 4, 6, 7):
        start, down = start + (height - 1) * down, -down
    if jpeg.orientation in (2, 3, 7, 8):
        start, across = start + (width - 1) * across, -across
    return (start, across, down) if jpeg.orientation > 4 else (start, down, across)


def decode(decoder: Decoder, jpegs: Sequence[Jpeg], addresses: Sequence[int], stream: int) -> list[bool]:
    targets = [Target(address, *stored_size(jpeg)) for jpeg, address in zip(jpegs, addresses, strict=True)]
    return decoder.decode([jpeg.data for jpeg in jpegs], targets, stream)


def open_decoder(device: int, scratch: int, stream: int) -> Decoder | None:
    """None where nvImageCodec is not installed, or the card has no JPEG unit."""
    file = io.BytesIO()
    Image.new("RGB", (64, 64)).save(file, "JPEG")
    try:
        decoder = Decoder(device)
    except (ImportError, OSError) as error:
        log.debug("JPEGs are decoded on the CPU: %s", error)
        return None
    (taken,) = decoder.decode([np.frombuffer(file.getvalue(), np.uint8)], [Target(scratch, 64, 64)], stream)
    return decoder if taken else None
