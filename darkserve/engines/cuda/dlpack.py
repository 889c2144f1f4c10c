"""Another library's array on a GPU, as pixels that stay there."""

from functools import partial
from typing import Any

import cupy
import numpy as np

from darkserve.engines.cuda import driver
from darkserve.engines.engine import DevicePixels
from darkserve.errors import ImageError


def device_pixels(source: object, reverse_channels: bool = False) -> DevicePixels:
    """`source` is a uint8 array on a GPU, with DLPack. It must not change while the pixels are in use."""
    try:
        array = source if isinstance(source, cupy.ndarray) else cupy.from_dlpack(source)
        device = array.device
        with device:  # the maker's work is ordered before this stream, and before none of ours
            cupy.cuda.get_current_stream().synchronize()
    except Exception:
        with driver.our_errors():  # not around the calls, where it would take as long as they do
            raise
    shape = array.shape
    if array.dtype.char != "B" or len(shape) != 3 or 0 in shape:
        raise ImageError(f"An array on a GPU must be (height, width, channels) uint8, not {shape} {array.dtype}")
    array = array[..., ::-1] if reverse_channels else array
    return DevicePixels(device.id, array.data.ptr, shape, array.strides, partial(_download, array))


def _download(array: Any) -> np.ndarray:
    """As its bytes lie. To gather them on the device, CuPy would need CUDA's headers."""
    reaches = [(length - 1) * stride for length, stride in zip(array.shape, array.strides, strict=True)]
    before, data = -sum(min(reach, 0) for reach in reaches), np.empty(sum(map(abs, reaches)) + 1, np.uint8)
    with driver.our_errors(), array.device:
        driver.copy(data.ctypes.data, array.data.ptr - before, data.size, stream := driver.new_stream())
        stream.synchronize()
    return np.ndarray(array.shape, np.uint8, data, before, array.strides)
