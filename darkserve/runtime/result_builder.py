"""From the rows that a model gives to the results that users get."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, cast

import numpy as np

from darkserve.engines.engine import Boxes, Precision
from darkserve.engines.nms import corners
from darkserve.media.image import Size
from darkserve.results import Classification, Detections, Result
from darkserve.runtime.labels import Labels

_FAR = 1e6  # image widths; an untrained network's box can be infinite, which JSON cannot hold
_TO_CORNERS = corners(np.eye(4, dtype=np.float32))


class Ranking(NamedTuple):
    """One image's likeliest classes, best first."""

    scores: np.ndarray
    class_ids: np.ndarray
    precision: Precision


Rows = Boxes | Ranking  # one image's answer, in numbers alone


class Children(NamedTuple):
    """A second model's answers for one image, in numbers alone."""

    parents: list[int]  # the first model's rows that it ran on
    windows: np.ndarray  # the left, top, right and bottom of each one's crop
    rows: Sequence[Rows]  # for each crop
    truncated: bool  # more rows would have gone on


NO_CHILDREN = Children([], np.empty((0, 4), int), (), False)


def corners_in_pixels(relative: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """From a model's boxes to x1, y1, x2, y2 inside their images. `sizes` has a width and height, twice, in float32."""
    return _clipped_corners(_finite(relative)) * sizes


def _finite(relative: np.ndarray) -> np.ndarray:
    return np.fmin(np.fmax(relative, -_FAR), _FAR)


def _clipped_corners(relative: np.ndarray) -> np.ndarray:
    return np.minimum(np.maximum(relative @ _TO_CORNERS, 0), 1)


def with_children(found: Detections, children: Children, builder: "ResultBuilder | None") -> Detections:
    """`builder` is the second model's, if it ran."""
    column: list[Any] = [None] * len(found)
    truncated = children.truncated
    if children.parents:
        assert builder
        results = builder.build_crops(children.rows, children.windows, found.image_size)
        for parent, result in zip(children.parents, results, strict=True):
            column[parent] = result
        truncated = truncated or any(isinstance(rows, Boxes) and rows.truncated for rows in children.rows)
    return replace(found, children=column, truncated=found.truncated or truncated, children_truncated=truncated)


@dataclass(frozen=True, eq=False)
class ResultBuilder:
    """Builds the results of one version of one model. It holds no weights, so another process may have a copy."""

    model: str
    version: str
    device: str
    input_size: Size
    labels: Labels

    def same_model(self, other: "ResultBuilder") -> bool:
        """Whether both come from the same weights, size and names, though perhaps from two loads."""
        same_network = (self.version, self.input_size) == (other.version, other.input_size)
        return same_network and self.labels.names == other.labels.names

    def build(self, rows: Sequence[Rows], sizes: Sequence[Size], warnings: Sequence[tuple[str, ...]]) -> list[Result]:
        """A result for each image, from its rows, its size and the warnings from its decoding."""
        if isinstance(rows[0], Boxes):
            return self._detections(cast(Sequence[Boxes], rows), sizes, warnings)
        return list(map(self._classification, cast(Sequence[Ranking], rows), sizes, warnings))

    def build_crops(self, rows: Sequence[Rows], windows: np.ndarray, size: Size) -> list[Result]:
        """A result for each window on one image, with its boxes in the whole image."""
        sizes = [size] * len(rows)
        warnings = [()] * len(rows)
        if isinstance(rows[0], Boxes):
            return self._detections(cast(Sequence[Boxes], rows), sizes, warnings, windows)
        return self.build(rows, sizes, warnings)

    def _classification(self, ranking: Ranking, size: Size, warnings: tuple[str, ...]) -> Result:
        return Classification(
            labels=self.labels.of(ranking.class_ids),
            scores=ranking.scores,
            class_ids=ranking.class_ids,
            paths=self.labels.paths(ranking.class_ids),
            image_size=size,
            model=self.model,
            model_version=self.version,
            device=self.device,
            precision=ranking.precision,
            warnings=warnings,
        )

    def _detections(
        self,
        found: Sequence[Boxes],
        sizes: Sequence[Size],
        warnings: Sequence[tuple[str, ...]],
        windows: np.ndarray | None = None,
    ) -> list[Result]:
        """Converts all the images' boxes together, since NumPy's calls for each would outlast a GPU's network."""
        counts = [len(image.scores) for image in found]
        relative = _finite(np.concatenate([image.boxes for image in found]))
        boxes = _clipped_corners(relative)
        if windows is None:
            boxes *= np.array([size * 2 for size in sizes], np.float32).repeat(counts, axis=0)
        else:
            _move_to_image(boxes, relative, windows.astype(np.float32).repeat(counts, axis=0), sizes[0])
        class_ids = np.concatenate([image.class_ids for image in found])
        labels = self.labels.of(class_ids)
        paths = self.labels.paths(class_ids)

        results: list[Result] = []
        start = 0
        for image, count, size, image_warnings in zip(found, counts, sizes, warnings, strict=True):
            span = slice(start, start + count)
            start += count
            detections = Detections(
                labels=labels[span],
                scores=image.scores,
                class_ids=image.class_ids,
                paths=paths and paths[span],
                image_size=size,
                model=self.model,
                model_version=self.version,
                device=self.device,
                precision=image.precision,
                warnings=image_warnings,
                boxes=boxes[span],
                relative_boxes=relative[span],
                truncated=bool(image.truncated),
            )
            results.append(detections)
        return results


def _move_to_image(corners: np.ndarray, relative: np.ndarray, windows: np.ndarray, size: Size) -> None:
    """In place, from fractions of each box's window: `corners` to the image's pixels, `relative` to its fractions."""
    starts = windows.take([0, 1, 0, 1], axis=1)
    lengths = windows.take([2, 3, 2, 3], axis=1) - starts
    corners *= lengths
    corners += starts
    relative *= lengths
    relative[:, :2] += starts[:, :2]
    relative /= np.array(size * 2, np.float32)
