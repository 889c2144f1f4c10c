"""cv2.dnn.Net for a Darknet model."""

import logging
import time
from collections.abc import Iterable
from dataclasses import replace
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from darkserve.compat.dnn.layers import Layer, is_head, layers_of
from darkserve.compat.dnn.opencv import as_array
from darkserve.compat.rows import suppressed
from darkserve.engines.box_table import SCORES, box_counts
from darkserve.engines.choose import choose_device, choose_precision
from darkserve.engines.engine import Frame, Placement
from darkserve.errors import ModelError, OptionError
from darkserve.formats.darknet.cfg import Section, read_cfg
from darkserve.formats.darknet.network import build_network, read_darknet_weights
from darkserve.formats.loader import runner_of_graph
from darkserve.formats.locate import model_name
from darkserve.graph.preprocessing import Preprocessing
from darkserve.media.image import Size
from darkserve.options import parse_count, suggestion
from darkserve.runtime.runner import Runner

log = logging.getLogger(__name__)

DNN_BACKEND_DEFAULT, DNN_BACKEND_OPENCV, DNN_BACKEND_CUDA = 0, 3, 5
DNN_TARGET_CPU, DNN_TARGET_CUDA, DNN_TARGET_CUDA_FP16 = 0, 6, 7
_OPENCL_FP16, _CPU_FP16 = 2, 10
_SIZES_KEPT = 4  # each input size has its own engine, with its own copy of the weights
_OPENCV_RESIZE = Preprocessing(resize="opencv")


class _Filter(NamedTuple):
    """What OpenCV does to a head's scores."""

    threshold: float
    nms: float

    @classmethod
    def of(cls, head: Section) -> "_Filter":
        if head.name == "region":
            return cls(head.real("thresh", 0.001), 0.4)
        return cls(head.real("thresh", 0.2), head.real("nms_threshold", 0))


