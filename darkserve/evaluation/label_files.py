"""YOLO label files: a .txt for each image, with a box or a polygon on each line."""

import logging
import math
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from darkserve.errors import ModelError
from darkserve.evaluation.dataset import listing
from darkserve.formats.darknet.output import label_path
from darkserve.formats.text import numbered_lines, quoted, read_text

log = logging.getLogger(__name__)

_LAST_IMAGES_FOLDER = re.compile(r"(.*)/(images|Images)/")
_NUMBER = re.compile(r"[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?")


class LabelFormat(NamedTuple):
    """What the lines of a label file may hold."""

    classes: float
    owner: str = "the model's classes"  # for a message about a class that is out of range
    keypoint_values: int = 0  # those that follow each box in a pose data set


Box = tuple[int, float, float, float, float]  # class, and corners as fractions of the image


def find_label_file(image: Path) -> Path | None:
    """Where Darknet looks; beside the image; or in a `labels` folder that mirrors `images`."""
    beside = image.absolute().with_suffix(".txt")
    mirrored = (Path(_LAST_IMAGES_FOLDER.sub(rf"\1/{name}/", beside.as_posix())) for name in ("labels", "Labels"))
    return next(filter(os.path.isfile, (label_path(image), beside, *mirrored, beside.with_suffix(".TXT"))), None)


def read_boxes(path: Path, form: LabelFormat, problems: list[str]) -> list[Box]:
    try:
        lines = [(number, line) for number, line in numbered_lines(read_text(path, "label")) if line.split("#")[0]]
    except ModelError as error:
        problems.append(str(error))
        return []
    boxes = []
    for number, line in lines:
        try:
            _, left, top, right, bottom = box = _parse_line(line, form)
        except ValueError as error:
            problems.append(f"{path}, line {number}: {error}")
            continue
        if min(right, bottom) < 0 or max(left, top) > 1:
            log.warning("%s, line %d: this box lies outside the image, and is left out", path, number)
        else:
            boxes.append(box)
    return boxes


def warn_of_lone_labels(used: set[Path]) -> None:
    lone = []
    for path in sorted({path for folder in {file.parent for file in used} for path in folder.glob("*.txt")} - used):
        with suppress(ModelError, ValueError):  # such as classes.txt, or a list
            _parse_line(read_text(path, "label").strip().partition("\n")[0], LabelFormat(math.inf))
            lone.append(str(path))
    if lone:
        log.warning("The images of these label files are missing, so they are left out:\n%s", listing(lone))


def _parse_line(line: str, form: LabelFormat) -> Box:
    words = line.split("#")[0].split()
    if len(words) == 5 + form.keypoint_values:
        words = words[:5]
    fits = len(words) >= 5 and len(words) % 2
    if not (fits and all(_NUMBER.fullmatch(word) and math.isfinite(float(word)) for word in words)):
        hint = ", with blanks between them and points for decimals" if re.search("[,;]", line) else ""
        raise ValueError(
            f"expected five numbers, `class centre_x centre_y width height`, or a polygon, `class x1 y1 x2 y2 x3 y3 "
            f"...`{hint}, not {quoted(line)}"
        )
    k, *values = map(float, words)
    if not (k.is_integer() and 0 <= k < form.classes):
        raise ValueError(f"class {k:g} is out of range: {form.owner} are 0 to {form.classes - 1}")
    return int(k), *(_box_corners(line, *values) if len(values) == 4 else _polygon_corners(line, values))


def _box_corners(line: str, x: float, y: float, width: float, height: float) -> tuple[float, float, float, float]:
    if min(width, height) < 0:
        raise ValueError(f"a width or height cannot be negative, as in {quoted(line)}")
    # Darknet's own boxes are not clipped, and along a letterbox's padded axis they can lie far out.
    if not any(abs(centre - 0.5) <= 1 and size <= 4 for centre, size in ((x, width), (y, height))):
        raise ValueError(f"{quoted(line)} looks like pixels. Divide by the image's width and height")
    return x - width / 2, y - height / 2, x + width / 2, y + height / 2


def _polygon_corners(line: str, values: list[float]) -> tuple[float, float, float, float]:
    """Those of its upright box. The corners of a turned box may lie somewhat outside the image."""
    if max(abs(value - 0.5) for value in values) > 1:
        raise ValueError(
            f"{quoted(line)} is no polygon in fractions of the image. If it is in pixels, divide by the image's width "
            "and height. If it is a box with keypoints, give the data.yaml that has their kpt_shape"
        )
    xs = values[::2]
    ys = values[1::2]
    return min(xs), min(ys), max(xs), max(ys)
