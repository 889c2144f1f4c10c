"""The model that is timed, with its own weights or seeded ones, and the image that it is timed on."""

import io
from contextlib import closing
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
from PIL import Image

from darkserve.bench.head_biases import with_few_boxes
from darkserve.engines.choose import require_calibration
from darkserve.engines.resize import resize
from darkserve.errors import ModelError
from darkserve.formats import catalogue
from darkserve.formats.darknet.cfg import Cfg
from darkserve.formats.darknet.network import with_class_map
from darkserve.formats.darknet.seeded import SeededWeights, seeded_weights
from darkserve.formats.loader import read_outline, runner_of_graph
from darkserve.formats.locate import BUILT_IN, ModelFiles, shipped_cfgs
from darkserve.formats.network import Size
from darkserve.graph.graph import Graph
from darkserve.graph.int8 import calibrated_by_peaks
from darkserve.media.decode import decode
from darkserve.options import ClassifyOptions, DetectOptions
from darkserve.runtime.runner import Runner

IMAGE_SIZE = (640, 480)
MOST_FILE_CHANNELS = 4


@dataclass(frozen=True)
class Subject:
    name: str
    graph: Graph
    pixels: np.ndarray
    file: bytes | None  # that holds those pixels
    seeded: SeededWeights | None


@cache
def _sample_jpeg() -> bytes:
    """The built-in model's sample at 640x480."""
    file = io.BytesIO()
    with Image.open(shipped_cfgs()[BUILT_IN].with_name("sample.jpg")) as sample:
        sample.resize(IMAGE_SIZE).save(file, "JPEG", quality=90)
    return file.getvalue()


def bench_pixels(image: Path | None, channels: int) -> np.ndarray:
    """The file as it is; with none, the sample."""
    if image is None and channels > MOST_FILE_CHANNELS:
        return np.random.default_rng(0).integers(0, 256, (*IMAGE_SIZE[::-1], channels), np.uint8)
    return decode(image or _sample_jpeg(), channels)


def network_input(runner: Runner, pixels: np.ndarray) -> np.ndarray:
    """(C, H, W): the image as the network gets it, or noise for a network that takes no image."""
    if runner.task is None:
        return np.random.default_rng(0).random(runner.graph.input_shape, np.float32)
    options = ClassifyOptions() if runner.task == "classify" else DetectOptions()
    (frame,) = runner.layout(pixels.shape, options).frames(pixels)
    return resize(frame, runner.graph.input_shape, runner.graph.preprocessing)


def weights_at_hand(files: ModelFiles) -> Path | None:
    """A catalogue model's count only if they were pulled before."""
    pulled = catalogue.weights_path(files.name)
    return files.weights or (pulled if files.shipped and pulled.exists() else None)


def prepare(
    files: ModelFiles,
    weights: Path | None,
    image: Path | None,
    size: Size | None,
    class_map: Path | None,
    device: str,
    precision: str,
) -> Subject:
    """With no `weights`, seeded ones. Setting their head biases takes one run on `device`, and int8 one in NumPy."""
    outline = read_outline(files, size=size, class_map=class_map)
    network = outline.network(outline.read_weights(weights)) if weights else outline.layout
    shape = network.graph.input_shape
    takes_images = network.graph.detector or network.graph.output_shapes[-1][1:] == (1, 1)
    pixels = bench_pixels(image, shape.channels if takes_images else 3)
    file = image.read_bytes() if image else _sample_jpeg() if shape.channels <= MOST_FILE_CHANNELS else None
    if weights:
        require_calibration(network.graph, precision, files.name)
        return Subject(files.name, network.graph, pixels, file, None)
    if not isinstance(outline.stored.definition, Cfg):
        raise ModelError(f"Seeded weights are for a cfg, and {files.path} has none")
    seeded = seeded_weights(outline.stored.definition, size=outline.spec.size)
    if network.graph.detector:
        floats = "fp16" if precision == "int8" else precision
        with closing(runner_of_graph(seeded.network().graph, files.name, device=device, precision=floats)) as runner:
            outputs = runner.forward(network_input(runner, pixels)[None])
            placement = runner.layout(pixels.shape, DetectOptions()).placements[0]
        seeded = with_few_boxes(seeded, [output[0] for output in outputs], placement)
    network = with_class_map(seeded.network(), outline.class_map) if outline.class_map else seeded.network()
    graph = _calibrated(network.graph, files.name, pixels) if precision == "int8" else network.graph
    return Subject(files.name, graph, pixels, file, seeded)


def _calibrated(graph: Graph, name: str, pixels: np.ndarray) -> Graph:
    with closing(runner_of_graph(graph, name, device="reference", precision="fp32")) as runner:
        calibrated = calibrated_by_peaks(graph, network_input(runner, pixels)[None])
    if not calibrated.calibration:
        raise ModelError(f"{name} has no layer that int8 can speed up. Use fp16")
    return calibrated
