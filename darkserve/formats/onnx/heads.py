"""What the maps at the cut may mean, and seeded values on which to try each meaning."""

from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

import numpy as np

from darkserve.formats.onnx.tail import CutMap

_MOST_ANCHORS = 9
_MOST_LEVELS = 8
_PATCH = 5  # cells on a side


class Reading(NamedTuple):
    """One way to take the maps as heads."""

    kind: Literal["distances", "anchors", "offsets"]
    levels: list[list[CutMap]]  # each level's maps: boxes, any objectness, classes
    classes: int
    bins: int = 1
    anchors: int = 1  # for each cell


def levels_of(maps: Sequence[CutMap]) -> list[list[CutMap]]:
    """The maps by their grid, in the order given."""
    levels: dict[tuple[int, ...], list[CutMap]] = {}
    for each in maps:
        levels.setdefault(each.shape[2:], []).append(each)
    return list(levels.values())


def readings(maps: Sequence[CutMap]) -> Iterator[Reading]:
    """The likeliest first. Widths alone cannot tell boxes from classes, so the proof decides."""
    levels = levels_of(maps)
    widths = {tuple(each.channels for each in level) for level in levels}
    if len(widths) != 1 or len(levels) > _MOST_LEVELS or any(len(each.shape) != 4 for each in maps):
        return
    match widths.pop():
        case (channels,):
            for count in sorted(range(1, _MOST_ANCHORS + 1), key=lambda count: count != 3):
                if channels % count == 0 and channels // count > 5:
                    yield Reading("anchors", levels, channels // count - 5, anchors=count)
        case (first, second):
            if first % 4 == 0:
                yield Reading("distances", levels, second, bins=first // 4)
            if second % 4 == 0:
                yield Reading("distances", [level[::-1] for level in levels], first, bins=second // 4)
        case (4, 1, classes):
            yield Reading("offsets", levels, classes)


def seeded_levels(reading: Reading) -> list[np.ndarray]:
    """Each level's maps, joined, with a patch of likely boxes that overlap, so that any NMS has work to do."""
    rng = np.random.default_rng(0)
    result = []
    for level in reading.levels:
        grid = level[0].shape[2:]
        count = reading.anchors
        if reading.bins > 1 or reading.kind == "anchors":
            parts = [rng.uniform(-1.5, 1.5, (count, 4 * reading.bins, *grid))]
        else:
            parts = [rng.uniform(1.5, 3, (count, 4, *grid))]
        if reading.kind != "distances":
            parts.append(rng.uniform(-1, 4, (count, 1, *grid)))
        logits = rng.uniform(-14, -10, (count, reading.classes, *grid))
        rows, columns = (slice(side // 3, side // 3 + _PATCH) for side in grid)
        for class_id in {0, reading.classes // 2, reading.classes - 1}:
            patch = logits[:, class_id, rows, columns]
            patch[:] = rng.uniform(-5, 3, patch.shape)
        result.append(np.concatenate([*parts, logits], axis=1, dtype=np.float32).reshape(-1, *grid))
    return result


def by_map(reading: Reading, levels: Sequence[np.ndarray]) -> dict[str, np.ndarray]:
    """The values of `seeded_levels`, as the file names them."""
    values: dict[str, np.ndarray] = {}
    for maps, joined in zip(reading.levels, levels, strict=True):
        parts = np.split(joined, np.cumsum([each.channels for each in maps])[:-1])
        values.update(zip((each.name for each in maps), parts, strict=True))
    return values
