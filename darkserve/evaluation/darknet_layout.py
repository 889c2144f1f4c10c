"""Data sets with a .txt of labels for each image: a .data file, a data.yaml, a list of images or a folder."""

import fnmatch
import logging
import math
import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

from darkserve.errors import ModelError
from darkserve.evaluation.classes import match_classes
from darkserve.evaluation.dataset import Dataset, DatasetError, Kind, Sample, listing, refuse
from darkserve.evaluation.image_lists import images_in, list_entries
from darkserve.evaluation.label_files import Box, LabelFormat, find_label_file, read_boxes, warn_of_lone_labels
from darkserve.evaluation.roots import locate_all
from darkserve.formats.darknet.side_files import (
    TOOLS_NAMES_FILES,
    YAML_SUFFIXES,
    is_data_file,
    read_data,
    read_names,
    read_yaml,
    yaml_names,
)
from darkserve.formats.text import find_mentioned, quoted
from darkserve.runtime.labels import Labels

log = logging.getLogger(__name__)

_NAMES_FILES = (*TOOLS_NAMES_FILES, "obj.names", "classes.names", "data.yaml", "dataset.yaml")
_OTHER_NAMES_FILES = ("labels.txt", "*.names", "*.labels", "*.yaml", "*.yml")
_PART_OF_A_SET = re.compile(r"(?i)images|labels|(obj_)?(train|val|valid|validation|test)(_data|\d{4})?")


@dataclass
class _Index:
    """What a data set's main file says."""

    images: list[Path]
    files: list[Path] = field(default_factory=list)  # the lists and folders that it led to
    names: Path | None = None
    difficult: list[Path] = field(default_factory=list)  # for each image, the path that leads to its difficult boxes


class _Names(NamedTuple):
    """What a data set calls its classes."""

    source: Path
    names: tuple[str, ...]
    keypoint_values: int


def read_darknet(path: Path, labels: Labels, first: Path | None) -> Dataset:
    index = _read_index(path, len(labels.names), first)
    classes = len(labels.names)
    samples = [Sample(image, number) for number, image in enumerate(index.images, 1)]
    files = [find_label_file(image) for image in index.images]
    labelled = [(sample, file, Kind.PLAIN) for sample, file in zip(samples, files, strict=True) if file]
    for sample, image in zip(samples, index.difficult, strict=False):
        file = find_label_file(image)
        if file:
            labelled.append((sample, file, Kind.DIFFICULT))

    # Each folder of labels can have a classes.txt of its own, in an order of its own.
    read_once = cache(partial(_read_names, classes=classes))

    @cache
    def names_in(folder: Path) -> _Names | None:
        sure = filter(None, map(read_once, _names_files(folder, path, index.names)))
        return next(sure, None) or _guess_names(_folders_of_set(folder, path), read_once, classes)

    groups: dict[_Names | None, list[tuple[Sample, Kind, Box]]] = {}
    problems: list[str] = []
    for sample, file, kind in labelled:
        names = names_in(file.parent)
        form = LabelFormat(classes, keypoint_values=names.keypoint_values if names else 0)
        if names and names.names:
            form = form._replace(classes=len(names.names), owner=f"the classes of {names.source}")
        groups.setdefault(names, []).extend((sample, kind, box) for box in read_boxes(file, form, problems))
    refuse(problems)
    for names, rows in groups.items():
        matched = dict(enumerate(range(classes)))
        if names and names.names:
            matched = match_classes(dict(enumerate(names.names)), {box[0] for *_, box in rows}, labels, names.source)
        for sample, kind, (k, left, top, right, bottom) in rows:
            sample.rows.append((matched[k], kind, left, top, right, bottom))

    bare = [str(image) for image, file in zip(index.images, files, strict=True) if not file]
    if any(files) and bare:
        log.warning("These have no label file, and count as images with no objects:\n%s", listing(bare))
    if any(map(Path.is_dir, (path, *index.files))):
        warn_of_lone_labels({file.absolute() for file in files if file})
    read = [path, *index.files, *(file for _, file, _ in labelled), *(names.source for names in groups if names)]
    return Dataset(samples, relative=True, category_ids=dict(enumerate(range(classes))), files=read)


def _read_index(path: Path, classes: int, first: Path | None) -> _Index:
    if not path.is_dir():
        if path.suffix.lower() in YAML_SUFFIXES:
            return _read_yaml_index(path, first)
        if path.suffix.lower() == ".data" or is_data_file(path):
            return _read_data_index(path, classes, first)
    return _Index(images_in(path, first))


def _read_data_index(path: Path, classes: int, first: Path | None) -> _Index:
    keys = read_data(path)

    def find(key: str) -> Path | None:
        (found,), missing, _ = locate_all([keys[key]], path)
        return find_mentioned(keys[key], path) if missing else found

    def require(key: str) -> Path:
        found = find(key)
        if found:
            return found
        raise DatasetError(f"{path}: the {key} list {quoted(keys[key])} is not found")

    if not keys.keys() & {"valid", "train"}:
        raise DatasetError(f"{path} has no line `valid = LIST` that names the list of images to score")
    listed = require("valid" if "valid" in keys else "train")
    if "valid" not in keys:  # CVAT calls every export a training set
        log.warning("%s has no line `valid = LIST`, so its train list is scored: %s", path, listed)
    index = _Index(images_in(listed, first, [path.parent]), [listed], find("names") if "names" in keys else None)
    if not index.names and keys.get("classes", str(classes)) != str(classes):
        log.warning("%s has classes = %s, but the model has %d", path, quoted(keys["classes"]), classes)
    if "difficult" in keys:
        source = require("difficult")
        index.files.append(source)
        lines = [line for _, line in list_entries(source)]
        if len(lines) != len(index.images):
            raise DatasetError(
                f"{source} has {len(lines)} lines, but needs one for each of the {len(index.images)} images"
            )
        # Its lines name images that need not exist: only the label files do.
        index.difficult = locate_all(lines, source, first, [path.parent], find_label_file).paths if lines else []
    return index


