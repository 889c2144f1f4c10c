"""From the device and precision that were asked for to an engine."""

import logging
import os
import re
import reprlib
from typing import cast, get_args

from darkserve.engines.engine import Engine, Precision
from darkserve.errors import DeviceError, ModelError, OptionError
from darkserve.graph.graph import Graph

log = logging.getLogger(__name__)

FORKED = (
    "This process was forked from one that had already used the GPU, and CUDA does not survive a fork. "
    "Load models only after the fork, or start processes with multiprocessing's spawn method"
)

_gpu_process: int | None = None  # the id of the process that first opened an engine on a GPU


def choose_precision(asked: str | None, default: str | None = None) -> Precision:
    """What was asked for; else fp16 under CUDNN_HALF=1; else the model's own default; else fp32."""
    half = os.environ.get("CUDNN_HALF", "").strip().lower() in ("1", "true", "yes", "on")
    precision = str(asked or ("fp16" if half else default) or "fp32").strip().lower()
    if precision not in get_args(Precision):
        raise OptionError(f"precision must be fp32, fp16 or int8, not {reprlib.repr(precision)}")
    return cast(Precision, precision)


def require_calibration(graph: Graph, precision: str | None, name: str = "this model") -> None:
    if precision == "int8" and not graph.calibration:
        raise ModelError(
            f"int8 needs scales measured on typical images, and {name} has none. Make a file that has them: "
            "darkserve quantize MODEL --calibrate DIR -o model.safetensors"
        )


def choose_device(asked: str) -> str:
    """`cuda:N`, `cpu` or `reference`."""
    device = str(asked).strip().lower()
    if device in ("cpu", "reference"):
        return device
    named = re.fullmatch(r"cuda(?::([0-9]{1,4}))?", device)
    if not named and device != "auto":
        raise OptionError(f"device must be auto, cuda, cuda:N, cpu or reference, not {reprlib.repr(asked)}")
    if not named and not _has_nvidia_driver():
        return "cpu"
    if _gpu_process not in (None, os.getpid()):
        raise DeviceError(FORKED)
    index = int(named[1] or 0) if named else 0
    reason = _unavailable_reason(index)
    if not reason:
        return f"cuda:{index}"
    if named:
        raise DeviceError(f"Cannot use cuda:{index}. {reason}")
    log.warning("Running on the CPU, though this machine has an NVIDIA driver. %s", reason)
    return "cpu"


def is_gpu(device: str) -> bool:
    """Of a device's name, where there is no engine to ask."""
    return device.startswith("cuda:")


def gpu_index(device: str) -> int:
    return int(device.removeprefix("cuda:"))


def free_gpu_bytes(index: int) -> int:
    from darkserve.engines import cuda

    with cuda.using(index) as free:
        return free


def open_engine(graph: Graph, device: str, precision: Precision) -> Engine:
    """`device` is one that `choose_device` gave. A back end is imported only when it is used."""
    global _gpu_process
    require_calibration(graph, precision)
    if is_gpu(device):
        from darkserve.engines import cuda

        _gpu_process = os.getpid()
        return cuda.open_engine(graph, precision, gpu_index(device))
    if precision != "fp32":
        log.warning("Without a GPU, %s shows the effect of rounding but brings no speed", precision)
    if device == "reference":
        from darkserve.engines.reference import ReferenceEngine

        return ReferenceEngine(graph, precision)
    from darkserve.engines.cpu import CpuEngine

    return CpuEngine(graph, precision)


def _has_nvidia_driver() -> bool:
    from darkserve.engines.cuda import driver_library

    return driver_library() is not None


def _unavailable_reason(index: int) -> str | None:
    from darkserve.engines.cuda import unavailable_reason

    return unavailable_reason(index)