class Net:
    """As with OpenCV's, one thread at a time may use it."""

    def __init__(self, cfg: Path, weights: Path | None) -> None:
        self._name, self._cfg = model_name(cfg), read_cfg(cfg)
        self._filters = [_Filter.of(section) for section in self._cfg.layers if is_head(section)]
        layout = build_network(self._cfg, None)
        self._arrays = read_darknet_weights(weights, layout, resized=False).arrays if weights else None
        self.input_shape, self.is_detector = layout.graph.input_shape, bool(self._filters)
        self._layers, self._outputs = [Layer("_input", "")], []
        for section in self._cfg.layers:
            self._layers += layers_of(section)
            if is_head(section) or (not self.is_detector and section is self._cfg.layers[-1]):
                self._outputs.append(len(self._layers) - 1)
        self._target: int | None = None
        self._runners: dict[Size, Runner] = {}  # the last used comes last
        self._blob: np.ndarray | None = None
        self._nanoseconds = 0

    def empty(self) -> bool:
        return False

    def getLayerNames(self) -> tuple[str, ...]:
        return tuple(layer.name for layer in self._layers[1:])

    def getLayerId(self, layer: str) -> int:
        return next((number for number, known in enumerate(self._layers) if known.name == layer), -1)

    def getLayer(self, layerId: int | str) -> Layer:
        number = self.getLayerId(layerId) if isinstance(layerId, str) else layerId
        if not 0 <= number < len(self._layers):
            raise OptionError(f"{self._name} has no layer {layerId!r}")
        return self._layers[number]

    def getUnconnectedOutLayers(self) -> np.ndarray:
        return np.array(self._outputs, np.int32)

    def getUnconnectedOutLayersNames(self) -> tuple[str, ...]:
        return tuple(self._layers[number].name for number in self._outputs)

    def getPerfProfile(self) -> tuple[int, np.ndarray]:
        """The last `forward`'s time in OpenCV's ticks. As for OpenCV's fused layers, each layer's own time is 0."""
        return self._nanoseconds, np.zeros(len(self._layers) - 1)

    def setPreferableBackend(self, backendId: int) -> None:
        """The target alone chooses the device."""

    def setPreferableTarget(self, targetId: int) -> None:
        if parse_count("targetId", targetId, least=0) != self._target:
            self._target = targetId
            while self._runners:
                self._runners.popitem()[1].close()

    def enableFusion(self, fusion: bool) -> None:
        """The engines choose for themselves."""

    def enableWinograd(self, useWinograd: bool) -> None:
        """The engines choose for themselves."""

    def setInput(self, blob: Any, name: str = "", scalefactor: float = 1.0, mean: Any = 0.0) -> None:
        """An (N, C, H, W) array or UMat, of any batch and any size that the network allows."""
        blob = np.asarray(as_array(blob))
        channels = self.input_shape.channels
        if blob.ndim != 4 or blob.shape[1] != channels or not blob.size or blob.dtype.kind not in "fu":
            raise OptionError(
                f"setInput takes a blob of shape (N, {channels}, H, W), as blobFromImage gives, "
                f"not {blob.dtype} of shape {blob.shape}"
            )
        self._blob = np.array(blob, np.float32, order="C")
        if scalefactor != 1 or np.any(mean):
            self._blob -= per_channel(mean, channels)
            self._blob *= scalefactor

    def forward(self, *args: Any, outputName: str | None = None, outBlobNames: Iterable[str] | None = None) -> Any:
        """For a list of names, a tuple of arrays; for one name, its array; for none, the last layer's."""
        names = args[0] if args else outputName if outBlobNames is None else outBlobNames
        if names is None or isinstance(names, str):
            return self.outputs([names or self.getUnconnectedOutLayersNames()[-1]])[0]
        return self.outputs(names)

    def outputs(self, names: Iterable[str], nms: bool = True) -> tuple[np.ndarray, ...]:
        indices = self._output_indices(names)
        if self._blob is None:
            raise OptionError("Call setInput before forward")
        return self._run(self._runner((self._blob.shape[3], self._blob.shape[2])), self._blob, indices, nms)

    def outputs_on_gpu(self, names: Iterable[str], pixels: np.ndarray, size: Size) -> tuple[np.ndarray, ...] | None:
        """What `outputs` gives, with no NMS, for the blob of these pixels over 255. None unless a GPU can resize."""
        indices = self._output_indices(names)
        if not self.is_detector or pixels.dtype != np.uint8 or pixels.shape[2:] != (self.input_shape.channels,):
            return None
        runner = self._runner(size)
        if runner.engine.gpu_index is None:
            return None
        return self._run(runner, [Frame(pixels, Placement(*size))], indices, nms=False)

    def _output_indices(self, names: Iterable[str]) -> list[int]:
        known = self.getUnconnectedOutLayersNames()
        wanted = list(names)
        for name in wanted:
            if name not in known:
                hint = suggestion(str(name), known) if self.getLayerId(name) < 0 else ""
                raise OptionError(f"forward gives only the outputs, {', '.join(known)}, and not {name!r}.{hint}")
        return [known.index(name) for name in wanted]

    def _run(self, runner: Runner, inputs: Any, indices: list[int], nms: bool) -> tuple[np.ndarray, ...]:
        start = time.perf_counter_ns()
        found = (
            self._head_rows(runner, inputs, indices, nms) if self.is_detector else self._maps(runner, inputs, indices)
        )
        self._nanoseconds = time.perf_counter_ns() - start
        return tuple(found)

    def _maps(self, runner: Runner, blob: np.ndarray, indices: list[int]) -> list[np.ndarray]:
        (maps,) = runner.forward(blob)
        flat = maps.shape[2:] == (1, 1) and any(section.name == "connected" for section in self._cfg.layers)
        return [maps.reshape(len(maps), -1) if flat else maps] * len(indices)

    def _head_rows(self, runner: Runner, inputs: Any, indices: list[int], nms: bool) -> list[np.ndarray]:
        least = min(each.threshold for each in self._filters)
        with runner.in_use():
            tables = runner.engine.box_tables(inputs, least)
        bounds = list(accumulate(box_counts(runner.graph), initial=0))
        found = []
        for index in indices:
            threshold, limit = self._filters[index]
            images = [table[bounds[index] : bounds[index + 1]] for table in tables]
            for rows in images:
                scores = rows[:, SCORES]
                if threshold > least:
                    scores[scores <= threshold] = 0
                if nms and limit > 0:
                    scores[suppressed(rows[:, :4], scores, limit)] = 0
            found.append(np.stack(images) if len(images) > 1 else images[0])
        return found

    def _runner(self, size: Size) -> Runner:
        if self._arrays is None:
            raise ModelError(f"{self._name} was read without its weights, so it cannot run")
        if (runner := self._runners.pop(size, None)) is None:
            graph = replace(build_network(self._cfg, self._arrays, size=size).graph, preprocessing=_OPENCV_RESIZE)
            if len(self._runners) == _SIZES_KEPT:
                self._runners.pop(next(iter(self._runners))).close()
            device, precision = _device_and_precision(self._target)
            runner = runner_of_graph(graph, self._name, device=device, precision=precision)
            log.info("%s: %dx%d on %s in %s", self._name, *size, device, precision)
        self._runners[size] = runner
        return runner


def per_channel(scalar: Any, channels: int) -> np.ndarray:
    """OpenCV's Scalar, in which the numbers that are left out are 0, in a shape that fits a blob."""
    return np.append(scalar, np.zeros(channels))[:channels, None, None].astype(np.float32)


def _device_and_precision(target: int | None) -> tuple[str, str]:
    device = "cpu" if target in (DNN_TARGET_CPU, _CPU_FP16) else choose_device("auto")
    if device == "cpu":
        if target in (DNN_TARGET_CUDA, DNN_TARGET_CUDA_FP16):
            log.warning("A CUDA target is set, but no GPU can be used. As OpenCV does, this runs on the CPU.")
        return device, "fp32"
    if target is None:
        return device, choose_precision(None)
    return device, "fp16" if target in (DNN_TARGET_CUDA_FP16, _OPENCL_FP16) else "fp32"
