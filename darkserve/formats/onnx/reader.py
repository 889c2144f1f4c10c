"""An ONNX file as an `Architecture` and its weights.

1. `file.py` parses it, and `simplify.py` takes out what differs between exports.
2. `body.py` turns its nodes into layers, up to the last convolutions. That is the cut.
3. `heads.py` says what the maps at the cut may mean. For each reading, `tail.py` runs the rest of the file on seeded
   values, and `proof.py` compares its results with darkserve's. A file for which none agrees is refused.
"""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from darkserve.errors import ModelError
from darkserve.formats.architecture import Architecture, Defaults, HeadSpec, InputRules, Plain
from darkserve.formats.assembly import assemble
from darkserve.formats.network import MAX_SIDE, Weights
from darkserve.formats.onnx.body import Body
from darkserve.formats.onnx.file import OnnxFile, convert, read_file
from darkserve.formats.onnx.heads import Reading, by_map, readings, seeded_levels
from darkserve.formats.onnx.layers import Layers
from darkserve.formats.onnx.program import MALFORMED
from darkserve.formats.onnx.proof import Proof, as_rows, tables_of
from darkserve.formats.onnx.refusals import refuse_other_models, refuse_own_preprocessing, unproven
from darkserve.formats.onnx.simplify import EIGHT_BIT, simplify
from darkserve.formats.onnx.tail import Tail
from darkserve.formats.records import Arrays
from darkserve.graph.activations import logistic
from darkserve.graph.ops import Shape

log = logging.getLogger(__name__)

USUAL_SIDE = 640  # for a file that fixes no size and names none

_YOLOX_INPUT = InputRules(placement="top_left", channel_order="bgr", input_range=255)
_NMS = {"distances": 0.7, "anchors": 0.45, "offsets": 0.45}


@dataclass(frozen=True)
class OnnxModel:
    architecture: Architecture
    weights: Weights
    names: list[str] | None
    license: str | None
    data_files: tuple[Path, ...]


def read_onnx(path: Path) -> OnnxModel:
    model, digest = read_file(path)
    try:
        file = convert(model, path.parent, digest)
        del model
        refuse_other_models(file)
        eight_bit = any(node.op in EIGHT_BIT for node in file.program.nodes)
        architecture, arrays = _read_network(file, eight_bit)
        records = assemble(architecture, None).records
    except ModelError as error:
        raise ModelError(f"{path}: {error}") from None
    except MALFORMED:
        raise ModelError(f"{path} is damaged: its parts do not fit together. Copy it or export it again.") from None
    for record in records:
        if not np.isfinite(arrays[record.name]).all():
            raise ModelError(
                f"{path}: the {record.role} of layer {record.layer} holds NaN or infinity. Training had diverged, "
                "or the file is damaged: export an earlier checkpoint."
            )
    if eight_bit:
        log.info("%s has 8-bit weights, which are run as floats. For int8, use `darkserve quantize --calibrate`", path)
    if not architecture.heads and "task" not in file.metadata:
        log.warning("%s does not say how its images are prepared. They are given as RGB from 0 to 1", path)
    weights = Weights(path, arrays, file.digest)
    return OnnxModel(architecture, weights, _names(file, path), file.metadata.get("license"), file.data_files)


def _read_network(file: OnnxFile, eight_bit: bool) -> tuple[Architecture, Arrays]:
    batch, input_shape = _input_of(file)
    program = simplify(file.program)
    refuse_own_preprocessing(program)
    body = Body(program, input_shape, batch)
    tail = Tail(program, body)
    if len(tail.maps) == 1 and set(tail.maps[0].shape[2:]) <= {1}:
        return _classifier(file, body.layers, tail)
    for reading in readings(tail.maps):
        if found := _try_reading(reading, body.layers, tail, eight_bit):
            return found
    raise unproven(tail.maps)


def _input_of(file: OnnxFile) -> tuple[int, Shape]:
    """The batch and the image's shape. A free size is the one that the file was exported at."""
    batch, channels, height, width = file.inputs[0][0]
    match file.literal("imgsz"):
        case [int(rows), int(columns)] if rows > 0 and columns > 0:
            shape = Shape(channels or 3, height or rows, width or columns)
        case _:
            shape = Shape(channels or 3, height or USUAL_SIDE, width or USUAL_SIDE)
    if max(shape) > MAX_SIDE:
        raise ModelError(f"its input of {shape.width}x{shape.height} is too large: the limit is {MAX_SIDE} a side.")
    return batch or 1, shape


