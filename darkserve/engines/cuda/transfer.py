"""Bringing a batch's images to the device: arrays are copied, and JPEGs are decoded there."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import numpy as np

from darkserve.engines.cuda import driver, jpeg
from darkserve.engines.cuda.uploads import Upload
from darkserve.engines.cuda.workspace import Slot, Workspace
from darkserve.engines.engine import Jpeg

ALIGNMENT = 256
SHARE_BYTES = 2 << 20  # less is not worth handing to another thread

Source = Upload | Jpeg
_Copy = Callable[[], object]


class Place(NamedTuple):
    """Where the resize kernel finds an image."""

    address: int  # of the first channel of the top left pixel
    strides: tuple[int, ...]
    paired: bool = False  # see `Upload`


def aligned(size: int) -> int:
    return (size + ALIGNMENT - 1) & -ALIGNMENT


def sent_bytes(source: Source) -> int:
    if isinstance(source, Jpeg):
        return aligned(source.data.size - source.scan_start)
    return aligned(source.lines * source.line_bytes)


def pixel_bytes(source: Source) -> int:
    return jpeg.geometry(source.header).pixel_bytes if isinstance(source, Jpeg) else sent_bytes(source)


def device_bytes(source: Source) -> int:
    """At most, with its part of the table of files."""
    if isinstance(source, Jpeg):
        return sent_bytes(source) + jpeg.working_bytes(source) + aligned(2 * jpeg.FILE.size)
    return sent_bytes(source)


class Transfer:
    """Images in a slot's device buffer: the table of JPEGs, all that is copied, and then the decoder's memory."""

    def __init__(self, workspace: Workspace, slot: Slot, sources: Sequence[Source]) -> None:
        """Starts them on the slot's stream."""
        self._workspace = workspace
        self._slot = slot
        self._jpegs = [k for k, source in enumerate(sources) if isinstance(source, Jpeg)]
        files = jpeg.bucket(len(self._jpegs))
        self._bounds = [aligned(files * jpeg.FILE.size)]
        for source in sources:
            self._bounds.append(self._bounds[-1] + sent_bytes(source))
        working = [jpeg.working_bytes(source) if isinstance(source, Jpeg) else 0 for source in sources]
        self._outgoing, self._staged = slot.reserve_images(self._bounds[-1], self._bounds[-1] + sum(working))
        self._verdicts = slot.verdicts(files)
        self.places: list[Place] = []
        self.starts: list[int] = []  # the address of each image's `pixel_bytes`
        self._lay_out(sources, working, files)
        self._send(sources)
        if files:
            slot.decoder(workspace.gpu, files).launch(slot.stream)

    def _lay_out(self, sources: Sequence[Source], working: Sequence[int], files: int) -> None:
        device = self._staged.address
        free = device + self._bounds[-1]
        table: list[bytes] = []
        for source, start, size in zip(sources, self._bounds, working, strict=False):
            if isinstance(source, Jpeg):
                table.append(jpeg.describe(source, device + start, free, self._verdicts.address + 4 * len(table)))
                corner, down, across = source.upright_steps(jpeg.geometry(source.header).pitch)
                self.places.append(Place(free + corner, (down, across, 1)))
                self.starts.append(free)
                free += size
            else:
                self.places.append(Place(device + start + source.start, source.strides, source.paired))
                self.starts.append(device + start)
        if files:
            table_bytes = files * jpeg.FILE.size
            self._outgoing.host.data[:table_bytes] = b"".join(table).ljust(table_bytes, b"\0")
            self._verdicts.host.data[: 4 * files] = bytes(4 * files)

    def _send(self, sources: Sequence[Source]) -> None:
        """Each share leaves for the device while the next is copied."""
        shares = list(self._shares(sources))
        ends: Iterator[int] = map(_copy_share, shares)
        if len(shares) > 2:
            with suppress(RuntimeError):  # a pool takes no work once the program's main thread has ended
                ends = self._workspace.copiers.map(_copy_share, shares)
        sent = 0
        for end in ends:
            driver.copy(self._staged.address + sent, self._outgoing.address + sent, end - sent, self._slot.stream)
            sent = end

    def _shares(self, sources: Sequence[Source]) -> Iterator[tuple[list[_Copy], int]]:
        """The copies into the pinned buffer, in groups of about SHARE_BYTES, each with the place where it ends."""
        copies: list[_Copy] = []
        share_start = end = 0
        for source, start in zip(sources, self._bounds, strict=False):
            for copy, end in _copies(source, self._outgoing.host, start):
                copies.append(copy)
                if end - share_start >= SHARE_BYTES:
                    yield copies, end
                    copies = []
                    share_start = end
        if copies:
            yield copies, end

    def undecoded(self) -> list[int]:
        """The JPEGs that the device has left to the host. Ask only once the slot's stream has run."""
        verdicts = self._verdicts.host[: 4 * len(self._jpegs) : 4].tolist()
        return [k for k, decoded in zip(self._jpegs, verdicts, strict=True) if not decoded]


def _copies(source: Source, host: np.ndarray, start: int) -> Iterator[tuple[_Copy, int]]:
    if isinstance(source, Jpeg):
        scan = source.data[source.scan_start :]
        yield partial(np.copyto, host[start : start + scan.size], scan), start + scan.size
        return
    target = np.ndarray((source.lines, source.line_bytes), np.uint8, host, start)
    step = SHARE_BYTES // source.line_bytes + 1
    for first in range(0, source.lines, step):
        part = target[first : first + step]
        yield partial(source.copy_lines, part, first), start + first * source.line_bytes + part.size


def _copy_share(share: tuple[list[_Copy], int]) -> int:
    copies, end = share
    for copy in copies:
        copy()
    return end
