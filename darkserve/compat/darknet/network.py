"""libdarknet's network calls: load, predict, and then ask for the boxes."""

import ctypes
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np

from darkserve.compat.darknet.boxes import DETECTION, DETNUMPAIR, detections_of
from darkserve.compat.darknet.images import IMAGE, floats_at, pixels_of, resized
from darkserve.engines.box_table import OBJECTNESS, SCORES, box_table
from darkserve.engines.choose import choose_device
from darkserve.engines.postprocess import to_image
from darkserve.errors import DarkserveError, ImageError, ModelError, OptionError
from darkserve.formats.darknet.network import read_network
from darkserve.formats.loader import runner_of_graph
from darkserve.formats.locate import AnyPath, as_path, model_name, refuse_data_file
from darkserve.model import Model
from darkserve.options import parse_count
from darkserve.runtime.placement import letterboxed

_gpu_index: int | None = None


class Network:
    """What stands for libdarknet's pointer. As there, it remembers its last prediction."""

    def __init__(self, cfg: AnyPath, weights: AnyPath, batch: int) -> None:
        if not weights:
            raise ModelError("The network needs its weights file")
        refuse_data_file(as_path(cfg), "a cfg")
        refuse_data_file(as_path(weights), "weights")
        graph = read_network(as_path(cfg), as_path(weights)).graph
        if graph.detector:  # darknet.py ignores the cfg's letter_box and nms_kind
            graph = replace(graph, detector=replace(graph.detector, letterbox=False, distance_power=None))
        self.batch = batch
        self.runner = runner_of_graph(graph, model_name(as_path(cfg)), device=_device())
        self.model = Model(self.runner)
        self.skipped_classes: set[int] = set()
        self.outputs: Callable[[], list[np.ndarray]] | None = None

    def __repr__(self) -> str:
        return f"<darknet network on {self.model!r}>"

    def take(self, image: IMAGE, letterbox: bool) -> np.ndarray:
        """Makes the image the last prediction, which is worked out only when `outputs` is called. Gives its pixels."""
        pixels = pixels_of(image)
        channels = self.runner.channels
        if pixels.shape[2] < channels:
            raise ImageError(f"The network takes {channels} channels, and the image has {pixels.shape[2]}")
        pixels = pixels[..., :channels]  # as in Darknet, a grey network reads the first plane
        self.outputs = cache(partial(_forward, self.model, pixels, letterbox))
        return pixels

    def take_planes(self, data: Any, count: int) -> None:
        planes = floats_at(data, (count, *self.runner.graph.input_shape))
        self.outputs = partial(list, self.model.forward(planes))

    def last(self) -> list[np.ndarray]:
        if self.outputs is None:
            raise DarkserveError("The network has no prediction: it was freed, or predict_image was not called")
        return self.outputs()

    def last_layer(self) -> Any:
        """A ctypes array of floats; None for a detector."""
        outputs = self.last()
        return None if self.runner.graph.detector else np.ctypeslib.as_ctypes(outputs[-1].ravel())

    def boxes(
        self, index: int, w: int, h: int, thresh: float, hier: float, map: Any, relative: int, letter: int
    ) -> list[DETECTION]:
        self.runner.require("detect")
        graph = self.runner.graph
        size = parse_count("w", w), parse_count("h", h)
        if map:
            raise OptionError("map must be None. For a WordTree's map, use darkserve.load(..., class_map=FILE)")
        rows = box_table(graph, [output[index] for output in self.last()], thresh, hier)
        rows = rows[rows[:, OBJECTNESS] > thresh]
        rows[:, SCORES][:, list(self.skipped_classes)] = 0
        if letter:
            rows[:, :4] = to_image(rows[:, :4], letterboxed(size, self.runner.input_size), graph)
        if not relative:
            rows[:, :4] *= np.array(size * 2, np.float32)
        return detections_of(rows)


def _forward(model: Model, pixels: np.ndarray, letterbox: bool) -> list[np.ndarray]:
    return model.forward(resized(pixels, *model.input_size, letterbox)[None])


def _device() -> str:
    if _gpu_index is None:
        return "auto"
    return "cpu" if _gpu_index < 0 or choose_device("auto") == "cpu" else f"cuda:{_gpu_index}"


