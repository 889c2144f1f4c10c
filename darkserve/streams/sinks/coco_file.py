"""The data set of `--out-coco`."""

import hashlib
import json
import os
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

from darkserve.media.signature import DRAWING
from darkserve.results import Detections
from darkserve.streams.sinks.files import PendingFile
from darkserve.system.outputs import Outputs

_ENDING = '\n],\n"licenses": [],\n"info": {{"description": "' + DRAWING + '", "sha256": "{}"}}}}\n'


class CocoFile:
    """It ends with its own checksum: once someone corrects it, it counts as theirs."""

    def __init__(self, path: Path, outputs: Outputs) -> None:
        self._output = outputs.claim("--out-coco", path, _is_unchanged_coco)
        self._folder = Path(os.path.abspath(path)).parent  # noqa: PTH100 (links stay as the user gave them)
        self._images: dict[str, dict[str, Any]] = {}  # by file name
        self._annotation_count = 0
        self._digest = hashlib.sha256()
        self._pending = PendingFile(self._output)

    def write(self, found: Detections, source: str, labels: Sequence[str]) -> list[str]:
        """Returns why it wrote nothing, if so. Category ids are class ids plus 1, since CVAT takes 0 for no label."""
        path = Path(os.path.abspath(source))  # noqa: PTH100
        name = (path.relative_to(self._folder) if path.is_relative_to(self._folder) else path).as_posix()
        if name != name.encode(errors="replace").decode():
            return [f"{source}: left out of {self._output.path}, since JSON cannot hold a name that is not UTF-8"]
        if name in self._images:
            return []
        if not self._images:
            categories = [{"id": k, "name": label, "supercategory": ""} for k, label in enumerate(labels, 1)]
            self._put(f'{{"categories": [\n{_lines(categories)}\n],\n"annotations": [\n')
        image_id = len(self._images) + 1
        width, height = found.image_size
        self._images[name] = {"id": image_id, "file_name": name, "width": width, "height": height}
        annotations = _annotations(found, image_id, self._annotation_count + 1)
        if annotations and self._annotation_count:
            self._put(",\n")
        self._put(_lines(annotations))
        self._annotation_count += len(annotations)
        return []

    def close(self, failed: bool) -> None:
        """After a failed run, the old file stays."""
        with closing(self._pending):
            if self._images and not failed:
                self._put(f'\n],\n"images": [\n{_lines(list(self._images.values()))}')
                self._put(_ENDING.format(self._digest.hexdigest()))
                self._pending.commit()

    def _put(self, text: str) -> None:
        data = text.encode()
        self._digest.update(data)
        self._pending.write(data)


def _annotations(found: Detections, image_id: int, first_id: int) -> list[dict[str, Any]]:
    """Less the boxes that lie wholly outside the image, which trainers reject."""
    annotations: list[dict[str, Any]] = []
    for one in found:
        x1, y1, x2, y2 = (round(value, 2) for value in one.box)
        width = round(abs(x2 - x1), 2)
        height = round(abs(y2 - y1), 2)
        if width and height:
            annotations.append(
                {
                    "id": first_id + len(annotations),
                    "image_id": image_id,
                    "category_id": one.class_id + 1,
                    "bbox": [min(x1, x2), min(y1, y2), width, height],
                    "area": round(width * height, 4),
                    "iscrowd": 0,
                    "segmentation": [],
                    "score": round(one.score, 6),
                }
            )
    return annotations


def _lines(entries: list[dict[str, Any]]) -> str:
    return ",\n".join(map(json.dumps, entries))


def _is_unchanged_coco(path: Path) -> bool:
    data = path.read_bytes()
    length = len(_ENDING.format(hashlib.sha256().hexdigest()))
    return data[-length:] == _ENDING.format(hashlib.sha256(data[:-length]).hexdigest()).encode()
