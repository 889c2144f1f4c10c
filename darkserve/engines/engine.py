"""The one protocol between a model and its back ends, and the plain data that crosses it."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol

import numpy as np

from darkserve.errors import ImageError
from darkserve.graph.graph import Graph

Precision = Literal["fp32", "fp16", "int8"]

# NMS sees an image's best (box, class) pairs, this many at most, so that no threshold makes it slow.
# Equal scores rank by head, row, column, anchor, class.
MAX_CANDIDATES = 16384

NOT_FINITE = (
    "The network's output for this image is not finite, even in fp32. "
    "Its weights are damaged or belong to another cfg, or its training diverged"
)


class Placement(NamedTuple):
    """Where an image lies on the network's input, once resized to `width` x `height` by Darknet's bilinear rule.

    A stretch covers the input exactly. A letterbox leaves a margin, which is filled with 0.5. A classifier's crop
    has a negative `left` or `top`, and repeats the edge pixels over any margin.
    """

    width: int
    height: int
    left: int = 0
    top: int = 0
    repeat_edges: bool = False


class JpegComponent(NamedTuple):
    across: int  # its blocks in an MCU
    down: int
    dc_table: int  # 0 or 1
    ac_table: int
    quantization: bytes  # 64 steps, in zigzag order


@dataclass(frozen=True, eq=False)
class JpegHeader:
    """All that decoding a baseline scan needs. Files with equal headers mostly share one of these."""

    width: int  # as stored
    height: int
    components: tuple[JpegComponent, ...]  # Y alone, or with Cb and Cr at its size or half of it
    huffman_tables: tuple[bytes, ...]  # DC 0 and 1, then AC 0 and 1. Each has 16 counts, and then its symbols.
    restart_interval: int  # in MCUs; 0 for none


class Jpeg(NamedTuple):
    """A baseline JPEG in place of its RGB pixels, for an engine that can decode it on its device."""

    data: np.ndarray  # the file's bytes
    shape: tuple[int, ...]  # of its pixels, upright
    orientation: int  # EXIF's
    header: JpegHeader
    scan_start: int
    decode: Callable[[], np.ndarray]  # on the host, upright; it raises ImageError for a damaged file
    warnings: list[str]  # what `decode` has found. The device leaves it every file that could give one.

    def upright_steps(self, pitch: int) -> tuple[int, int, int]:
        """In bytes of the stored pixels: where the upright image starts, and the steps down and across it."""
        start = 0
        down = pitch
        across = 3
        if self.orientation in (3, 4, 6, 7):
            start += (self.header.height - 1) * down
            down = -down
        if self.orientation in (2, 3, 7, 8):
            start += (self.header.width - 1) * across
            across = -across
        return (start, across, down) if self.orientation > 4 else (start, down, across)


class Bitmap(NamedTuple):
    """RGB pixels that Pillow holds. It gives them quickest as it stores them, with a fourth byte to each."""

    shape: tuple[int, ...]
    copy_rows: Callable[[np.ndarray, int], None]  # fills (rows, 4 * width) bytes, from the row of that number on
    decode: Callable[[], np.ndarray]


class ColourMatrix(NamedTuple):
    """From 8-bit YUV to RGB. The factors are in 8192ths, and each product is rounded down before the sum.

    That is FFmpeg's arithmetic on x86-64, so a frame gives the same pixels wherever it is decoded.
    """

    black: int  # the Y of black
    y: int
    red_v: int
    green_u: int
    green_v: int
    blue_u: int


class Chroma(NamedTuple):
    """A U and a V byte for each 2x2 pixels."""

    address: int
    strides: tuple[int, ...]  # down, across, and from U to V
    matrix: ColourMatrix
    left: int = 0  # where the pixels start in the frame, if they are a part of it
    top: int = 0


class DevicePixels(NamedTuple):
    """Pixels that lie on a GPU. That GPU's engine reads them there; any other has them copied to the host."""

    device: int
    address: int  # of the first channel of the top left pixel
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in bytes, and perhaps negative
    decode: Callable[[], np.ndarray]  # copies them to the host. It also keeps their memory alive.
    # Of a video frame, whose `address` is then that of its Y. The default stream may still be writing such a frame.
    chroma: Chroma | None = None


class SharedImage:
    """An image that several frames read, perhaps in several batches. It is decoded and uploaded once."""

    def __init__(self, pixels: "Pixels") -> None:
        self.pixels = pixels  # a GPU's engine replaces them by their copy there, which lives as long as this does
        self.lock = threading.RLock()
        self.error: ImageError | None = None  # so that a damaged file is not decoded again for each frame

    def on_host(self) -> np.ndarray:
        with self.lock:
            if self.error:
                raise self.error
            try:
                self.pixels = decoded(self.pixels)
            except ImageError as error:
                self.error = error
                raise
            return self.pixels


