"""Images that stay on the device for as long as their request, so that its tiles and crops are cut there."""

import weakref
from functools import partial

import numpy as np

from darkserve.engines.cuda import driver
from darkserve.engines.cuda.driver import Buffer
from darkserve.engines.cuda.transfer import Source, Transfer, device_bytes, pixel_bytes
from darkserve.engines.cuda.uploads import upload_of
from darkserve.engines.cuda.workspace import Workspace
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
            memory = _Lease(workspace, pixel_bytes(source))
            transfer = Transfer(workspace, slot, [source])
            driver.copy(memory.buffer.address, transfer.starts[0], pixel_bytes(source), slot.stream)
            slot.stream.synchronize()
            if transfer.undecoded():
                return pixels
    except DeviceMemoryError:
        return pixels
    place = transfer.places[0]
    corner = memory.buffer.address + place.address - transfer.starts[0]
    return DevicePixels(workspace.gpu.index, corner, pixels.shape, place.strides, partial(_on_host, pixels, memory))


def _on_host(pixels: Pixels, _memory: object) -> np.ndarray:
    """The second argument keeps the pixels' place on the device for as long as they are in use."""
    return decoded(pixels)


class _Lease:
    """A buffer that goes back to the workspace's spares with the last reference, since freeing one stalls the card."""

    def __init__(self, workspace: Workspace, size: int) -> None:
        self.buffer: Buffer = workspace.spares.take(size)
        weakref.finalize(self, workspace.spares.give_back, self.buffer).atexit = False
