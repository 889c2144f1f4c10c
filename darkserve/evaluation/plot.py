"""Precision against recall at IoU 0.5, as a picture."""

from collections.abc import Mapping, Sequence

import numpy as np
from PIL import Image, ImageDraw

from darkserve.evaluation.scores import Scores
from darkserve.media.fonts import font_for, plain_font
from darkserve.system.terminal import printable

_SIZE = (2200, 1500)
_LEFT = 170
_TOP = 130
_SIDE = 1200  # drawn at twice the size, for smooth lines
_TEXT = 32
_LINE = 52
_MOST_RUNS = 4
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#7f3c8d", "#8c6d31")


def short_label(labels: Sequence[str], class_id: int, size: int) -> str:
    """For a picture: one short line, or the class's number if no font can draw it."""
    label = " ".join(labels[class_id].split())[:28]
    return label if label.isprintable() and font_for(label, size) else str(class_id)


def plot_curves(runs: Mapping[str, Scores], labels: Sequence[str]) -> Image.Image:
    """The mean curve of the first few runs. Behind them are the first run's classes, the commonest of them named."""
    image = Image.new("RGB", _SIZE, "white")
    draw = ImageDraw.Draw(image)
    font = plain_font(_TEXT)
    for tick in np.linspace(0, 1, 6).tolist():
        x = _LEFT + tick * _SIDE
        y = _TOP + (1 - tick) * _SIDE
        draw.line([(x, _TOP), (x, _TOP + _SIDE)], "#e8e8e8", 2)
        draw.line([(_LEFT, y), (_LEFT + _SIDE, y)], "#e8e8e8", 2)
        draw.text((x, _TOP + _SIDE + 20), f"{tick:.1f}", "black", font, "mt")
        draw.text((_LEFT - 20, y), f"{tick:.1f}", "black", font, "rm")
    draw.text((_LEFT + _SIDE / 2, _TOP + _SIDE + 80), "Recall", "black", font, "mt")
    draw.text((_LEFT - 70, _TOP - 50), "Precision at IoU 0.5", "black", font, "ls")

    def curve(precision: np.ndarray, colour: str, width: int) -> None:
        points = np.column_stack([_LEFT + np.linspace(0, _SIDE, len(precision)), _TOP + (1 - precision) * _SIDE])
        draw.line(points.ravel().tolist(), colour, width, "curve")

    classes = sorted(next(iter(runs.values())).classes, key=lambda row: -row.objects)
    lines = [
        (
            f"all classes, {printable(name)}: {scores.ap50:.3f}",
            np.mean([row.curve for row in scores.classes], axis=0),
            10,
        )
        for name, scores in list(runs.items())[:_MOST_RUNS]
    ]
    named = len(_COLOURS) - len(lines)
    for row in classes[:named]:
        lines.append((f"{short_label(labels, row.class_id, _TEXT)}: {row.ap50:.3f}", row.curve, 4))
    for row in classes[named:]:
        curve(row.curve, "#d4d4d4", 2)
    for place, (text, precision, width) in reversed(list(enumerate(lines))):
        x = _LEFT + _SIDE + 50
        y = _TOP + place * _LINE
        curve(precision, _COLOURS[place], width)
        draw.line([(x, y), (x + 60, y)], _COLOURS[place], width)
        draw.text((x + 80, y), text, "black", font_for(text, _TEXT) or font, "lm")
    return image.reduce(2)