def _classifier(file: OnnxFile, layers: Layers, tail: Tail) -> tuple[Architecture, Arrays]:
    (cut,) = tail.maps
    logits = np.random.default_rng(0).uniform(-3, 3, cut.shape[1:]).astype(np.float32)
    outputs = [value[0].ravel() for value, is_output in tail.run({cut.name: logits}) if is_output]

    def gives(values: np.ndarray) -> bool:
        return any(output.size == values.size and np.allclose(output, values.ravel(), 1e-3, 0) for output in outputs)

    if gives(logits) and file.metadata.get("task") != "classify":
        raise ModelError(
            "it is a classifier that does not say how its images are normalised, such as YOLOv5's or torchvision's. "
            "darkserve reads the classifiers of YOLOv8 and later: use one, or run this file with ONNX Runtime."
        )
    if not (gives(logits) or gives(np.exp(logits) / np.exp(logits).sum())):
        raise ModelError("it is a classifier that ends in no softmax. Export it with no added post-processing.")
    scores = layers.add(Plain(kind="softmax", inputs=(cut.layer,)))
    specs, arrays, _ = layers.finish([scores.layer])
    channels, height, width = layers.input_shape
    return Architecture(size=(width, height), channels=channels, layers=specs), arrays


def _try_reading(reading: Reading, layers: Layers, tail: Tail, eight_bit: bool) -> tuple[Architecture, Arrays] | None:
    """The detector whose heads are read in that way, if the file's own results bear it out."""
    levels = seeded_levels(reading)
    batch = tail.maps[0].shape[0]
    outputs = []
    anchors = None
    for value, is_output in tail.run(by_map(reading, levels)):
        tables = list(tables_of(value, batch))
        if is_output:
            outputs += tables
        if reading.kind == "anchors" and anchors is None:
            anchors = _anchors_in(tables, reading, levels)
    if reading.kind == "anchors" and anchors is None:
        return None
    architecture, arrays = _detector(reading, layers, anchors)
    proof = Proof(assemble(architecture, None).graph, reading, levels, eight_bit)
    if proof.has_every_box(outputs):
        return architecture, arrays
    for table in outputs[:4]:
        if defaults := proof.selection(table, tail):
            return architecture.model_copy(update={"defaults": defaults}), arrays
    return None


def _anchors_in(tables: Sequence[np.ndarray], reading: Reading, levels: Sequence[np.ndarray]) -> np.ndarray | None:
    """Each level's anchors in pixels, from the sizes in a table of all the boxes. The proof then checks them."""
    cells = np.repeat([level[0].size for level in levels], reading.anchors)
    for table in tables:
        if table.shape == (cells.sum(), 5 + reading.classes):
            firsts = cells.cumsum() - cells
            growth = 2 * logistic(as_rows(reading, levels)[firsts, 2:4])
            anchors = (table[firsts, 2:4].astype(float) / growth**2).round(4)
            return anchors.reshape(len(levels), -1, 2) if np.isfinite(anchors).all() else None
    return None


def _detector(reading: Reading, layers: Layers, anchors: np.ndarray | None) -> tuple[Architecture, Arrays]:
    outputs = []
    for level in reading.levels:
        sources = tuple(each.layer for each in level)
        if reading.kind == "anchors":  # as a new layer, since a later reading may need the old one
            outputs.append(layers.activated(sources[0], "logistic"))
        else:
            outputs.append(layers.add(Plain(kind="concat", inputs=sources)).layer)
    specs, arrays, outputs = layers.finish(outputs)
    heads = tuple(
        HeadSpec(
            kind=reading.kind,
            layer=layer,
            classes=reading.classes,
            bins=reading.bins,
            anchors=() if anchors is None else anchors[k].tolist(),
        )
        for k, layer in enumerate(outputs)
    )
    channels, height, width = layers.input_shape
    architecture = Architecture(
        size=(width, height),
        channels=channels,
        layers=specs,
        heads=heads,
        input=_YOLOX_INPUT if reading.kind == "offsets" else InputRules(),
        defaults=Defaults(nms=_NMS[reading.kind]),
    )
    return architecture, arrays


def _names(file: OnnxFile, path: Path) -> list[str] | None:
    if "names" not in file.metadata:
        return None
    names = file.literal("names")
    if isinstance(names, dict):
        names = [names.get(number, names.get(str(number))) for number in range(len(names))]
    if isinstance(names, list | tuple) and all(isinstance(name, str | int) for name in names):
        return [str(name).encode(errors="replace").decode().strip() or str(k) for k, name in enumerate(names)]
    log.warning("%s: its metadata's names are no list of labels, so they are not used", path)
    return None
