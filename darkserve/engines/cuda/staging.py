"""Images and their options on their way to the device, and results on their way back."""

import math
import struct
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from ctypes import sizeof
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from darkserve.engines.cuda import driver
from darkserve.engines.cuda.arguments import Chroma, Job
from darkserve.engines.cuda.jpeg_check import JpegChecker, fitting
from darkserve.engines.cuda.pre_post import Header
from darkserve.engines.cuda.workspace import COPY_THREADS, STAGING_BYTES, Slot, Workspace
from darkserve.engines.engine import (
    MAX_CANDIDATES,
    Boxes,
    DevicePixels,
    Frame,
    Jpeg,
    Pixels,
    Placement,
    Precision,
    Selection,
)
from darkserve.errors import DeviceMemoryError, ImageTooLargeError
from darkserve.graph.fused import round_up

ALIGNMENT = 256
SUMMARY_WORDS = 8  # overflowed, count, truncated, and padding
ROW_WORDS = 8  # the box, the score, the class, and padding
SHARE_BYTES = 2 << 20  # less is not worth handing to another thread
_JOB = struct.Struct("".join(np.dtype(kind).char for _, kind in Job._fields_))  # several times as quick as ctypes
_JOB_BYTES = sizeof(Job)
_NO_BOXES, _NOWHERE = Selection(max_detections=0), Placement(0, 0)


class Task(NamedTuple):
    """One image, and the number of words that come back for it after its summary."""

    data: Pixels  # or the network's own input
    result_words: int
    placement: Placement
    selection: Selection
    mask_bytes: int
    image_bytes: int
    incoming_bytes: int
    file_bytes: int  # of a JPEG

    @classmethod
    def of(cls, data: Pixels, words: int, placement: Placement = _NOWHERE, selection: Selection = _NO_BOXES) -> "Task":
        mask = 0 if selection.allowed is None else round_up(selection.allowed.size, ALIGNMENT)
        size = data.nbytes if isinstance(data, np.ndarray) else math.prod(data.shape) * isinstance(data, Jpeg)
        image, incoming = round_up(size, ALIGNMENT), round_up(4 * (SUMMARY_WORDS + words), ALIGNMENT)
        file = data.data.size if isinstance(data, Jpeg) else 0
        return cls(data, words, placement, selection, mask, image, incoming, file)

    @classmethod
    def detection(cls, frame: Frame, selection: Selection) -> "Task":
        words = ROW_WORDS * min(selection.max_detections, MAX_CANDIDATES)
        return cls.of(frame.pixels, words, frame.placement, selection)


def fit(tasks: Sequence[Task], slot: Slot, limit: int) -> Sequence[Task]:
    """The first tasks, at least one, that the slot holds once it has grown as far as `limit` and the memory allow.

    Their JPEGs fit one check too.
    """
    tasks = tasks[: max(1, fitting([task.file_bytes for task in tasks]))]
    overhead = 2 * Header(0, 1).size + ALIGNMENT
    ends = list(accumulate(task.image_bytes + task.mask_bytes + overhead for task in tasks))
    count = max(1, bisect_right(ends, limit))
    if count > 1 and ends[count - 1] > STAGING_BYTES:
        try:
            with driver.our_errors():
                slot.reserve(ends[count - 1])
        except DeviceMemoryError:
            count = max(1, bisect_right(ends, slot.staged.size if slot.staged else STAGING_BYTES))
    return tasks[:count]


