"""Where an image lies on a network's input."""

import numpy as np

from darkserve.engines.engine import Placement
from darkserve.graph.preprocessing import DARKNET, Preprocessing
from darkserve.media.image import Size


def stretched(network: Size) -> Placement:
    return Placement(*network)


def letterboxed(image: Size, network: Size, rules: Preprocessing = DARKNET) -> Placement:
    """The whole image at its own aspect ratio."""
    if rules.placement == "darknet":
        return _centred(_darknet_size(image, network), network)
    scale = min(network[0] / image[0], network[1] / image[1])
    to_whole = round if rules.placement == "centre" else int
    width = max(1, to_whole(image[0] * scale))
    height = max(1, to_whole(image[1] * scale))
    return _centred((width, height), network) if rules.placement == "centre" else Placement(width, height)


def unscaled(image: Size, network: Size, repeat_edges: bool) -> Placement:
    """An image that is no larger than the network, in its middle."""
    return _centred(image, network)._replace(repeat_edges=repeat_edges)


def _centred(size: Size, network: Size) -> Placement:
    return Placement(*size, (network[0] - size[0]) // 2, (network[1] - size[1]) // 2)


def _darknet_size(image: Size, network: Size) -> Size:
    width, height = network
    if np.float32(width) / image[0] < np.float32(height) / image[1]:
        height = max(1, image[1] * width // image[0])
    else:
        width = min(width, max(1, image[0] * height // image[1]))
    return width, height


def centre_cropped(image: Size, network: Size) -> Placement:
    """A classifier's view: the shorter side becomes the network's width, and the middle is taken."""
    width, height = (side * network[0] // min(image) for side in image)
    return Placement(width, height, int((network[0] - width) / 2), int((network[1] - height) / 2), repeat_edges=True)
