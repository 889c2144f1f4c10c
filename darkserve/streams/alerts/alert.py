"""What happened at a camera."""

from dataclasses import dataclass, field
from typing import Any, Literal

AlertType = Literal["enter", "leave", "cross", "camera_down", "camera_up"]
Direction = Literal["in", "out"]


@dataclass(frozen=True)
class Alert:
    """It gets its id and its snapshot when it is published."""

    type: AlertType
    camera: str
    timestamp: float  # Unix time
    zone: str | None = None
    line: str | None = None
    direction: Direction | None = None
    error: str | None = None  # why a camera is down
    detection: dict[str, Any] = field(default_factory=dict)  # as a reply has it

    def to_dict(self) -> dict[str, Any]:
        """Only the fields that apply, with the detection's among them."""
        fields = {name: value for name, value in vars(self).items() if value is not None and name != "detection"}
        return fields | self.detection