class StagedBatch:
    """A batch in a slot: the header, the class masks, the images that are copied, then those decoded on the device."""

    def __init__(self, workspace: Workspace, slot: Slot, tasks: Sequence[Task], batch: int) -> None:
        """Starts all but the header on its way. `refused` then lists the JPEGs that the device did not take."""
        header = Header(0, batch)
        masks = list(accumulate((task.mask_bytes for task in tasks), initial=round_up(header.size, ALIGNMENT)))
        self._results = list(accumulate((task.incoming_bytes for task in tasks), initial=0))
        arrays = {k: task.data for k, task in enumerate(tasks) if isinstance(task.data, np.ndarray)}
        jpegs = {k: task.data for k, task in enumerate(tasks) if isinstance(task.data, Jpeg)}
        bounds = list(accumulate((tasks[k].image_bytes for k in (*arrays, *jpegs)), initial=masks[-1]))
        outgoing, staged, self._incoming = slot.reserve(bounds[-1], self._results[-1])
        host, device, self.header = outgoing.host, staged.address, outgoing.address

        for task, start in zip(tasks, masks, strict=False):
            if (allowed := task.selection.allowed) is not None:
                host[start : start + allowed.size] = allowed
        sent = masks[0]
        for end in _fill(workspace, host, list(arrays.values()), bounds):
            if end > sent:
                driver.copy(device + sent, outgoing.address + sent, end - sent, slot.stream)
            sent = end
        self.refused = self._jpegs = list(jpegs)
        self._checker: JpegChecker | None = None
        checkable = jpegs and fitting([tasks[k].file_bytes for k in jpegs]) == len(jpegs)
        if checkable and (decoders := workspace.jpeg_decoders.result()):
            decoder = decoders[slot.number]
            self._checker = decoder.checker
            targets = [device + start for start in bounds[len(arrays) : -1]]
            taken = decoder.decode(list(jpegs.values()), targets, slot.stream)
            self.refused = [k for k, took in zip(jpegs, taken, strict=True) if not took]
        on_device = {k: task.data for k, task in enumerate(tasks) if isinstance(task.data, DevicePixels)}
        self.yuv = any(pixels.chroma for pixels in on_device.values())
        if self.yuv:
            driver.after_default_stream(slot.stream)
        slot.arrived.record(slot.stream)

        # Last, while the images travel.
        memory, incoming, jobs = host.data.cast("B"), self._incoming.address, header.jobs
        memory[: header.size] = bytes(header.size)
        starts = dict(zip((*arrays, *jpegs), bounds, strict=False))
        for k, task in enumerate(tasks):
            data = device + starts[k] if k in starts else on_device[k].address
            job = _job(task, data, device + masks[k] if task.mask_bytes else 0, incoming + self._results[k])
            try:
                _JOB.pack_into(memory, jobs + k * _JOB_BYTES, *job)
            except struct.error:  # a classifier's crop of a long line, or an array's strides
                raise ImageTooLargeError("The image is too long for the GPU's 32-bit coordinates") from None
        for k, pixels in on_device.items():
            if chroma := pixels.chroma:
                places = (Chroma * batch).from_address(outgoing.address + header.chromas)
                places[k] = Chroma(chroma.address, *chroma.strides, *chroma.matrix)

    def doubtful(self) -> list[int]:
        """The JPEGs that the device did not find whole. Their results must not be used."""
        if not self._checker:
            return []
        return [k for k, whole in zip(self._jpegs, self._checker.verdicts(), strict=True) if not whole]

    def results(self) -> list[np.ndarray]:
        """Each image's summary and what follows, as int32. They are views, good until the slot is used again."""
        words = self._incoming.host.view(np.int32)
        return [words[start // 4 : stop // 4] for start, stop in pairwise(self._results)]


def _fill(workspace: Workspace, host: np.ndarray, sources: list[np.ndarray], bounds: list[int]) -> Iterator[int]:
    """Copies the images to their bounds in shares, and gives the end of each share once it is there."""

    def fill(share: tuple[int, int]) -> int:
        for k in range(*share):
            np.ndarray(sources[k].shape, sources[k].dtype, host.data, bounds[k])[...] = sources[k]
        return bounds[share[1]]

    count = max(1, min(bounds[len(sources)] // SHARE_BYTES, len(sources), 2 * COPY_THREADS))
    shares = pairwise(len(sources) * k // count for k in range(count + 1))
    return workspace.copiers.map(fill, shares) if count > 1 else map(fill, shares)


def _job(task: Task, data: int, mask: int, summary: int) -> tuple[float, ...]:
    """The fields of a `Job`."""
    pixels, chosen = task.data, task.selection
    height, width, channels = pixels.shape
    start, down, across, to_channel = 0, width * channels, channels, 1
    if isinstance(pixels, Jpeg) and pixels.orientation != 1:
        start, down, across = pixels.upright_steps()
    elif isinstance(pixels, DevicePixels):
        down, across, to_channel = pixels.strides
    limits = chosen.threshold, chosen.nms, chosen.hier_thresh, chosen.agnostic, chosen.best_class
    rows = task.result_words // ROW_WORDS
    return (data + start, mask, summary, width, height, down, across, to_channel, *task.placement, *limits, rows)


def overflowed(result: np.ndarray) -> bool:
    return result.item(0) != 0


def read_floats(result: np.ndarray, count: int) -> np.ndarray:
    return result[SUMMARY_WORDS : SUMMARY_WORDS + count].view(np.float32).copy()


def read_boxes(results: Sequence[np.ndarray], precision: Precision) -> list[Boxes]:
    """Together, since NumPy's calls for each image would outlast the network."""
    counts = [result.item(1) for result in results]
    parts = [result[SUMMARY_WORDS:][: ROW_WORDS * count] for result, count in zip(results, counts, strict=True)]
    rows = np.concatenate(parts).view(np.float32).reshape(-1, ROW_WORDS)
    boxes, scores, class_ids = rows[:, :4], rows[:, 4], rows[:, 5].astype(np.int32)
    return [
        Boxes(boxes[start:stop], scores[start:stop], class_ids[start:stop], result.item(2) != 0, precision)
        for result, (start, stop) in zip(results, pairwise(accumulate(counts, initial=0)), strict=True)
    ]
