"""Images that stay on the device for as long as their request, so that its tiles and crops are cut there."""

import weakref
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

import numpy as np

from darkserve.engines.cuda import driver
from darkserve.engines.cuda.driver import Buffer
from darkserve.engines.cuda.staging import StagedBatch, Task, have_boxes
from darkserve.engines.cuda.transfer import Place, Source, Transfer, device_bytes, pixel_bytes
from darkserve.engines.cuda.uploads import upload_of
from darkserve.engines.cuda.workspace import Slot, Workspace
from darkserve.engines.engine import Bitmap, Crop, DevicePixels, Jpeg, Pixels, SharedImage, decoded
from darkserve.errors import DeviceMemoryError


def crop_on_device(workspace: Workspace, crop: Crop) -> DevicePixels | np.ndarray:
    """Brings the whole image to the device if this is its first crop. With no room for it, cuts on the host."""
    whole = crop.image.pixels
    if not _lies_on(workspace, whole):
        whole = _make_resident(workspace, crop.image)
    if not isinstance(whole, DevicePixels):
        return crop.decode()
    down, across, _ = whole.strides
    address = whole.address + crop.top * down + crop.left * across
    chroma = whole.chroma and whole.chroma._replace(left=crop.left, top=crop.top)
    return DevicePixels(whole.device, address, crop.shape, whole.strides, partial(_on_host, crop, whole), chroma)


def keep_decoded(workspace: Workspace, slot: Slot, staged: StagedBatch, tasks: Sequence[Task]) -> None:
    """After a batch: copies out of its slot the JPEGs that have boxes to crop, for as long as there is room."""
    copies = []
    with suppress(DeviceMemoryError), driver.our_errors():
        for k in have_boxes(staged.results()):
            jpeg, _, _, _, image = tasks[k]
            if image and isinstance(jpeg, Jpeg):
                copies.append((image, _copied(workspace, slot, jpeg, pixel_bytes(jpeg), *staged.decoded_at(k))))
    if copies:
        slot.stream.synchronize()
    for image, pixels in copies:
        image.pixels = pixels


def _make_resident(workspace: Workspace, image: SharedImage) -> Pixels:
    with image.lock:
        if isinstance(image.pixels, Jpeg) and not image.error:
            image.pixels = _sent(workspace, image.pixels, image.pixels)
        if not _lies_on(workspace, image.pixels):
            pixels = image.pixels if isinstance(image.pixels, Bitmap) else image.on_host()
            image.pixels = _sent(workspace, pixels, upload_of(pixels))
        return image.pixels


def _lies_on(workspace: Workspace, pixels: Pixels) -> bool:
    return isinstance(pixels, DevicePixels) and pixels.device == workspace.gpu.index


def _sent(workspace: Workspace, pixels: Pixels, source: Source) -> Pixels:
    """The same pixels on the device; or as they were, if there is no room or the device leaves a JPEG to the host."""
    if device_bytes(source) > workspace.staging_limit:
        return pixels
    try:
        with driver.our_errors(), workspace.slot() as slot:
            transfer = Transfer(workspace, slot, [source])
            copy = _copied(workspace, slot, pixels, pixel_bytes(source), transfer.starts[0], transfer.places[0])
            slot.stream.synchronize()
            return pixels if transfer.undecoded() else copy
    except DeviceMemoryError:
        return pixels


def _copied(workspace: Workspace, slot: Slot, pixels: Pixels, size: int, start: int, place: Place) -> DevicePixels:
    """An image in a slot, in a buffer of its own. It is there once the slot's stream has run."""
    memory = _Lease(workspace, size)
    driver.copy(memory.buffer.address, start, size, slot.stream)
    corner = memory.buffer.address + place.address - start
    return DevicePixels(workspace.gpu.index, corner, pixels.shape, place.strides, partial(_on_host, pixels, memory))


def _on_host(pixels: Pixels, _memory: object) -> np.ndarray:
    """The second argument keeps the pixels' place on the device for as long as they are in use."""
    return decoded(pixels)


class _Lease:
    """A buffer that goes back to the workspace's spares with the last reference, since freeing one stalls the card."""

    def __init__(self, workspace: Workspace, size: int) -> None:
        self.buffer: Buffer = workspace.spares.take(size)
        weakref.finalize(self, workspace.spares.give_back, self.buffer).atexit = False
