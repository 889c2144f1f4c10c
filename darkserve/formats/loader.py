"""From a model's name or path to a Runner: `locate`, `read_model`, and `HostModel.open`."""

import logging
import os
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from darkserve.engines.choose import choose_device, choose_precision, open_engine, require_calibration
from darkserve.engines.engine import Precision
from darkserve.errors import ModelError, OptionError
from darkserve.formats import catalogue
from darkserve.formats.darknet.network import with_class_map
from darkserve.formats.labels import Names, choose_names, labels_of
from darkserve.formats.locate import AnyPath, ModelFiles, as_path, format_of, locate, locate_model
from darkserve.formats.network import Network, Size, Weights
from darkserve.formats.readers import StoredModel, read_stored, read_weights
from darkserve.formats.settings import Settings
from darkserve.formats.spec import NetworkSpec
from darkserve.graph.graph import Graph
from darkserve.options import DetectOptions, check_second_model, parse_size
from darkserve.runtime.labels import Labels
from darkserve.runtime.runner import Runner

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Outline:
    """A model that has been read as far as its shapes. A cfg's weights are not needed for that."""

    files: ModelFiles
    stored: StoredModel
    settings: Settings  # darkserve.toml's, over those that the model's own file holds
    spec: NetworkSpec
    class_map: Path | None
    layout: Network  # its weights are zeros that take no memory

    def read_weights(self, path: Path | None = None) -> Weights:
        """The model's own weights, unless `path` names others."""
        path = path or weights_file(self.files)
        if self.stored.read_weights and path == self.files.path:
            return self.stored.read_weights(self.layout)
        return read_weights(path, self.spec, self.layout)

    def network(self, weights: Weights) -> Network:
        network = _with_weights(self.spec, weights)
        return replace(network, graph=_with_weights_of(self.layout.graph, network.graph))

    def names(self) -> Names:
        return choose_names(self.files, self.stored.names, self.layout.graph)

    def defaults(self, labels: Labels) -> DetectOptions:
        try:
            defaults = _own_defaults(self.layout.graph).updated(self.settings.options)
            labels.allowed(defaults.classes)
            labels.allowed(defaults.then_classes, "then_classes")
        except OptionError as error:
            raise ModelError(f"{self.settings.source}: {error}") from None
        return defaults.updated({"then": defaults.then and _model_near(defaults.then, self.files.path)})


@dataclass(frozen=True)
class HostModel:
    """A model that has been read and has passed every check, and is not on a device yet."""

    name: str
    paths: tuple[Path, ...]  # every file that was read, the main one first
    spec: NetworkSpec
    graph: Graph
    version: str
    labels: Labels
    defaults: DetectOptions
    precision: Precision

    def open(self, device: str) -> Runner:
        """`device` is one that `choose_device` gave."""
        engine = open_engine(self.graph, device, self.precision)
        reader = partial(_read_other_weights, self.paths[0].absolute(), self.spec)
        return Runner(self.name, self.version, self.graph, engine, self.labels, self.defaults, reader)


def read_outline(files: ModelFiles, *, size: Size | str | None = None, class_map: AnyPath | None = None) -> Outline:
    """What is not given comes from darkserve.toml, and then from the model's own file."""
    stored = read_stored(files.path)
    settings = files.settings.over(stored.settings)
    input_size = settings.size if size is None else parse_size(size)
    map_file = as_path(class_map) if class_map else settings.class_map
    spec = NetworkSpec(str(files.path), stored.definition, input_size, settings.input_rules)
    layout = spec.build()
    if map_file:
        layout = with_class_map(layout, map_file)
    return Outline(files, stored, settings, spec, map_file, layout)


def read_model(
    files: ModelFiles, *, precision: str | None = None, size: Size | str | None = None, class_map: AnyPath | None = None
) -> HostModel:
    """Reads and checks all of a model. Whatever is cheap to check is checked before a download."""
    outline = read_outline(files, size=size, class_map=class_map)
    chosen = choose_precision(precision, outline.settings.precision)
    weights = outline.read_weights()
    network = outline.network(weights)
    names = outline.names()
    labels = labels_of(names, files, network.graph)
    defaults = outline.defaults(labels)
    require_calibration(network.graph, chosen, files.name)
    if weights.path == names.path == files.path:
        log.info("%s: all from %s", files.name, files.path)
    else:
        log.info("%s: model %s, weights %s, names %s", files.name, files.path, weights.path, names.path or "not found")
    paths = (files.path, weights.path, names.path, files.settings.source, outline.class_map, *outline.stored.data_files)
    return HostModel(
        name=files.name,
        paths=tuple(filter(None, paths)),
        spec=outline.spec,
        graph=network.graph,
        version=network.version,
        labels=labels,
        defaults=defaults,
        precision=chosen,
    )


