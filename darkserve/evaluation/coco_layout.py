"""COCO's instances JSON."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic import BaseModel, FiniteFloat, TypeAdapter, ValidationError

from darkserve.evaluation.classes import match_classes
from darkserve.evaluation.dataset import Dataset, DatasetError, Kind, Sample, refuse
from darkserve.evaluation.image_lists import find_images
from darkserve.runtime.labels import Labels

_POLYGONS = TypeAdapter(list[list[FiniteFloat]])


class _Image(BaseModel):
    id: int | str
    file_name: str
    width: int | None = None
    height: int | None = None


class _Annotation(BaseModel):
    image_id: int | str
    category_id: int
    bbox: list[FiniteFloat] | None = None
    segmentation: Any = None  # read only where there is no box
    iscrowd: bool | None = False


class _Category(BaseModel, coerce_numbers_to_str=True):
    id: int
    name: str = ""
    supercategory: str | None = None


class _Instances(BaseModel):
    images: list[_Image]
    annotations: list[_Annotation] = []
    categories: list[_Category] = []


def read_coco(path: Path, labels: Labels, first: Path | None) -> Dataset:
    instances = _parse(path)
    problems = []
    if len({category.id for category in instances.categories}) < len(instances.categories):
        raise DatasetError(f"{path}: two categories have the same id")
    used = {annotation.category_id for annotation in instances.annotations}
    names = _class_names(instances.categories, used, labels)
    classes = match_classes(names, used, labels, path) if names else dict(enumerate(range(len(labels.names))))
    listed = [image.file_name for image in instances.images]
    files = find_images(listed, path, first, _homes(path), lambda _: str(path))
    samples: dict[str, Sample] = {}
    for image, file in zip(instances.images, files, strict=True):
        if str(image.id) in samples:
            problems.append(f"{path}: two images have the id {image.id!r}")
        size = (image.width, image.height) if image.width and image.height else None
        samples[str(image.id)] = Sample(file, image.id, labelled_size=size)
    for number, annotation in enumerate(instances.annotations):
        place = f"{path}, annotations[{number}]"
        corners = _corners(annotation)
        sample = samples.get(str(annotation.image_id))
        if sample is None:
            problems.append(f"{place}: no image has the id {annotation.image_id!r}")
        elif annotation.category_id not in names:
            problems.append(f"{place}: no category has the id {annotation.category_id}")
        elif corners is None:
            problems.append(f"{place} bbox: expected left, top, width and height, with no negative size, or a polygon")
        else:
            sample.rows.append((classes[annotation.category_id], Kind(bool(annotation.iscrowd)), *corners))
    refuse(problems)
    category_ids = {classes[id]: id for id in sorted(classes, key=lambda id: id in used)}  # of namesakes, the used one
    return Dataset(list(samples.values()), relative=False, category_ids=category_ids, files=[path])


def _class_names(categories: list[_Category], used: set[int], labels: Labels) -> dict[int, str]:
    """By id, less an unused category 0 that is no class: Roboflow's parent of all the others, or a background."""
    names = {category.id: category.name for category in sorted(categories, key=lambda category: category.id)}
    if 0 in names and 0 not in used:
        is_parent = {category.supercategory for category in categories if category.id} == {names[0]}
        is_label = names[0] in labels.names and list(names.values()).count(names[0]) == 1
        if not (is_label and labels.named) and (is_parent or len(names) == len(labels.names) + 1):
            del names[0]
    return names


def _homes(path: Path) -> list[Path]:
    """Where exports keep the images. COCO and CVAT have annotations/instances_SPLIT.json."""
    folder = path.absolute().parent
    split = path.stem.rpartition("_")[2]
    homes = [folder / "images", folder / "data"]
    for top in [folder, *[folder.parent] * (folder.name.lower() == "annotations")]:
        homes += [top / "images" / split, top / split, top / "images"]
    return homes


def _corners(annotation: _Annotation) -> tuple[float, float, float, float] | None:
    if annotation.bbox and len(annotation.bbox) == 4:
        left, top, width, height = annotation.bbox
        return None if min(width, height) < 0 else (left, top, left + width, top + height)
    with suppress(ValidationError):
        values = [value for polygon in _POLYGONS.validate_python(annotation.segmentation) for value in polygon]
        if not annotation.bbox and len(values) >= 6 and len(values) % 2 == 0:
            return min(values[::2]), min(values[1::2]), max(values[::2]), max(values[1::2])
    return None


def _parse(path: Path) -> _Instances:
    try:
        return _Instances.model_validate_json(path.read_text("utf-8-sig"))
    except UnicodeDecodeError:
        raise DatasetError(f"{path}: the text is not UTF-8. Save the file as UTF-8.") from None
    except ValidationError as error:
        first = error.errors()[0]
        place = "".join(f"[{part}]" if isinstance(part, int) else f" {part}" for part in first["loc"])
        raise DatasetError(
            f"{path} is not COCO's JSON of images, annotations and categories:{place and place + ':'} {first['msg']}"
        ) from None
