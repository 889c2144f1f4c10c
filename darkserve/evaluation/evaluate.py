"""`darkserve.evaluate`."""

from typing import Literal

from darkserve.errors import OptionError
from darkserve.evaluation.darknet_order import Lister
from darkserve.evaluation.report import Criteria, Evaluation
from darkserve.evaluation.running import check_paths, detect_all, read_dataset, require_labels
from darkserve.formats.locate import AnyPath, as_path
from darkserve.model import Model


def evaluate(
    model: Model,
    dataset: AnyPath,
    *,
    images: AnyPath | None = None,
    threshold: float = Criteria.threshold,
    iou: float = Criteria.iou,
    points: int = Criteria.points,
    nms: float | None = None,
    letterbox: bool | None = None,
    tile: int | Literal["auto", "off"] | None = None,
) -> Evaluation:
    """Score a detector on a COCO .json, a .data file, a data.yaml, a list of images or a folder.

    images: where to look first for the images. threshold: the score at which TP, FP and FN are counted; AP is always
    taken from 0.005 up. iou: the overlap for those counts and Darknet's mAP. points: the recalls at which that is
    read, or 0 for the whole curve. The rest are as for `Model.detect`.
    """
    if not isinstance(model, Model):
        raise OptionError(f"evaluate takes a model from darkserve.load, not a {type(model).__name__}")
    runner = model._runner
    criteria = Criteria(threshold, iou, points)
    lister = Lister(runner, {"nms": nms, "letterbox": letterbox, "tile": tile})
    source = as_path(dataset)
    folder = as_path(images) if images else None
    check_paths(source, folder)
    labelled = read_dataset(source, runner.labels, folder)
    require_labels(labelled, source)
    return Evaluation(labelled, detect_all(runner, labelled, lister), model.labels, model.precision, criteria)
