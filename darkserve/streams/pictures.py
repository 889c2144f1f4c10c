"""What passes through the pipeline."""

from fractions import Fraction
from typing import Generic, NamedTuple, Self, TypeVar

import numpy as np

from darkserve.engines.engine import DevicePixels, Pixels, decoded
from darkserve.errors import DarkserveError
from darkserve.media.decode import decode, naming
from darkserve.results import Result

R = TypeVar("R", bound=Result)


class Picture(NamedTuple):
    """An image file that is yet to be read, or a frame."""

    input: int  # its place among the files and then the streams
    source: str
    pixels: np.ndarray | DevicePixels | None = None
    frame: int | None = None
    seconds: float = 0.0
    pixel_aspect: Fraction = Fraction(1)
    timestamp: float | None = None  # the Unix time at which a live frame arrived


class PictureResult(NamedTuple, Generic[R]):
    picture: Picture
    pixels: Pixels  # as the model saw them
    result: R
    timing_ms: dict[str, float]

    def rgb(self) -> np.ndarray:
        """The upright picture on the host, whatever channels the model takes."""
        if self.picture.pixels is not None:
            return decoded(self.picture.pixels)
        return decoded(self.pixels) if self.pixels.shape[2] == 3 else decode(self.picture.source)


class Skipped(NamedTuple):
    why: str
    live: bool = False  # it is one frame of a stream that goes on

    @classmethod
    def of(cls, picture: Picture, error: DarkserveError) -> Self:
        return cls(naming(picture.source, error), live=picture.timestamp is not None)
