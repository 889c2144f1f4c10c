"""The way to OpenCV, which is imported only when it is needed."""

import sys
from typing import Any

_replaced: dict[str, Any] = {}


def opencv(name: str) -> Any:
    """OpenCV's own `cv2.dnn.NAME`, also after `replace_in_opencv`."""
    import cv2

    return _replaced.get(name) or getattr(cv2.dnn, name)


def as_array(value: Any) -> Any:
    """The array that a `cv2.UMat` holds. Anything else stays as it is."""
    cv2 = sys.modules.get("cv2")  # a program that has a UMat has imported it
    return value.get() if cv2 and isinstance(value, cv2.UMat) else value


def replace_in_opencv(**ours: Any) -> None:
    import cv2

    for name, value in ours.items():
        _replaced.setdefault(name, getattr(cv2.dnn, name, None))
        setattr(cv2.dnn, name, value)
        if isinstance(value, type):  # a class has a second name
            setattr(cv2, f"dnn_{name}", value)
