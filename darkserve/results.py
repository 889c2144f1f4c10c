"""What a model answers."""

import html
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import islice, repeat
from typing import Any, Generic, NamedTuple, Self, TypeVar, overload

import numpy as np
from PIL import Image

from darkserve.errors import ImageError
from darkserve.media import drawing
from darkserve.media.decode import ImageSource, decode
from darkserve.media.image import size_of
from darkserve.system.terminal import printable

_MOST_SHOWN = 50  # rows of a table
_MOST_NAMED = 5  # labels in a summary


class Class(NamedTuple):
    label: str
    class_id: int
    score: float


class _DetectionFields(NamedTuple):
    label: str
    class_id: int
    score: float
    box: tuple[float, float, float, float]  # x1, y1, x2, y2
    track_id: int | None


class Detection(_DetectionFields):
    """One row. `children` is no part of the tuple, so it is no column of a table either."""

    children: "Detections | Classification | None" = None  # what a second model found in this box


Row = TypeVar("Row", bound=Class | Detection)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Result(ABC, Generic[Row]):
    """One image's answer, best first, and what gave it. Each list and array has an entry for each row."""

    labels: list[str]
    scores: np.ndarray
    class_ids: np.ndarray
    paths: list[list[str]] | None  # with a WordTree: the labels from the root down
    image_size: tuple[int, int]  # width and height of the upright image
    model: str
    model_version: str
    device: str
    precision: str  # fp32 where fp16 overflowed and the image was run again
    warnings: tuple[str, ...] = ()  # about the image, such as that only its first frame ran

    def __len__(self) -> int:
        return len(self.scores)

    @abstractmethod
    def __iter__(self) -> Iterator[Row]: ...

    @overload
    def __getitem__(self, index: int | np.integer) -> Row: ...
    @overload
    def __getitem__(self, index: slice | Sequence[int] | np.ndarray) -> Self: ...
    def __getitem__(self, index: Any) -> Any:
        """A number gives that row. A mask, a slice or an array of numbers gives a result with those rows."""
        rows = np.arange(len(self))[index]
        if rows.ndim == 0:
            return next(iter(self[rows[None]]))
        fields = vars(self).copy()
        for name, column in fields.items():
            if isinstance(column, list):
                fields[name] = [column[row] for row in rows.tolist()]
            elif isinstance(column, np.ndarray):
                fields[name] = column[rows]
        return type(self)(**fields)

    def to_dict(self) -> dict[str, Any]:
        """The HTTP reply, less its timings, in types that `json.dumps` takes."""
        return {
            "model": self.model,
            "model_version": self.model_version,
            "device": self.device,
            "precision": self.precision,
            "width": self.image_size[0],
            "height": self.image_size[1],
            **self._reply(self._rows()),
            **({"warnings": list(self.warnings)} if self.warnings else {}),
        }

    def _rows(self) -> list[dict[str, Any]]:
        """As the reply lists them."""
        scores = self.scores.astype(float).round(6).tolist()
        rows: list[dict[str, Any]] = [
            {"label": label, "class_id": class_id, "confidence": score}
            for label, class_id, score in zip(self.labels, self.class_ids.tolist(), scores, strict=True)
        ]
        for row, path in zip(rows, self.paths or (), strict=False):
            row["path"] = path
        return rows

    def __repr__(self) -> str:
        return f"<darkserve.{type(self).__name__}: {self._summary()}>"

    def __str__(self) -> str:
        table = self._table()
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        lines = ["  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in table]
        return "\n".join([self._summary(), *(f"  {line}".rstrip() for line in lines)])

    def _repr_html_(self) -> str:
        """For notebooks."""
        rows = (
            "".join(f"<{tag}>{html.escape(cell)}</{tag}>" for cell in row)
            for row, tag in zip(self._table(), ["th", *["td"] * (_MOST_SHOWN + 1)], strict=False)
        )
        body = "".join(f"<tr>{row}</tr>" for row in rows)
        return f"<table><caption>{html.escape(self._summary())}</caption>{body}</table>"

    def _table(self) -> list[list[str]]:
        """The headings and the first rows; nothing if there are no rows."""
        shown = [self._cells(row) for row in islice(self, _MOST_SHOWN)]
        if not shown:
            return []
        more = [f"and {len(self) - len(shown):,} more", *[""] * (len(shown[0]) - 1)]
        return [list(shown[0]), *(list(cells.values()) for cells in shown), *[more] * (len(self) > len(shown))]

    def _cells(self, row: Row) -> dict[str, str]:
        return {"label": printable(row.label), "score": f"{row.score:.3f}"}

    def _summary(self) -> str:
        return self._contents()

    @abstractmethod
    def _contents(self) -> str: ...

    @abstractmethod
    def _reply(self, rows: list[dict[str, Any]]) -> dict[str, Any]: ...


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Classification(Result[Class]):
    """The likeliest classes of an image."""

    def __iter__(self) -> Iterator[Class]:
        return map(Class, self.labels, self.class_ids.tolist(), self.scores.tolist())

    def _contents(self) -> str:
        return ", ".join(f"{printable(one.label)} {one.score:.0%}" for one in islice(self, _MOST_NAMED)) or "no classes"

    def _reply(self, rows: list[dict[str, Any]]) -> dict[str, Any]:
        return {"classes": rows}


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Detections(Result[Detection]):
    """The objects in an image: one row for each box and class."""

    boxes: np.ndarray  # (n, 4) float32: x1, y1, x2, y2 in pixels, clipped to the image
    relative_boxes: np.ndarray  # Darknet's: centre x, y, width, height as fractions; not clipped
    truncated: bool
    track_ids: np.ndarray | None = None  # None without tracking
    # None without `then`. A row that did not go to the second model has None.
    children: "list[Detections | Classification | None] | None" = None
    children_truncated: bool = False  # `truncated` is set because children were left out

    def __iter__(self) -> Iterator[Detection]:
        tracks = repeat(None) if self.track_ids is None else self.track_ids.tolist()
        boxes: Iterator[Any] = map(tuple, self.boxes.tolist())
        rows = map(Detection, self.labels, self.class_ids.tolist(), self.scores.tolist(), boxes, tracks)
        return rows if self.children is None else map(_with_children, rows, self.children)

    def draw(self, image: ImageSource, *, bgr: bool = False) -> Image.Image:
        """A new RGB image, upright, with the boxes drawn. `image` and `bgr` are as they were for `detect`."""
        return drawing.draw(self._pixels(image, bgr), self)

    def crops(self, image: ImageSource, *, bgr: bool = False) -> list[Image.Image]:
        """An RGB image for each row: the pixels of the upright image that its box touches, and at least one."""
        pixels = self._pixels(image, bgr)
        return [Image.fromarray(pixels[y1:y2, x1:x2]) for x1, y1, x2, y2 in windows_around(self.boxes, self.image_size)]

    def to_supervision(self) -> Any:
        """A `supervision.Detections`, with the labels as its `class_name`."""
        import supervision

        return supervision.Detections(
            xyxy=self.boxes.copy(),
            confidence=self.scores.copy(),
            class_id=self.class_ids.astype(int),
            tracker_id=None if self.track_ids is None else self.track_ids.astype(int),
            data={"class_name": np.array(self.labels, str)},
        )

    def _pixels(self, image: ImageSource, bgr: bool) -> np.ndarray:
        pixels = decode(image, bgr=bgr)
        if size_of(pixels) != self.image_size:
            sizes = *size_of(pixels), *self.image_size
            raise ImageError("This image is {}x{}, but the boxes were found in one of {}x{}".format(*sizes))
        return pixels

    def _cells(self, row: Detection) -> dict[str, str]:
        corners = {name: f"{value:.0f}" for name, value in zip(("x1", "y1", "x2", "y2"), row.box, strict=True)}
        cells = super()._cells(row) | corners
        if row.track_id is not None:
            cells["track"] = str(row.track_id)
        if self.children is not None:
            cells["children"] = "" if row.children is None else row.children._contents()
        return cells

    def _contents(self) -> str:
        counts = Counter(self.labels)
        named = [f"{count} {printable(label)}" for label, count in counts.most_common(_MOST_NAMED)]
        return ", ".join(named + ["..."] * (len(counts) > len(named))) or "no objects"

    def _summary(self) -> str:
        width, height = self.image_size
        return f"{self._contents()} in {width}x{height}" + ", and more left out" * self.truncated

    def _rows(self) -> list[dict[str, Any]]:
        rows = super()._rows()
        for row, (x1, y1, x2, y2) in zip(rows, self.boxes.astype(float).round(2).tolist(), strict=True):
            row["box"] = {"x1": x1, "y1": y1, "x2": x2, "y2": y2}
        for row, track_id in zip(rows, () if self.track_ids is None else self.track_ids.tolist(), strict=False):
            row["track_id"] = track_id
        if self.children:
            _add_children(rows, self.children)
        return rows

    def _reply(self, rows: list[dict[str, Any]]) -> dict[str, Any]:
        return {"truncated": self.truncated, "detections": rows}


def _add_children(rows: list[dict[str, Any]], column: Sequence[Detections | Classification | None]) -> None:
    """Converts all the children together, since NumPy's calls for each row's would take twice as long."""
    parts = [children for children in column if children is not None]
    if not parts:
        return
    joined: dict[str, Any] = {}
    for name, first in vars(parts[0]).items():
        if isinstance(first, list):
            joined[name] = [value for part in parts for value in getattr(part, name)]
        elif isinstance(first, np.ndarray):
            joined[name] = np.concatenate([getattr(part, name) for part in parts])
    child_rows = iter(replace(parts[0], **joined)._rows())
    for row, children in zip(rows, column, strict=True):
        if children is not None:
            row["children"] = list(islice(child_rows, len(children)))


def _with_children(row: Detection, children: Detections | Classification | None) -> Detection:
    row.children = children
    return row


def windows_around(boxes: np.ndarray, size: tuple[int, int], margin: float = 0) -> np.ndarray:
    """For each box, widened on each side by `margin` of itself: the pixels that it touches, and at least one.

    A window is its left, top, right and bottom, inside an image of that size.
    """
    corners = boxes.astype(float).round(2).reshape(-1, 2, 2)  # as the reply gives them
    corners.sort(axis=1)  # YOLOv1's sizes can be negative
    low = corners[:, 0]
    high = corners[:, 1]
    reach = margin * (high - low)
    limit = np.array(size, float)
    starts = np.minimum(np.maximum(np.floor(low - reach), 0), limit - 1)
    stops = np.minimum(np.maximum(np.ceil(high + reach), starts + 1), limit)
    return np.concatenate([starts, stops], axis=1).astype(int)


@dataclass(frozen=True, eq=False, kw_only=True)
class StreamFrame:
    """One frame of a video or stream, or one image, from `Model.stream`."""

    source: str  # the input as it was given, less any password
    number: int  # from 0 for each source; gaps are frames that did not run
    time: float  # seconds from the source's start
    timestamp: float | None  # the Unix time at which a live frame arrived
    detections: Detections
    _pixels: Callable[[], np.ndarray] = field(repr=False)

    @cached_property
    def image(self) -> np.ndarray:
        """The upright picture: (H, W, 3) uint8 RGB."""
        return self._pixels()
