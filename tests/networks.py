"""Small Darknet models, written as real files, whose answers can be worked out by hand."""

import io
import struct

import numpy as np
from PIL import Image

from darkserve.formats.loader import read_model
from darkserve.formats.locate import locate

COLOURS = {"red": (255, 0, 0), "green": (0, 255, 0), "blue": (0, 0, 255), "white": (255, 255, 255)}
LABELS = ("red", "green", "blue")
CELL = 16


def write_weights(path, *arrays):
    """A .weights file with a 20-byte header and these arrays, in order."""
    floats = b"".join(np.asarray(array, "<f4").tobytes() for array in arrays)
    path.write_bytes(struct.pack("<iiiq", 0, 2, 5, 0) + floats)
    return path


def write_model(folder, name, cfg, arrays, labels=None):
    """Writes name.cfg, name.weights and, with `labels`, name.names. Returns the cfg's path."""
    folder.mkdir(parents=True, exist_ok=True)
    write_weights(folder / f"{name}.weights", *arrays)
    if labels:
        (folder / f"{name}.names").write_text("".join(f"{label}\n" for label in labels), encoding="utf-8")
    path = folder / f"{name}.cfg"
    path.write_text(cfg, encoding="utf-8")
    return path


def graph_of(model):
    return read_model(locate(model)).graph


def section(kind, **keys):
    return f"[{kind}]\n" + "".join(f"{key}={value}\n" for key, value in keys.items()) + "\n"


def detector_arrays(gain=8.0, order=(0, 1, 2)):
    """`write_detector`'s bias and kernel. Class k answers to the colour channel `order[k]`."""
    kernel = np.zeros((8, 3, CELL, CELL))
    kernel[4] = gain / CELL**2
    kernel[[5, 6, 7], list(order)] = gain / CELL**2
    return np.array([0, 0, 0, 0, 1, 1, 1, 1]) * -gain / 2, kernel


def write_detector(folder, name="colours", size=(64, 64), labels=LABELS, gain=8.0, order=(0, 1, 2), **net):
    """A detector of red, green and blue cells on black; see `scene`. Returns the cfg's path.

    A cell of one pure colour gives one box, the cell itself, with the score logistic(gain / 2)^2: 0.9644 by default.
    A white cell gives all three labels. Another `gain` changes the scores, and another `order` the labels.
    """
    cfg = (
        section("net", width=size[0], height=size[1], channels=3, **net)
        + section("convolutional", filters=8, size=CELL, stride=CELL, activation="linear")
        + section("yolo", mask=0, anchors=f"{CELL},{CELL}", classes=3, num=1)
    )
    return write_model(folder, name, cfg, detector_arrays(gain, order), labels)


def write_classifier(folder, name="hues", size=(32, 32), labels=LABELS, gain=4.0):
    """A classifier that gives softmax(gain * the mean red, green and blue). Returns the cfg's path."""
    cfg = (
        section("net", width=size[0], height=size[1], channels=3)
        + section("convolutional", filters=3, size=1, activation="linear")
        + section("avgpool")
        + section("softmax")
    )
    return write_model(folder, name, cfg, [np.zeros(3), gain * np.eye(3)], labels)


def scene(cells=None, size=(64, 64), grid=(4, 4)):
    """Black (H, W, 3) pixels in which `cells`, {(column, row): a colour's name or RGB}, are filled.

    The default has one red cell, which a 64x64 scene puts at (16, 32, 32, 48).
    """
    pixels = np.zeros((size[1], size[0], 3), np.uint8)
    xs, ys = (np.linspace(0, length, count + 1).round().astype(int) for length, count in zip(size, grid, strict=True))
    for (column, row), colour in ({(1, 2): "red"} if cells is None else cells).items():
        pixels[ys[row] : ys[row + 1], xs[column] : xs[column + 1]] = COLOURS.get(colour, colour)
    return pixels


def encoded(pixels, format="PNG", **settings):
    """The bytes of an image file."""
    file = io.BytesIO()
    (pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)).save(file, format, **settings)
    return file.getvalue()
