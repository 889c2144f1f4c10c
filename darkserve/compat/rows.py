"""NMS on the scores of a table of boxes, as Darknet and OpenCV do it."""

import numpy as np

from darkserve.engines.nms import suppress


@np.errstate(over="ignore", invalid="ignore")
def suppressed(boxes: np.ndarray, scores: np.ndarray, limit: float) -> tuple[np.ndarray, np.ndarray]:
    """The row and column of each score that NMS by plain IoU removes. Each column of `scores` stands alone."""
    rows, columns = np.nonzero(scores)
    order = np.argsort(-scores[rows, columns], kind="stable")
    lost = np.delete(order, suppress(boxes[rows[order]], columns[order], limit, None, len(order)))
    return rows[lost], columns[lost]
