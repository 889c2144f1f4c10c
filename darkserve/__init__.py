"""Darknet (YOLO) models, served from their own .cfg and .weights files.

The names here are the public interface. So are `compat.darknet` and `compat.dnn`. The other submodules are internal.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from darkserve.system.resources import limit_blas_threads

limit_blas_threads()  # before anything imports NumPy

from darkserve.errors import (
    DarkserveError,
    DeviceError,
    ImageError,
    ImageTooLargeError,
    ModelError,
    OptionError,
    WrongTaskError,
)
from darkserve.model import Model, load
from darkserve.results import Classification, Detection, Detections, StreamFrame
from darkserve.streams.frame_stream import FrameStream

if TYPE_CHECKING:
    from darkserve.api.app import create_app
    from darkserve.evaluation.evaluate import Evaluation, evaluate

__all__ = [
    "Classification",
    "DarkserveError",
    "Detection",
    "Detections",
    "DeviceError",
    "Evaluation",
    "FrameStream",
    "ImageError",
    "ImageTooLargeError",
    "Model",
    "ModelError",
    "OptionError",
    "StreamFrame",
    "WrongTaskError",
    "create_app",
    "evaluate",
    "load",
]

# Few programs need FastAPI or pycocotools, so these names are imported when they are first used.
_ON_DEMAND = {
    "Evaluation": "darkserve.evaluation.evaluate",
    "create_app": "darkserve.api.app",
    "evaluate": "darkserve.evaluation.evaluate",
}


def __getattr__(name: str) -> Any:
    if name not in _ON_DEMAND:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_ON_DEMAND[name]), name)
