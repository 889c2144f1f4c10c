"""Decoding JPEGs on the card's JPEG unit, into memory that the resize kernel reads."""

import io
import logging
from collections.abc import Sequence
from itertools import compress

import numpy as np
from PIL import Image

from darkserve.engines.cuda import driver, nvjpeg
from darkserve.engines.cuda.driver import Buffer, Gpu, Stream
from darkserve.engines.cuda.jpeg_check import JpegChecker
from darkserve.engines.engine import Jpeg

log = logging.getLogger(__name__)


class JpegDecoder:
    """For one batch at a time. nvJPEG's software decoder is no quicker than the host's, nor as exact.

    The resize turns the image upright, since the unit knows only some turns.
    """

    def __init__(self, gpu: Gpu) -> None:
        self._unit = nvjpeg.HardwareDecoder()
        self.checker = JpegChecker(gpu)

    def decode(self, jpegs: Sequence[Jpeg], addresses: Sequence[int], stream: Stream) -> list[bool]:
        """Starts their check too. Whether it took each file: the pixels are there once the stream has come this far."""
        files = [jpeg.data for jpeg in jpegs]
        # nvJPEG is a quarter quicker on the check's copies, which are in this core's cache.
        sources, widths = self.checker.start(files), [jpeg.stored_size()[1] for jpeg in jpegs]
        images = [*map(nvjpeg.Image, sources, map(len, files), addresses, widths)]
        if self._try_batch(images, stream):
            return [True] * len(images)
        taken = [*map(self._unit.takes, images)]  # only now, since it costs a busy server a tenth of its rate
        stream.synchronize()
        retried = any(taken) and not all(taken) and self._try_batch([*compress(images, taken)], stream)
        return taken if retried else [False] * len(images)

    def _try_batch(self, images: Sequence[nvjpeg.Image], stream: Stream) -> bool:
        try:
            self._unit.decode(images, stream.ptr)
        except nvjpeg.NvjpegError as error:
            log.debug("nvJPEG refused a batch: %s", error)
            return False
        return True


def _decodes_as_the_host(decoder: JpegDecoder) -> bool:
    """Versions of nvJPEG differ in how they widen the colour planes."""
    colours, file = np.random.default_rng(0).integers(0, 256, (5, 7, 3), np.uint8), io.BytesIO()
    Image.fromarray(colours).resize((96, 64), Image.Resampling.BICUBIC).save(file, "JPEG", quality=90)
    expected = np.asarray(Image.open(file))
    jpeg = Jpeg(np.frombuffer(file.getvalue(), np.uint8), expected.shape, 1, expected.copy)
    pixels, stream = Buffer(expected.size, pinned=True), driver.new_stream()
    taken = decoder.decode([jpeg], [pixels.address], stream) == decoder.checker.verdicts() == [True]
    stream.synchronize()
    return taken and np.allclose(pixels.host, expected.ravel().astype(int), rtol=0, atol=1)


def open_decoders(gpu: Gpu, count: int) -> list[JpegDecoder]:
    """None at all where nvJPEG is not installed or does not work, or the card has no JPEG unit."""
    try:
        with gpu.current():
            decoders = [JpegDecoder(gpu) for _ in range(count)]
            if _decodes_as_the_host(decoders[0]):
                return decoders
        log.warning("JPEGs are decoded on the CPU, since the GPU's decoder gives other pixels")
    except Exception as error:  # the CPU can always decode
        level = logging.DEBUG if isinstance(error, ImportError | nvjpeg.NvjpegError) else logging.WARNING
        log.log(level, "JPEGs are decoded on the CPU, since the GPU's decoder did not start: %r", error)
    return []
