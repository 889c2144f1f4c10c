"""The replies of the streams' routes, for the OpenAPI document."""

from typing import Any, Literal

from pydantic import BaseModel, Field


class StreamCounts(BaseModel):
    zones: dict[str, dict[str, int]] = Field(description="For each zone: inside, entered and left.")
    lines: dict[str, dict[str, int]] = Field(description="For each line: in and out.")


class StreamInfo(BaseModel):
    id: int
    name: str | None
    source: str = Field(description="What may be shown of its address.")
    model: str | None
    state: Literal["connecting", "live", "ended"]
    decoder: Literal["cpu", "gpu"]
    fps: float = Field(description="Over the last 3 seconds.")
    frames: int
    dropped: int
    error: str | None
    age: float | None = Field(description="Seconds since its last frame.")
    counts: StreamCounts


class ReceiverInfo(BaseModel):
    receiver: str
    waiting: int
    sent: int
    lost: int
    error: str | None


class StreamList(BaseModel):
    streams: list[StreamInfo]
    file_error: str | None = Field(None, description="Why the cameras file, as it is now, has been refused.")
    receivers: list[ReceiverInfo] = Field([], description="Of alerts.")


class AlertInfo(BaseModel):
    id: int = Field(description="It rises, also across restarts.")
    type: Literal["enter", "leave", "cross", "camera_down", "camera_up"]
    camera: str
    timestamp: float
    zone: str | None = None
    line: str | None = None
    direction: Literal["in", "out"] | None = None
    label: str | None = None
    confidence: float | None = None
    track_id: int | None = None
    box: dict[str, float] | None = None
    children: list[dict[str, Any]] | None = None
    snapshot: str | None = None


class AlertList(BaseModel):
    alerts: list[AlertInfo]
