"""cv2.dnn.DetectionModel for a Darknet model."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from darkserve.compat.dnn.net import Net, per_channel
from darkserve.compat.dnn.opencv import as_array, opencv
from darkserve.compat.dnn.reading import darknet_files, readNetFromDarknet
from darkserve.engines.box_table import SCORES
from darkserve.errors import ImageError, WrongTaskError

_LARGEST_SIDE = 2**30  # an untrained network's box can be infinite


class DetectionModel:
    """Of a network, or of its two files in either order. For any other format, this makes OpenCV's own."""

    def __new__(cls, model: Any = None, config: Any = None, *, network: Any = None) -> Any:
        source = model if network is None else network
        if isinstance(source, Net) or darknet_files(source, config):
            return super().__new__(cls)
        return opencv("DetectionModel")(*(given for given in (source, config) if given is not None))

    def __init__(self, model: Any = None, config: Any = None, *, network: Any = None) -> None:
        files = darknet_files(model, config)
        self._net: Net = readNetFromDarknet(*files) if files else network or model
        self._names: Sequence[str] = self._net.getUnconnectedOutLayersNames()
        self._across_classes = False
        self.setInputParams()

    def setInputParams(
        self, scale: Any = 1.0, size: Any = None, mean: Any = 0.0, swapRB: bool = False, crop: bool = False
    ) -> None:
        """With no `size`, the cfg's."""
        self._scale, self._size, self._mean, self._swap, self._crop = scale, size, mean, swapRB, crop

    def setInputSize(self, size: Any = None, height: int | None = None, *, width: int | None = None) -> Self:
        """A pair, or a width and a height."""
        self._size = size if height is None else (width or size, height)
        return self

    def setInputScale(self, scale: Any) -> Self:
        self._scale = scale
        return self

    def setInputMean(self, mean: Any) -> Self:
        self._mean = mean
        return self

    def setInputSwapRB(self, swapRB: bool) -> Self:
        self._swap = swapRB
        return self

    def setInputCrop(self, crop: bool) -> Self:
        self._crop = crop
        return self

    def setOutputNames(self, outNames: Sequence[str]) -> Self:
        self._names = outNames
        return self

    def setNmsAcrossClasses(self, value: bool) -> Self:
        self._across_classes = bool(value)
        return self

    def getNmsAcrossClasses(self) -> bool:
        return self._across_classes

    def setPreferableBackend(self, backendId: int) -> Self:
        self._net.setPreferableBackend(backendId)
        return self

    def setPreferableTarget(self, targetId: int) -> Self:
        self._net.setPreferableTarget(targetId)
        return self

    def enableWinograd(self, useWinograd: bool) -> Self:
        self._net.enableWinograd(useWinograd)
        return self

    def predict(self, frame: Any) -> tuple[np.ndarray, ...]:
        """The outputs of `forward`, with no NMS."""
        frame = as_array(frame)
        if not isinstance(frame, np.ndarray) or not frame.size:
            raise ImageError("The frame is empty or not an array. cv2.imread gives None for a file it cannot read.")
        size = self._net.input_shape[:0:-1] if self._size is None else self._size
        if self._only_resizes(frame, size):
            found = self._net.outputs_on_gpu(self._names, frame[..., ::-1] if self._swap else frame, (size[0], size[1]))
            if found is not None:
                return found
        blob = opencv("blobFromImage")(frame, 1.0, size, self._mean, self._swap, self._crop)
        blob *= per_channel(self._scale, blob.shape[1]) if np.size(self._scale) > 1 else np.float32(self._scale)
        self._net.setInput(blob)
        return self._net.outputs(self._names, nms=False)

    def _only_resizes(self, frame: np.ndarray, size: Any) -> bool:
        """Whether the blob is a colour frame, stretched, over 255."""
        usual = frame.shape[2:] == (3,) and all(isinstance(side, int) and side > 0 for side in size)
        plain_scale = isinstance(self._scale, float) and np.float32(self._scale) == np.float32(1 / 255)
        return usual and plain_scale and not self._crop and not np.any(self._mean)

    def detect(self, frame: Any, confThreshold: float = 0.5, nmsThreshold: float = 0.0) -> tuple[Any, Any, Any]:
        """Class ids, scores, and boxes as left, top, width and height; three empty tuples if there are none."""
        if not self._net.is_detector:
            raise WrongTaskError("This network has no detection head. Use predict")
        frame = as_array(frame)
        rows = np.concatenate([_passing(head, confThreshold) for head in self.predict(frame)])
        class_ids, scores = rows[:, SCORES].argmax(axis=1).astype(np.int32), rows[:, SCORES].max(axis=1)
        boxes, kept = _rectangles(rows[:, :4], np.array(frame.shape[1::-1])), list(range(len(rows)))
        if nmsThreshold:
            groups, kept = np.zeros_like(class_ids) if self._across_classes else class_ids, []
            for members in (np.flatnonzero(groups == group) for group in np.unique(groups)):
                survivors = opencv("NMSBoxes")(boxes[members], scores[members], confThreshold, nmsThreshold)
                kept += members[list(np.ravel(survivors))].tolist()
        return (class_ids[kept], scores[kept], boxes[kept]) if kept else ((), (), ())


def _passing(rows: np.ndarray, threshold: float) -> np.ndarray:
    """Those with a score that reaches the threshold. NumPy is several times as slow to find each row's best."""
    scores = rows[:, SCORES]
    return rows[np.unique(np.flatnonzero(scores >= threshold) // scores.shape[1])]


def _rectangles(boxes: np.ndarray, frame: np.ndarray) -> np.ndarray:
    """In whole pixels. As in OpenCV, a box that passes the left or top edge is moved, and not cut."""
    whole = (boxes * np.tile(frame, 2).astype(np.float32)).clip(-_LARGEST_SIDE, _LARGEST_SIDE).astype(np.int32)
    corner = (whole[:, :2] - whole[:, 2:] // 2).clip(0, frame - 1)
    return np.hstack([corner, whole[:, 2:].clip(1, frame - corner)]).astype(np.int32)
