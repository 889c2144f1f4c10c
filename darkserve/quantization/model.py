"""From a model's files to the contents of its packed file."""

import math
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace

import numpy as np

from darkserve.formats.darknet.cfg import Cfg
from darkserve.formats.labels import labels_of
from darkserve.formats.loader import Outline
from darkserve.formats.network import Network, Weights
from darkserve.formats.packed import (
    Description,
    as_columns,
    from_columns,
    kernel_records,
    neutral_statistics,
    packed_convolutions,
)
from darkserve.formats.records import Arrays, Record
from darkserve.formats.spec import Definition, NetworkSpec
from darkserve.graph.columns import PackedKernel, unpack
from darkserve.graph.graph import Graph
from darkserve.graph.ops import Conv
from darkserve.quantization.calibration import Maps, calibrate
from darkserve.quantization.recipe import Recipe, pack_kernel

Contents = dict[str, np.ndarray | PackedKernel]


@dataclass(frozen=True, eq=False)
class Original:
    spec: NetworkSpec
    network: Network
    arrays: Arrays  # with batch normalisation folded into the kernels and biases
    description: Description

    @property
    def kernels(self) -> list[Record]:
        return kernel_records(self.network.records)


def original_of(outline: Outline, weights: Weights) -> Original:
    network = outline.network(weights)
    folded = _folded(network.records, weights.arrays)
    return Original(outline.spec, network, folded, _describe(outline))


def pack_model(
    original: Original,
    recipe: Recipe,
    images: Maps | None = None,
    int8_nodes: Collection[int] = (),
    advance: Callable[[], None] = lambda: None,
) -> Contents:
    """`advance` is called once for each kernel."""
    graph, arrays = original.network.graph, original.arrays
    sensitive, binary = _sensitive_layers(graph, original.kernels), _binary_layers(original.spec.definition)
    steerable = _steerable_nodes(graph, original.kernels, arrays) if images else {}
    contents: Contents = dict(arrays)
    steered: dict[int, Record] = {}

    def recipe_of(record: Record) -> Recipe:
        int8 = any(graph.nodes[index].layer == record.layer for index in int8_nodes)
        return recipe.for_layer(record.layer in sensitive, int8)

    for record in original.kernels:
        columns = as_columns(record, arrays[record.name])
        if record.layer in binary:  # the layer uses only the signs and their mean size, which one bit holds exactly
            size = np.abs(columns).mean(axis=1, keepdims=True)
            contents[record.name] = pack_kernel(np.where(columns > 0, size, -size), Recipe(1, feedback=False))
        elif record in steerable:
            steered[steerable[record]] = record
            continue
        else:
            contents[record.name] = pack_kernel(columns, recipe_of(record))
        advance()
    if images:
        recipes = {index: recipe_of(record) for index, record in steered.items()}
        for index, kernel, bias in calibrate(graph, unpacked(original, contents), recipes, images, advance):
            contents[steered[index].name], contents[f"{steered[index].layer}.bias"] = kernel, bias
    return contents


def unpacked(original: Original, contents: Mapping[str, np.ndarray | PackedKernel]) -> Graph:
    arrays, kernels = neutral_statistics(original.network.records), {}
    for record in original.network.records:
        if isinstance(array := contents.get(record.name), PackedKernel):
            target = np.empty((len(array.words), math.prod(record.shape) // len(array.words)), np.float32)
            arrays[record.name], kernels[record] = from_columns(record, unpack(*array, target)), array
        elif array is not None:
            arrays[record.name] = array
    graph = original.spec.build(arrays).graph
    return replace(original.network.graph, nodes=graph.nodes, packed=packed_convolutions(graph, arrays, kernels))


def mean_bits(original: Original, contents: Contents) -> float:
    """Of the kernels' quantized weights."""
    kernels = [(record.bytes, contents[record.name]) for record in original.kernels]
    total = sum(size * kernel.levels.bits for size, kernel in kernels if isinstance(kernel, PackedKernel))
    return total / sum(size for size, _ in kernels)


def _folded(records: tuple[Record, ...], arrays: Arrays) -> Arrays:
    """As the reader folds them, in double precision."""
    folded = dict(arrays)
    for record in kernel_records(records):
        if f"{record.layer}.scale" in folded:
            scale, mean, variance = (folded.pop(f"{record.layer}.{role}") for role in ("scale", "mean", "variance"))
            gain, bias = scale / np.sqrt(variance.astype(np.float64) + 1e-5), f"{record.layer}.bias"
            columns = as_columns(record, folded[record.name]) * gain[:, None]
            folded[record.name] = from_columns(record, columns.astype(np.float32))
            folded[bias] = (folded[bias] - gain * mean).astype(np.float32)
    return folded


def _describe(outline: Outline) -> Description:
    definition = outline.spec.definition
    cfg = definition if isinstance(definition, Cfg) else None
    graph = outline.layout.graph
    names = outline.names()
    # A bad names file or darkserve.toml can be mended now, but not once it is in the packed file.
    outline.defaults(labels_of(names, outline.files, graph))
    class_map = graph.detector.class_map if graph.detector else None
    size = outline.spec.size and list(outline.spec.size)
    settings = {"size": size, "precision": outline.settings.precision, **outline.settings.options}
    settings.update(outline.settings.input_rules)
    return Description(
        cfg=cfg.text if cfg else None,
        architecture=None if isinstance(definition, Cfg) else definition,
        license=outline.stored.license,
        names=names.values or None,
        trees=_tree_texts(cfg) if cfg else {},
        map=None if class_map is None else class_map.tolist(),
        settings={key: value for key, value in settings.items() if value is not None},
    )


def _tree_texts(cfg: Cfg) -> dict[str, str]:
    trees = {}
    for mention in filter(None, (section.path("tree") for section in cfg.layers if "tree" in section.asked)):
        if tree := cfg.find_tree(mention):
            trees[mention] = "".join(map("{} {}\n".format, tree.names, tree.parents.tolist()))
    return trees


def _sensitive_layers(graph: Graph, kernels: list[Record]) -> set[int]:
    """The first, those nearest to each output, and the depthwise ones: few weights, on which much depends."""
    layers = {record.layer for record in kernels}
    sensitive, near_output = {min(layers)}, set(graph.outputs)
    for index, node in reversed(list(enumerate(graph.nodes))):
        if index in near_output:
            if node.layer in layers:
                sensitive.add(node.layer)
            else:
                near_output.update(node.inputs)
    return sensitive | {
        record.layer
        for record in kernels
        if record.role == "kernel" and record.shape[1] == 1 and len(record.shape) == 4 and not record.filter_axis
    }


def _binary_layers(cfg: Definition) -> set[int]:
    if not isinstance(cfg, Cfg):
        return set()
    if any(section.text("share_index") for section in cfg.layers):  # another layer may read the kernel's full values
        return set()
    convolutions = (section for section in cfg.layers if section.name == "convolutional")
    return {section.layer for section in convolutions if section.flag("binary") or section.flag("xnor")}


def _steerable_nodes(graph: Graph, kernels: list[Record], arrays: Arrays) -> dict[Record, int]:
    """The kernels that one convolution uses just as they are stored, each with that node."""
    convolutions = [(index, node.layer, node.op) for index, node in enumerate(graph.nodes) if isinstance(node.op, Conv)]
    users = Counter(id(op.bias) for _, _, op in convolutions)
    by_layer = {record.layer: record for record in kernels if not record.filter_axis}
    return {
        record: index
        for index, layer, op in convolutions
        if (record := by_layer.get(layer))
        and users[id(op.bias)] == 1
        and np.array_equal(op.weights, arrays[record.name])
    }
