"""The replies of darkserve's own routes."""

from typing import Literal

from pydantic import BaseModel, Field


class ErrorDetail(BaseModel):
    code: str = Field(description="For programs, such as `bad_image`, `bad_option`, `overloaded` or `not_ready`")
    message: str = Field(description="For people")


class ErrorReply(BaseModel):
    error: ErrorDetail


class Timing(BaseModel):
    """Milliseconds in each stage."""

    decode: float
    queue: float
    infer: float


class Box(BaseModel):
    """Corners, in pixels of the upright image."""

    x1: float
    y1: float
    x2: float
    y2: float


class ScoredClass(BaseModel):
    label: str
    class_id: int
    confidence: float
    path: list[str] = Field([], description="With a WordTree: the labels from the root down")


class Child(ScoredClass):
    box: Box | None = Field(None, description="From a detector; left out for a classifier")


class Detection(ScoredClass):
    box: Box
    children: list[Child] = Field(
        [], description="What the model in `then` found, best first. Left out if this box did not go to it."
    )


class ImageReply(BaseModel):
    model: str
    model_version: str = Field(description="The start of the SHA-256 of the weights that gave this answer")
    device: str
    precision: str = Field(description="What this image ran in")
    width: int
    height: int
    warnings: list[str] = Field([], description="Such as that only the first frame ran. Left out if there are none.")
    timing_ms: Timing


class DetectReply(ImageReply):
    truncated: bool = Field(description="Whether a limit dropped any detections, or kept any from the model in `then`")
    detections: list[Detection] = Field(description="Best first")


class ClassifyReply(ImageReply):
    classes: list[ScoredClass] = Field(description="Best first")


class DarknetBox(BaseModel):
    """In fractions of the image."""

    center_x: float
    center_y: float
    width: float
    height: float


class DarknetObject(BaseModel):
    class_id: int
    name: str
    relative_coordinates: DarknetBox
    confidence: float


class DarknetFrame(BaseModel):
    """An entry of Darknet's result.json."""

    frame_id: int
    filename: str
    objects: list[DarknetObject]


class ModelInfo(BaseModel):
    """The fields that describe its network are null until it is loaded."""

    name: str
    model_version: str | None
    task: Literal["detect", "classify"] | None
    input: list[int] | None = Field(description="Channels, height and width")
    labels: list[str] = Field(description="By class id")
    device: str
    precision: str | None
    threshold: float | None = Field(description="A detector's default")
    then: str | None = Field(description="The second model that it runs by default")
    state: Literal["loading", "ready", "shadow", "disk", "failed"]
    default: bool = Field(description="Whether it takes the requests that name no model")
    error: str | None = Field(description="Why its files were last refused")


class ModelList(BaseModel):
    models: list[ModelInfo]


class Health(BaseModel):
    status: Literal["ok"]


class Readiness(BaseModel):
    status: Literal["ready"]
    device: str
    precision: str
