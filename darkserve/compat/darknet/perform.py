"""`performDetect` of the darknet.py from before July 2020: from the paths of a model and an image to the objects."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageDraw

from darkserve.compat.darknet.boxes import Prediction
from darkserve.compat.darknet.detecting import detect
from darkserve.compat.darknet.metadata import TextMetadata, load_meta
from darkserve.compat.darknet.network import Network, load_net_custom
from darkserve.compat.darknet.showing import bbox2points
from darkserve.errors import OptionError
from darkserve.formats.locate import AnyPath, as_path
from darkserve.media.decode import decode
from darkserve.system.terminal import printable


class _MissingPathError(OptionError, ValueError):
    """Programs catch the original's ValueError."""


class _Loaded(NamedTuple):
    paths: tuple[Path, ...]
    network: Network
    meta: TextMetadata


_loaded: _Loaded | None = None


def loaded_globals() -> dict[str, Any]:
    """The module's variables that `performDetect` sets."""
    if not _loaded:
        return dict.fromkeys(("netMain", "metaMain", "altNames"))
    return {"netMain": _loaded.network, "metaMain": _loaded.meta, "altNames": _loaded.meta.labels}


def performDetect(
    imagePath: AnyPath = "data/dog.jpg",
    thresh: float = 0.25,
    configPath: AnyPath = "./cfg/yolov4.cfg",
    weightPath: AnyPath = "yolov4.weights",
    metaPath: AnyPath = "./cfg/coco.data",
    showImage: bool = True,
    makeImageOnly: bool = False,
    initOnly: bool = False,
) -> list[Prediction] | dict[str, Any] | None:
    """Each object's label, score, and centre and size in pixels, best first. The model stays loaded for the next call.

    showImage: gives those as `detections`, beside the drawn `image` and a `caption`. It also opens a viewer, unless
        `makeImageOnly`.
    """
    global _loaded
    paths = tuple(_existing(path).absolute() for path in (configPath, weightPath, metaPath))
    if not _loaded or _loaded.paths != paths:
        _loaded = _Loaded(paths, load_net_custom(configPath, weightPath), TextMetadata(*load_meta(metaPath)))
    if initOnly:
        print("Initialized detector")
        return None
    found = detect(_loaded.network, _loaded.meta, _existing(imagePath), thresh)
    if not showImage:
        return found
    captions = [f"{label}: {round(100 * score):.1f}%" for label, score, _ in found]
    print(f"*** {len(found)} Results, color coded by confidence ***", *map(printable, captions), sep="\n")
    image = _drawn(imagePath, found)
    if not makeImageOnly:
        image.show()
    return {"detections": found, "image": np.array(image), "caption": "\n<br/>".join(captions)}


def _existing(given: AnyPath) -> Path:
    path = as_path(given)
    if not path.exists():
        raise _MissingPathError(f"{path.absolute()} does not exist")
    return path


def _drawn(path: AnyPath, found: list[Prediction]) -> Image.Image:
    """A box's colour goes from red to green with its score."""
    image = Image.fromarray(decode(as_path(path)))
    pen = ImageDraw.Draw(image)
    for _, score, (x, y, width, height) in reversed(found):
        green = round(255 * score**2)
        pen.rectangle(bbox2points((x, y, abs(width), abs(height))), outline=(255 - green, green, 0), width=3)
    return image
