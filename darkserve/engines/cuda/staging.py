"""Images and their options on their way to the device, and results on their way back."""

import math
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from darkserve.engines.cuda import driver
from darkserve.engines.cuda.arguments import Chroma, Job
from darkserve.engines.cuda.jpeg_check import JpegChecker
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
from darkserve.errors import DeviceMemoryError
from darkserve.graph.fused import round_up

ALIGNMENT = 256
SUMMARY_WORDS = 8  # overflowed, count, truncated, and padding
ROW_WORDS = 8  # the box, the score, the class, and padding
SHARE_BYTES = 2 << 20  # less is not worth handing to another thread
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

    @classmethod
    def of(cls, data: Pixels, words: int, placement: Placement = _NOWHERE, selection: Selection = _NO_BOXES) -> "Task":
        mask = 0 if selection.allowed is None else round_up(selection.allowed.size, ALIGNMENT)
        size = data.nbytes if isinstance(data, np.ndarray) else math.prod(data.shape) * isinstance(data, Jpeg)
        image = round_up(size, ALIGNMENT)
        return cls(data, words, placement, selection, mask, image, round_up(4 * (SUMMARY_WORDS + words), ALIGNMENT))

    @classmethod
    def detection(cls, frame: Frame, selection: Selection) -> "Task":
        words = ROW_WORDS * min(selection.max_detections, MAX_CANDIDATES)
        return cls.of(frame.pixels, words, frame.placement, selection)


def fit(tasks: Sequence[Task], slot: Slot, limit: int) -> Sequence[Task]:
    """The first tasks, at least one, that the slot holds once it has grown as far as `limit` and the memory allow."""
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
        if jpegs and (decoders := workspace.jpeg_decoders.result()):
            decoder = decoders[slot.number]
            self._checker = decoder.checker
            self._checker.start([jpeg.data for jpeg in jpegs.values()])
            targets = [device + start for start in bounds[len(arrays) : -1]]
            taken = decoder.decode(list(jpegs.values()), targets, slot.stream)
            self.refused = [k for k, took in zip(jpegs, taken, strict=True) if not took]
        chromas = {k: task.data.chroma for k, task in enumerate(tasks) if isinstance(task.data, DevicePixels)}
        self.yuv = any(chromas.values())
        if self.yuv:
            driver.after_default_stream(slot.stream)
        slot.arrived.record(slot.stream)

        # Last, while the images travel.
        host[: header.size] = 0
        jobs, incoming = (Job * batch).from_address(outgoing.address + header.jobs), self._incoming.address
        starts = dict(zip((*arrays, *jpegs), bounds, strict=False))
        for k, task in enumerate(tasks):
            data = task.data.address if isinstance(task.data, DevicePixels) else device + starts[k]
            jobs[k] = _job(task, data, device + masks[k] if task.mask_bytes else 0, incoming + self._results[k])
            if chroma := chromas.get(k):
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


def _job(task: Task, data: int, mask: int, summary: int) -> Job:
    chosen, (height, width, channels) = task.selection, task.data.shape
    start, steps = 0, [width * channels, channels, 1]
    if isinstance(task.data, Jpeg):
        start, steps[0], steps[1] = task.data.upright_steps()
    elif isinstance(task.data, DevicePixels):
        steps = list(task.data.strides)
    limits = chosen.threshold, chosen.nms, chosen.hier_thresh, chosen.agnostic, task.result_words // ROW_WORDS
    return Job(data + start, mask, summary, width, height, *steps, *task.placement, *limits)


def overflowed(result: np.ndarray) -> bool:
    return bool(result[0])


def read_floats(result: np.ndarray, count: int) -> np.ndarray:
    return result[SUMMARY_WORDS : SUMMARY_WORDS + count].view(np.float32).copy()


def read_boxes(result: np.ndarray, precision: Precision) -> Boxes:
    _, count, truncated = result[:3].tolist()
    rows = read_floats(result, count * ROW_WORDS).reshape(count, ROW_WORDS)
    return Boxes(rows[:, :4], rows[:, 4], rows[:, 5].astype(np.int32), bool(truncated), precision)