def checked(net: Any) -> Network:
    """hank-ai's `load_network` gives the network alone, so its programs pass on the whole of our tuple."""
    if isinstance(net, tuple) and net:
        net = net[0]
    if not isinstance(net, Network):
        raise OptionError(f"This takes a network, from load_network or load_net_custom, not a {type(net).__name__}")
    return net


def set_gpu(index: int) -> None:
    """The GPU of the networks that are loaded next; below 0, the CPU. With no GPU it does nothing, as in Darknet."""
    global _gpu_index
    _gpu_index = int(index)


def init_cpu() -> None:
    """The CPU needs no preparing."""


def load_net(cfg: AnyPath, weights: AnyPath, clear: int = 0) -> Network:
    return Network(cfg, weights, 1)


def load_net_custom(cfg: AnyPath, weights: AnyPath, clear: int = 0, batch: int = 1) -> Network:
    """`batch` is the number of images that `network_predict` reads. `clear` concerns training alone."""
    return Network(cfg, weights, parse_count("batch", batch, least=0) or 1)


def free_network_ptr(net: Network) -> None:
    net = checked(net)
    net.model.close()
    net.outputs = None


def network_width(net: Network) -> int:
    return checked(net).model.input_size[0]


def network_height(net: Network) -> int:
    return checked(net).model.input_size[1]


def network_dimensions(net: Network, *places: Any) -> tuple[int, int, int]:
    """Width, height and channels. They are also stored at the three `places`, if those are given."""
    dimensions = network_width(net), network_height(net), checked(net).runner.channels
    for place, value in zip(places, dimensions, strict=False):
        _store(place, value)
    return dimensions


def add_skipped_class(net: Network, class_id: int) -> None:
    """Leave this class out of the detections."""
    net = checked(net)
    classes = len(net.runner.labels.names)
    if parse_count("class_id", class_id, least=0) >= classes:
        raise OptionError(f"There is no class {class_id}, since the network has {classes} classes")
    net.skipped_classes.add(int(class_id))


def del_skipped_class(net: Network, class_id: int) -> None:
    checked(net).skipped_classes.discard(class_id)


def clear_skipped_classes(net: Network) -> None:
    checked(net).skipped_classes.clear()


def reset_rnn(net: Network) -> None:
    """No network that loads has a state to reset."""
    checked(net)


def predict_image(net: Network, image: IMAGE) -> Any:
    """Run the image, stretched. Gives a classifier's scores; for a detector, call `get_network_boxes` next."""
    net = checked(net)
    net.take(image, letterbox=False)
    return net.last_layer()


def predict_image_letterbox(net: Network, image: IMAGE) -> Any:
    net = checked(net)
    net.take(image, letterbox=True)
    return net.last_layer()


def network_predict(net: Network, data: Any) -> Any:
    """Run a batch of planes that have the network's size."""
    net = checked(net)
    net.take_planes(data, net.batch)
    return net.last_layer()


def get_network_boxes(
    net: Network, w: int, h: int, thresh: float, hier: float, map: Any, relative: int, num: Any, letter: int = 0
) -> list[DETECTION]:
    """The last prediction's candidates, for an image of `w` x `h`. Their count is stored at the pointer `num`."""
    dets = checked(net).boxes(0, w, h, thresh, hier, map, relative, letter)
    if num is not None:
        _store(num, len(dets))
    return dets


def _store(place: Any, value: int) -> None:
    """As C does with an argument of the type `int *`."""
    ctypes.memmove(ctypes.POINTER(ctypes.c_int).from_param(place), bytes(ctypes.c_int(value)), 4)


def network_predict_batch(
    net: Network,
    image: IMAGE,
    batch_size: int,
    w: int,
    h: int,
    thresh: float,
    hier: float,
    map: Any,
    relative: int,
    letter: int,
) -> list[DETNUMPAIR]:
    """`image.data` holds `batch_size` images of the network's size, whatever `image.w` and `image.h` say."""
    net = checked(net)
    net.take_planes(getattr(image, "data", None), parse_count("batch_size", batch_size))
    found = [net.boxes(index, w, h, thresh, hier, map, relative, letter) for index in range(batch_size)]
    return [DETNUMPAIR(len(dets), dets) for dets in found]
