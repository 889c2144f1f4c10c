"""From a DATASET argument to a detector's boxes on all its images."""

import logging
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from darkserve.evaluation.coco_layout import read_coco
from darkserve.evaluation.darknet_layout import read_darknet
from darkserve.evaluation.darknet_order import Listed, Lister
from darkserve.evaluation.dataset import Dataset, DatasetError, refuse
from darkserve.media.decode import decode
from darkserve.media.image import SUFFIXES
from darkserve.media.inputs import Inputs, is_video
from darkserve.results import Detections
from darkserve.runtime.labels import Labels
from darkserve.runtime.runner import Runner
from darkserve.streams.pictures import Skipped
from darkserve.streams.pipeline import Pipeline

log = logging.getLogger(__name__)

_TIMING_SECONDS = 0.3


def check_paths(path: Path, images: Path | None) -> None:
    if not path.exists():
        raise DatasetError(f"{path}: no such file or folder")
    if path.suffix.lower() in SUFFIXES and not path.is_dir():
        raise DatasetError(
            f"{path} is one image. A data set is a COCO .json, a .data file, a data.yaml, a list or a folder"
        )
    if images and not images.is_dir():
        raise DatasetError(f"--images takes a folder, and {images} is none")


def read_dataset(path: Path, labels: Labels, images: Path | None = None) -> Dataset:
    is_coco = path.suffix.lower() == ".json" and not path.is_dir()
    dataset = read_coco(path, labels, images) if is_coco else read_darknet(path, labels, images)
    if not dataset.samples:
        raise DatasetError(f"{path} has no images")
    refuse([f"{sample.image} is a video, not an image" for sample in dataset.samples if is_video(sample.image.name)])
    return dataset


def require_labels(dataset: Dataset, path: Path) -> None:
    if dataset.labelled:
        return
    cure = "Darknet's labels go in a .txt file beside each image."
    exported = next(path.glob("*.json"), None) if path.is_dir() else None
    if exported:
        cure += f" If {exported} holds them in COCO's format, give that file."
    elif path.is_dir() and next(path.rglob("*.xml"), None):
        cure += " XML annotations are not read: export them as YOLO or COCO."
    raise DatasetError(
        f"{path} has no labelled objects to score against. {cure} "
        "Without labels, --compare fp32,fp16 still shows how far the precisions agree."
    )


def detect_all(
    runner: Runner, dataset: Dataset, lister: Lister, advance: Callable[[int], None] = lambda _: None
) -> list[Listed]:
    pipeline = Pipeline[Detections, Listed](runner, lister.options, lambda done: lister.finish(done.result))
    found: list[Listed] = []
    for batch in pipeline.run(Inputs([str(sample.image) for sample in dataset.samples])):
        refuse([item.why for item in batch if isinstance(item, Skipped)])
        found += [item for item in batch if not isinstance(item, Skipped)]
        advance(len(batch))
    check_results(dataset, found)
    return found


def check_results(dataset: Dataset, found: Sequence[Detections]) -> None:
    cut = sum(result.truncated for result in found)
    if cut:
        log.warning("%d of the images gave too many boxes, and only their best are scored", cut)
    refuse(
        [
            "{} measures {}x{} when upright, but its labels are for {}x{}. It was resized or turned since".format(
                sample.image, *result.image_size, *sample.labelled_size
            )
            for sample, result in zip(dataset.samples, found, strict=True)
            if sample.labelled_size and sample.labelled_size != result.image_size
        ]
    )


def images_per_second(runner: Runner, dataset: Dataset, chosen: Mapping[str, Any]) -> float:
    """From decoded images to boxes, once warm. The pass that scores would mostly time the disk and the decoder."""
    options = runner.defaults.updated(chosen).model_copy(update={"classes": None})
    images = [decode(sample.image, runner.channels) for sample in dataset.samples[: runner.engine.best_batch]]
    runner.run(images, options)
    start = time.perf_counter()
    count = 0
    while (seconds := time.perf_counter() - start) < _TIMING_SECONDS:
        count += len(runner.run(images, options))
    return count / seconds
