"""A network that has no cfg, as plain data: its layers and heads, with no weights and for any input size.

The ONNX reader makes one, and a packed file of version 2 stores it as JSON, so its fields are part of that format.
"""

from typing import Annotated, Literal

from pydantic import BaseModel, Field

from darkserve.formats.network import MAX_LAYERS, MAX_SIDE, MAX_WINDOW

Count = Annotated[int, Field(ge=1, le=1 << 20)]
Window = Annotated[int, Field(ge=1, le=MAX_WINDOW)]
Border = Annotated[int, Field(ge=0, le=MAX_WINDOW)]
Side = Annotated[int, Field(ge=1, le=MAX_SIDE)]
Fraction = Annotated[float, Field(ge=0, le=1)]
Activation = Literal["linear", "relu", "leaky", "relie", "logistic", "swish"]

IMAGE = -1  # among a layer's inputs


class _Data(BaseModel, frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True):
    pass


class _Layer(_Data, frozen=True):
    inputs: Annotated[tuple[int, ...], Field(min_length=1, max_length=MAX_WINDOW)]  # the numbers of earlier layers


class Convolution(_Layer, frozen=True):
    """Its arrays are `bias` and `kernel`. Pairs are (vertical, horizontal)."""

    kind: Literal["convolution"] = "convolution"
    filters: Count
    size: tuple[Window, Window] = (1, 1)
    stride: tuple[Window, Window] = (1, 1)
    padding: tuple[Border, Border] = (0, 0)  # on each side
    dilation: Window = 1
    groups: Count = 1
    activation: Activation = "linear"


class Pooling(_Layer, frozen=True):
    kind: Literal["max_pool", "mean_pool"]
    size: tuple[Window, Window] | None = None  # None for the whole map
    stride: tuple[Window, Window] = (1, 1)
    padding: tuple[Border, Border] = (0, 0)  # the total of both sides; the smaller half comes first


class Channels(_Layer, frozen=True):
    kind: Literal["slice"] = "slice"
    start: Annotated[int, Field(ge=0)]
    stop: Count


class Sum(_Layer, frozen=True):
    """With one input, only the activation."""

    kind: Literal["add"] = "add"
    activation: Activation = "linear"


class Upsampling(_Layer, frozen=True):
    kind: Literal["upsample"] = "upsample"
    factor: Window


class SelfAttention(_Layer, frozen=True):
    """Its inputs are the queries, the keys and the values."""

    kind: Literal["attention"] = "attention"
    heads: Count
    scale: float
    areas: Count = 1


class Plain(_Layer, frozen=True):
    """A layer with no parameters of its own. `scale` multiplies each channel by its value in the array `mix`."""

    kind: Literal["concat", "multiply", "scale", "softmax"]


LayerSpec = Convolution | Pooling | Channels | Sum | Upsampling | SelfAttention | Plain


class HeadSpec(_Data, frozen=True):
    """One level of a detector. docs/models.md gives each kind's formulas."""

    kind: Literal["distances", "anchors", "offsets"]
    layer: int
    classes: Count
    bins: Window = 1  # of distances
    anchors: tuple[tuple[float, float], ...] = ()  # width and height, in pixels


class Defaults(_Data, frozen=True):
    """The detection options that the network's makers use."""

    threshold: Fraction = 0.25
    nms: Fraction = 0.45
    agnostic: bool = False
    best_class: bool = True
    max_detections: Count = 300


class InputRules(_Data, frozen=True):
    """How an image becomes the network's input. darkserve.toml has the same keys."""

    resize: Literal["half_pixel", "align_corners"] = "half_pixel"
    placement: Literal["centre", "top_left", "darknet"] = "centre"
    padding: Annotated[float, Field(ge=0, le=255)] = 114
    channel_order: Literal["rgb", "bgr"] = "rgb"
    input_range: Literal[1, 255] = 1


class Architecture(_Data, frozen=True):
    """With no heads it is a classifier, whose output is its last layer's."""

    size: tuple[Side, Side]  # width and height, unless others are asked for
    channels: Annotated[int, Field(ge=1, le=MAX_WINDOW)]
    layers: Annotated[
        tuple[Annotated[LayerSpec, Field(discriminator="kind")], ...], Field(min_length=1, max_length=MAX_LAYERS)
    ]
    heads: Annotated[tuple[HeadSpec, ...], Field(max_length=8)] = ()
    input: InputRules = Field(default_factory=InputRules)
    defaults: Defaults = Field(default_factory=Defaults)
