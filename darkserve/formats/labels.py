"""Choosing a model's names, and turning them into a label for each class."""

import logging
from pathlib import Path
from typing import NamedTuple

from darkserve.errors import ModelError
from darkserve.formats.darknet.side_files import read_names
from darkserve.formats.locate import ModelFiles, find_names, guess_names
from darkserve.graph.graph import Graph
from darkserve.runtime.labels import Labels

log = logging.getLogger(__name__)


class Names(NamedTuple):
    """A model's names, as written: one for each class, or for each line of its class map."""

    path: Path | None  # None if none are found
    values: list[str]


def choose_names(files: ModelFiles, own: list[str] | None, graph: Graph) -> Names:
    """The first of: the names that were given, the model's `own`, those beside it, and a guess whose count fits."""
    counts = _fitting_counts(graph)
    if files.names is None and own:
        return Names(files.path, own)
    if path := files.names or find_names(files.path):
        return Names(path, _read_for(path, counts))
    for path in guess_names(files.path):
        try:
            values = _read_for(path, counts)
        except ModelError as error:
            log.warning("%s", error)
            continue
        if len(values) in counts:
            return Names(path, values)
    return Names(None, [])


def labels_of(names: Names, files: ModelFiles, graph: Graph) -> Labels:
    class_map = graph.detector.class_map if graph.detector else None
    nodes = _node_labels(names, files, graph)
    named = names.path is not None
    if class_map is None:
        return Labels(nodes, graph.tree, named=named)
    if named and len(names.values) != _classes(graph):
        return Labels(names.values, graph.tree, nodes, class_map)
    return Labels([nodes[node] for node in class_map], graph.tree, nodes if named else None, class_map, named=named)


def _node_labels(names: Names, files: ModelFiles, graph: Graph) -> list[str]:
    """A label for each class that the network scores: with a class map, still one for each node of the tree."""
    classes = _classes(graph)
    if not classes:
        return []
    if names.path is None:
        log.warning(
            "%s: no names file with %d labels is found, so the labels are class numbers. "
            "Put %s.names beside the model, or give the file with --names.",
            *(files.name, classes, files.path.stem),
        )
        return [str(number) for number in range(classes)]
    if len(names.values) == classes:
        return names.values
    class_map = graph.detector.class_map if graph.detector else None
    if graph.tree and class_map is not None and len(names.values) == len(class_map):  # they name the map's classes
        named = dict(zip(class_map.tolist(), names.values, strict=True))
        return [named.get(node, name) for node, name in enumerate(graph.tree.names)]
    raise ModelError(
        f"{names.path} has {len(names.values)} names, but {files.path.name} has {classes} classes. "
        "Use the names file that the model was trained with, one label a line."
    )


def _read_for(path: Path, counts: list[int]) -> list[str]:
    """A blank line is a label only where the count needs it, so a file is read once for each count that would fit."""
    readings = [read_names(path, count) for count in counts]
    return next((values for values in readings if len(values) in counts), readings[0])


def _fitting_counts(graph: Graph) -> list[int]:
    class_map = graph.detector.class_map if graph.detector else None
    return [_classes(graph)] if class_map is None else [len(class_map), _classes(graph)]


def _classes(graph: Graph) -> int:
    """0 for a network that gives a map, and so neither detects nor classifies."""
    if graph.detector:
        return graph.detector.heads[0].classes
    channels, height, width = graph.output_shapes[0]
    return channels if height == width == 1 else 0