def _read_yaml_index(path: Path, first: Path | None) -> _Index:
    keys = read_yaml(path)
    split = next(filter(None, map(keys.get, ("val", "valid", "validation"))), None)
    if split is None and keys.get("train"):
        split = keys["train"]
        log.warning("%s has no line `val: FOLDER`, so its train split is scored", path)
    mentions = [split] if isinstance(split, str) else split
    base = keys.get("path", "")
    if not (isinstance(mentions, list) and all(isinstance(text, str) for text in (base, *mentions))):
        raise DatasetError(f"{path} has no line `val: FOLDER` that names the folder or the list of the images to score")
    index = _Index([], names=path)
    for mention in mentions:
        found = _find_split(mention, base, path, keys, first)
        index.files.append(found)
        log.info("%s: the split to score is %s", path, found)
        index.images += images_in(found, first, [path.parent])
    return index


def _find_split(mention: str, base: str, path: Path, keys: dict[str, Any], first: Path | None) -> Path:
    """Roboflow writes `../valid/images` for a folder that lies beside the file, and Ultralytics forgives that."""
    mention, base = (text.strip().replace("\\", "/") for text in (mention, base))
    spellings = list(dict.fromkeys([mention, mention.removeprefix("../")]))
    roots = [*filter(None, [first]), path.parent / os.path.expanduser(base), path.parent]  # noqa: PTH111
    for root in roots:
        for spelling in spellings[::-1] if "roboflow" in keys or root == first else spellings:
            if os.path.exists(root / spelling):  # noqa: PTH110
                return root / spelling
    entry = Path(base, spellings[-1]).as_posix()
    (found,), missing, _ = locate_all([entry], path, first, [path.parent / "datasets"], os.path.exists)
    if not missing:
        return found
    if first and not mention.lower().endswith(".txt"):
        return first
    raise DatasetError(f"{path}: the val split {quoted(mention)} is not found. Give its folder with --images DIR.")


def _names_files(folder: Path, dataset: Path, declared: Path | None) -> Iterator[Path]:
    """The files that may name the classes of the labels in `folder`, the surest first."""
    yield from _files_named(folder, TOOLS_NAMES_FILES)  # the labelling tool's own
    yield from filter(None, [declared])
    for place in _folders_of_set(folder, dataset):
        yield from _files_named(place, _NAMES_FILES)


def _guess_names(folders: Iterator[Path], read: Callable[[Path], _Names | None], classes: int) -> _Names | None:
    """From a file of another name, such as pets.names, if it has the model's count and no other one disagrees."""
    for folder in folders:
        fitting = {}
        for path in _files_named(folder, _OTHER_NAMES_FILES):
            with suppress(ModelError):
                names = read(path)
                if names and len(names.names) == classes and not _is_a_box(names.names[0]):
                    fitting[names.names] = names
        if len(fitting) > 1:
            sources = " and ".join(str(names.source) for names in fitting.values())
            log.warning("%s name the classes differently, so the class numbers are taken as the model's", sources)
        if fitting:
            return fitting.popitem()[1] if len(fitting) == 1 else None
    return None


def _is_a_box(line: str) -> bool:
    """As in the labels.txt of an image that is called labels.jpg."""
    return bool(re.fullmatch(r"\d+(\s+[-+.\de]+){4,}", line))


def _files_named(folder: Path, patterns: Sequence[str]) -> list[Path]:
    """In the patterns' order, and in any case of letters."""
    try:
        names = {name.lower(): name for name in sorted(os.listdir(folder)) if name[0] != "."}  # noqa: PTH208
    except OSError:
        return []
    paths = (folder / names[name] for pattern in patterns for name in fnmatch.filter(names, pattern))
    return list(filter(os.path.isfile, paths))


def _folders_of_set(folder: Path, dataset: Path) -> Iterator[Path]:
    """`folder`, and those above it that belong to the data set."""
    top = Path(os.path.abspath(dataset if dataset.is_dir() else dataset.parent))  # noqa: PTH100
    folder = Path(os.path.abspath(folder))  # noqa: PTH100
    for place in (folder, *folder.parents):
        yield place
        if top not in place.parents and not _PART_OF_A_SET.fullmatch(place.name):
            return


def _read_names(path: Path, classes: int) -> _Names | None:
    """None for a file that says nothing of use."""
    if path.suffix.lower() not in YAML_SUFFIXES:
        names = read_names(path, classes)
        return _Names(path, tuple(names), 0) if names else None
    keys = read_yaml(path)
    names = yaml_names(keys, path)
    shape = keys.get("kpt_shape")
    is_pose = isinstance(shape, list) and all(
        isinstance(side, str) and re.fullmatch("[0-9]{1,4}", side) for side in shape
    )
    values = math.prod(map(int, keys["kpt_shape"])) if is_pose else 0
    return _Names(path, tuple(names), values) if names or values else None
