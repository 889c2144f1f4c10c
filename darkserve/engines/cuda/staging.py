"""A batch in a slot: each frame's job on its way to the device, and the results on their way back."""

import struct
from collections.abc import Sequence
from ctypes import sizeof
from typing import NamedTuple

import numpy as np

from darkserve.engines.cuda import driver
from darkserve.engines.cuda.arguments import Chroma, Job
from darkserve.engines.cuda.pre_post import Header
from darkserve.engines.cuda.transfer import Place, Source, Transfer, aligned, device_bytes
from darkserve.engines.cuda.uploads import upload_of
from darkserve.engines.cuda.workspace import Slot, Workspace
from darkserve.engines.engine import MAX_CANDIDATES, Boxes, DevicePixels, Placement, Precision, Selection, SharedImage
from darkserve.errors import ImageTooLargeError

SUMMARY_WORDS = 8  # overflowed, count, truncated, and padding
ROW_WORDS = 8  # the box, the score, the class, and padding
_JOB = struct.Struct("".join(np.dtype(kind).char for _, kind in Job._fields_))  # several times as quick as ctypes
_JOB_BYTES = sizeof(Job)


class Task(NamedTuple):
    """One frame, as it will reach the device."""

    source: Source | DevicePixels
    shape: tuple[int, ...]
    placement: Placement
    selection: Selection
    keep: SharedImage | None = None  # as in `Frame`, for a JPEG


def staged_bytes(task: Task) -> int:
    """At most, on the device."""
    allowed = task.selection.allowed
    mask = 0 if allowed is None else aligned(allowed.size)
    return mask if isinstance(task.source, DevicePixels) else mask + device_bytes(task.source)


def box_words(selections: Sequence[Selection]) -> int:
    """The most that comes back for one image, after its summary."""
    return ROW_WORDS * min(max(selection.max_detections for selection in set(selections)), MAX_CANDIDATES)


class StagedBatch:
    def __init__(self, workspace: Workspace, slot: Slot, tasks: Sequence[Task], batch: int, words: int) -> None:
        """Starts the images and the class masks on their way, and writes the header. `words` come back for each."""
        self._sent: list[int] = []  # the tasks whose images travel
        self.yuv = False
        sources: list[Source] = []
        masks: dict[Selection, np.ndarray] = {}
        for k, (source, _, _, selection, _) in enumerate(tasks):
            if not isinstance(source, DevicePixels):
                self._sent.append(k)
                sources.append(source)
            elif source.chroma:
                self.yuv = True
            if selection.allowed is not None:
                masks[selection] = selection.allowed
        sources += [upload_of(allowed.view(np.uint8).reshape(1, -1, 1)) for allowed in masks.values()]
        self._transfer = Transfer(workspace, slot, sources) if sources else None
        places = self._transfer.places if self._transfer else []
        if self.yuv:
            driver.after_default_stream(slot.stream)
        self.waits = bool(sources) or self.yuv  # for `slot.arrived`
        if self.waits:
            slot.arrived.record(slot.stream)

        # Last, while the images travel.
        header = Header(0, batch)
        self._shape = (len(tasks), aligned(4 * (SUMMARY_WORDS + words)) // 4)
        self.header, self._incoming = slot.reserve_jobs(header.size, 4 * self._shape[0] * self._shape[1])
        self.header.host.data[: header.size] = bytes(header.size)
        mask_addresses = {key: place.address for key, place in zip(masks, places[len(self._sent) :], strict=True)}
        self._write_jobs(header, tasks, mask_addresses)
        if self.yuv:
            self._write_chromas(header, tasks)

    def _write_jobs(self, header: Header, tasks: Sequence[Task], masks: dict[Selection, int]) -> None:
        places = iter(self._transfer.places if self._transfer else ())
        memory = self.header.host.data
        job = header.jobs
        summary = self._incoming.address
        last = None
        for source, (height, width, _), placement, selection, _ in tasks:
            if selection is not last:
                last = selection
                mask = masks.get(selection, 0)
                limits = _limits(selection)
            place = (source.address, source.strides, False) if isinstance(source, DevicePixels) else next(places)
            address, strides, paired = place
            try:
                _JOB.pack_into(
                    memory, job, address, mask, summary, width, height, *strides, paired, *placement, *limits
                )
            except struct.error:  # a classifier's crop of a long line, or an array's strides
                raise ImageTooLargeError("The image is too long for the GPU's 32-bit coordinates") from None
            job += _JOB_BYTES
            summary += 4 * self._shape[1]

    def _write_chromas(self, header: Header, tasks: Sequence[Task]) -> None:
        chromas = (Chroma * header.batch).from_address(self.header.address + header.chromas)
        for k, task in enumerate(tasks):
            chroma = task.source.chroma if isinstance(task.source, DevicePixels) else None
            if chroma:
                chromas[k] = Chroma(chroma.address, *chroma.strides, chroma.left, chroma.top, *chroma.matrix)

    def undecoded(self) -> list[int]:
        """The tasks whose JPEGs the device has left to the host. Their results must not be used."""
        return [self._sent[k] for k in self._transfer.undecoded()] if self._transfer else []

    def decoded_at(self, task: int) -> tuple[int, Place]:
        """Where a task's JPEG lies in the slot: the address of its `pixel_bytes`, and its place."""
        assert self._transfer
        k = self._sent.index(task)
        return self._transfer.starts[k], self._transfer.places[k]

    def results(self) -> np.ndarray:
        """A row of int32 for each image: its summary and what follows. It is good until the slot is used again."""
        return np.ndarray(self._shape, np.int32, self._incoming.host)


def _limits(chosen: Selection) -> tuple[float, ...]:
    """The last fields of a `Job`."""
    rows = min(chosen.max_detections, MAX_CANDIDATES)
    return chosen.threshold, chosen.nms, chosen.hier_thresh, chosen.agnostic, chosen.best_class, rows


def overflowed(results: np.ndarray) -> list[int]:
    """The images that did."""
    return results[:, 0].nonzero()[0].tolist()


def have_boxes(results: np.ndarray) -> list[int]:
    """The images that do."""
    return results[:, 1].nonzero()[0].tolist()


def read_floats(results: np.ndarray, count: int) -> np.ndarray:
    return results[:, SUMMARY_WORDS : SUMMARY_WORDS + count].view(np.float32).copy()


def read_boxes(results: np.ndarray, precision: Precision) -> list[Boxes]:
    """Together, since NumPy's calls for each image would outlast the network."""
    counts = results[:, 1]
    table = results.view(np.float32).reshape(len(results), -1, ROW_WORDS)[:, 1 : 1 + counts.max()]
    rows = table[np.arange(table.shape[1]) < counts[:, None]]
    boxes = rows[:, :4]
    scores = rows[:, 4]
    class_ids = rows[:, 5].astype(np.int32)
    found = []
    start = 0
    for count, truncated in results[:, 1:3].tolist():
        stop = start + count
        found.append(Boxes(boxes[start:stop], scores[start:stop], class_ids[start:stop], truncated != 0, precision))
        start = stop
    return found