def open_runner(
    model: AnyPath | None = None,
    weights: AnyPath | None = None,
    names: AnyPath | None = None,
    *,
    device: str = "auto",
    precision: str | None = None,
    size: Size | str | None = None,
    class_map: AnyPath | None = None,
) -> Runner:
    """What `darkserve.load` wraps. The server takes the same three steps apart, to make room between them."""
    device = choose_device(device)
    files = locate(model, weights, names)
    return read_model(files, precision=precision, size=size, class_map=class_map).open(device)


def open_second(model: str, first: Runner, first_model: AnyPath | None, precision: str | None) -> Runner:
    """A second model on the first one's device. `first_model` and `precision` are what that was opened with.

    int8 does not carry over, since it needs a calibrated file.
    """
    try:
        files = locate(model)
        second = read_model(files, precision=None if precision == "int8" else precision)
    except ModelError as error:
        raise ModelError(f"then: {error}") from None
    same = second.version == first.version and files.path.samefile(locate_model(first_model)[1])
    check_second_model(first.name, DetectOptions(), second.name, second.defaults, same)
    return second.open(first.engine.device)


def runner_of_graph(
    graph: Graph, name: str, *, device: str = "auto", precision: str | None = None, version: str = ""
) -> Runner:
    """For a graph that is already in memory. Its labels are the class numbers."""
    detector = graph.detector
    numbers = [str(k) for k in range(detector.classes if detector else graph.output_shapes[-1].channels)]
    labels = Labels(numbers, graph.tree, None, detector.class_map if detector else None)
    engine = open_engine(graph, choose_device(device), choose_precision(precision))
    return Runner(name, version, graph, engine, labels, _own_defaults(graph))


def weights_file(files: ModelFiles) -> Path:
    """The model's own weights or, for a catalogue name, the published ones, downloaded if need be."""
    if files.weights:
        return files.weights
    if files.shipped and files.name in catalogue.CATALOGUE:
        return catalogue.pull(files.name)
    raise ModelError(
        f"No weights are found for {files.path}. Put {files.path.stem}.weights beside it, or name them with --weights."
    )


def _model_near(mention: str, main_file: Path) -> str:
    """The path of the model that a darkserve.toml names, in its own folder or beside that. A name stays as it is."""
    folder = main_file.absolute().parent
    for path in folder / mention.replace("\\", "/"), folder.parent / mention.replace("\\", "/"):
        if os.path.exists(path):  # noqa: PTH110 (Path.exists raises for a name that is too long)
            return str(path)
    return mention


def _own_defaults(graph: Graph) -> DetectOptions:
    return DetectOptions().updated(graph.detector.defaults if graph.detector else {})


def _with_weights(spec: NetworkSpec, weights: Weights) -> Network:
    try:
        network = spec.build(weights.arrays)
    except ModelError as error:
        raise ModelError(f"{weights.path}, for {error}") from None
    graph = network.graph
    if weights.kernels or weights.scales:
        from darkserve.formats.packed import with_quantization

        graph = with_quantization(graph, weights)
    return replace(network, graph=graph, version=weights.version)


def _with_weights_of(graph: Graph, other: Graph) -> Graph:
    return replace(graph, nodes=other.nodes, calibration=other.calibration, packed=other.packed)


def _read_other_weights(main: Path, spec: NetworkSpec, current: Graph, path: Path) -> tuple[Graph, str]:
    layout = spec.build()
    if format_of(main) == "darknet":
        now = replace(spec, definition=read_stored(main).definition).build()
        if _structure(now.graph) != _structure(layout.graph):  # the weights may be for the new cfg
            raise ModelError(f"{main} has changed since the model was loaded. Load the model again.")
    weights = read_weights(path, spec, layout)
    return _with_weights_of(current, _with_weights(spec, weights).graph), weights.version


def _structure(graph: Graph) -> list[object]:
    """All but the values in its arrays."""
    return [
        (type(node.op), node.inputs, [v.shape if isinstance(v, np.ndarray) else v for v in vars(node.op).values()])
        for node in graph.nodes
    ]
