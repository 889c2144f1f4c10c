"""The confusion matrix, as a picture."""

from collections import Counter
from collections.abc import Mapping, Sequence

from PIL import Image, ImageDraw

from darkserve.evaluation.plot import short_label
from darkserve.media.fonts import font_for, plain_font

MOST_CLASSES = 80
_RIGHT = (0x00, 0x72, 0xB2)
_WRONG = (0xD5, 0x5E, 0x00)
_TEXT = 14
_HEADING = 60
_BORDER = 20
_BACKGROUND = -1
_OTHERS = -2


def draw_confusion(
    cells: Mapping[tuple[int | None, int | None], int], labels: Sequence[str], title: str
) -> Image.Image:
    """A row for each true class and a column for each detected one. A cell is as dark as its share of its row."""
    places, grid = _grid(cells)
    special = {_BACKGROUND: "(background)", _OTHERS: "(other classes)"}
    names = [special.get(k) or short_label(labels, k, _TEXT) for k in places]
    fonts = [font_for(name, _TEXT) or plain_font(_TEXT) for name in names]
    plain = plain_font(_TEXT)
    margin = _BORDER + 10 + round(max(font.getlength(name) for name, font in zip(names, fonts, strict=True)))
    side = max(26, min(80, 640 // len(places)), round(plain.getlength(str(max(grid.values())))) + 6)
    top = _HEADING + margin
    length = side * len(places)
    image = Image.new("RGB", (max(margin + length, 560) + _BORDER, top + length + _BORDER), "white")
    draw = ImageDraw.Draw(image)
    draw.text((_BORDER, _BORDER), f"{title}\nRows are the true classes, and columns the detected ones.", "black", plain)
    strip = Image.new("RGB", (margin, length), "white")
    for row, (name, font) in enumerate(zip(names, fonts, strict=True)):
        draw.text((margin - 8, top + (row + 0.5) * side), name, "black", font, "rm")
        ImageDraw.Draw(strip).text((8, (row + 0.5) * side), name, "black", font, "lm")
        total = sum(grid[places[row], k] for k in places)
        for column, k in enumerate(places):
            x = margin + column * side
            y = top + row * side
            number = grid[places[row], k]
            depth = number and 0.12 + 0.88 * number / total
            colour = tuple(round(255 + (part - 255) * depth) for part in (_RIGHT if row == column else _WRONG))
            draw.rectangle((x, y, x + side, y + side), colour, "#e0e0e0")
            if number:
                draw.text((x + side / 2, y + side / 2), str(number), "white" if depth > 0.7 else "black", plain, "mm")
    image.paste(strip.rotate(90, expand=True), (margin, _HEADING))
    return image


def _grid(cells: Mapping[tuple[int | None, int | None], int]) -> tuple[list[int], Counter[tuple[int, int]]]:
    """The classes that occur, with the rarest merged if they are too many, and the count for each pair of them."""
    totals: Counter[int] = Counter()
    for pair, number in cells.items():
        totals.update({k: number for k in pair if k is not None})
    shown = sorted(k for k, _ in totals.most_common(MOST_CLASSES))
    place = {None: _BACKGROUND} | {k: k for k in shown}
    grid: Counter[tuple[int, int]] = Counter()
    for (true, detected), number in cells.items():
        grid[place.get(true, _OTHERS), place.get(detected, _OTHERS)] += number
    return [*shown, *[_OTHERS] * (len(totals) > len(shown)), _BACKGROUND], grid
