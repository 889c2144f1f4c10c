"""darknet.py, without libdarknet.so: `from darkserve.compat import darknet` replaces `import darknet`."""

import ctypes as ct
from types import SimpleNamespace
from typing import Any

from darkserve.compat.darknet.boxes import (
    BOX,
    DETECTION,
    DETNUMPAIR,
    do_nms_obj,
    do_nms_sort,
    free_batch_detections,
    free_detections,
    non_max_suppression_fast,
    remove_negatives,
    remove_negatives_faster,
)
from darkserve.compat.darknet.detecting import classify, decode_detection, detect, detect_image, load_network
from darkserve.compat.darknet.images import (
    IMAGE,
    array_to_image,
    c_array,
    copy_image_from_bytes,
    free_image,
    letterbox_image,
    load_image,
    make_image,
    rgbgr_image,
)
from darkserve.compat.darknet.logs import (
    set_output_stream,
    set_verbose,
    show_version_info,
    version_short,
    version_string,
)
from darkserve.compat.darknet.metadata import METADATA, load_meta
from darkserve.compat.darknet.network import (
    add_skipped_class,
    clear_skipped_classes,
    del_skipped_class,
    free_network_ptr,
    get_network_boxes,
    init_cpu,
    load_net,
    load_net_custom,
    network_dimensions,
    network_height,
    network_predict,
    network_predict_batch,
    network_width,
    predict_image,
    predict_image_letterbox,
    reset_rnn,
    set_gpu,
)
from darkserve.compat.darknet.perform import loaded_globals, performDetect
from darkserve.compat.darknet.showing import bbox2points, class_colors, draw_boxes, print_detections

# Programs reach ctypes through darknet.py, as in `darknet.POINTER(darknet.c_float)`.
_CTYPES = [name for name in dir(ct) if not name.startswith("_")]

FloatPtr = ct.POINTER(ct.c_float)
IntPtr = ct.POINTER(ct.c_int)
predict = network_predict
lib = SimpleNamespace(network_width=network_width, network_height=network_height)

__all__ = [
    "BOX",
    "DETECTION",
    "DETNUMPAIR",
    "IMAGE",
    "METADATA",
    "FloatPtr",
    "IntPtr",
    "add_skipped_class",
    "array_to_image",
    "bbox2points",
    "c_array",
    "class_colors",
    "classify",
    "clear_skipped_classes",
    "copy_image_from_bytes",
    "ct",
    "decode_detection",
    "del_skipped_class",
    "detect",
    "detect_image",
    "do_nms_obj",
    "do_nms_sort",
    "draw_boxes",
    "free_batch_detections",
    "free_detections",
    "free_image",
    "free_network_ptr",
    "get_network_boxes",
    "init_cpu",
    "letterbox_image",
    "lib",
    "load_image",
    "load_meta",
    "load_net",
    "load_net_custom",
    "load_network",
    "make_image",
    "network_dimensions",
    "network_height",
    "network_predict",
    "network_predict_batch",
    "network_width",
    "non_max_suppression_fast",
    "performDetect",
    "predict",
    "predict_image",
    "predict_image_letterbox",
    "print_detections",
    "remove_negatives",
    "remove_negatives_faster",
    "reset_rnn",
    "rgbgr_image",
    "set_gpu",
    "set_output_stream",
    "set_verbose",
    "show_version_info",
    "version_short",
    "version_string",
]
__all__ += _CTYPES


def __getattr__(name: str) -> Any:
    if name in _CTYPES:
        return getattr(ct, name)
    if name in loaded_globals():
        return loaded_globals()[name]
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