class Crop(NamedTuple):
    """A window on an image, wherever that lies."""

    image: SharedImage
    left: int
    top: int
    shape: tuple[int, ...]

    def decode(self) -> np.ndarray:
        height, width, _ = self.shape
        return self.image.on_host()[self.top : self.top + height, self.left : self.left + width]


# An array is (H, W, the network's channels) uint8, with any strides.
Pixels = np.ndarray | Jpeg | Bitmap | DevicePixels | Crop


def decoded(pixels: Pixels) -> np.ndarray:
    return pixels if isinstance(pixels, np.ndarray) else pixels.decode()


class Frame(NamedTuple):
    pixels: Pixels
    placement: Placement
    # Of these pixels, if crops may follow. A GPU that decodes them and finds something leaves them there, in this.
    keep: SharedImage | None = None


@dataclass(frozen=True, eq=False)
class Selection:
    """Which of one image's candidates become detections. The images of a batch may each have their own."""

    threshold: float = 0.25
    nms: float = 0.45  # 0 turns NMS off
    agnostic: bool = False  # each box keeps the best of its allowed classes, and NMS works across classes
    allowed: np.ndarray | None = None  # a bool for each class id; None allows all
    max_detections: int = 1000
    hier_thresh: float = 0.5
    best_class: bool = False  # each box keeps only the best of all its classes, and that only if it is allowed


class Boxes(NamedTuple):
    """One image's detections, best first."""

    boxes: np.ndarray  # (n, 4) float32: centre x, y, width, height, as fractions of the image; not clipped
    scores: np.ndarray
    class_ids: np.ndarray
    truncated: bool
    precision: Precision  # fp32 where fp16 overflowed and the image was run again


class Scores(NamedTuple):
    """One image's flat output. With a WordTree, still the probabilities among siblings."""

    values: np.ndarray
    precision: Precision


class KernelTime(NamedTuple):
    layer: int
    name: str
    milliseconds: float
    flops: int
    bytes: int


class Engine(Protocol):
    """Runs one graph. Calls block, take batches of any length, and may come from several threads at once.

    It takes several threads to keep a GPU busy: one call's copies overlap another's computing.
    """

    @property
    def device(self) -> str:
        """`cuda:N`, `cpu` or `reference`."""

    @property
    def hardware(self) -> str:
        """The name of the card or processor."""

    @property
    def gpu_index(self) -> int | None:
        """The number of its GPU. None for an engine that runs on the host."""

    @property
    def concurrency(self) -> int:
        """How many calls at once keep it busy."""

    @property
    def best_batch(self) -> int:
        """The batch size past which it gains no more speed."""

    @property
    def precision(self) -> Precision:
        """The precision really in use."""

    @property
    def weight_bytes(self) -> int:
        """What the weights take on the device; 0 while parked."""

    @property
    def shadow_bytes(self) -> int:
        """What the weights take, or would take, on the host while parked: the shadow and the fp32 master."""

    @property
    def workspace_bytes(self) -> int:
        """What the activations take on the device. The engines of one device share this memory."""

    def decodes_jpeg(self) -> bool:
        """Whether a frame is better given as a `Jpeg`. Any engine takes one."""

    def forward(self, x: np.ndarray) -> list[np.ndarray]:
        """The graph's outputs for an (N, C, H, W) float32 input."""

    def detect(self, frames: Sequence[Frame], selections: Sequence[Selection]) -> list[Boxes]:
        """This and `classify` raise ModelError if some image's output is not finite."""

    def classify(self, frames: Sequence[Frame]) -> list[Scores]: ...

    def box_tables(self, inputs: np.ndarray | Sequence[Frame], threshold: float) -> list[np.ndarray]:
        """For the network's own input, or for frames: each image's table as in box_table.py. Darknet's heads only."""

    def warm(self, max_batch: int, uploads: bool = True) -> None:
        """Do now all the compiling and allocating that batches of up to `max_batch` need, and run no larger one.

        Raises DeviceMemoryError, early, if they do not fit. A smaller size may then be tried. Without `uploads`, the
        buffers that bring images from the host are left until one comes.
        """

    def set_weights(self, graph: Graph) -> None:
        """Change to a graph that differs in its weights alone. Each call runs wholly on the old or the new."""

    def time_forward(self, x: np.ndarray) -> float:
        """The median milliseconds of the network alone, with `x` already on the device."""

    def time_batch(self, size: int) -> float:
        """The seconds that a batch keeps the device busy, from one run. Once warm, this needs no memory."""

    def time_kernels(self, x: np.ndarray) -> list[KernelTime]: ...

    def keep_shadow(self, keep: bool) -> None:
        """While on the device: make the shadow buffer ahead of `park`, or free it. Calls may be under way."""

    def park(self) -> None:
        """Leave the device for a shadow buffer on the host. No call may be under way, or come before `unpark`."""

    def unpark(self) -> None:
        """It keeps its shadow buffer."""

    def close(self) -> None: ...
