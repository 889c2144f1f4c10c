"""How a video or a stream is doing."""

from dataclasses import dataclass
from typing import Literal


@dataclass
class SourceStatus:
    """Written by the source's threads, and read by any. Its texts hold no password."""

    source: str
    state: Literal["connecting", "live", "ended"] = "connecting"
    decoder: Literal["cpu", "gpu"] = "cpu"
    frames: int = 0  # that have run
    frame_interval: float = 0.0  # seconds between a camera's last two frames, whether or not they ran
    dropped: int = 0  # for lack of time, or by the limit on the rate
    connections: int = 0  # that have given a frame
    error: str | None = None
    refused: bool = False  # a stream's last fault is one that waiting does not mend
    is_reconnecting: bool = False  # it was live, and the first try to connect again has not failed
    has_given_a_frame: bool = False
    name: str | None = None  # in a cameras file

    @property
    def title(self) -> str:
        """What the log calls it."""
        return f"{self.name} ({self.source})" if self.name else self.source
