"""darknet.py's high-level calls, in today's form and in that of before May 2020, which takes a METADATA."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from darkserve.compat.darknet.boxes import Prediction, check_names, do_nms_sort, remove_negatives
from darkserve.compat.darknet.images import IMAGE, load_image
from darkserve.compat.darknet.metadata import METADATA, load_meta
from darkserve.compat.darknet.network import Network, checked, load_net_custom, predict_image
from darkserve.compat.darknet.showing import Colours, class_colors
from darkserve.formats.locate import AnyPath


def load_network(
    config_file: AnyPath, data_file: AnyPath, weights: AnyPath, batch_size: int = 1
) -> tuple[Network, list[str], Colours]:
    """The network, its class names, and a random colour for each."""
    network = load_net_custom(config_file, weights, 0, batch_size)
    names = [name.decode() for name in load_meta(data_file).names]
    return network, names, class_colors(names)


def detect_image(
    network: Network,
    class_names: Sequence[str] | METADATA,
    image: IMAGE,
    thresh: float = 0.5,
    hier_thresh: float = 0.5,
    nms: float | None = 0.45,
    debug: bool = False,
    *,
    letterbox: bool = False,
) -> list[Prediction]:
    """Each object's label, its confidence in percent as text, and its centre and size in pixels, sorted by that text.

    With a METADATA for `class_names`, labels are bytes, confidences are fractions, and the best comes first.
    letterbox: keep the image's aspect ratio, as pjreddie's Darknet does.
    """
    names = class_names.labels if isinstance(class_names, METADATA) else class_names
    found = _predictions(checked(network), names, image, thresh, hier_thresh, nms or 0, letterbox)
    if isinstance(class_names, METADATA):
        return sorted(found, key=lambda one: -one[1])
    return sorted(decode_detection(found), key=lambda one: one[1])


def detect(
    net: Network,
    meta: METADATA,
    image: AnyPath,
    thresh: float = 0.5,
    hier_thresh: float = 0.5,
    nms: float | None = 0.45,
    debug: bool = False,
    *,
    letterbox: bool = False,
) -> list[Prediction]:
    """`detect_image` for a file."""
    return detect_image(net, meta, load_image(image), thresh, hier_thresh, nms, letterbox=letterbox)


def classify(net: Network, meta: METADATA, im: IMAGE) -> list[tuple[Any, float]]:
    """Every class and its score, best first."""
    checked(net).runner.require("classify")
    scores = predict_image(net, im)
    check_names(meta.classes, len(scores))
    return sorted(zip(meta.labels, scores, strict=False), key=lambda pair: -pair[1])


def decode_detection(detections: Iterable[Prediction]) -> list[Prediction]:
    return [(str(label), str(round(100 * score, 2)), box) for label, score, box in detections]


def _predictions(
    network: Network, names: Sequence[Any], image: IMAGE, thresh: float, hier_thresh: float, nms: float, letterbox: bool
) -> list[Prediction]:
    network.runner.require("detect")
    check_names(len(names), len(network.runner.labels.names))
    pixels = network.take(image, letterbox)
    if pixels.dtype == np.uint8:  # all on the device, unless there are more boxes than that path gives
        found = network.model.detect(pixels, threshold=thresh, hier_thresh=hier_thresh, nms=nms, letterbox=letterbox)
        if not found.truncated:
            boxes = (found.relative_boxes * np.array(found.image_size * 2, np.float32)).tolist()
            rows = zip(found.class_ids.tolist(), found.scores.tolist(), boxes, strict=True)
            wanted = [row for row in rows if row[0] < len(names) and row[0] not in network.skipped_classes]
            return [(names[class_id], score, tuple(box)) for class_id, score, box in wanted]
    dets = network.boxes(0, image.w, image.h, thresh, hier_thresh, None, 0, letterbox)
    if nms:
        do_nms_sort(dets, len(dets), len(names), nms)
    return remove_negatives(dets, names, len(dets))
