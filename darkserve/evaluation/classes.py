"""Which of the model's classes each class of a data set is."""

import logging
import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

from darkserve.evaluation.dataset import DatasetError
from darkserve.formats.text import quoted
from darkserve.runtime.labels import Labels

log = logging.getLogger(__name__)

# Darknet's names files keep VOC's words for these classes of COCO.
_SPELLINGS = {"motorbike": "motorcycle", "aeroplane": "airplane", "sofa": "couch", "tvmonitor": "tv"}
_MOST_NAMED = 5


def match_classes(names: Mapping[int, str], used: Collection[int], labels: Labels, source: Path) -> dict[int, int]:
    """The model's class for each id of `names`, which are in the data set's order. Only an unused id may have none."""
    named = _by_name(names, labels.names)
    in_order = dict(zip(names, range(len(names)), strict=True))
    same_count = len(names) == len(labels.names)
    unknown = [id for id in names if id in used and id not in named]
    # A model with no names file has numbers for labels, which say nothing about a class that is called "7".
    if same_count and not labels.named:
        return in_order
    misplaced = [id for id in named if named[id] != in_order[id]]
    if same_count and not misplaced:
        if unknown:
            log.warning("%s: the model has no label %s, so classes are matched by order", source, _some(names, unknown))
        return in_order
    if not unknown:
        if misplaced:
            log.info("%s: its classes are in another order than the model's, and are matched by name", source)
        return named
    if same_count:
        first = misplaced[0]
        obstacle = f"{quoted(names[first])} is class {in_order[first]} there and class {named[first]} of the model"
    else:
        obstacle = f"it has {len(names)} classes and the model has {len(labels.names)}"
    raise DatasetError(
        f"{source}: its classes cannot be matched to the model's. Not by name, since the model has no label "
        f"{_some(names, unknown)}; nor by order, since {obstacle}. Use the same names in both; "
        "--names sets the model's."
    )


def _by_name(names: Mapping[int, str], labels: Sequence[str]) -> dict[int, int]:
    """An exact match wins, since `a` and `A` can be two classes. A label that two classes share goes by its place."""
    exact: dict[str, list[int]] = {}
    loose: dict[str, list[int]] = {}
    for class_id, label in enumerate(labels):
        exact.setdefault(label, []).append(class_id)
        loose.setdefault(_plain(label), []).append(class_id)
    matched = {}
    for place, (id, name) in enumerate(names.items()):
        candidates = exact.get(name.strip()) or loose.get(_plain(name), [])
        if len(candidates) == 1 or place in candidates:
            matched[id] = place if place in candidates else candidates[0]
    return matched


def _plain(name: str) -> str:
    word = re.sub(r"(?<=\w)[\s_/-]+(?=\w)", "", name.strip().casefold())
    return _SPELLINGS.get(word, word)


def _some(names: Mapping[int, str], ids: list[int]) -> str:
    more = len(ids) - _MOST_NAMED
    return ", ".join(quoted(names[id]) for id in ids[:_MOST_NAMED]) + f" or {more} more" * (more > 0)
